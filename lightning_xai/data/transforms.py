"""Resizing and augmenting an image together with its mask.

Images are (H, W, C) pixels: uint8, or float32 in [0, 1]. Each step keeps their type.
Only augmentation needs albumentations, which is slow to import. No other module imports it.
"""

import math
import os
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self, cast

import cv2
import numpy as np
from PIL import Image

from lightning_xai.core import Classifier
from lightning_xai.data.channels import is_rgb, with_pillow

Resize = Literal["crop", "squash"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]
#: Whose code resizes and crops test images. Models that were trained here know OpenCV's.
Library = Literal["opencv", "torchvision", "transformers"]
#: The left, top, right and bottom of a part of a picture, from 0 to 1.
Box = tuple[float, float, float, float]

_CROP_RATIO = (3 / 4, 4 / 3)


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize pixels, averaging over areas along each axis that shrinks."""
    # OpenCV averages only when neither axis grows, so shrinking and growing are separate steps.
    shrunk = min(height, image.shape[0]), min(width, image.shape[1])
    if shrunk != image.shape[:2]:
        image = _with_opencv(image, shrunk[::-1], cv2.INTER_AREA)
    if shrunk != (height, width):
        image = _with_opencv(image, (width, height), cv2.INTER_LINEAR)
    return image


def _with_opencv(image: np.ndarray, size: tuple[int, int], method: int) -> np.ndarray:
    """Resize to a width and a height. OpenCV averages up to four channels, and drops a lone one."""
    if is_rgb(image):
        return cv2.resize(image, size, interpolation=method)
    parts = (image[..., start : start + 4] for start in range(0, image.shape[2], 4))
    resized = np.dstack([cv2.resize(part, size, interpolation=method) for part in parts])
    return resized if image.dtype == np.uint8 else resized.clip(0, 1)


def resize_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an (H, W) or (H, W, K) uint8 mask by its pixels' centres, to stay on its image."""
    if mask.ndim == 3:
        return np.dstack([resize_mask(layer, height, width) for layer in mask.transpose(2, 0, 1)])
    return cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def library_of(model: Classifier) -> Library:
    """Return the library that prepared a model's test images. timm uses torchvision."""
    if model.trained_here:
        return "opencv"
    return "transformers" if model.floors_crop else "torchvision"


@dataclass(frozen=True)
class EvaluationTransform:
    """Resizes the middle of an image to a square. ``ImageDataModule`` describes the options.

    With OpenCV, the crop comes first, and ``bilinear`` averages areas. The other libraries resize
    with Pillow and then crop, and each rounds the crop's place in its own way. A prediction can
    change by tens of percentage points between them.
    """

    size: int
    resize: Resize
    crop_fraction: float
    interpolation: Interpolation = "bilinear"
    library: Library = "opencv"

    is_random = False

    @classmethod
    def of(cls, model: Classifier, size: int, crop: bool = True) -> Self:
        """Return a model's own test transform, or without ``crop`` its way to squash an image."""
        resize: Resize = "crop" if crop and model.crop_mode == "center" else "squash"
        fraction = min(model.crop_fraction, 1.0) if crop else 1.0
        interpolation = cast(Interpolation, model.interpolation)
        return cls(size, resize, fraction, interpolation, library_of(model))

    @property
    def min_side(self) -> int | None:
        """The short side to which a large file may be reduced while it is decoded, if any."""
        # Twice the need, so that a coarsely decoded image is still averaged down to the result.
        return math.ceil(2 * self.size / self.crop_fraction) if self.library == "opencv" else None

    def __call__(
        self, image: np.ndarray, mask: np.ndarray | None, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Transform pixels, and an optional (H, W) or (H, W, K) mask."""
        (height, width), rows, columns = self._frame(*image.shape[:2])
        if self.library == "opencv":
            image = self._resized(image[rows, columns])
            mask = None if mask is None else resize_mask(mask[rows, columns], self.size, self.size)
        else:
            resample = Image.Resampling[self.interpolation.upper()]
            if image.shape[:2] != (height, width):
                image = with_pillow(image, lambda part: part.resize((width, height), resample))
            image = image[rows, columns]
            mask = None if mask is None else resize_mask(mask, height, width)[rows, columns].copy()
        # A bare crop is a view, which would keep its whole source in the cache.
        return np.ascontiguousarray(image), mask

    def box(self, shape: tuple[int, ...]) -> Box:
        """Return the part that it keeps of a picture of (H, W).

        Example:
            >>> EvaluationTransform(8, "crop", 0.8).box((100, 200))
            (0.3, 0.1, 0.7, 0.9)
        """
        (height, width), rows, columns = self._frame(*shape[:2])
        return columns.start / width, rows.start / height, columns.stop / width, rows.stop / height

    def _frame(self, height: int, width: int) -> tuple[tuple[int, int], slice, slice]:
        """Return the (H, W) at which a picture is cropped, and the rows and columns that stay."""
        short = min(height, width)
        if self.library == "opencv":
            whole = (short, short) if self.resize == "crop" else (height, width)
            kept = [max(1, round(side * self.crop_fraction)) for side in whole]
        else:
            kept, scaled = [self.size] * 2, math.floor(self.size / self.crop_fraction)
            sides = (height, width) if self.resize == "crop" else (short, short)
            height, width = (int(scaled * side / short) for side in sides)
        to_whole = round if self.library == "torchvision" else math.floor
        top, left = to_whole((height - kept[0]) / 2), to_whole((width - kept[1]) / 2)
        return (height, width), slice(top, top + kept[0]), slice(left, left + kept[1])

    def _resized(self, image: np.ndarray) -> np.ndarray:
        if self.interpolation == "bilinear":
            return resize_image(image, self.size, self.size)
        # Published models name Pillow's filters, which differ from OpenCV's of the same names.
        resample = Image.Resampling[self.interpolation.upper()]
        return with_pillow(image, lambda part: part.resize((self.size,) * 2, resample))


@dataclass(frozen=True)
class TrainingTransform:
    """A random resized crop, then a horizontal flip, then colour jitter.

    It gives what an ``albumentations.Compose`` of these steps would, but calls the steps itself.
    On a small image, that library's checks take as long as the resizing.
    """

    size: int
    crop_scale: float
    flip: bool
    color_jitter: float

    @property
    def is_random(self) -> bool:
        """Whether the result depends on the seed."""
        return self.crop_scale < 1 or self.flip or self.color_jitter > 0

    @property
    def min_side(self) -> int:
        """The short side beyond which a source's detail cannot reach the result."""
        if self.crop_scale == 1:
            return self.size
        return math.ceil(self.size / math.sqrt(self.crop_scale * _CROP_RATIO[0]))

    def __call__(
        self, image: np.ndarray, mask: np.ndarray | None, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Transform pixels, and an optional (H, W) or (H, W, K) uint8 mask."""
        if self.crop_scale == 1:
            image, mask = EvaluationTransform(self.size, "squash", 1)(image, mask)
        stream = random.Random(seed)
        stream.random()  # A Compose spends its first number on whether to run at all.
        for name, step in self._steps.items() if self.is_random else ():
            step.py_random = stream
            if name == "jitter":
                step.random_generator = np.random.default_rng(seed)
            if not step.should_apply():
                continue
            params = {"shape": image.shape, **step.get_params()}
            params |= step.get_params_dependent_on_data(params, {})
            if name == "crop":
                image, mask = self._cropped(image, mask, *params["crop_coords"])
            elif image.shape[2] == 3:
                image = step.apply(image, **params)
            else:
                # Bands have no saturation. Each gets the same brightness and contrast.
                bands = map(np.ascontiguousarray, np.moveaxis(image, 2, 0)[..., None])
                image = np.dstack([step.apply(band, **params) for band in bands])
            if name == "flip" and mask is not None:
                mask = step.apply_to_mask(mask, **params)
        return np.ascontiguousarray(image), mask

    @cached_property
    def _steps(self) -> dict[str, Any]:
        # Without this, importing albumentations asks the network for a newer version.
        os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
        from albumentations import ColorJitter, HorizontalFlip, RandomResizedCrop

        steps = {}
        if self.crop_scale < 1:
            steps["crop"] = RandomResizedCrop((self.size,) * 2, (self.crop_scale, 1), _CROP_RATIO)
        if self.flip:
            steps["flip"] = HorizontalFlip()
        if self.color_jitter:
            factors = (1 - self.color_jitter, 1 + self.color_jitter)
            steps["jitter"] = ColorJitter(factors, factors, factors, hue=(0, 0), p=1)
        return steps

    def _cropped(
        self, image: np.ndarray, mask: np.ndarray | None, left: int, top: int, right: int, end: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        method = cv2.INTER_AREA if max(end - top, right - left) > self.size else cv2.INTER_LINEAR
        image = _with_opencv(image[top:end, left:right], (self.size, self.size), method)
        if mask is not None:
            mask = resize_mask(mask[top:end, left:right], self.size, self.size)
        return image, mask


Transform = EvaluationTransform | TrainingTransform
