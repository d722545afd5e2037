"""The numbers and the legend of a table, as every format prints them."""

import math
from collections import defaultdict
from typing import NamedTuple

from lightning_xai.results.report.labels import counted, listed
from lightning_xai.results.report.precision import FULL
from lightning_xai.results.report.statistics import FEWEST_FOR_INTERVAL, RESAMPLES, Estimate
from lightning_xai.results.report.tables import Column, Row, Table
from lightning_xai.viz.sheets import UNRELIABLE

MISSING = "–"
_MOST_DECIMALS = 6


class Printed(NamedTuple):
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


def printed(table: Table, row: Row, column: Column) -> Printed:
    """Return a cell's text."""
    cell = table.cells.get((row, column))
    if cell is None:
        return Printed()
    if math.isnan(cell.estimate.mean):
        return Printed(counts="n = 0")
    places = decimals(table, column)
    counts = [f"n = {cell.estimate.images:,}"] * (
        0 < cell.estimate.images < table.images_in(column)
    )
    counts += [counted(cell.seeds, "seed")] * (0 < cell.seeds < table.seeds_in(row))
    return Printed(
        number(cell.estimate.mean, places),
        "" if math.isnan(cell.spread) else number(cell.spread, places),
        interval(cell.estimate, places) or _between(*cell.seed_interval, places, "({}, {})"),
        ", ".join(counts),
        cell.marks,
        cell.best,
    )


def decimals(table: Table, column: Column) -> int:
    """Return the decimals that give a column's typical score about three significant digits."""
    means = [abs(cell.estimate.mean) for cell in table.column_cells(column).values()]
    sizes = sorted(mean for mean in means if mean > 0)
    if not sizes:
        return 3
    if column.cost and all(size.is_integer() for size in sizes):
        return 0
    size = sizes[len(sizes) // 2] if column.cost else sizes[-1]
    return 3 if 0.01 <= size < 10 else min(max(2 - math.floor(math.log10(size)), 1), _MOST_DECIMALS)


def number(value: float, places: int, sign: str = "") -> str:
    """Return a number with a true minus sign, or ``MISSING`` for NaN."""
    return MISSING if math.isnan(value) else f"{value:{sign}z.{places}f}".replace("-", "−")


def interval(estimate: Estimate, places: int) -> str:
    """Return ``[low, high]``, or nothing if there is no interval or it has no width."""
    return _between(estimate.low, estimate.high, places, "[{}, {}]")


def _between(low: float, high: float, places: int, form: str) -> str:
    ends = number(low, places), number(high, places)
    return "" if ends[0] == ends[1] else form.format(*ends)


def p_text(p: float) -> str:
    """Return a p-value as ``p < 0.001`` or ``p = 0.042``."""
    return "no test" if math.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def legend(table: Table) -> list[str]:
    """Return a sentence for each convention that the table uses."""
    cells = table.cells.values()
    directed = any(column.arrow for column in table.columns)
    sentences = {
        "Arrows point to better scores, and " * directed + "n counts the scored images.": True,
        f"Brackets: 95% bootstrap interval over images ({RESAMPLES:,} resamples), which leaves out "
        "how other seeds would differ.": any(
            cell.estimate.high > cell.estimate.low for cell in cells
        ),
        "Parentheses: 95% Student’s t interval over seeds, on these images.": any(
            cell.seed_interval[1] > cell.seed_interval[0] for cell in cells
        ),
        f"Fewer than {FEWEST_FOR_INTERVAL} images get no interval.": any(
            0 < cell.estimate.images < FEWEST_FOR_INTERVAL for cell in cells
        ),
        "±: standard deviation over seeds.": table.seeded,
        "Each score is of one seed.": not table.seeded,
        "Bold: the best mean on the images that all methods scored, if it significantly beats "
        "every control that has a score in its column.": any(cell.best for cell in cells),
        "†: not significantly different from the best.": any(cell.tied for cell in cells),
        "‡: does not significantly beat every control.": any(cell.weak for cell in cells),
        "Tests are two-sided paired t-tests over images, at the 5% level after Holm’s correction "
        "within each metric; they take the seeds as given.": any(cell.contrasts for cell in cells),
    }
    return [*(sentence for sentence, used in sentences.items() if used), _precisions(table)]


def caveats(table: Table) -> list[str]:
    """Return a sentence for each row whose maps cannot be trusted."""
    return [f"{row.name} is {UNRELIABLE}. {row.caveat}" for row in table.rows if row.caveat]


def _precisions(table: Table) -> str:
    """Return the precision of the scores, naming the rows or columns that are not in the usual."""
    parts: list[Row | Column] = [*table.rows, *table.columns]
    names = defaultdict(list)
    for part in parts:
        if part.precision:
            names[part.precision].append(part.name)
    usual = FULL if FULL in names else next(iter(names))
    others = [f"{kind} for {listed(own)}; " for kind, own in names.items() if kind != usual]
    return f"Precision: {''.join(others)}{'otherwise ' * bool(others)}{usual}."
