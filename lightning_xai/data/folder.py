"""The user's own images."""

import os
import unicodedata
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from lightning_xai.core.errors import DataError, InputError
from lightning_xai.data.class_folders import composed, images_by_class, subfolders
from lightning_xai.data.disk import DiskDataModule
from lightning_xai.data.images import find_images
from lightning_xai.data.label_table import read_label_table
from lightning_xai.data.pairing import are_numbers
from lightning_xai.data.sample import Sample
from lightning_xai.data.splits import SPLIT_NAMES, Split, Splits


class _Entry(NamedTuple):
    id: str
    class_name: str
    split: Split
    image: Path
    mask: Path | None = None


class Folder(DiskDataModule):
    """Your own images: in a folder per class, or listed in a CSV.

    The class folders are in ``root``, or in its ``train``, ``val`` and ``test`` folders. A
    validation or test split that is not given is carved from the training images.

    Args:
        labels: A CSV with ``path`` and ``label`` columns, and optionally ``split`` and ``mask``.
            By default, ``labels.csv`` in ``root`` if there is one. A ``root`` that is a file is
            the CSV, whatever this says.
        masks: A folder of masks that are named after their images, in the same subfolders or in
            none. By default, ``masks`` in ``root`` if there is one.
        test_fraction: The share of the training images held out when there is no test split.
        **options: See :class:`DiskDataModule`.
    """

    def __init__(
        self,
        labels: str | None = None,
        masks: str | None = None,
        test_fraction: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not 0 < test_fraction < 1 - self.held_out["val"]:
            raise InputError(
                f"test_fraction is {test_fraction}. Give a share above 0 that, with val_fraction, "
                "leaves images for training."
            )
        # The test split is carved first, so that val_fraction does not change it.
        self.held_out = {"test": test_fraction, **self.held_out}
        self.labels = labels
        self.masks = masks

    @cached_property
    def folder(self) -> Path:
        """The folder that the images' paths start from."""
        if not self.root.exists():
            raise DataError(
                f"{self.root.absolute()} does not exist. Give your images' folder, or a CSV that "
                "lists them, with --data.root."
            )
        return self.root.parent if self.root.is_file() else self.root

    @cached_property
    def class_names(self) -> list[str]:
        """The classes, sorted: by value if they are all whole numbers."""
        names = sorted({entry.class_name for entry in self._entries})
        return sorted(names, key=int) if are_numbers(names) else names

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images of each split that is given."""
        labels = {name: label for label, name in enumerate(self.class_names)}
        masks = self._masks()
        splits: dict[Split, list[Sample]] = {"train": []}
        for entry in self._entries:
            sample = Sample(entry.id, labels[entry.class_name], entry.image, masks.get(entry.id))
            splits.setdefault(entry.split, []).append(sample)
        return splits

    def _check_splits(self, splits: Splits) -> None:
        trained = {sample.label for sample in splits["train"]}
        unseen = {sample.label for samples in splits.values() for sample in samples} - trained
        # A folder with only a test split serves for evaluation.
        if unseen and (trained or splits["val"]):
            raise DataError(
                f"The class {self.class_names[min(unseen)]!r} in {self.folder} has too few images: "
                "none is left for training. Add some, or check its spelling in each split."
            )

    @cached_property
    def _entries(self) -> list[_Entry]:
        table = self.root if self.root.is_file() else self._located(self.labels, "labels.csv")
        entries = self._from_table(table) if table else self._from_folders()
        names = {entry.class_name for entry in entries}
        if len(names) < 2:
            found = f"only the class {names.pop()!r}" if names else "no images"
            raise DataError(
                f"{table or self.folder} has {found}. Give --data.root a folder that holds a "
                "folder for each of two or more classes, or list paths and labels in a CSV."
            )
        return sorted(entries, key=lambda entry: entry.id)

    @cached_property
    def _mask_folder(self) -> Path | None:
        return self._located(self.masks, "masks")

    def _located(self, given: str | None, default: str) -> Path | None:
        if given is None:
            return self.folder / default if (self.folder / default).exists() else None
        for path in (self.folder / Path(given).expanduser(), Path(given)):
            if path.exists():
                return path
        raise DataError(f"{given} is not in {self.folder} or the working folder. Check the path.")

    def _from_folders(self) -> list[_Entry]:
        masks = self._mask_folder and self._mask_folder.resolve()
        inner = {
            name: one for name, one in subfolders(self.folder).items() if one.resolve() != masks
        }
        parts = {
            path: SPLIT_NAMES[name.casefold()]
            for name, path in inner.items()
            if name.casefold() in SPLIT_NAMES
        }
        # Without class folders inside it, "train" is itself a class: railway trains.
        if not any(subfolders(path) for path in parts):
            parts = {self.folder: "train"}
        elif others := [path for path in inner.values() if path not in parts and find_images(path)]:
            self._warn(f"{others[0]} is not named train, val or test, so its images are not used.")
        return [
            _Entry(self._id(image), name, split, image)
            for folder, split in parts.items()
            for name, images in images_by_class(folder).items()
            if (folder / name).resolve() != masks
            for image in images
        ]

    def _from_table(self, table: Path) -> list[_Entry]:
        rows = read_label_table(table)
        starts = [self.folder, table.parent]
        images = _locate([row.path for row in rows], [*starts, self.folder / "images"])
        named = [row.mask for row in rows if row.mask]
        masks = _locate(named, [*starts, self._mask_folder or self.folder])
        return [
            _Entry(
                self._id(images[row.path]) if Path(row.path).is_absolute() else row.path,
                row.label,
                row.split or "train",
                images[row.path],
                masks[row.mask] if row.mask else None,
            )
            for row in rows
        ]

    def _id(self, image: Path) -> str:
        image, folder = image.absolute(), self.folder.absolute()
        return composed(
            (image.relative_to(folder) if folder in image.parents else image).as_posix()
        )

    def _masks(self) -> dict[str, Path]:
        listed = {entry.id: entry.mask for entry in self._entries if entry.mask}
        if not listed:
            ids = [entry.id for entry in self._entries]
            return _match_masks(ids, self._mask_folder) if self._mask_folder else {}
        if absent := [mask for mask in listed.values() if not mask.is_file()]:
            self._tolerate(absent, f"the {len(listed):,} masks")
        return {name: mask for name, mask in listed.items() if mask.is_file()}


def _locate(names: list[str], starts: list[Path]) -> dict[str, Path]:
    """Find a column's files from the first folder that has any, however it stores accents."""

    def find(start: Path, name: str) -> Path | None:
        spellings = (start / name, start / unicodedata.normalize("NFD", name))
        return next(filter(os.path.isfile, spellings), None)

    start = next((one for one in starts if any(find(one, name) for name in names)), starts[0])
    return {name: find(start, name) or start / name for name in names}


def _match_masks(ids: list[str], folder: Path) -> dict[str, Path]:
    """Pair each image with the mask whose path matches the most of the end of its own."""
    masks: dict[tuple[str, ...], Path] = {}
    for path in find_images(folder):
        key = _stem_parts(composed(path.relative_to(folder).as_posix()))
        if masks.setdefault(key, path) != path:
            raise DataError(f"{masks[key]} and {path} are masks for one image. Remove one.")
    owners: dict[Path, str] = {}
    for name in ids:
        *parents, stem = _stem_parts(name)
        keys = (
            (*parents[start:], ending)
            for start in range(len(parents) + 1)
            for ending in (stem, f"{stem}_mask", PurePosixPath(name).name)
        )
        mask = next((masks[key] for key in keys if key in masks), None)
        if mask and owners.setdefault(mask, name) != name:
            raise DataError(
                f"The mask {mask} could belong to {owners[mask]} or to {name}. "
                "Give the masks the same subfolders as the images, and each image its own name."
            )
    if not owners:
        raise DataError(
            f"No mask in {folder} is named after an image. The mask of {ids[0]} would be "
            f"{PurePosixPath(ids[0]).with_suffix('.png')} in that folder. Rename the masks, or "
            "the folder if it holds something else."
        )
    return {name: mask for mask, name in owners.items()}


def _stem_parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(name).with_suffix("").parts
