"""The numbers and the legend of a table, as every format prints them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lightning_xai.core.errors import counted
from lightning_xai.results.report.labels import listed
from lightning_xai.results.report.statistics import FEWEST_FOR_INTERVAL, RESAMPLES
from lightning_xai.results.report.tables import Column, Row, ScoreTable

MISSING = "–"
_MOST_DECIMALS = 6
_MOST_IMAGES = 100_000


class CellText(NamedTuple):
    """A cell as text. Parts that do not apply are empty.

    Attributes:
        mean: Or ``MISSING``.
        spread: Over seeds, without its sign.
        interval: Over images in brackets, or over seeds in parentheses.
        counts: Its images and seeds, where they are fewer than its column's and its row's.
        marks: From the paired tests.
        best: Whether it is bold.
    """

    mean: str = MISSING
    spread: str = ""
    interval: str = ""
    counts: str = ""
    marks: str = ""
    best: bool = False

    @property
    def details(self) -> str:
        """The interval and the counts."""
        return f"{self.interval} {self.counts}".strip()

    def line(self, bold: str) -> str:
        """Return all parts in one line, with the mean in the form ``bold`` if it is the best."""
        mean = bold.format(self.mean) if self.best else self.mean
        parts = (mean + self.marks, self.spread and f"± {self.spread}", self.details)
        return " ".join(filter(None, parts))


def format_cells(table: ScoreTable, row: Row, columns: Sequence[Column]) -> list[CellText]:
    """Return the text of a row's cells in these columns."""
    return [_format_cell(table, row, column) for column in columns]


def _format_cell(table: ScoreTable, row: Row, column: Column) -> CellText:
    cell = table.cells.get((row, column))
    if cell is None:
        return CellText()
    if math.isnan(cell.estimate.mean):
        return CellText(counts="n = 0")
    places = decimals(table, column)
    counts = []
    if 0 < cell.estimate.images < table.images_in(column):
        counts.append(f"n = {cell.estimate.images:,}")
    if 0 < cell.seeds < table.seeds_in(row):
        counts.append(counted(cell.seeds, "seed"))
    return CellText(
        number(cell.estimate.mean, places),
        "" if math.isnan(cell.spread) else number(cell.spread, places),
        interval(cell.estimate.low, cell.estimate.high, places)
        or interval(*cell.seed_interval, places, "({}, {})"),
        ", ".join(counts),
        ("†" if cell.tied else "") + ("‡" if cell.weak else "") + "§" * row.optimises(column),
        cell.best,
    )


def decimals(table: ScoreTable, column: Column) -> int:
    """Return the decimals that give a column's typical score about three significant digits."""
    means = [abs(cell.estimate.mean) for cell in table.column_cells(column).values()]
    sizes = sorted(mean for mean in means if mean > 0)
    if not sizes:
        return 3
    if column.cost and all(size.is_integer() for size in sizes):
        return 0
    size = sizes[len(sizes) // 2] if column.cost else sizes[-1]
    # A regression's scores can lie close together, far from 0.
    if size >= 10 and not column.cost and 0 < (spread := sizes[-1] - sizes[0]) < 1:
        return min(1 - math.floor(math.log10(spread)), _MOST_DECIMALS)
    return 3 if 0.01 <= size < 10 else min(max(2 - math.floor(math.log10(size)), 1), _MOST_DECIMALS)


def number(value: float, places: int, sign: str = "") -> str:
    """Return a number with a true minus sign, or ``MISSING`` for NaN."""
    return MISSING if math.isnan(value) else f"{value:{sign}z.{places}f}".replace("-", "−")


def interval(low: float, high: float, places: int, form: str = "[{}, {}]") -> str:
    """Return ``[low, high]``, or nothing if there is no interval or it has no width."""
    ends = number(low, places), number(high, places)
    return "" if ends[0] == ends[1] else form.format(*ends)


def percent(share: float) -> str:
    """Return a chance in whole percent, without claiming certainty.

    Example:
        >>> percent(0.001), percent(0.456), percent(1.0)
        ('< 1%', '46%', '> 99%')
    """
    return "< 1%" if share < 0.005 else "> 99%" if share > 0.995 else f"{share:.0%}"


def rough_count(count: float) -> str:
    """Return a number of images, rounded up to two digits.

    Example:
        >>> rough_count(87), rough_count(1234), rough_count(math.inf)
        ('87', '1,300', 'over 100,000')
    """
    if count > _MOST_IMAGES:
        return f"over {_MOST_IMAGES:,}"
    step = 10 ** max(len(str(int(count))) - 2, 0)
    return f"{math.ceil(count / step) * step:,}"


def p_text(p: float) -> str:
    """Return a p-value as ``p < 0.001`` or ``p = 0.042``."""
    return "no test" if math.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def legend(table: ScoreTable) -> str:
    """Return a sentence for each convention that the table uses."""
    cells = table.cells.values()
    resampled = any(cell.estimate.high > cell.estimate.low for cell in cells)
    over_seeds = any(cell.seed_interval[1] > cell.seed_interval[0] for cell in cells)
    few = any(0 < cell.estimate.images < FEWEST_FOR_INTERVAL for cell in cells)
    sentences = {
        "Arrows point to better scores.": any(column.arrow for column in table.columns),
        "n is the number of scored images.": True,
        f"Brackets: 95% bootstrap interval over images ({RESAMPLES:,} resamples). It does not "
        "include the variation between seeds.": resampled,
        "Parentheses: 95% Student’s t interval over seeds, on these images.": over_seeds,
        f"Fewer than {FEWEST_FOR_INTERVAL} images get no interval.": few,
        "±: standard deviation over seeds.": table.seeded,
        "Each score comes from one seed.": not table.seeded,
        "Bold: the best mean on the images that all methods scored, if it is significantly better "
        "than every control that has a score in its column.": any(cell.best for cell in cells),
        "†: not significantly different from the best.": any(cell.tied for cell in cells),
        "‡: not significantly better than every control.": any(cell.weak for cell in cells),
        "§: the method optimises this metric, so judge it by the others.": any(
            row.optimises(column) for row, column in table.cells
        ),
        "Tests are two-sided paired t-tests over images, at the 5% level after Holm’s correction "
        "within each metric. They do not cover other seeds.": any(c.contrasts for c in cells),
    }
    return " ".join([*(text for text, used in sentences.items() if used), _precisions(table)])


def _precisions(table: ScoreTable) -> str:
    """Return the precision of the scores, naming the rows or columns that are not in the usual."""
    parts: list[Row | Column] = [*table.rows, *table.columns]
    names = defaultdict(list)
    for part in parts:
        if part.precision:
            names[part.precision].append(part.name)
    usual = "float32" if "float32" in names else next(iter(names))
    others = [f"{kind} for {listed(own)}; " for kind, own in names.items() if kind != usual]
    return f"Precision: {''.join(others)}{'otherwise ' if others else ''}{usual}."
