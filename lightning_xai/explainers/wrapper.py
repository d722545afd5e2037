"""What the methods that are built around another method share."""

import copy
import inspect
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Self

from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.runner import ModelRunner
from lightning_xai.explainers.adapters.function import Function


@dataclass(kw_only=True)
class Wrapper(Explainer):
    """A method that makes its maps from those of another. Its name is ``PREFIX:METHOD``.

    Args:
        explainer: The base method. A plain function is wrapped in ``Function``.
    """

    prefix: ClassVar[str]

    explainer: Explainer = field(kw_only=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if inspect.isroutine(self.explainer) or isinstance(self.explainer, partial):
            self.explainer = Function(self.explainer)
        if not isinstance(self.explainer, Explainer):
            raise InputError(
                f"Got {self.explainer!r} to refine. Give an explainer: "
                f"{type(self).__name__}(GradCAM())."
            )
        bounds = filter(None, (self.chunk_size, self.explainer.chunk_size))
        self.chunk_size = min(bounds, default=None)
        self.signed, self.class_specific = self.explainer.signed, self.explainer.class_specific
        self.own_network = self.explainer.own_network

    def check(self, model: Classifier) -> None:
        """Refuse what the base method refuses."""
        self.explainer.require_fit(model)

    def clean_logits(self, model: Classifier, images: Tensor) -> Tensor:
        """Return the logits as the base method gets them."""
        return self.explainer.clean_logits(model, images)

    def pinned(self, model: Classifier, images: Tensor, targets: Tensor) -> Explainer:
        """Return this method around its pinned base."""
        return self.around(self.explainer.pinned(model, images, targets))

    def around(self, base: Explainer) -> Self:
        """Return this method with another base of the same kind."""
        if base is self.explainer:
            return self
        other = copy.copy(self)
        other.explainer = base
        return other

    def bounded_base(self, model: Classifier, images: Tensor) -> Explainer:
        """Return the base method, with this one's bound on a pass if that is tighter."""
        base, bound = self.explainer, partial(ModelRunner.of(model).batch_size_for, images)
        if bound(base.chunk_size) > bound(self.chunk_size):
            base = copy.copy(base)
            base.chunk_size = self.chunk_size
        return base


@dataclass(kw_only=True)
class RivalWrapper(Wrapper):
    """A wrapper that chooses rival classes by the model's logits, which pinning holds fixed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._pinned_logits: Tensor | None = None

    def pinned(self, model: Classifier, images: Tensor, targets: Tensor) -> Explainer:
        """Return a copy for these images that keeps the rivals which this model suggests."""
        pinned = copy.copy(self)
        pinned.explainer = self.explainer.pinned(model, images, targets)
        pinned._pinned_logits = self._logits(model, images)
        return pinned

    def _logits(self, model: Classifier, images: Tensor) -> Tensor:
        pinned = self._pinned_logits
        return self.clean_logits(model, images) if pinned is None else pinned
