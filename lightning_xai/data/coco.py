"""COCO's validation images, from "Microsoft COCO: Common Objects in Context"."""

from functools import cached_property, partial
from typing import Any

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import DataError, InputError
from lightning_xai.data.coco_annotations import Annotations, Region, draw_regions, read_annotations
from lightning_xai.data.coco_classes import IMAGENET_OUTPUTS
from lightning_xai.data.disk import DiskDataModule
from lightning_xai.data.download import Archive
from lightning_xai.data.pairing import (
    are_imagenets,
    are_numbers,
    class_finder,
    match_classes,
    with_names,
)
from lightning_xai.data.sample import Recipe, Sample
from lightning_xai.data.splits import Split
from lightning_xai.data.transforms import Resize

_SITE = "http://images.cocodataset.org"
_INSTANCES = "annotations/instances_val2017.json"
_PUBLISHED_SIZE = 5000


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
                masks = Recipe(partial(draw_regions, kept), outlines)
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
