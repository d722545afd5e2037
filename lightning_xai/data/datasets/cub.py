"""CUB-200-2011, from "The Caltech-UCSD Birds-200-2011 Dataset"."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, Literal

from lightning_xai.core.errors import DataError, InputError
from lightning_xai.data.disk import DiskDataModule, read_rows
from lightning_xai.data.download import Archive
from lightning_xai.data.masks import read_mask
from lightning_xai.data.sample import Boxes, LazyArray, PixelSource, Sample
from lightning_xai.data.splits import Split

_SITE = "https://data.caltech.edu/records"
_SPLIT_FLAGS: dict[str, Split] = {"1": "train", "0": "test"}


class CUB(DiskDataModule):
    """200 species of bird: 4,795 / 1,199 / 5,794 images.

    Args:
        regions: What the masks are: ``segmentations``, from the folder of that name in or beside
            the dataset's, or ``boxes``. By default the first, or the second if there are none.
        **options: See :class:`DiskDataModule`.
    """

    folder_names = ("CUB_200_2011", "cub_200_2011", "cub")
    landmarks = ("image_class_labels.txt", "train_test_split.txt", "images/001.*")
    layout = "images/, images.txt, classes.txt, image_class_labels.txt and train_test_split.txt"
    archives = (
        Archive(
            f"{_SITE}/65de6-vp158/files/CUB_200_2011.tgz?download=1",
            "97eceeb196236b17998738112f37df78",
            top="CUB_200_2011",
        ),
        Archive(
            f"{_SITE}/w9d68-gec53/files/segmentations.tgz?download=1",
            "4d47ba1228eae64f2fa547c47bc65255",
        ),
    )
    published_sizes = (5994, 5794)
    default_val_fraction = 0.2

    def __init__(
        self, *args: Any, regions: Literal["segmentations", "boxes"] | None = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        if regions not in (None, "segmentations", "boxes"):
            raise InputError(f"regions is {regions!r}. Give 'segmentations', 'boxes' or null.")
        self.regions = regions

    @cached_property
    def class_names(self) -> list[str]:
        """The species, without their numbers."""
        with self.parsing(self.folder / "classes.txt") as path:
            names = {int(number): name for number, name in read_rows(path)}
            return [names[at + 1].partition(".")[2].replace("_", " ") for at in range(len(names))]

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images of the official split."""
        with self.parsing(self.folder / "images.txt") as path:
            files = {row[0]: row[1] for row in read_rows(path)}
        with self.parsing(self.folder / "image_class_labels.txt") as path:
            rows = {number: int(label) - 1 for number, label in read_rows(path)}
            labels = {number: range(self.num_classes).index(rows[number]) for number in files}
        masks = self._masks(files)
        splits: dict[Split, list[Sample]] = {"train": [], "test": []}
        with self.parsing(self.folder / "train_test_split.txt") as path:
            flags = {number: _SPLIT_FLAGS[flag] for number, flag in read_rows(path)}
            for number, name in files.items():
                image = self.folder / "images" / name
                splits[flags[number]].append(Sample(name, labels[number], image, masks.get(number)))
        return splits

    def _variant(self) -> str:
        return "boxes" if self.regions == "boxes" else ""

    def _masks(self, files: dict[str, str]) -> Mapping[str, PixelSource | Boxes]:
        if self.regions != "boxes" and (segmentations := self._segmentations(files)):
            return segmentations
        if self.regions == "segmentations":
            raise DataError(
                f"There are no segmentations in {self.folder} or beside it. Unpack "
                f"{self.archives[1].url} there, or give --data.regions boxes."
            )
        path, boxes = self.folder / "bounding_boxes.txt", {}
        if path.exists():
            with self.parsing(path):
                for number, *box in read_rows(path):
                    left, top, width, height = map(float, box)
                    boxes[number] = Boxes(((left, top, left + width, top + height),))
        elif self.regions == "boxes":
            raise DataError(f"{path} is missing. Restore it from the dataset's archive.")
        return boxes

    def _segmentations(self, files: dict[str, str]) -> dict[str, PixelSource]:
        masks: dict[str, PixelSource] = {}
        for parent in (self.folder, self.folder.absolute().parent):
            if not masks and (folder := parent / "segmentations").is_dir():
                for number, name in files.items():
                    if (path := (folder / name).with_suffix(".png")).is_file():
                        masks[number] = LazyArray(partial(read_mask, path, soft=True), "soft", path)
        return masks
