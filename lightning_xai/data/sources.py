"""From whatever a user gives as data to a data module."""

import os
from pathlib import Path

from torch.utils.data import DataLoader, Dataset

from lightning_xai.core.checks import check_classifier
from lightning_xai.core.classifier import Classifier
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.datasets.folder.module import Folder
from lightning_xai.data.datasets.torch_dataset import TorchDataset


def as_datamodule(
    source: str | Path | ImageDataModule | Dataset | DataLoader, model: Classifier
) -> ImageDataModule:
    """Return a data module whose test split holds the images on which to evaluate a model.

    A folder that states no splits is used whole, unless the model was trained on it. Then the
    model's own test split is used. Its training images, and copies of them, are always left out.

    Args:
        source: A folder or a CSV, as :class:`Folder` reads them; a ``Dataset`` or ``DataLoader``,
            as :class:`TorchDataset` reads them; or a data module, which is returned as it is.
        model: From ``load_classifier``.

    Example:
        >>> import torch
        >>> model = Classifier(torch.nn.Flatten(), image_size=(8, 8), class_names=["cat", "dog"])
        >>> data = as_datamodule([(torch.rand(3, 8, 8), 1), (torch.rand(3, 8, 8), 0)], model)
        >>> data.class_names, data.preview(2).images.shape
        (['cat', 'dog'], torch.Size([2, 3, 8, 8]))
    """
    check_classifier(model)
    if isinstance(source, ImageDataModule):
        return source
    data: ImageDataModule
    if isinstance(source, str | os.PathLike):
        data = Folder(root=str(Path(source).expanduser().resolve())).for_evaluation()
    else:
        data = TorchDataset(source)
    return data.framed_for(model).after(model.history)
