"""Finding a fixed place in the frame, off the object, where attribution gathers."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

# A square counts if it holds this many times its share of the area, and this much more than it.
_LEAST_RATIO = 3.0
_LEAST_EXCESS = 0.10
_SIDES = (2, 3, 4)
_ROWS, _COLUMNS = ("top", "", "bottom"), ("left", "", "right")


class Hotspot(NamedTuple):
    """A square of cells in a mean map.

    Attributes:
        box: Its top row, left column and side.
        share: Of all positive attribution.
        area: Its share of the image.
        place: Where it is, in words.
    """

    box: tuple[int, int, int]
    share: float
    area: float
    place: str

    def overlaps(self, other: "Hotspot") -> bool:
        """Return whether the two squares have a cell in common."""
        *ours, side = self.box
        *theirs, other_side = other.box
        return all(-side < a - b < other_side for a, b in zip(ours, theirs, strict=True))


def find_hotspot(mean_map: np.ndarray, mean_mask: np.ndarray) -> Hotspot | None:
    """Return the square whose attribution most exceeds its area, if by enough to matter.

    Only cells where the object is rarer than on average count, so attribution that gathers on
    part of the object is no hotspot. Without masks, that is taken to be away from the middle.

    Example:
        >>> mean_map = np.ones((16, 16))
        >>> mean_map[:2, :2] = 100
        >>> find_hotspot(mean_map, np.zeros((16, 16))).place
        'the top left corner'
    """
    if not mean_map.sum() > 0:
        return None
    height, width = mean_map.shape
    if not mean_mask.any():
        mean_mask = np.outer(np.hanning(height), np.hanning(width))
    off_object = mean_map / mean_map.sum() * (mean_mask < mean_mask.mean() * (1 - 1e-6))
    found = []
    for side in (side for side in _SIDES if side < min(height, width)):
        area = side**2 / mean_map.size
        shares = sliding_window_view(off_object, (side, side)).sum((2, 3))
        top, left = map(int, np.unravel_index(shares.argmax(), shares.shape))
        share = float(shares[top, left])
        if share >= max(_LEAST_RATIO * area, area + _LEAST_EXCESS):
            place = _place((top + side / 2) / height, (left + side / 2) / width)
            found.append(Hotspot((top, left, side), share, area, place))
    return max(found, key=lambda spot: spot.share - _LEAST_RATIO * spot.area, default=None)


def _place(down: float, across: float) -> str:
    row, column = _ROWS[int(3 * down)], _COLUMNS[int(3 * across)]
    if row and column:
        return f"the {row} {column} corner"
    return f"the {row or column} of the image" if row or column else "the middle of the image"
