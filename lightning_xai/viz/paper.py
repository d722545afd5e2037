"""A grid of images and maps for a paper: at a printed width, with captions and a colour bar."""

import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from lightning_xai.core.errors import InputError, require_valid
from lightning_xai.core.files import atomic_write
from lightning_xai.viz.overlays import overlay

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".pdf", ".png", ".svg")
# In inches: the space between pictures, a line of text, and the colour bar with its labels.
_GAP, _LINE, _BAR, _KEY = 0.04, 0.135, 0.07, 0.42
_SMALLEST, _LARGEST = 0.3, 2.2
_CHARACTERS_PER_INCH = 16
# With parse_math, a name with two dollar signs would be read as a formula.
_TEXT: dict[str, Any] = {"size": 8, "parse_math": False, "linespacing": 1.15}


class FigureRow(NamedTuple):
    """An image with its maps drawn over it, and what is written beside them."""

    caption: str
    pictures: Sequence[Image.Image]


def paper_figure(
    rows: Sequence[FigureRow],
    headings: Sequence[str],
    signed: Collection[bool],
    width: float,
    regression: bool = False,
) -> "Figure":
    """Return the figure.

    Args:
        rows: Each has a picture for each heading.
        headings: Of the columns.
        signed: Which kinds of map there are. Each kind gets a colour bar.
        width: The most that it may take, in inches. Text keeps its size of 8 points.
        regression: Whether the maps explain a value, and not a class.
    """
    from matplotlib.figure import Figure  # Slow to import.

    require_valid(("width", width, isinstance(width, int | float) and width > 0, "inches above 0"))
    # Captions run up the left side, so their lines depend on the pictures' size and change it.
    margin = 0.0
    for _ in range(3):
        side = min((width - margin) / len(headings) - _GAP, _LARGEST)
        if side < _SMALLEST:
            raise InputError(
                f"{len(headings)} columns do not fit in a width of {width} inches. Choose fewer "
                "methods, or give a larger width."
            )
        heights = [side * min(row.pictures[0].height / row.pictures[0].width, 1.5) for row in rows]
        captions = [_wrapped(row.caption, up) for row, up in zip(rows, heights, strict=True)]
        margin = max(margin, 2 * _GAP + _LINE * max(map(len, captions)))
    titles = [_wrapped(heading, side) for heading in headings]
    side = min(side, (width - margin) / len(headings) - _GAP)
    wide, top = margin + len(headings) * (side + _GAP), 2 * _GAP + _LINE * max(map(len, titles))
    high = top + sum(heights) + len(rows) * _GAP + _KEY
    figure = Figure(figsize=(wide, high), facecolor="white")

    def write(x: float, y: float, lines: list[str], **style: Any) -> None:
        figure.text(x / wide, 1 - y / high, "\n".join(lines), **_TEXT, **style)

    lefts = [margin + column * (side + _GAP) for column in range(len(headings))]
    for left, title in zip(lefts, titles, strict=True):
        write(left + side / 2, top - _GAP, title, ha="center", va="bottom")
    for row, caption, height in zip(rows, captions, heights, strict=True):
        style = {"rotation": 90, "ha": "right", "va": "center", "multialignment": "center"}
        write(margin - _GAP, top + height / 2, caption, **style)
        for left, picture in zip(lefts, row.pictures, strict=True):
            place = (left / wide, 1 - (top + height) / high, side / wide, height / high)
            axes = figure.add_axes(place)
            axes.imshow(picture)
            axes.set_axis_off()
        top += height + _GAP
    add_colour_bars(figure, signed, (margin, top + _GAP, wide - margin - _GAP), regression)
    return figure


def add_colour_bars(
    figure: "Figure", signed: Collection[bool], place: tuple[float, float, float], regression: bool
) -> None:
    """Draw the scale of each kind of map, in a strip with this left, top and width in inches."""
    (left, top, width), (wide, high) = place, figure.get_size_inches()
    kinds, grey = sorted(set(signed)), Image.new("RGB", (256, 1), "grey")
    ends = ("lowers", "0", "raises") if regression else ("against", "0", "for")
    for at, kind in enumerate(kinds):
        length = min(0.7 * width / len(kinds), 2.0)
        start = left + (at + 0.5) * width / len(kinds) - length / 2
        axes = figure.add_axes((start / wide, 1 - (top + _BAR) / high, length / wide, _BAR / high))
        ramp = np.linspace(-1 if kind else 0, 1, grey.width)[None]
        axes.imshow(overlay(grey, ramp, kind, limit=1), aspect="auto", extent=(0, 1, 0, 1))
        labels = ends if kind else ("least", "most")
        axes.set_xticks(np.linspace(0, 1, len(labels)), labels, size=7)
        axes.set_xlabel("signed attribution" if kind else "importance", size=7, labelpad=0)
        axes.set_yticks([])
        axes.tick_params(length=2, pad=1, width=0.5)
        axes.spines[:].set_linewidth(0.5)


def check_format(path: str | Path) -> Path:
    """Return a figure's path, and refuse one whose format is not known."""
    if (file := Path(path).expanduser()).suffix.lower() not in FORMATS or file.is_dir():
        raise InputError(f"Cannot write a figure to {path}. Give a .pdf, .png or .svg file.")
    return file


def save_figure(figure: "Figure", path: str | Path) -> None:
    """Write a figure at 300 dots per inch. A PDF gets TrueType fonts, as publishers ask."""
    from matplotlib import rc_context

    file = check_format(path)
    with rc_context({"pdf.fonttype": 42, "savefig.bbox": None}), atomic_write(file) as stream:
        figure.savefig(stream, format=file.suffix[1:].lower(), dpi=300)


def _wrapped(text: str, inches: float) -> list[str]:
    width = max(int(inches * _CHARACTERS_PER_INCH), 6)
    printable = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return [part for line in printable for part in textwrap.wrap(line, width)]
