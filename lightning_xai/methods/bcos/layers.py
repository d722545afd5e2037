"""The B-cos convolution, with the batch norm that follows it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.methods.channels_last import conv2d

_NORM_EPSILON = 1e-6
_VARIANCE_EPSILON = 1e-5
_MOMENTUM = 0.1
_PER_CHANNEL = (0, 2, 3)


class BCosConv2d(nn.Module):
    """Computes u·|u/‖x‖|^(B−1) for each patch x, where u = ŵ·x and ŵ has unit length.

    The batch norm divides by each channel's standard deviation and multiplies by a learned gain. It
    subtracts no mean and adds no bias, so the layer stays a linear map, chosen by its input.

    Args:
        in_channels: Of the input.
        out_channels: Of the output.
        kernel_size: Odd. The input is padded by half of it.
        stride: Of the convolution.
        exponent: The paper's B. At 1 the layer is linear.
        batch_norm: Whether the batch norm follows.

    Example:
        >>> layer = BCosConv2d(2, 1, batch_norm=False).requires_grad_(False)
        >>> _ = layer.weight.copy_(torch.tensor([2.0, 0.0]).view(1, 2, 1, 1))
        >>> round(float(layer(torch.tensor([3.0, 4.0]).view(1, 2, 1, 1))), 3)  # 3 × 3/5
        1.8
    """

    variance: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        exponent: float = 2.0,
        batch_norm: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.exponent = kernel_size, stride, exponent
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, kernel_size, kernel_size))
        self.gain = nn.Parameter(torch.empty(out_channels)) if batch_norm else None
        self.register_buffer("variance", torch.empty(out_channels) if batch_norm else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw new weights, and forget the running variance."""
        nn.init.kaiming_normal_(self.weight, mode="fan_out")
        if self.gain is not None:
            nn.init.ones_(self.gain)
            # The variance for white noise. Starting from 1 would shrink the signal at every layer,
            # until nothing of it is left in an untrained or randomised network.
            power, inputs = self.exponent, self.weight[0].numel()
            moment = 2**power * math.gamma(power + 0.5) / math.sqrt(math.pi)
            self.variance.fill_(moment * inputs ** (1 - power))

    def forward(self, features: Tensor, explaining: bool = False) -> Tensor:
        """Return the output.

        Args:
            features: (B, D, h, w).
            explaining: Use the running variance, and treat the cosines as constants, so that the
                gradient is the linear map that the layer applies.
        """
        weight = F.normalize(self.weight, dim=(1, 2, 3))  # type: ignore[arg-type]
        inverse_norms = self._inverse_norms(features.detach() if explaining else features)
        if self.gain is not None and self.training and not explaining:
            output, variance = _AlignAndNormalise.apply(
                self._convolve(features, weight), inverse_norms, self.gain, self.exponent
            )
            self.variance.lerp_(variance.to(self.variance.dtype), _MOMENTUM)
            return output
        if self.gain is not None:
            # The output goes with the weights to the power B, so they can carry the whole norm.
            scale = self.gain * (self.variance + _VARIANCE_EPSILON).rsqrt()
            root = scale.sign() * scale.abs() ** (1 / self.exponent)
            weight = weight * root.view(-1, 1, 1, 1)
        linear = self._convolve(features, weight)
        held = linear.detach() if explaining else linear
        return linear * _alignment(held, inverse_norms, self.exponent)

    def extra_repr(self) -> str:
        """Describe the layer."""
        outputs, inputs = self.weight.shape[:2]
        return f"{inputs}, {outputs}, {self.kernel_size}, stride={self.stride}, B={self.exponent}"

    def _convolve(self, features: Tensor, weight: Tensor) -> Tensor:
        return conv2d(features, weight, None, self.stride, self.kernel_size // 2)

    def _inverse_norms(self, features: Tensor) -> Tensor:
        """Return 1/‖x‖ for each patch, as (B, 1, h, w) in float32 or better."""
        size, stride = self.kernel_size, self.stride
        if size == 1:
            features = features[:, :, ::stride, ::stride] if stride > 1 else features
        squares = _widened(torch.linalg.vector_norm(features, dim=1, keepdim=True)).square()
        if size > 1:
            squares = F.avg_pool2d(squares, size, stride, size // 2) * size**2
        return (squares + _NORM_EPSILON).rsqrt()


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _alignment(linear: Tensor, inverse_norms: Tensor, exponent: float) -> Tensor:
    """Return |cos|^(B−1)."""
    cosines = linear.abs() * inverse_norms.to(linear.dtype)
    # The offset keeps the gradient finite at 0 where B < 2.
    return cosines if exponent == 2 else (cosines + _NORM_EPSILON) ** (exponent - 1)


class _AlignAndNormalise(torch.autograd.Function):
    """The cosine factor and the batch norm in training, and the batch's variance.

    On a CPU these passes over memory cost more than the convolution, and autograd makes twice as
    many of them.
    """

    @staticmethod
    def forward(
        ctx: Any, linear: Tensor, inverse_norms: Tensor, gain: Tensor, exponent: float
    ) -> tuple[Tensor, Tensor]:
        alignment = _alignment(linear, inverse_norms, exponent)
        aligned = linear * alignment
        mean = aligned.mean(_PER_CHANNEL, keepdim=True)
        centred = aligned - mean
        variance = _widened(centred.mul_(centred).mean(_PER_CHANNEL))
        inverse_std = (variance + _VARIANCE_EPSILON).rsqrt()
        ctx.save_for_backward(alignment, aligned, inverse_norms, mean, inverse_std, gain)
        ctx.exponent = exponent
        ctx.mark_non_differentiable(variance)
        return aligned * _per_channel(gain * inverse_std, aligned), variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        alignment, aligned, inverse_norms, mean, inverse_std, gain = ctx.saved_tensors
        gradient, exponent = gradients[0], ctx.exponent
        to_gain = (gradient * aligned).sum(_PER_CHANNEL) * inverse_std
        count = aligned.numel() // len(gain)
        through_variance = _per_channel(-exponent / count * gain * to_gain * inverse_std**2, mean)
        # B times the gradient of ``aligned``, since its derivative in u is B·|cos|^(B−1).
        scaled = gradient * _per_channel(exponent * gain * inverse_std, aligned)
        scaled.addcmul_(aligned, through_variance).sub_(mean * through_variance)
        to_norms = (scaled * aligned).sum(1, keepdim=True) / inverse_norms * (1 - 1 / exponent)
        return scaled.mul_(alignment), to_norms, to_gain, None


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(1, -1, 1, 1)
