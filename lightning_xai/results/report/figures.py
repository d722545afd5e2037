"""The charts of a report."""

import base64
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from lightning_xai.results.report.labels import canonical, distinct_names
from lightning_xai.results.report.meanings import meaning
from lightning_xai.results.report.pooling import Pool
from lightning_xai.results.report.tables import Cell, Row
from lightning_xai.results.report.training import Study, patch_size
from lightning_xai.viz.charts import Line, line_chart

_AREA = {True: "A higher curve is better.", False: "A lower curve is better.", None: ""}
_THRESHOLD_CHARTS = {
    "accuracy_without_unimportant": ("Without unimportant patches (a < t)", "accuracy"),
    "accuracy_without_important": ("Without important patches (a ≥ t)", "accuracy"),
    "masked_unimportant": ("Unimportant patches", "share of patches with a < t"),
}


class Chart(NamedTuple):
    """A chart, with its title and how to read it."""

    title: str
    advice: str
    svg: bytes

    @property
    def picture(self) -> str:
        """The chart as a data URL."""
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


def score_curves(pool: Pool) -> Iterator[Chart]:
    """Yield each metric's mean curves, over images and seeds."""
    for column in pool.table.columns:
        lines, thinned = [], []
        for style, row in enumerate(pool.table.rows):
            seeds = [
                run.curves[(run.curves["explainer"] == name) & (run.curves["metric"] == metric)]
                for run, name, metric in pool.sources.get((row, column), ())
            ]
            if any(seed["value"].notna().any() for seed in seeds):
                mean = pd.concat(seeds).groupby("point")["value"].mean()
                lines.append(Line(row.name, mean.index, mean, style, bool(row.control)))
                counts = pd.concat(seeds).groupby("point")["count"].sum()
                if lost := (counts.max() - counts).sum():
                    thinned.append(f"{row.name}: {lost / counts.max() / len(counts):.0%}")
        if lines:
            _, xlabel, ylabel = meaning(column.kind)
            drawn = line_chart(
                lines, xlabel, str(pool.specs[column].settings.get("reading", ylabel))
            )
            advice = _AREA[column.higher_is_better]
            if thinned:
                advice += f" Points left out, where a map was constant: {', '.join(thinned)}."
            yield Chart(f"{column.name} {column.arrow}", advice, drawn)


def threshold_curves(study: Study) -> Iterator[Chart]:
    """Yield accuracy as the patches on either side of a threshold are removed."""
    seeds = {
        row: pd.concat(curves).groupby(level=0)
        for row, group in study.groups.items()
        if (curves := [run.curves for run in group.runs if run.curves is not None])
    }
    for name, (title, ylabel) in _THRESHOLD_CHARTS.items():
        lines = []
        for style, (row, curves) in enumerate(seeds.items()):
            mean = curves[name].mean()
            lines.append(Line(row.name, mean.index, mean, style, spread=curves[name].std()))
        if lines:
            yield Chart(title, "", line_chart(lines, "threshold t", ylabel, shares=True))


def patch_size_charts(study: Study) -> Iterator[Chart]:
    """Yield accuracy against sparsity, and d against the patch size."""
    columns = {column.name: study.table.column_cells(column) for column in study.table.columns}
    accuracy, sparsity, d = (
        columns.get(name, {}) for name in ("accuracy", "sparsity", "segmentation_difference")
    )
    families = _families(study)
    if sum(map(len, families.values())) < 2:
        return
    trade_offs, distances = [], []
    for style, (name, rows) in enumerate(families.items()):
        if both := {size: row for size, row in rows.items() if row in accuracy and row in sparsity}:
            x = [sparsity[row].estimate.mean for row in both.values()]
            labels = [f"p={size}" for size in both]
            trade_offs.append(_line(name, x, [accuracy[r] for r in both.values()], style, labels))
        if scored := {size: d[row] for size, row in rows.items() if row in d}:
            distances.append(_line(name, [*scored], [*scored.values()], style))
    if trade_offs:
        advice = "Up and to the left is better. p is the patch size."
        xlabel = "sparsity (mean importance)"
        yield Chart("Accuracy against sparsity", advice, line_chart(trade_offs, xlabel, "accuracy"))
    scopes = {row.scope: size for rows in families.values() for size, row in rows.items()}
    sizes = sorted(set(scopes.values()))
    if distances and len(sizes) > 1:
        controls: dict[str, dict[int, float]] = defaultdict(dict)
        for row, cell in d.items():
            if row.control and row.scope in scopes:
                controls[row.control][scopes[row.scope]] = cell.estimate.mean
        for style, (name, means) in enumerate(controls.items()):
            distances.append(
                Line(name, sorted(means), [means[p] for p in sorted(means)], style, True)
            )
        advice = "Lower is better. Each patch size is scored on its own grid."
        drawn = line_chart(distances, "patch size", "segmentation difference d", xticks=sizes)
        yield Chart("Segmentation difference by patch size", advice, drawn)


def _families(study: Study) -> dict[str, dict[int, Row]]:
    """Join the rows that differ only in patch size, and in the layers that give that size."""
    rows: dict[str, dict[int, Row]] = defaultdict(dict)
    about: dict[str, tuple[str, dict[str, Any]]] = {}
    for row, group in study.groups.items():
        if (size := patch_size(group.settings)) is not None:
            layers = ("patch_size", "_strides", "_widths")
            rest = {k: v for k, v in group.settings.items() if not k.endswith(layers)}
            if size in rows[canonical(rest)]:
                rest = group.settings
            rows[canonical(rest)][size] = row
            about[canonical(rest)] = group.runs[0].method, rest
    names = distinct_names([name for name, _ in about.values()], [s for _, s in about.values()])
    return {name: rows[key] for name, key in zip(names, about, strict=True)}


def _line(
    name: str, x: list[Any], cells: list[Cell], style: int, labels: list[str] | None = None
) -> Line:
    means, spreads = [cell.estimate.mean for cell in cells], [cell.spread for cell in cells]
    return Line(name, x, means, style, spread=spreads, labels=labels or ())
