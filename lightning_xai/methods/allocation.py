"""Building a checkpoint's network with no more memory than its stored weights bear out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_xai.core import CheckpointError

#: No weights tell the size of the images, and a network is tried on one when it is built.
MAX_SIDE = 4096

# A method may build a part twice, or build one that it drops. The spare values hold one image.
_COPIES, _SPARE_TENSORS, _SPARE_VALUES = 4, 5000, 4 * MAX_SIDE**2
_FACTORIES = {
    getattr(torch, name)
    for name in ("arange", "empty", "eye", "full", "linspace", "ones", "rand", "randn", "zeros")
}


class _Exceeded(BaseException):
    """Not an ``Exception``, which the code that builds a network would explain in its own way."""


class _Budget(TorchFunctionMode):
    """Counts each new tensor before it is allocated."""

    def __init__(self, tensors: int, values: int) -> None:
        super().__init__()
        self.tensors, self.values = tensors, values

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and _budget.get() is self and kwargs.get("out") is None:
            self.tensors -= 1
            self.values -= func(*args, **kwargs | {"device": "meta"}).numel()
            if min(self.tensors, self.values) < 0:
                raise _Exceeded
        return func(*args, **kwargs)


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)
# The checkpoints that are being built, each for the one before it.
_sources: ContextVar[tuple[Path, ...]] = ContextVar("sources", default=())


@contextmanager
def within_stored_size(
    settings: dict[str, Any], weights: dict[str, Any], source: str | Path
) -> Iterator[None]:
    """Stop the block as soon as it builds far more than these weights could fill."""
    path = Path(source).expanduser().resolve()
    if path in _sources.get():
        raise CheckpointError(
            f"{source} needs itself in order to load: the classifier that it names leads back to "
            "it. Give the classifier that it was trained for."
        )
    for name in ("image_size", "backbone_size"):
        value = settings.get(name)
        sides = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(side, int | float) and side > MAX_SIDE for side in sides):
            raise CheckpointError(
                f"{source} has the {name} {value}, and a checkpoint may have up to {MAX_SIDE}. It "
                "is damaged or was edited: copy it again."
            )
    # A view can claim any shape, so only what is really stored counts.
    stored = {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() // tensor.itemsize
        for tensor in weights.values()
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
    }
    values = sum(stored.values())
    budget = _Budget(_COPIES * len(stored) + _SPARE_TENSORS, _COPIES * values + _SPARE_VALUES)
    token, outer = _budget.set(budget), _sources.set((*_sources.get(), path))
    try:
        with budget:
            yield
    except _Exceeded:
        raise CheckpointError(
            f"The settings in {source} describe a far larger network than its {values:,} stored "
            "values can fill. It is damaged or was edited: copy it again."
        ) from None
    finally:
        _budget.reset(token)
        _sources.reset(outer)


@contextmanager
def any_size() -> Iterator[None]:
    """Lift the limit for a network whose weights lie outside the checkpoint."""
    token = _budget.set(None)
    try:
        yield
    finally:
        _budget.reset(token)
