"""Oxford-IIIT Pet, from "Cats and Dogs"."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_xai.core.errors import DataError
from lightning_xai.data.disk import DiskDataModule, read_rows
from lightning_xai.data.download import Archive
from lightning_xai.data.masks import read_levels
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split

_SITE = "https://www.robots.ox.ac.uk/~vgg/data/pets/data"
_LISTS: dict[Split, str] = {"train": "trainval.txt", "test": "test.txt"}
_PET, _BORDER = 1, 3


class Pets(DiskDataModule):
    """37 breeds of cat and dog, with trimaps as masks: 2,944 / 736 / 3,669 images.

    Args:
        include_border: Count the trimaps' undecided border as part of the pet.
        **options: See :class:`DiskDataModule`.
    """

    folder_names = ("oxford-iiit-pet", "oxford_iiit_pet", "pets")
    landmarks = ("annotations/trainval.txt", "annotations/trimaps", "images/Abyssinian_*")
    layout = "images/ and annotations/, with trainval.txt and test.txt in the latter"
    archives = (
        Archive(f"{_SITE}/images.tar.gz", "5c4f3ee8e5d25df40f4fd59a7f44e54c"),
        Archive(f"{_SITE}/annotations.tar.gz", "95a8c909bbe2e81eed6a22bccdf3f68f"),
    )
    published_sizes = (3680, 3669)
    default_val_fraction = 0.2

    def __init__(self, include_border: bool = True, **options: Any) -> None:
        super().__init__(**options)
        self.include_border = include_border

    @cached_property
    def class_names(self) -> list[str]:
        """The breeds in the order of their official ids, which is not that of ``sorted``."""
        breeds = {label: name for rows in self._lists.values() for name, label in rows}
        with self.parsing(self.folder / "annotations"):
            names = [breeds[label] for label in range(max(breeds) + 1)]
        return [name.rpartition("_")[0].replace("_", " ") for name in names]

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images that the official lists name."""
        return {
            split: [self._sample(name, label) for name, label in rows]
            for split, rows in self._lists.items()
        }

    @cached_property
    def _lists(self) -> dict[Split, list[tuple[str, int]]]:
        lists = {}
        for split, file in _LISTS.items():
            with self.parsing(self.folder / "annotations" / file) as path:
                lists[split] = [(name, int(label) - 1) for name, label, _, _ in read_rows(path)]
        return lists

    def _sample(self, name: str, label: int) -> Sample:
        trimap = self.folder / "annotations" / "trimaps" / f"{name}.png"
        read = partial(_read_trimap, trimap, self.include_border)
        mask = (
            LazyArray(read, ("trimap", self.include_border), trimap) if trimap.is_file() else None
        )
        return Sample(name, label, self.folder / "images" / f"{name}.jpg", mask)


def _read_trimap(path: Path, include_border: bool) -> np.ndarray:
    levels = read_levels(path)
    if levels.max() > _BORDER:
        raise DataError(
            f"{path} is not a trimap: it has levels above 3. Restore it from annotations.tar.gz."
        )
    return (levels == _PET) | ((levels == _BORDER) & include_border)
