"""A table of methods × metrics, with its means, intervals, best scores and paired tests."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from lightning_xai.core.errors import counted
from lightning_xai.results.headings import heading
from lightning_xai.results.report.statistics import (
    ALPHA,
    Estimate,
    ImageTotals,
    SeedScores,
    estimates,
    holm,
    over_seeds,
    p_value,
)
from lightning_xai.viz.sheets import UNRELIABLE, marked

BEST = "best"
TIME = "Seconds"
# The metrics whose own passes a method searches, is trained on, or repeats.
_OPTIMISED = {
    "AHA": ("Deletion", "Insertion", "InsertionMinusDeletion"),
    "DiffMask": ("NegativePerturbation",),
    "GreedyInsertion": ("Insertion", "InsertionMinusDeletion"),
    "Occlusion": ("SingleDeletion", "Infidelity"),
}
_SIGNS = {True: 1, False: -1, None: 0}


@dataclass(frozen=True)
class Row:
    """A method with its settings.

    Attributes:
        name: Unique in its table.
        control: Which control it is, if it is one.
        scope: A method is tested against the controls that have the same scope.
        precision: That of a training run's scores.
        short_name: Shown in place of its name, where the table's title says the rest.
        caveat: Why its maps cannot be trusted. Such a row is marked, and is never the best.
        kinds: Its class, and those of the methods that it is built around.
    """

    name: str
    control: str | None = None
    scope: str = ""
    precision: str = ""
    short_name: str = ""
    caveat: str = ""
    kinds: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """Its name as a paper would print it."""
        return heading(self.short_name or self.name)

    @property
    def tag(self) -> str:
        """The word that follows its name, if any."""
        if self.control:
            return "control"
        return UNRELIABLE if self.caveat else ""

    @property
    def tagged(self) -> str:
        """What a printed table calls it."""
        return (self.short_name or self.name) + (f" ({self.tag})" if self.tag else "")

    @property
    def caption(self) -> str:
        """What a chart or a picture calls it."""
        return marked(heading(self.name), self.caveat)

    def optimises(self, column: "Column") -> bool:
        """Return whether it is made to score well on this metric, which then cannot judge it."""
        return any(column.base in _OPTIMISED.get(kind, ()) for kind in self.kinds)


#: The scores of each row's seeds on one metric.
Measured = Mapping[Row, Sequence[SeedScores]]


def pooled_caveat(seeds: Sequence[str]) -> str:
    """Return the caveat of a row, from that of each seed. One failed seed spoils the mean."""
    found = [caveat for caveat in seeds if caveat]
    if not found or len(seeds) == 1:
        return "".join(found)
    return f"For {len(found)} of {counted(len(seeds), 'seed')}: {found[0]}"


@dataclass(frozen=True)
class Column:
    """A metric with its protocol.

    Attributes:
        name: Unique in its table.
        kind: Its class, or for a training run its name.
        higher_is_better: ``None`` if neither direction is better.
        precision: That of an evaluation's scores.
        description: What it measures, in a sentence.
        inner: The class of the metric that it is built around, if any.
    """

    name: str
    kind: str
    higher_is_better: bool | None = None
    precision: str = ""
    description: str = ""
    inner: str = ""

    @property
    def base(self) -> str:
        """The class of the metric that scores the maps."""
        return self.inner or self.kind

    @property
    def label(self) -> str:
        """Its name as a paper would print it."""
        return heading(self.name)

    @property
    def controlled(self) -> bool:
        """Whether it is tested against the controls. They are best or worst by design in some."""
        by_design = ("Sensitivity", "Complexity", "TargetSensitivity", "ClippedInformation")
        return not self.cost and self.base not in by_design

    @property
    def decides(self) -> bool:
        """Whether beating the controls is a merit. Noise would beat them in a sanity check."""
        is_check = self.base in ("Randomisation", "Sparsity")
        return self.higher_is_better is not None and self.controlled and not is_check

    @property
    def cost(self) -> bool:
        """Whether it is a cost."""
        return self.kind in (TIME, "Passes")

    @property
    def arrow(self) -> str:
        """The better direction."""
        return {True: "↑", False: "↓", None: ""}[self.higher_is_better]

    @property
    def heading(self) -> str:
        """Its label, with its arrow."""
        return f"{self.label} {self.arrow}".strip()


class Contrast(NamedTuple):
    """A method minus a reference, on the images that both scored, with its corrected p."""

    reference: str
    difference: Estimate
    p: float

    @property
    def significant(self) -> bool:
        """Whether the two are significantly different."""
        return self.p < ALPHA


@dataclass
class Cell:
    """One method's score on one metric.

    Attributes:
        estimate: The mean over seeds, with its interval over images.
        seeds: How many seeds it pools.
        spread: The standard deviation of their means; NaN for one seed.
        best: Whether it leads the methods without a caveat, and beats every control.
        contrasts: Against the leading method, under ``BEST``, and against each kind of control.
        tied: Whether there is a best, and it is not significantly different from that.
        weak: Whether it does not significantly beat every control.
        beats_controls: Whether it does, and there is a control.
        tests: The corrected p against each row that it was tested with.
        seed_interval: The mean's 95% interval over seeds, where runs keep no per-image scores.
    """

    estimate: Estimate
    seeds: int
    spread: float
    best: bool = False
    contrasts: dict[str, Contrast] = field(default_factory=dict)
    tied: bool = False
    weak: bool = False
    beats_controls: bool = False
    tests: dict[Row, float] = field(default_factory=dict)
    seed_interval: tuple[float, float] = (math.nan, math.nan)


class ScoreTable:
    """Scores on one set of images.

    Args:
        title: Unique in the report.
        description: The images, and what sets this table apart from the others.
        images: How many images there are, scored or not; 0 if unknown.
        rows: Methods, then controls.
        measured: By column and row, the scores of each seed. Only these get a cell.
        ranked: Whether a row can be the best.
        heading: What the rows are.
    """

    def __init__(
        self,
        title: str,
        description: str,
        images: int,
        rows: list[Row],
        measured: Mapping[Column, Measured],
        ranked: bool = True,
        heading: str = "Method",
    ) -> None:
        self.title, self.description, self.images = title, description, images
        self.rows, self.columns, self.heading = rows, list(measured), heading
        self.cells = {
            (row, column): cell
            for column, scores in measured.items()
            for row, cell in compare(column, scores, ranked).items()
        }
        self.seeded = any(cell.seeds > 1 for cell in self.cells.values())
        self.caveats = [f"{row.name} is {UNRELIABLE}. {row.caveat}" for row in rows if row.caveat]

    def means(self) -> pd.DataFrame:
        """Return the mean of each row and column by their names, with NaN where there is none."""
        means = {(r.name, c.name): cell.estimate.mean for (r, c), cell in self.cells.items()}
        rows = pd.Index([row.name for row in self.rows], name="explainer")
        columns = pd.Index([column.name for column in self.columns], name="metric")
        return pd.Series(means).unstack().reindex(index=rows, columns=columns)

    def references(self, column: Column) -> dict[str, str]:
        """Name what a column's methods were tested against, by the key of their contrasts."""
        found = (cell.contrasts.items() for cell in self.column_cells(column).values())
        names = {
            kind: one.reference if kind == BEST else kind for own in found for kind, one in own
        }
        return dict(sorted(names.items()))

    def column_cells(self, column: Column) -> dict[Row, Cell]:
        """Return the cells of a column, in the order of the rows."""
        return {row: self.cells[row, column] for row in self.rows if (row, column) in self.cells}

    def images_in(self, column: Column) -> int:
        """Return the largest n in a column. A cell with fewer images states its own."""
        return max((cell.estimate.images for cell in self.column_cells(column).values()), default=0)

    def seeds_in(self, row: Row) -> int:
        """Return the most seeds in a row. A cell with fewer states its own."""
        cells = (self.cells.get((row, column)) for column in self.columns)
        return max((cell.seeds for cell in cells if cell), default=0)


def compare(column: Column, measured: Measured, ranked: bool = True) -> dict[Row, Cell]:
    """Return a cell for each row, from the scores of each of its seeds."""
    scored = {
        row: [one for one in seeds if not math.isnan(one.mean)] for row, seeds in measured.items()
    }
    per_image = {
        row: seeds
        for row, seeds in scored.items()
        if seeds and all(one.scores is not None for one in seeds)
    }
    intervals = dict(
        zip(per_image, estimates([*map(ImageTotals.of_seeds, per_image.values())]), strict=True)
    )
    cells = {}
    for row, seeds in scored.items():
        each = [one.mean for one in seeds]
        mean = float(np.mean(each)) if each else math.nan
        estimate = intervals.get(row, Estimate(mean))._replace(mean=mean)
        spread = float(np.std(each, ddof=1)) if len(each) > 1 else math.nan
        cells[row] = Cell(estimate, sum(one.seeds for one in seeds), spread)
    if not ranked:
        return cells

    means = {row: cells[row].estimate.mean for row in scored if scored[row] and not row.control}
    if len(means) > 1 and means.keys() <= per_image.keys():
        means = _on_common_images({row: per_image[row] for row in means}) or means
    sign = _SIGNS[column.higher_is_better]
    merit = {row: sign * mean for row, mean in means.items() if not row.caveat}
    leader = max(merit, key=merit.__getitem__) if sign and len(means) > 1 and merit else None
    rivals = {
        row: seeds for row, seeds in per_image.items() if column.controlled or not row.control
    }
    beating = _test(sign, cells, rivals, leader) if len(rivals) > 1 else set()
    for row in beating:
        cells[row].beats_controls = bool(sign)
    if not any(row.control and seeds for row, seeds in scored.items()):
        beating = set(means)
    for row in means:
        cells[row].weak = bool(sign) and column.controlled and row not in beating
    if leader is not None:
        for row in merit.keys() & beating:
            cells[row].best = math.isclose(merit[row], merit[leader])
        for cell in cells.values() if leader in beating else ():
            if BEST in cell.contrasts:
                cell.tied = not (cell.best or cell.contrasts[BEST].significant)
    return cells


def _on_common_images(rivals: Measured) -> dict[Row, float]:
    """Return the means on the images that all scored, if some scored more than those."""
    scores = {row: over_seeds(seeds) for row, seeds in rivals.items()}
    images = {row: one.index.get_level_values("id") for row, one in scores.items()}
    sets = [set(ids) for ids in images.values()]
    common = set.intersection(*sets)
    if not common or all(len(own) == len(common) for own in sets):
        return {}
    return {row: float(one[images[row].isin(common)].mean()) for row, one in scores.items()}


def _test(sign: int, cells: dict[Row, Cell], rivals: Measured, leader: Row | None) -> set[Row]:
    """Give each method its contrasts with the leader and the controls.

    Returns:
        The methods that are significantly better than every control that they can be paired with,
        which must be at least one of each kind.
    """
    frame = pd.concat([over_seeds(seeds) for seeds in rivals.values()], axis=1, sort=False)
    images = pd.factorize(frame.index.get_level_values("id"), sort=True)[0]
    values = dict(zip(rivals, frame.to_numpy().T, strict=True))

    def difference(row: Row, reference: Row) -> ImageTotals:
        return ImageTotals.of(values[row] - values[reference], images)

    # The leader is chosen by the same scores, so the family is every pair that it could be in.
    pairs = [pair for pair in itertools.combinations(rivals, 2) if _comparable(*pair)]
    corrected = holm([p_value(difference(*pair)) for pair in pairs])
    p = dict(zip(map(frozenset, pairs), corrected, strict=True))
    for (one, other), value in zip(pairs, corrected, strict=True):
        if not math.isnan(value):
            cells[one].tests[other] = cells[other].tests[one] = value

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
            wins[row].append(contrast.significant and sign * gap.mean > 0)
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
