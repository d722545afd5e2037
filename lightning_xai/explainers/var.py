"""VAR: keep the part of a map that its class claims more strongly than rival classes do."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import (
    InputError,
    UnsupportedModelError,
    check_choice,
    require_positive,
)
from lightning_xai.core.explainer import method_name
from lightning_xai.core.hardware import to_device, to_host
from lightning_xai.core.tasks import CLASSIFICATION
from lightning_xai.core.unused import refuse_unused
from lightning_xai.explainers.gradients import ChannelExplainer, Saliency
from lightning_xai.explainers.perturbation import RISE, TIS
from lightning_xai.explainers.wrapper import RivalWrapper
from lightning_xai.models.probing import count_classes, has_one_logit, trial_pass


class _Preset(NamedTuple):
    sharpness: tuple[float, ...]
    magnitude: bool
    by_channel: bool = False
    threshold: float = 0.0
    given_threshold: float = 0.0


# The default preset's β for maps in units of their root mean square.
_RESCALED_SHARPNESS = (0.3, 1.0, 5.0)
_PRESETS = {
    "default": _Preset((1.0, 5.0, 100.0), magnitude=True),
    "paper": _Preset((1.0, 1 / 5, 1 / 100), magnitude=False),
    "code": _Preset((10.0,), magnitude=True, by_channel=True, threshold=0.01, given_threshold=0.1),
}


def refine(
    maps: Tensor,
    sharpness: Sequence[float] = _RESCALED_SHARPNESS,
    threshold: float = 0.0,
    magnitude: bool = True,
    rescale: bool = True,
) -> Tensor:
    """Return H · q · 1[q − 1/K > τ], where q is the mean over β of softmax(β · S) across classes.

    Args:
        maps: H, of shape (K, ...): one image's maps for K different classes.
        sharpness: The values of β.
        threshold: τ.
        magnitude: Whether the score S is |H|, and not H.
        rescale: Whether S is divided by the root mean square of all K maps, so that q does not
            depend on their scale.

    Example:
        >>> refine(torch.tensor([0.2, 0.1]), sharpness=[10], rescale=False)
        tensor([0.1462, 0.0000])
    """
    if len(maps) < 2:
        raise InputError(f"Got maps for {len(maps)} class. VAR needs at least two to contrast.")
    return _refine_each(maps[None], sharpness, threshold, magnitude, rescale)[0]


def _refine_each(
    maps: Tensor, sharpness: Sequence[float], threshold: float, magnitude: bool, rescale: bool
) -> Tensor:
    """Return :func:`refine` of each row of (N, K, ...) maps."""
    count, device = maps.shape[1], maps.device
    # Apple's GPUs have no float64.
    values = (maps.cpu() if maps.is_mps else maps).reshape(len(maps), count, -1)
    scores = values.double().abs() if magnitude else values.double()
    if rescale:
        peak = scores.abs().amax((1, 2), keepdim=True)
        scaled = scores / peak  # Or the squares could overflow, or vanish.
        scaled = scaled / scaled.square().mean((1, 2), keepdim=True).sqrt()
        scores = scaled.where(peak > 0, scores)
    gaps = scores - scores.amax(1, keepdim=True)
    # Through expm1, q − 1/K is exactly 0 for equal maps and keeps its sign for very faint ones.
    lead = torch.zeros_like(gaps)
    for beta in sharpness:
        terms = torch.expm1(beta * gaps)
        mean, total = terms.mean(1, keepdim=True), terms.sum(1, keepdim=True)
        lead += (terms - mean) / (count + total) / len(sharpness)
    refined = values * (1 / count + lead) * (lead > threshold)
    return refined.to(maps.dtype).to(device).view(maps.shape)


@dataclass(kw_only=True)
class VAR(RivalWrapper):
    """Refines any class-specific explainer by letting classes compete for each pixel.

    From "Now you see Me! Attribution Distributions Reveal What is Truly Important for a
    Prediction"; :func:`refine` is the formula. The base maps are computed once, for all the
    classes that any of an image's targets needs. The labels of a multi-label model compete in the
    same way, so evidence that two of them share goes to only one. A regression is refused.

    Args:
        explainer: The base method. A plain function is wrapped in ``Function``.
        classes: What each target is contrasted with.

            - ``"top"``: the ``top`` most probable classes and, if the target is one of them, the
              least probable.
            - ``"extremes"``: the most and the least probable class.
            - A list of class indices: those classes.
            - ``"given"``: the image's other targets. Only here does a map depend on which other
              targets are asked for.
            - ``"auto"``: ``"top"``, until an evaluation asks for :meth:`for_objects`.
        top: How many of the most probable classes ``"top"`` takes, k.
        preset: ``"paper"`` is the published formula. ``"code"`` follows the authors' code, and
            keeps colour channels apart when the base has them. Both depend on the scale of the
            base maps. ``"default"`` does not: it takes magnitudes, and rescales them.
        sharpness: The values of β, in place of the preset's.
        threshold: τ, in place of the preset's. An image is refused if the preset's own τ leaves
            nothing of any class.
        magnitude: Whether classes compete by |H|, in place of the preset's choice. The classes of a
            two-class model compete by H unless this is set, since their maps can be mirror images.
            So do those of RISE and TIS, since one class's probability is another's loss. Neither
            holds for a multi-label model.
        rescale: Whether an image's competing maps are divided by their shared root mean square
            before they compete. By default, only in the default preset, whose β are 0.3, 1 and 5
            with it, and 1, 5 and 100 without. The result keeps the base's units.
        chunk_size: A bound on each pass that is tighter than the base method's own.

    Example:
        >>> from lightning_xai.explainers.gradients import InputXGradient
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> var = VAR(InputXGradient(), classes="given")
        >>> maps = var(model, torch.rand(1, 3, 4, 4), [[0, 3]]).values
        >>> bool((maps[0, 0] * maps[0, 1]).any())  # No pixel goes to both classes.
        False
    """

    prefix = "var"

    classes: Literal["auto", "top", "extremes", "given"] | Sequence[int] = "auto"
    top: int = 2
    preset: Literal["default", "paper", "code"] = "default"
    sharpness: float | Sequence[float] | None = None
    threshold: float | None = None
    magnitude: bool | None = None
    rescale: bool | None = None

    tasks = CLASSIFICATION

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.explainer.class_specific:
            raise InputError(
                f"{method_name(self.explainer)} gives every class the same map, so VAR would "
                "leave nothing. Refine a class-specific method, such as GradCAM."
            )
        self._open = self.classes == "auto" and self.top == VAR.top
        if self.classes == "auto":
            self.classes = "top"
        if isinstance(self.classes, str):
            check_choice("classes", self.classes, ("top", "extremes", "given"))
        elif not _is_index_list(self.classes):
            raise InputError(
                f"classes is {self.classes!r}. Give 'top', 'extremes', 'given' or a list of class "
                "indices."
            )
        check_choice("preset", self.preset, _PRESETS)
        if self.rescale is None:
            self.rescale = self.preset == "default"
        require_positive(top=self.top, sharpness=min(self._sharpness, default=0))
        if not 0 <= self._threshold < 1:
            raise InputError(f"threshold is {self.threshold}. Give at least 0 and less than 1.")
        if self.classes != "top":
            refuse_unused(VAR, f"with classes={self.classes!r}", top=self.top)
        if not self.explainer.signed:
            cause = f"on the maps of {type(self.explainer).__name__}, which are never negative"
            refuse_unused(VAR, cause, magnitude=self.magnitude)

    @property
    def contrasts_targets(self) -> bool:
        """Whether an image's targets compete, so that it needs two or more."""
        return self.classes == "given" or super().contrasts_targets

    def check(self, model: Classifier) -> None:
        """Refuse what the base method refuses, a single label, and ``Saliency`` on one logit."""

        def refuse_one_logit(ready: Classifier, inputs: Tensor) -> None:
            if has_one_logit(ready, inputs):
                raise self._same_maps()

        super().check(model)
        size = model.image_size
        if model.task == "multilabel" and size is not None and count_classes(model, size) < 2:
            raise _single_label()
        if isinstance(self.explainer, Saliency) and model.image_size is not None:
            trial_pass(model, refuse_one_logit)

    def for_objects(self) -> "VAR":
        """Return the method for images whose targets are their objects: if open, those compete."""
        if not self._open:
            return self
        settled = copy.copy(self)
        settled.classes, settled._open = "given", False
        return settled

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) refined maps, at the base method's resolution."""
        logits = self._logits(model, images)
        if logits.shape[1] < 2:
            raise _single_label()
        wanted, contrasts = self._contrasts(logits, targets)
        unions = [sorted(set().union(*sets)) for sets in contrasts]
        width = max(map(len, unions))
        table = [union + union[:1] * (width - len(union)) for union in unions]
        maps = self._base_maps(model, images, targets, to_device(table, targets.device))

        # Only in a softmax is one class's gain another's loss.
        competing_outputs = model.task == "multiclass"
        two_classes = competing_outputs and logits.shape[1] == 2
        one_logit = two_classes and logits.any() and not logits.sum(1).any()
        if one_logit and maps.any() and torch.equal(maps[:, 0], maps[:, 1]):
            raise self._same_maps()
        mirrored = two_classes or (competing_outputs and isinstance(self.explainer, RISE | TIS))
        usual = _PRESETS[self.preset].magnitude and not mirrored
        magnitude = usual if self.magnitude is None else self.magnitude
        # Each distinct contrast of an image is refined once, with all others of the same size.
        distinct = dict.fromkeys((row, one) for row, sets in enumerate(contrasts) for one in sets)
        refined: dict[tuple[int, tuple[int, ...]], Tensor] = {}
        for size in sorted({len(classes) for _, classes in distinct}):
            alike = [(row, classes) for row, classes in distinct if len(classes) == size]
            places = [[row * width + unions[row].index(c) for c in cs] for row, cs in alike]
            competing = maps.flatten(0, 1)[to_device(places, maps.device)]
            refined |= zip(alike, self._refined(competing, magnitude), strict=True)
        chosen = [
            refined[row, classes][classes.index(target)]
            for row, sets in enumerate(contrasts)
            for classes, target in zip(sets, wanted[row], strict=True)
        ]
        return torch.stack(chosen).sum(1).unflatten(0, targets.shape)

    def _refined(self, maps: Tensor, magnitude: bool) -> Tensor:
        """Return :func:`refine` of each row of competing maps, unless the preset empties one."""
        rescale = bool(self.rescale)
        at = partial(_refine_each, maps, self._sharpness, magnitude=magnitude, rescale=rescale)
        refined = at(self._threshold)
        # A pinned copy explains randomised networks, whose maps may rightly fade.
        if self.threshold is not None or self._threshold == 0 or self._pinned_logits is not None:
            return refined
        emptied = at(0.0).flatten(1).any(1) & ~refined.flatten(1).any(1)
        if emptied.any():
            peak = float(maps[emptied].abs().max())
            remedy = "Give threshold=0" if self.rescale else "Give rescale=True, or threshold=0"
            raise InputError(
                f"VAR's preset {self.preset!r} leaves nothing of any class: the maps of "
                f"{type(self.explainer).__name__} peak at {peak:.2g}, and no "
                f"pixel's lead passes its threshold of {self._threshold}. {remedy}. With "
                f"threshold={self._threshold}, empty maps are accepted."
            )
        return refined

    def _same_maps(self) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{type(self.explainer).__name__} gives both classes of a one-logit network the same "
            "map, so VAR would leave nothing. Refine InputXGradient or GradCAM."
        )

    @property
    def _sharpness(self) -> Sequence[float]:
        if self.sharpness is None:
            rescaled = self.rescale and self.preset == "default"
            return _RESCALED_SHARPNESS if rescaled else _PRESETS[self.preset].sharpness
        return self.sharpness if isinstance(self.sharpness, Sequence) else (self.sharpness,)

    @property
    def _threshold(self) -> float:
        if self.threshold is not None:
            return self.threshold
        preset = _PRESETS[self.preset]
        return preset.threshold if self.classes in ("top", "extremes") else preset.given_threshold

    def _contrasts(
        self, logits: Tensor, targets: Tensor
    ) -> tuple[list[list[int]], list[list[tuple[int, ...]]]]:
        """Return each image's targets, and for each target the distinct classes that compete."""
        count = logits.shape[1]
        if not isinstance(self.classes, str) and max(self.classes) >= count:
            raise InputError(
                f"classes holds {max(self.classes)}, but the model has {count} classes. Give "
                f"indices from 0 to {count - 1}."
            )
        order = logits.argsort(dim=1, descending=True, stable=True)
        # The most probable classes, and then the least probable.
        ends = torch.cat([order[:, : self.top], order[:, -1:]], 1)
        wanted, rankings = (table.tolist() for table in to_host([targets, ends]))
        return wanted, [
            [self._contrast(target, row, ranking) for target in row]
            for row, ranking in zip(wanted, rankings, strict=True)
        ]

    def _contrast(self, target: int, targets: list[int], ranking: list[int]) -> tuple[int, ...]:
        rivals: Sequence[int]
        if not isinstance(self.classes, str):
            rivals = self.classes
        elif self.classes == "given":
            rivals = targets
        elif self.classes == "extremes":
            rivals = [ranking[0], ranking[-1]]
        else:
            best = ranking[:-1]
            rivals = [*best, ranking[-1]] if target in best else best
        contrast = tuple(sorted({target, *rivals}))
        if self._threshold >= 1 - 1 / len(contrast) > 0:
            raise InputError(
                f"threshold is {self._threshold}, and among {len(contrast)} classes no pixel can "
                f"lead by more than {1 - 1 / len(contrast):.3g}. Give less than that."
            )
        if len(contrast) < 2:
            raise InputError(
                f"With classes={self.classes!r}, target {target} has no other class to be "
                "contrasted with. Give at least two different classes, or use classes='top'."
            )
        return contrast

    def _base_maps(
        self, model: Classifier, images: Tensor, targets: Tensor, classes: Tensor
    ) -> Tensor:
        """Return (B, classes, channels, h, w), with one channel unless they are kept apart."""
        base = self.bounded_base(model, images)
        if _PRESETS[self.preset].by_channel and isinstance(base, ChannelExplainer):
            return base.run(base.attribute_channels, model, images, classes)
        maps = base.checked_maps(model, images, classes)
        if base.is_built_in and not base.contrasts_targets:
            # Its map of a class does not depend on the other targets, so these serve its own row.
            columns = (classes[:, None] == targets[..., None]).int().argmax(2)
            own = partial(maps.take_along_dim, columns[..., None, None], 1)
            base.cached_maps(model, images, targets, own)
        return maps[:, :, None]


def _single_label() -> UnsupportedModelError:
    return UnsupportedModelError(
        "VAR lets outputs compete, and this multi-label model has only one. Use the base method "
        "alone. If the model tells two classes apart, load it with the task multiclass."
    )


def _is_index_list(classes: object) -> bool:
    if not isinstance(classes, Sequence) or not classes:
        return False
    return all(isinstance(index, int) and index >= 0 for index in classes)
