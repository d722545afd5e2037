"""A copy of a network that computes the same function from weights that are quicker to use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_xai.core.hardware import to_device
from lightning_xai.models.optimize.folding import Folds, remainder, scale_and_bias

# Each size holds one more copy of the weights.
_PACKED_SIZES = 2
_NORM_PARTS = ("running_mean", "running_var", "weight", "bias")


@dataclass
class _Kernel:
    """A converted weight, its folded bias, and its copies in oneDNN's layout for recent sizes."""

    weight: nn.Parameter
    bias: nn.Parameter | None = None
    _packed: dict[torch.Size, Tensor] = field(default_factory=dict)

    def packed(self, geometry: Any, shape: torch.Size) -> Tensor:
        """Return the copy for inputs of this shape. oneDNN is very slow with any other's layout."""
        if (packed := self._packed.pop(shape[2:], None)) is None:
            packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, shape)
        self._packed = dict([*self._packed.items(), (shape[2:], packed)][-_PACKED_SIZES:])
        return packed


@dataclass(eq=False)
class Fusion:
    """How a fused copy differs from its network. It keeps the converted weights for the next copy.

    Attributes:
        folds: The norms that go into their convolutions.
        channels_last: Whether kernels, and so feature maps, have that order in memory.
        packed: Whether convolutions in float32 also keep oneDNN's layout of their kernels.
        bfloat16: Whether weights have that type, for use under autocast. The head keeps its own,
            since logits near 10 would be rounded to sixteenths.
    """

    folds: Folds
    channels_last: bool
    packed: bool = False
    bfloat16: bool = False
    _kernels: dict[str, _Kernel] = field(default_factory=dict, init=False, repr=False)
    _checksum: Tensor | None = field(default=None, init=False, repr=False)

    @torch.no_grad()
    def apply(self, network: nn.Module) -> nn.Module:
        """Return a fused copy of the network as it is now, with modules of the same names.

        The copy shares every tensor that needs no change. Weights are converted again only if
        their checksum has changed; torch's version counters would miss a change through ``.data``.
        """
        modules = dict(network.named_modules())
        self._convert(modules)
        copies = {modules[norm]: remainder(modules[norm]) for norm in self.folds.norms.values()}
        copies = {norm: _copy(rest, {}) for norm, rest in copies.items()}
        fused = _copy(network, copies)
        for name, kernel in self._kernels.items():
            layer: Any = copies[modules[name]]
            layer._parameters["weight"] = kernel.weight
            if kernel.bias is not None:
                layer._parameters["bias"] = kernel.bias
            if self.packed and _can_pack(layer):
                geometry = layer.padding, layer.stride, layer.dilation, layer.groups
                layer._conv_forward = PackedConvolution(kernel, geometry)
        if self.bfloat16 and self.folds.head is not None:
            head: Any = copies[modules[self.folds.head]]
            head.register_forward_pre_hook(_to_own_type)
            head.forward = torch.autocast(head.weight.device.type, enabled=False)(head.forward)
        return fused

    def _convert(self, modules: Mapping[str, Any]) -> None:
        norms = {name: modules[norm] for name, norm in self.folds.norms.items()}
        halved = {name for name, module in modules.items() if self._halves(name, module)}
        weights = {
            name: module.weight
            for name, module in modules.items()
            if module._parameters.get("weight") is not None
            and (
                name in halved
                or name in norms
                or (self.channels_last and isinstance(module, nn.Conv2d))
            )
        }
        # Folding at every call would cost an accelerator five launches for each norm.
        vectors = [
            vector
            for name, norm in norms.items()
            for vector in (modules[name].bias, *(getattr(norm, part) for part in _NORM_PARTS))
            if vector is not None
        ]
        checksum = _checksum(list(weights.values()), vectors)
        if self._checksum is not None and torch.equal(checksum, self._checksum):
            return
        self._kernels, self._checksum = {}, None
        for name, weight in weights.items():
            layout = torch.channels_last if self.channels_last and weight.ndim == 4 else None
            dtype = torch.bfloat16 if name in halved else weight.dtype
            values = torch.empty(
                weight.shape, dtype=dtype, device=weight.device, memory_format=layout
            )
            kernel = self._kernels[name] = _Kernel(nn.Parameter(values, requires_grad=False))
            if name in norms:
                scale, bias = scale_and_bias(modules[name], norms[name])
                values.copy_(weight * scale.view(-1, 1, 1, 1))
                kernel.bias = nn.Parameter(bias, requires_grad=False)
            else:
                values.copy_(weight)
        self._checksum = checksum

    def _halves(self, name: str, module: nn.Module) -> bool:
        # A subclass may compute with its weight first, which it should do in full precision.
        stock = type(module).forward in (nn.Conv2d.forward, nn.Linear.forward)
        return self.bfloat16 and stock and name != self.folds.head


def _checksum(weights: list[Tensor], vectors: list[Tensor]) -> Tensor:
    """Return a random projection of each filter, followed by the vectors."""
    if not weights:
        return torch.empty(0)
    length = max(weight[0].numel() for weight in weights)
    pattern = 1 + torch.rand(length, generator=torch.Generator().manual_seed(0))
    pattern = to_device(pattern, weights[0].device)
    sums = [w.flatten(1) @ pattern[: w[0].numel()].to(w.dtype) for w in weights]
    return torch.cat([*sums, *vectors])


def _copy(module: nn.Module, copies: dict[nn.Module, nn.Module]) -> nn.Module:
    """Return a module with the same attributes, and its own tables of tensors, parts and hooks."""
    if module not in copies:
        own = copies[module] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(own)[name] = value.copy() if isinstance(value, dict) else value
        own._modules = {
            name: None if part is None else _copy(part, copies)
            for name, part in module._modules.items()
        }
    return copies[module]


def _to_own_type(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].to(module.weight), *inputs[1:]


def _can_pack(layer: nn.Module) -> bool:
    """Return whether a layer is an ordinary convolution, padded by a number of zeros."""
    return (
        isinstance(layer, nn.Conv2d)
        and type(layer)._conv_forward is nn.Conv2d._conv_forward
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


@dataclass(frozen=True)
class PackedConvolution:
    """Convolves with a kernel that is kept in oneDNN's blocked layout, if no gradient is needed.

    torch's own convolution makes that layout again at every call. These operators are private. A
    copy that cannot use them fails its trial, and is fused without them.
    """

    kernel: _Kernel
    geometry: Any

    def __call__(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Stand in for ``Conv2d._conv_forward``."""
        needs_torch = features.requires_grad or torch.is_autocast_enabled("cpu")
        if needs_torch or weight is not self.kernel.weight:
            padding, stride, dilation, groups = self.geometry
            return torch.conv2d(features, weight, bias, stride, padding, dilation, groups)
        return torch.ops.mkldnn._convolution_pointwise(
            *self.operands(features), bias, *self.geometry, "none", [], None
        )

    def operands(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the kernel, each in the layout that oneDNN wants."""
        features = features.contiguous(memory_format=torch.channels_last)
        return features, self.kernel.packed(self.geometry, features.shape)
