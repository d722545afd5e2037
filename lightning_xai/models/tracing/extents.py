"""Where a grid of features lies on the image, after the network has cropped or padded it.

A grid is drawn evenly over its extent. Kernels and resizing keep the extent, so that of an ordinary
network is the whole image, even if its kernels have no padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from lightning_xai.models.tracing import receptive_fields


class Span(NamedTuple):
    """A stretch of one side of the image, which itself runs from 0 to 1."""

    start: float = 0.0
    end: float = 1.0

    def widened(self, before: float, after: float) -> "Span":
        """Return it with these shares of its length added at each end, or taken if negative."""
        length = self.end - self.start
        return Span(self.start - before * length, self.end + after * length)


class GridExtent(NamedTuple):
    """A rectangle in the plane of the image; by default, the image."""

    y: Span = Span()
    x: Span = Span()

    def along(self, side: int, span: Span) -> "GridExtent":
        """Return it with another span for y (0) or x (1)."""
        return GridExtent(self.y, span) if side else GridExtent(span, self.x)

    def pixels(self, size: Sequence[int]) -> tuple[range, range]:
        """Return its rows and columns in an image of (H, W). With padding they lie beyond it."""
        ends = [
            (round(span.start * n), round(span.end * n)) for span, n in zip(self, size, strict=True)
        ]
        rows, columns = (range(start, max(end, start + 1)) for start, end in ends)
        return rows, columns

    def is_whole(self, size: Sequence[int]) -> bool:
        """Return whether it is an image of (H, W), to the nearest pixel."""
        return self.pixels(size) == (range(size[0]), range(size[1]))

    def place(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Return (..., h, w) maps of this extent as maps of the whole image of (H, W).

        They are returned as they are if the two are the same. Otherwise they get the image's size:
        pixels outside the extent are 0, and what lies on padding is left out.

        Example:
            >>> import torch
            >>> GridExtent(x=Span(0.5, 1.5)).place(torch.ones(1, 2), (1, 4))
            tensor([[0., 0., 1., 1.]])
        """
        if self.is_whole(size):
            return maps
        rows, columns = self.pixels(size)
        *others, height, width = maps.shape
        shrinks = len(rows) < height or len(columns) < width
        planes = maps.reshape(-1, 1, height, width)
        drawn = F.interpolate(planes, (len(rows), len(columns)), mode="bilinear", antialias=shrinks)
        margins = columns.start, size[1] - columns.stop, rows.start, size[0] - rows.stop
        return F.pad(drawn, margins).reshape(*others, *size)


WHOLE = GridExtent()


def merged(extents: Sequence[GridExtent]) -> GridExtent:
    """Return the extent of tensors that are joined: of each edge, the nearest to the image's own.

    So the parts of a split make the whole again, and a shifted branch does not move the trunk.
    """
    y, x = (
        Span(
            min((span.start for span in spans), key=abs),
            min((span.end for span in spans), key=lambda end: abs(end - 1)),
        )
        for spans in zip(*extents, strict=True)
    )
    return GridExtent(y, x)


def cropped(extent: GridExtent, before: Tensor, after: Tensor) -> GridExtent:
    """Return what is left of an extent when only some elements are kept, given the boxes."""
    for side, (old, new) in enumerate(
        zip(receptive_fields.edges(before), receptive_fields.edges(after), strict=True)
    ):
        if not len(new):
            return extent
        (start, end), (first, last) = ((int(e[:, 0].min()), int(e[:, 1].max())) for e in (old, new))
        # Taking every second element loses less than one step, and is no crop.
        starts = new[:, 0].unique()
        step = int(starts[-1] - starts[0]) / max(len(starts) - 1, 1)
        if (first - start) + (end - last) > max(step - receptive_fields.ROUNDING, 0):
            lost = (start - first) / (end - start), (last - end) / (end - start)
            extent = extent.along(side, extent[side].widened(*lost))
    return extent


def filled(
    places: Tensor, extent: GridExtent, axis: int, pads: Sequence[int]
) -> tuple[Tensor, GridExtent]:
    """Make padding at both ends of an axis a part of the grid, and widen the extent to hold it."""
    direction = receptive_fields.direction(places, axis)
    if direction is None or not any(pads):
        return receptive_fields.padded(places, axis, pads), extent
    side, sign = direction
    shares = [pad / places.shape[axis] for pad in pads][::sign]
    wider = extent.along(side, extent[side].widened(*shares))
    return receptive_fields.respaced(places, axis, pads, side, sign), wider


def shortened(places: Tensor, extent: GridExtent, axis: int, cells: int) -> GridExtent:
    """Return the extent without so many cells at the end of an axis."""
    if not cells or (direction := receptive_fields.direction(places, axis)) is None:
        return extent
    side, sign = direction
    return extent.along(side, extent[side].widened(*[0, -cells / places.shape[axis]][::sign]))


def trimmed(places: Tensor, extent: GridExtent, axis: int, cells: int) -> GridExtent:
    """Return the extent after a kernel has used up so many cells of padding at each end."""
    if (
        cells <= 0
        or extent == WHOLE
        or (direction := receptive_fields.direction(places, axis)) is None
    ):
        return extent
    span = extent[direction[0]]
    inner = span.widened(*[-cells / places.shape[axis]] * 2)
    start, end = max(span.start, min(inner.start, 0)), min(span.end, max(inner.end, 1))
    return extent.along(direction[0], Span(start, end))
