"""Stepping in on the torch operations that a network calls, whether or not they are modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class CallMode(TorchFunctionMode):
    """Within its ``with`` block, every torch operation goes through :meth:`handle`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return self.handle(func, args, dict(kwargs or {}))

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of one call. The calls that this makes itself are not intercepted."""
        raise NotImplementedError


def operation_name(function: Callable[..., Any]) -> str:
    """Return one name for a torch operation's functional, method and in-place forms.

    Example:
        >>> operation_name(torch.relu_), operation_name(torch.nn.functional.relu)
        ('relu', 'relu')
    """
    return getattr(function, "__name__", repr(function)).strip("_")


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors among an operation's nested arguments or results."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
