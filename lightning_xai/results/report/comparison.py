"""Filling one column of a table: means, intervals, the best method, and paired tests."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_xai.results.report.statistics import Estimate, Sample, estimates, holm, p_value
from lightning_xai.results.report.tables import BEST, Cell, Column, Contrast, Row

UNIT = ["model", "id", "target"]


class Measurement(NamedTuple):
    """What one seed of a method scored on a metric.

    Attributes:
        mean: NaN if the metric applied to no image.
        scores: The finite scores, indexed by ``UNIT``, if the run kept them. Two methods are
            paired only where all three agree.
        is_seed: False for a control, and for a score that is itself taken across seeds.
        across: How many seeds such a score is taken across.
    """

    mean: float
    scores: pd.Series | None = None
    is_seed: bool = True
    across: int = 0

    @classmethod
    def of(cls, scores: pd.Series) -> "Measurement":
        """Take the mean of the finite scores."""
        scores = scores[np.isfinite(scores)]
        return cls(float(scores.mean()), scores)


def image_sample(scores: pd.Series, weights: np.ndarray | float = 1.0) -> Sample:
    """Add up scores by the ``id`` in their index."""
    return Sample.of(scores, pd.factorize(scores.index.get_level_values("id"), True)[0], weights)


def over_seeds(measurements: Sequence[Measurement]) -> pd.Series:
    """Return each unit's score, averaged over the seeds that share its model."""
    scores = [one.scores for one in measurements if one.scores is not None]
    return scores[0] if len(scores) == 1 else pd.concat(scores).groupby(level=UNIT).mean()


def compare(column: Column, measured: Mapping[Row, Sequence[Measurement]]) -> dict[Row, Cell]:
    """Return a cell for each row, from one measurement for each of its seeds."""
    scored = {
        row: [one for one in seeds if not math.isnan(one.mean)] for row, seeds in measured.items()
    }
    per_image = {
        row: seeds
        for row, seeds in scored.items()
        if seeds and all(one.scores is not None for one in seeds)
    }
    intervals = dict(zip(per_image, estimates([*map(_pooled, per_image.values())]), strict=True))
    cells = {}
    for row, seeds in scored.items():
        each = [one.mean for one in seeds]
        estimate = intervals.get(row) or Estimate(float(np.mean(each)) if each else math.nan)
        spread = float(np.std(each, ddof=1)) if len(each) > 1 else math.nan
        cells[row] = Cell(estimate, sum(one.is_seed + one.across for one in seeds), spread)

    means = {row: cells[row].estimate.mean for row in scored if scored[row] and not row.control}
    if len(means) > 1 and means.keys() <= per_image.keys():
        means = _on_common_images({row: per_image[row] for row in means}) or means
    merit = {row: column.sign * mean for row, mean in means.items() if not row.caveat}
    ranked = column.sign and len(means) > 1
    leader = max(merit, key=merit.__getitem__) if ranked and merit else None
    rivals = {row: seeds for row, seeds in per_image.items() if not (column.cost and row.control)}
    beating = _test(column, cells, rivals, leader) if len(rivals) > 1 else set()
    if not any(row.control and seeds for row, seeds in scored.items()):
        beating = set(means)
    for row in means:
        cells[row].weak = bool(column.sign) and not column.cost and row not in beating
    if leader is not None:
        for row in merit.keys() & beating:
            cells[row].best = math.isclose(merit[row], merit[leader])
        for cell in cells.values() if leader in beating else ():
            if BEST in cell.contrasts:
                cell.tied = not (cell.best or cell.contrasts[BEST].significant)
    return cells


def _on_common_images(rivals: Mapping[Row, Sequence[Measurement]]) -> dict[Row, float]:
    """Return the means on the images that all scored, if some scored more than those."""
    scores = {row: over_seeds(seeds) for row, seeds in rivals.items()}
    images = {row: one.index.get_level_values("id") for row, one in scores.items()}
    sets = [set(ids) for ids in images.values()]
    common = set.intersection(*sets)
    if not common or all(len(own) == len(common) for own in sets):
        return {}
    return {row: float(one[images[row].isin(common)].mean()) for row, one in scores.items()}


def _pooled(seeds: Sequence[Measurement]) -> Sample:
    """Weigh the scores so that their mean is the mean of the seeds' means."""
    scores = [one.scores for one in seeds if one.scores is not None]
    weights = np.concatenate([np.full(len(one), 1 / len(one)) for one in scores])
    return image_sample(pd.concat(scores), weights)


def _test(
    column: Column,
    cells: dict[Row, Cell],
    rivals: Mapping[Row, Sequence[Measurement]],
    leader: Row | None,
) -> set[Row]:
    """Give each method its contrasts with the leader and the controls.

    Returns:
        The methods that are significantly better than every control that they can be paired with,
        which must be at least one of each kind.
    """
    frame = pd.concat([over_seeds(seeds) for seeds in rivals.values()], axis=1, sort=False)
    images = pd.factorize(frame.index.get_level_values("id"), sort=True)[0]
    values = dict(zip(rivals, frame.to_numpy().T, strict=True))

    def difference(row: Row, reference: Row) -> Sample:
        return Sample.of(values[row] - values[reference], images)

    # The leader is chosen by the same scores, so the family is every pair that it could be in.
    pairs = [pair for pair in itertools.combinations(rivals, 2) if _comparable(*pair)]
    corrected = holm([p_value(difference(*pair)) for pair in pairs])
    p = dict(zip(map(frozenset, pairs), corrected, strict=True))

    wanted = [
        (row, reference)
        for row, reference in itertools.permutations(rivals, 2)
        if not row.control and _comparable(row, reference)
        if reference.control or reference == leader
    ]
    wins: dict[Row, list[bool]] = defaultdict(list)
    for (row, reference), gap in zip(
        wanted, estimates([difference(*pair) for pair in wanted]), strict=True
    ):
        contrast = Contrast(reference.name, gap, p[frozenset((row, reference))])
        cell, kind = cells[row], reference.control or BEST
        if kind not in cell.contrasts or gap.images > cell.contrasts[kind].difference.images:
            cell.contrasts[kind] = contrast
        # A control that was scored for other weights has no image in common with this row.
        if reference.control and gap.images:
            wins[row].append(contrast.significant and column.sign * gap.mean > 0)
    return {
        row
        for row, won in wins.items()
        if all(won)
        and all(one.difference.images for kind, one in cells[row].contrasts.items() if kind != BEST)
    }


def _comparable(one: Row, other: Row) -> bool:
    if one.control and other.control:
        return False
    return one.scope == other.scope or not (one.control or other.control)
