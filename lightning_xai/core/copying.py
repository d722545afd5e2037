"""Copying a user's network, whatever its last forward pass left in it."""

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Network = TypeVar("Network", bound=nn.Module)


def copied(network: Network, replacements: Mapping[int, Any] | None = None) -> Network:
    """Return a deep copy, with these objects in place of those that have these ids.

    Pruning, ``weight_norm`` and a kept activation leave tensors that are part of a graph, which
    torch refuses to copy. The copy holds their values.
    """
    held = (leaf for module in network.modules() for leaf in tree_leaves(vars(module)))
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(network, computed | dict(replacements or {}))
