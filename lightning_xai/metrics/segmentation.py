"""Agreement between importance and segmentation masks.

From "What is Important? Internal Interpretability of Models Processing Data with Inherent
Structure", section 4.1. Both metrics compare a map a, on its own grid, with the share m of
foreground in each of its cells.
"""

import torch
from torch import Tensor

from lightning_xai.core import Attribution, InputError
from lightning_xai.metrics.base import ImageMean, unit_values


def segmentation_difference(attribution: Attribution, masks: Tensor) -> Tensor:
    """Return d = mean |m − a| (equation 1) for each image and target, as (B, K).

    Args:
        attribution: Maps in [0, 1].
        masks: (B, K, H, W), or (B, 1, H, W) for all targets; true or 1 on the foreground.
    """
    values = unit_values(attribution)
    return (_foreground_share(masks, values) - values).abs().mean((2, 3))


def macro_iou(attribution: Attribution, masks: Tensor) -> Tensor:
    """Return the IoU of a > 0.5 with m > 0.5, averaged over foreground and background, as (B, K).

    Where neither the map nor the mask has any foreground (or any background), that IoU is 0/0 and
    the other one is the score.

    Args:
        attribution: Maps in [0, 1].
        masks: (B, K, H, W), or (B, 1, H, W) for all targets; true or 1 on the foreground.
    """
    values = unit_values(attribution)
    found, true = values > 0.5, _foreground_share(masks, values) > 0.5
    sides = [(found, true), (~found, ~true)]
    return torch.stack([(a & m).sum((2, 3)) / (a | m).sum((2, 3)) for a, m in sides]).nanmean(0)


class SegmentationDifference(ImageMean):
    """The mean of :func:`segmentation_difference` over images.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[1.0, 0.5]]]]), torch.tensor([[0]]))
        >>> SegmentationDifference()(attribution=attribution, masks=torch.ones(1, 1, 4, 8))
        tensor(0.2500)
    """

    higher_is_better = False

    def update(self, attribution: Attribution, masks: Tensor) -> None:
        """Add a batch of images, each of which has a mask."""
        self.add(segmentation_difference(attribution, masks))


class MacroIoU(ImageMean):
    """The mean of :func:`macro_iou` over images.

    Example:
        >>> attribution = Attribution(torch.tensor([[[[1.0, 0.2]]]]), torch.tensor([[0]]))
        >>> MacroIoU()(attribution=attribution, masks=torch.ones(1, 1, 4, 8))
        tensor(0.2500)
    """

    higher_is_better = True

    def update(self, attribution: Attribution, masks: Tensor) -> None:
        """Add a batch of images, each of which has a mask."""
        self.add(macro_iou(attribution, masks))


def _foreground_share(masks: Tensor, values: Tensor) -> Tensor:
    count, targets, rows, columns = values.shape
    if masks.ndim != 4 or len(masks) != count or masks.shape[1] not in (1, targets):
        raise InputError(
            f"Got masks of shape {tuple(masks.shape)} for maps of shape {tuple(values.shape)}. "
            f"Give ({count}, {targets}, H, W) or ({count}, 1, H, W)."
        )
    height, width = masks.shape[2:]
    if height % rows or width % columns:
        raise InputError(
            f"A {rows}×{columns} map does not divide {height}×{width} masks into whole patches. "
            "Resize the map with attribution.resized."
        )
    if not ((masks == 0) | (masks == 1)).all():
        raise InputError("The masks hold values other than 0 and 1. Pass a boolean tensor.")
    patches = masks.float().unflatten(3, (columns, width // columns))
    return patches.unflatten(2, (rows, height // rows)).mean((3, 5))
