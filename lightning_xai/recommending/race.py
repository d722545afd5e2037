"""A race of methods on the same images, from which clear losers are dropped early."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from lightning_xai.core import derive_seed
from lightning_xai.results.report.statistics import ALPHA, ImageTotals, p_value

FIRST_LOOK = 8
_UPSET = 2
_MOST_RACED, _MOST_FRESH = 256, 64
#: The numbers of fresh images after which a confirmation may end.
EARLY_ENDS = (16, 32)


class Race:
    """Takes the scores of a few images at a time, where higher is better.

    The scores are looked at after 8, 12, 16, 24, 32 … images, which are fixed in advance. At a
    look, a method is dropped if another that still runs is better by a one-sided paired t-test.
    Each test has an equal share of 5%, over all looks and all rivals. So the chance that the
    method with the best true mean is ever dropped is at most 5%, as far as the t-test holds.

    It does not hold for a method that wins rarely but by much, until such a win is seen. So each
    test adds one imagined image, on which the loser wins by two standard deviations of the scores.

    Args:
        methods: Their names.
        most_images: It ends after so many.

    Attributes:
        running: The methods that have not been dropped.
        scores: Each method's, for as many images as it ran. NaN is no score.
        beaten_by: For each method that was dropped, the one that beat it.

    Example:
        >>> race, good = Race(["a", "b"], 100), np.linspace(0.8, 0.9, 8)
        >>> race.add({"a": good, "b": good / 2})
        >>> race.is_over, race.leader, race.beaten_by
        (True, 'a', {'b': 'a'})
    """

    def __init__(self, methods: Sequence[str], most_images: int) -> None:
        doubled = (first << step for step in itertools.count() for first in (FIRST_LOOK, 12))
        self._looks = [*itertools.takewhile(lambda size: size < most_images, doubled), most_images]
        self._level = ALPHA / len(self._looks) / max(len(methods) - 1, 1)
        self.running, self.images = list(methods), 0
        self.scores: dict[str, list[float]] = {name: [] for name in methods}
        self.beaten_by: dict[str, str] = {}

    @property
    def is_over(self) -> bool:
        """Whether one method is left, or all the images are used."""
        return self.images >= (self._looks[0 if len(self.running) < 2 else -1])

    @property
    def wanted(self) -> int:
        """How many more images there are before the next look."""
        return next(size for size in self._looks if size > self.images) - self.images

    @property
    def leader(self) -> str:
        """The running method with the best mean, on the images that all of them scored."""
        table = np.array([self.scores[name] for name in self.running])
        common = table[:, np.isfinite(table).all(0)]
        return self.running[int(common.sum(1).argmax())]

    def add(self, scores: Mapping[str, Sequence[float]]) -> None:
        """Take every running method's scores of the next images, up to :attr:`wanted` of them."""
        for name in self.running:
            self.scores[name] += map(float, scores[name])
        self.images = len(self.scores[self.running[0]])
        if self.images in self._looks:
            self._look()

    def _look(self) -> None:
        means = {name: totals(self.scores[name]).mean for name in self.running}
        ranked = sorted(self.running, key=lambda name: np.nan_to_num(-means[name], nan=math.inf))
        # Only a method with a better mean can beat another, so the first is never dropped.
        for better, worse in itertools.combinations(ranked, 2):
            pair = self.scores[better], self.scores[worse]
            if worse in self.running and _beats(*pair, self._level):
                self.running.remove(worse)
                self.beaten_by[worse] = better


def is_confirmed_early(leader: Sequence[float], controls: Iterable[Sequence[float]]) -> bool:
    """Return whether the scores on fresh images so far can end the confirmation.

    The test at its end is two-sided at 5%, so it confirms wrongly at most 2.5% of the time, as far
    as the t-test holds. The early ends share the other 2.5%. Every control must be beaten, so the
    controls need no correction.
    """
    level = ALPHA / 2 / len(EARLY_ENDS)
    return len(leader) in EARLY_ENDS and all(
        totals(np.subtract(leader, one)).images >= FIRST_LOOK and _beats(leader, one, level)
        for one in controls
    )


def _beats(ahead: Sequence[float], behind: Sequence[float], level: float) -> bool:
    """Return the answer of a one-sided paired t-test, with the imagined image of :class:`Race`."""
    spread = max(np.nan_to_num(pd.Series(scores).std()) for scores in (ahead, behind))
    lead = totals(np.append(np.subtract(ahead, behind), -_UPSET * spread))
    return lead.mean > 0 and p_value(lead) / 2 < level


def dealt(images: Iterable[str], seed: int) -> tuple[list[str], list[str]]:
    """Return the ids of the images to race on, in order, and of those that confirm the winner."""
    ids = sorted(images, key=lambda one: derive_seed(seed, "race", one))
    fresh = min(len(ids) // 2, _MOST_FRESH)
    return ids[fresh:][:_MOST_RACED], ids[:fresh]


def totals(scores: Sequence[float] | np.ndarray) -> ImageTotals:
    """Return one score for each image, without those that are NaN."""
    return ImageTotals.of(scores, np.arange(len(scores)))
