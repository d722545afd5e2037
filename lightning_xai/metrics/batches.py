"""Checking the inputs of a metric that runs the model, and taking them batch by batch."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, ModelRunner
from lightning_xai.core.checks import (
    check_classes,
    check_classifier,
    check_images,
    explaining_size_errors,
)
from lightning_xai.core.explainer import class_count
from lightning_xai.core.hardware import to_device
from lightning_xai.core.runner import frozen_eval
from lightning_xai.metrics.maps import are_finite, raw_maps

T = TypeVar("T")


def each_batch(
    work: Callable[[Classifier, Tensor, Tensor, Tensor], T],
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    limit: int | None = None,
) -> list[T]:
    """Check a metric's inputs, and return ``work(model, images, maps, targets)`` for each batch.

    It gets the model as explainers see it, and the runner's own tensors.
    """
    check_classifier(model)
    runner = ModelRunner.of(model)
    if not runner.owns(images):
        check_images(images, channels=model.channels)
    maps, targets = raw_maps(attribution, images), attribution.targets
    with frozen_eval(model, images.shape[2:]) as ready, explaining_size_errors(ready, images):
        runner = ModelRunner.of(ready)
        if not runner.owns(targets):
            check_classes("Target", targets, class_count(ready, images))

        def batch(rows: slice) -> T:
            with runner.call_scope():
                own = runner.rows(images, rows, ready.dtype)
                classes = runner.rows(targets, rows, torch.long)
                return work(ready, own, runner.rows(maps, rows), classes)

        return runner.in_batches(batch, images, limit)


def joined(parts: list[Tensor], attribution: Attribution) -> Tensor:
    """Join batches of (B, K, P) values, in float32 beside the maps. A flawed map gets NaN."""
    maps = raw_maps(attribution)
    finite = are_finite(maps)[..., None]
    return to_device(torch.cat(parts).float(), maps.device).where(finite, torch.nan)
