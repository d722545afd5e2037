"""Stanford Cars, from "3D Object Representations for Fine-Grained Categorization"."""

from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

from lightning_xai.core.errors import DataError
from lightning_xai.data.disk import DiskDataModule, class_folder_samples, subfolders, with_flat_ids
from lightning_xai.data.sample import Boxes, Sample
from lightning_xai.data.splits import Split

_ANNOTATIONS: dict[Split, str] = {
    "train": "cars_train_annos.mat",
    "test": "cars_test_annos_withlabels.mat",
}


class Cars(DiskDataModule):
    """196 models of car, with boxes as masks: 7,329 / 815 / 8,041 images.

    Labels follow the official numbering in every layout. The original download is gone, so the
    files are fetched by hand.
    """

    folder_names = ("stanford_cars", "stanford-cars", "stanford-cars-dataset", "cars", "car_data")
    landmarks = ("cars_t*", "car_ims", "cars_annos.mat", "devkit/cars_*", "t*/*[ _]20[01][0-9]")
    layout = (
        "a copy fetched by hand (Kaggle has several): cars_train/ and cars_test/ with "
        "devkit/cars_train_annos.mat and cars_test_annos_withlabels.mat; or car_ims/ with "
        "cars_annos.mat; or train/ and test/ with a folder per class"
    )
    published_sizes = (8144, 8041)

    @cached_property
    def class_names(self) -> list[str]:
        """The models in their official order, which is not alphabetical."""
        return files(__package__).joinpath("cars_classes.txt").read_text("utf-8").splitlines()

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the official split from whichever layout is there."""
        if (self.folder / "car_ims").is_dir():
            return self._from_one_list()
        read = self._from_class_folders if subfolders(self.folder / "train") else self._from_devkit
        return {split: read(split) for split in _ANNOTATIONS}

    def _from_one_list(self) -> dict[Split, list[Sample]]:
        splits: dict[Split, list[Sample]] = {"train": [], "test": []}
        images = self._innermost("car_ims")
        with self.parsing(self.folder / "cars_annos.mat") as path:
            for row in _annotations(path):
                name = row["relative_im_path"]
                sample = self._sample(name, images / Path(name).name, row)
                splits["test" if row["test"] else "train"].append(sample)
        return splits

    def _from_devkit(self, split: Split) -> list[Sample]:
        images = self._innermost(f"cars_{split}")
        places = ("", "devkit", "car_devkit/devkit")
        paths = [self.folder / place / _ANNOTATIONS[split] for place in places]
        path = next(filter(Path.exists, paths), None)
        if path is None:
            raise DataError(
                f"{_ANNOTATIONS[split]} is not in {self.folder} or its devkit/, and no other file "
                f"labels cars_{split}/: the devkit's test file has no classes, and cars_annos.mat "
                "numbers the images differently. Fetch it and put it there."
            )
        with self.parsing(path):
            return [
                self._sample(f"{split}/{row['fname']}", images / row["fname"], row)
                for row in _annotations(path)
            ]

    def _from_class_folders(self, split: Split) -> list[Sample]:
        labels = {_key(name): label for label, name in enumerate(self.class_names)}
        # Unless it was replaced, the slash in one name makes a folder within a folder.
        labels |= {_key(name.split("/")[0]): at for at, name in enumerate(self.class_names)}
        return with_flat_ids(class_folder_samples(self.folder / split, labels, _key), split)

    def _innermost(self, name: str) -> Path:
        doubled = self.folder / name / name
        return doubled if doubled.is_dir() else doubled.parent

    def _sample(self, name: str, image: Path, row: dict[str, Any]) -> Sample:
        # MATLAB counts from 1, and includes both ends.
        left, top, right, bottom = (int(row[f"bbox_{edge}"]) for edge in ("x1", "y1", "x2", "y2"))
        label = range(self.num_classes).index(int(row["class"]) - 1)
        return Sample(name, label, image, Boxes(((left - 1, top - 1, right, bottom),)))


def _annotations(path: Path) -> list[dict[str, Any]]:
    from scipy.io import loadmat  # Slow to import, and only some layouts need it.

    return loadmat(path, simplify_cells=True)["annotations"]


def _key(name: str) -> str:
    """Keep what survives in a folder's name: copies respell spaces, dots and the slash."""
    return "".join(filter(str.isalnum, name)).casefold()
