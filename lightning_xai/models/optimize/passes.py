"""Passes through a classifier, in the precision and the portions that suit the hardware."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.speed import has_bfloat16
from lightning_xai.models.optimize.choosing import twin_or_self

# On a CPU, the feature maps of more pixels than these fall out of the cache.
_FORWARD_PIXELS = 4 * 224 * 224
_BACKWARD_PIXELS = 2 * 224 * 224


def scoring_type(model: Classifier) -> torch.dtype:
    """Return the type in which metrics pass perturbed images through this model."""
    if model.dtype == torch.float64:
        return torch.float64
    halved = model.speed == "fastest" and has_bfloat16(model.device)
    return torch.bfloat16 if halved else torch.float32


def parts(model: Classifier, inputs: Tensor, backward: bool = False) -> Sequence[Tensor]:
    """Split (B, 3, H, W) into near-equal parts, each of which suits one pass.

    Example:
        >>> model, images = Classifier(torch.nn.Identity()), torch.empty(5, 3, 448, 224)
        >>> [len(part) for part in parts(model, images)]
        [2, 2, 1]
    """
    if model.speed == "plain" or inputs.device.type != "cpu" or _mixes_images(model):
        return [inputs]
    # Each thread brings a cache of its own, and needs enough work.
    pixels = (_BACKWARD_PIXELS if backward else _FORWARD_PIXELS) * torch.get_num_threads()
    most = max(pixels // inputs.shape[2:].numel(), 1)
    return inputs.tensor_split(math.ceil(len(inputs) / most))


def forward_only(
    model: Classifier, size: Sequence[int], scoring: bool = False
) -> Callable[[Tensor], Tensor]:
    """Return the quickest stand-in for ``model.logits``, which gives no gradient.

    Args:
        model: As ``frozen_eval`` yields it. Use the result inside that block.
        size: (H, W) of the inputs.
        scoring: Stand in for ``model`` itself, on images in [0, 1], in :func:`scoring_type`.
    """
    halved = scoring and scoring_type(model) == torch.bfloat16
    twin = cache(lambda: twin_or_self(model, size, halved))

    @torch.no_grad()
    def logits(inputs: Tensor) -> Tensor:
        forward = twin() if scoring else twin().logits
        with torch.autocast(model.device.type, torch.bfloat16 if halved else None, halved):
            return torch.cat([forward(part).to(inputs.dtype) for part in parts(model, inputs)])

    return logits


def _mixes_images(model: Classifier) -> bool:
    return any(isinstance(m, _BatchNorm) and m.running_mean is None for m in model.modules())
