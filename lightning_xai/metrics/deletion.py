"""Deletion and insertion: the target's probability as its pixels go or come, best first.

From "RISE: Randomized Input Sampling for Explanation of Black-box Models". The default protocol is
that of "Learn to Rank: Visual Attribution by Learning Importance Ranking" (AHA).
"""

from abc import abstractmethod
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier
from lightning_xai.core.references import Reference
from lightning_xai.core.unused import refuse_unused
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.probe import Keyed, Probe, probe_maps
from lightning_xai.metrics.views import Negatives, chosen, whole

DeletionProtocol: TypeAlias = Literal["aha", "rise"]


class _Preset(NamedTuple):
    points: int
    deletion: Reference
    insertion: Reference


_PRESETS = {
    "aha": _Preset(21, "imagenet_mean", "imagenet_mean"),
    "rise": _Preset(225, "model_mean", "rise_blur"),
}


class ProbabilityCurve(ImageMetric):
    """The area under a curve of the target's probability, over shares of pixels from 0 to 1.

    Args:
        protocol: ``"aha"`` has 21 points and ImageNet's mean colour as the reference. ``"rise"``
            has 225 points, deletes to the model's mean colour and inserts onto a blur.
        reference: What stands in for a missing pixel, in place of the protocol's choice.
        points: The number of evenly spaced shares, both ends included, in place of the protocol's.
        negatives: ``"keep"`` ranks negative pixels last, ``"clip"`` ties them with 0, and
            ``"abs"`` ranks by magnitude.
        seed: Combined with each image's pixels, to order equal pixels and to draw noise.
        chunk_size: The most images in one pass through the model.
    """

    def __init__(
        self,
        protocol: DeletionProtocol = "aha",
        reference: Reference | None = None,
        points: int | None = None,
        negatives: Negatives = "keep",
        seed: int = 0,
        chunk_size: int = 16,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.protocol = chosen("protocol", protocol, DeletionProtocol)
        if reference is not None and points is not None:
            refuse_unused(ProbabilityCurve, "beside a reference and points", protocol=protocol)
        self.reference = None if reference is None else chosen("reference", reference, Reference)
        self.points = _PRESETS[protocol].points if points is None else whole("points", points, 2)
        self.negatives = chosen("negatives", negatives, Negatives)
        self.seed = seed
        self.chunk_size = whole("chunk_size", chunk_size)

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return the areas, with their curves over the share of pixels deleted or inserted."""

        def measure(probe: Probe, values: Tensor, target: int, _: int) -> Tensor:
            return self._curve(probe, probe.ranks(values, self.negatives, self.seed), target)

        curves = probe_maps(model, images, attribution, self.chunk_size, self.points, measure)
        points = torch.linspace(0, 1, self.points, device=curves.device)
        return Scores(torch.trapezoid(curves, dx=1 / (self.points - 1)), curves, points)

    @abstractmethod
    def _curve(self, probe: Probe, ranks: Keyed, target: int) -> Tensor: ...

    def _deleted(self, probe: Probe, ranks: Keyed, target: int) -> Tensor:
        reference = probe.reference(self.reference or _PRESETS[self.protocol].deletion, self.seed)
        return probe.blends(ranks, reference, probe.image, self._shares)[:, target].exp()

    def _inserted(self, probe: Probe, ranks: Keyed, target: int) -> Tensor:
        reference = probe.reference(self.reference or _PRESETS[self.protocol].insertion, self.seed)
        return probe.blends(ranks, probe.image, reference, self._shares)[:, target].exp()

    @property
    def _shares(self) -> list[Fraction]:
        return [Fraction(step, self.points - 1) for step in range(self.points)]


class Deletion(ProbabilityCurve):
    """The area under the probability as the highest pixels are replaced by the reference.

    Scattered maps get low scores by making artefacts, so read it beside :class:`Insertion`.

    Example:
        >>> from lightning_xai.explainers import InputXGradient
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images = torch.rand(2, 3, 4, 4)
        >>> Deletion().scores(model, images, InputXGradient()(model, images)).curves.shape
        torch.Size([2, 1, 21])
    """

    higher_is_better = False

    def _curve(self, probe: Probe, ranks: Keyed, target: int) -> Tensor:
        return self._deleted(probe, ranks, target)


class Insertion(ProbabilityCurve):
    """The area under the probability as the highest pixels are restored onto the reference."""

    higher_is_better = True

    def _curve(self, probe: Probe, ranks: Keyed, target: int) -> Tensor:
        return self._inserted(probe, ranks, target)


class InsertionMinusDeletion(ProbabilityCurve):
    """:class:`Insertion` less :class:`Deletion`. With one reference, a random map expects 0."""

    higher_is_better = True

    def _curve(self, probe: Probe, ranks: Keyed, target: int) -> Tensor:
        return self._inserted(probe, ranks, target) - self._deleted(probe, ranks, target)


def deletion(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) values of :class:`Deletion` with these settings."""
    return Deletion(**settings).scores(model, images, attribution).values


def insertion(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) values of :class:`Insertion` with these settings."""
    return Insertion(**settings).scores(model, images, attribution).values


def insertion_minus_deletion(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) values of :class:`InsertionMinusDeletion` with these settings."""
    return InsertionMinusDeletion(**settings).scores(model, images, attribution).values
