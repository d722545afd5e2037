"""A trained model is never scored against columns in another order."""

import numpy as np
import pytest
from lightning.pytorch import Trainer

from lightning_xai import InputError
from lightning_xai.data import ImageDataModule, Sample
from lightning_xai.methods import Classification


class Sizes(ImageDataModule):
    task = "regression"
    class_names = ["height", "width"]  # noqa: RUF012

    def list_samples(self):
        images = np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8)
        samples = [Sample(str(n), (n, 100.0), image) for n, image in enumerate(images)]
        return {"train": samples[:8], "test": samples[8:]}


def test_swapped_columns_are_refused():
    options = {"num_classes": 2, "image_size": 32, "task": "regression"}
    method = Classification("test_resnet", class_names=["width", "height"], **options)
    trainer = Trainer(logger=False, accelerator="cpu", enable_progress_bar=False)
    with pytest.raises(InputError, match=r"'height' is output 1 .* label 0 .*keep_labels"):
        trainer.test(method, datamodule=Sizes(image_size=32))
