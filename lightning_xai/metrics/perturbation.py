"""Positive and negative perturbation: the prediction as the highest or the lowest pixels go.

From "Transformer Interpretability Beyond Attention Visualization", with the variant of "Vision
DiffMask: Faithful Interpretation of Vision Transformers with Differentiable Patch Masking".
"""

from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, InputError, ModelRunner
from lightning_xai.core.cells import Upsampling
from lightning_xai.core.checks import check_classes
from lightning_xai.core.errors import check_choice
from lightning_xai.core.explainer import class_count
from lightning_xai.core.hardware import to_device
from lightning_xai.core.references import REFERENCES, Reference
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.tasks import CLASSIFICATION, THRESHOLD
from lightning_xai.metrics.base import Scores
from lightning_xai.metrics.maps import Negatives, Ranking, raw_maps
from lightning_xai.metrics.perturbed_forward import (
    PerturbationMetric,
    PerturbedForward,
    Queued,
    measure,
)

Reading: TypeAlias = Literal["accuracy", "probability", "kl", "nll"]
PerturbationProtocol: TypeAlias = Literal["chefer", "diffmask"]


class _Preset(NamedTuple):
    shares: list[Fraction]
    reference: Reference
    scale: int


_PRESETS = {
    "chefer": _Preset([Fraction(step, 10) for step in range(10)], "black", 100),
    "diffmask": _Preset([Fraction(step, 28) for step in range(29)], "noise", 1),
}


def positive_perturbation(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return (B, K) areas as the highest pixels go. :class:`Perturbation` lists the settings."""
    return PositivePerturbation(**settings).scores(model, images, attribution, labels).values


def negative_perturbation(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return (B, K) areas as the lowest pixels go. :class:`Perturbation` lists the settings."""
    return NegativePerturbation(**settings).scores(model, images, attribution, labels).values


class Perturbation(PerturbationMetric):
    """The area under a reading of the prediction, over the share of pixels removed.

    Args:
        reading: What is read from each perturbed image.

            - ``"accuracy"``: whether the top class is the image's label, whichever class the map
              explains. With (B, C) labels of a multi-label model, whether the target is rightly
              found present or absent, at a probability of 0.5. Only this reading needs ``labels``.
            - ``"probability"``: of the target. DiffMask's code calls it accuracy.
            - ``"kl"``: KL(clean ‖ perturbed) in nats, over all classes or summed over all labels.
            - ``"nll"``: −log of the target's probability. DiffMask's code calls it KL.
        protocol: ``"chefer"`` blackens 0, 10 … 90% of the pixels and gives 100 times the area. If
            accuracy stayed at 80% throughout, the score would be 72. ``"diffmask"`` fills with
            noise, goes to 100% in 28 steps, and gives the plain area.
        reference: What stands in for a removed pixel, in place of the protocol's choice.
        negatives: ``"keep"`` ranks negative pixels lowest, ``"clip"`` ties them with 0, and
            ``"abs"`` ranks by magnitude.
        seed: Combined with each image's pixels, to order equal pixels and to draw noise.
        chunk_size: A tighter bound on each pass than the ``ModelRunner``'s batch size.
        grid: Rank the cells of a grid with this many along each side, by their means. Then maps of
            any resolution are on equal terms. By default, pixels are ranked.
        upsampling: How a coarse map is enlarged: ``"bilinear"``, or ``"nearest"`` for flat cells.
    """

    tasks = CLASSIFICATION
    _highest_first: ClassVar[bool]

    def __init__(
        self,
        reading: Reading = "accuracy",
        protocol: PerturbationProtocol = "chefer",
        reference: Reference | None = None,
        negatives: Negatives = "keep",
        seed: int = 0,
        chunk_size: int | None = None,
        grid: int | None = None,
        upsampling: Upsampling = "bilinear",
        **options: Any,
    ) -> None:
        super().__init__(chunk_size, **options)
        check_choice("reading", reading, get_args(Reading))
        check_choice("protocol", protocol, get_args(PerturbationProtocol))
        if reference is not None:
            check_choice("reference", reference, REFERENCES)
        self._ranking = Ranking(negatives, seed, grid, upsampling)
        self.reading, self.protocol = reading, protocol
        self.reference = reference or _PRESETS[protocol].reference
        self.negatives, self.seed, self.grid, self.upsampling = negatives, seed, grid, upsampling

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        """Removing the highest pixels should do harm, and removing the lowest should not."""
        return (self.reading in ("kl", "nll")) == self._highest_first

    @property
    def required(self) -> tuple[str, ...]:
        """Only accuracy needs the labels."""
        return ("labels",) if self.reading == "accuracy" else ()

    def scores(
        self,
        model: Classifier,
        images: Tensor,
        attribution: Attribution,
        labels: Tensor | None = None,
    ) -> Scores:
        """Return the areas, with their curves over the share of pixels removed."""
        reading = self.reading
        if reading == "accuracy":
            remedy = "use reading='probability'"
            check_labels(labels, len(raw_maps(attribution)), "Accuracy", remedy)
        by_label = reading == "accuracy" and labels is not None and labels.ndim == 2
        request = partial(self._readings, "probability" if by_label else reading)
        curves = measure(request, model, images, attribution, self.chunk_size)
        if reading == "accuracy" and labels is not None:
            if not ModelRunner.of(model).owns(labels):
                with frozen_eval(model, images.shape[2:]) as ready:
                    _check_fit(labels, ready, class_count(ready, images))
            truth = to_device(labels, curves.device)
            if by_label:
                present = truth.gather(1, attribution.targets.to(truth.device))[..., None]
                right = (
                    ((curves >= THRESHOLD) == present).float().where(~present.isnan(), torch.nan)
                )
            else:
                right = (curves == truth[:, None, None]).float()
            curves = right.where(~curves.isnan(), torch.nan)
        shares, _, scale = _PRESETS[self.protocol]
        points = to_device([float(share) for share in shares], curves.device, curves.dtype)
        return Scores(torch.trapezoid(curves, dx=float(scale * shares[1])), curves, points)

    def request(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue the readings of one batch."""
        return self._readings(self.reading, forward)

    def _readings(self, reading: Reading, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue the (B, K, P) readings. For accuracy they are the top classes."""
        Perturbation.check_task(forward.model.task)
        removed = _PRESETS[self.protocol].shares
        shares = removed if self._highest_first else [1 - share for share in removed]
        queued = forward.blends(shares, not self._highest_first, self.reference, self._ranking)

        def read() -> Tensor:
            log_probability, top_class, divergence = queued()
            if reading in ("accuracy", "kl"):
                return top_class if reading == "accuracy" else divergence
            return log_probability.exp() if reading == "probability" else -log_probability

        return read


class PositivePerturbation(Perturbation):
    """Removes the highest pixels first. Lower accuracy or probability, or higher KL, is better.

    Example:
        >>> from lightning_xai.explainers import InputXGradient
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images = torch.rand(2, 3, 4, 4)
        >>> metric = PositivePerturbation("kl")
        >>> metric.scores(model, images, InputXGradient()(model, images)).points[-3:]
        tensor([0.7000, 0.8000, 0.9000])
        >>> metric.higher_is_better
        True
    """

    description = "How the prediction fares as the most important pixels go. It should suffer."
    curve_axes = ("share of pixels removed", "mean score")
    _highest_first = True


class NegativePerturbation(Perturbation):
    """Removes the lowest pixels first. Higher accuracy or probability, or lower KL, is better."""

    description = "How the prediction fares as the least important pixels go. It should hold."
    curve_axes = ("share of pixels removed", "mean score")
    _highest_first = False


def check_labels(labels: Tensor | None, count: int, subject: str, remedy: str) -> None:
    """Refuse anything but a class index, or a row of floats, for each of ``count`` images."""
    if not (
        isinstance(labels, Tensor)
        and labels.ndim == (2 if labels.is_floating_point() else 1)
        and len(labels) == count
    ):
        found = f"{labels.dtype} {tuple(labels.shape)}" if isinstance(labels, Tensor) else labels
        raise InputError(
            f"Got {found} as labels. {subject} needs a tensor of class indices of shape "
            f"({count},), or floats of shape ({count}, C) for a multi-label model. Without labels, "
            f"{remedy}."
        )


def _check_fit(labels: Tensor, model: Classifier, classes: int) -> None:
    if labels.ndim == 1:
        check_classes("Label", labels, classes)
    elif model.task != "multilabel" or labels.shape[1] != classes:
        raise InputError(
            f"Got rows of {labels.shape[1]} labels for a {model.task} model of {classes} classes. "
            "Give one class index for each image, or a multi-label model with an output for each."
        )
