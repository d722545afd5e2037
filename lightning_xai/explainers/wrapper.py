"""What the methods that are built around another method share."""

import copy
import inspect
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError
from lightning_xai.core.explainer import Explainer, class_count
from lightning_xai.core.runner import ModelRunner
from lightning_xai.core.tasks import CLASSIFICATION
from lightning_xai.explainers.adapters.function import Function
from lightning_xai.models.probing import count_classes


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


@dataclass(kw_only=True)
class PairWrapper(RivalWrapper):
    """A wrapper that sets each target beside one rival: the one that is named, or the strongest.

    Attributes:
        relation: What stands before the rival's name in a caption.
    """

    relation: ClassVar[str]

    rival: int | str | None = None

    tasks = CLASSIFICATION

    def check(self, model: Classifier) -> None:
        """Refuse what the base method refuses, a single output, and an unknown rival."""
        super().check(model)
        if model.image_size is not None:
            self._named_rival(model, count_classes(model, model.image_size))

    def rivals_of(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the (B, K) classes that the targets are set beside, on ``attribute``'s terms."""
        if (named := self._named_rival(model, class_count(model, images))) is not None:
            return torch.full_like(targets, named)
        first, second = self._logits(model, images).topk(2).indices[..., None].unbind(1)
        return torch.where(targets == first, second, first)

    def _named_rival(self, model: Classifier, classes: int) -> int | None:
        if classes < 2:
            raise UnsupportedModelError(
                "A contrast needs two outputs, and this model has one. Use the base method alone."
            )
        rival = model.class_index(self.rival) if isinstance(self.rival, str) else self.rival
        if rival is not None and not 0 <= rival < classes:
            raise InputError(f"rival is {rival}. Give a class's name, or 0 to {classes - 1}.")
        return rival
