"""Black and white for scans, by one rule for a whole dataset.

A scan is an image whose type does not say what white is: it has more than 8 bits, or is DICOM.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_xai.core.errors import DataError, InputError, check_int, require_valid
from lightning_xai.core.history import History, SeenImages
from lightning_xai.data.channels import Bands, as_bytes

logger = logging.getLogger(__name__)

#: Pixels that are converted at a time, so that a large scan is never held whole as floats.
_STRIP_PIXELS = 1 << 22

#: The values that are shown as black and as white.
Window = tuple[float, float]


class Extent(NamedTuple):
    """The lowest and the highest value in a scan, and the window that its file states, if any."""

    low: float
    high: float
    is_float: bool
    window: Window | None = None


@dataclass(frozen=True)
class Scaling:
    """Black and white for scans. Where it says nothing, each scan is a dataset of its own.

    Attributes:
        integers: For scans of whole numbers.
        floats: For scans of floating-point numbers.
        per_file: Whether scans are read as by the runs that recorded no scaling: each is rounded
            to 8 bits, and one with values beyond its window widens that for itself.
        window: The user's choice for all scans, which also replaces the window in a DICOM file.

    Example:
        >>> Scaling.holding([Extent(128, 900, False), Extent(0, 2191, False)]).bit_depth
        12
    """

    integers: Window | None = None
    floats: Window | None = None
    per_file: bool = False
    window: Window | None = None

    @classmethod
    def holding(cls, extents: Iterable[Extent]) -> "Scaling":
        """Return the narrowest scaling that clips none of the scans without a window of their own.

        Black is 0, or the lowest value if that is negative. Whole numbers get the least even
        number of bits, from 8, that holds them. For floats, white is 1 or the highest value.
        """
        extents = [extent for extent in extents if extent.window is None]
        integers, floats = (_span([e for e in extents if e.is_float == kind]) for kind in (0, 1))
        if integers:
            bits = max(8, 2 * math.ceil(int(integers[1] - integers[0]).bit_length() / 2))
            integers = integers[0], integers[0] + 2**bits - 1
        return cls(integers, floats and (floats[0], max(floats[1], 1.0)))

    @property
    def bit_depth(self) -> int:
        """The bits from black to white: 8 for ordinary pictures, and 32 for floats or a window."""
        if self.integers:
            return int(self.integers[1] - self.integers[0]).bit_length()
        return 32 if self.floats or self.window else 8

    @property
    def identity(self) -> list[Any]:
        """Plain values that differ between any two scalings that give other pixels."""
        windows = self.integers, self.floats, self.window
        *own, given = (window and [float(end) for end in window] for window in windows)
        # Runs that rounded their scans to 8 bits stored only the first two.
        return own if self.per_file or not any(windows) else [*own, given]

    def at_depth(self, bits: int | None) -> "Scaling":
        """Return it with this many bits for whole numbers, if it has any and a depth is given."""
        if bits is None or self.integers is None:
            return self
        return Scaling((self.integers[0], self.integers[0] + 2**bits - 1), self.floats)

    def of_file(self, extent: Extent) -> Window:
        """Return black and white for one scan."""
        if stated := self.window or extent.window:
            return stated
        window = self.floats if extent.is_float else self.integers
        if window is None:
            return Scaling.holding([extent]).of_file(extent)
        low, high = window
        return (min(low, extent.low), max(high, extent.high)) if self.per_file else window


@dataclass(frozen=True, eq=False)
class Scan:
    """An image's stored values, with what is needed to turn them into pixels.

    Attributes:
        values: (H, W, bands).
        extent: Of the values. Without one, they are pixels already.
        colours: 1 if the first band is grey, 3 if the first three are RGB, and otherwise 0.
        has_alpha: Whether the last band is opacity, which has the whole range of its type.
        voi: The window or lookup table of a DICOM file, from values to [0, 1].
        inverted: Whether the lowest value is white.
        has_depth: Whether the extent is all that the file's bits can hold.
        orientation: The EXIF turn that shows it upright.
        profile: Its ICC profile.
    """

    values: np.ndarray
    extent: Extent | None
    colours: int
    has_alpha: bool = False
    voi: Callable[[np.ndarray], np.ndarray] | None = None
    inverted: bool = False
    has_depth: bool = False
    orientation: int = 1
    profile: bytes | None = None

    @classmethod
    def of(cls, values: np.ndarray, colours: int = 0, alpha: bool = False, **facts: Any) -> "Scan":
        """Describe a file's (H, W, bands) values.

        Args:
            values: Of any real type.
            colours: As the file says. One band is grey anyway, and three are RGB.
            alpha: Whether the file calls its last band alpha. Programs call any fourth band that,
                so it is taken for a measurement if no pixel is opaque.
            **facts: The other attributes.
        """
        if values.dtype.kind not in "buif":
            raise ValueError(f"its values are {values.dtype}, and not real numbers")
        if values.dtype.kind == "b":
            values = values * np.uint8(255)
        if alpha and values[..., -1].max() != _opaque(values):
            colours, alpha = 0, False
        if values.shape[2] in (1, 3):
            colours = values.shape[2]
        shades = values[..., :-1] if alpha else values
        extent = None if values.dtype == np.uint8 else extent_of(shades)
        return cls(values, extent, colours, alpha, **facts)

    @property
    def bands(self) -> Bands:
        """What it stores."""
        return Bands(self.values.shape[2], self.colours > 0)

    def strips(self, scaling: Scaling, as_picture: bool) -> Iterator[np.ndarray]:
        """Yield its pixels, some rows at a time: its colours with any alpha, or all its bands."""
        for rows in strips(*self.values.shape[:2]):
            values = self.values[rows]
            if not as_picture:
                yield self._scaled(values, scaling)
                continue
            pixels = self._scaled(values[..., : self.colours], scaling)
            if self.has_alpha:
                alpha = values[..., -1:]
                if self.extent:
                    alpha = (_finite(alpha) / _opaque(alpha)).clip(0, 1).astype(np.float32)
                pixels = np.dstack([pixels, alpha])
            yield pixels

    def eight_bit(self, scaling: Scaling) -> np.ndarray:
        """Return uint8 pixels: the colours of a picture with any alpha, or else all the bands."""
        pixels = np.concatenate(list(map(as_bytes, self.strips(scaling, self.colours > 0))))
        if self.has_alpha and self.values.dtype == np.uint16:
            pixels[..., -1] = self.values[..., -1] >> 8
        return pixels

    def _scaled(self, values: np.ndarray, scaling: Scaling) -> np.ndarray:
        if self.extent is None:
            return values
        if self.voi and scaling.window is None:
            pixels = self.voi(_finite(values))
        else:
            black, white = scaling.of_file(self.extent)
            pixels = (_finite(values) - black) / (white - black)
            low, high = self.extent[:2]
            if self.inverted and self.has_depth and scaling.window is None and high < white:
                # Turned over within its own bits, so that its darkest value is black on any scale.
                pixels += (white + black - high - low) / (white - black)
        return (1 - pixels if self.inverted else pixels).clip(0, 1).astype(np.float32, copy=False)


#: How the runs that recorded no scaling read their scans.
UNRECORDED = Scaling((0.0, 65535.0), (0.0, 1.0), per_file=True)


def check_scale(bit_depth: int | None, window: Any) -> Window | None:
    """Refuse a ``bit_depth`` or a ``window`` that means nothing. Return the window as floats."""
    if bit_depth is not None:
        check_int("bit_depth", bit_depth)
        require_valid(("bit_depth", bit_depth, bit_depth <= 32, "1 to 32"))
    if window is None:
        return None
    try:
        black, white = map(float, [window] if isinstance(window, str) else window)
    except (TypeError, ValueError):
        black = white = math.nan
    if not 0 < white - black < math.inf:
        raise InputError(
            f"window is {window!r}. Give the value of black, and then a higher one for white. For "
            "a centre and a width, these are centre − width / 2 and centre + width / 2."
        )
    if bit_depth is not None:
        raise InputError("bit_depth and window both say which value is white. Give only one.")
    return black, white


def scaling_for(
    extents: Iterable[Extent | None],
    history: History = (),
    bit_depth: int | None = None,
    warn: Callable[[str], object] = logger.warning,
    window: Window | None = None,
) -> Scaling:
    """Return the one scaling of some images: a trained model's own, or else one that holds them.

    Args:
        extents: Of each image. An 8-bit picture has none.
        history: The model's.
        bit_depth: Replaces the depth of whole numbers.
        warn: Is told of scans that are clipped, or scaled by different rules.
        window: Replaces black and white for every scan.

    Raises:
        DataError: Most scans lie far outside the range that the model was trained on, or a few
            stray ones would leave most without contrast.
        InputError: ``bit_depth`` or ``window`` applies to none of the images.
    """
    found = [extent for extent in extents if extent]
    runs = [
        Scaling(**run.scaling) if isinstance(run, SeenImages) else UNRECORDED for run in history
    ]
    trained = next((one for one in reversed(runs) if one != Scaling()), None)
    if window and not found:
        raise InputError(
            "window would do nothing: no image is a grey DICOM file or has more than 8 bits. "
            "Leave it out."
        )
    if trained and bit_depth is None:
        window = window or trained.window
    if found and window:
        _check_window(found, window)
        return Scaling(window=window)
    scans = [extent for extent in found if extent.window is None]
    own = Scaling.holding(scans)
    if bit_depth is not None and own.integers is None:
        raise InputError(
            "bit_depth would do nothing: no image has whole numbers of more than 8 bits and lacks "
            "a window of its own. Leave it out."
        )
    if 0 < len(scans) < len(found):
        warn(
            f"{len(found) - len(scans):,} of {len(found):,} scans state their own window, and the "
            "others share one scale. To read them all alike, give a window."
        )
    scaling = Scaling(
        own.integers and ((trained and trained.integers) or own.integers),
        own.floats and ((trained and trained.floats) or own.floats),
        bool(scans and trained and trained.per_file and bit_depth is None),
    ).at_depth(bit_depth)
    if not scaling.per_file:
        for is_float, ends in enumerate((scaling.integers, scaling.floats)):
            if ends and (is_float or bit_depth is None):
                alike = [one for one in scans if one.is_float == is_float]
                _check_fit(alike, ends, warn)
                if not (trained and (trained.integers, trained.floats)[is_float]):
                    _check_contrast(alike, ends)
    return scaling


def _check_window(scans: list[Extent], window: Window) -> None:
    """Refuse a window that leaves most scans all black or all white."""
    (black, white), (lows, highs) = window, _ends(scans)
    if np.mean((highs <= black) | (lows >= white)) > 0.5:
        raise DataError(
            f"The window reaches from {black:g} (black) to {white:g}, and most scans have no value "
            f"in it: they reach from {lows.min():g} to {highs.max():g}. Give another window."
        )


def _check_fit(scans: list[Extent], window: Window, warn: Callable[[str], object]) -> None:
    lows, highs = _ends(scans)
    black, white = window
    beyond = np.maximum(highs - white, black - lows) / (white - black)
    depth = int(white - black).bit_length()
    if np.median(beyond) > 0.25:
        remedy = "Scale the files to that range, or give a window."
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
    """Refuse a scale that leaves half of the scans with under a sixteenth of the range."""
    (black, white), (lows, highs) = window, _ends(scans)
    spread, is_float = np.median(highs - lows), scans[0].is_float
    if not 0 < spread < (white - black) / 16 or (not is_float and white - black < 256):
        return
    remedy = "Correct the files with stray values, or give black and white as a window."
    if not is_float:
        usual, whole = int(np.median(highs) - black).bit_length(), int(white - black).bit_length()
        clipping = f"{max(usual, 8)} clips the bright files, and " if usual < whole else ""
        remedy += f" Or set bit_depth: {clipping}{whole} keeps this scale."
    raise DataError(
        f"Half of the scans span no more than {spread:g}, and one scale for all reaches from "
        f"{black:g} to {white:g}. Most would lose nearly all contrast. {remedy}"
    )


def extent_of(values: np.ndarray) -> Extent:
    """Return the range of (H, W, C) values. One that is not finite counts as 0."""
    parts = (_finite(values[rows]) for rows in strips(*values.shape[:2]))
    lows, highs = zip(*((part.min(), part.max()) for part in parts), strict=True)
    return Extent(float(min(lows)), float(max(highs)), values.dtype.kind == "f")


def strips(height: int, width: int) -> Iterator[slice]:
    """Divide an image's rows into parts that take little memory."""
    step = max(1, _STRIP_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def _ends(scans: list[Extent]) -> np.ndarray:
    return np.array([scan[:2] for scan in scans]).T


def _span(extents: list[Extent]) -> Window | None:
    if not extents:
        return None
    return min(0.0, *(one.low for one in extents)), max(one.high for one in extents)


def _finite(values: np.ndarray) -> np.ndarray:
    floats = values.astype(np.result_type(values, np.float32))
    return np.nan_to_num(floats, False, posinf=0, neginf=0) if values.dtype.kind == "f" else floats


def _opaque(values: np.ndarray) -> int:
    return 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
