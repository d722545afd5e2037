"""Datasets as LightningDataModules."""

from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.images import find_images, read_image, read_mask
from lightning_xai.data.pets import Pets
from lightning_xai.data.sample import Boxes, Sample

__all__ = [
    "Boxes",
    "ImageDataModule",
    "Pets",
    "Sample",
    "find_images",
    "read_image",
    "read_mask",
]
