"""The contract that every explanation method follows."""

import copy
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from lightning_xai.core.attribution import Attribution
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError, require_positive
from lightning_xai.core.outputs import require_logits
from lightning_xai.core.sharing import digest, is_shared, shared, shared_on, sharing, unsteady

Targets: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]] | Tensor | None

# Resampling can carry a pixel slightly past 0 or 1; normalised images go much further.
_PIXEL_TOLERANCE = 0.01
# torch and timm have no exception type for an input of the wrong size.
_ABOUT_SIZE = re.compile("size|shape|height|width|divisible", re.IGNORECASE)
_ABOUT_CHANNELS = re.compile(r"to have \d+ channels, but got 3 channels")
_FAILURES = (AssertionError, RuntimeError, ValueError)
# The switches for gradient checkpointing in timm and torchvision.
_CHECKPOINTING = ("grad_checkpointing", "memory_efficient")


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
        device and of its type. ``targets`` is (B, K) and in range.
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
        with borrowed(model) as ready, explaining_size_errors(ready, images):
            require_logits(ready, next(self._chunks(ready, images[:1])), model.network)
            self.check(_sized_for(ready, images))
            given = None if targets is None else self._targets(ready, images, targets)
            maps, chosen = [], []
            for index, chunk in enumerate(self._chunks(ready, images)):
                with self._reusing(ready):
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
        return nullcontext() if type(self).__module__.startswith("lightning_xai.") else unsteady()

    def _chunks(self, model: Classifier, images: Tensor) -> Iterator[Tensor]:
        for chunk in images.split(self.chunk_size):
            # Only a copy of an inference tensor can take part in autograd.
            yield chunk.detach().to(model.device, model.dtype, copy=True)

    def checked_maps(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return :meth:`attribute`'s maps, detached and known to be (B, K, h, w)."""
        if is_shared(model):
            # The result holds on to the explainer, so that its id cannot go to another.
            key = (id(self), digest(images, targets))
            maps, _ = shared(model, key, lambda: (self._own_maps(model, images, targets), self))
        else:
            with self._reusing(model), self.working():
                maps = self.attribute(model, images, targets).detach()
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
            return self.attribute(model, images.detach().clone(), targets.clone()).detach()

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


def check_classifier(model: Classifier) -> None:
    """Refuse a bare network."""
    if not isinstance(model, Classifier):
        raise InputError(
            f"Got a {type(model).__name__} as the model, whose preprocessing is unknown. "
            "Pass load_classifier(model), with its mean and std."
        )


def check_classes(name: str, indices: Tensor, classes: int) -> None:
    """Refuse indices that are not among the model's classes."""
    outside = indices[(indices < 0) | (indices >= classes)]
    if len(outside):
        raise InputError(
            f"{name} {int(outside[0])} is out of range. The model has {classes} classes, so give "
            f"0 to {classes - 1}."
        )


def check_images(images: Tensor, name: str = "images") -> None:
    """Refuse anything but (B, 3, H, W) floats in [0, 1], calling it ``name``."""
    if not isinstance(images, Tensor):
        raise InputError(f"Got a {type(images).__name__} as {name}. Give a (B, 3, H, W) tensor.")
    if images.ndim != 4 or images.shape[1] != 3 or images.numel() == 0:
        raise InputError(
            f"Got {name} of shape {tuple(images.shape)}. Give (B, 3, H, W); for a single image, "
            "pass image[None]."
        )
    if not images.is_floating_point():
        raise InputError(f"Got {name} of type {images.dtype}. Give floats in [0, 1]: {name} / 255.")
    low, high = (float(value) for value in images.detach().aminmax())
    if not (low >= -_PIXEL_TOLERANCE and high <= 1 + _PIXEL_TOLERANCE):
        raise InputError(
            f"The {name} range from {low:.3g} to {high:.3g}. Give pixels in [0, 1], not "
            "normalised: the model applies its own mean and std."
        )


@contextmanager
def explaining_size_errors(model: Classifier, images: Tensor) -> Iterator[None]:
    """Blame the images' size or channels for a failure, if it also stops a plain forward pass."""
    height, width = images.shape[-2:]
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except _FAILURES:
        inputs = model.normalize(images[:1].to(model.device, model.dtype))
        complaint = _complaint(model, inputs)
        if complaint is None:
            raise
        if _ABOUT_CHANNELS.search(complaint) or _complaint(model, inputs[:, :1]) is None:
            raise UnsupportedModelError(
                "The network does not take three channels, and only RGB images are supported. If "
                "it takes one, pass nn.Sequential(torchvision.transforms.Grayscale(), network), "
                "with its mean and std each repeated three times."
            ) from None
        if tuple(model.image_size or ()) == (height, width) or not _ABOUT_SIZE.search(complaint):
            raise
        size = "×".join(map(str, model.image_size or ())) or "the size it was trained on"
        raise InputError(
            f"The model cannot take images of {height}×{width}. Resize them to {size}. "
            f"It says: {complaint.splitlines()[0]}"
        ) from None


def _complaint(model: Classifier, inputs: Tensor) -> str | None:
    """Return the error with which the network rejects these inputs, if it does."""
    try:
        with torch.no_grad():
            model.network(inputs)
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as error:
        return str(error)
    return None


@contextmanager
def borrowed(model: Classifier) -> Iterator[Classifier]:
    """Yield the model ready to be differentiated, and put its flags back afterwards."""
    with torch.inference_mode(False), torch.enable_grad():
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        if any(t.dtype in (torch.float16, torch.bfloat16) for t in tensors):
            # Half precision makes ties in maps and turns gradients by tens of degrees.
            model = copy.deepcopy(model).float()
        elif any(t.is_inference() for t in tensors):
            model = copy.deepcopy(model)
        modes = [(module, module.training) for module in model.modules()]
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        # Checkpointing runs layers again in the backward pass, after a method's hooks have gone.
        switches = [
            (m, name) for m, _ in modes for name in _CHECKPOINTING if vars(m).get(name) is True
        ]
        try:
            model.eval().requires_grad_(False)
            for module, name in switches:
                setattr(module, name, False)
            with (
                torch.autocast(model.device.type, enabled=False),
                torch.compiler.set_stance("force_eager"),  # Compiled code would skip new hooks.
            ):
                yield model
        finally:
            for module, name in switches:
                setattr(module, name, True)
            for module, training in modes:
                module.training = training
            for parameter in trainable:
                parameter.requires_grad_(True)
