"""Building a method from a checkpoint that may be someone else's, within a bound on memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import _get_current_function_mode_stack

from lightning_xai.core import CheckpointError
from lightning_xai.core.calls import CallMode

# No weights tell the size of the images, and a network is tried on one when it is built.
_MAX_SIDE = 4096
# A method may build a part twice, or build one that it drops. The spare values hold one image.
_COPIES, _SPARE_TENSORS, _SPARE_VALUES = 4, 5000, 4 * _MAX_SIDE**2
_FACTORIES = ("arange", "empty", "eye", "full", "linspace", "ones", "rand", "randn", "zeros")


class _Exceeded(BaseException):
    """Not an ``Exception``, which the code that builds a network would explain in its own way."""


class _Budget(CallMode):
    """Counts each new tensor of the checkpoint at ``path``, before it is allocated."""

    def __init__(self, path: Path, tensors: int, values: int) -> None:
        super().__init__()
        self.path, self.tensors, self.values = path, tensors, values
        self.is_stored = True
        self.factories = {getattr(torch, name) for name in _FACTORIES}

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in self.factories and kwargs.get("out") is None:
            self.tensors -= 1
            self.values -= func(*args, **kwargs | {"device": "meta"}).numel()
            if min(self.tensors, self.values) < 0:
                raise _Exceeded
        return func(*args, **kwargs)

    @contextmanager
    def paused(self) -> Iterator[None]:
        factories, self.factories = self.factories, set()
        try:
            yield
        finally:
            self.factories = factories


def _budgets() -> list[_Budget]:
    """Return those of the checkpoints that are being built, each for the one before it."""
    return [mode for mode in _get_current_function_mode_stack() if isinstance(mode, _Budget)]


def building_from_file() -> bool:
    """Return whether a constructor's arguments come from a file, even through a user's subclass."""
    return any(budget.is_stored for budget in _budgets())


@contextmanager
def not_from_file() -> Iterator[None]:
    """Mark the user's own factory, whose arguments no checkpoint has chosen."""
    stored = [budget for budget in _budgets() if budget.is_stored]
    for budget in stored:
        budget.is_stored = False
    try:
        yield
    finally:
        for budget in stored:
            budget.is_stored = True


def any_size() -> AbstractContextManager[None]:
    """Lift the limit for a network whose weights lie outside the checkpoint."""
    return _budgets()[-1].paused() if building_from_file() else nullcontext()


@contextmanager
def untrusted(
    settings: dict[str, Any], weights: dict[str, Any], source: str | Path
) -> Iterator[None]:
    """Stop the block as soon as it builds far more than these weights could fill.

    Inside it, :func:`building_from_file` holds, so class paths import nothing.
    """
    path = Path(source).expanduser().resolve()
    if any(path == outer.path for outer in _budgets()):
        raise CheckpointError(
            f"{source} needs itself in order to load: the classifier that it names leads back to "
            "it. Give the classifier that it was trained for."
        )
    for name in ("image_size", "backbone_size"):
        value = settings.get(name)
        sides = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(side, int | float) and side > _MAX_SIDE for side in sides):
            raise CheckpointError(
                f"{source} has the {name} {value}, and a checkpoint may have up to {_MAX_SIDE}. It "
                "is damaged or was edited: copy it again."
            )
    # A view can claim any shape, so only what is really stored counts.
    stored = {
        tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() // tensor.itemsize
        for tensor in weights.values()
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
    }
    values = sum(stored.values())
    budget = _Budget(path, _COPIES * len(stored) + _SPARE_TENSORS, _COPIES * values + _SPARE_VALUES)
    try:
        with any_size(), budget:
            yield
    except _Exceeded:
        raise CheckpointError(
            f"The settings in {source} describe a far larger network than its {values:,} stored "
            "values can fill. It is damaged or was edited: copy it again."
        ) from None
