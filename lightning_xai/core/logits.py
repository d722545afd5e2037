"""Reaching a network's logits: among its several outputs, and before its sigmoid or softmax."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_xai.core.calls import CallMode, operation_name
from lightning_xai.core.errors import UnsupportedModelError

Activation: TypeAlias = Literal["sigmoid", "softmax"]

_ACTIVATIONS: Mapping[str, Activation] = {
    "sigmoid": "sigmoid",
    "special_expit": "sigmoid",
    "softmax": "softmax",
    "special_softmax": "softmax",
}
# These change no value, so they do the same to logits as to their probabilities.
_RESHAPES = frozenset(
    {"clone", "contiguous", "flatten", "float", "reshape", "squeeze", "unsqueeze", "view"}
)


def select_logits(output: Any, count: int | None = None, width: int | None = None) -> Any:
    """Return the logits among a network's outputs, or the output itself if none is a tensor.

    They are the part called ``logits``, or else the only one with a row of numbers for each image.

    Args:
        output: A tensor, a tuple, a dict or an object.
        count: How many images it is for.
        width: How many logits each has, if that is known. It decides among several parts.

    Example:
        >>> import torch
        >>> parts = torch.zeros(2, 512), torch.zeros(2, 7, 7), torch.zeros(2, 10)
        >>> select_logits(parts[1:], 2).shape, select_logits(parts, 2, width=10).shape
        (torch.Size([2, 10]), torch.Size([2, 10]))
    """
    if isinstance(output, Tensor):
        return output
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if named is not None:
        return named
    # Where a sigmoid has been taken off, (logits, probabilities) holds one tensor twice.
    parts = {id(part): part for part in tree_leaves(output) if _has_rows(part, count)}
    found = list(parts.values())
    if len(found) > 1 and width is not None:
        widths = [part.numel() // (count or len(part)) for part in found]
        wanted = (1, 2) if width == 2 else (width,)  # One logit also stands for two classes.
        fits = [part for part, own in zip(found, widths, strict=True) if own in wanted]
        found = fits if len(fits) == 1 else found
    if len(found) > 1:
        shapes = " and ".join(str(tuple(part.shape)) for part in found)
        raise UnsupportedModelError(
            f"The network returns several tensors that could be its logits, of the shapes "
            f"{shapes}. Give class_names, whose number then decides. Or return a dict with the key "
            "'logits', or wrap the network in a module that returns only the logits."
        )
    return found[0] if found else output


def _has_rows(part: object, count: int | None) -> bool:
    if not (isinstance(part, Tensor) and part.is_floating_point() and part.shape[2:].numel() == 1):
        return False
    # A squeeze() takes the axis of a batch of one away.
    return count == 1 or (part.ndim > 0 and count in (None, len(part)))


def output_rows(output: object, count: int | None = None) -> Tensor:
    """Return a network's logits as (B, outputs), with the axes that a ``squeeze()`` took away.

    Example:
        >>> import torch
        >>> output_rows(torch.zeros(4), 1).shape, output_rows(torch.zeros(4), 4).shape
        (torch.Size([1, 4]), torch.Size([4, 1]))
    """
    output = select_logits(output, count)
    found = type(output).__name__
    if isinstance(output, Tensor):
        found = f"{str(output.dtype).removeprefix('torch.')} of shape {tuple(output.shape)}"
        if output.ndim < 2:
            output = output.reshape((1, -1) if count == 1 else (-1, 1))
        if output.ndim == 2 and output.is_floating_point() and count in (None, len(output)):
            return output
    images = "" if count is None else f" for a batch of {count}"
    raise UnsupportedModelError(
        f"The network returns {found}{images}, not logits of shape (B, classes). Wrap it in a "
        "module that returns only the logits."
    )


class _Squashed(NamedTuple):
    probabilities: Tensor
    logits: Tensor
    activation: Activation
    versions: tuple[int, ...]

    @classmethod
    def of(cls, probabilities: Tensor, logits: Tensor, activation: Activation) -> Self:
        return cls(probabilities, logits, activation, _versions(probabilities, logits))

    @property
    def is_current(self) -> bool:
        """Whether neither has been changed in place since, even through a view."""
        return self.versions == _versions(self.probabilities, self.logits)


def _versions(*tensors: Tensor) -> tuple[int, ...]:
    return tuple(tensor._version for tensor in tensors if not tensor.is_inference())


class FinalActivation(CallMode):
    """Makes a network return what its final sigmoid or softmax is given, in place of the result.

    Probabilities cannot be turned back afterwards: a confident one rounds to 1 and has no gradient.

    Example:
        >>> import torch
        >>> network, final = nn.Sigmoid(), FinalActivation()
        >>> with final.taken_off(network):
        ...     logits = network(torch.tensor([[30.0, 5.0]]))
        >>> logits, final.after(logits)
        (tensor([[30.,  5.]]), 'sigmoid')
    """

    def __init__(self) -> None:
        super().__init__()
        self._running = False
        self._squashed: dict[int, _Squashed] = {}
        self._returned: dict[int, Activation] = {}

    def taken_off(self, network: nn.Module) -> ExitStack:
        """Return the context in which the network does so. Other networks are left as they are."""
        hooks = ExitStack()
        # TorchScript modules hide these methods, though they run the hooks.
        hooks.enter_context(nn.Module.register_forward_pre_hook(network, self._start))
        hooks.enter_context(nn.Module.register_forward_hook(network, self._stop, always_call=True))
        return hooks

    def after(self, logits: object) -> Activation | None:
        """Return what was taken off this part of the latest output, if anything was."""
        return self._returned.get(id(logits))

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Keep the input of each sigmoid and softmax of a few numbers for each image."""
        # An exported program calls operators such as softmax.int.
        own = getattr(func, "overloadpacket", func)
        name, first = operation_name(own), args[0] if args else kwargs.get("input")
        in_place = getattr(own, "__name__", "").endswith("_") and name not in ("get", "getitem")
        if not isinstance(first, Tensor):
            return func(*args, **kwargs)
        known = (self._squashed.pop if in_place else self._squashed.get)(id(first), None)
        if name in _ACTIVATIONS and _over_classes(name, first, args, kwargs):
            logits, result = first.clone() if in_place else first, func(*args, **kwargs)
            self._squashed[id(result)] = _Squashed.of(result, logits, _ACTIVATIONS[name])
            return result
        result = func(*args, **kwargs)
        if known and name in _RESHAPES and known.is_current:
            logits = known.logits.reshape(result.shape)
            self._squashed[id(result)] = _Squashed.of(result, logits, known.activation)
        return result

    def _start(self, *_: Any) -> None:
        self._running, self._returned = True, {}
        self.__enter__()

    def _stop(self, _network: nn.Module, _inputs: object, output: Any) -> Any:
        if not self._running:
            return None
        self.__exit__(None, None, None)
        squashed, self._squashed, self._running = self._squashed, {}, False

        def unsquashed(part: Tensor) -> Tensor:
            if (known := squashed.get(id(part))) is None or not known.is_current:
                return part
            self._returned[id(known.logits)] = known.activation
            return known.logits

        return tree_map_only(Tensor, unsquashed, output) if squashed else None


def _over_classes(name: str, values: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether this call of an activation could make a network's probabilities."""
    if values.shape[2:].numel() != 1:
        return False
    if _ACTIVATIONS[name] == "sigmoid":
        return True
    axis = args[1] if len(args) > 1 else kwargs.get("dim")
    return values.ndim > 1 and values.shape[1] > 1 and axis in (None, 1, 1 - values.ndim)
