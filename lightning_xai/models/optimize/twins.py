"""A copy of a network that computes the same function from weights that are quicker to use."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_xai.models.optimize.folding import Folds, remainder, scale_and_bias
from lightning_xai.models.optimize.packing import can_pack, packing


@dataclass(frozen=True)
class Design:
    """How a twin differs from its network.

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


class _Converted(NamedTuple):
    checksum: Tensor
    weight: nn.Parameter


# By the original weight, so that they go when it does, and networks that share it share them.
_converted = WeakIdKeyDictionary()


def twin_of(network: nn.Module, design: Design) -> nn.Module:
    """Return the network's twin, with modules of the same names, as the network is now.

    The modules are copied anew for each call, which is cheap, and share every tensor that needs no
    change. A converted weight is kept, and used for as long as the original has the same checksum;
    torch's version counters would miss a change through ``.data``.
    """
    modules = dict(network.named_modules())
    norms = {modules[layer]: modules[norm] for layer, norm in design.folds.norms.items()}
    head = None if design.folds.head is None else modules[design.folds.head]
    copies: dict[nn.Module, nn.Module] = {}

    def copied(module: nn.Module) -> nn.Module:
        if module not in copies:
            own: Any = _shallow(module)
            copies[module] = own
            own._modules = {name: m and copied(m) for name, m in module._modules.items()}
            if module is head and design.bfloat16:
                own.register_forward_pre_hook(_to_own_type)
                own.forward = torch.autocast(module.weight.device.type, enabled=False)(own.forward)
            halved = design.bfloat16 and module is not head
            if isinstance(module, nn.Conv2d) or (halved and isinstance(module, nn.Linear)):
                _convert(own, norms.get(module), design.channels_last, halved)
            if design.packed and not design.bfloat16 and can_pack(own):
                own._conv_forward = packing(own)
        return copies[module]

    copies |= {norm: copied(remainder(norm)) for norm in norms.values()}
    twin = copied(network)
    copies.clear()  # The recursive function is a cycle, which would hold them until a collection.
    return twin


def _shallow(module: nn.Module) -> nn.Module:
    """Return a module with the same attributes, and its own tables of tensors and hooks."""
    own = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(own)[name] = value.copy() if isinstance(value, dict) else value
    return own


def _to_own_type(module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].to(module.weight), *inputs[1:]


@torch.no_grad()
def _convert(layer: nn.Module, norm: nn.Module | None, channels_last: bool, halved: bool) -> None:
    """Give a copied layer its converted weight, and the bias that goes with it."""
    weight = layer._parameters.get("weight")
    # A subclass may compute with its weight first, which it should do in full precision.
    halved = halved and type(layer).forward in (nn.Conv2d.forward, nn.Linear.forward)
    if weight is None or not (norm or channels_last or halved):
        return
    checksum = weight.flatten(1) @ _pattern(weight[0].numel(), weight.device).to(weight.dtype)
    scale = None
    if norm is not None:
        scale, bias = scale_and_bias(layer, norm)
        layer._parameters["bias"] = nn.Parameter(bias, requires_grad=False)
        checksum = torch.cat([checksum, scale])
    known: dict[tuple[object, ...], _Converted] = _converted.setdefault(weight, {})
    key = (channels_last, halved, scale is None, weight.device)
    if key not in known or not torch.equal(known[key].checksum, checksum):
        values = weight.detach() if scale is None else weight * scale.view(-1, 1, 1, 1)
        layout = torch.channels_last if channels_last and weight.ndim == 4 else None
        dtype = torch.bfloat16 if halved else weight.dtype
        values = torch.empty(
            values.shape, dtype=dtype, device=values.device, memory_format=layout
        ).copy_(values)
        for stale in [other for other in known if other[-1] != weight.device]:
            del known[stale]
        known[key] = _Converted(checksum, nn.Parameter(values, requires_grad=False))
    layer._parameters["weight"] = known[key].weight


@cache
def _pattern(length: int, device: torch.device) -> Tensor:
    return (1 + torch.rand(length, generator=torch.Generator().manual_seed(0))).to(device)
