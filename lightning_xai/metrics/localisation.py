"""Whether a map lies on the region of its class.

From "Now you see Me! Attribution Distributions Reveal What is Truly Important for a Prediction"
(VAR). That paper gives the blur's size but not its σ, and does not say which pixels count as found.
"""

from abc import abstractmethod
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from lightning_xai.core import Attribution
from lightning_xai.core.references import gaussian_blur
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.views import (
    Negatives,
    chosen,
    if_finite,
    raw_maps,
    regions,
    unit_peak,
    viewed,
)

Threshold: TypeAlias = Literal["zero", "mean"]


class RegionMetric(ImageMetric):
    """Compares the positive part of a map h, resized to the masks, with a region R.

    A map with nothing positive scores 0, and an empty region has no score.

    Args:
        blur: Whether h is first blurred by an 11×11 Gaussian with σ = 2.
        negatives: ``"keep"`` lets negative pixels cancel their neighbours in the blur, ``"clip"``
            zeroes them before it, and ``"abs"`` counts them as positive.
    """

    higher_is_better = True

    def __init__(self, blur: bool = True, negatives: Negatives = "keep", **options: Any) -> None:
        super().__init__(**options)
        self.blur = blur
        self.negatives = chosen("negatives", negatives, Negatives)

    def scores(self, attribution: Attribution, masks: Tensor) -> Scores:
        """Score maps against (B, K, H, W) masks, or against (B, 1, H, W) for all targets."""
        maps = raw_maps(attribution)
        masks = regions(masks, maps)
        values = torch.empty(maps.shape[:2], dtype=torch.float32, device=maps.device)
        # Image by image, which bounds memory and makes sums round alike in any batch.
        for index, region in enumerate(masks):
            view = viewed(unit_peak(maps[index]), self.negatives, region.shape[1:])
            if self.blur:
                view = gaussian_blur(view, 11, 2.0)
            values[index] = self._score(view.clamp(min=0).flatten(1), region.flatten(1))
        return Scores(if_finite(values.where(masks.flatten(2).any(2), torch.nan), maps))

    @abstractmethod
    def _score(self, positive: Tensor, region: Tensor) -> Tensor:
        """Return (K,) scores for (K, pixels) maps and regions."""


class RegionAttribution(RegionMetric):
    """The share of the positive attribution that lies in the region. Chance is its share of area.

    With ``blur=False`` on a grid of images, this is the score of "Towards Better Understanding
    Attribution Methods", without the floor of 1e-7 under which that paper calls a map empty.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[3.0, 1.0, -5.0]]]]), torch.tensor([[0]]))
        >>> RegionAttribution(blur=False)(attribution, torch.tensor([[[[1, 0, 0]]]]))
        tensor(0.7500)
    """

    def _score(self, positive: Tensor, region: Tensor) -> Tensor:
        return _share(positive, region)


class PointingGame(RegionMetric):
    """Whether the map's highest pixel lies in the region. Equal pixels share the credit.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[3.0, 1.0, 3.0]]]]), torch.tensor([[0]]))
        >>> PointingGame(blur=False)(attribution, torch.tensor([[[[1, 1, 0]]]]))
        tensor(0.5000)
    """

    def _score(self, positive: Tensor, region: Tensor) -> Tensor:
        return _share((positive == positive.amax(1, keepdim=True)) & (positive > 0), region)


class RegionOverlap(RegionMetric):
    """Compares the set P of pixels that a map finds with the region R.

    Args:
        threshold: With ``"zero"``, P is where h > 0, which mostly rewards exact zeros. With
            ``"mean"``, P is where h exceeds the mean of its positive part.
        blur: Whether h is first blurred by an 11×11 Gaussian with σ = 2.
        negatives: ``"keep"`` lets negative pixels cancel their neighbours in the blur, ``"clip"``
            zeroes them before it, and ``"abs"`` counts them as positive.
    """

    def __init__(
        self,
        threshold: Threshold = "zero",
        blur: bool = True,
        negatives: Negatives = "keep",
        **options: Any,
    ) -> None:
        super().__init__(blur, negatives, **options)
        self.threshold = chosen("threshold", threshold, Threshold)

    def _found(self, positive: Tensor) -> Tensor:
        if self.threshold == "zero":
            return positive > 0
        # The mean of a constant map can round to just below it.
        return positive > positive.mean(1, keepdim=True).maximum(positive.amin(1, keepdim=True))


class RegionIoU(RegionOverlap):
    """The size of the intersection of P and R over that of their union.

    Example:
        >>> attribution = Attribution(torch.ones(1, 1, 7, 7), torch.tensor([[0]]))
        >>> RegionIoU()(attribution, torch.tensor([[[[1, 0], [0, 0]]]]))
        tensor(0.2500)
    """

    def _score(self, positive: Tensor, region: Tensor) -> Tensor:
        found = self._found(positive)
        return _share(found | region, found & region)


class RegionPrecision(RegionOverlap):
    """The share of P that lies in R."""

    def _score(self, positive: Tensor, region: Tensor) -> Tensor:
        return _share(self._found(positive), region)


class RegionRecall(RegionOverlap):
    """The share of R that lies in P."""

    def _score(self, positive: Tensor, region: Tensor) -> Tensor:
        return _share(region, self._found(positive))


class RegionF1(RegionOverlap):
    """The harmonic mean of :class:`RegionPrecision` and :class:`RegionRecall`."""

    def _score(self, positive: Tensor, region: Tensor) -> Tensor:
        found = self._found(positive)
        return 2 * (found & region).sum(1) / (found.sum(1) + region.sum(1))


def _share(weights: Tensor, inside: Tensor) -> Tensor:
    total = weights.sum(1)
    return (weights * inside).sum(1) / total.where(total > 0, 1)


def region_attribution(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`RegionAttribution` with these settings."""
    return RegionAttribution(**settings).scores(attribution, masks).values


def pointing_game(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`PointingGame` with these settings."""
    return PointingGame(**settings).scores(attribution, masks).values


def region_iou(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`RegionIoU` with these settings."""
    return RegionIoU(**settings).scores(attribution, masks).values


def region_precision(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`RegionPrecision` with these settings."""
    return RegionPrecision(**settings).scores(attribution, masks).values


def region_recall(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`RegionRecall` with these settings."""
    return RegionRecall(**settings).scores(attribution, masks).values


def region_f1(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`RegionF1` with these settings."""
    return RegionF1(**settings).scores(attribution, masks).values
