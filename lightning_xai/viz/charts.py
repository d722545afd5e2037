"""Line charts: SVG for one column of a paper, and a picture of a run's threshold curves."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#332288", "#882255", "#999933"),
)
_MARKERS = "osD^vPX"
_DASHES = ("--", ":", "-.")
_MOST_MARKERS = 12
_LEGEND_CHARACTERS = 54
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    # Names stay text: they are not read as formulas, and the viewer's fonts draw them.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "lightning_xai",
}


@dataclass(frozen=True)
class Line:
    """One series.

    Attributes:
        name: Its entry in the legend.
        x: (P,) positions.
        y: (P,) values.
        style: Lines with the same number look the same in every chart.
        control: Whether to draw it grey and dashed.
        spread: (P,) half heights of error bars.
        labels: A text beside each point.
        ends: (P,) lower and (P,) upper ends of intervals.
    """

    name: str
    x: Sequence[Any]
    y: Sequence[float]
    style: int
    control: bool = False
    spread: Sequence[float] | None = None
    labels: Sequence[str] = ()
    ends: tuple[Sequence[float], Sequence[float]] | None = None


@dataclass(frozen=True)
class Chart:
    """A line chart, before it is drawn.

    Attributes:
        title: Its caption, which stays outside the picture.
        advice: How to read it, which does too.
        lines: One or more.
        axes: The labels of x and y.
        xticks: If given, the x axis is logarithmic and has these ticks.
        shares: Whether the y axis runs from 0 to 1 whatever the values.
        logarithmic: Whether the x axis is, with ticks of its own choice.
    """

    title: str
    advice: str
    lines: list[Line]
    axes: Sequence[str]
    xticks: Sequence[int] = ()
    shares: bool = False
    logarithmic: bool = False


def line_chart(chart: Chart) -> bytes:
    """Return a chart as SVG, with its legend below."""
    from matplotlib import rc_context  # Slow to import, and needed only for a report.
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    lines, (xlabel, ylabel) = chart.lines, chart.axes
    width = min(max(len(line.name) for line in lines), _LEGEND_CHARACTERS)
    names = [textwrap.fill(_printable(line.name), max(width, 1)) for line in lines]
    columns = min(len(lines), max(1, _LEGEND_CHARACTERS // (width + 6)))
    tallest = np.array_split([name.count("\n") + 1 for name in names], columns)
    below = 0.55 + 0.175 * max(column.sum() for column in tallest)
    height = below + 2.3
    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        figure = Figure(figsize=(3.9, height))
        axes = figure.add_axes((0.19, below / height, 0.78, 2.2 / height))
        handles = [_draw(axes, line) for line in lines]
        axes.set(xlabel=_printable(xlabel), ylabel=textwrap.fill(_printable(ylabel), 42))
        if chart.shares:
            axes.set_ylim(-0.03, 1.03)
        if chart.logarithmic:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            steps = (1,) if high > 100 * low else (1, 2, 5) if high > 4 * low else range(1, 10)
            axes.xaxis.set_major_locator(LogLocator(subs=tuple(steps)))
            axes.xaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()
        if chart.xticks:
            axes.set_xscale("log", base=2)
            axes.set_xticks(chart.xticks, [str(tick) for tick in chart.xticks])
            axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6", linewidth=0.6)
        legend = figure.legend(
            handles,
            ["name"] * len(lines),
            loc="lower center",
            ncols=columns,
            frameon=False,
            fontsize=8.5,
            columnspacing=1.2,
        )
        # Set afterwards, because a legend may drop a name that starts with an underscore.
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)
        drawn = io.BytesIO()
        figure.savefig(drawn, format="svg", metadata={"Date": None, "Creator": None})
    return drawn.getvalue()


def threshold_figure(curves: Mapping[str, Sequence[float]]) -> Image.Image:
    """Plot the result of ``ThresholdCurves``: one panel for each side that is removed."""
    from matplotlib.figure import Figure  # Slow to import, and needed only when a run ends.
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    sides = {"unimportant": "a < t", "important": "a ≥ t"}
    score = next(name for name in curves if "_without_" in name).partition("_")[0]
    label = {"auroc": "AUROC", "r2": "R²"}.get(score, score)
    for axes, (side, rule) in zip(figure.subplots(1, 2, sharey=True), sides.items(), strict=True):
        thresholds, masked = curves["threshold"], curves[f"masked_{side}"]
        axes.plot(thresholds, curves[f"{score}_without_{side}"], "o-", label=label)
        axes.plot(thresholds, masked, "--", color="grey", label="share of patches removed")
        axes.set(title=f"Without {side} patches ({rule})", xlabel="threshold t")
        # R² has no lower bound, and below −1 its size no longer matters.
        axes.set_ylim(-1.03 if score == "r2" else -0.03, 1.03)
        if score == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=120)
    return Image.open(drawn).convert("RGB")


def _draw(axes: Any, line: Line) -> Any:
    x, y = np.asarray(line.x, float), np.asarray(line.y, float)
    colour = "#6b6b6b" if line.control else _COLOURS[line.style % len(_COLOURS)]
    (handle,) = axes.plot(
        x,
        y,
        color=colour,
        linewidth=1.3,
        linestyle=_DASHES[line.style % len(_DASHES)] if line.control else "-",
        marker="" if line.control and len(x) > 1 else _MARKERS[line.style % len(_MARKERS)],
        markersize=3.5,
        markevery=1 + len(x) // _MOST_MARKERS,
    )
    if line.spread is not None and np.isfinite(line.spread).any():
        axes.errorbar(x, y, np.nan_to_num(line.spread), fmt="none", ecolor=colour, elinewidth=0.8)
    if line.ends is not None:
        axes.vlines(x, *line.ends, color=colour, linewidth=0.8)
        handle.set(linestyle="", markersize=5.5)
    for label, *point in zip(line.labels, x, y, strict=False):
        axes.annotate(label, point, (4, 4), textcoords="offset points", color=colour, fontsize=8)
    if line.labels:
        axes.margins(0.12)
    return handle


def _printable(text: str) -> str:
    """Replace what XML cannot hold."""
    return "".join(character if character.isprintable() else " " for character in text)
