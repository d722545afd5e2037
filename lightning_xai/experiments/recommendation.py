"""What ``lightning_xai.recommend`` and the command both carry out."""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from lightning_xai.core import Explainer
from lightning_xai.core.errors import check_int
from lightning_xai.core.files import optional_folder
from lightning_xai.core.hardware import usable_device
from lightning_xai.evaluation.entries import Given
from lightning_xai.evaluation.pairing import load_pair
from lightning_xai.experiments.calls import trusting_model
from lightning_xai.experiments.runs import require_unused
from lightning_xai.methods.loading import announce
from lightning_xai.recommending.result import Recommendation
from lightning_xai.recommending.trial import Budget, Trial


def recommended(
    source: str | Path | nn.Module,
    images: Any,
    out: str | Path | None,
    minutes: float,
    methods: Given[Explainer] | None,
    metric: Given[Metric] | None,
    seed: int,
    device: str | torch.device,
    progress: bool,
    classifier_options: dict[str, Any] | None = None,
) -> Recommendation:
    """Load the model and the data, run the trial, and store its result."""
    budget, place = Budget(minutes, time.monotonic()), usable_device(device)
    check_int("seed", seed, 0)
    if folder := optional_folder("out", out):
        require_unused(folder, "Give another folder as out.")
    with trusting_model(source, classifier_options):
        model, data = load_pair(source, images, "test", classifier_options)
        announce(model)
        trial = Trial(model.to(place), data, methods, metric, seed)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)  # Before the minutes are spent.

    def say(line: str) -> None:
        if progress:
            print(line, file=sys.stderr, flush=True)

    found = trial.run(budget, say)
    if folder:
        found.write(folder)
    return found
