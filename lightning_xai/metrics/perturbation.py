"""Positive and negative perturbation: the prediction as the highest or the lowest pixels go.

From "Transformer Interpretability Beyond Attention Visualization", with the variant of "Vision
DiffMask: Faithful Interpretation of Vision Transformers with Differentiable Patch Masking".
"""

from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, InputError
from lightning_xai.core.checks import check_classes
from lightning_xai.core.references import Reference
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.probe import Probe, probe_maps
from lightning_xai.metrics.views import Negatives, chosen, raw_maps, whole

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


class Perturbation(ImageMetric):
    """The area under a reading of the prediction, over the share of pixels removed.

    Args:
        reading: What is read from each perturbed image.

            - ``"accuracy"``: whether the top class is the image's label, whichever class the map
              explains. Only this reading needs ``labels``.
            - ``"probability"``: of the target. DiffMask's code calls it accuracy.
            - ``"kl"``: KL(clean ‖ perturbed) over all classes, in nats.
            - ``"nll"``: −log of the target's probability. DiffMask's code calls it KL.
        protocol: ``"chefer"`` blackens 0, 10 … 90% of the pixels and gives 100 times the area, so
            that a constant accuracy a scores 90a. ``"diffmask"`` fills with noise, goes to 100%
            in 28 steps, and gives the plain area.
        reference: What stands in for a removed pixel, in place of the protocol's choice.
        negatives: ``"keep"`` ranks negative pixels lowest, ``"clip"`` ties them with 0, and
            ``"abs"`` ranks by magnitude.
        seed: Combined with each image's pixels, to order equal pixels and to draw noise.
        chunk_size: The most images in one pass through the model.
    """

    _highest_first: ClassVar[bool]

    def __init__(
        self,
        reading: Reading = "accuracy",
        protocol: PerturbationProtocol = "chefer",
        reference: Reference | None = None,
        negatives: Negatives = "keep",
        seed: int = 0,
        chunk_size: int = 16,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.reading = chosen("reading", reading, Reading)
        self.protocol = chosen("protocol", protocol, PerturbationProtocol)
        self.reference = chosen("reference", reference or _PRESETS[protocol].reference, Reference)
        self.negatives = chosen("negatives", negatives, Negatives)
        self.seed = seed
        self.chunk_size = whole("chunk_size", chunk_size)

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
        shares, _, scale = _PRESETS[self.protocol]
        if self.reading == "accuracy":
            _check_labels(labels, len(raw_maps(attribution)))

        def measure(probe: Probe, values: Tensor, target: int, index: int) -> Tensor:
            ranks = probe.ranks(values, self.negatives, self.seed)
            reference = probe.reference(self.reference, self.seed)
            if self._highest_first:
                logs = probe.blends(ranks, reference, probe.image, shares)
            else:
                logs = probe.blends(ranks, probe.image, reference, [1 - s for s in shares])
            return self._read(logs, target, None if labels is None else labels[index])

        curves = probe_maps(model, images, attribution, self.chunk_size, len(shares), measure)
        points = curves.new_tensor([float(share) for share in shares])
        return Scores(torch.trapezoid(curves, dx=float(scale * shares[1])), curves, points)

    def _read(self, logs: Tensor, target: int, label: Tensor | None) -> Tensor:
        """Return the curve of (P, C) log-probabilities, whose first row is the clean image's."""
        if self.reading == "accuracy":
            assert label is not None
            check_classes("Label", label[None], logs.shape[1])
            return (logs.argmax(1) == int(label)).float().where(~logs.isnan().any(1), torch.nan)
        if self.reading == "kl":
            clean = logs[0].exp()
            return (clean * (logs[0] - logs)).where(clean != 0, 0).sum(1).clamp(min=0)
        return logs[:, target].exp() if self.reading == "probability" else -logs[:, target]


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

    _highest_first = True


class NegativePerturbation(Perturbation):
    """Removes the lowest pixels first. Higher accuracy or probability, or lower KL, is better."""

    _highest_first = False


def positive_perturbation(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return the (B, K) values of :class:`PositivePerturbation` with these settings."""
    return PositivePerturbation(**settings).scores(model, images, attribution, labels).values


def negative_perturbation(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return the (B, K) values of :class:`NegativePerturbation` with these settings."""
    return NegativePerturbation(**settings).scores(model, images, attribution, labels).values


def _check_labels(labels: Tensor | None, count: int) -> None:
    if not isinstance(labels, Tensor) or labels.shape != (count,) or labels.is_floating_point():
        found = f"{labels.dtype} {tuple(labels.shape)}" if isinstance(labels, Tensor) else labels
        raise InputError(
            f"Got {found} as labels. Accuracy needs a tensor of class indices of shape ({count},). "
            "Without labels, use reading='probability'."
        )
