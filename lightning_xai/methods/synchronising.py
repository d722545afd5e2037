"""Batch statistics over all processes, so that a batch trains alike however it is split."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.plugins import LayerSync
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_xai.core.calls import CallMode
from lightning_xai.methods.importance.parts import Calibration


class SharedStatistics(LayerSync):
    """A Trainer plugin with which BatchNorm, and IA's calibration, see every process's images.

    Lightning's own plugin needs CUDA, and replaces the layers, which drops the activation inside
    timm's ``BatchNormAct2d``. This one leaves each layer in place. All processes must have
    batches of one size, as they do with the suite's data modules.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        """Have the layers share their statistics while they train."""
        for layer in _layers(model):
            vars(layer)["forward"] = partial(_shared_forward, layer)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        """Leave the layers as they were."""
        for layer in _layers(model):
            vars(layer).pop("forward", None)
        return model


class _Gather(torch.autograd.Function):
    """Stacks every process's tensor, and gives each the gradient of all their losses."""

    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        own = own.contiguous()
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        total = gradients[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[dist.get_rank()]


class _SharedBatchNorm(CallMode):
    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **kwargs)


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    return (layer for layer in model.modules() if isinstance(layer, _BatchNorm | Calibration))


def _shared_forward(layer: nn.Module, inputs: Tensor) -> Tensor:
    forward = partial(type(layer).forward, layer)
    if not layer.training:
        return forward(inputs)
    if isinstance(layer, Calibration):
        # Quantiles cannot be merged, and the scores are few.
        return forward(_Gather.apply(inputs))[dist.get_rank()]
    with _SharedBatchNorm():
        return forward(inputs)


def _batch_norm(
    inputs: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Return ``F.batch_norm`` of all processes' (B, C, ...) inputs, for this one's."""
    if not training:
        return F.batch_norm(inputs, running_mean, running_var, weight, bias, False, momentum, eps)
    wide = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    own = torch.var_mean(wide, [0, *range(2, inputs.ndim)], correction=0)
    variances, means = _Gather.apply(torch.stack(own)).unbind(1)
    mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    if running_mean is not None and running_var is not None:
        count = len(means) * inputs.numel() // len(mean)
        running_mean.lerp_(mean.detach().to(running_mean), momentum)
        running_var.lerp_(variance.detach().to(running_var) * count / (count - 1), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (inputs.ndim - 2))
    return torch.addcmul(shift.view(shape), wide, scale.view(shape)).to(inputs.dtype)
