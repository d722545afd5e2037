"""Datasets as LightningDataModules."""

from typing import TYPE_CHECKING

from lightning_xai.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_xai.data.base import ImageDataModule
    from lightning_xai.data.datasets.cars import Cars
    from lightning_xai.data.datasets.cifar10 import CIFAR10
    from lightning_xai.data.datasets.coco import COCO
    from lightning_xai.data.datasets.cub import CUB
    from lightning_xai.data.datasets.folder.module import Folder
    from lightning_xai.data.datasets.grid import Grid
    from lightning_xai.data.datasets.imagenet import ImageNet, Imagenette
    from lightning_xai.data.datasets.off_centre import OffCentre
    from lightning_xai.data.datasets.pets import Pets
    from lightning_xai.data.datasets.planted.known_answer import KnownAnswer
    from lightning_xai.data.datasets.planted.marks import Mark
    from lightning_xai.data.datasets.planted.module import Planted
    from lightning_xai.data.datasets.synthetic import Counting, Scattered, Synthetic
    from lightning_xai.data.image_files import find_images
    from lightning_xai.data.images import read_image
    from lightning_xai.data.inputs import preprocess
    from lightning_xai.data.masks import read_mask
    from lightning_xai.data.sample import Boxes, Sample
    from lightning_xai.data.sources import TorchDataset, as_datamodule
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "CIFAR10",
    "COCO",
    "CUB",
    "Boxes",
    "Cars",
    "Counting",
    "Folder",
    "Grid",
    "ImageDataModule",
    "ImageNet",
    "Imagenette",
    "KnownAnswer",
    "Mark",
    "OffCentre",
    "Pets",
    "Planted",
    "Sample",
    "Scattered",
    "Synthetic",
    "TorchDataset",
    "as_datamodule",
    "find_images",
    "preprocess",
    "read_image",
    "read_mask",
]
