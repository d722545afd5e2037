"""Finding the files that a table or a list names, and the mask of each image."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from lightning_xai.core.errors import DataError
from lightning_xai.data.datasets.folder.stated_splits import shared_folders, split_in
from lightning_xai.data.disk import compose_accents
from lightning_xai.data.image_files import dataset_images
from lightning_xai.data.splits import Split


class ImageLookup:
    """The images below a folder, by the ends of their paths, with or without an extension.

    Args:
        folder: It is listed at the first search.
        masks: A folder in it that holds no images.
    """

    def __init__(self, folder: Path, masks: Path | None = None) -> None:
        self.folder, self.masks = folder, masks

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[tuple[str, ...], Path]]]:
        index = defaultdict(list)
        for path in dataset_images(self.folder):
            if self.masks not in path.parents:
                *folders, name = map(compose_accents, path.parts[len(self.folder.parts) :])
                for key in {name, name.rpartition(".")[0] or name}:
                    index[key].append((tuple(folders), path))
        return index

    def candidates(self, names: Sequence[str], split: Split | None) -> list[list[Path]]:
        """Return the files that each name could mean: those in the split's folder, if any are."""
        found = []
        for name in names:
            *parents, last = PurePosixPath(name).parts or ("",)
            found.append(
                [
                    (folders, path)
                    for folders, path in self._by_name.get(last, ())
                    if list(folders[len(folders) - len(parents) :]) == parents
                ]
            )
        mentioned = cache(split_in)
        own = [[one for one in each if split in map(mentioned, one[0])] for each in found]
        return [[path for _, path in each] for each in (own if split and any(own) else found)]

    def locate(
        self,
        names: Sequence[str],
        starts: Sequence[Path],
        split: Split | None = None,
        is_likely: Callable[[Path], bool] = bool,
    ) -> list[Path]:
        """Return the file for each name of a column. One that is not found may not exist.

        Args:
            names: Paths, or their ends.
            starts: Paths count from the first of these folders that has any of them. If none has,
                each is looked for in all subfolders.
            split: The split of all these images, if it is known.
            is_likely: Decides between files of one name.
        """
        if files := _from_first_start(names, starts):
            return files
        if any(found := self.candidates(names, split)):
            found = [list(filter(is_likely, each)) or each for each in found]
            for name, each in zip(names, found, strict=True):
                if len(each) > 1:
                    raise DataError(
                        f"{name} could be {each[0]} or {each[1]}. Write its folder and extension "
                        "in the table, or say where the images are with --data.image_folder."
                    )
            return [
                each[0] if each else starts[0] / name
                for name, each in zip(names, found, strict=True)
            ]
        # The table may have been written on another machine, or above the dataset's folder.
        parts = [PurePosixPath(name).parts for name in names]
        for cut, shared in enumerate(shared_folders([one[:-1] for one in parts]), 1):
            if split_in(shared):
                break
            if files := _from_first_start(["/".join(one[cut:]) for one in parts], starts):
                return files
        return [starts[0] / name for name in names]


def match_masks(ids: list[str], folder: Path) -> dict[str, Path]:
    """Pair each image with the mask whose path matches the most of the end of its own."""
    masks: dict[tuple[str, ...], Path] = {}
    for path in dataset_images(folder):
        key = _stem_parts(compose_accents(path.relative_to(folder).as_posix()))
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


def _from_first_start(names: Sequence[str], starts: Sequence[Path]) -> list[Path]:
    """Find a column's files from the first folder that has any, however it stores accents."""

    def find(start: Path, name: str) -> Path | None:
        spellings = (start / name, start / unicodedata.normalize("NFD", name))
        return next(filter(os.path.isfile, spellings), None)

    for start in starts:
        if any(find(start, name) for name in names):
            return [find(start, name) or start / name for name in names]
    return []
