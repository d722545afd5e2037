"""Reading and replacing the tensors inside a forward pass, and guiding its gradient.

Watching calls, and not only modules, catches activations that are functional, in place, used twice
or nested in another layer.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.core.calls import CallMode, operation_name, tensors_in

# ReLU and its relatives; nn.ReLU6 calls hardtanh. Sigmoids, tanh and softmax serve as gates.
ACTIVATIONS = frozenset(
    {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "rrelu"}
    | {"elu", "celu", "selu", "gelu", "silu", "mish", "hardswish"}
)

# Some libraries spell these out in arithmetic, such as x * sigmoid(1.702 * x) for QuickGELU, or
# relu6(x + 3) / 6 for a hard sigmoid. Only the module's name then tells what it is.
_SPELT_OUT_ACTIVATION = re.compile("gelu|silu|swish|mish", re.IGNORECASE)
_SPELT_OUT_GATE = re.compile("sigmoid", re.IGNORECASE)
# These make new features from one tensor. Any operation on several tensors does so too.
_LAYER_LIKE = ACTIVATIONS | {"sigmoid", "tanh", "avg_pool2d", "max_pool2d"}
_POOLS = frozenset(
    {"amax", "max", "mean", "sum"}
    | {"adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "max_pool2d"}
)
_RESHAPES = frozenset({"flatten", "reshape", "view"})
_AUGMENTED = frozenset({"iadd", "isub", "imul", "idiv", "itruediv"})


class Site(NamedTuple):
    """Where a tensor is found in every forward pass.

    Attributes:
        name: A module, as in ``network.named_modules()``.
        call: Which of its calls, from 0.
        operation: If given, the tensor is not the module's output but belongs to an operation
            that follows it, before any other module returns.
        occurrence: Which operation of that name, from 0.
        is_input: Whether the tensor is what that operation pools or flattens, and not its result.
    """

    name: str
    call: int
    operation: str | None = None
    occurrence: int = 0
    is_input: bool = False


def is_attention_pool(module: nn.Module) -> bool:
    """Return whether a module pools by attention, so that its own tokens are not features."""
    return "AttentionPool" in type(module).__name__


@contextmanager
def intercept(
    network: nn.Module,
    names: Iterable[str],
    change: Callable[[Site, Tensor], Tensor],
    operations: bool,
) -> Iterator[None]:
    """Replace tensors by ``change``'s result.

    Args:
        network: It is left as it was.
        names: The modules whose output, or the first of several, is replaced.
        change: Receives each tensor with its site.
        operations: Whether the operations that follow those modules are intercepted too.
    """
    interceptor = _Interceptor(change)
    with ExitStack() as stack:
        for name in names:
            hook = partial(interceptor.leave_module, name)
            stack.enter_context(network.get_submodule(name).register_forward_hook(hook))
        if operations:
            for pool in filter(is_attention_pool, network.modules()):
                if not isinstance(pool, torch.jit.ScriptModule):
                    stack.enter_context(pool.register_forward_pre_hook(interceptor.pause))
            stack.enter_context(interceptor)
        yield


def captured(
    model: Classifier, images: Tensor, sites: Collection[Site], traced: Collection[Site]
) -> tuple[dict[Site, Tensor], Tensor]:
    """Return the tensor at each site that a forward pass reaches, and the logits.

    Args:
        model: Frozen.
        images: (B, channels, H, W) in [0, 1].
        sites: Where tensors are kept.
        traced: Those of them at which the logits can be differentiated.
    """
    found: dict[Site, Tensor] = {}

    def keep(site: Site, output: Tensor) -> Tensor:
        if site not in sites:
            return output
        starts = site in traced and not output.requires_grad
        found[site] = output.detach().requires_grad_() if starts else output
        # The network goes on with a copy, which it may change in place.
        return found[site].clone()

    names, operations = {site.name for site in sites}, any(site.operation for site in sites)
    with torch.enable_grad(), intercept(model.network, names, keep, operations):
        logits = model(images.detach())
    return found, logits


class _Interceptor(CallMode):
    def __init__(self, change: Callable[[Site, Tensor], Tensor]) -> None:
        super().__init__()
        self._change = change
        self._calls: Counter[str] = Counter()
        # Counting from the latest module keeps a site valid if earlier work is cached or skipped.
        self._latest: Site | None = None
        self._operations: Counter[str] = Counter()

    def pause(self, *_: Any) -> None:
        self._latest = None

    def leave_module(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        site = self._latest = Site(name, self._calls[name])
        self._calls[name] += 1
        self._operations.clear()
        if type(output) is tuple and output and isinstance(output[0], Tensor):
            return self._change(site, output[0]), *output[1:]
        return self._change(site, output) if isinstance(output, Tensor) else output

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # No graph can start where gradients are off, as inside a custom autograd function.
        if self._latest is None or not args or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        name, (first, *rest) = operation_name(func), args
        site = self._latest._replace(operation=name, occurrence=self._operations[name])
        self._operations[name] += 1
        if name in _POOLS or (name in _RESHAPES and func(*args, **kwargs).ndim == 2):
            first = self._change(site._replace(is_input=True), first)
        if not _makes_features(name, [*args, *kwargs.values()]):
            return func(first, *rest, **kwargs)
        if _is_in_place(func, kwargs) and isinstance(first, Tensor):
            # The network may ignore the result and go on with the tensor that it passed.
            return first.copy_(self._change(site, func(first.clone(), *rest, **kwargs)))
        output = func(first, *rest, **kwargs)
        return self._change(site, output) if isinstance(output, Tensor) else output


def _makes_features(name: str, arguments: list[Any]) -> bool:
    # A power is part of generalised-mean pooling; the others only move values.
    if name in ("pow", "copy", "getitem", "setitem", "to") or name.endswith("_as"):
        return False
    return name in _LAYER_LIKE or len(tensors_in(arguments)) > 1


def _is_in_place(func: Callable[..., Any], kwargs: Mapping[str, Any]) -> bool:
    name = operation_name(func)
    suffixed = getattr(func, "__name__", "") == f"{name}_"
    return suffixed or name in _AUGMENTED or bool(kwargs.get("inplace"))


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


class _Guide(CallMode):
    """Hands each activation a private copy of its input, whose gradient is clipped."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False
        self._in_module: tuple[Tensor, Tensor] | None = None

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
