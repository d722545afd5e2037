"""ImageNet-1k, from "ImageNet Large Scale Visual Recognition Challenge", and Imagenette."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from lightning_xai.core.errors import DataError
from lightning_xai.data.cache import CachedTable, cache_folder, cached
from lightning_xai.data.disk import (
    DiskDataModule,
    class_folder_samples,
    read_records,
    read_rows,
    subfolders,
    with_flat_ids,
)
from lightning_xai.data.download import Archive
from lightning_xai.data.mtimes import holds_at_least, is_reliable, is_unchanged, tree_stamps
from lightning_xai.data.pairing import imagenet_classes
from lightning_xai.data.sample import Boxes, Sample, SampleTable, to_columns
from lightning_xai.data.splits import Split, Splits

logger = logging.getLogger(__name__)

#: Fewer files are listed in about the time that checking an index would take.
MIN_FILES = 10_000
_DEVKIT = "ILSVRC2012_devkit_t12"
_SOLUTION = "LOC_{}_solution.csv"
_IMAGENETTE = {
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


class ImageNet(DiskDataModule):
    """ImageNet-1k or any subset of its classes, with boxes as masks. Its ``val`` is the test set.

    Labels are always the indices of a 1000-class model. The files are fetched by hand. Their
    listing is kept as an index in the cache, for all ranks and runs, until they change.
    """

    folder_names = ("imagenet", "ImageNet", "ILSVRC2012", "imagenet-object-localization-challenge")
    landmarks = ("ILSVRC/Data", "ILSVRC2012_[di]*", "train/n[01]*", "val/n[01]*", "val/ILSVRC*")
    layout = (
        "a copy fetched by hand from image-net.org or Kaggle and unpacked: train/ with a folder "
        "per WordNet id, and val/ with such folders too, or flat with LOC_val_solution.csv or "
        f"{_DEVKIT}/"
    )
    published_sizes = (1_281_167, 50_000)
    default_val_fraction = 0.01

    @cached_property
    def class_names(self) -> list[str]:
        """All 1000 names, whichever classes are present."""
        return list(imagenet_classes().values())

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List ``train`` for training and ``val`` for testing."""
        labels = {wnid: label for label, wnid in enumerate(imagenet_classes())}
        train = class_folder_samples(self._images("train"), labels)
        val, solution = self._images("val"), self._solution("val")
        if subfolders(val):
            test = with_flat_ids(class_folder_samples(val, labels), "val")
        else:
            wnids = {name: wnid for name, (wnid, _) in solution.items()} or self._devkit_wnids(val)
            test = [
                Sample(f"val/{name}.JPEG", labels[wnid], val / f"{name}.JPEG")
                for name, wnid in sorted(wnids.items())
            ]
        test = _with_boxes(test, solution) if solution else self._with_xml_boxes(test)
        return {"train": _with_boxes(train, self._solution("train")), "test": test}

    def _usable_samples(self) -> Splits:
        # A subclass may list other images, by options of which the index knows nothing.
        if cache_folder() is None or type(self) is not ImageNet:
            return super()._usable_samples()
        real = self.folder.resolve()
        sources = [real / source.relative_to(self.folder) for source in self._sources()]
        if not holds_at_least(sources, MIN_FILES):
            return super()._usable_samples()
        key = "ImageNet", list(map(str, sources))
        table, metadata = cached(key, lambda _: self._index(sources), _is_current)
        present, absent = {}, {}
        for split, names in metadata["absent"].items():
            rows = np.flatnonzero(table["is_test"].to_numpy() == (split == "test"))
            present[split] = SampleTable(self.folder, table, rows)
            absent[split] = [self.folder / name for name in names]
        self._check_listing(present, absent)
        for split, samples in present.items():
            # Not kept in the index, since resizing images in place changes no folder.
            if self._are_stale(split, samples.boxed()):
                present[split] = samples.without_boxes()
        annotations = (".csv", ".mat", ".txt", ".xml")
        self._parsed |= {Path(path) for path in metadata["stamps"] if path.endswith(annotations)}
        return present

    def _index(self, sources: list[Path]) -> CachedTable:
        logger.warning(f"Listing the images in {self.folder}, for an index in {cache_folder()}.")
        # Stamped first, so that a change during the listing leaves the index out of date.
        stamps = tree_stamps(sources)
        metadata = {"stamps": stamps, "reliable": is_reliable(stamps)}
        present, absent = self._listing()
        metadata["absent"] = {
            split: [str(path.relative_to(self.folder)) for path in paths]
            for split, paths in absent.items()
        }
        table = to_columns([*present["train"], *present["test"]], self.folder)
        is_test = pa.array(np.arange(len(table)) >= len(present["train"]))
        return CachedTable(table.append_column("is_test", is_test), metadata)

    def _sources(self) -> list[Path]:
        """Name all the files and folders that :meth:`list_samples` may read."""
        val, train = (self.folder / _SOLUTION.format(split) for split in ("val", "train"))
        sources = [self._images("train"), self._images("val"), train, val]
        # With Kaggle's list, 50,000 XML files are neither read nor worth checking.
        if val.exists():
            with self.parsing(val):
                if any(read_records(val)):
                    return sources
        return [*sources, self.folder / _DEVKIT / "data", self._xml_folder()]

    def _xml_folder(self) -> Path:
        folder = self.folder / "ILSVRC/Annotations/CLS-LOC/val"
        return folder if folder.is_dir() else self.folder / "val"

    def _images(self, split: str) -> Path:
        places = (f"ILSVRC/Data/CLS-LOC/{split}", f"ILSVRC2012_img_{split}")
        return next(filter(Path.is_dir, map(self.folder.joinpath, places)), self.folder / split)

    def _solution(self, split: str) -> dict[str, tuple[str, Boxes]]:
        """Read Kaggle's list, in which each image has a WordNet id and four edges per object."""
        path = self.folder / _SOLUTION.format(split)
        if not path.exists():
            return {}
        solution, known = {}, imagenet_classes()
        with self.parsing(path):
            for row in read_records(path):
                words = row["PredictionString"].split()
                if words[0] not in known:
                    raise KeyError(words[0])
                edges = [words[start + 1 : start + 5] for start in range(0, len(words), 5)]
                solution[row["ImageId"]] = words[0], _boxes(edges)
        return solution

    def _devkit_wnids(self, val: Path) -> dict[str, str]:
        """Read the devkit, whose own class ids are not the models' indices."""
        from scipy.io import loadmat  # Slow to import, and only this layout needs it.

        devkit = self.folder / _DEVKIT / "data"
        if not devkit.is_dir():
            raise DataError(
                f"{val} has no class folders, and nothing labels its images. Put "
                f"LOC_val_solution.csv or the unpacked {_DEVKIT}/ in {self.folder}."
            )
        with self.parsing(devkit / "meta.mat") as path:
            synsets = loadmat(path, simplify_cells=True)["synsets"]
            known = imagenet_classes()
            wnids = {int(s["ILSVRC2012_ID"]): s["WNID"] for s in synsets if s["WNID"] in known}
        with self.parsing(devkit / "ILSVRC2012_validation_ground_truth.txt") as path:
            rows = enumerate(read_rows(path), 1)
            return {f"ILSVRC2012_val_{number:08}": wnids[int(row[0])] for number, row in rows}

    def _with_xml_boxes(self, samples: list[Sample]) -> list[Sample]:
        folder, boxed = self._xml_folder(), []
        for sample in samples:
            if (path := folder / f"{Path(sample.id).stem}.xml").is_file():
                with self.parsing(path):
                    edges = [
                        [box.findtext(edge, "") for edge in ("xmin", "ymin", "xmax", "ymax")]
                        for box in ElementTree.parse(path).iterfind("object/bndbox")
                    ]
                    sample = replace(sample, mask=_boxes(edges))
            boxed.append(sample)
        return boxed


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
        labels = {wnid: label for label, wnid in enumerate(self._classes) if wnid in _IMAGENETTE}
        return {"train": self._in_folder("train", labels), "test": self._in_folder("val", labels)}

    @property
    def _classes(self) -> dict[str, str]:
        return imagenet_classes() if self.imagenet_labels else _IMAGENETTE

    def _in_folder(self, folder: str, labels: dict[str, int]) -> list[Sample]:
        samples = {one.id: one for one in self._every_class(self.folder / folder, labels)}
        if (path := self.folder / "noisy_imagenette.csv").exists():
            with self.parsing(path):
                for name in (row["path"] for row in read_records(path)):
                    if name.startswith(f"{folder}/") and name not in samples:
                        samples[name] = Sample(name, labels[name.split("/")[1]], self.folder / name)
        return [samples[name] for name in sorted(samples)]


def _is_current(index: CachedTable) -> bool:
    return index.metadata["reliable"] and is_unchanged(index.metadata["stamps"])


def _boxes(edges: list[list[str]]) -> Boxes:
    """Convert edges that count from 0 and include both ends."""
    numbers = (map(float, box) for box in edges)
    return Boxes(tuple((left, top, right + 1, bottom + 1) for left, top, right, bottom in numbers))


def _with_boxes(samples: list[Sample], solution: dict[str, tuple[str, Boxes]]) -> list[Sample]:
    names = (sample.id.rpartition("/")[2].rpartition(".")[0] for sample in samples)
    return [
        replace(sample, mask=solution[name][1]) if name in solution else sample
        for sample, name in zip(samples, names, strict=True)
    ]
