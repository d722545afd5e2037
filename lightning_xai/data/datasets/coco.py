"""COCO's validation images, from "Microsoft COCO: Common Objects in Context"."""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.data.disk import DiskDataModule
from lightning_xai.data.download import Archive
from lightning_xai.data.pairing import (
    are_imagenets,
    are_numbers,
    class_finder,
    match_classes,
    with_names,
)
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split
from lightning_xai.data.transforms import Resize

#: A mask as pycocotools encodes it.
Encoded = Any

_SITE = "http://images.cocodataset.org"
_INSTANCES = "annotations/instances_val2017.json"
_PUBLISHED_SIZE = 5000
#: ImageNet's counterparts of COCO's categories.
# A class is listed if COCO files that thing under the category. Left out are categories of which
# ImageNet has only a rare kind (person: groom; knife: cleaver) or a namesake (kite: the bird).
IMAGENET_OUTPUTS: dict[str, tuple[int, ...]] = {
    "bicycle": (444, 671),
    "car": (436, 468, 511, 609, 627, 656, 661, 751, 817),
    "motorcycle": (665, 670),
    "airplane": (404, 895),
    "bus": (654, 779, 874),
    "train": (466, 547, 565, 705, 820, 829),
    "truck": (555, 569, 675, 717, 864, 867),
    "boat": (472, 484, 510, 554, 576, 625, 628, 724, 780, 814, 871, 914),
    "traffic light": (920,),
    "parking meter": (704,),
    "bench": (703,),
    "bird": (*range(7, 25), *range(80, 101), *range(127, 147)),
    "cat": (*range(281, 286),),
    "dog": (*range(151, 269),),
    "horse": (339,),
    "sheep": (348, 349),
    "cow": (345,),
    "elephant": (101, 385, 386),
    "bear": (*range(294, 298),),
    "zebra": (340,),
    "backpack": (414,),
    "umbrella": (879,),
    "handbag": (748,),
    "tie": (457, 906),
    "skis": (795,),
    "sports ball": (429, 430, 522, 574, 722, 768, 805, 852, 890),
    "tennis racket": (752,),
    "bottle": (440, 720, 737, 898, 907),
    "wine glass": (572,),
    "cup": (504, 968),
    "bowl": (659, 809),
    "banana": (954,),
    "apple": (948,),
    "sandwich": (933,),
    "orange": (950,),
    "broccoli": (937,),
    "hot dog": (934,),
    "pizza": (963,),
    "chair": (423, 559, 765, 857),
    "couch": (831,),
    "potted plant": (738,),
    "bed": (564,),
    "dining table": (532,),
    "toilet": (861,),
    "tv": (664, 782, 851),
    "laptop": (620, 681),
    "mouse": (673,),
    "remote": (761,),
    "keyboard": (508,),
    "cell phone": (487,),
    "microwave": (651,),
    "oven": (827,),
    "toaster": (859,),
    "sink": (896,),
    "refrigerator": (760,),
    "book": (917, 921),
    "clock": (409, 530, 892),
    "vase": (883,),
    "teddy bear": (850,),
    "hair drier": (589,),
}


class Region(NamedTuple):
    """All the instances of a category in an image, and the share of the image that they cover."""

    label: int
    area: float
    encoded: Encoded


class Annotations(NamedTuple):
    """The categories in the order of their ids, and each file's regions, the largest first."""

    class_names: list[str]
    regions: dict[str, list[Region]]


def read_annotations(path: Path) -> Annotations:
    """Read an instances file. Crowds count as instances."""
    content = json.loads(path.read_bytes())
    categories = _by_key(content["categories"], "id")
    labels = {number: label for label, number in enumerate(sorted(categories, key=int))}
    images = _by_key(content["images"], "id")
    sizes = {number: (int(one["height"]), int(one["width"])) for number, one in images.items()}
    parts: dict[int, dict[int, list[Encoded]]] = {number: defaultdict(list) for number in images}
    for instance in content["annotations"]:
        try:
            number, label = instance["image_id"], labels[instance["category_id"]]
            parts[number][label] += _encode(instance["segmentation"], *sizes[number])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"found no {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"annotation {instance.get('id')}: {cause}") from None
    return Annotations(
        [categories[number]["name"] for number in labels],
        {
            name: _merged(parts[image["id"]], math.prod(sizes[image["id"]]))
            for name, image in sorted(_by_key(content["images"], "file_name").items())
        },
    )


def draw_regions(regions: Sequence[Region]) -> np.ndarray:
    """Return (H, W, K) masks of 0 and 1."""
    return _decode([region.encoded for region in regions])


def _by_key(rows: list[dict[str, Any]], key: str) -> dict[Any, dict[str, Any]]:
    found: dict[Any, dict[str, Any]] = {}
    for row in rows:
        if found.setdefault(row[key], row) is not row:
            raise ValueError(f"the {key} {row[key]} is listed twice")
    return found


def _merged(parts: dict[int, list[Encoded]], pixels: int) -> list[Region]:
    from pycocotools import mask as run_lengths

    merged = {label: run_lengths.merge(encoded) for label, encoded in parts.items() if encoded}
    regions = [Region(at, int(run_lengths.area(one)) / pixels, one) for at, one in merged.items()]
    return sorted(regions, key=lambda region: (-region.area, region.label))


def _encode(segmentation: Any, height: int, width: int) -> list[Encoded]:
    """Check what pycocotools' C code takes on trust, and encode it."""
    from pycocotools import mask as run_lengths

    if not isinstance(segmentation, dict):
        polygons = [np.array(points, float).reshape(-1, 2) for points in segmentation]
        if not polygons:
            raise ValueError("it has no outline")
        if not all(np.isfinite(points).all() for points in polygons):
            raise ValueError("its outline has a point that is not a number")
        if not all((abs(points) <= (2 * width, 2 * height)).all() for points in polygons):
            raise ValueError(f"its outline lies far outside the image of {width} × {height}")
        # Two points enclose nothing, and would be taken for a box.
        outlines = [points.ravel().tolist() for points in polygons if len(points) > 2]
        return run_lengths.frPyObjects(outlines, height, width) if outlines else []
    size, counts = [int(side) for side in segmentation["size"]], segmentation["counts"]
    if size == [height, width]:
        if isinstance(counts, str):
            encoded: Encoded = run_lengths.encode(_decode([{"size": size, "counts": counts}]))
            if encoded[0]["counts"] == counts.encode():
                return encoded
        elif sum(runs := [int(run) for run in counts]) == height * width and min(runs) >= 0:
            return run_lengths.frPyObjects([{"size": size, "counts": runs}], height, width)
    raise ValueError(f"its run lengths do not fill the image of {width} × {height}")


def _decode(encoded: list[Encoded]) -> np.ndarray:
    from pycocotools import mask as run_lengths

    with warnings.catch_warnings():
        # pycocotools' array wrapper predates NumPy 2.
        warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
        return run_lengths.decode(encoded)


class COCO(DiskDataModule):
    """Scenes of several objects with their outlines: ``val2017``, all of it as the test split.

    An object is all the instances of a category in an image, and the image's label is that of its
    largest. Once paired with a model, only categories that the model knows are objects. Images
    that have no object are left out.

    Args:
        min_area: Drop objects that cover less than this share of their image.
        min_probability: Do not explain objects to which the model gives a lower probability.
        resize: How images become square: ``squash`` keeps all of each, ``crop`` its middle.
        **options: See :class:`DiskDataModule`.
    """

    folder_names = ("coco", "coco2017", "COCO", "mscoco")
    landmarks = (_INSTANCES, "val2017", "images/val2017")
    layout = f"val2017/ and {_INSTANCES}"
    archives = (
        Archive(f"{_SITE}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
        Archive(
            f"{_SITE}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c"
        ),
    )
    splits = ("test",)
    several_objects = True

    def __init__(
        self,
        min_area: float = 0.01,
        min_probability: float = 1e-4,
        resize: Resize = "squash",
        **options: Any,
    ) -> None:
        super().__init__(resize=resize, **options)
        for name, value in (("min_area", min_area), ("min_probability", min_probability)):
            if not 0 <= value < 1:
                raise InputError(f"{name} is {value}. Give a share from 0 to below 1.")
        self.min_area = min_area
        self.min_probability = min_probability
        self._unpaired: set[int] = set()

    @property
    def class_names(self) -> list[str]:
        """The categories, in the order of their ids."""
        return self._annotations.class_names

    def pair_with(self, model: Classifier) -> list[tuple[int, ...]]:
        """Return each category's counterparts among the model's outputs, which may be none.

        The model's classes are ImageNet's, or mostly COCO's own categories. A model without names
        has 1000 outputs, taken for ImageNet's, or one for each category.
        """
        outputs = self._counterparts(with_names(model, self.image_size).class_names or ())
        self._unpaired = {label for label, found in enumerate(outputs) if not found}
        self._list_anew()
        return outputs

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images that have an object."""
        listed = self._annotations.regions
        if len(listed) != _PUBLISHED_SIZE:
            self._warn(
                f"{self.folder} lists {len(listed):,} images, where the original has "
                f"{_PUBLISHED_SIZE:,}."
            )
        nested = self.folder / "images" / "val2017"
        folder = nested if nested.is_dir() else self.folder / "val2017"
        samples = []
        for name, regions in listed.items():
            if kept := self._objects(regions):
                labels = tuple(region.label for region in kept)
                outlines = [(region.encoded["size"], region.encoded["counts"]) for region in kept]
                masks = LazyArray(partial(draw_regions, kept), outlines)
                samples.append(Sample(f"val2017/{name}", labels[0], folder / name, masks, labels))
        if not samples:
            known = ", in a category that the model knows" if self._unpaired else ""
            raise DataError(
                f"No image in {self.folder} has an object that covers {self.min_area} of it"
                f"{known}. Lower min_area, or check the annotations."
            )
        return {"train": [], "test": samples}

    def describe(self) -> dict[str, Any]:
        """Add the number of ``objects`` in use, and of images left out ``without_objects``."""
        description = super().describe()
        listed = self._annotations.regions.values()
        description["test"] |= {
            "objects": sum(len(sample.objects) for sample in self._datasets["test"].samples),
            "without_objects": sum(not self._objects(regions) for regions in listed),
        }
        return description

    @cached_property
    def _annotations(self) -> Annotations:
        with self.parsing(self.folder / _INSTANCES) as path:
            return read_annotations(path)

    def _objects(self, regions: list[Region]) -> list[Region]:
        large = (one for one in regions if one.area > 0 and one.area >= self.min_area)
        return [one for one in large if one.label not in self._unpaired]

    def _counterparts(self, names: tuple[str, ...]) -> list[tuple[int, ...]]:
        if are_imagenets(names) or (are_numbers(names) and len(names) == 1000):
            return [IMAGENET_OUTPUTS.get(name, ()) for name in self.class_names]
        if are_numbers(names):
            return [(index,) for index in match_classes(self.class_names, names)]
        find = class_finder(names)
        outputs = [tuple(find(name)) for name in self.class_names]
        paired = {index for found in outputs for index in found}
        others = [name for index, name in enumerate(names) if index not in paired]
        # A few matches in a long list may be namesakes: a kite that is a bird, a live mouse.
        if len(others) > len(paired):
            raise InputError(
                f"The model's classes are not ImageNet's, and {len(others)} of the {len(names)}, "
                f"such as {others[0]!r}, are not COCO's categories. Evaluate a model of either "
                "kind, or give this one COCO's names for its classes."
            )
        if others:
            self._warn(
                f"{len(others)} of the model's classes, such as {others[0]!r}, are not COCO's "
                "categories, and are not explained."
            )
        return outputs
