"""Refusing models, images and classes that no explainer or metric can take."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError

# Resampling can carry a pixel slightly past 0 or 1; normalised images go much further.
_PIXEL_TOLERANCE = 0.01
# torch and timm have no exception type for an input of the wrong size.
_ABOUT_SIZE = re.compile("size|shape|height|width|divisible", re.IGNORECASE)
_ABOUT_CHANNELS = re.compile(r"to have \d+ channels, but got 3 channels")
_FAILURES = (AssertionError, RuntimeError, ValueError)


def check_classifier(model: Classifier) -> None:
    """Refuse a bare network."""
    if not isinstance(model, Classifier):
        raise InputError(
            f"Got a {type(model).__name__} as the model, whose preprocessing is unknown. "
            "Pass load_classifier(model), with its mean and std."
        )


def check_classes(name: str, indices: Tensor, classes: int) -> None:
    """Refuse indices that are not among the model's classes."""
    outside = indices[(indices < 0) | (indices >= classes)]
    if len(outside):
        raise InputError(
            f"{name} {int(outside[0])} is out of range. The model has {classes} classes, so give "
            f"0 to {classes - 1}."
        )


def check_images(images: Tensor, name: str = "images") -> None:
    """Refuse anything but (B, 3, H, W) floats in [0, 1], calling it ``name``."""
    if not isinstance(images, Tensor):
        raise InputError(f"Got a {type(images).__name__} as {name}. Give a (B, 3, H, W) tensor.")
    if images.ndim != 4 or images.shape[1] != 3 or images.numel() == 0:
        raise InputError(
            f"Got {name} of shape {tuple(images.shape)}. Give (B, 3, H, W); for a single image, "
            "pass image[None]."
        )
    if not images.is_floating_point():
        raise InputError(f"Got {name} of type {images.dtype}. Give floats in [0, 1]: {name} / 255.")
    low, high = (float(value) for value in images.detach().aminmax())
    if not (low >= -_PIXEL_TOLERANCE and high <= 1 + _PIXEL_TOLERANCE):
        raise InputError(
            f"The {name} range from {low:.3g} to {high:.3g}. Give pixels in [0, 1], not "
            "normalised: the model applies its own mean and std."
        )


@contextmanager
def explaining_size_errors(model: Classifier, images: Tensor) -> Iterator[None]:
    """Blame the images' size or channels for a failure, if it also stops a plain forward pass."""
    height, width = images.shape[-2:]
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except _FAILURES:
        inputs = model.normalize(images[:1].to(model.device, model.dtype))
        complaint = _complaint(model, inputs)
        if complaint is None:
            raise
        if _ABOUT_CHANNELS.search(complaint) or _complaint(model, inputs[:, :1]) is None:
            raise UnsupportedModelError(
                "The network does not take three channels, and only RGB images are supported. If "
                "it takes one, pass nn.Sequential(torchvision.transforms.Grayscale(), network), "
                "with its mean and std each repeated three times."
            ) from None
        if tuple(model.image_size or ()) == (height, width) or not _ABOUT_SIZE.search(complaint):
            raise
        size = "×".join(map(str, model.image_size or ())) or "the size it was trained on"
        raise InputError(
            f"The model cannot take images of {height}×{width}. Resize them to {size}. "
            f"It says: {complaint.splitlines()[0]}"
        ) from None


def _complaint(model: Classifier, inputs: Tensor) -> str | None:
    """Return the error with which the network rejects these inputs, if it does."""
    try:
        with torch.no_grad():
            model.network(inputs)
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as error:
        return str(error)
    return None
