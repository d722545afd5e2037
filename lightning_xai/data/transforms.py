"""The albumentations pipelines. No other module imports that library."""

import math
import os
import random
from dataclasses import dataclass
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image

# Without this, importing albumentations asks the network for a newer version.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

import albumentations

Resize = Literal["crop", "squash"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]
_Edges = tuple[int, int, int, int]

_CROP_RATIO = (3 / 4, 4 / 3)


def resize_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (H, W, 3) pixels, averaging over areas along each axis that shrinks."""
    # OpenCV averages only when neither axis grows, so shrinking and growing are separate steps.
    shrunk = min(height, image.shape[0]), min(width, image.shape[1])
    if shrunk != image.shape[:2]:
        image = cv2.resize(image, shrunk[::-1], interpolation=cv2.INTER_AREA)
    if shrunk != (height, width):
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return image


def resize_mask(mask: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an (H, W) or (H, W, K) uint8 mask by its pixels' centres, to stay on its image."""
    if mask.ndim == 3:
        return np.dstack([resize_mask(layer, height, width) for layer in mask.transpose(2, 0, 1)])
    return cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


class _Fit(albumentations.DualTransform):
    """Resize the middle of an image to a square: a square of it, or all of it squashed."""

    def __init__(
        self, size: int, resize: Resize, fraction: float, filter_name: Interpolation = "bilinear"
    ) -> None:
        super().__init__(p=1)
        self.size, self.resize, self.fraction = size, resize, fraction
        self.filter_name = filter_name

    def apply(self, image: np.ndarray, **params: Any) -> np.ndarray:
        if self.filter_name == "bilinear":
            return resize_image(self._middle(image), self.size, self.size)
        # Published models name Pillow's filters, which differ from OpenCV's of the same names.
        resample = Image.Resampling[self.filter_name.upper()]
        return np.array(Image.fromarray(self._middle(image)).resize((self.size,) * 2, resample))

    def apply_to_mask(self, mask: np.ndarray, **params: Any) -> np.ndarray:
        return resize_mask(self._middle(mask), self.size, self.size)

    def _middle(self, pixels: np.ndarray) -> np.ndarray:
        shape = pixels.shape[:2]
        kept = (min(shape),) * 2 if self.resize == "crop" else shape
        height, width = (max(1, round(side * self.fraction)) for side in kept)
        top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
        return pixels[top : top + height, left : left + width]


class _Crop(albumentations.RandomResizedCrop):
    """The library's crop, without the wrappers that it builds round OpenCV for each image."""

    def apply(self, img: np.ndarray, crop_coords: _Edges, **params: Any) -> np.ndarray:
        left, top, right, bottom = crop_coords
        shrinks = max(bottom - top, right - left) > self.size[0]
        method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
        return cv2.resize(img[top:bottom, left:right], self.size, interpolation=method)

    def apply_to_mask(self, mask: np.ndarray, crop_coords: _Edges, **params: Any) -> np.ndarray:
        left, top, right, bottom = crop_coords
        return resize_mask(mask[top:bottom, left:right], *self.size)


@dataclass(frozen=True)
class Transform:
    """Turns an image and its mask into squares, moving both alike.

    Attributes:
        steps: The albumentations pipeline.
        size: The side of the result.
        min_side: The short side beyond which a source's detail cannot reach the result.
        is_random: Whether the result depends on the seed.
    """

    steps: albumentations.Compose
    size: int
    min_side: int
    is_random: bool

    def __call__(
        self, image: np.ndarray, mask: np.ndarray | None, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Transform (H, W, 3) uint8 pixels and an optional (H, W) or (H, W, K) uint8 mask."""
        if self.is_random:
            # set_random_seed would hand each step the same stream, tying flips to crops.
            self.steps.set_random_state(np.random.default_rng(seed), random.Random(seed))
        result = self.steps(image=image) if mask is None else self.steps(image=image, mask=mask)
        return result["image"], result.get("mask")


class _Direct(Transform):
    """Gives what its pipeline would, by calling the steps itself.

    On a small image, the library's checks and book-keeping take as long as the resizing. The
    steps must need to know nothing of an image but its shape.
    """

    def __call__(
        self, image: np.ndarray, mask: np.ndarray | None, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray | None]:
        stream = random.Random(seed)
        stream.random()  # A pipeline spends its first number on whether to run at all.
        for step in self.steps.transforms:
            step.py_random = stream
            if isinstance(step, albumentations.ColorJitter):
                step.random_generator = np.random.default_rng(seed)
            if not step.should_apply():
                continue
            params = {"shape": image.shape, **step.get_params()}
            params |= step.get_params_dependent_on_data(params, {})
            image = step.apply(image, **params)
            if mask is not None and isinstance(step, albumentations.DualTransform):
                mask = step.apply_to_mask(mask, **params)
        # A bare crop is a view, which would keep its whole source in the cache.
        return np.ascontiguousarray(image), mask


def training_transform(size: int, crop_scale: float, flip: bool, color_jitter: float) -> Transform:
    """Return a random resized crop, then a horizontal flip, then colour jitter."""
    steps: list[albumentations.BasicTransform]
    if crop_scale < 1:
        crop = _Crop((size, size), scale=(crop_scale, 1), ratio=_CROP_RATIO)
        steps, min_side = [crop], math.ceil(size / math.sqrt(crop_scale * _CROP_RATIO[0]))
    else:
        steps, min_side = [_Fit(size, "squash", 1)], size
    if flip:
        steps.append(albumentations.HorizontalFlip())
    if color_jitter:
        factors = (1 - color_jitter, 1 + color_jitter)
        steps.append(albumentations.ColorJitter(factors, factors, factors, hue=(0, 0), p=1))
    is_random = crop_scale < 1 or flip or color_jitter > 0
    return _Direct(albumentations.Compose(steps), size, min_side, is_random)


def evaluation_transform(
    size: int, resize: Resize, crop_fraction: float, interpolation: Interpolation = "bilinear"
) -> Transform:
    """Return the fixed view of an image."""
    steps = albumentations.Compose([_Fit(size, resize, crop_fraction, interpolation)])
    # Twice the need, so that a coarsely decoded image is still averaged down to the result.
    return _Direct(steps, size, math.ceil(2 * size / crop_fraction), is_random=False)
