"""AHA, small enough to train in a moment."""

import torch
from lightning.pytorch import Trainer

from lightning_xai.data import Synthetic
from lightning_xai.methods import AHA
from tests.methods.aha.known import colour_model

SMALL = {"width": 4, "grid_sizes": (4, 8), "points": 1, "metric_points": 5}


def aha(model=None, **options):
    return AHA(model or colour_model(), **SMALL | options)


def for_rings():
    torch.manual_seed(0)
    return aha(class_embedding=True, chunk_size=3)


def rings():
    return Synthetic(8, 3, 2, image_size=16, batch_size=2)


def trainer(**options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return Trainer(accelerator="cpu", **quiet | {"max_epochs": 1} | options)
