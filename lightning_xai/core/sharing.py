"""Doing a piece of work once for all who need it, and knowing what it cost."""

import hashlib
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

if TYPE_CHECKING:
    from lightning_xai.core.classifier import Classifier

T = TypeVar("T")


@dataclass
class Cost:
    """What some work took.

    Attributes:
        seconds: By the clock, with any accelerator's queue emptied.
        passes: Images that went forward through a classifier, perturbed copies included.
    """

    seconds: float = 0.0
    passes: int = 0
    # The shared pieces of work that it includes, each without those inside it.
    _parts: dict[object, "Cost"] = field(default_factory=dict, repr=False, compare=False)


@dataclass
class _Scope:
    model: "Classifier"
    results: dict[Hashable, tuple[Any, Cost]] = field(default_factory=dict)
    steady: bool = True

    def covers(self, model: "Classifier") -> bool:
        return model.network is self.model.network and model.mean is self.model.mean


_SCOPE: ContextVar[_Scope | None] = ContextVar("scope", default=None)
_METERS: ContextVar[tuple[Cost, ...]] = ContextVar("meters", default=())


@contextmanager
def sharing(model: "Classifier") -> Iterator[None]:
    """Let explainers and metrics reuse each other's passes through this model.

    Results are kept until the block ends, so open one for each image or batch. Do not change the
    model, or an explainer's settings, inside it.

    Example:
        >>> from lightning_xai.core import Classifier
        >>> model = Classifier(torch.nn.Identity())
        >>> with sharing(model):
        ...     shared(model, "key", lambda: "first"), shared(model, "key", lambda: "second")
        ('first', 'first')
    """
    token = _SCOPE.set(_Scope(model))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def shared(model: "Classifier", key: Hashable, compute: Callable[[], T]) -> T:
    """Return ``compute()``, which runs once for each key while this model is being shared.

    The result must not be changed in place. A meter pays the first cost of each piece of work
    once, so that a method's cost does not depend on what ran before it.
    """
    scope = _SCOPE.get()
    if scope is None or not scope.covers(model):
        return compute()
    if key in scope.results:
        result, cost = scope.results[key]
        for meter in _METERS.get():
            for name in cost._parts.keys() - meter._parts.keys():
                part = meter._parts[name] = cost._parts[name]
                meter.seconds += part.seconds
                meter.passes += part.passes
        return result
    with metered() as cost:
        result = compute()
    name, inner = object(), cost._parts.values()
    own = Cost(
        cost.seconds - sum(part.seconds for part in inner),
        cost.passes - sum(part.passes for part in inner),
    )
    for meter in (cost, *_METERS.get()):
        meter._parts[name] = own
    scope.results[key] = result, cost
    return result


def shared_on(
    model: "Classifier", key: Hashable, inputs: Sequence[Tensor], compute: Callable[[], T]
) -> T:
    """As :func:`shared`, for a step of a method on these inputs, unless it is :func:`unsteady`."""
    scope = _SCOPE.get()
    if scope is None or not (scope.steady and scope.covers(model)):
        return compute()
    return shared(model, (key, digest(*inputs)), compute)


@contextmanager
def unsteady() -> Iterator[None]:
    """Mark code that may change the model's weights for a while, as some noisy methods do."""
    scope = _SCOPE.get()
    token = _SCOPE.set(scope and replace(scope, steady=False))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def is_shared(model: "Classifier") -> bool:
    """Return whether results for this model are being kept, and so whether a key is needed."""
    scope = _SCOPE.get()
    return scope is not None and scope.covers(model)


def digest(*tensors: Tensor) -> bytes:
    """Return a key that is equal for tensors of the same shapes, types and values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        state.update(flat.view(torch.uint8).numpy().data)
    return state.digest()


@contextmanager
def metered() -> Iterator[Cost]:
    """Yield a cost that is complete when the block ends."""
    cost = Cost()
    token = _METERS.set((*_METERS.get(), cost))
    started = _clock()
    try:
        yield cost
    finally:
        cost.seconds += _clock() - started
        _METERS.reset(token)


@contextmanager
def unbilled() -> Iterator[None]:
    """Keep work that is done once for a network out of the cost of whichever image came first."""
    meters, token = _METERS.get(), _METERS.set(())
    started = _clock()
    try:
        yield
    finally:
        _METERS.reset(token)
        elapsed = _clock() - started
        for meter in meters:
            meter.seconds -= elapsed


def count_passes(images: int) -> None:
    """Bill forward passes. ``Classifier.logits`` does so itself."""
    if not torch.compiler.is_compiling():
        for meter in _METERS.get():
            meter.passes += images


def _clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()
    return time.perf_counter()
