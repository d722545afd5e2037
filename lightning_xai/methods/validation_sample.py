"""Validation images on which a method sets a threshold, outside the trainer's own loop."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_xai.core import Batch, InputError
from lightning_xai.data.base import ImageDataModule

_MOST_IMAGES = 2048


def validation_sample(trainer: Trainer, subject: str, remedy: str) -> DataLoader[Batch]:
    """Return batches of evenly spaced validation images, the same ones in every process.

    Args:
        trainer: With an ``ImageDataModule``.
        subject: The setting that needs them.
        remedy: What the user can do in place of giving such data.
    """
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, ImageDataModule):
        raise InputError(
            f"{subject} is measured on the validation split of an ImageDataModule. Give the "
            f"trainer one, or {remedy}."
        )
    dataset: Any = data.dataset("val")
    rows = range(0, len(dataset), 1 + len(dataset) // _MOST_IMAGES)
    # With a generator of its own, it draws nothing from the model's stream.
    options: dict[str, Any] = {"collate_fn": dataset.collate, "generator": torch.Generator()}
    return DataLoader(dataset, data.batch_size, sampler=rows, **options)
