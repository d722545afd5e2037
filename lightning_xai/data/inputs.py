"""Images that are given one by one, as files or in memory, and preparing them for a model."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.core.checks import check_classifier
from lightning_xai.data.bit_depth import Extent, Window, check_scale, scaling_for
from lightning_xai.data.channels import as_floats, is_rgb
from lightning_xai.data.image_files import find_images
from lightning_xai.data.images import (
    ColourProfiles,
    array_pixels,
    as_pixels,
    decode_image,
    read_extent,
    scan_of_array,
)
from lightning_xai.data.transforms import EvaluationTransform

logger = logging.getLogger(__name__)

OneInput: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Images: TypeAlias = OneInput | Iterable[OneInput]


class InputImage(NamedTuple):
    """A file with its path as its id, or an image in memory as ``image-N``, with N from 0."""

    id: str
    content: Path | Image.Image | np.ndarray | Tensor

    @property
    def path(self) -> Path | None:
        """Its file, if it has one."""
        return self.content if isinstance(self.content, Path) else None


def single_inputs(given: Any) -> Iterator[Any]:
    """Yield each path and each image, with a batch taken apart."""
    single = isinstance(given, str | bytes | dict | np.ndarray | Tensor)
    for item in [given] if single or not isinstance(given, Iterable) else given:
        if isinstance(item, str | os.PathLike):
            yield Path(item).expanduser()
        elif isinstance(item, np.ndarray | Tensor):
            item = item.detach().cpu() if isinstance(item, Tensor) else item
            for image in item if item.ndim == 4 else [item]:
                if image.ndim == 3 and {image.shape[0], image.shape[-1]} <= {1, 3}:
                    raise InputError(
                        f"An image has the shape {tuple(image.shape)}, so its channels could be "
                        "first or last. Give it as a PIL image."
                    )
                yield image
        elif isinstance(item, Image.Image):
            yield item
        else:
            raise InputError(
                f"Got a {type(item).__name__} as an image. Give a path, a PIL image, an array or a "
                "tensor, or a list of them. Leave out any labels."
            )


class InputReader:
    """Reads the images of one call for one model: with its channels, and its scans by one rule.

    Images in memory are checked on construction, and files when they are read.

    Args:
        images: All those of the call.
        model: Its own rule for scans comes first.
        bit_depth: The user's choice, which replaces that rule.
        window: Likewise. With it, floats in memory may have any range.
        warn: Is told of scans that are clipped.

    Attributes:
        extents: Of the scans, by their ids.
        scaling: With which they are read.
    """

    def __init__(
        self,
        images: Sequence[InputImage],
        model: Classifier,
        bit_depth: int | None = None,
        window: Window | None = None,
        warn: Callable[[str], object] = logger.warning,
    ) -> None:
        self._window, self._channels = check_scale(bit_depth, window), model.channels
        self._profiles = ColourProfiles()
        self.extents = {image.id: extent for image in images if (extent := self._extent(image))}
        self.scaling = scaling_for(
            self.extents.values(), model.history, bit_depth, warn, self._window
        )

    def pixels(self, image: InputImage, min_side: int | None) -> np.ndarray:
        """Return (H, W, C) uint8, or float32 in [0, 1]. A large file is decoded smaller."""
        if image.path is None:
            return array_pixels(self._values(image), image.id, self.scaling, self._channels)
        return decode_image(image.path, min_side, self.scaling, self._profiles, self._channels)[0]

    def _values(self, image: InputImage) -> np.ndarray:
        return as_pixels(image.content, image.id, self._channels, self._window is not None)

    def _extent(self, image: InputImage) -> Extent | None:
        if image.path is None:
            scan = scan_of_array(self._values(image), image.id)
            scan.bands.require(self._channels, image.id)
            return scan.extent
        with suppress(DataError):  # It is named when its turn comes.
            return read_extent(image.path)
        return None


def preprocess(
    model: Classifier,
    images: Images,
    bit_depth: int | None = None,
    window: Window | None = None,
) -> Tensor:
    """Resize and crop images as the model's test images were, and give them its channels.

    Args:
        model: From ``load_classifier``, with an image size.
        images: Files, folders, PIL images, arrays or tensors, as ``explain`` takes them. A folder
            gives its files in the order of ``find_images``. Scans are scaled as in the model's
            training, or else all by one rule.
        bit_depth: The bits in use in 16-bit images, in place of that rule.
        window: The values of black and of white in every scan, in place of that rule and of a
            DICOM file's own window.

    Returns:
        (B, channels, H, W) floats in [0, 1], on the CPU. The model applies its own mean and std.

    Example:
        >>> model = Classifier(torch.nn.Flatten(), image_size=(8, 8), crop_fraction=0.9)
        >>> preprocess(model, Image.new("RGB", (40, 30))).shape
        torch.Size([1, 3, 8, 8])
    """
    check_classifier(model)
    if model.image_size is None:
        raise InputError("The model's image size is unknown. Give load_classifier an image_size.")
    given: list[InputImage] = []
    for item in single_inputs(images):
        if isinstance(item, Path):
            files = find_images(item) if item.is_dir() else [item]
            given += [InputImage(str(file), file) for file in files]
        else:
            given.append(InputImage(f"image-{len(given)}", item))
    if not given:
        raise InputError(f"Found no images in {images}. Give image files, or a folder of them.")
    reader = InputReader(given, model, bit_depth, window)
    transform, min_side = _pipeline(model, *model.image_size)
    seen = (as_floats(transform(reader.pixels(image, min_side))) for image in given)
    return torch.stack([torch.from_numpy(pixels).permute(2, 0, 1) for pixels in seen]).contiguous()


def _pipeline(
    model: Classifier, height: int, width: int
) -> tuple[Callable[[np.ndarray], np.ndarray], int | None]:
    """Return the model's test transform, and how coarsely a file may be decoded for it."""
    pads = model.crop_mode == "border" or model.crop_fraction > 1
    if height == width and not pads:
        square = EvaluationTransform.of(model, height)
        return lambda pixels: square(pixels, None)[0], square.min_side
    mean = model.mean.flatten().tolist()
    of_colours = _published(model, height, width, mean)
    of_bands = [_published(model, height, width, [one]) for one in mean]
    # timm pads with the mean as a level from 0 to 255.
    white = 255 if model.crop_mode == "border" else 1

    def transform(pixels: np.ndarray) -> np.ndarray:
        if is_rgb(pixels):
            return np.array(of_colours(Image.fromarray(pixels)))
        are_bytes = pixels.dtype == np.uint8
        bands = map(Image.fromarray, np.moveaxis(pixels if are_bytes else pixels * white, 2, 0))
        seen = np.dstack([np.asarray(own(band)) for own, band in zip(of_bands, bands, strict=True)])
        return seen if are_bytes else (seen / white).clip(0, 1)

    return transform, None


def _published(
    model: Classifier, height: int, width: int, mean: list[float]
) -> Callable[[Image.Image], Image.Image]:
    """Return timm's steps that resize and crop a PIL image with this mean."""
    # Both take seconds to import.
    from timm.data import create_transform
    from torchvision.transforms import CenterCrop, Compose

    *steps, _to_tensor = create_transform(
        (3, height, width),
        interpolation=model.interpolation,
        mean=tuple(mean),
        crop_pct=model.crop_fraction,
        crop_mode=model.crop_mode,
        normalize=False,
    ).transforms
    if model.floors_crop and isinstance(steps[-1], CenterCrop):
        steps[-1] = partial(_floored_crop, height=height, width=width)
    return cast(Callable[[Image.Image], Image.Image], Compose(steps))


def _floored_crop(picture: Image.Image, height: int, width: int) -> Image.Image:
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))
