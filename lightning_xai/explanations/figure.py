"""Pictures with captions, laid out as a matplotlib figure."""

import io
import math
import textwrap
from typing import Any

from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

from lightning_xai.explanations.images import Panel
from lightning_xai.results.run import printable

_MAX_COLUMNS = 6
# In inches: the width of a picture among many and among few, the gap, and a line of text.
_SIDE, _LARGE_SIDE, _GAP, _LINE = 2.2, 3.4, 0.1, 0.17
_CHARACTERS_PER_INCH, _BOLD_CHARACTERS_PER_INCH = 14, 11
# With parse_math, a name with two dollar signs would be read as a formula.
_TEXT: dict[str, Any] = {"size": 9, "va": "top", "linespacing": 1.25, "parse_math": False}
_TITLE: dict[str, Any] = {"color": "#1a1a1a", "weight": "bold"}
_NOTE: dict[str, Any] = {"color": "#555555"}
_WARNING: dict[str, Any] = {"color": "#b3261e"}
_LABEL: dict[str, Any] = {"color": "white", "bbox": {"color": "#b3261e", "pad": 2}}


class PanelFigure(Figure):
    """A notebook shows a cell's result and then all open figures, so this one closes when shown."""

    def _ipython_display_(self) -> None:
        # IPython would prefer its own formatter of figures to a _repr_png_.
        from IPython.display import display_png

        display_png(self.as_png(), raw=True)
        pyplot.close(self)

    def as_png(self) -> bytes:
        """Return the bytes of a PNG file."""
        stream = io.BytesIO()
        self.savefig(stream, format="png", dpi=100)
        return stream.getvalue()


def draw(
    groups: list[list[Panel]], notes: list[str], warnings: list[str], in_pyplot: bool, per_map: int
) -> PanelFigure:
    """Return a new figure.

    Args:
        groups: For each image, its own panel and then those of its maps. All have one length.
        notes: Paragraphs below the pictures.
        warnings: Paragraphs in red, below those.
        in_pyplot: Whether pyplot knows the figure, and so can open it in a window.
        per_map: How many panels each map has. They stay in one row.
    """
    rows = _rows(groups, per_map)
    columns = max(map(len, rows))
    side = _LARGE_SIDE if columns <= 3 and len(rows) <= 2 else _SIDE
    width = _GAP + columns * (side + _GAP)
    texts: list[tuple[float, float, str, dict[str, Any]]] = []
    pictures: list[tuple[float, float, float, Image.Image]] = []
    # Places are in inches from the top left corner, since the height is known only at the end.
    y = _GAP
    for row in rows:
        panels = {_GAP + column * (side + _GAP): panel for column, panel in enumerate(row) if panel}
        captions = [_wrapped(panel.caption, side, max_lines=5) for panel in panels.values()]
        top = y + (1 + max(map(len, captions))) * _LINE
        # A row is as high as its highest picture, and no picture is higher than a square.
        tallest = max(panel.picture.height / panel.picture.width for panel in panels.values())
        row_height = side * min(tallest, 1)
        for (x, panel), caption in zip(panels.items(), captions, strict=True):
            texts.append((x, y, _shortened(panel.title, side), _TITLE))
            texts.append((x, y + _LINE, "\n".join(caption), _NOTE))
            if warning := "unreliable" if panel.unreliable else panel.defect:
                texts.append((x + _GAP, top + _GAP, warning, _LABEL))
            pictures.append((x, top, row_height, panel.picture))
        y = top + row_height + _GAP
    for paragraphs, style in ((notes, _NOTE), (warnings, _WARNING)):
        for lines in (_wrapped(paragraph, width - _GAP) for paragraph in paragraphs):
            texts.append((_GAP, y, "\n".join(lines), style))
            y += len(lines) * _LINE
    height = y + _GAP
    figure: Any = pyplot.figure(FigureClass=PanelFigure) if in_pyplot else PanelFigure()
    figure.set(size_inches=(width, height), layout_engine="none", facecolor="white")
    for x, top, row_height, picture in pictures:
        place = (x / width, 1 - (top + row_height) / height, side / width, row_height / height)
        axes = figure.add_axes(place, anchor="NW")
        axes.imshow(picture, aspect="equal")
        axes.set_axis_off()
    for x, top, text, style in texts:
        figure.text(x / width, 1 - top / height, printable(text), **_TEXT, **style)
    return figure


def _rows(groups: list[list[Panel]], per_map: int) -> list[list[Panel | None]]:
    """Put short groups side by side, and break long ones so that maps stay right of their image."""
    if len(groups[0]) <= _MAX_COLUMNS:
        abreast = _MAX_COLUMNS // len(groups[0])
        starts = range(0, len(groups), abreast)
        return [[panel for group in groups[i : i + abreast] for panel in group] for i in starts]
    count = len(groups[0]) - 1
    lines = math.ceil(count / per_map / ((_MAX_COLUMNS - 1) // per_map))
    step = math.ceil(count / per_map / lines) * per_map
    return [
        [None if start else image, *maps[start : start + step]]
        for image, *maps in groups
        for start in range(0, count, step)
    ]


def _wrapped(text: str, inches: float, max_lines: int | None = None) -> list[str]:
    wrapper = textwrap.TextWrapper(int(inches * _CHARACTERS_PER_INCH), max_lines=max_lines)
    return [line for part in text.split("\n") for line in wrapper.wrap(part)]


def _shortened(title: str, inches: float) -> str:
    """Leave out the middle of a long title, since paths often differ only at their ends."""
    most = int(inches * _BOLD_CHARACTERS_PER_INCH)
    start = most // 3
    return title if len(title) <= most else f"{title[:start]}…{title[start + 1 - most :]}"
