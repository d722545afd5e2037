"""Putting a network in the state in which it is explained, and copying it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, TypeVar

import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

Network = TypeVar("Network", bound=nn.Module)

#: The attributes in which a module keeps its hooks.
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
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
def frozen(network: nn.Module) -> Iterator[None]:
    """Put a network in eval mode with its weights frozen, and put its flags back afterwards."""
    modules = list(network.modules())
    modes = [module.training for module in modules]
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    try:
        if any(modes):
            network.eval()
        for parameter in trainable:
            parameter.requires_grad_(False)
        with _checkpointing_off(modules), _gradients_aligned(modules):
            yield
    finally:
        for module, training in zip(modules, modes, strict=True):
            if module.training != training:
                module.training = training
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def _checkpointing_off(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Make ``torch.utils.checkpoint`` a plain call, and clear these modules' switches for it.

    Checkpointing runs layers again in the backward pass, after a method's hooks and rules have
    gone. The reentrant kind also hides their graph, and does not work with ``torch.autograd.grad``.
    """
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


def align_gradient(_module: nn.Module, _inputs: object, output: object) -> None:
    """As a BatchNorm's forward hook, give a single image's gradient the strides of the output.

    On a CPU, torch's backward pass misreads a gradient that is channels-last but for the stride of
    a batch of one, such as ``flatten(2).transpose(1, 2)`` sends back. XCiT's and LeViT's maps would
    be unrelated to the true gradient.
    """
    if isinstance(output, Tensor) and output.requires_grad and output.is_cpu and len(output) == 1:
        strides = output.stride()

        def aligned(gradient: Tensor | None) -> Tensor | None:
            if gradient is None or gradient.stride() == strides:
                return gradient
            return gradient.new_empty_strided(gradient.shape, strides).copy_(gradient)

        output.register_hook(aligned)


def _gradients_aligned(modules: list[nn.Module]) -> ExitStack:
    hooks = ExitStack()
    for module in modules:
        if isinstance(module, _BatchNorm) and align_gradient not in module._forward_hooks.values():
            hooks.enter_context(module.register_forward_hook(align_gradient))
    return hooks


def copied(network: Network, replacements: Mapping[int, Any] | None = None) -> Network:
    """Return a deep copy, with these objects in place of those that have these ids.

    Pruning, ``weight_norm`` and a kept activation leave tensors that are part of a graph, which
    torch refuses to copy. The copy holds their values.
    """
    held = (leaf for module in network.modules() for leaf in tree_leaves(vars(module)))
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(network, computed | dict(replacements or {}))
