"""Metrics of an importance a in [0, 1] for each patch, as which any explainer's map can be read.

From "What is Important? Internal Interpretability of Models Processing Data with Inherent
Structure", section 4.1. Two of them compare a with the share m of foreground in each patch.
"""

import copy
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer, InputError
from lightning_xai.core.errors import check_int
from lightning_xai.metrics.base import ImageMean, ImageMetric, Scores, unit_values
from lightning_xai.metrics.maps import (
    Negatives,
    are_finite,
    check_negatives,
    if_finite,
    maps_to_pool,
    raw_maps,
    rectify_and_resize,
    regions,
    unit_peak,
)

PatchSize: TypeAlias = int | Literal["auto"] | None

_LEAST_GRID = 7


def segmentation_difference(
    attribution: Attribution,
    masks: Tensor,
    patch_size: PatchSize = None,
    negatives: Negatives = "keep",
) -> Tensor:
    """Return (B, K) values of mean |m − a|. :class:`PatchMetric` describes the settings."""
    importance, foreground, applies = _beside_masks(attribution, masks, patch_size, negatives)
    return (foreground - importance).abs().mean((2, 3)).where(applies, torch.nan)


def macro_iou(
    attribution: Attribution,
    masks: Tensor,
    patch_size: PatchSize = None,
    negatives: Negatives = "keep",
) -> Tensor:
    """Return (B, K) IoUs of a > 0.5 with m > 0.5, averaged over foreground and background."""
    importance, foreground, applies = _beside_masks(attribution, masks, patch_size, negatives)
    found, true = importance > 0.5, foreground > 0.5
    sides = [(found, true), (~found, ~true)]
    ious = [(a & m).sum((2, 3)) / (a | m).sum((2, 3)) for a, m in sides]
    return torch.stack(ious).nanmean(0).where(applies, torch.nan)


def sparsity(
    attribution: Attribution,
    images: Tensor | None = None,
    patch_size: PatchSize = None,
    negatives: Negatives = "keep",
) -> Tensor:
    """Return (B, K) mean importances. A ``patch_size`` needs the images too, for their size."""
    maps = raw_maps(attribution, images)
    if images is None and _side(patch_size):
        raise InputError(
            f"patch_size is {patch_size} pixels, and a map does not tell the size of its image. "
            "Pass images too."
        )
    size = (maps if images is None else images).shape[2:]
    return if_finite(patch_importance(attribution, size, patch_size, negatives).mean((2, 3)), maps)


def reproducibility(attributions: Sequence[Attribution]) -> Tensor:
    """Return the standard deviation across runs, averaged over patches, as (B, K).

    This is the paper's equation 3. It leaves the estimator open; this one divides by runs − 1.

    Args:
        attributions: From each run, maps in [0, 1] of the same images in the same order.
    """
    shapes = [tuple(attribution.values.shape) for attribution in attributions]
    if len(shapes) < 2 or len(set(shapes)) > 1:
        raise InputError(
            f"Got maps of shapes {shapes}. Reproducibility needs two or more runs, with the same "
            "images and patch size."
        )
    return torch.stack([unit_values(run) for run in attributions]).std(0).mean((2, 3))


def patch_importance(
    attribution: Attribution, size: Sequence[int], patch_size: PatchSize, negatives: Negatives
) -> Tensor:
    """Return (B, K, rows, columns) float32 importance for images of (H, W)."""
    check_negatives(negatives)
    if (side := _side(patch_size)) is None:
        _require_plain_reading(negatives)
        return unit_values(attribution)
    grid = _grid(size, side)
    maps = maps_to_pool(attribution, grid)
    # A map whose cells make whole patches needs no resizing, which would blur it.
    fits = not (maps.shape[2] % grid[0] or maps.shape[3] % grid[1])
    if not maps.numel():
        return maps.new_zeros(*maps.shape[:2], *grid).float()
    view = rectify_and_resize(unit_peak(maps), negatives, None if fits else tuple(size))
    return unit_peak(patch_means(view, grid).clamp(min=0)).float()


def patch_means(values: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the (B, K, rows, columns) means of (B, K, H, W) values that the grid divides."""
    (rows, columns), (height, width) = grid, values.shape[2:]
    patches = values.unflatten(3, (columns, width // columns))
    return patches.unflatten(2, (rows, height // rows)).mean((3, 5))


def _beside_masks(
    attribution: Attribution, masks: Tensor, patch_size: PatchSize, negatives: Negatives
) -> tuple[Tensor, Tensor, Tensor]:
    """Return a and m, and which maps have a score. With a patch size, an empty mask gives none."""
    maps = raw_maps(attribution)
    masks = regions(masks, maps)
    importance = patch_importance(attribution, masks.shape[2:], patch_size, negatives)
    (rows, columns), (height, width) = importance.shape[2:], masks.shape[2:]
    if height % rows or width % columns:
        raise InputError(
            f"A {rows}×{columns} map does not divide {height}×{width} masks into whole patches. "
            "Give a patch_size, or resize the map with attribution.resized."
        )
    applies = are_finite(maps)
    if _side(patch_size):
        applies = applies & masks.flatten(2).any(2)
    return importance, patch_means(masks.float(), (rows, columns)), applies


def _side(patch_size: PatchSize) -> int | None:
    if patch_size is None or patch_size == "auto":
        return None
    check_int("patch_size", patch_size)
    return patch_size


def _require_plain_reading(negatives: Negatives) -> None:
    if negatives != "keep":
        raise InputError(
            f"negatives is {negatives!r}, but without a patch_size a map is read as it is. Give a "
            "patch_size too."
        )


def _grid(size: Sequence[int], patch_size: int) -> tuple[int, int]:
    height, width = size
    if height % patch_size or width % patch_size:
        raise InputError(
            f"patch_size is {patch_size}, which does not divide {height}×{width} images into whole "
            "patches. Give a size that divides both sides."
        )
    return height // patch_size, width // patch_size


class PatchMetric(ImageMetric):
    """A metric of an importance a in [0, 1] for each patch.

    Args:
        patch_size: The side of a patch in pixels. The map is averaged over each patch, clipped at
            0 and divided by its maximum; an empty map stays 0. With ``None``, the map is read as it
            is, on its own grid, and must lie in [0, 1]. ``"auto"`` is the same until
            :meth:`for_images` settles a size, as every evaluation does.
        negatives: With a ``patch_size``, ``"keep"`` lets negative pixels cancel others in their
            patch, ``"clip"`` zeroes them first, and ``"abs"`` counts them as positive.
    """

    def __init__(
        self,
        patch_size: PatchSize = "auto",
        negatives: Negatives = "keep",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._open = patch_size == "auto"
        check_negatives(negatives)
        self.patch_size, self.negatives = _side(patch_size), negatives
        if patch_size is None:
            _require_plain_reading(negatives)

    def for_images(self, side: int) -> Self:
        """Return the metric with a patch size: if open, the largest that gives 7×7 or more.

        Maps of several methods have no scale or grid in common until they are pooled.

        Example:
            >>> from lightning_xai.metrics import MacroIoU
            >>> MacroIoU().for_images(224).patch_size, MacroIoU(16).for_images(224).patch_size
            (32, 16)
        """
        if not self._open:
            return self
        settled = copy.deepcopy(self)
        sizes = range(1, max(side // _LEAST_GRID, 1) + 1)
        settled.patch_size, settled._open = max(s for s in sizes if side % s == 0), False
        return settled

    def check(self, model: Classifier, explainer: Explainer) -> None:
        """Refuse signed maps without a patch size, and patches that do not tile the image."""
        if self.patch_size is None and explainer.signed:
            raise InputError(
                f"{type(self).__name__} reads maps in [0, 1], and those of "
                f"{type(explainer).__name__} are signed. Give it a patch_size, such as 16."
            )
        if self.patch_size is not None and model.image_size is not None:
            _grid(model.image_size, self.patch_size)


class SegmentationDifference(PatchMetric):
    """The difference d = mean |m − a|, the paper's equation 1.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[1.0, 0.5]]]]), torch.tensor([[0]]))
        >>> SegmentationDifference()(attribution=attribution, masks=torch.ones(1, 1, 4, 8))
        tensor(0.2500)
    """

    description = "The mean gap between the map and the mask, by patch."
    higher_is_better = False

    def scores(self, attribution: Attribution, masks: Tensor) -> Scores:
        """Score maps against (B, K, H, W) masks, or against (B, 1, H, W) for all targets."""
        return Scores(segmentation_difference(attribution, masks, self.patch_size, self.negatives))


class MacroIoU(PatchMetric):
    """The IoU of a > 0.5 with m > 0.5, averaged over foreground and background.

    Where neither the map nor the mask has any foreground (or any background), that IoU is 0/0 and
    the other one is the score.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[1.0, 0.2]]]]), torch.tensor([[0]]))
        >>> MacroIoU()(attribution=attribution, masks=torch.ones(1, 1, 4, 8))
        tensor(0.2500)
    """

    description = "The overlap of map and mask, averaged over object and background."
    higher_is_better = True

    def scores(self, attribution: Attribution, masks: Tensor) -> Scores:
        """Score maps against (B, K, H, W) masks, or against (B, 1, H, W) for all targets."""
        return Scores(macro_iou(attribution, masks, self.patch_size, self.negatives))


class Sparsity(PatchMetric):
    """The mean importance, the paper's equation 2. Lower is sparser.

    Example:
        >>> Sparsity()(Attribution(torch.tensor([[[[1.0, 0.5]]]]), torch.tensor([[0]])))
        tensor(0.7500)
    """

    description = "The mean importance of a patch. A sparse map marks little."
    higher_is_better = False

    def scores(self, attribution: Attribution, images: Tensor | None = None) -> Scores:
        """Score maps. A ``patch_size`` needs the images too, for their size."""
        return Scores(sparsity(attribution, images, self.patch_size, self.negatives))


class Reproducibility(ImageMean):
    """The mean of :func:`reproducibility` over images.

    Example:
        >>> maps = [torch.full((1, 1, 2, 2), value) for value in (0.1, 0.2, 0.3)]
        >>> Reproducibility()([Attribution(values, torch.tensor([[0]])) for values in maps])
        tensor(0.1000)
    """

    description = "The mean standard deviation of a patch’s importance over seeds."
    higher_is_better = False

    def update(self, attributions: Sequence[Attribution]) -> None:
        """Add one batch of images, as each run explains it."""
        self.add(reproducibility(attributions))
