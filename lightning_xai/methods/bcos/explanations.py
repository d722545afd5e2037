"""Three views of a B-cos network's (B, K, 6, H, W) linear maps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.methods.bcos.network import with_complement

_OPAQUE_QUANTILE = 0.995


def contributions(weights: Tensor, images: Tensor) -> Tensor:
    """Return each pixel's (B, K, H, W) term in the logit."""
    return (weights * with_complement(images)[:, None]).sum(2)


def alpha(weights: Tensor, images: Tensor, window: int) -> Tensor:
    """Return (B, K, H, W) opacity in [0, 1].

    It is the length of a pixel's weights, or 0 where the pixel counts against the class, averaged
    over a square of ``window`` pixels and divided by its 99.5th percentile.
    """
    lengths = weights.square().sum(2).sqrt().where(contributions(weights, images) >= 0, 0)
    for size in ((window, 1), (1, window)):
        lengths = F.avg_pool2d(lengths, size, 1, (size[0] // 2, size[1] // 2))
    opaque = lengths.flatten(2).quantile(_OPAQUE_QUANTILE, dim=2)[..., None, None]
    return (lengths / opaque.clamp(min=torch.finfo(lengths.dtype).tiny)).clamp(max=1)


def colours(weights: Tensor) -> Tensor:
    """Return the (B, K, 3, H, W) colour that each pixel's positive weights point to."""
    own, complement = weights.clamp(min=0).chunk(2, dim=2)
    return own / (own + complement).clamp(min=torch.finfo(weights.dtype).tiny)
