"""The contract that every explanation method follows."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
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
)
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, require_positive
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.sharing import is_shared, shared_on, sharing, unsteady

Targets: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | Tensor | None


@dataclass(kw_only=True)
class Explainer(ABC):
    """Holds a method's settings; the model comes with each call.

    A subclass writes :meth:`attribute`, which is its formula, and :meth:`check` if it does not fit
    every model.

    Args:
        chunk_size: The most images, perturbed copies included, in one pass through the model.

    Attributes:
        class_specific: Whether the map depends on the target.
        signed: Whether the map can be negative.
        own_network: Whether it explains a network that it holds, and not the model of the call.
        reuses_clean_pass: Whether :meth:`clean_logits` and :meth:`attribute` share their work.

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

    chunk_size: int = 16

    class_specific = True
    signed = True
    own_network = False
    reuses_clean_pass = False

    def __post_init__(self) -> None:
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

    def check(self, model: Classifier) -> None:  # noqa: B027
        """Raise ``UnsupportedModelError`` if the method cannot be right for this model.

        ``model.image_size`` is the size of the images to be explained, or ``None`` if unknown.
        """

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
        float64. ``images`` are at most ``chunk_size`` private copies, in [0, 1], on the model's
        device and of its type. ``targets`` is (B, K) and in range. A method may also call
        ``.backward()``: it then gets trainable weights, whose gradients are discarded.
        """

    def __call__(self, model: Classifier, images: Tensor, targets: Targets = None) -> Attribution:
        """Explain a batch, leaving the model as it was found.

        Args:
            model: From ``load_classifier``.
            images: (B, 3, H, W) floats in [0, 1].
            targets: ``None`` for each image's predicted class, one class for all, (B,) or (B, K).

        Returns:
            Maps on the images' device: float32, or float64 for a float64 model.
        """
        check_classifier(model)
        check_images(images)
        with frozen_eval(model, images.shape[2:]) as ready, explaining_size_errors(ready, images):
            self.check(_sized_for(ready, images))
            given = None if targets is None else self._targets(ready, images, targets)
            maps, chosen = [], []
            for index, chunk in enumerate(self._chunks(ready, images)):
                with self._reusing(ready) if given is None else nullcontext():
                    if given is None:
                        chosen.append(self.clean_logits(ready, chunk).argmax(1, keepdim=True))
                    else:
                        chosen.append(given[index * self.chunk_size :][: len(chunk)])
                    maps.append(self.checked_maps(ready, chunk, chosen[-1]).to(images.device))
            return Attribution(torch.cat(maps), torch.cat(chosen).to(images.device), self.signed)

    def _reusing(self, model: Classifier) -> AbstractContextManager[None]:
        return sharing(model) if self.reuses_clean_pass and not is_shared(model) else nullcontext()

    def working(self) -> AbstractContextManager[None]:
        """Return the context of :meth:`attribute`. Only our own is known not to touch weights."""
        return nullcontext() if self._is_ours() else unsteady()

    def _chunks(self, model: Classifier, images: Tensor) -> Iterator[Tensor]:
        for chunk in images.split(self.chunk_size):
            # Only a copy of an inference tensor can take part in autograd.
            yield chunk.detach().to(model.device, model.dtype, copy=True)

    def checked_maps(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return :meth:`attribute`'s maps, detached and known to be (B, K, h, w)."""
        if is_shared(model):
            # The result holds on to the explainer, so that its id cannot go to another.
            maps, _ = shared_on(
                model,
                id(self),
                [images, targets],
                lambda: (self._own_maps(model, images, targets), self),
            )
        else:
            with self._reusing(model), self.working():
                maps = self._attribute(model, images, targets)
        if maps.ndim == 4 and maps.shape[1] == 1 and not self.class_specific:
            maps = maps.expand(-1, targets.shape[1], -1, -1)
        if maps.ndim != 4 or maps.shape[:2] != targets.shape:
            raise InputError(
                f"{type(self).__name__}.attribute returned shape {tuple(maps.shape)} for targets "
                f"of shape {tuple(targets.shape)}. It must return (B, K, h, w)."
            )
        return maps.to(model.dtype)

    def _own_maps(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        with self.working():
            return self._attribute(model, images.detach().clone(), targets.clone())

    def _attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        if self._is_ours():
            return self.attribute(model, images, targets).detach()
        return with_backward(
            self, model, lambda: self.attribute(model, images.detach().clone(), targets.clone())
        ).detach()

    def _is_ours(self) -> bool:
        return type(self).__module__.startswith("lightning_xai.")

    @torch.no_grad()
    def _targets(self, model: Classifier, images: Tensor, targets: Targets) -> Tensor:
        chosen = _as_table(targets, len(images))
        if model.class_names is None:
            classes = model(next(self._chunks(model, images[:1]))).shape[1]
        else:
            classes = len(model.class_names)
        check_classes("Target", chosen, classes)
        return chosen.to(model.device, copy=True)


@torch.no_grad()
def plain_logits(model: Classifier, images: Tensor) -> Tensor:
    """Return the network's own (B, C) logits, from one pass for all who share the model."""
    return shared_on(model, plain_logits, [images], lambda: model(images))


def _sized_for(model: Classifier, images: Tensor) -> Classifier:
    """Many networks take other sizes than their own, so a call is checked at the images' size."""
    height, width = images.shape[-2:]
    if model.image_size is None or tuple(model.image_size) == (height, width):
        return model
    sized = copy.copy(model)
    sized.image_size = (height, width)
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
