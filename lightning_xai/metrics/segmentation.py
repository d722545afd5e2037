"""Agreement between importance and segmentation masks.

From "What is Important? Internal Interpretability of Models Processing Data with Inherent
Structure", section 4.1. Both metrics compare importance a, on a grid of patches, with the share m
of foreground in each patch.
"""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import Attribution, InputError
from lightning_xai.metrics.base import Scores
from lightning_xai.metrics.patches import PatchMetric, patch_means
from lightning_xai.metrics.views import if_finite, raw_maps, regions


def segmentation_difference(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`SegmentationDifference` with these settings."""
    return SegmentationDifference(**settings).scores(attribution, masks).values


def macro_iou(attribution: Attribution, masks: Tensor, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`MacroIoU` with these settings."""
    return MacroIoU(**settings).scores(attribution, masks).values


class MaskAgreement(PatchMetric):
    """Compares a with m. With a ``patch_size``, an image whose mask is empty has no score."""

    def scores(self, attribution: Attribution, masks: Tensor) -> Scores:
        """Score maps against (B, K, H, W) masks, or against (B, 1, H, W) for all targets."""
        maps = raw_maps(attribution)
        masks = regions(masks, maps)
        importance = self.importance(attribution, masks.shape[2:])
        values = self._score(importance, _foreground_share(masks, importance))
        if self.patch_size is not None:
            values = values.where(masks.flatten(2).any(2), torch.nan)
        return Scores(if_finite(values, maps))

    @abstractmethod
    def _score(self, importance: Tensor, foreground: Tensor) -> Tensor: ...


class SegmentationDifference(MaskAgreement):
    """The difference d = mean |m − a|, the paper's equation 1.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[1.0, 0.5]]]]), torch.tensor([[0]]))
        >>> SegmentationDifference()(attribution=attribution, masks=torch.ones(1, 1, 4, 8))
        tensor(0.2500)
    """

    higher_is_better = False

    def _score(self, importance: Tensor, foreground: Tensor) -> Tensor:
        return (foreground - importance).abs().mean((2, 3))


class MacroIoU(MaskAgreement):
    """The IoU of a > 0.5 with m > 0.5, averaged over foreground and background.

    Where neither the map nor the mask has any foreground (or any background), that IoU is 0/0 and
    the other one is the score.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[1.0, 0.2]]]]), torch.tensor([[0]]))
        >>> MacroIoU()(attribution=attribution, masks=torch.ones(1, 1, 4, 8))
        tensor(0.2500)
    """

    higher_is_better = True

    def _score(self, importance: Tensor, foreground: Tensor) -> Tensor:
        found, true = importance > 0.5, foreground > 0.5
        sides = [(found, true), (~found, ~true)]
        ious = [(a & m).sum((2, 3)) / (a | m).sum((2, 3)) for a, m in sides]
        return torch.stack(ious).nanmean(0)


def _foreground_share(masks: Tensor, importance: Tensor) -> Tensor:
    (rows, columns), (height, width) = importance.shape[2:], masks.shape[2:]
    if height % rows or width % columns:
        raise InputError(
            f"A {rows}×{columns} map does not divide {height}×{width} masks into whole patches. "
            "Give a patch_size, or resize the map with attribution.resized."
        )
    return patch_means(masks.float(), (rows, columns))
