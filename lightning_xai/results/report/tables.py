"""A methods × metrics table, before it takes the form of a page or a file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_xai.results.report.labels import counted
from lightning_xai.results.report.statistics import ALPHA, Estimate
from lightning_xai.viz.sheets import UNRELIABLE, marked

BEST = "best"
TIME, _PASSES = "Seconds", "Passes"
_ARROWS = {True: "↑", False: "↓", None: ""}


@dataclass(frozen=True)
class Row:
    """A method with its settings.

    Attributes:
        name: Unique in its table.
        control: Which control it is, if it is one.
        scope: A method is tested against the controls that have the same scope.
        precision: That of a training run's scores.
        short_name: Printed in place of its name, where the table's title says the rest.
        caveat: Why its maps cannot be trusted. Such a row is marked, and is never the best.
    """

    name: str
    control: str | None = None
    scope: str = ""
    precision: str = ""
    short_name: str = ""
    caveat: str = ""

    @property
    def label(self) -> str:
        """What a printed table calls it."""
        return self.short_name or self.name

    @property
    def tag(self) -> str:
        """The word that follows its label, if any."""
        return "control" if self.control else UNRELIABLE * bool(self.caveat)

    @property
    def caption(self) -> str:
        """What a chart or a picture calls it."""
        return marked(self.name, self.caveat)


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
    """

    name: str
    kind: str
    higher_is_better: bool | None = None
    precision: str = ""

    @property
    def cost(self) -> bool:
        """Whether it is a cost, on which no method is expected to beat a control."""
        return self.kind in (TIME, _PASSES)

    @property
    def arrow(self) -> str:
        """The better direction."""
        return _ARROWS[self.higher_is_better]

    @property
    def sign(self) -> int:
        """The factor that makes higher better, or 0."""
        return {True: 1, False: -1, None: 0}[self.higher_is_better]


class Contrast(NamedTuple):
    """A method minus a reference, on the images that both scored, with its corrected p."""

    reference: str
    difference: Estimate
    p: float

    @property
    def significant(self) -> bool:
        """Whether the two are shown to differ."""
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
        seed_interval: The mean's 95% interval over seeds, where runs keep no per-image scores.
    """

    estimate: Estimate
    seeds: int
    spread: float
    best: bool = False
    contrasts: dict[str, Contrast] = field(default_factory=dict)
    tied: bool = False
    weak: bool = False
    seed_interval: tuple[float, float] = (math.nan, math.nan)

    @property
    def marks(self) -> str:
        """The signs that follow its mean."""
        return "†" * self.tied + "‡" * self.weak


@dataclass(frozen=True)
class Table:
    """Scores on one set of images.

    Attributes:
        title: Unique in the report.
        description: The images, and what sets this table apart from the others.
        images: How many images there are, scored or not; 0 if unknown.
        rows: Methods, then controls.
        columns: Metrics.
        cells: Only where a metric was measured.
        heading: What the rows are.
    """

    title: str
    description: str
    images: int
    rows: list[Row]
    columns: list[Column]
    cells: dict[tuple[Row, Column], Cell]
    heading: str = "Method"

    @property
    def seeded(self) -> bool:
        """Whether any cell pools several seeds."""
        return any(cell.seeds > 1 for cell in self.cells.values())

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
