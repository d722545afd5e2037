"""The residual blocks from which the paper's three networks are made."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core import InputError


class Conv3x3(nn.Conv2d):
    """A padded 3×3 convolution that is quick on the smallest maps.

    Inside a patch, maps shrink to 2×2 or 1×1, where most of the kernel meets only padding. There
    it is applied as one matrix product of the taps that meet a feature.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        """Return the convolution."""
        height, width = features.shape[2:]
        if max(height, width) > 2:
            return super().forward(features)
        kernel = self.weight.permute(0, 2, 3, 1)
        taps = [
            kernel[:, 1 - row : 1 - row + height, 1 - column : 1 - column + width].flatten(1)
            for row in range(height)
            for column in range(width)
        ]
        output = F.linear(features.permute(0, 2, 3, 1).flatten(1), torch.cat(taps))
        if height == width == 1:
            # With other strides, BatchNorm and its gradient would disagree on the layout.
            return output[..., None, None]
        return output.unflatten(1, (height, width, self.out_channels)).permute(0, 3, 1, 2)


class ResidualBlock(nn.Module):
    """Two 3×3 convolutions around a shortcut.

    A stride is taken by max pooling first. Unlike a strided 3×3 convolution, that keeps each
    feature centred on its patch, and its backward pass is about twice as fast on a CPU.
    """

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(stride, ceil_mode=True) if stride > 1 else nn.Identity()
        self.branch = nn.Sequential(
            Conv3x3(in_channels, out_channels),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            Conv3x3(out_channels, out_channels),
            nn.BatchNorm2d(out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if in_channels != out_channels:
            self.shortcut = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.activation = nn.ReLU(inplace=True)

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, C, h, w) to (B, C', ceil(h / stride), ceil(w / stride))."""
        return self.after_pool(self.pool(features))

    def after_pool(self, features: Tensor) -> Tensor:
        """Return the output for features that are already pooled."""
        return self.activation(self.branch(features) + self.shortcut(features))


class Trunk(nn.Sequential):
    """A convolution, BatchNorm and ReLU, then residual blocks."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the features. On a CPU, training takes a quicker way to the same values."""
        layers: list[Any] = list(self)
        if not (len(layers) > 3 and self._can_pool_first(input, layers[1], layers[3])):
            return super().forward(input)
        conv, norm, _, first, *rest = layers
        features = first.after_pool(pooled_stem(input, conv, norm, first.pool.stride))
        for block in rest:
            features = block(features)
        return features

    @staticmethod
    def _can_pool_first(images: Tensor, norm: nn.Module, block: nn.Module) -> bool:
        return (
            type(norm) is nn.BatchNorm2d
            and "forward" not in vars(norm)  # As when processes share their statistics.
            and norm.training
            and norm.momentum is not None
            and isinstance(getattr(block, "pool", None), nn.MaxPool2d)
            and images.is_cpu
            and not torch.is_autocast_enabled("cpu")
            and images.dtype in (torch.float32, torch.float64)
        )


def residual_blocks(
    in_channels: int, widths: Sequence[int], strides: Sequence[int]
) -> nn.Sequential:
    """Return one block for each width and stride."""
    inputs = [in_channels, *widths][:-1]
    return nn.Sequential(*(ResidualBlock(*b) for b in zip(inputs, widths, strides, strict=True)))


def residual_trunk(
    widths: Sequence[int], strides: Sequence[int], channels: int = 3
) -> nn.Sequential:
    """Return a stem with the first width and stride, then a block for each of the rest.

    The stem's kernel overhangs its stride by a pixel on each side, so it too stays centred.
    """
    return Trunk(
        nn.Conv2d(channels, widths[0], strides[0] + 2, strides[0], padding=1, bias=False),
        nn.BatchNorm2d(widths[0]),
        nn.ReLU(inplace=True),
        *residual_blocks(widths[0], widths[1:], strides[1:]),
    )


def strides_within(strides: Sequence[int], size: int) -> list[int]:
    """Return the strides, each lowered as far as needed for their product to divide ``size``.

    Example:
        >>> strides_within([4, 1, 2, 2], 16), strides_within([4, 1, 2, 2], 4)
        ([4, 1, 2, 2], [4, 1, 1, 1])
    """
    fitted = []
    for stride in strides:
        fitted.append(max(step for step in range(1, stride + 1) if size % step == 0))
        size //= fitted[-1]
    return fitted


def spatial_mean(features: Tensor) -> Tensor:
    """Average (B, C, h, w) to (B, C), with a gradient that stays channels-last."""
    return features.permute(0, 2, 3, 1).mean((1, 2))


def check_layout(name: str, widths: Sequence[int], strides: Sequence[int]) -> None:
    """Refuse widths and strides that do not describe a network."""
    if not widths or len(widths) != len(strides) or min([*widths, *strides]) < 1:
        raise InputError(
            f"{name}_widths {list(widths)} and {name}_strides {list(strides)} do not describe a "
            "network. Give two lists of positive numbers, of the same length."
        )


def pooled_stem(images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d, stride: int) -> Tensor:
    """Return ``max_pool(relu(norm(conv(images))))`` as in training, with its running statistics.

    The pooling comes first, so that BatchNorm and ReLU see far fewer values. Both are monotonic in
    each channel, so they commute with a maximum, once the channels with a negative scale are
    flipped. Only the statistics need all the values.

    Args:
        images: (B, channels, H, W).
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
