"""Telling whether a network still computes in the same way, wherever it keeps its switches."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from lightning_xai.core.calls import CallMode
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.runner import ModelRunner

# Their modules are steered by their own attributes alone.
_LIBRARIES = ("torch.", "torchvision.", "timm.", "lightning_xai.")
_PLAIN = (bool, int, float, str, slice, torch.dtype, type(None))


def forward_path(model: Classifier, size: Sequence[int]) -> int:
    """Return a number that changes when the forward pass takes another path. Weights do not count.

    A user's own code can read a switch from anywhere: a dict, a global, a closure. So one pass is
    watched, once for each ``ModelRunner``. For a library's modules, their attributes tell.

    Args:
        model: In eval mode.
        size: (H, W) of the images.
    """

    def find() -> int:
        watch = runs_own_code(model.network)
        return _watched(model, size) if watch else attribute_hash(model.network)

    return ModelRunner.of(model).once((forward_path, *size), find)


def runs_own_code(network: nn.Module) -> bool:
    """Return whether a network has a class, a function or a pre-hook that is not a library's."""
    for module in network.modules():
        held = (v for v in vars(module).values() if isinstance(v, FunctionType | MethodType))
        for code in (module.forward, *held, *module._forward_pre_hooks.values()):
            if not str(getattr(code, "__module__", "")).startswith(_LIBRARIES):
                return True
        if not type(module).__module__.startswith(_LIBRARIES):
            return True
    return False


def attribute_hash(network: nn.Module) -> int:
    """Return a hash of the numbers that a network's modules hold, alone or in a tuple or a list."""
    values = (value for module in network.modules() for value in vars(module).values())
    items = (item for v in values for item in (v if isinstance(v, tuple | list) else [v]))
    # As text, since -1 and -2 have the same hash.
    return hash(repr([item for item in items if type(item) in (int, float)]))


@torch.no_grad()
def _watched(model: Classifier, size: Sequence[int]) -> int:
    image = torch.rand(1, model.channels, *size, generator=torch.Generator().manual_seed(0))
    inputs = model.normalize(image.to(model.device, model.dtype))
    # A failure is part of the path. The real pass reports it, if it fails too.
    with suppress(Exception), (recorder := _Recorder(model.network)):
        model.network(inputs)
    return hash(tuple(recorder.calls))


class _Recorder(CallMode):
    """Lists each operation with its settings, and with the origin of each of its tensors."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.calls: list[Hashable] = []
        self._origins = WeakIdKeyDictionary()
        for name, tensor in (*network.named_parameters(), *network.named_buffers()):
            self._origins[tensor] = name

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = tuple(map(self._described, tree_leaves((args, kwargs))))
        self.calls.append((getattr(func, "__name__", None), given))
        result = func(*args, **kwargs)
        for index, output in enumerate(tree_leaves(result)):
            if isinstance(output, Tensor):
                self._origins[output] = len(self.calls), index
        return result

    def _described(self, value: object) -> Hashable:
        if isinstance(value, Tensor):
            return self._origins.get(value), value.shape
        return repr(value if isinstance(value, (*_PLAIN, torch.Size)) else type(value))
