"""Bringing scans of more than 8 bits to 8, by one rule for a whole dataset."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL.ImageFile import ImageFile

from lightning_xai.core.errors import DataError
from lightning_xai.core.history import History, SeenImages

logger = logging.getLogger(__name__)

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
        per_file: Whether a file with values beyond its window widens that, for itself.

    Example:
        >>> Scaling.holding([Extent(128, 900, False), Extent(0, 2191, False)]).bit_depth
        12
    """

    integers: Window | None = None
    floats: Window | None = None
    per_file: bool = False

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

    def of_file(self, extent: Extent) -> Window:
        """Return black and white for one file."""
        window = self.floats if extent.is_float else self.integers
        if window is None:
            return Scaling.holding([extent]).of_file(extent)
        low, high = window
        return (min(low, extent.low), max(high, extent.high)) if self.per_file else window

    def eight_bit(self, values: np.ndarray, extent: Extent) -> np.ndarray:
        """Return (H, W) or (H, W, C) values as uint8. An alpha channel keeps its own range."""
        low, high = self.of_file(extent)
        pixels = np.empty(values.shape, np.uint8)
        for rows in _strips(*values.shape[:2]):
            scaled = (_finite(values[rows]) - low) * (255 / (high - low))
            pixels[rows] = np.rint(scaled).clip(0, 255)
        if values.shape[2:] == (4,):
            pixels[..., 3] = values[..., 3] >> 8
        return pixels


#: How the runs that recorded no scaling read their scans.
UNRECORDED = Scaling((0.0, 65535.0), (0.0, 1.0), per_file=True)


def scaling_for(
    extents: Iterable[Extent | None],
    history: History = (),
    bit_depth: int | None = None,
    warn: Callable[[str], object] = logger.warning,
) -> Scaling:
    """Return the one scaling of some files: a trained model's own, or else one that holds them.

    Args:
        extents: Of each file. An 8-bit file has none.
        history: The model's.
        bit_depth: Replaces the depth of whole numbers.
        warn: Is told of files that are clipped.

    Raises:
        DataError: Most files lie far outside the range that the model was trained on, or a few
            stray ones would leave most without contrast.
    """
    scans = [extent for extent in extents if extent]
    own = Scaling.holding(scans)
    runs = [
        Scaling(**run.scaling) if isinstance(run, SeenImages) else UNRECORDED for run in history
    ]
    trained = next((one for one in reversed(runs) if one != Scaling()), None)
    scaling = Scaling(
        own.integers and ((trained and trained.integers) or own.integers),
        own.floats and ((trained and trained.floats) or own.floats),
        bool(scans and trained and trained.per_file and bit_depth is None),
    ).at_depth(bit_depth)
    if not scaling.per_file:
        for is_float, window in enumerate((scaling.integers, scaling.floats)):
            if window and (is_float or bit_depth is None):
                alike = [one for one in scans if one.is_float == is_float]
                _check_fit(alike, window, warn)
                if not (trained and (trained.integers, trained.floats)[is_float]):
                    _check_contrast(alike, window)
    return scaling


def _check_fit(scans: list[Extent], window: Window, warn: Callable[[str], object]) -> None:
    lows, highs, _ = np.array(scans).T
    black, white = window
    beyond = np.maximum(highs - white, black - lows) / (white - black)
    depth = int(white - black).bit_length()
    if np.median(beyond) > 0.25:
        remedy = "Scale the files to that range."
        if not scans[0].is_float:
            needed = int(highs.max() - black).bit_length()
            remedy += f" Or set bit_depth: {depth} clips them, and {needed} holds their brightest."
        raise DataError(
            f"The model was trained on scans from {black:g} to {white:g}, and these reach from "
            f"{lows.min():g} to {highs.max():g}. {remedy}"
        )
    if clipped := int((beyond > 0).sum()):
        warn(
            f"{clipped:,} of {len(scans):,} scans have values outside the model's range, "
            f"{black:g} to {white:g}, which are clipped."
        )


def _check_contrast(scans: list[Extent], window: Window) -> None:
    """Refuse a scale that leaves half of the scans with under 16 grey levels."""
    (black, white), (lows, highs, _) = window, np.array(scans).T
    spread, is_float = np.median(highs - lows), scans[0].is_float
    if not 0 < spread < (white - black) / 16 or (not is_float and white - black < 256):
        return
    remedy = "Correct the files with stray values, or scale all of them."
    if not is_float:
        usual, whole = int(np.median(highs) - black).bit_length(), int(white - black).bit_length()
        clipping = f"{max(usual, 8)} clips the bright files, and " if usual < whole else ""
        remedy += f" Or set bit_depth: {clipping}{whole} keeps this scale."
    raise DataError(
        f"Half of the scans span no more than {spread:g}, and one scale for all reaches from "
        f"{black:g} to {white:g}. Most would lose nearly all contrast. {remedy}"
    )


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
    try:
        colours = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise (MemoryError if error.code == cv2.Error.StsNoMem else ValueError)(error.err) from None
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
