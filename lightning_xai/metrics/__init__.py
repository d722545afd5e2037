"""Explanation metrics: plain functions under thin torchmetrics classes."""

from lightning_xai.metrics.base import ImageMean
from lightning_xai.metrics.reproducibility import Reproducibility, reproducibility
from lightning_xai.metrics.segmentation import (
    MacroIoU,
    SegmentationDifference,
    macro_iou,
    segmentation_difference,
)
from lightning_xai.metrics.sparsity import Sparsity, sparsity
from lightning_xai.metrics.thresholds import ThresholdCurves, threshold_outcomes, unimportant

__all__ = [
    "ImageMean",
    "MacroIoU",
    "Reproducibility",
    "SegmentationDifference",
    "Sparsity",
    "ThresholdCurves",
    "macro_iou",
    "reproducibility",
    "segmentation_difference",
    "sparsity",
    "threshold_outcomes",
    "unimportant",
]
