"""How far a table's ranking can be believed, and what it allows one to conclude."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from lightning_xai.core.errors import counted
from lightning_xai.results.report.labels import first_few
from lightning_xai.results.report.statistics import (
    ALPHA,
    FEWEST_FOR_INTERVAL,
    ImageTotals,
    over_seeds,
    resampled_means,
)
from lightning_xai.results.report.tables import TIME, Column, Measured, Row, ScoreTable
from lightning_xai.viz.charts import Chart, Line

_POWER = 0.8
# Two methods have only two orders, so their agreement would say nothing.
_FEWEST_FOR_AGREEMENT = 3
_COST_AXES = {TIME: "seconds for one image", "Passes": "forward passes for one image"}


class ClosePair(NamedTuple):
    """Two methods that a metric does not tell apart.

    Attributes:
        column: The metric.
        ahead: The method with the better mean.
        behind: The other.
        lead: By how much, on the images that both scored.
        alone: How many images would settle it, if it were the only comparison.
        corrected: Likewise, among all the comparisons of its column.
    """

    column: Column
    ahead: Row
    behind: Row
    lead: float
    alone: float
    corrected: float


class Reliability:
    """The figures of a table's rankings. Controls and unreliable methods take no part.

    Attributes:
        first: By metric, each method's share of the resamples in which its mean is the best.
        consistency: By metric, Krippendorff's α of the rankings that single images give.
        agreement: For pairs of metrics, Kendall's τ between their rankings of the methods.
        close: Each leader with the methods that are tied with it, and tied neighbours.
    """

    def __init__(self, table: ScoreTable, measured: Mapping[Column, Measured]) -> None:
        self.first: dict[Column, dict[Row, float]] = {}
        self.consistency: dict[Column, float] = {}
        self.close: list[ClosePair] = []
        means: dict[Column, dict[Row, float]] = {}
        for column in table.columns:
            if column.cost or column.higher_is_better is None:
                continue
            rows, merits = _merits(column, measured[column])
            common = merits.dropna()
            totals = [ImageTotals.of_scores(common[at]) for at in common]
            if len(rows) < 2 or totals[0].images < FEWEST_FOR_INTERVAL:
                continue
            means[column] = {row: one.mean for row, one in zip(rows, totals, strict=True)}
            self.first[column] = dict(zip(rows, chances_of_first(totals), strict=True))
            self.consistency[column] = krippendorff_alpha(common.groupby("id").mean().to_numpy())
            self.close += _close_pairs(table, column, means[column], merits)
        self.agreement = {
            (one, other): _agreement(means[one], means[other])
            for one, other in itertools.combinations(means, 2)
            if len(means[one].keys() & means[other].keys()) >= _FEWEST_FOR_AGREEMENT
        }


def chances_of_first(merits: list[ImageTotals]) -> list[float]:
    """Return how often each has the highest mean, when their common images are resampled."""
    means = resampled_means(merits)
    leads = np.isclose(means, means.max(1, keepdims=True), rtol=1e-9, atol=0)
    return (leads / leads.sum(1, keepdims=True)).mean(0).tolist()


def krippendorff_alpha(scores: np.ndarray) -> float:
    """Return the ordinal α of (images, methods) scores, in which each image ranks the methods.

    Example:
        >>> krippendorff_alpha(np.array([[0.1, 0.5, 0.9], [0.0, 0.1, 0.2]]))
        1.0
    """
    # The ordinal distance of two values is the plain one between their ranks among all values.
    ranks = pd.DataFrame(scores).rank(axis=1).to_numpy()
    pooled = pd.Series(ranks.ravel()).rank().to_numpy().reshape(ranks.shape)
    expected = pooled.var(ddof=1)
    return float(1 - pooled.var(0, ddof=1).mean() / expected) if expected else math.nan


def images_needed(differences: ImageTotals, level: float) -> float:
    """Return how many images a paired test needs, to find this difference four times in five."""
    if not differences.mean:
        return math.inf
    quantile = special.ndtri(1 - level / 2)
    ratio = (quantile + special.ndtri(_POWER)) * differences.error / differences.mean
    # The second term is what a t-test needs beyond a test with a known deviation.
    return math.ceil(differences.images * ratio**2 + quantile**2 / 2)


def _merits(column: Column, measured: Measured) -> tuple[list[Row], pd.DataFrame]:
    """Return the competing methods, and a column of scores for each in which higher is better."""
    scores = {
        row: over_seeds(seeds)
        for row, seeds in measured.items()
        if not (row.control or row.caveat) and any(math.isfinite(one.mean) for one in seeds)
    }
    if not scores:
        return [], pd.DataFrame()
    frame = pd.concat(scores.values(), axis=1, ignore_index=True, sort=False)
    return [*scores], frame if column.higher_is_better else -frame


def _agreement(one: Mapping[Row, float], other: Mapping[Row, float]) -> float:
    """Return Kendall's τ-b over the methods that both rank."""
    rows = [row for row in one if row in other]
    first, second = (
        np.sign([means[a] - means[b] for a, b in itertools.combinations(rows, 2)])
        for means in (one, other)
    )
    pairs = math.sqrt((first @ first) * (second @ second))
    return float(first @ second / pairs) if pairs else math.nan


def _close_pairs(
    table: ScoreTable, column: Column, means: Mapping[Row, float], merits: pd.DataFrame
) -> Iterator[ClosePair]:
    places = {row: at for at, row in enumerate(means)}
    leader, *others = order = sorted(means, key=means.__getitem__, reverse=True)
    tests = sum(len(cell.tests) for cell in table.column_cells(column).values()) // 2
    pairs = [*((leader, row) for row in others), *itertools.pairwise(order)]
    for ahead, behind in dict.fromkeys(pairs):
        if table.cells[ahead, column].tests.get(behind, 0) >= ALPHA:
            gaps = ImageTotals.of_scores(merits[places[ahead]] - merits[places[behind]])
            alone, corrected = (images_needed(gaps, level) for level in (ALPHA, ALPHA / tests))
            yield ClosePair(
                column, ahead, behind, gaps.mean, alone, max(corrected, gaps.images + 1)
            )


def cost_charts(table: ScoreTable) -> list[Chart]:
    """Return a chart of each metric against time, or else passes, if the table has either."""
    costs = sorted((one for one in table.columns if one.cost), key=lambda one: one.kind != TIME)
    if not costs:
        return []
    cells = table.column_cells(costs[0]).items()
    cost = {row: one.estimate.mean for row, one in cells if one.estimate.mean > 0}
    cost = {row: value for row, value in cost.items() if not row.control}
    if len(set(cost.values())) < 2:
        return []
    span, charts = [min(cost.values()) / 1.3, max(cost.values()) * 1.3], []
    for column in _deciding(table):
        lines = []
        for style, row in enumerate(table.rows):
            cell = table.cells.get((row, column))
            if cell is None or math.isnan(cell.estimate.mean):
                continue
            mean, low, high, _ = cell.estimate
            if row.control:
                lines.append(Line(row.caption, span, [mean, mean], style, control=True))
            elif row in cost:
                lines.append(Line(row.caption, [cost[row]], [mean], style, ends=([low], [high])))
        if lines:
            advice = f"The {'top' if column.higher_is_better else 'bottom'} left is best."
            axes = _COST_AXES[costs[0].kind], "mean score"
            charts.append(Chart(column.heading, advice, lines, axes, logarithmic=True))
    return charts


def conclusion(table: ScoreTable) -> str:
    """Return, in one or two sentences, what a table shows. It is empty if nothing is ranked."""
    columns, methods = _deciding(table), [row for row in table.rows if not row.control]
    if not (columns and methods):
        return ""

    has_others = any(one.arrow and not (one.cost or one.decides) for one in table.columns)

    def metrics(some: Sequence[Column]) -> str:
        is_all = len(some) == len(columns) > 2 and not has_others
        return f"all {len(columns)} metrics" if is_all else _names(some, "metrics")

    def where(row: Row, mark: str) -> list[Column]:
        return [one for one in columns if getattr(table.cells.get((row, one)), mark, False)]

    beating = {row: where(row, "beats_controls") for row in methods if not row.caveat}
    if not any(beating.values()):
        images = counted(max(map(table.images_in, columns)), "image")
        which = "No reliable method" if len(beating) < len(methods) else "No method"
        scope = "any of " * (len(columns) > 1) + metrics(columns) if has_others else "any metric"
        return f"{which} is shown to beat every control on {scope}, with {images}."

    def caveats(row: Row, own: Sequence[Column]) -> list[str]:
        """Say where a method's lead is within chance, and which metrics it optimises."""
        level = {
            one: [r for r in beating if r != row and one in where(r, "best") + where(r, "tied")]
            for one in own
            if table.cells[row, one].best
        }
        rivals = list(dict.fromkeys(rival for some in level.values() for rival in some))
        close, found = [one for one in level if level[one]], []
        if rivals:
            is_everywhere = len(close) == len(level)
            scope = "" if is_everywhere else f" on {metrics(close)}"
            if all(level[one] == rivals for one in close):
                found.append(f"is not significantly ahead of {_names(rivals, 'methods')}{scope}")
            else:
                found.append(f"is not significantly ahead of every other method{scope}")
        if optimised := [one for one in own if row.optimises(one)]:
            found.append(f"optimises {_names(optimised, 'metrics')}")
        return found

    def merit(row: Row) -> list[int]:
        marks = where(row, "best"), beating[row]
        return [sum(not row.optimises(one) for one in own) for own in marks] + [len(marks[1])]

    top = max(beating, key=merit)
    won = where(top, "best")
    own = won or beating[top]
    claimed = [*own]
    first = f"{top.label} {'is best, and beats' if won else 'beats'} every control"
    first += f"{',' if won else ''} on {metrics(own)}"
    rest = [f"it {' and '.join(found)}"] if (found := caveats(top, own)) else []
    for row in beating:
        if theirs := [one for one in where(row, "best") if one not in claimed]:
            but = " and ".join(caveats(row, theirs))
            rest.append(f"{row.label} is best on {metrics(theirs)}{but and f', but {but}'}")
            claimed += theirs
    if unbeaten := [one for one in columns if not any(one in own for own in beating.values())]:
        nobody = "no method is" if len(methods) > 1 else "it is not"
        rest.append(f"{nobody} shown to beat every control on {metrics(unbeaten)}")
    if not rest:
        return f"{first}."
    second = "; ".join(rest)
    is_ours = second.startswith(("it ", "no method is"))
    return f"{first}. {second[0].upper() + second[1:] if is_ours else second}."


def _deciding(table: ScoreTable) -> list[Column]:
    """Return the columns that can say which method is better."""
    return [one for one in table.columns if one.decides]


def _names(items: Sequence[Row | Column], plural: str) -> str:
    return first_few([item.label for item in items], f"more {plural}")
