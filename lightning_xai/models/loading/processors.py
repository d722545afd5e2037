"""Finding out what a transformers image processor does, by running it on test images."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn

from lightning_xai.core.checks import first_line
from lightning_xai.core.errors import UnsupportedModelError
from lightning_xai.models.loading.huggingface import crop_fraction

#: The remedy for a processor that cannot be followed.
OTHER_PROCESSOR = (
    "Correct its preprocessor_config.json, or load the model with transformers and pass the "
    "module, with mean, std and image_size."
)
# Wide and very tall. With odd sides, no new pixel lies halfway between two old ones.
_SHAPES = ((97, 131), (281, 89))
# In levels of 255: the resizing of torchvision rounds otherwise than Pillow's.
_TOLERANCE = 2.5
# LeViT's processor has this margin in its code, and not among its settings.
_USUAL_MARGIN = 256 / 224


class ReverseChannels(nn.Module):
    """Turns RGB into BGR."""

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, C, H, W) images with their channels in the opposite order."""
        return images.flip(1)


class Preprocessing(NamedTuple):
    """What a processor does.

    Attributes:
        settings: ``Classifier``'s arguments.
        reverses: Whether it ends by reversing the order of the channels.
    """

    settings: dict[str, Any]
    reverses: bool = False


def measure_processor(processor: Any, channels: int, name: str) -> Preprocessing:
    """Return settings that are shown to give the processor's own result, or refuse it."""
    run = _runner(processor, channels, name)
    colours = measure_colours(processor, channels, name)
    mean, std = (np.array(colours.settings[key]) for key in ("mean", "std"))
    # Away from 0 and 255, where filters overshoot and libraries clip at different steps.
    random = np.random.default_rng(0)
    images = [random.integers(64, 192, (*shape, channels), np.uint8) for shape in _SHAPES]
    outputs = [run(image) for image in images]
    size = outputs[0].shape[:2]
    if outputs[1].shape[:2] != size:
        raise _inexpressible(processor, name, "keeps each image's own shape")
    order = slice(None, None, -1 if colours.reverses else 1)
    pixels = [255 * (output[..., order] * std + mean) for output in outputs]
    resample = Image.Resampling(processor.resample or 0)
    for mode, side in itertools.product(("center", "squash"), _resized_sides(processor, min(size))):
        fraction = crop_fraction(min(size), side)
        if (mode == "squash" or size[0] == size[1]) and all(
            np.abs(_framed(image, size, fraction, mode, resample) - wanted).max() < _TOLERANCE
            for image, wanted in zip(images, pixels, strict=True)
        ):
            frame = {"image_size": size, "crop_fraction": fraction, "crop_mode": mode}
            settings = colours.settings | frame | {"interpolation": resample.name.lower()}
            return Preprocessing(settings, colours.reverses)
    raise _inexpressible(processor, name, "does more than resize an image and crop its centre")


def measure_colours(processor: Any, channels: int, name: str) -> Preprocessing:
    """Return the mean, std and order of channels that sum up all of a processor's scaling."""
    run = _runner(processor, channels, name)

    def response(levels: Any) -> np.ndarray:
        output = run(np.full((*_SHAPES[0], channels), levels, np.uint8))
        return output[len(output) // 2, output.shape[1] // 2]

    black, white = response(0), response(255)
    if not (white > black).all():
        raise _inexpressible(processor, name, "does not scale pixels by a mean and a std")
    first_lit = response([255] + [0] * (channels - 1))
    reverses = bool(first_lit[0] == black[0])
    if reverses:
        black, white = black[::-1], white[::-1]
    settings = {}
    for key, measured in (("mean", -black / (white - black)), ("std", 1 / (white - black))):
        stated = np.resize(getattr(processor, f"image_{key}", None) or 0.0, channels)
        # A measurement has float32's rounding, which must not reach the identity of a run.
        agrees = np.allclose(stated, measured, rtol=1e-5, atol=1e-7)
        rounded = [float(f"{value:.6g}") + 0 for value in measured]
        settings[key] = stated.astype(float).tolist() if agrees else rounded
    return Preprocessing(settings, reverses)


def _runner(processor: Any, channels: int, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """Return the processor as a function between (H, W, channels) arrays."""

    def run(image: np.ndarray) -> np.ndarray:
        try:
            batch = processor(image, return_tensors="pt", input_data_format="channels_last")
        except Exception as error:  # Settings that do not fit each other fail in many ways.
            raise _inexpressible(
                processor, name, f"fails on {channels}-channel images ({first_line(error)[:-1]})"
            ) from error
        values = batch.get("pixel_values")
        if len(batch) != 1 or values is None or values.shape[:-2] != (1, channels):
            raise _inexpressible(processor, name, f"does not give one {channels}-channel image")
        return np.asarray(values[0].permute(1, 2, 0).double())

    return run


def _resized_sides(processor: Any, crop: int) -> Iterator[int]:
    """Yield the lengths to which processors of any family may bring the short side."""
    yield crop
    for key in ("shortest_edge", "height", "width"):
        if side := (processor.size or {}).get(key):
            share = getattr(processor, "crop_pct", None) or 1
            yield from (side, int(side / share), int(_USUAL_MARGIN * side))


def _framed(
    image: np.ndarray, size: tuple[int, ...], fraction: float, mode: str, resample: int
) -> np.ndarray:
    """Return an image as a ``Classifier`` with these settings is shown it."""
    height, width = (int(side / fraction) for side in size)
    if mode == "center":
        height, width = (int(height * side / min(image.shape[:2])) for side in image.shape[:2])
    planes = [Image.fromarray(plane) for plane in np.moveaxis(image, 2, 0)]
    resized = np.dstack([np.asarray(plane.resize((width, height), resample)) for plane in planes])
    top, left = (height - size[0]) // 2, (width - size[1]) // 2
    return resized[top : top + size[0], left : left + size[1]]


def _inexpressible(processor: Any, name: str, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The {type(processor).__name__} of {name} {cause}, so its preprocessing cannot be "
        f"followed. {OTHER_PROCESSOR}"
    )
