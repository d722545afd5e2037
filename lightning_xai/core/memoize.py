"""Facts about a network that take passes to find, kept while it computes in the same way."""

from collections.abc import Callable, Hashable, Iterator
from enum import Enum
from functools import partial
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")

_PLAIN = (str, bytes, int, float, type(None), Enum, Number, torch.dtype)
_USUAL = {bool, int, str, type(None)}
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"} | {"_trainer", "_fabric"}
# The code of these libraries reads its switches from the modules themselves.
_LIBRARIES = ("builtins", "abc", "typing", "torch", "torchvision", "timm", "transformers")
_TRAINING = ("lightning", "pytorch_lightning", "lightning_xai", "torchmetrics", "logging", "wandb")
# Anything deeper or longer is data, such as a list of labels.
_MAX_DEPTH, _MAX_LENGTH = 8, 256


class ByIdentity:
    """A key for one very object. It holds on to the object, so that its id cannot go to another.

    Example:
        >>> one = []
        >>> len({ByIdentity(one), ByIdentity(one), ByIdentity([])})
        2
    """

    def __init__(self, held: object) -> None:
        self.held = held

    def __hash__(self) -> int:
        return id(self.held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.held is self.held


class NetworkFacts:
    """What has been found out about a network. It is forgotten when the network's switches change.

    Example:
        >>> network = nn.Sequential(nn.ReLU())
        >>> facts = NetworkFacts(network)
        >>> facts.memoize("key", lambda: 1), facts.memoize("key", lambda: 2)
        (1, 1)
        >>> _ = network.append(nn.Tanh())
        >>> facts.memoize("key", lambda: 3)
        3
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._state: int | None = None
        self._facts: dict[Hashable, Any] = {}
        # The places of counters and caches, which the network's own passes change.
        self._records: set[Hashable] = set()

    def memoize(self, key: Hashable, find: Callable[[], T]) -> T:
        """Return ``find()``, run once for each key until a module or a switch is changed."""
        before = switches(self.network)
        if self._state != (now := self._hash(before)):
            self._state, self._facts = now, {}
        if key not in (facts := self._facts):
            facts[key] = find()
            after = switches(self.network)
            self._records |= {place for place, _ in before.items() ^ after.items()}
            self._state, self._facts = self._hash(after), facts
        return facts[key]

    def _hash(self, values: dict[Hashable, Hashable]) -> int:
        # Python gives -1 and -2 one hash, and their texts two.
        return hash(repr([item for item in values.items() if item[0] not in self._records]))


def switches(network: nn.Module) -> dict[Hashable, Hashable]:
    """Return everything but weights that a forward pass may depend on, by its place.

    That is the modules, their attributes, and for a user's own class also its attributes and the
    globals that its methods name. Dicts, lists and plain objects are followed.
    """
    found: dict[Hashable, Hashable] = {}
    seen: set[int] = set()
    for index, module in enumerate(network.modules()):
        found[index] = id(module), id(type(module))
        for name, value in vars(module).items():
            if name in _TORCHS_OWN:
                continue
            # This runs at each call of an explainer, and nearly all values are of these kinds.
            if _USUAL.issuperset(map(type, value) if type(value) is tuple else [type(value)]):
                found[index, name] = value
            else:
                found.update(_leaves((index, name), value, seen))
        for name, value in module._buffers.items():
            if value is not None and value.dtype == torch.bool and value.numel() == 1:
                found[index, name] = bool(value)
        if id(type(module)) not in seen:
            found.update(_leaves((index, type), type(module), seen))
    return found


def _plain(value: Any) -> Hashable:
    return value if value == value else "nan"


def _leaves(
    place: tuple[Hashable, ...], value: Any, seen: set[int]
) -> Iterator[tuple[Hashable, Hashable]]:
    """Yield the plain values inside this one. A list counts as one, since it may grow."""
    if isinstance(value, _PLAIN):
        yield place, _plain(value)
    elif isinstance(value, Tensor) or len(place) > _MAX_DEPTH:
        return
    elif isinstance(value, list | tuple | set | frozenset):
        items = value if len(value) <= _MAX_LENGTH else [len(value)]
        yield place, tuple(v for item in items for _, v in _leaves((*place, 0), item, seen))
    elif hasattr(value, "tolist") and isinstance(size := getattr(value, "size", None), int):
        yield from _leaves(place, value.tolist() if size <= _MAX_LENGTH else size, seen)
    else:
        if callable(value):
            yield place, id(getattr(value, "__func__", value))
        if id(value) not in seen and not isinstance(value, nn.Module | ModuleType):
            seen.add(id(value))
            if len(parts := _parts(value)) <= _MAX_LENGTH:
                for name, part in parts.items():
                    yield from _leaves((*place, str(name)), part, seen)


def _parts(value: Any) -> dict[Any, Any]:
    """Return what a dict, a function, a class or an object holds, by name."""
    if isinstance(value, dict):
        return value
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "func": value.__func__}
    if isinstance(value, FunctionType):
        return _variables(value) if _is_users(value) else {}
    if isinstance(value, type):
        classes = filter(_is_users, reversed(value.__mro__))
        return {k: v for cls in classes for k, v in vars(cls).items() if not k.startswith("__")}
    if _package(type(value)) in (*_TRAINING, "torch"):
        return {}
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | getattr(value, "__dict__", {}) | {"__class__": type(value)}


def _variables(function: FunctionType) -> dict[str, Any]:
    code, outer = function.__code__, function.__globals__
    variables = {name: outer[name] for name in code.co_names if name in outer}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
    return variables


def _is_users(code: type | FunctionType) -> bool:
    return _package(code) not in (*_LIBRARIES, *_TRAINING)


def _package(code: type | FunctionType) -> str:
    return str(code.__module__).partition(".")[0]
