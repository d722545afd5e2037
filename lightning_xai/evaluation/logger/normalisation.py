"""From the inputs that a network trains on back to pixels in [0, 1].

Whichever mean and std are found, the same ones normalise the pixels again. So the network always
gets its own inputs, and a poor guess changes only the pictures and what "black" is to a method.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_xai.core import InputError
from lightning_xai.evaluation.logger.batches import held_by

_USUAL = {
    "ImageNet's": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "CLIP's": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
    "those for a range from −1 to 1": ((0.5,), (0.5,)),
    "those for a range from 0 to 255": ((0.0,), (1 / 255,)),
}
_NORMALISERS = ("Normalize", "ImageClassification")
# How far pixels may leave [0, 1] by rounding, and how far by a bicubic filter's overshoot.
_ROUNDING, _OVERSHOOT = 0.005, 0.25


class Normalisation(NamedTuple):
    """Gives a network's inputs as (pixels − mean) / std.

    Attributes:
        mean: (C,) in float64.
        std: (C,) in float64.
        note: What the user should be told of how they were found.
    """

    mean: Tensor
    std: Tensor
    note: str = ""

    def pixels(self, inputs: Tensor) -> Tensor:
        """Return the pixels of (B, C, H, W) inputs, in float32. Those of 8 bits are exact."""
        pixels = inputs.double() * self.std[:, None, None] + self.mean[:, None, None]
        return (pixels * 255).round().float() / 255 if _has_8_bits(pixels) else pixels.float()

    def excess(self, inputs: Tensor) -> float:
        """Return how far the pixels leave [0, 1]."""
        return excess(self.pixels(inputs))

    def __str__(self) -> str:
        mean, std = (", ".join(f"{x:z.4g}" for x in values.tolist()) for values in self[:2])
        return f"mean ({mean}) and std ({std})"


def excess(pixels: Tensor) -> float:
    """Return how far values leave [0, 1]."""
    return max(0.0, -float(pixels.min()), float(pixels.max()) - 1)


def are_pixels(values: Tensor) -> bool:
    """Return whether values are bytes, or floats in [0, 1]."""
    return values.dtype == torch.uint8 or excess(values.double()) <= _ROUNDING


def given_normalisation(
    mean: Sequence[float], std: Sequence[float], inputs: Tensor
) -> Normalisation:
    """Return the user's mean and std, if they are those of these inputs."""
    found = _per_channel(mean, std, inputs)
    if found is None:
        raise InputError(
            f"Got mean {list(mean)} and std {list(std)} for images of {inputs.shape[1]} channels. "
            "Give one number for each channel, with std above 0."
        )
    if found.excess(inputs) > _OVERSHOOT:
        pixels = found.pixels(inputs)
        raise InputError(
            f"With {found}, the network's inputs come from pixels of {pixels.min():.3g} to "
            f"{pixels.max():.3g}, and not 0 to 1. Give those that your data is normalised with, or "
            "leave both out to have them found."
        )
    if inputs.min() >= 0 and inputs.max() <= 1 and found.mean.any():
        found = found._replace(
            note="the network's inputs lie in [0, 1]. If they are not normalised, or if the "
            "network normalises them itself, leave out mean and std."
        )
    return _widened(found, inputs)


def find_normalisation(inputs: Tensor, loaded: Tensor | None, dataset: object) -> Normalisation:
    """Return the normalisation of a network's inputs.

    Args:
        inputs: (B, C, H, W), as the network gets them.
        loaded: The same images as the loader gives them, before the module's hooks and step.
        dataset: May hold a ``Normalize`` transform.

    Example:
        >>> pixels = torch.randint(256, (2, 3, 8, 8)) / 255
        >>> print(find_normalisation(2 * pixels - 1, None, None))
        mean (0.5, 0.5, 0.5) and std (0.5, 0.5, 0.5)
    """
    if loaded is not None and (line := _fitted(inputs, loaded)) is not None:
        before = _of_values(loaded, dataset)
        return before._replace(mean=line.mean * before.std + before.mean, std=line.std * before.std)
    return _of_values(inputs, dataset)


def _of_values(values: Tensor, dataset: object) -> Normalisation:
    zeros = torch.zeros(values.shape[1], dtype=torch.float64)
    if are_pixels(values):
        return Normalisation(zeros, zeros + (1 / 255 if values.dtype == torch.uint8 else 1))
    stated = [one for one in _of_transforms(dataset, values) if one.excess(values) <= _OVERSHOOT]
    if stated:
        # A dataset may hold more transforms than it applies.
        exact = (one for one in stated if _has_8_bits(one.pixels(values)))
        return _widened(next(exact, stated[0]), values)
    for name, (mean, std) in _USUAL.items():
        found = _per_channel(mean, std, values)
        if found and found.excess(values) <= _ROUNDING and _has_8_bits(found.pixels(values)):
            note = f"the batches are normalised with {found}, {name}: these give 8-bit pixels."
            return found._replace(note=note)
    low, high = values.double().transpose(0, 1).flatten(1).aminmax(dim=1)
    spread = (high - low).where(high > low, 1)
    found = Normalisation(-low / spread, 1 / spread)
    return found._replace(
        note=f"the batches range from {low.min():.3g} to {high.max():.3g}, and nothing says how "
        f"they were normalised. Each channel's lowest value is taken as black and its highest as "
        f"white, which gives {found}. The network gets its usual inputs, but colours, and the "
        "baselines of methods and metrics, may be off. Give mean and std."
    )


def _of_transforms(dataset: object, values: Tensor) -> Iterable[Normalisation]:
    """Yield those of torchvision's, albumentations' and kornia's transforms, by their names."""
    for one in held_by(dataset):
        if type(one).__name__ in _NORMALISERS:
            mean, std = getattr(one, "mean", None), getattr(one, "std", None)
            if mean is not None and std is not None and (found := _per_channel(mean, std, values)):
                scale = 255 if found.mean.max() > 1 else 1
                yield Normalisation(found.mean / scale, found.std / scale)


def _per_channel(mean: object, std: object, values: Tensor) -> Normalisation | None:
    channels = values.shape[1]
    pair = [torch.as_tensor(one, dtype=torch.float64).cpu().flatten() for one in (mean, std)]
    if any(len(one) not in (1, channels) for one in pair) or not (pair[1] > 0).all():
        return None
    return Normalisation(pair[0].expand(channels), pair[1].expand(channels))


def _fitted(inputs: Tensor, loaded: Tensor) -> Normalisation | None:
    """Return the line in each channel that takes the inputs back to the loader's, if one does."""
    if inputs.shape != loaded.shape:
        return None
    x, y = (one.double().transpose(0, 1).flatten(1) for one in (inputs, loaded))
    slope = (y.std(1) / x.std(1)).nan_to_num(1, 1, 1)
    shift = y.mean(1) - slope * x.mean(1)
    gap = (x * slope[:, None] + shift[:, None] - y).abs().max()
    close = gap <= 8 * torch.finfo(torch.result_type(inputs, 1.0)).eps * y.abs().max()
    return Normalisation(shift, slope) if close and (slope > 0).all() else None


def _widened(found: Normalisation, inputs: Tensor) -> Normalisation:
    """Make room in [0, 1] for pixels that overshoot it. Clipping them would change the inputs."""
    if found.excess(inputs) <= _ROUNDING:
        return found
    pixels = found.pixels(inputs)
    low, high = min(float(pixels.min()), 0), max(float(pixels.max()), 1)
    wider = Normalisation((found.mean - low) / (high - low), found.std / (high - low))
    note = f"with {found}, pixels range from {low:.3g} to {high:.3g}, so it uses {wider}."
    return wider._replace(note=note)


def _has_8_bits(pixels: Tensor) -> bool:
    levels = pixels.double() * 255
    return bool((levels - levels.round()).abs().max() < 1e-3)
