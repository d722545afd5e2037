"""The baseline colour that several explainers take."""

from typing import TypeAlias

from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError
from lightning_xai.core.hardware import to_device

Colour: TypeAlias = float | tuple[float, float, float] | None


def check_colour(colour: Colour) -> None:
    """Refuse anything but ``None``, a grey level or (r, g, b), in [0, 1]."""
    if colour is None:
        return
    parts = colour if isinstance(colour, tuple | list) else (colour,) * 3
    if len(parts) != 3 or not all(isinstance(p, int | float) and 0 <= p <= 1 for p in parts):
        raise InputError(
            f"baseline is {colour!r}. Give a grey level or (r, g, b) in [0, 1], or None for the "
            "model's mean colour."
        )


def normalized_colour(model: Classifier, colour: Colour) -> Tensor:
    """Return a colour as a (1, 3, 1, 1) network input. ``None`` is the mean, which gives zeros."""
    pixel = to_device(model.mean if colour is None else colour, model.device, model.dtype)
    return model.normalize(pixel.view(1, -1, 1, 1))
