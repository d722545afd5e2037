"""Finds a network's activations as it runs, and guides the gradient through them.

Watching calls, and not modules, catches activations that are functional, in place, used twice or
nested in another layer.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError

# ReLU and its relatives; nn.ReLU6 calls hardtanh. Sigmoids, tanh and softmax serve as gates.
ACTIVATIONS = frozenset(
    {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "rrelu"}
    | {"elu", "celu", "selu", "gelu", "silu", "mish", "hardswish"}
)

# Some libraries spell these out in arithmetic, such as x * sigmoid(1.702 * x) for QuickGELU, or
# relu6(x + 3) / 6 for a hard sigmoid. Only the module's name then tells what it is.
_SPELT_OUT_ACTIVATION = re.compile("gelu|silu|swish|mish", re.IGNORECASE)
_SPELT_OUT_GATE = re.compile("sigmoid", re.IGNORECASE)


def operation_name(function: Callable[..., Any]) -> str:
    """Return one name for a torch operation's functional, method and in-place forms.

    Example:
        >>> operation_name(torch.relu_), operation_name(nn.functional.relu)
        ('relu', 'relu')
    """
    return getattr(function, "__name__", repr(function)).strip("_")


def in_autograd_function() -> bool:
    """Return whether this is the forward of a custom autograd function, which has no graph."""
    # Unlike no_grad, it turns forward-mode gradients off too.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def guided_logits(model: Classifier, inputs: Tensor) -> Tensor:
    """Return the usual logits, whose gradient is clipped at zero as it leaves each activation.

    Args:
        model: Its network is left as it was.
        inputs: Normalised images that require a gradient.
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise UnsupportedModelError(
            "Guided backpropagation cannot see the activations inside TorchScript. Load the "
            "network as an ordinary module, or use InputXGradient or IntegratedGradients."
        )
    guide = _Guide()
    with ExitStack() as stack:
        for module in filter(_is_spelt_out, model.modules()):
            stack.enter_context(module.register_forward_pre_hook(guide.enter_module))
            stack.enter_context(module.register_forward_hook(guide.leave_module))
        with guide:
            logits = model.logits(inputs)
    if logits.requires_grad and not guide.found:
        raise UnsupportedModelError(
            "The network has no ReLU, GELU, SiLU or similar activation, so guided backpropagation "
            "would be the plain gradient. Use Saliency or InputXGradient."
        )
    return logits


def _is_spelt_out(module: nn.Module) -> bool:
    kind = type(module)
    if kind.__module__.startswith("torch.") or [*module.children(), *module.parameters()]:
        return False
    return any(words.search(kind.__name__) for words in (_SPELT_OUT_ACTIVATION, _SPELT_OUT_GATE))


class _Guide(TorchFunctionMode):
    """Hands each activation a private copy of its input, whose gradient is clipped."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False
        self._in_module: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = dict(kwargs or {})
        if self._in_module is not None or operation_name(func) not in ACTIVATIONS:
            return func(*args, **kwargs)
        if in_autograd_function():
            raise UnsupportedModelError(
                "Guided backpropagation cannot reach the activations inside a custom autograd "
                "function, such as hand-written gradient checkpointing. Turn that off, or use "
                "torch.utils.checkpoint, InputXGradient or IntegratedGradients."
            )
        original = args[0] if args else kwargs.pop("input")
        copy = self._clipped(original)
        return _written_back(func(copy, *args[1:], **kwargs), original, copy)

    def enter_module(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        gate = _SPELT_OUT_GATE.search(type(module).__name__)
        copy = args[0] if gate else self._clipped(args[0])
        self._in_module = (args[0], copy)
        return (copy, *args[1:])

    def leave_module(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        assert self._in_module is not None
        (original, copy), self._in_module = self._in_module, None
        return _written_back(output, original, copy)

    def _clipped(self, features: Tensor) -> Tensor:
        if not features.requires_grad or not torch.is_grad_enabled():
            return features
        self.found = True
        copy = features.clone()
        copy.register_hook(torch.relu)
        return copy


def _written_back(output: Tensor, original: Tensor, copy: Tensor) -> Tensor:
    """Let an in-place activation reach the tensor that it was meant for."""
    return original.copy_(output) if output is copy and copy is not original else output
