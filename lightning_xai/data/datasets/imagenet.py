"""ImageNet-1k, from "ImageNet Large Scale Visual Recognition Challenge"."""

import csv
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

from lightning_xai.core.errors import DataError
from lightning_xai.data.class_folders import class_folder_samples, subfolders, with_flat_ids
from lightning_xai.data.disk import read_rows
from lightning_xai.data.indexed import IndexedDataModule
from lightning_xai.data.pairing import imagenet_classes
from lightning_xai.data.sample import Boxes, Sample
from lightning_xai.data.splits import Split

_DEVKIT = "ILSVRC2012_devkit_t12"
_SOLUTION = "LOC_{}_solution.csv"


class ImageNet(IndexedDataModule):
    """ImageNet-1k or any subset of its classes, with boxes as masks. Its ``val`` is the test set.

    Labels are always the indices of a 1000-class model. The files are fetched by hand.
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

    def _sources(self) -> list[Path]:
        val, train = (self.folder / _SOLUTION.format(split) for split in ("val", "train"))
        sources = [self._images("train"), self._images("val"), train, val]
        # With Kaggle's list, 50,000 XML files are neither read nor worth mtimes.
        if self._has_rows(val):
            return sources
        return [*sources, self.folder / _DEVKIT / "data", self._xml_folder()]

    def _has_rows(self, path: Path) -> bool:
        if not path.exists():
            return False
        with self.parsing(path), path.open(encoding="utf-8-sig", newline="") as file:
            return any(csv.DictReader(file))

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
        solution = {}
        with self.parsing(path), path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                words = row["PredictionString"].split()
                if words[0] not in imagenet_classes():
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
            wnids = {
                int(synset["ILSVRC2012_ID"]): synset["WNID"]
                for synset in synsets
                if synset["WNID"] in imagenet_classes()
            }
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
