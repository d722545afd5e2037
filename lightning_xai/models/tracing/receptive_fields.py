"""The part of the image that each element of a tensor stands for, and that a whole grid covers.

A box is four int16: for y and then x, ``SIDE - start`` and ``end``. So the union of boxes is their
maximum, and zeros mean no part at all. The four are packed into the bits of one float64, so that a
tensor of boxes has the shape of the tensor that it describes and can be sliced, permuted or padded
by the very same call. Axes along which nothing changes are broadcast, not stored.

A grid is drawn evenly over its extent. Cropping and padding change the extent. Kernels and resizing
keep it, so that of an ordinary network is the whole image, even if its kernels have no padding.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.hardware import to_device

SIDE = 2**14 - 1
"""The length of each side of the image, in the units of boxes."""

ROUNDING = 2.5
"""By how much lengths that are made from several boxes can differ, and still be the same."""


def pixel_boxes(shape: Sequence[int]) -> Tensor:
    """Return the boxes of a (B, C, H, W) image."""
    ys, xs = (torch.linspace(0, SIDE, n + 1, dtype=torch.float64).round() for n in shape[-2:])
    parts = SIDE - ys[:-1, None], ys[1:, None], SIDE - xs[:-1], xs[1:]
    return _pack(torch.stack(torch.broadcast_tensors(*parts), -1).short()).expand(*shape)


def no_boxes(shape: Sequence[int]) -> Tensor:
    """Return the boxes of a tensor that stands for no part of the image."""
    return torch.zeros((), dtype=torch.float64).expand(tuple(shape))


def is_uniform(boxes: Tensor) -> bool:
    """Return whether every element stands for the same part, as after global pooling."""
    parts = _unpack(boxes).view(-1, 4)
    return bool((parts == parts[:1]).all())


def union(boxes: Tensor, axes: Sequence[int]) -> Tensor:
    """Join the boxes along these axes, which keep a length of 1."""
    if boxes.ndim == 0:
        return boxes
    shape = [1 if {i, i - boxes.ndim} & set(axes) else n for i, n in enumerate(boxes.shape)]
    return _pack(_unpack(boxes).amax([axis % boxes.ndim for axis in axes], True)).expand(shape)


def finest(options: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """Return the narrowest of several boxes at each element, or the first of equals.

    This is why a residual stream keeps its places when attention or a gate is applied to it.
    """

    def narrower(first: Tensor, second: Tensor) -> Tensor:
        lengths = [pair.sum(-1, keepdim=True) for pair in (first, second)]
        old, new = (length.masked_fill(length == 0, 3 * SIDE) for length in lengths)
        # Equal boxes can differ by one through rounding.
        return torch.where(new + 1 < old, second, first)

    if len(options) < 2:
        return options[0].expand(tuple(shape)) if options else no_boxes(shape)
    best = functools.reduce(narrower, (_unpack(boxes).unflatten(-1, (2, 2)) for boxes in options))
    return _pack(best.flatten(-2)).expand(tuple(shape))


def strided(boxes: Tensor, axis: int, count: int, reach: int, stride: int, padding: int) -> Tensor:
    """Return the boxes after a kernel of this reach has taken ``count`` steps along an axis.

    A step stands for the ``stride`` inputs at the kernel's centre, not for all that it sees.
    """
    starts = torch.arange(count) * stride - padding
    centre = _windows(boxes, axis, starts + (reach - 1) // 2 - (stride - 1) // 2, stride)
    # The centre may lie in padding that was added beforehand.
    parts = torch.where(centre == 0, _windows(boxes, axis, starts, reach), centre)
    return _pack(parts).expand(*boxes.shape[:axis], count, *boxes.shape[axis + 1 :])


def resized(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """Return (B, C, h, w) boxes after adaptive pooling or interpolation to this size."""
    parts = _unpack(union(boxes, [1])).expand(-1, 1, *boxes.shape[2:], 4)[:, 0].movedim(-1, 1)
    pooled = [min(old, new) for old, new in zip(boxes.shape[2:], size, strict=True)]
    shrunk = F.adaptive_max_pool2d(parts.float(), pooled)
    grown = F.interpolate(shrunk, tuple(size), mode="bilinear", align_corners=True)
    return _pack(grown.round().short().movedim(1, -1)[:, None])


def edges(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (n, 2) starts and ends along y and along x, without the empty boxes."""
    parts = _unpack(boxes).view(-1, 4).long()
    parts = parts[parts.any(1)]
    parts[:, ::2] = SIDE - parts[:, ::2]
    return parts[:, :2], parts[:, 2:]


def direction(boxes: Tensor, axis: int) -> tuple[int, int] | None:
    """Return whether an axis runs along y (0) or x (1), and forwards (1) or backwards (-1)."""
    line = _line(boxes, axis).long()
    line = line[line.any(1)]
    travel = (line[-1:] - line[:1]).sum(0).tolist()
    moves = [(side, travel[2 * side + 1] - travel[2 * side]) for side in (0, 1)]
    moves = [(side, 1 if distance > 0 else -1) for side, distance in moves if distance]
    return moves[0] if len(moves) == 1 else None


def unpadded(boxes: Tensor, axis: int) -> tuple[Tensor, tuple[int, int]]:
    """Return the boxes without the padding at both ends of an axis, and how wide that was.

    Padding has empty boxes, or, if it is circular, those of the other end.
    """
    line = _line(boxes, axis).long()
    filled, count = line.any(1).nonzero()[:, 0].tolist(), len(line.unique(dim=0))
    if 0 < len(filled) < len(line):
        first, count = filled[0], filled[-1] + 1 - filled[0]
    elif 1 < count < len(line) and torch.equal(line[count:], line[:-count]):
        # The longest jump is from one end to the other.
        first = int(line[: count + 1].diff(dim=0).abs().sum(1).argmax() + 1) % count
        if not 0 <= len(line) - first - count < count:
            return boxes, (0, 0)
    else:
        return boxes, (0, 0)
    return boxes.narrow(axis, first, count), (first, len(line) - first - count)


def padded(boxes: Tensor, axis: int, pads: Sequence[int]) -> Tensor:
    """Return the boxes with the first and the last along an axis repeated so many more times."""
    if not any(pads):
        return boxes
    steps = torch.arange(-pads[0], boxes.shape[axis] + pads[1])
    shape = *boxes.shape[:axis], len(steps), *boxes.shape[axis + 1 :]
    return _pack(_windows(boxes, axis, steps, 1)).expand(shape)


def respaced(boxes: Tensor, axis: int, pads: Sequence[int], side: int, sign: int) -> Tensor:
    """As :func:`padded`, but evenly spaced in the axis's :func:`direction`, and so all distinct."""
    longer, old = padded(boxes, axis, pads), edges(boxes)[side]
    cuts = torch.linspace(int(old.min()), int(old.max()), longer.shape[axis] + 1).round().short()
    spans = torch.stack([SIDE - cuts[:-1], cuts[1:]], 1)
    parts = _unpack(longer)
    parts.movedim(axis, -2)[..., 2 * side : 2 * side + 2] = spans if sign > 0 else spans.flip(0)
    return _pack(parts).expand(longer.shape)


@dataclass(frozen=True, eq=False)
class Layout:
    """How a layer's output holds a grid of feature vectors.

    Attributes:
        shape: The output's shape for one image.
        batch_axis: The axis of the images.
        channel_axis: The axis of the features.
        cells: (h, w) indices into the other axes, flattened. Class and register tokens are absent.
    """

    shape: tuple[int, ...]
    batch_axis: int
    channel_axis: int
    cells: Tensor

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns."""
        rows, columns = self.cells.shape
        return rows, columns

    def arrange(self, output: Tensor) -> Tensor:
        """Return (B, D, h, w), the same way up as the image."""
        flat = output.movedim((self.batch_axis, self.channel_axis), (0, 1)).flatten(2)
        return flat[:, :, to_device(self.cells, flat.device)]


def find_layout(boxes: Tensor) -> Layout | None:
    """Return the layout of one image's boxes, if they form a grid of several cells over it."""
    if boxes.ndim < 3 or 1 not in boxes.shape[:2] or is_uniform(boxes):
        return None
    batch_axis = boxes.shape.index(1)
    layouts = []
    for axis in set(range(boxes.ndim)) - {batch_axis}:
        joined = union(boxes, [axis])
        # Along a broadcast axis each box is repeated, and a grid has each only once.
        if any(n > 1 and not step for n, step in zip(joined.shape, joined.stride(), strict=True)):
            continue
        cells = _grid(_unpack(joined.contiguous()).view(-1, 4).long())
        # Rows taken for channels would leave a grid of one row.
        if cells is not None and (min(cells.shape) > 1 or bool((joined == boxes).all())):
            layouts.append(Layout(tuple(boxes.shape), batch_axis, axis, cells))
    return max(layouts, key=lambda layout: layout.cells.numel(), default=None)


def _grid(parts: Tensor) -> Tensor | None:
    starts, ends = SIDE - parts[:, ::2], parts[:, 1::2]
    whole = ends.amax(0) - starts.amin(0)
    # A class token stands for nothing at first, and for everything once it has attended.
    # But the first cell of a tiny grid can stand for nearly everything too: 32 pixels of 33.
    for share in (0.9, 1.0):
        local = ((ends > 0).all(1) & (ends - starts < share * whole).any(1)).nonzero()[:, 0]
        centres = (starts + ends)[local]
        (ys, rows), (xs, columns) = (centres[:, i].unique(return_inverse=True) for i in (0, 1))
        places = rows * len(xs) + columns
        if 2 <= len(local) == len(ys) * len(xs) == len(places.unique()):
            return local[places.argsort()].view(len(ys), len(xs))
    return None


def _line(boxes: Tensor, axis: int) -> Tensor:
    """Return (n, 4): the union of all boxes at each step along an axis."""
    return _unpack(boxes).movedim(axis, 0).flatten(1, -2).amax(1)


def _windows(boxes: Tensor, axis: int, starts: Tensor, width: int) -> Tensor:
    parts = _unpack(boxes)
    index = (starts[:, None] + torch.arange(width)).clamp(0, parts.shape[axis] - 1)
    return parts.index_select(axis, index.flatten()).unflatten(axis, index.shape).amax(axis + 1)


def _unpack(boxes: Tensor) -> Tensor:
    stored = boxes[tuple(slice(None if stride else 1) for stride in boxes.stride())]
    flat = stored.clone(memory_format=torch.contiguous_format).view(math.prod(stored.shape))
    return flat.view(torch.int16).view(*stored.shape, 4)


def _pack(parts: Tensor) -> Tensor:
    return parts.clone(memory_format=torch.contiguous_format).view(torch.float64)[..., 0]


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

#: How far the middle of a grid's receptive fields lies below, and right of, that of its extent.
#: Each is a share of the image's side.
Drift: TypeAlias = tuple[float, float]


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
    for side, (old, new) in enumerate(zip(edges(before), edges(after), strict=True)):
        if not len(new):
            return extent
        (start, end), (first, last) = ((int(e[:, 0].min()), int(e[:, 1].max())) for e in (old, new))
        # Taking every second element loses less than one step, and is no crop.
        starts = new[:, 0].unique()
        step = int(starts[-1] - starts[0]) / max(len(starts) - 1, 1)
        if (first - start) + (end - last) > max(step - ROUNDING, 0):
            lost = (start - first) / (end - start), (last - end) / (end - start)
            extent = extent.along(side, extent[side].widened(*lost))
    return extent


def filled(
    places: Tensor, extent: GridExtent, axis: int, pads: Sequence[int]
) -> tuple[Tensor, GridExtent]:
    """Make padding at both ends of an axis a part of the grid, and widen the extent to hold it."""
    along = direction(places, axis)
    if along is None or not any(pads):
        return padded(places, axis, pads), extent
    side, sign = along
    shares = [pad / places.shape[axis] for pad in pads][::sign]
    wider = extent.along(side, extent[side].widened(*shares))
    return respaced(places, axis, pads, side, sign), wider


def shortened(places: Tensor, extent: GridExtent, axis: int, cells: int) -> GridExtent:
    """Return the extent without so many cells at the end of an axis."""
    if not cells or (along := direction(places, axis)) is None:
        return extent
    side, sign = along
    return extent.along(side, extent[side].widened(*[0, -cells / places.shape[axis]][::sign]))


def drifted(places: Tensor, extent: GridExtent, drift: Drift, axis: int, cells: float) -> Drift:
    """Return the drift after a kernel has moved a grid's middle by so many cells along an axis."""
    if not cells or (along := direction(places, axis)) is None:
        return drift
    side, sign = along
    moved = drift[side] + sign * cells / places.shape[axis] * (
        extent[side].end - extent[side].start
    )
    return (drift[0], moved) if side else (moved, drift[1])


def trimmed(places: Tensor, extent: GridExtent, axis: int, cells: int) -> GridExtent:
    """Return the extent after a kernel has used up so many cells of padding at each end."""
    if cells <= 0 or extent == WHOLE or (along := direction(places, axis)) is None:
        return extent
    span = extent[along[0]]
    inner = span.widened(*[-cells / places.shape[axis]] * 2)
    start, end = max(span.start, min(inner.start, 0)), min(span.end, max(inner.end, 1))
    return extent.along(along[0], Span(start, end))
