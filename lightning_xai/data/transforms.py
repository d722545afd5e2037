"""Resizing and augmenting an image together with its mask, and preparing pictures for a model.

Only augmentation needs albumentations, which is slow to import. No other module imports it.
"""

import math
import os
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias, cast

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.checks import check_classifier
from lightning_xai.data.bit_depth import scaling_for
from lightning_xai.data.image_files import find_images
from lightning_xai.data.images import read_extent, read_image

Resize = Literal["crop", "squash"]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos", "box", "hamming"]

_CROP_RATIO = (3 / 4, 4 / 3)
Picture: TypeAlias = str | Path | Image.Image | np.ndarray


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


@dataclass(frozen=True)
class EvaluationTransform:
    """Resizes the middle of an image to a square. ``ImageDataModule`` describes the options."""

    size: int
    resize: Resize
    crop_fraction: float
    interpolation: Interpolation = "bilinear"

    is_random = False

    @property
    def min_side(self) -> int:
        """The short side to which a large file may be reduced while it is decoded."""
        # Twice the need, so that a coarsely decoded image is still averaged down to the result.
        return math.ceil(2 * self.size / self.crop_fraction)

    def __call__(
        self, image: np.ndarray, mask: np.ndarray | None, seed: int = 0
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Transform (H, W, 3) pixels from 0 to 255, and an optional (H, W) or (H, W, K) mask."""
        if mask is not None:
            mask = resize_mask(self._middle(mask), self.size, self.size)
        # A bare crop is a view, which would keep its whole source in the cache.
        return np.ascontiguousarray(self._resized(self._middle(image))), mask

    def _middle(self, pixels: np.ndarray) -> np.ndarray:
        shape = pixels.shape[:2]
        kept = (min(shape),) * 2 if self.resize == "crop" else shape
        height, width = (max(1, round(side * self.crop_fraction)) for side in kept)
        top, left = (shape[0] - height) // 2, (shape[1] - width) // 2
        return pixels[top : top + height, left : left + width]

    def _resized(self, image: np.ndarray) -> np.ndarray:
        if self.interpolation == "bilinear":
            return resize_image(image, self.size, self.size)
        # Published models name Pillow's filters, which differ from OpenCV's of the same names.
        resample = Image.Resampling[self.interpolation.upper()]
        # Pillow holds floats in one channel only.
        parts = [image] if image.dtype == np.uint8 else np.moveaxis(image, 2, 0)
        resized = [Image.fromarray(part).resize((self.size,) * 2, resample) for part in parts]
        return np.dstack(list(map(np.asarray, resized))).clip(0, 255)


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
        """Transform (H, W, 3) uint8 pixels, and an optional (H, W) or (H, W, K) uint8 mask."""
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
            else:
                image = step.apply(image, **params)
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
        image = cv2.resize(image[top:end, left:right], (self.size,) * 2, interpolation=method)
        if mask is not None:
            mask = resize_mask(mask[top:end, left:right], self.size, self.size)
        return image, mask


Transform = EvaluationTransform | TrainingTransform


def preprocess(model: Classifier, images: Picture | Iterable[Picture]) -> Tensor:
    """Resize and crop images as the model's test images were.

    Args:
        model: From ``load_classifier``, with an image size.
        images: Files, folders, PIL images or (H, W, 3) uint8 arrays; one or several. A folder
            gives its files in the order of ``find_images``. Scans of more than 8 bits are scaled
            as in the model's training, or else all by one rule.

    Returns:
        (B, 3, H, W) floats in [0, 1], on the CPU. The model applies its own mean and std.

    Example:
        >>> model = Classifier(torch.nn.Flatten(), image_size=(8, 8), crop_fraction=0.9)
        >>> preprocess(model, Image.new("RGB", (40, 30))).shape
        torch.Size([1, 3, 8, 8])
    """
    check_classifier(model)
    if model.image_size is None:
        raise InputError("The model's image size is unknown. Give load_classifier an image_size.")
    transform, min_side = _pipeline(model, *model.image_size)
    if not (pictures := list(_flattened(images))):
        raise InputError(f"Found no images in {images}. Give image files, or a folder of them.")
    extents = (read_extent(one) for one in pictures if isinstance(one, Path))
    scaling = scaling_for(extents, model.history)
    read = (
        read_image(one, min_side, scaling) if isinstance(one, Path) else one for one in pictures
    )
    return torch.stack([transform(pixels) for pixels in read]) / 255


def _pipeline(
    model: Classifier, height: int, width: int
) -> tuple[Callable[[np.ndarray], Tensor], int | None]:
    """Return the model's test transform, and how coarsely a file may be decoded for it."""
    if model.trained_here and height == width:
        resize: Resize = "crop" if model.crop_mode == "center" else "squash"
        interpolation = cast(Interpolation, model.interpolation)
        ours = EvaluationTransform(height, resize, model.crop_fraction, interpolation)
        return lambda pixels: torch.tensor(ours(pixels, None)[0]).permute(2, 0, 1), ours.min_side
    from timm.data import create_transform  # timm takes seconds to import.

    published = create_transform(
        (3, height, width),
        interpolation=model.interpolation,
        mean=tuple(model.mean.flatten().tolist()),
        crop_pct=model.crop_fraction,
        crop_mode=model.crop_mode,
        normalize=False,
    )
    return lambda pixels: published(Image.fromarray(pixels)), None


def _flattened(images: Picture | Iterable[Picture]) -> Iterator[Path | np.ndarray]:
    if isinstance(images, str | Path):
        path = Path(images).expanduser()
        yield from find_images(path) if path.is_dir() else [path]
    elif isinstance(images, Image.Image):
        if images.mode not in ("RGB", "L"):
            raise InputError(f"Got a PIL image of mode {images.mode}. Give RGB, L, or its file.")
        yield np.array(ImageOps.exif_transpose(images).convert("RGB"))
    elif isinstance(images, np.ndarray) and images.ndim != 4:
        if images.dtype != np.uint8 or images.shape[2:] != (3,):
            raise InputError(
                f"Got an array of {images.dtype} and shape {images.shape} as an image. Give RGB "
                "as (H, W, 3) uint8."
            )
        yield images
    elif isinstance(images, Iterable) and not isinstance(images, Tensor | bytes):
        for image in images:
            yield from _flattened(image)
    else:
        raise InputError(
            f"Got a {type(images).__name__} as an image. Give a path, a PIL image or an (H, W, 3) "
            "uint8 array."
        )
