"""Intervals and tests in which the image is the unit, however many scores it has."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import special

#: The index of a series of scores. Two methods are paired only where all three agree.
UNIT = ["model", "id", "target"]
ALPHA = 0.05
RESAMPLES = 2000
# Resampling fewer gives intervals that cover far less than they claim.
FEWEST_FOR_INTERVAL = 8
_SEED = 0
_DRAWS_AT_ONCE = 2**21

Floats = NDArray[np.float64]


class SeedScores(NamedTuple):
    """What one seed of a method scored on a metric.

    Attributes:
        mean: NaN if the metric applied to no image.
        scores: The finite scores, indexed by ``UNIT``, if the run kept them.
        seeds: How many seeds it stands for: none for a control, and all for reproducibility.
    """

    mean: float
    scores: pd.Series | None = None
    seeds: int = 1

    @classmethod
    def of(cls, scores: pd.Series, seeds: int = 1) -> "SeedScores":
        """Take the mean of the finite scores."""
        scores = scores[np.isfinite(scores)]
        return cls(float(scores.mean()), scores, seeds)


def over_seeds(seeds: Sequence[SeedScores]) -> pd.Series:
    """Return each unit's score, averaged over the seeds that share its model."""
    scores = [one.scores for one in seeds if one.scores is not None]
    return scores[0] if len(scores) == 1 else pd.concat(scores).groupby(level=UNIT).mean()


class ImageTotals(NamedTuple):
    """Scores, added up for each image that has any.

    Attributes:
        sums: (N,) weighted sums of scores.
        weights: (N,) sums of their weights.
    """

    sums: Floats
    weights: Floats

    @classmethod
    def of(cls, values: ArrayLike, images: ArrayLike, weights: ArrayLike = 1.0) -> "ImageTotals":
        """Add up the finite values by image, which is an index from 0."""
        values, images, weights = np.broadcast_arrays(np.asarray(values, float), images, weights)
        known = np.isfinite(values)
        sums = np.bincount(images[known], values[known] * weights[known])
        totals = np.bincount(images[known], weights[known])
        return cls(sums[totals > 0].astype(float), totals[totals > 0].astype(float))

    @classmethod
    def of_scores(cls, scores: pd.Series, weights: ArrayLike = 1.0) -> "ImageTotals":
        """Add up scores by the ``id`` in their index."""
        return cls.of(scores, pd.factorize(scores.index.get_level_values("id"), True)[0], weights)

    @classmethod
    def of_seeds(cls, seeds: Sequence[SeedScores]) -> "ImageTotals":
        """Weigh the scores of several seeds so that their mean is the mean of the seeds' means."""
        scores = [one.scores for one in seeds if one.scores is not None]
        weights = np.concatenate([np.full(len(one), 1 / len(one)) for one in scores])
        return cls.of_scores(scores[0] if len(scores) == 1 else pd.concat(scores), weights)

    @property
    def images(self) -> int:
        """How many images have a score."""
        return len(self.sums)

    @property
    def mean(self) -> float:
        """The weighted mean of all scores; NaN if there are none."""
        return float(self.sums.sum() / self.weights.sum()) if self.images else math.nan

    @property
    def error(self) -> float:
        """The mean's standard error, clustered by image. It needs two images."""
        residuals, size = self.sums - self.mean * self.weights, self.images
        return math.sqrt(size / (size - 1) * (residuals @ residuals)) / float(self.weights.sum())


class Estimate(NamedTuple):
    """A mean, its 95% interval over images (NaN with too few), and their number."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    images: int = 0


def estimates(samples: Sequence[ImageTotals]) -> list[Estimate]:
    """Return each mean with a seeded percentile bootstrap interval.

    The plain percentile interval is too narrow on few images, so its tails are taken further out,
    by as much as Student's t exceeds the normal: the "expanded" interval. No sample's interval
    depends on the others; those of one size only share the work of drawing.

    Example:
        >>> (estimate,) = estimates([ImageTotals.of([0.0, 1.0] * 50, range(100))])
        >>> round(estimate.low, 1), estimate.mean, round(estimate.high, 1)
        (0.4, 0.5, 0.6)
    """
    results = [Estimate(sample.mean, images=sample.images) for sample in samples]
    by_size = defaultdict(list)
    for at, sample in enumerate(samples):
        if sample.images >= FEWEST_FOR_INTERVAL:
            by_size[sample.images].append(at)
    for size, members in by_size.items():
        tail = special.ndtr(special.stdtrit(size - 1, ALPHA / 2) * math.sqrt(size / (size - 1)))
        means = resampled_means([samples[at] for at in members])
        for at, (low, high) in zip(members, np.quantile(means, [tail, 1 - tail], 0).T, strict=True):
            results[at] = results[at]._replace(low=float(low), high=float(high))
    return results


def seed_interval(mean: float, spread: float, seeds: int) -> tuple[float, float]:
    """Return Student's 95% interval for a mean of shares over seeds, cut off at 0 and 1."""
    reach = float(special.stdtrit(seeds - 1, 1 - ALPHA / 2)) * spread / math.sqrt(seeds)
    return max(mean - reach, 0.0), min(mean + reach, 1.0)


def resampled_means(samples: list[ImageTotals]) -> Floats:
    """Return (resamples, samples) means, drawing a few resamples at a time to bound memory."""
    sums, weights = (np.stack(part, axis=1) for part in zip(*samples, strict=True))
    size = len(sums)
    random = np.random.default_rng(_SEED)
    step = max(1, _DRAWS_AT_ONCE // size)
    means = []
    for start in range(0, RESAMPLES, step):
        rows = min(step, RESAMPLES - start)
        drawn = random.integers(size, size=(rows, size)) + size * np.arange(rows)[:, None]
        times = np.bincount(drawn.ravel(), minlength=rows * size).reshape(rows, size).astype(float)
        means.append(times @ sums / (times @ weights))
    return np.concatenate(means)


def p_value(differences: ImageTotals) -> float:
    """Return the two-sided p of a paired t-test, or NaN with fewer than two images.

    The standard error is clustered by image; with one difference for each, this is the usual test.
    Where every image differs by the same amount t is undefined, and the sign test stands in.
    """
    size, mean = differences.images, differences.mean
    if size < 2:
        return math.nan
    if (error := differences.error) <= 1e-9 * abs(mean):
        return 2.0 ** (1 - size) if mean else 1.0
    return float(2 * special.stdtr(size - 1, -abs(mean) / error))


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct a family of p-values by Holm's step-down method. NaN is no test, and stays NaN.

    Example:
        >>> holm([0.01, 0.04, 0.03])
        [0.03, 0.06, 0.06]
    """
    values = np.array(p_values, float)
    order = np.argsort(values)[: np.isfinite(values).sum()]
    scaled = values[order] * np.arange(len(order), 0, -1)
    values[order] = np.maximum.accumulate(scaled).clip(max=1)
    return values.tolist()
