"""Explanation metrics: plain functions under thin torchmetrics classes."""

from lightning_xai.metrics.base import ImageMean, ImageMetric, Scores
from lightning_xai.metrics.complexity import Complexity, complexity
from lightning_xai.metrics.confidence import (
    AverageDrop,
    AverageIncrease,
    average_drop,
    average_increase,
)
from lightning_xai.metrics.cost import Passes, Seconds, passes, seconds
from lightning_xai.metrics.counting import CountingFaithfulness, counting_faithfulness
from lightning_xai.metrics.deletion import (
    Deletion,
    Insertion,
    InsertionMinusDeletion,
    deletion,
    insertion,
    insertion_minus_deletion,
)
from lightning_xai.metrics.effects import Infidelity, SingleDeletion, infidelity, single_deletion
from lightning_xai.metrics.information import (
    AIC,
    SIC,
    ClippedInformation,
    aic,
    clipped_information,
    sic,
)
from lightning_xai.metrics.localisation import (
    PointingGame,
    RegionAttribution,
    RegionAveragePrecision,
    RegionF1,
    RegionIoU,
    RegionPrecision,
    RegionRecall,
    pointing_game,
    region_attribution,
    region_average_precision,
    region_f1,
    region_iou,
    region_precision,
    region_recall,
)
from lightning_xai.metrics.patches import (
    MacroIoU,
    Reproducibility,
    SegmentationDifference,
    Sparsity,
    macro_iou,
    reproducibility,
    segmentation_difference,
    sparsity,
)
from lightning_xai.metrics.perturbation import (
    NegativePerturbation,
    PositivePerturbation,
    negative_perturbation,
    positive_perturbation,
)
from lightning_xai.metrics.randomisation import Randomisation, randomisation
from lightning_xai.metrics.road import ROAD, road
from lightning_xai.metrics.stability import (
    Sensitivity,
    TargetSensitivity,
    sensitivity,
    target_sensitivity,
)
from lightning_xai.metrics.swapped import Swapped, swapped
from lightning_xai.metrics.thresholds import ThresholdCurves, threshold_outcomes, unimportant

__all__ = [
    "AIC",
    "ROAD",
    "SIC",
    "AverageDrop",
    "AverageIncrease",
    "ClippedInformation",
    "Complexity",
    "CountingFaithfulness",
    "Deletion",
    "ImageMean",
    "ImageMetric",
    "Infidelity",
    "Insertion",
    "InsertionMinusDeletion",
    "MacroIoU",
    "NegativePerturbation",
    "Passes",
    "PointingGame",
    "PositivePerturbation",
    "Randomisation",
    "RegionAttribution",
    "RegionAveragePrecision",
    "RegionF1",
    "RegionIoU",
    "RegionPrecision",
    "RegionRecall",
    "Reproducibility",
    "Scores",
    "Seconds",
    "SegmentationDifference",
    "Sensitivity",
    "SingleDeletion",
    "Sparsity",
    "Swapped",
    "TargetSensitivity",
    "ThresholdCurves",
    "aic",
    "average_drop",
    "average_increase",
    "clipped_information",
    "complexity",
    "counting_faithfulness",
    "deletion",
    "infidelity",
    "insertion",
    "insertion_minus_deletion",
    "macro_iou",
    "negative_perturbation",
    "passes",
    "pointing_game",
    "positive_perturbation",
    "randomisation",
    "region_attribution",
    "region_average_precision",
    "region_f1",
    "region_iou",
    "region_precision",
    "region_recall",
    "reproducibility",
    "road",
    "seconds",
    "segmentation_difference",
    "sensitivity",
    "sic",
    "single_deletion",
    "sparsity",
    "swapped",
    "target_sensitivity",
    "threshold_outcomes",
    "unimportant",
]
