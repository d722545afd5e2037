"""The object through which explainers and metrics run a model."""

import itertools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from lightning_xai.core.checks import check_classifier, check_network
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError, check_int
from lightning_xai.core.freezing import copied, frozen
from lightning_xai.core.hardware import clock, default_batch_size, full_float32, is_out_of_memory
from lightning_xai.core.logits import FinalActivation
from lightning_xai.core.outputs import without_log_softmax
from lightning_xai.core.trial import Behaviour, behaviour_of

T = TypeVar("T")


@dataclass
class Cost:
    """What some work took.

    Attributes:
        seconds: By the clock, with the device's queue emptied.
        passes: Images that went forward through the model, altered copies included.
    """

    seconds: float = 0.0
    passes: int = 0


class OutOfTime(BaseException):
    """Profiled work has passed its limit. Like an interruption, no method's own code catches it."""


@dataclass
class _Scope:
    """The current tensors by their ids, and what has been computed from them."""

    shares: bool
    tensors: dict[int, Tensor] = field(default_factory=dict)
    results: dict[Hashable, Any] = field(default_factory=dict)


class ModelRunner:
    """Runs one model for any number of explainers and metrics, inside a ``with`` block.

    It bounds each pass by one batch size, and halves that when memory runs out. It sets the model
    up once: the checks, the float32 copy of a half-precision model, and the fused copy. It keeps
    maps and the results of passes until :meth:`clear`, so that nothing is computed twice. Do not
    change the model, or an explainer's settings, inside the block.

    A call outside any block opens a runner for itself.

    Args:
        model: From ``load_classifier``.
        batch_size: The most images in one pass, altered copies included. By default it is chosen
            for the device and for the size of the images.

    Attributes:
        passes: How many images have gone through the model, apart from those that set it up.

    Example:
        >>> from lightning_xai.explainers import RISE
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images, rise = torch.rand(2, 3, 4, 4), RISE(masks=20)
        >>> with ModelRunner(model, batch_size=8) as runner:
        ...     first, second = rise(model, images), rise(model, images)
        >>> runner.passes  # One to choose each image's class, and one for each mask.
        42
    """

    def __init__(self, model: Classifier, batch_size: int | None = None) -> None:
        check_classifier(model)
        if batch_size is not None:
            check_int("batch_size", batch_size)
        self.source = self.model = model
        self.batch_size = batch_size
        self.passes = 0
        #: How to read the network, from its trial, while it is frozen.
        self.behaviour: Behaviour | None = None
        #: Whether the library, and not the user, chooses which images share a batch.
        self.fills_batches = True
        #: The (P, 2) classes that :meth:`contrasting` was given.
        self.contrasts: Tensor | None = None
        self._halvings = 0
        self._is_frozen = self._weights_fixed = False
        self._outer: ModelRunner | None = None
        self._setup: dict[Hashable, Any] = {}
        self._scope = _Scope(shares=True)
        self._cost: Cost | None = None
        self._deadline: float | None = None

    def __enter__(self) -> Self:
        self._outer, self.source.runner = self.source.runner, self
        self._weights_fixed = True
        return self

    def __exit__(self, *_: object) -> None:
        self.model.runner, self.source.runner = None, self._outer
        self.model, self._weights_fixed = self.source, False
        self._setup.clear()
        self.clear()

    @classmethod
    def of(cls, model: Classifier) -> "ModelRunner":
        """Return the model's open runner, or else one that keeps nothing."""
        return model.runner or cls(model)

    @classmethod
    def opened(cls, model: Classifier) -> AbstractContextManager["ModelRunner"]:
        """Return a context with the model's open runner, or else with one for a single call."""
        if model.runner is not None:
            return nullcontext(model.runner)
        runner = cls(model)
        runner._scope.shares = runner.fills_batches = False
        return runner

    def count(self, images: int) -> None:
        """Note that images go through the model, unless profiled work is past its limit."""
        self.passes += images
        # Until the block ends, its cost holds what setting up has taken, as a negative number.
        cost, deadline = self._cost, self._deadline
        if cost and deadline and clock(self.model.device) + cost.seconds > deadline:
            raise OutOfTime

    def batch_size_for(self, images: Tensor, limit: int | None = None) -> int:
        """Return how many images of this size may be in one pass now: at most ``limit``."""
        size = self.batch_size or default_batch_size(self.model.device, images.shape[-2:].numel())
        return min(max(size >> self._halvings, 1), limit or size)

    def retrying(self, work: Callable[[int], T], images: Tensor, limit: int | None = None) -> T:
        """Return ``work(batch_size)``, and halve the batch size whenever memory runs out."""
        while True:
            size = self.batch_size_for(images, limit)
            try:
                return work(size)
            except RuntimeError as error:
                if self.batch_size_for(images, limit) == 1 or not is_out_of_memory(error):
                    raise
            while self.batch_size_for(images, limit) > size // 2:
                self._halvings += 1
            logging.getLogger(__name__).warning(
                "Out of memory at a batch size of %d. Going on with %d.",
                size,
                self.batch_size_for(images),
            )

    def in_batches(
        self, work: Callable[[slice], T], images: Tensor, limit: int | None = None
    ) -> list[T]:
        """Return ``work(rows)`` for each batch of the images in turn."""
        results, start = [], 0

        def attempt(size: int) -> int:
            rows = slice(start, min(start + size, len(images)))
            results.append(work(rows))
            return rows.stop

        while start < len(images):
            start = self.retrying(attempt, images, limit)
        return results

    def once(self, key: Hashable, set_up: Callable[[], T]) -> T:
        """Return ``set_up()``, which runs once in the block. It is no part of any method's cost."""
        if self._weights_fixed and key in self._setup:
            return self._setup[key]
        passes, cost, self._cost = self.passes, self._cost, None
        started = clock(self.model.device) if cost else 0.0
        contrasts, self.contrasts = self.contrasts, None
        try:
            result = set_up()
        finally:
            self.passes, self._cost, self.contrasts = passes, cost, contrasts
        if cost:
            cost.seconds -= clock(self.model.device) - started
        if self._weights_fixed:
            self._setup[key] = result
        return result

    def memoize(self, key: Hashable, find: Callable[[], T]) -> T:
        """As :meth:`once`, for a fact about the network's structure, which later runners reuse."""
        return self.once(key, lambda: self.model.facts.memoize(key, find))

    def cached(self, key: Hashable, inputs: Sequence[Tensor], compute: Callable[[], T]) -> T:
        """Return ``compute()``, which runs once for a key and these inputs until :meth:`clear`.

        The result must not be changed in place.
        """
        if not self._weights_fixed:
            return compute()
        results, key = self._scope.results, (key, *(id(self.intern(one)) for one in inputs))
        if key not in results:
            results[key] = compute()
        return results[key]

    def adopt(self, tensor: Tensor) -> Tensor:
        """Take a tensor that nobody will change as the runner's own, known by its id alone."""
        if self._weights_fixed:
            self._scope.tensors[id(tensor)] = tensor
        return tensor

    def owns(self, tensor: object) -> bool:
        """Return whether this very tensor is one of the runner's own."""
        return id(tensor) in self._scope.tensors

    def intern(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return the runner's own tensor with these values, on the model's device.

        A caller's tensor may change later, so it is copied, and compared with earlier ones.
        """
        if self.owns(tensor) and dtype in (None, tensor.dtype):
            return tensor
        own = tensor.detach().to(self.model.device, dtype or tensor.dtype, copy=True)
        for known in self._scope.tensors.values() if self._weights_fixed else ():
            if (known.shape, known.dtype) == (own.shape, own.dtype) and torch.equal(known, own):
                return known
        return self.adopt(own)

    def rows(self, tensor: Tensor, rows: slice, dtype: torch.dtype | None = None) -> Tensor:
        """Return some rows of a tensor as one of the runner's own."""
        if not self.owns(tensor) or dtype not in (None, tensor.dtype):
            return self.intern(tensor[rows], dtype)
        if rows.stop - rows.start == len(tensor):
            return tensor
        return self.cached((rows.start, rows.stop), [tensor], lambda: self.adopt(tensor[rows]))

    def clear(self) -> None:
        """Forget the current images, and all that was computed from them."""
        self._scope = _Scope(self._scope.shares)

    @contextmanager
    def scope(self, shares: bool = False) -> Iterator[None]:
        """Set the current results aside, and forget what the block computes.

        Args:
            shares: Whether calls of explainers and metrics in the block keep results for others.
        """
        outer, self._scope = self._scope, _Scope(shares)
        try:
            yield
        finally:
            self._scope = outer

    @contextmanager
    def contrasting(self, pairs: Tensor) -> Iterator[None]:
        """Give the model a further logit for each of (P, 2) pairs: the first less the second.

        These follow its own C logits, so a method explains pair p as the class C + p. They are no
        classes, and must not go into a softmax. No earlier result is reused in the block.
        """
        outer, self.contrasts = self.contrasts, pairs
        try:
            with self.scope():
                yield
        finally:
            self.contrasts = outer

    def call_scope(self) -> AbstractContextManager[None]:
        """Return the scope for one batch of a call: the current one if it shares, or a new one."""
        return nullcontext() if self._scope.shares else self.scope()

    @contextmanager
    def nested(self, trusted: bool) -> Iterator[None]:
        """Mark a formula. The explainers and metrics that it calls keep no results.

        Args:
            trusted: Whether it is known to leave the weights alone. Some noisy methods change them
                for a while, so inside others nothing is reused.
        """
        scope, shares, fixed = self._scope, self._scope.shares, self._weights_fixed
        fills = self.fills_batches
        scope.shares, self._weights_fixed = False, fixed and trusted
        self.fills_batches = fills and trusted
        try:
            yield
        finally:
            scope.shares, self._weights_fixed, self.fills_batches = shares, fixed, fills

    @contextmanager
    def profile(self, limit: float | None = None) -> Iterator[Cost]:
        """Yield a cost that is complete when the block ends. No earlier result is reused in it.

        Args:
            limit: After so many seconds, the next pass raises ``OutOfTime``.
        """
        outer, passes, started = (self._cost, self._deadline), self.passes, clock(self.model.device)
        self._cost = cost = Cost()
        self._deadline = limit and started + limit
        try:
            with self.scope():
                yield cost
        finally:
            self._cost, self._deadline = outer
        cost.seconds += clock(self.model.device) - started
        cost.passes = self.passes - passes

    @contextmanager
    def _frozen(self, size: Sequence[int] | None) -> Iterator[None]:
        """Freeze the model and give it its trial, unless an outer block has done so."""
        with ExitStack() as stack:
            if not self._is_frozen:
                self.model = self.once(frozen, self._differentiable_model)
                stack.enter_context(frozen(self.model))
                stack.callback(setattr, self, "_is_frozen", False)
                self._is_frozen = True
            if size is not None and self.behaviour is None:
                network = self.model.network
                found = self.once(Behaviour, lambda: behaviour_of(self.model, size, self.source))
                stack.callback(setattr, self, "behaviour", None)
                self.behaviour = found
                if not found.full_gradient:
                    # So that a user's own explainer is refused too.
                    hook = nn.Module.register_forward_pre_hook(network, _refuse_gradient)
                    stack.enter_context(hook)
                if found.activation:
                    stack.enter_context(FinalActivation().taken_off(network))
                if found.log_softmax:
                    stack.enter_context(without_log_softmax(network))
            yield

    def _differentiable_model(self) -> Classifier:
        model = self.source
        check_network(model.network)
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        if any(t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
            # Half precision makes ties in maps and changes the direction of gradients.
            model = copied(model).float()
        elif any(t.is_inference() for t in tensors):
            model = copied(model)
        model.runner = self
        return model


@contextmanager
def frozen_eval(model: Classifier, size: Sequence[int] | None = None) -> Iterator[Classifier]:
    """Yield the model ready to be differentiated, with a runner, and put it back afterwards.

    Every explainer and metric passes here, so this is where a model has its trial, at ``size`` or
    else at its own. If neither is known, the trial waits for the first images.
    """
    with (
        ModelRunner.opened(model) as runner,
        torch.inference_mode(False),
        torch.enable_grad(),
        full_float32(),
        torch.autocast(model.device.type, enabled=False),
        _eager(),
        runner._frozen(size or model.image_size),
    ):
        if found := runner.behaviour:
            activation = "softmax" if found.log_softmax else found.activation
            for one in (model, runner.source, runner.model):
                one.note_activation(activation, found.outputs)
        yield runner.model if model is runner.source else model


def require_gradient(model: Classifier, layer: str | None = None) -> None:
    """Refuse a frozen model if the gradient at a layer, or else at the image, is partial."""
    found = ModelRunner.of(model).behaviour or Behaviour()
    if layer in found.cut_layers or (layer is None and not found.full_gradient):
        raise _partial_gradient("the image" if layer is None else f"the layer {layer!r}")


def _eager() -> AbstractContextManager[Any]:
    """Compiled code would skip new hooks. There is none until torch has loaded its compiler."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else nullcontext()


def _refuse_gradient(_network: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if torch.is_grad_enabled() and inputs and inputs[0].requires_grad:
        raise _partial_gradient("the image")


def _partial_gradient(place: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Some or all of the prediction passes no gradient back to {place}, so a gradient map "
        "would leave it out. Take torch.no_grad(), detach(), rounding and NumPy out of the "
        "network's forward; to freeze weights, call requires_grad_(False). Or use Occlusion or "
        "RISE."
    )
