"""A trained method as an explainer."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import (
    CheckpointError,
    Classifier,
    Explainer,
    InputError,
    UnsupportedModelError,
    near_names,
)
from lightning_xai.core.errors import counted
from lightning_xai.core.tasks import TASK_WORDS
from lightning_xai.methods.base import Method, SelfExplaining
from lightning_xai.methods.checkpoints import HEADER, read_checkpoint
from lightning_xai.methods.class_paths import loaded_subclass
from lightning_xai.methods.posthoc import PostHoc
from lightning_xai.models.identity import weights_hash


@dataclass
class Learned(Explainer):
    """The maps of a trained method, on the same contract as every other explainer.

    IA, EA, PA and B-cos show what *they* rely on, whichever model comes with the call. DiffMask and
    AHA explain the classifier that they were trained for, and refuse any other. Images of another
    size are resized to the method's own, so a map still covers its whole image.

    Args:
        source: A run folder, a checkpoint, or an export's folder or Hugging Face id.
        settings: Changes to what can be adjusted after training, such as AHA's ``refine_steps``,
            or the ``classifier`` of DiffMask or AHA if it has moved.

    Attributes:
        method: The trained module.
    """

    source: str | Path
    settings: dict[str, Any] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        with torch.inference_mode(False):
            checkpoint = read_checkpoint(self.source)
            cls = loaded_subclass(checkpoint[HEADER]["method"], Method)
            if not issubclass(cls, SelfExplaining):
                raise CheckpointError(
                    f"{self.source} is a run of {cls.__name__}, which makes no maps of its own. "
                    "Give it as the model, with a method such as gradcam."
                )
            _check_adjustable(cls, self.settings)
            self.method = cls.restore(checkpoint, self.source, **self.settings)
        self.method.require_effect(self.settings, scored=False)
        self.class_specific, self.signed = cls.class_specific, self.method.signed
        self.own_network = not issubclass(cls, PostHoc)
        self._accepted: list[tuple[int, int]] | None = None
        if self.caveat:
            logging.getLogger(__name__).warning("%s: %s", self.source, self.caveat)

    @property
    def caveat(self) -> str | None:
        """Why its maps cannot be trusted, such as a DiffMask that missed its margin."""
        return self.method.caveat

    @property
    def diverging(self) -> bool:
        """Whether its maps are drawn in two colours. A negative value of AHA is only a low rank."""
        return self.signed and not self.method.ranks_only

    def check(self, model: Classifier) -> None:
        """Refuse other channels, and a classifier for which DiffMask or AHA was not trained."""
        own, name = self.method.model, f"The {type(self.method).__name__} in {self.source}"
        if own.channels != model.channels:
            raise UnsupportedModelError(
                f"{name} takes images of {counted(own.channels, 'channel')}, and this model takes "
                f"{model.channels}. Train one on this model's images."
            )
        if not isinstance(self.method, PostHoc):
            return
        if own.task != model.task:
            raise UnsupportedModelError(
                f"{name} was trained for a {TASK_WORDS[own.task]} classifier, and this one is "
                f"{TASK_WORDS[model.task]}. Give the same task, or train an explainer for this one."
            )
        # Reading all weights takes longer than a map, so it is done again only if they change.
        stamp = [(t.data_ptr(), t._version) for t in model.state_dict(keep_vars=True).values()]
        same = stamp == self._accepted or weights_hash(model) == self.method.hashes["model"]
        if not (same and self.method.behaves_alike(model)):
            size = "×".join(map(str, self.method.model.image_size or ["its own size"]))
            raise UnsupportedModelError(
                f"{name} was trained for another "
                f"classifier: {self.method.source or 'a module'}, loaded at {size}. Give that one "
                "as the model, with that image size, or train an explainer for this one."
            )
        self._accepted = stamp

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return the method's maps."""
        images = self.at_own_size(images)
        if isinstance(self.method, PostHoc):
            return self.method.to(images.device, images.dtype).explain(model, images, targets)
        model.count_passes(len(images))
        with torch.no_grad():
            return self.method.to(images.device).attribute(images.float(), targets)

    def at_own_size(self, images: Tensor) -> Tensor:
        """Return the images at the size on which the method was trained."""
        size = self.method.model.image_size
        if size is None or images.shape[-2:] == size:
            return images
        return F.interpolate(images, size, mode="bilinear", antialias=True)


def adjustable_settings(method: type[Method]) -> list[str]:
    """Name what can be given anew when a trained method is loaded."""
    return [*method.adjustable, *(["classifier"] if issubclass(method, PostHoc) else [])]


def _check_adjustable(method: type[Method], settings: dict[str, Any]) -> None:
    allowed = adjustable_settings(method)
    for name in settings.keys() - allowed:
        remedy = f"Give one of: {', '.join(allowed)}." if allowed else "Leave it out."
        raise InputError(
            f"{name!r} cannot be changed in a trained {method.__name__}."
            f"{near_names(name, allowed)} {remedy}"
        )
