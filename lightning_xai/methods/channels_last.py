"""Training in channels-last memory, around the one convolution that a CPU gets wrong in it.

For a strided 1×1 kernel on fewer channels than fill a vector register, oneDNN writes past its
workspace when it computes the weights' gradient (uxlfoundation/oneDNN#6035). The process then
crashes, hangs or learns from wrong gradients. In the default layout the same convolution is right.
A transposed convolution has the fault too, where it has that few output channels.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core.calls import CallMode

# The floats in a register of AVX-512. One of AVX2 holds 8.
_REGISTER = 16


def run_channels_last(network: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Return a network's output for (B, C, H, W) inputs, computed in channels-last memory."""
    with safe_convolutions(inputs.device):
        return network(inputs.contiguous(memory_format=torch.channels_last))


def safe_convolutions(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which every 2D convolution, in a module or not, is safe to train."""
    return (
        _SafeConvolutions() if device.type == "cpu" and torch.is_grad_enabled() else nullcontext()
    )


def conv2d(*args: Any, **kwargs: Any) -> Tensor:
    """Return ``torch.conv2d``, in the default layout where channels-last is not safe to train."""
    return _convolve(torch.conv2d, *args, **kwargs)


def _convolve(
    convolution: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    if (
        weight.shape[2:] == (1, 1)
        and weight.shape[1] < _REGISTER
        and (stride if isinstance(stride, int) else max(stride)) > 1
        and weight.is_cpu
        and (weight.requires_grad or (bias is not None and bias.requires_grad))
    ):
        # Either tensor can choose the layout, and contiguous() leaves a 1×1 kernel's strides alone.
        input = input.clone(memory_format=torch.contiguous_format)
        weight = weight.clone(memory_format=torch.contiguous_format)
    return convolution(input, weight, bias, stride, *args, **kwargs)


class _SafeConvolutions(CallMode):
    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.conv2d or func is torch.conv_transpose2d:
            return _convolve(func, *args, **kwargs)
        return func(*args, **kwargs)
