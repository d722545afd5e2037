"""Turning gradient checkpointing off while a network is explained.

It runs layers again in the backward pass, after a method's hooks and rules have gone. The reentrant
kind also hides their graph, and does not work with ``torch.autograd.grad``.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch.utils.checkpoint
from torch import nn

# Those of timm and torchvision. When they are on, some containers are never called as modules.
_SWITCHES = ("grad_checkpointing", "memory_efficient")


def _call(function: Callable[..., Any], _preserve_rng_state: bool, *args: Any) -> Any:
    return function(*args)


# Networks import checkpoint() by name, so what it calls is replaced: one name for each kind.
_STAND_INS = {
    "CheckpointFunction": SimpleNamespace(apply=_call),
    "_checkpoint_hook": nullcontext,
}
# Older versions of torch, such as 2.9, also pass the inputs through an autograd function.
if hasattr(torch.utils.checkpoint, "_NoopSaveInputs"):
    _STAND_INS["_NoopSaveInputs"] = SimpleNamespace(apply=lambda *_: SimpleNamespace(grad_fn=None))


@contextmanager
def checkpointing_off(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Make ``torch.utils.checkpoint`` a plain call, and clear these modules' switches for it."""
    changes: list[tuple[object, str, object]] = [
        (module, name, False)
        for module in modules
        for name in _SWITCHES
        if vars(module).get(name) is True
    ]
    for name, stand_in in _STAND_INS.items():
        if getattr(torch.utils.checkpoint, name) is not stand_in:
            changes.append((torch.utils.checkpoint, name, stand_in))
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
