"""Images and colours that stand in for removed pixels."""

import math
from typing import Literal, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, counted
from lightning_xai.core.hardware import to_device
from lightning_xai.core.seeding import derive_seed, image_generators

Reference: TypeAlias = Literal["black", "imagenet_mean", "model_mean", "blur", "rise_blur", "noise"]
REFERENCES: tuple[Reference, ...] = get_args(Reference)
Colour: TypeAlias = float | tuple[float, ...] | None

_IMAGENET_MEAN = (0.485, 0.456, 0.406)


def reference_images(model: Classifier, images: Tensor, kind: Reference, seed: int = 0) -> Tensor:
    """Return a reference for each image: (B, channels, H, W) in [0, 1], like the images.

    Args:
        model: Gives the mean colour. It is not run.
        images: (B, channels, H, W) in [0, 1], of any size.
        kind: One of

            - ``"black"``.
            - ``"imagenet_mean"``: the colour (0.485, 0.456, 0.406), whatever the model. Images
              that are not RGB get its grey level, 0.449.
            - ``"model_mean"``: the colour that the model normalises to 0.
            - ``"blur"``: AHA's Gaussian, 37×37 with σ = 37, reflected at the borders.
            - ``"rise_blur"``: RISE's Gaussian, 11×11 with σ = 5, which sees the model's mean
              colour beyond the borders.
            - ``"noise"``: uniform in each channel of each pixel.
        seed: Combined with each image's pixels to draw its noise.

    Example:
        >>> model = Classifier(torch.nn.Identity(), mean=(0.5, 0.5, 0.5))
        >>> reference_images(model, torch.rand(1, 3, 1, 1), "model_mean").flatten()
        tensor([0.5000, 0.5000, 0.5000])
    """
    match kind:
        case "black":
            return torch.zeros_like(images)
        case "imagenet_mean":
            levels = _IMAGENET_MEAN if images.shape[1] == 3 else (sum(_IMAGENET_MEAN) / 3,)
            colour = to_device(levels, images.device, images.dtype)
            return torch.zeros_like(images) + colour.view(-1, 1, 1)
        case "model_mean":
            return torch.zeros_like(images) + model.mean.to(images)
        case "blur":
            return gaussian_blur(images, 37, 37.0).clamp(0, 1)
        case "rise_blur":
            mean = model.mean.to(images)
            return (gaussian_blur(images - mean, 11, 5.0, reflect=False) + mean).clamp(0, 1)
        case "noise":
            # With the plain seed, the noise would be the random control's own map.
            generators = image_generators(images, derive_seed(seed, "noise"))
            noise = [torch.rand(images.shape[1:], generator=each) for each in generators]
            return to_device(torch.stack(noise), images.device, images.dtype)
    raise InputError(f"reference is {kind!r}. Give one of {', '.join(map(repr, REFERENCES))}.")


def check_colour(colour: Colour) -> None:
    """Refuse anything but ``None``, a grey level or a level for each channel, in [0, 1]."""
    if colour is None:
        return
    parts = colour if isinstance(colour, tuple | list) else (colour,)
    if not parts or not all(isinstance(p, int | float) and 0 <= p <= 1 for p in parts):
        raise InputError(
            f"baseline is {colour!r}. Give a grey level or (r, g, b) in [0, 1], or None for the "
            "model's mean colour."
        )


def normalized_colour(model: Classifier, colour: Colour) -> Tensor:
    """Return a colour as a (1, channels, 1, 1) input. ``None`` is the mean, which gives 0."""
    if isinstance(colour, tuple | list) and len(colour) != model.channels:
        raise InputError(
            f"baseline is {colour!r}, and the model takes {counted(model.channels, 'channel')}. "
            "Give one grey level, or a level for each channel."
        )
    pixel = to_device(model.mean if colour is None else colour, model.device, model.dtype)
    return model.normalize(pixel.view(1, -1, 1, 1))


def gaussian_blur(values: Tensor, size: int, sigma: float, reflect: bool = True) -> Tensor:
    """Blur the last two axes, which may be shorter than the kernel.

    Every pixel is summed in the same order, so that a flat region stays exactly flat, and neither
    the batch nor autocast changes a bit.

    Args:
        values: (..., H, W) floats.
        size: The kernel's side, an odd number.
        sigma: Its standard deviation in pixels.
        reflect: Whether borders are mirrored, without repeating the edge. Otherwise zeros follow.
    """
    if size < 1 or size % 2 == 0 or not sigma > 0:
        raise InputError(f"Got a blur of size {size} and σ {sigma}. Give an odd size and σ > 0.")
    radius = size // 2
    weights = [math.exp(-((offset / sigma) ** 2) / 2) for offset in range(-radius, radius + 1)]
    total = sum(weights)
    blurred = values.to(torch.promote_types(values.dtype, torch.float32))
    for axis, margins in ((-1, (radius, radius)), (-2, (0, 0, radius, radius))):
        length = blurred.shape[axis]
        if reflect:
            period = max(2 * length - 2, 1)
            places = torch.arange(-radius, length + radius, device=values.device) % period
            padded = blurred.index_select(axis, places.minimum(period - places))
        else:
            padded = F.pad(blurred, margins)
        blurred = torch.zeros_like(blurred)
        for start, weight in enumerate(weights):
            blurred += padded.narrow(axis, start, length) * (weight / total)
    return blurred.to(values.dtype)
