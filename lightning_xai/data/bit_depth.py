"""Bringing scans of more than 8 bits to 8, by one rule for a whole dataset."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL.ImageFile import ImageFile

#: Pixels that are converted at a time, so that a large scan is never held as floats.
_STRIP_PIXELS = 1 << 22

#: The values that are shown as black and as white.
Window = tuple[float, float]


class Extent(NamedTuple):
    """The lowest and the highest value in a file of more than 8 bits."""

    low: float
    high: float
    is_float: bool


@dataclass(frozen=True)
class Scaling:
    """Black and white for files of more than 8 bits. Without a window, each file sets its own.

    Attributes:
        integers: For files of whole numbers.
        floats: For files of floating-point numbers.

    Example:
        >>> Scaling.holding([Extent(128, 900, False), Extent(0, 2191, False)]).bit_depth
        12
    """

    integers: Window | None = None
    floats: Window | None = None

    @classmethod
    def holding(cls, extents: Iterable[Extent]) -> "Scaling":
        """Return the narrowest scaling that clips none of these files.

        Black is 0, or the lowest value if that is negative. Whole numbers get the least even
        number of bits, from 8, that holds them. For floats, white is 1 or the highest value.
        """
        extents = list(extents)
        integers, floats = (_span([e for e in extents if e.is_float == kind]) for kind in (0, 1))
        if integers:
            bits = max(8, 2 * math.ceil(int(integers[1] - integers[0]).bit_length() / 2))
            integers = integers[0], integers[0] + 2**bits - 1
        return cls(integers, floats and (floats[0], max(floats[1], 1.0)))

    @property
    def bit_depth(self) -> int:
        """The bits from black to white: 8 for ordinary pictures, and 32 for floats."""
        if self.integers:
            return int(self.integers[1] - self.integers[0]).bit_length()
        return 32 if self.floats else 8

    def at_depth(self, bits: int | None) -> "Scaling":
        """Return it with this many bits for whole numbers, if it has any and a depth is given."""
        if bits is None or self.integers is None:
            return self
        return Scaling((self.integers[0], self.integers[0] + 2**bits - 1), self.floats)

    def eight_bit(self, values: np.ndarray) -> np.ndarray:
        """Return (H, W) or (H, W, C) values as uint8. An alpha channel keeps its own range."""
        window = self.floats if values.dtype.kind == "f" else self.integers
        if window is None:
            return Scaling.holding([extent_of(values)]).eight_bit(values)
        low, high = window
        pixels = np.empty(values.shape, np.uint8)
        for rows in _strips(*values.shape[:2]):
            scaled = (_finite(values[rows]) - low) * (255 / (high - low))
            pixels[rows] = np.rint(scaled).clip(0, 255)
        if values.shape[2:] == (4,):
            pixels[..., 3] = values[..., 3] >> 8
        return pixels


def deep_values(file: ImageFile, path: str | Path) -> np.ndarray | None:
    """Return the values of a file that is not loaded yet, if it has more than 8 bits."""
    if file.mode.startswith(("I", "F")):
        file.load()
        values = np.empty((file.height, file.width), np.asarray(file.crop((0, 0, 1, 1))).dtype)
        for rows in _strips(file.height, file.width):
            values[rows] = file.crop((0, rows.start, file.width, rows.stop))
        return values
    coloured = file.format in ("PNG", "TIFF") and file.mode in ("RGB", "RGBA")
    if not (coloured and any(";16" in str(tile.args) for tile in file.tile)):
        return None
    # Pillow keeps only the high byte of 16-bit colour, but it finds damage and reads the EXIF.
    file.load()
    colours = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if colours is None or colours.ndim != 3:
        raise ValueError("its 16-bit colours cannot be decoded")
    return colours[..., [2, 1, 0, 3][: len(file.mode)]]


def extent_of(values: np.ndarray) -> Extent:
    """Return the range of the finite values, without those of an alpha channel."""
    shades = values[..., :3] if values.ndim == 3 else values
    strips = (_finite(shades[rows]) for rows in _strips(*values.shape[:2]))
    lows, highs = zip(*((strip.min(), strip.max()) for strip in strips), strict=True)
    return Extent(float(min(lows)), float(max(highs)), values.dtype.kind == "f")


def _span(extents: list[Extent]) -> Window | None:
    if not extents:
        return None
    return min(0.0, *(one.low for one in extents)), max(one.high for one in extents)


def _finite(values: np.ndarray) -> np.ndarray:
    floats = values.astype(np.float32)
    return np.nan_to_num(floats, False, posinf=0, neginf=0) if values.dtype.kind == "f" else floats


def _strips(height: int, width: int) -> Iterator[slice]:
    step = max(1, _STRIP_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))
