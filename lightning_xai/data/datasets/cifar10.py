"""CIFAR-10, from "Learning Multiple Layers of Features from Tiny Images"."""

import hashlib
import pickle
import warnings

import numpy as np

from lightning_xai.core.errors import DataError
from lightning_xai.data.disk import DiskDataModule
from lightning_xai.data.download import Archive
from lightning_xai.data.sample import Sample
from lightning_xai.data.splits import Split

_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
BATCH_CHECKSUMS: dict[Split, dict[str, str]] = {
    "train": {
        "data_batch_1": "c99cafc152244af753f735de768cd75f",
        "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
        "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
        "data_batch_4": "634d18415352ddfa80567beed471001a",
        "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    },
    "test": {"test_batch": "40351d587109b95175f43aff81a1287e"},
}


class CIFAR10(DiskDataModule):
    """Ten classes of 32-pixel images: 45,000 / 5,000 / 10,000."""

    folder_names = ("cifar-10-batches-py", "cifar10", "cifar-10", "cifar10-folders")
    landmarks = ("data_batch_[1-5]", "test_batch", "train/airplane", "test/airplane")
    layout = "data_batch_1 to 5 and test_batch, or train/ and test/ with a folder per class"
    archives = (
        Archive(
            "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
            "c58f30108f718f92721af3b95e74349a",
            top="cifar-10-batches-py",
        ),
    )
    published_sizes = (50_000, 10_000)
    default_image_size = 32

    @property
    def class_names(self) -> list[str]:
        """The ten names."""
        return _CLASSES.split()

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the official batches' images, or else those in class folders."""
        if any(self.folder.glob("*_batch*")):
            return {split: self._from_batches(split) for split in BATCH_CHECKSUMS}
        labels = {name: label for label, name in enumerate(self.class_names)}
        folders = {split: self.folder / split for split in BATCH_CHECKSUMS}
        return {split: self._every_class(at, labels, str.casefold) for split, at in folders.items()}

    def _from_batches(self, split: Split) -> list[Sample]:
        samples = []
        for name, md5 in BATCH_CHECKSUMS[split].items():
            with self.parsing(self.folder / name) as path:
                content = path.read_bytes()
            if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
                raise DataError(
                    f"{path} is not the official file (its MD5 differs), and unpickling it could "
                    f"run code. Delete {self.folder} and download it again."
                )
            with warnings.catch_warnings():
                # The files were written by a NumPy whose spellings are now deprecated.
                warnings.simplefilter("ignore")
                batch = pickle.loads(content, encoding="latin1")
            images = np.ascontiguousarray(
                batch["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            )
            samples += [
                Sample(f"{name}/{row:05}", int(label), images[row])
                for row, label in enumerate(batch["labels"])
            ]
        return samples
