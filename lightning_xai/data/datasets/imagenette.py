"""Imagenette, ten easily told classes of ImageNet."""

from functools import cached_property
from typing import Any

from lightning_xai.data.disk import (
    DiskDataModule,
    class_folder_samples,
    read_records,
    require_every_class,
)
from lightning_xai.data.download import Archive
from lightning_xai.data.pairing import imagenet_classes
from lightning_xai.data.sample import Sample
from lightning_xai.data.splits import Split

_CLASSES = {
    "n01440764": "tench",
    "n02102040": "English springer",
    "n02979186": "cassette player",
    "n03000684": "chain saw",
    "n03028079": "church",
    "n03394916": "French horn",
    "n03417042": "garbage truck",
    "n03425413": "gas pump",
    "n03445777": "golf ball",
    "n03888257": "parachute",
}
_FOLDERS: dict[Split, str] = {"train": "train", "test": "val"}


class Imagenette(DiskDataModule):
    """Ten classes of ImageNet: 8,500 / 969 / 3,925 images. Its ``val`` is the test set.

    Most of that test set is ImageNet training data, which pretrained models have seen.

    Args:
        imagenet_labels: Label images by the outputs of a 1000-class model, not from 0 to 9.
        **options: See :class:`DiskDataModule`.
    """

    folder_names = ("imagenette2", "imagenette2-320", "imagenette2-160", "imagenette")
    landmarks = ("train/n0*", "val/n0*", "noisy_imagenette.csv")
    layout = "train/ and val/, each with a folder per WordNet id"
    archives = (
        Archive(
            "https://s3.amazonaws.com/fast-ai-imageclas/imagenette2.tgz",
            "fe2fc210e6bb7c5664d602c3cd71e612",
            top="imagenette2",
        ),
    )
    published_sizes = (9469, 3925)
    default_val_fraction = 969 / 9469

    def __init__(self, imagenet_labels: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.imagenet_labels = imagenet_labels

    @cached_property
    def class_names(self) -> list[str]:
        """The ten names, or all of ImageNet's."""
        return list(self._classes.values())

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images in the folders, and any others that the archive's own list names."""
        labels = {wnid: label for label, wnid in enumerate(self._classes) if wnid in _CLASSES}
        splits = {}
        for split, name in _FOLDERS.items():
            found = class_folder_samples(self.folder / name, labels)
            if not self.allow_missing:
                require_every_class(self.folder / name, found, labels)
            samples = {sample.id: sample for sample in self._listed(name, labels) + found}
            splits[split] = [samples[key] for key in sorted(samples)]
        return splits

    @property
    def _classes(self) -> dict[str, str]:
        return imagenet_classes() if self.imagenet_labels else _CLASSES

    def _listed(self, folder: str, labels: dict[str, int]) -> list[Sample]:
        path = self.folder / "noisy_imagenette.csv"
        if not path.exists():
            return []
        with self.parsing(path):
            names = [row["path"] for row in read_records(path)]
            return [
                Sample(name, labels[name.split("/")[1]], self.folder / name)
                for name in names
                if name.startswith(f"{folder}/")
            ]
