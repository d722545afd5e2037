"""Facts about a network that take passes to find, kept while its structure stays the same."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import nn

T = TypeVar("T")

_known: weakref.WeakKeyDictionary[nn.Module, tuple[int, dict[Hashable, Any]]]
_known = weakref.WeakKeyDictionary()


def fingerprint(network: nn.Module) -> int:
    """Return a number that changes when a module is replaced or a switch on one is set."""
    return hash(
        tuple(
            (id(module), *(v for v in vars(module).values() if isinstance(v, str | bool)))
            for module in network.modules()
        )
    )


def remembered(network: nn.Module, key: Hashable, find: Callable[[], T]) -> T:
    """Return ``find()``, which runs once for each key and structure. It must not hold the network.

    Example:
        >>> network = nn.Sequential(nn.ReLU())
        >>> remembered(network, "key", lambda: 1), remembered(network, "key", lambda: 2)
        (1, 1)
        >>> remembered(network.append(nn.Tanh()), "key", lambda: 3)
        3
    """
    structure = fingerprint(network)
    if _known.get(network, (None,))[0] != structure:
        _known[network] = structure, {}
    facts = _known[network][1]
    if key not in facts:
        facts[key] = find()
    return facts[key]
