"""Pictures with captions, laid out as a matplotlib figure."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

from lightning_xai.results.run import printable

_MAX_COLUMNS = 6
# In inches: the width of a picture, the space around it, and the height of a line of text.
_TILE, _GAP, _LINE = 2.2, 0.1, 0.18
_FONT_SIZE, _CHARACTERS_PER_INCH = 9, 14
_TEXT, _FAINT, _ALERT = "#1a1a1a", "#555555", "#b3261e"


class Tile(NamedTuple):
    """A picture, with a title and a caption above it, and perhaps a warning on it."""

    picture: Image.Image
    title: str
    caption: str
    warning: str | None = None


class _ShownOnce(Figure):
    """A notebook shows a cell's result and then each open figure, which would be this one twice."""

    def _ipython_display_(self) -> None:
        from IPython.display import display_png

        display_png(_as_png(self), raw=True)
        pyplot.close(self)


def pyplot_figure(
    groups: Sequence[Sequence[Tile]], notes: Sequence[str], warnings: Sequence[str]
) -> Figure:
    """Return a new pyplot figure.

    Args:
        groups: For each image, its own tile and then its maps'. All have the same length.
        notes: Paragraphs below the tiles.
        warnings: Paragraphs that stand out, below the notes.
    """
    return _draw(pyplot.figure(FigureClass=_ShownOnce), groups, notes, warnings)


def png(groups: Sequence[Sequence[Tile]], notes: Sequence[str], warnings: Sequence[str]) -> bytes:
    """Return the same figure as a PNG file's bytes, without pyplot."""
    return _as_png(_draw(Figure(), groups, notes, warnings))


def _as_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def _draw(
    figure: Figure, groups: Sequence[Sequence[Tile]], notes: Sequence[str], warnings: Sequence[str]
) -> Figure:
    rows = _rows(groups)
    # A row is as high as its highest picture, and a tall picture is narrowed to a square's height.
    shapes = [[tile.picture.height / tile.picture.width for tile in row if tile] for row in rows]
    heights = [_TILE * min(max(row), 1) for row in shapes]
    width = _GAP + max(2, *map(len, rows)) * (_TILE + _GAP)
    paragraphs = [(text, _FAINT) for text in notes] + [(text, _ALERT) for text in warnings]
    characters = int(width * _CHARACTERS_PER_INCH)
    footer = [(line, ink) for text, ink in paragraphs for line in textwrap.wrap(text, characters)]
    height = 2 * _GAP + sum(heights) + len(rows) * (2 * _LINE + _GAP) + len(footer) * _LINE
    figure.set_size_inches(width, height)
    figure.set_layout_engine("none")
    figure.set_facecolor("white")

    def write(x: float, y: float, text: str, ink: str, **style: Any) -> None:
        # Without parse_math, a name with two dollar signs would be read as a formula.
        style |= {"color": ink, "size": _FONT_SIZE, "va": "top", "parse_math": False}
        figure.text(x / width, 1 - y / height, printable(text), **style)

    y = _GAP
    for row, row_height in zip(rows, heights, strict=True):
        bottom = y + 2 * _LINE + row_height
        for column, tile in enumerate(row):
            if tile is None:
                continue
            x = _GAP + column * (_TILE + _GAP)
            write(x, y, _shortened(tile.title, 0.85), _TEXT, weight="bold")
            write(x, y + _LINE, _shortened(tile.caption, 1.05), _FAINT)
            place = (x / width, 1 - bottom / height, _TILE / width, row_height / height)
            axes = figure.add_axes(place, anchor="NW")
            axes.imshow(tile.picture, aspect="equal")
            axes.set_axis_off()
            if tile.warning:
                label = {"facecolor": _ALERT, "linewidth": 0, "pad": 2}
                write(x + _GAP, y + 2 * _LINE + _GAP, tile.warning, "white", bbox=label)
        y = bottom + _GAP
    for number, (line, ink) in enumerate(footer):
        write(_GAP, y + number * _LINE, line, ink)
    return figure


def _rows(groups: Sequence[Sequence[Tile]]) -> list[list[Tile | None]]:
    """Put short groups side by side, and break long ones so that maps stay right of their image."""
    if len(groups[0]) <= _MAX_COLUMNS:
        abreast = _MAX_COLUMNS // len(groups[0])
        starts = range(0, len(groups), abreast)
        return [[tile for group in groups[i : i + abreast] for tile in group] for i in starts]
    count = len(groups[0]) - 1
    step = math.ceil(count / math.ceil(count / (_MAX_COLUMNS - 1)))
    return [
        [None if start else image, *maps[start : start + step]]
        for image, *maps in groups
        for start in range(0, count, step)
    ]


def _shortened(text: str, share: float) -> str:
    """Fit a line above a picture. Its middle goes, since a path or a caption ends in its news."""
    most = int(share * _TILE * _CHARACTERS_PER_INCH)
    start = most // 2 - 1
    return text if len(text) <= most else f"{text[:start]}…{text[start + 1 - most :]}"
