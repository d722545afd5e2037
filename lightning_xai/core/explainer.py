"""The contract that every explanation method follows."""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor

from lightning_xai.core.attribution import Attribution
from lightning_xai.core.backward import with_backward
from lightning_xai.core.checks import (
    check_classes,
    check_classifier,
    check_images,
    explaining_size_errors,
    first_line,
)
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError, require_positive
from lightning_xai.core.hardware import is_out_of_memory, to_device
from lightning_xai.core.memoize import ByIdentity
from lightning_xai.core.runner import ModelRunner, frozen_eval
from lightning_xai.core.tasks import TASKS, require_task

Targets: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | Tensor | None

# How far another batch's rounding can move a gradient map, as a share of its length.
_ROUNDING = 0.01


@dataclass(kw_only=True)
class Explainer(ABC):
    """Holds a method's settings; the model comes with each call.

    A subclass writes :meth:`attribute`, which is its formula, and :meth:`check` if it does not fit
    every model.

    Args:
        chunk_size: The most images in one pass through the model, altered copies included, if this
            method needs a tighter bound than the ``ModelRunner``'s batch size.

    Attributes:
        class_specific: Whether the map depends on the target.
        signed: Whether the map can be negative.
        own_network: Whether it explains a network that it holds, and not the model of the call.
        tasks: The tasks for which its maps have a meaning. Other models are refused.

    Example:
        >>> class Brightness(Explainer):
        ...     class_specific = False
        ...
        ...     def attribute(self, model, images, targets):
        ...         return images.mean(1, keepdim=True)
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> Brightness()(model, torch.rand(2, 3, 4, 4), [[0, 1, 2], [2, 3, 4]]).values.shape
        torch.Size([2, 3, 4, 4])
    """

    chunk_size: int | None = None

    class_specific = True
    signed = True
    own_network = False
    tasks = TASKS

    def __post_init__(self) -> None:
        if self.chunk_size is not None:
            require_positive(chunk_size=self.chunk_size)

    @property
    def caveat(self) -> str | None:
        """Why its maps cannot be trusted as they are, in a sentence that goes wherever they do.

        A wrapper has the caveats of the explainers that it holds, alone or in a list or a dict.
        """
        held: list[object] = []
        for value in vars(self).values():
            inner = list(value.values()) if isinstance(value, dict) else value
            held += inner if isinstance(inner, list | tuple) else [inner]
        caveats = (one.caveat for one in held if isinstance(one, Explainer) and one is not self)
        return " ".join(dict.fromkeys(filter(None, caveats))) or None

    @property
    def diverging(self) -> bool:
        """Whether its maps are drawn in two colours, as evidence for the class and against it."""
        return self.signed

    @property
    def contrasts_targets(self) -> bool:
        """Whether an image's targets compete, so that it needs two or more."""
        return any(one.contrasts_targets for one in layers_of(self)[1:2])

    def check(self, model: Classifier) -> None:  # noqa: B027
        """Raise ``UnsupportedModelError`` if the method cannot be right for this model.

        ``model.image_size`` is the size of the images to be explained, or ``None`` if unknown.
        """

    def require_fit(self, model: Classifier) -> None:
        """Refuse a model of a task that is not among :attr:`tasks`, and then :meth:`check` it."""
        require_task(model.task, self.tasks, method_name(self), "Choose another method.")
        try:
            self.check(model)
        except UnsupportedModelError:
            # The usual advice, to change the network or to use another gradient, would mislead.
            if reason := getattr(model.network, "without_gradient", None):
                remedy = "Use occlusion or rise, or give the PyTorch network."
                raise UnsupportedModelError(f"{reason} {remedy}") from None
            raise

    def pinned(self, model: Classifier, images: Tensor, targets: Tensor) -> "Explainer":
        """Return this method with all that it would choose by the model's prediction held fixed.

        The randomisation test calls it, so that a map changes only because the weights do.
        """
        return self

    def clean_logits(self, model: Classifier, images: Tensor) -> Tensor:
        """Return the (B, C) logits by which classes are chosen, on :meth:`attribute`'s terms."""
        return plain_logits(model, images)

    @abstractmethod
    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps; a method that is not class-specific may return (B, 1, h, w).

        Gradients are on and autocast is off. The model is in eval mode, frozen, and in float32 or
        float64. ``images`` are private copies, in [0, 1], on the model's device and of its type.
        ``targets`` is (B, K) and in range. During the call, ``self.chunk_size`` is the most images
        that a pass may hold, and B is no more than that. A method may also call ``.backward()``:
        it then gets trainable weights, whose gradients are discarded.

        For speed, this package's own methods share their inputs. They must not change them, not
        even ``requires_grad``, and must use ``torch.autograd.grad``.
        """

    def __call__(self, model: Classifier, images: Tensor, targets: Targets = None) -> Attribution:
        """Explain a batch, leaving the model as it was found.

        Args:
            model: From ``load_classifier``.
            images: (B, channels, H, W) floats in [0, 1].
            targets: ``None`` for each image's predicted class, one class for all, (B,) or (B, K).

        Returns:
            Maps on the images' device: float32, or float64 for a float64 model.
        """
        check_classifier(model)
        if not ModelRunner.of(model).owns(images):
            check_images(images, channels=model.channels)
        with frozen_eval(model, images.shape[2:]) as ready, explaining_size_errors(ready, images):
            self.require_fit(_sized_for(ready, images))
            given = None if targets is None else self._targets(ready, images, targets)
            runner = ModelRunner.of(ready)

            def explain(rows: slice) -> tuple[Tensor, Tensor]:
                with runner.call_scope():
                    batch = runner.rows(images, rows, ready.dtype)
                    if given is None:
                        logits = self.clean_logits(ready, batch)
                        chosen = runner.intern(logits.argmax(1, keepdim=True))
                    else:
                        chosen = runner.rows(given, rows)
                    maps = self.checked_maps(ready, batch, chosen)
                return maps.to(images.device), chosen

            maps, chosen = zip(*runner.in_batches(explain, images, self.chunk_size), strict=True)
            return Attribution(torch.cat(maps), torch.cat(chosen).to(images.device), self.signed)

    def copies_per_pass(self, model: Classifier, images: Tensor) -> int:
        """Return how many altered copies of each of these images fill one pass."""
        return max(ModelRunner.of(model).batch_size_for(images, self.chunk_size) // len(images), 1)

    def checked_maps(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return :meth:`attribute`'s maps of one batch, detached and known to be (B, K, h, w)."""
        maps = self.cached_maps(
            model, images, targets, lambda: self.run(self.attribute, model, images, targets)
        )
        if maps.ndim == 4 and maps.shape[1] == 1 and not self.class_specific:
            maps = maps.expand(-1, targets.shape[1], -1, -1)
        if maps.ndim != 4 or maps.shape[:2] != targets.shape:
            raise InputError(
                f"{type(self).__name__}.attribute returned shape {tuple(maps.shape)} for targets "
                f"of shape {tuple(targets.shape)}. It must return (B, K, h, w)."
            )
        return maps.to(model.dtype)

    def cached_maps(
        self, model: Classifier, images: Tensor, targets: Tensor, make: Callable[[], Tensor]
    ) -> Tensor:
        """Return the maps that the runner holds for these inputs, after ``make()`` if need be."""
        return ModelRunner.of(model).cached(ByIdentity(self), [images, targets], make)

    @property
    def is_built_in(self) -> bool:
        """Whether its class is this package's own, and so is known to leave its inputs alone."""
        return type(self).__module__.startswith("lightning_xai.")

    @contextmanager
    def _attributing(self, model: Classifier, images: Tensor) -> Iterator[None]:
        """Give :meth:`attribute` its context, in which ``chunk_size`` is the bound in force."""
        runner, own = ModelRunner.of(model), self.chunk_size
        self.chunk_size = runner.batch_size_for(images, own)
        try:
            with runner.nested(trusted=self.is_built_in):
                yield
        finally:
            self.chunk_size = own

    def run(
        self,
        formula: Callable[[Classifier, Tensor, Tensor], Tensor],
        model: Classifier,
        images: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """Call :meth:`attribute`, or a method like it, on the terms that it states."""
        if self.is_built_in:
            with self._attributing(model, images):
                return formula(model, images, targets).detach()

        def explain(rows: slice) -> Tensor:
            def on_copies() -> Tensor:
                maps = formula(model, images[rows].detach().clone(), targets[rows].clone())
                if not isinstance(maps, Tensor):
                    raise InputError(
                        f"{type(self).__name__}.attribute returned a {type(maps).__name__}. It "
                        "must return a (B, K, h, w) tensor, such as torch.as_tensor makes."
                    )
                return maps

            with self._attributing(model, images):
                return with_backward(self, model, on_copies).detach()

        runner = ModelRunner.of(model)
        if len(images) == 1 or not runner.fills_batches:
            return explain(slice(None))
        together = cache(lambda: explain(slice(None)))
        # A batch with one class for all images cannot show that each gets its own.
        other = int((targets != targets[:1]).any(1).int().argmax())
        tried = sorted({0, other, len(images) - 1})
        verdict = partial(_keeps_images_apart, self, together, explain, tried)
        mixing: set[ByIdentity] = runner.once(_keeps_images_apart, set)
        key = _keeps_images_apart, ByIdentity(self), formula.__name__, other > 0
        if ByIdentity(self) not in mixing and runner.once(key, verdict):
            return together()
        mixing.add(ByIdentity(self))
        return torch.cat([explain(slice(at, at + 1)) for at in range(len(images))])

    def _targets(self, model: Classifier, images: Tensor, targets: Targets) -> Tensor:
        chosen = _as_table(targets, len(images))
        if not ModelRunner.of(model).owns(chosen):
            check_classes("Target", chosen, class_count(model, images))
        return to_device(chosen, model.device)


@torch.no_grad()
def plain_logits(model: Classifier, images: Tensor) -> Tensor:
    """Return the network's own (B, C) logits for one batch, from one pass for all who ask."""
    return ModelRunner.of(model).cached(plain_logits, [images], lambda: model(images))


@torch.no_grad()
def class_count(model: Classifier, images: Tensor) -> int:
    """Return how many classes a frozen model has."""
    runner = ModelRunner.of(model)
    if model.class_names is not None:
        return len(model.class_names)
    # The trial has seen the network's outputs, which a subclass may change.
    if runner.behaviour is not None and type(model) is Classifier:
        return runner.behaviour.classes
    image = images[:1].detach()
    return runner.once(class_count, lambda: model(image.to(model.device, model.dtype)).shape[1])


def _keeps_images_apart(
    explainer: Explainer,
    together: Callable[[], Tensor],
    explain: Callable[[slice], Tensor],
    tried: list[int],
) -> bool:
    """Return whether these images of a batch get the same maps alone, and warn if they do not."""
    alone = [explain(slice(at, at + 1)).nan_to_num() for at in tried]
    fault = "gives an image other maps in a batch than alone"
    try:
        beside = (together()[at : at + 1].nan_to_num() for at in tried)
        if all(
            one.shape == other.shape and (one - other).norm() <= _ROUNDING * one.norm()
            for one, other in zip(alone, beside, strict=True)
        ):
            return True
    except Exception as error:  # A user's code may raise anything.
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        fault = f"fails on a batch ({first_line(error)})"
    logging.getLogger(__name__).warning(
        "%s %s, so it gets one image at a time. That is slower. To mend it, treat each image on "
        "its own, and seed any randomness by the image.",
        method_name(explainer),
        fault,
    )
    return False


def layers_of(explainer: Explainer) -> list[Explainer]:
    """Return a method, the one that it holds as ``explainer``, and so on inwards."""
    inner = getattr(explainer, "explainer", None)
    if isinstance(inner, Explainer) and inner is not explainer:
        return [explainer, *layers_of(inner)]
    return [explainer]


def base_method(explainer: Explainer) -> Explainer:
    """Return the method inside any wrappers, such as VAR."""
    return layers_of(explainer)[-1]


def method_name(explainer: Explainer) -> str:
    """Return a method's name for a message. An adapter goes by that of the method that it calls."""
    is_ours = type(explainer).__module__.startswith("lightning_xai.")
    return getattr(explainer if is_ours else None, "title", type(explainer).__name__)


def _sized_for(model: Classifier, images: Tensor) -> Classifier:
    """Many networks take other sizes than their own, so a call is checked at the images' size."""
    height, width = images.shape[-2:]
    if model.image_size is None or tuple(model.image_size) == (height, width):
        return model
    sized = copy.copy(model)
    sized.image_size, sized.runner = (height, width), model.runner
    return sized


def _as_table(targets: Targets, count: int) -> Tensor:
    forms = f"Give None, one class index, or indices of shape ({count},) or ({count}, K)."
    try:
        table = torch.as_tensor(targets)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"Cannot read {targets!r} as targets. {forms} model.class_index looks up a name."
        ) from None
    shape = tuple(table.shape)
    if table.ndim == 0:
        table = table.expand(count)
    if table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2 or len(table) != count or table.numel() == 0:
        raise InputError(f"Got targets of shape {shape} for {count} images. {forms}")
    if table.is_floating_point() or table.dtype == torch.bool:
        raise InputError(f"Got targets of type {table.dtype}. {forms}")
    return table.long()
