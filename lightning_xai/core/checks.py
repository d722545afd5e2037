"""Refusing models, images and classes that no explainer or metric can take."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError, counted

# Resampling can carry a pixel slightly past 0 or 1; normalised images go much further.
_PIXEL_TOLERANCE = 0.01
# torch and timm have no exception type for an input of the wrong size.
_ABOUT_SIZE = re.compile("size|shape|height|width|divisible", re.IGNORECASE)
_ABOUT_CHANNELS = re.compile(r"to have (\d+) channels, but got \d+ channels")
FAILURES = (AssertionError, RuntimeError, ValueError)
_QUANTISED = re.compile(r"torch\.ao\.nn\.(intrinsic\.|sparse\.)?quantized\.(?!.*functional)")


def check_classifier(model: Classifier) -> None:
    """Refuse a bare network."""
    if not isinstance(model, Classifier):
        raise InputError(
            f"Got a {type(model).__name__} as the model, whose preprocessing is unknown. "
            "Pass load_classifier(model), with its mean and std."
        )


def check_network(network: nn.Module) -> None:
    """Refuse the kinds of network that can be told without running them."""
    if any(_QUANTISED.match(type(module).__module__) for module in network.modules()):
        raise quantised()


def quantised() -> UnsupportedModelError:
    """Return the refusal of a quantised network."""
    return UnsupportedModelError(
        "The network is quantised, so it has no gradients, and its layers cannot be read. Give the "
        "float model that it was made from."
    )


def check_classes(name: str, indices: Tensor, classes: int) -> None:
    """Refuse indices that are not among the model's classes."""
    outside = [index for index in indices.flatten().tolist() if not 0 <= index < classes]
    if outside:
        raise InputError(
            f"{name} {int(outside[0])} is out of range. The model has {classes} classes, so give "
            f"0 to {classes - 1}."
        )


def check_images(images: Tensor, name: str = "images", channels: int = 3) -> None:
    """Refuse anything but (B, channels, H, W) floats in [0, 1], calling it ``name``."""
    form = f"(B, {channels}, H, W)"
    if not isinstance(images, Tensor):
        raise InputError(f"Got a {type(images).__name__} as {name}. Give a {form} tensor.")
    if images.ndim != 4 or images.shape[1] != channels or images.numel() == 0:
        raise InputError(
            f"Got {name} of shape {tuple(images.shape)}. Give {form}; for a single image, "
            "pass image[None]."
        )
    if not images.is_floating_point():
        raise InputError(f"Got {name} of type {images.dtype}. Give floats in [0, 1]: {name} / 255.")
    low, high = torch.stack(images.detach().aminmax()).tolist()
    if not (low >= -_PIXEL_TOLERANCE and high <= 1 + _PIXEL_TOLERANCE):
        raise InputError(
            f"The {name} range from {low:.3g} to {high:.3g}. Give pixels in [0, 1], not "
            "normalised: the model applies its own mean and std."
        )


@contextmanager
def explaining_size_errors(model: Classifier, images: Tensor) -> Iterator[None]:
    """Blame the images' size or channels for a failure, if it also stops a plain forward pass."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except FAILURES:
        _blame_images(model, model.normalize(images[:1].to(model.device, model.dtype)))
        raise


def explain_failure(model: Classifier, pair: Tensor, error: Exception) -> None:
    """Raise the known cause, if any, of a network's error on one of two normalised images."""
    network = model.network
    if isinstance(error, InputError) and "not logits" not in str(error):
        return
    if _needs_more(network, error):
        raise UnsupportedModelError(
            "The network needs a second input beside the images. Wrap it in a module whose "
            "forward takes only the images and holds the rest fixed, as in: return "
            f"self.network(images, self.ages.expand(len(images), -1)). It says: {first_line(error)}"
        ) from error
    if any(parameter.ndim == 5 for parameter in network.parameters()):
        raise UnsupportedModelError(
            "The network has 3D convolutions, for volumes or videos, and only 2D images are "
            "supported. Wrap it in a module that takes the slices as channels, as in: return "
            "self.network(images[:, None]). Give a mean and a std for each slice. A map then "
            "covers all slices together."
        ) from error
    if isinstance(error, InputError) or not isinstance(error, (*FAILURES, IndexError)):
        return
    if _complaint(model, pair[:1]) is not None and _complaint(model, pair) is None:
        raise UnsupportedModelError(
            "The network takes a batch of two images but not one image. Replace any squeeze() by "
            "flatten(1), and give each BatchNorm running statistics and let it follow eval mode. "
            f"It says: {first_line(error)}"
        ) from error
    _blame_images(model, pair[:1])


def first_line(error: BaseException) -> str:
    """Return another library's error as one short sentence."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    text = " ".join(line.strip() for line in lines[: 2 if lines[0].endswith(":") else 1])
    return text[:240].rstrip(".") + "."


def _needs_more(network: nn.Module, error: Exception) -> bool:
    if re.search(r"forward\(\) (is )?missing", str(error)):
        return True
    if isinstance(network, torch.jit.ScriptModule):
        return False
    others = list(inspect.signature(network.forward).parameters)
    unset = len(others) > 1 and "NoneType" in str(error)
    return unset or "input_ids" in others


def _blame_images(model: Classifier, inputs: Tensor) -> None:
    height, width = inputs.shape[-2:]
    if (complaint := _complaint(model, inputs)) is None:
        return
    stated = _ABOUT_CHANNELS.search(complaint)
    if stated or _complaint(model, inputs[:, :1]) is None:
        channels = int(stated[1]) if stated else 1
        raise UnsupportedModelError(
            f"The network takes images of {counted(channels, 'channel')}, but its mean and std are "
            f"for {model.channels}. Give both with one number for each channel, as in "
            f"mean={[0.0] * channels}, std={[1.0] * channels} for pixels in [0, 1]."
        ) from None
    if tuple(model.image_size or ()) != (height, width) and _ABOUT_SIZE.search(complaint):
        size = "×".join(map(str, model.image_size or ())) or "the size it was trained on"
        raise InputError(
            f"The model cannot take images of {height}×{width}. Resize them to {size}. "
            f"It says: {complaint.splitlines()[0]}"
        ) from None


def _complaint(model: Classifier, inputs: Tensor) -> str | None:
    """Return the error with which the network rejects these inputs, if it does."""
    try:
        with torch.no_grad():
            model.network(inputs.clone())
    except torch.OutOfMemoryError:
        raise
    except (*FAILURES, IndexError) as error:
        return str(error)
    return None
