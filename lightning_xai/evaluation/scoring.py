"""One metric on one image's maps, whether the metric is ours or any torchmetrics Metric."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torchmetrics import Metric

from lightning_xai.core import Attribution, Classifier, Explainer, InputError
from lightning_xai.evaluation.subjects import Subject
from lightning_xai.metrics.base import VOCABULARY, ImageMetric, Scores
from lightning_xai.metrics.patches import PatchMetric


def for_images(metrics: Mapping[str, Metric], side: int) -> dict[str, Metric]:
    """Return the metrics with all that depends on the size of the images settled."""
    return {
        name: metric.for_images(side) if isinstance(metric, PatchMetric) else metric
        for name, metric in metrics.items()
    }


def arguments(metric: Metric) -> dict[str, bool]:
    """Return the inputs that a metric takes, and for each, whether it must have it."""
    scorer = metric.scores if isinstance(metric, ImageMetric) else metric.update
    taken = {}
    for name, parameter in inspect.signature(scorer).parameters.items():
        variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        required = parameter.default is parameter.empty and not variadic
        if name in VOCABULARY:
            taken[name] = required or (isinstance(metric, ImageMetric) and name in metric.required)
        elif required:
            raise InputError(
                f"{type(metric).__name__} takes {name!r}, which an evaluation cannot give. Name "
                f"its arguments from: {', '.join(VOCABULARY)}."
            )
    if not taken:
        raise InputError(
            f"{type(metric).__name__} names no argument that an evaluation gives. Name them from: "
            f"{', '.join(VOCABULARY)}."
        )
    return taken


def perturbs(metric: Metric) -> bool:
    """Return whether a metric runs the model itself, and not only through an explainer."""
    taken = arguments(metric)
    return "model" in taken and "explainer" not in taken


def score(
    metric: Metric,
    model: Classifier,
    explainer: Explainer,
    subject: Subject,
    attribution: Attribution,
) -> Scores:
    """Return (1, K) scores: NaN for a map that is not finite, or if an input is lacking."""
    finite = attribution.values.isfinite().all(dim=(2, 3))
    values = attribution.values.where(finite[..., None, None], 0)
    given = {
        "attribution": replace(attribution, values=values, targets=attribution.targets.clone()),
        "masks": None if subject.masks is None else subject.masks.clone(),
        "model": model,
        "images": subject.images.clone(),
        "labels": subject.labels,
        "explainer": explainer,
    }
    taken = arguments(metric)
    if not finite.any() or any(needed and given[name] is None for name, needed in taken.items()):
        return Scores(torch.full(finite.shape, torch.nan))
    inputs = {name: given[name] for name in taken}
    if isinstance(metric, ImageMetric):
        scores = metric.scores(**inputs)
        if not isinstance(scores, Scores):
            raise InputError(
                f"{type(metric).__name__}.scores returned a {type(scores).__name__}. Return "
                "Scores(values), with values of shape (B, K)."
            )
    else:
        by_target = [_alone(metric, inputs, column) for column in range(finite.shape[1])]
        scores = Scores(torch.tensor([by_target]))
    if scores.values.shape != finite.shape:
        raise InputError(
            f"{type(metric).__name__} gave scores of shape {tuple(scores.values.shape)} for maps "
            f"of shape {tuple(values.shape)}. It must give (B, K)."
        )
    usable = finite.cpu() & scores.values.isfinite().cpu()
    return replace(scores, values=scores.values.detach().cpu().float().where(usable, torch.nan))


def _alone(metric: Metric, inputs: dict[str, Any], column: int) -> float:
    """Return what a metric computes when it has seen one map and nothing else."""
    one = dict(inputs)
    if (maps := one.get("attribution")) is not None:
        one["attribution"] = replace(
            maps, values=maps.values[:, [column]], targets=maps.targets[:, [column]]
        )
    if one.get("masks") is not None:
        one["masks"] = one["masks"][:, [column]]
    available = metric.distributed_available_fn
    # The other processes are at other images, and would never answer.
    metric.distributed_available_fn = lambda: False
    try:
        metric.reset()
        metric.update(**one)
        value = metric.compute()
    finally:
        metric.distributed_available_fn = available
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{type(metric).__name__}.compute does not return one number, so it cannot be a column "
            "of the table. Give one metric for each number."
        ) from None
