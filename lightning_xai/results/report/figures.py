"""Charts of the curves that runs store."""

import base64
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from lightning_xai.results.report.meanings import meaning
from lightning_xai.results.report.pooling import Pool
from lightning_xai.results.report.training import Study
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
                lines.append(Line(row.caption, mean.index, mean, style, bool(row.control)))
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
        if (curves := group.curves)
    }
    for name, (title, ylabel) in _THRESHOLD_CHARTS.items():
        lines = []
        for style, (row, curves) in enumerate(seeds.items()):
            mean = curves[name].mean()
            lines.append(Line(row.caption, mean.index, mean, style, spread=curves[name].std()))
        if lines:
            yield Chart(title, "", line_chart(lines, "threshold t", ylabel, shares=True))
