"""Whether a map lies on the region of its class.

From "Now you see Me! Attribution Distributions Reveal What is Truly Important for a Prediction"
(VAR). That paper gives the blur's size but not its σ, and does not say which pixels count as found.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import torch
from torch import Tensor

from lightning_xai.core import Attribution
from lightning_xai.core.cells import cell_indices, cell_means, grid_shape
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.core.references import gaussian_blur
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.maps import (
    Negatives,
    are_finite,
    check_negatives,
    raw_maps,
    rectify_and_resize,
    regions,
    unit_peak,
)

Threshold: TypeAlias = Literal["zero", "mean"]


def region_attribution(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return (B, K) shares of the positive map inside the region. See :class:`RegionMetric`."""
    positive, region, applies = _positive(attribution, masks, **settings)
    return _share(positive, region).where(applies, torch.nan)


def pointing_game(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return (B, K) shares of the highest pixels inside the region. See :class:`RegionMetric`."""
    positive, region, applies = _positive(attribution, masks, **settings)
    peaks = (positive == positive.amax(2, keepdim=True)) & (positive > 0)
    return _share(peaks, region).where(applies, torch.nan)


def region_iou(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return (B, K) IoUs of P and R. See :class:`RegionOverlap`."""
    found, region, applies = _found(attribution, masks, **settings)
    return _share(found | region, found & region).where(applies, torch.nan)


def region_precision(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return (B, K) values of |P ∩ R| / |P|. See :class:`RegionOverlap`."""
    found, region, applies = _found(attribution, masks, **settings)
    return _share(found, region).where(applies, torch.nan)


def region_recall(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return (B, K) values of |P ∩ R| / |R|. See :class:`RegionOverlap`."""
    found, region, applies = _found(attribution, masks, **settings)
    return _share(region, found).where(applies, torch.nan)


def region_f1(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return (B, K) values of 2 |P ∩ R| / (|P| + |R|). See :class:`RegionOverlap`."""
    found, region, applies = _found(attribution, masks, **settings)
    return (2 * (found & region).sum(2) / (found.sum(2) + region.sum(2))).where(applies, torch.nan)


def region_average_precision(
    attribution: Attribution, masks: Tensor, negatives: Negatives = "keep", grid: int | None = None
) -> Tensor:
    """Return (B, K) average precisions. See :class:`RegionAveragePrecision`."""
    _check_ranking(negatives, grid)
    maps = raw_maps(attribution)
    masks = regions(masks, maps)
    if grid is None:
        view = rectify_and_resize(maps, negatives, masks.shape[2:]).flatten(2)
    else:
        shape = grid_shape(grid, masks)
        cells = cell_means(rectify_and_resize(maps, negatives), shape).flatten(2)
        view = cells[..., cell_indices(shape, masks).flatten()]
    ordered, places = view.nan_to_num().neg().contiguous().sort(2)
    inside = masks.flatten(2).expand_as(view).gather(2, places)
    # Equal pixels pass a threshold together, so each counts up to the last of them.
    found = torch.searchsorted(ordered, ordered, right=True)
    precisions = inside.cumsum(2).gather(2, found - 1) / found
    return ((precisions * inside).sum(2) / inside.sum(2)).where(are_finite(maps), torch.nan)


def _check_ranking(negatives: Negatives, grid: int | None) -> None:
    check_negatives(negatives)
    if grid is not None:
        check_int("grid", grid, 2)


def _positive(
    attribution: Attribution, masks: Tensor, blur: bool = True, negatives: Negatives = "keep"
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the positive maps and the regions as (B, K, pixels), and which maps have a score."""
    check_negatives(negatives)
    maps = raw_maps(attribution)
    masks = regions(masks, maps)
    view = rectify_and_resize(unit_peak(maps), negatives, masks.shape[2:])
    if blur:
        view = gaussian_blur(view, 11, 2.0)
    region = masks.flatten(2)
    return view.clamp(min=0).flatten(2), region, region.any(2) & are_finite(maps)


def _found(
    attribution: Attribution, masks: Tensor, threshold: Threshold = "zero", **settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """As :func:`_positive`, with the pixels that the maps find in place of their values."""
    check_choice("threshold", threshold, get_args(Threshold))
    positive, region, applies = _positive(attribution, masks, **settings)
    if threshold == "zero":
        return positive > 0, region, applies
    # The mean of a constant map can round to just below it.
    mean = positive.mean(2, keepdim=True).maximum(positive.amin(2, keepdim=True))
    return positive > mean, region, applies


def _share(weights: Tensor, inside: Tensor) -> Tensor:
    total = weights.sum(2)
    return ((weights * inside).sum(2) / total.where(total > 0, 1)).float()


class RegionMetric(ImageMetric):
    """Compares the positive part of a map h, resized to the masks, with a region R.

    A map with nothing positive scores 0, and an empty region has no score.

    Args:
        blur: Whether h is first blurred by an 11×11 Gaussian with σ = 2.
        negatives: ``"keep"`` lets negative pixels cancel their neighbours in the blur, ``"clip"``
            zeroes them before it, and ``"abs"`` counts them as positive.
    """

    higher_is_better = True
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(self, blur: bool = True, negatives: Negatives = "keep", **options: Any) -> None:
        super().__init__(**options)
        check_negatives(negatives)
        self.blur, self.negatives = blur, negatives

    def scores(self, attribution: Attribution, masks: Tensor) -> Scores:
        """Score maps against (B, K, H, W) masks, or against (B, 1, H, W) for all targets."""
        return Scores(type(self)._function(attribution, masks, **self._settings()))

    def _settings(self) -> dict[str, Any]:
        return {"blur": self.blur, "negatives": self.negatives}


class RegionAttribution(RegionMetric):
    """The share of the positive attribution that lies in the region. Chance is its share of area.

    With ``blur=False`` on a grid of images, this is the score of "Towards Better Understanding
    Attribution Methods", without the floor of 1e-7 under which that paper calls a map empty.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[3.0, 1.0, -5.0]]]]), torch.tensor([[0]]))
        >>> RegionAttribution(blur=False)(attribution, torch.tensor([[[[1, 0, 0]]]]))
        tensor(0.7500)
    """

    description = "The share of positive attribution that lies on the object."
    _function = region_attribution


class PointingGame(RegionMetric):
    """Whether the map's highest pixel lies in the region. Equal pixels share the credit.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[3.0, 1.0, 3.0]]]]), torch.tensor([[0]]))
        >>> PointingGame(blur=False)(attribution, torch.tensor([[[[1, 1, 0]]]]))
        tensor(0.5000)
    """

    description = "How often the map’s peak lies on the object."
    _function = pointing_game


class RegionAveragePrecision(ImageMetric):
    """The average precision with which a map's pixels, highest first, find the region.

    It reads only their order, so it needs no threshold, and a method gains nothing from knowing how
    large objects are. Chance is about the region's share of the area. An empty region has no score.

    Args:
        negatives: As for :class:`Deletion`.
        grid: Rank the cells of a grid with this many along each side, by their means. Without it,
            a smooth map beats a speckled one that lies just as well on the region.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[3.0, 2.0, 1.0]]]]), torch.tensor([[0]]))
        >>> RegionAveragePrecision()(attribution, torch.tensor([[[[1, 0, 1]]]]))
        tensor(0.8333)
    """

    description = "How well the map ranks the object’s pixels first, at every threshold."
    higher_is_better = True

    def __init__(
        self, negatives: Negatives = "keep", grid: int | None = None, **options: Any
    ) -> None:
        super().__init__(**options)
        _check_ranking(negatives, grid)
        self.negatives, self.grid = negatives, grid

    def scores(self, attribution: Attribution, masks: Tensor) -> Scores:
        """Score maps against (B, K, H, W) masks, or against (B, 1, H, W) for all targets."""
        return Scores(region_average_precision(attribution, masks, self.negatives, self.grid))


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
        check_choice("threshold", threshold, get_args(Threshold))
        self.threshold = threshold

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"threshold": self.threshold}


class RegionIoU(RegionOverlap):
    """The size of the intersection of P and R over that of their union.

    Example:
        >>> attribution = Attribution(torch.ones(1, 1, 7, 7), torch.tensor([[0]]))
        >>> RegionIoU()(attribution, torch.tensor([[[[1, 0], [0, 0]]]]))
        tensor(0.2500)
    """

    description = "The overlap of the object with the pixels that the map finds, over their union."
    _function = region_iou


class RegionPrecision(RegionOverlap):
    """The share of P that lies in R."""

    description = "The share of the pixels that the map finds that lie on the object."
    _function = region_precision


class RegionRecall(RegionOverlap):
    """The share of R that lies in P."""

    description = "The share of the object that the map finds."
    _function = region_recall


class RegionF1(RegionOverlap):
    """The harmonic mean of :class:`RegionPrecision` and :class:`RegionRecall`."""

    description = "The harmonic mean of precision and recall, for the pixels that the map finds."
    _function = region_f1
