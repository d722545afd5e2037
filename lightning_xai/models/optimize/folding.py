"""Finding the BatchNorm layers that can be folded into the convolution before them.

Names and order cannot tell: a convolution's output may also feed a shortcut. One watched pass can.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_xai.core.calls import CallMode, operation_name, tensors_in

_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, BatchNormAct2d)
# A network that reads a tensor's values may take another path for another image.
_READS_VALUES = frozenset({"bool", "float", "index", "int", "item", "numpy", "tolist"})


@dataclass(frozen=True)
class Folds:
    """How a network can be folded. Modules go by their names.

    Attributes:
        norms: For a convolution, the norm that alone reads its output.
        altered: The modules whose output changes when those are folded.
        head: The last convolution or linear layer to run.
    """

    norms: Mapping[str, str] = field(default_factory=dict)
    altered: frozenset[str] = frozenset()
    head: str | None = None


@torch.no_grad()
def find_folds(network: nn.Module, inputs: Tensor) -> tuple[Folds, Any]:
    """Return the folds of a network in eval mode, and its output for these inputs.

    Example:
        >>> layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)
        >>> find_folds(nn.Sequential(*layers).eval(), torch.rand(1, 3, 8, 8))[0].norms
        {'0': '1'}
    """
    modules = dict(network.named_modules())
    watcher = _Watcher(modules)
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(watcher.leave, name)))
        with watcher:
            output = network(inputs.clone())
    norms = {} if watcher.reads_values else watcher.pairs()
    altered = frozenset(name for name, layer in watcher.returned if layer in norms)
    return Folds(norms, altered, watcher.head), output


def scale_and_bias(layer: nn.Module, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Return the factor on each of a convolution's filters, and its bias, with the norm folded."""
    source: Any = norm
    scale = (source.running_var + source.eps).rsqrt()
    if source.weight is not None:
        scale = scale * source.weight
    bias = scale * ((0 if layer.bias is None else layer.bias) - source.running_mean)
    return scale, bias if source.bias is None else bias + source.bias


def remainder(norm: nn.Module) -> nn.Module:
    """Return what a norm still has to do once it is folded."""
    if isinstance(norm, BatchNormAct2d):
        return nn.Sequential(OrderedDict(drop=norm.drop, act=norm.act))
    return nn.Identity()


class _Watcher(CallMode):
    """Counts the uses of each layer's tensors, and of each convolution's output."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.reads_values = False
        self.head: str | None = None
        self.returned: list[tuple[str, str]] = []
        self._modules = modules
        self._owners = {
            id(tensor): name
            for name, module in modules.items()
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
        }
        self._outputs = WeakIdKeyDictionary()
        self._uses: Counter[str] = Counter()
        self._reads: Counter[str] = Counter()
        self._norms: dict[str, str] = {}

    def pairs(self) -> dict[str, str]:
        return {
            layer: norm
            for layer, norm in self._norms.items()
            if self._uses[layer] == self._uses[norm] == self._reads[layer] == 1
        }

    def leave(self, name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        self.returned += [
            (name, self._outputs[t]) for t in tensors_in(output) if t in self._outputs
        ]
        if isinstance(module, nn.Conv2d | nn.Linear):
            self.head = name

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        name, given = operation_name(func), tensors_in((args, kwargs))
        self.reads_values |= name in _READS_VALUES
        if not tensors_in(result) and name != "setitem":  # It only asks for a shape or a type.
            return result
        owners = {self._owners[id(t)] for t in given if id(t) in self._owners}
        self._uses.update(owners)
        self._reads.update(self._outputs[t] for t in given if t in self._outputs)
        if len(owners) == 1 and len(args) > 2:
            self._note(func, args, result, *owners)
        return result

    def _note(self, func: Any, args: Sequence[Any], result: Tensor, owner: str) -> None:
        module = self._modules[owner]
        if func is F.conv2d and isinstance(module, nn.Conv2d):
            if args[1] is module.weight and args[2] is module.bias:
                self._outputs[result] = owner
        elif func is F.batch_norm and type(module) in _NORMS:
            by_running_values = args[1] is not None and args[1] is module.running_mean
            if by_running_values and args[0] in self._outputs:
                self._norms[self._outputs[args[0]]] = owner
