"""Turning pictures into the batch that a model expects."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.checks import check_classifier
from lightning_xai.data.bit_depth import scaling_for
from lightning_xai.data.image_files import find_images
from lightning_xai.data.images import read_extent, read_image
from lightning_xai.data.transforms import EvaluationTransform, Interpolation, Resize

Picture: TypeAlias = str | Path | Image.Image | np.ndarray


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
