"""Training a stem with the pooling before BatchNorm and ReLU, which then see far fewer values.

Both are monotonic in each channel, so they commute with a maximum, once the channels with a
negative scale are flipped. Only the statistics need all the values.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def pooled_stem(images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, stride: int) -> Tensor:
    """Return ``max_pool(relu(norm(conv(images))))`` as in training, with its running statistics.

    Args:
        images: (B, 3, H, W).
        conv: Without a bias.
        norm: With torch's default settings.
        stride: The side of the pooling's windows.
    """
    signs = torch.ones_like(norm.weight).copysign(norm.weight.detach())
    features = conv._conv_forward(images, conv.weight * signs.view(-1, 1, 1, 1), None)
    pooled, mean, variance = _PoolAndMoments.apply(features, stride)
    with torch.no_grad():
        statistics: Any = norm
        count = features[:, 0].numel()
        statistics.running_mean.lerp_(signs * mean, norm.momentum)
        statistics.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        statistics.num_batches_tracked += 1
    scale = signs * norm.weight * (variance + norm.eps).rsqrt()
    # With the channels last, the sums of the backward pass run along memory.
    values = torch.addcmul(norm.bias - scale * mean, pooled.permute(0, 2, 3, 1), scale)
    return values.relu_().permute(0, 3, 1, 2)


class _PoolAndMoments(torch.autograd.Function):
    """Max pooling and each channel's mean and variance, whose gradients share one tensor."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, stride: int) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(features, None, None, 0.0)
        pooled, places = F.max_pool2d(features, stride, ceil_mode=True, return_indices=True)
        ctx.save_for_backward(features, places, mean)
        return pooled, mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        features, places, mean = ctx.saved_tensors
        to_pooled, to_mean, to_variance = gradients
        count = features[:, 0].numel()
        slope = 2 * to_variance / count
        values = _by_cell(features)
        # One long row for each image: a row of a few channels would not fill a vector register.
        offset, slope = (x.repeat(values.shape[1]) for x in (to_mean / count - slope * mean, slope))
        total = torch.addcmul(offset, values.flatten(1), slope).view(values.shape)
        total.scatter_add_(1, _by_cell(places), _by_cell(to_pooled))
        return total.mT.unflatten(2, features.shape[2:]), None


def _by_cell(values: Tensor) -> Tensor:
    return values.flatten(2).mT
