"""Fitting metrics to an evaluation's images, and giving them its batches."""

import copy
from collections.abc import Mapping

import torch
from torchmetrics import Metric

from lightning_xai.core import Attribution, Classifier, Explainer
from lightning_xai.evaluation.selection import Selection, SplitImages
from lightning_xai.evaluation.targets import EvalBatch
from lightning_xai.metrics import Scores, Swapped
from lightning_xai.metrics.calling import arguments, scores_of
from lightning_xai.metrics.patches import PatchMetric


def for_images(metrics: Mapping[str, Metric], side: int) -> dict[str, Metric]:
    """Return the metrics with all that depends on the size of the images settled."""
    return {name: for_side(metric, side) for name, metric in metrics.items()}


def with_donors(metrics: Mapping[str, Metric], selection: Selection) -> dict[str, Metric]:
    """Give each ``Swapped`` without donors the images of the whole split."""
    table, donors = dict(metrics), None
    for name, metric in metrics.items():
        if isinstance(metric, Swapped) and metric.donors is None:
            donors = donors or SplitImages(selection)
            table[name] = supplied = copy.deepcopy(metric)
            supplied.donors = donors
    return table


def perturbs(metric: Metric) -> bool:
    """Return whether a metric runs the model itself, and not only through an explainer."""
    taken = arguments(metric.metric if isinstance(metric, Swapped) else metric)
    return "model" in taken and "explainer" not in taken


def score(
    metric: Metric,
    model: Classifier,
    explainer: Explainer,
    batch: EvalBatch,
    attribution: Attribution,
) -> Scores:
    """Return (B, K) scores of finite maps, which are NaN if the images lack an input."""
    given = {
        "attribution": attribution,
        "masks": batch.masks,
        "model": model,
        "images": batch.images,
        "labels": batch.labels,
        "explainer": explainer,
    }
    if any(needed and given[name] is None for name, needed in arguments(metric).items()):
        return Scores(torch.full(batch.targets.shape, torch.nan))
    return scores_of(metric, model, given)


def for_side(metric: Metric, side: int) -> Metric:
    """Return one metric as :func:`for_images` does."""
    if isinstance(metric, Swapped) and isinstance(metric.metric, PatchMetric):
        return Swapped(metric.metric.for_images(side), metric.donors, metric.swaps, metric.seed)
    return metric.for_images(side) if isinstance(metric, PatchMetric) else metric
