"""Pixels with any number of channels: their layout, their type, and a model's own count.

Pixels are (H, W, C). They are uint8 from 0 to 255, or float32 from 0 to 1.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import Image

from lightning_xai.core.errors import DataError, counted

#: The weights of red, green and blue in Pillow's luminance, from ITU-R 601-2.
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Bands(NamedTuple):
    """The bands that an image stores.

    Attributes:
        number: How many, with any alpha.
        is_picture: Whether the first are grey or colour, so that it can be read as either.

    Example:
        >>> rgba, satellite = Bands(4, True), Bands(4, False)
        >>> rgba.channels, satellite.channels, rgba.fit(1), satellite.fit(1)
        (3, 4, True, False)
    """

    number: int
    is_picture: bool

    @property
    def channels(self) -> int:
        """How many channels it gives when no count is asked for."""
        return 3 if self.is_picture and self.number <= 4 else self.number

    def fit(self, channels: int) -> bool:
        """Say whether it can be read with this many channels."""
        return channels == self.number or (self.is_picture and channels in (1, 3))

    def require(self, channels: int, name: object) -> None:
        """Refuse a count that it cannot be read with."""
        if not self.fit(channels):
            raise DataError(
                f"{name} has {counted(self.number, 'channel')}, and {channels} "
                f"{'is' if channels == 1 else 'are'} needed. Only grey and colour are converted to "
                f"each other. Give images of {counted(channels, 'channel')}, or a model that takes "
                f"{self.number} (it then has as many numbers in its mean and std)."
            )


def with_channels(pixels: np.ndarray, channels: int, name: object) -> np.ndarray:
    """Repeat grey for an RGB model, or take the luminance of colour for a one-channel model."""
    own = pixels.shape[2]
    if own == channels:
        return pixels
    Bands(own, own in (1, 3)).require(channels, name)
    if channels == 3:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if pixels.dtype == np.uint8:
        return np.array(Image.fromarray(pixels).convert("L"))[..., None]
    # Written so that a grey pixel keeps its value exactly.
    green = pixels[..., 1:2]
    return green + (pixels - green) @ LUMA[:, None]


def channels_last(
    values: np.ndarray, name: object, channels: int | None = None, first: bool = False
) -> np.ndarray:
    """Return (H, W), (C, H, W) or (H, W, C) values as (H, W, C).

    The channels are at the end that has 1, 3 or the given count, or else at the shorter end.
    ``first`` decides if both ends could be meant.
    """
    if values.ndim not in (2, 3) or not values.size:
        raise DataError(
            f"{name} has the shape {values.shape}. Give (H, W), or its channels first or last."
        )
    if values.ndim == 2:
        return values[..., None]
    before, after = (0 if side in (1, 3, channels) else side for side in values.shape[::2])
    return values.transpose(1, 2, 0) if before < after or (before == after and first) else values


def as_floats(pixels: np.ndarray) -> np.ndarray:
    """Return pixels as float32 from 0 to 1."""
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Return pixels as uint8."""
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels * 255).astype(np.uint8)


def of_one_type(images: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """Return the pixels of several images as floats, unless all are uint8."""
    are_bytes = all(image.dtype == np.uint8 for image in images)
    return images if are_bytes else list(map(as_floats, images))


def with_pillow(pixels: np.ndarray, change: Callable[[Image.Image], Any]) -> np.ndarray:
    """Apply a step of Pillow, which holds all but 8-bit RGB as one image for each channel."""
    parts = [pixels] if is_rgb(pixels) else np.moveaxis(pixels, 2, 0)
    changed = np.dstack([np.asarray(change(Image.fromarray(part))) for part in parts])
    return changed if pixels.dtype == np.uint8 else changed.clip(0, 1)


def is_rgb(pixels: np.ndarray) -> bool:
    """Say whether these are the pixels of an ordinary picture: three channels of 8 bits."""
    return pixels.dtype == np.uint8 and pixels.shape[2] == 3
