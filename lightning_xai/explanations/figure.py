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
# In inches: the width of a picture among many and among few, the gap, and a line of text.
_SIDE, _LARGE_SIDE, _GAP, _LINE = 2.2, 3.4, 0.1, 0.17
_CHARACTERS_PER_INCH, _BOLD_CHARACTERS_PER_INCH = 14, 12
# With parse_math, a name with two dollar signs would be read as a formula.
_TEXT: dict[str, Any] = {"size": 9, "va": "top", "linespacing": 1.25, "parse_math": False}
_TITLE: dict[str, Any] = {"color": "#1a1a1a", "weight": "bold"}
_NOTE: dict[str, Any] = {"color": "#555555"}
_WARNING: dict[str, Any] = {"color": "#b3261e"}
_LABEL: dict[str, Any] = {"color": "white", "bbox": {"color": "#b3261e", "pad": 2}}


class CaptionedPicture(NamedTuple):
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
    groups: Sequence[Sequence[CaptionedPicture]], notes: Sequence[str], warnings: Sequence[str]
) -> Figure:
    """Return a new pyplot figure.

    Args:
        groups: For each image, its own tile and then its maps'. All have the same length.
        notes: Paragraphs below the tiles.
        warnings: Paragraphs that stand out, below the notes.
    """
    return _draw(pyplot.figure(FigureClass=_ShownOnce), groups, notes, warnings)


def png(
    groups: Sequence[Sequence[CaptionedPicture]], notes: Sequence[str], warnings: Sequence[str]
) -> bytes:
    """Return the same figure as a PNG file's bytes, without pyplot."""
    return _as_png(_draw(Figure(), groups, notes, warnings))


def _as_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=100)
    return stream.getvalue()


def _draw(
    figure: Figure,
    groups: Sequence[Sequence[CaptionedPicture]],
    notes: Sequence[str],
    warnings: Sequence[str],
) -> Figure:
    rows = _rows(groups)
    columns = max(map(len, rows))
    side = _LARGE_SIDE if columns <= 3 and len(rows) <= 2 else _SIDE
    width = _GAP + columns * (side + _GAP)
    texts: list[tuple[float, float, str, dict[str, Any]]] = []
    pictures: list[tuple[float, float, float, Image.Image]] = []
    # Places are in inches from the top left corner, since the height is known only at the end.
    y = _GAP
    for row in rows:
        tiles = {_GAP + column * (side + _GAP): tile for column, tile in enumerate(row) if tile}
        captions = [_wrapped(tile.caption, side, max_lines=3) for tile in tiles.values()]
        top = y + (1 + max(map(len, captions))) * _LINE
        # A row is as high as its highest picture, and no picture is higher than a square.
        tallest = max(tile.picture.height / tile.picture.width for tile in tiles.values())
        row_height = side * min(tallest, 1)
        for (x, tile), caption in zip(tiles.items(), captions, strict=True):
            texts.append((x, y, _shortened(tile.title, side), _TITLE))
            texts.append((x, y + _LINE, "\n".join(caption), _NOTE))
            if tile.warning:
                texts.append((x + _GAP, top + _GAP, tile.warning, _LABEL))
            pictures.append((x, top, row_height, tile.picture))
        y = top + row_height + _GAP
    for paragraphs, style in ((notes, _NOTE), (warnings, _WARNING)):
        for lines in (_wrapped(paragraph, width - _GAP) for paragraph in paragraphs):
            texts.append((_GAP, y, "\n".join(lines), style))
            y += len(lines) * _LINE
    height = y + _GAP
    figure.set(size_inches=(width, height), layout_engine="none", facecolor="white")
    for x, top, row_height, picture in pictures:
        place = (x / width, 1 - (top + row_height) / height, side / width, row_height / height)
        axes = figure.add_axes(place, anchor="NW")
        axes.imshow(picture, aspect="equal")
        axes.set_axis_off()
    for x, top, text, style in texts:
        figure.text(x / width, 1 - top / height, printable(text), **_TEXT, **style)
    return figure


def _rows(groups: Sequence[Sequence[CaptionedPicture]]) -> list[list[CaptionedPicture | None]]:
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


def _wrapped(text: str, inches: float, max_lines: int | None = None) -> list[str]:
    return textwrap.wrap(text, int(inches * _CHARACTERS_PER_INCH), max_lines=max_lines)


def _shortened(title: str, inches: float) -> str:
    """Leave out the middle of a long title, since paths often differ only at their ends."""
    most = int(inches * _BOLD_CHARACTERS_PER_INCH)
    start = most // 3
    return title if len(title) <= most else f"{title[:start]}…{title[start + 1 - most :]}"
