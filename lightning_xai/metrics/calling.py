"""One metric on a batch of maps, whether the metric is ours or any torchmetrics Metric."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import Attribution, Classifier, InputError, ModelRunner
from lightning_xai.metrics.base import VOCABULARY, ImageMetric, Scores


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


def scores_of(metric: Metric, model: Classifier, given: Mapping[str, Any]) -> Scores:
    """Return (B, K) scores, from those of the given inputs that the metric takes.

    Our own metrics take the whole batch. Any other gets private copies of one image at a time, so
    that it cannot let one image change the score of another.
    """
    inputs = {name: model if name == "model" else given[name] for name in arguments(metric)}
    if isinstance(metric, ImageMetric) and metric.scores.__module__.startswith("lightning_xai."):
        return metric.scores(**inputs)
    # It may change the model for a while, so it reuses nothing that the runner holds.
    with ModelRunner.of(model).nested(trusted=False):
        parts = [
            _of_one_image(metric, {k: _copy(value, row) for k, value in inputs.items()}, count)
            for row, count in enumerate(map(len, given["attribution"].targets))
        ]
    curves = [part.curves for part in parts if part.curves is not None]
    values = torch.cat([part.values for part in parts])
    return Scores(values, torch.cat(curves) if len(curves) == len(parts) else None, parts[0].points)


def _copy(value: object, row: int) -> object:
    """Return one image's part of an input."""
    if isinstance(value, Attribution):
        one = value[row : row + 1]
        return replace(one, values=one.values.clone(), targets=one.targets.clone())
    return value[row : row + 1].clone() if isinstance(value, Tensor) else value


def _of_one_image(metric: Metric, inputs: dict[str, Any], targets: int) -> Scores:
    if not isinstance(metric, ImageMetric):
        return Scores(torch.tensor([[_of_one_map(metric, inputs, at) for at in range(targets)]]))
    scores = metric.scores(**inputs)
    if not isinstance(scores, Scores):
        raise InputError(
            f"{type(metric).__name__}.scores returned a {type(scores).__name__}. Return "
            "Scores(values), with values of shape (B, K)."
        )
    if scores.values.shape != (1, targets):
        raise InputError(
            f"{type(metric).__name__} gave scores of shape {tuple(scores.values.shape)} for "
            f"targets of shape {(1, targets)}. It must give (B, K)."
        )
    return scores


def _of_one_map(metric: Metric, inputs: dict[str, Any], column: int) -> float:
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
