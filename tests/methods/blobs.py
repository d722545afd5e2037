"""A problem with a known answer: labels that only the shapes in an image decide."""

import numpy as np
from lightning.pytorch import Trainer

from lightning_xai.data import ImageDataModule, Sample

SIDE, CELL = 16, 4
NARROW = {
    "patch_size": CELL,
    "embedding_size": 16,
    "head": "conv",
    "importance_widths": [8],
    "importance_strides": [2],
    "component_widths": [16],
    "component_strides": [2],
}


class Blobs(ImageDataModule):
    """Dark noise, with solid and striped cells in random places.

    The labels say which kinds are there, and one label never is. In a regression, the age counts
    the solid cells, and the price grows with a striped one.
    """

    def __init__(self, task: str = "multilabel", channels: int = 1, count: int = 96, **options):
        plain = {
            "image_size": SIDE,
            "batch_size": 16,
            "crop_scale": 1.0,
            "flip": False,
            "cache": True,
        }
        super().__init__(channels=channels, **plain | options)
        self.task, self.count = task, count

    @property
    def class_names(self):
        return ["age", "price"] if self.task == "regression" else ["solid", "striped", "never"]

    def list_samples(self):
        rng = np.random.default_rng(0)
        sizes = {"train": self.count, "val": 21, "test": 33}
        return {s: [self._drawn(f"{s}{at}", rng) for at in range(n)] for s, n in sizes.items()}

    def _drawn(self, name, rng):
        pixels = rng.integers(20, 60, (SIDE, SIDE, self.channels)).astype(np.uint8)
        mask = np.zeros((SIDE, SIDE), np.uint8)
        solid, striped = rng.integers(4 if self.task == "regression" else 2), rng.integers(2)
        for at, place in enumerate(rng.permutation((SIDE // CELL) ** 2)[: solid + striped]):
            top, left = (CELL * side for side in divmod(place, SIDE // CELL))
            pixels[top : top + CELL : 1 if at < solid else 2, left : left + CELL] = 230
            mask[top : top + CELL, left : left + CELL] = 1
        label = (float(solid), float(striped), 0.0)
        if self.task == "regression":
            label = (35.0 + 10 * solid, 1e5 + 2e4 * striped)
        return Sample(name, label, pixels, mask)


def shape(data):
    names = ("num_classes", "image_size", "class_names", "task", "channels")
    return {name: getattr(data, name) for name in names}


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    plain = {"accelerator": "cpu", "num_sanity_val_steps": 0}
    return Trainer(**dict.fromkeys(quiet, False) | plain | options)
