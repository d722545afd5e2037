"""Another dataset with cues on its images, so that what a model may rely on is known."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, Self, get_args

import numpy as np

from lightning_xai.core import Task
from lightning_xai.core.errors import InputError, check_choice, near_names
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.datasets.planted.base import PaintedDataModule, PaintedSamples
from lightning_xai.data.datasets.planted.marks import Mark
from lightning_xai.data.datasets.planted.painting import Painter, Picture, classes_of
from lightning_xai.data.hashing import hash_files
from lightning_xai.data.loading import ImageDataset
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split
from lightning_xai.data.transforms import EvaluationTransform

PlantedRegions = Literal["source", "marks"]


class Planted(PaintedDataModule):
    """Another dataset, with marks, backgrounds or tints on some of its images.

    Marks are drawn before an image is cropped or augmented, inside the part that evaluation
    keeps. One that is not fixed overlaps no other. The ids and the splits are the source's, and
    a model that is trained here counts as trained on the source's images.

    Args:
        source: Gives the images, the classes, the augmentation, the batch size and the workers.
        marks: The cues: each a :class:`Mark`, or a dict of its options.
        regions: An image's mask is that of the ``source``, or covers those of its ``marks`` that
            name its class. An image without such a mark then has none.
        apply: The indices of marks to put on every image. No other mark moves for them.
        withhold: Those of marks to leave off every image.
        seed: With an image's id, decides its marks and their places. The training seed does not.

    Example:
        >>> from lightning_xai.data import Synthetic
        >>> corner = Mark("square", classes=[0], size=0.25, place=(0, 0))
        >>> data = Planted(Synthetic(test_size=4, image_size=32), [corner])
        >>> data.intervened(apply=[0]).picture("test", 1).marks[0].box
        (0.0, 0.0, 0.25, 0.25)
    """

    def __init__(
        self,
        source: ImageDataModule,
        # The dict comes first, since a stored config may not make the parser import Mark.
        marks: Sequence[dict[str, Any] | Mark],
        regions: PlantedRegions = "source",
        apply: list[int] | None = None,
        withhold: list[int] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(marks, list | tuple):
            raise InputError(f"marks is {marks!r}. Give a list of marks.")
        check_choice("Planted's regions", regions, get_args(PlantedRegions))
        self.marks = list(map(_as_mark, marks))
        self.regions, self.seed = regions, seed
        self.apply, self.withhold = sorted({*(apply or ())}), sorted({*(withhold or ())})
        for index in (*self.apply, *self.withhold):
            check_choice("A mark to apply or withhold", index, range(len(marks)))
        if both := {*self.apply} & {*self.withhold}:
            raise InputError(f"Mark {min(both)} is both applied and withheld. Choose one.")
        if regions == "marks" and all(mark.classes is None for mark in self.marks):
            raise InputError(
                "regions is 'marks', and no mark names a class, so no image would have a mask. "
                "Give a mark its classes."
            )
        for mark in self.marks:
            _ = mark.artwork if mark.has_place else mark.files
        super().__init__(source)

    def picture(self, split: Split, position: int) -> Picture:
        """Return an image of a split before cropping, with the box and the mask of each mark."""
        samples = self.dataset(split).samples
        assert isinstance(samples, _PlantedSamples)
        return samples.picture(position)[0]

    def intervened(self, apply: Sequence[int] = (), withhold: Sequence[int] = ()) -> "Planted":
        """Return the same data with these marks on every image, and those on none."""
        return Planted(self.source, self.marks, self.regions, [*apply], [*withhold], self.seed)

    def describe(self) -> dict[str, Any]:
        """Return the source's facts, with ``contents`` that also cover the marks."""
        description = self.source.describe()
        for split, dataset in self._all_datasets().items():
            description[split] = description[split] | {"masks": dataset.mask_count}
        looks = [
            (mark.stored() | {"file": None}, self._hashes(mark)[0]["hash"].tolist())
            for mark in self.marks
        ]
        settings = json.dumps(
            [looks, self.regions, self.apply, self.withhold, self.seed], sort_keys=True
        )
        return self._with_own_contents(description, settings)

    def for_task(self, task: Task | None) -> Self:
        """Return the marks on the source as a model of this task needs it."""
        return self._over(self.source.for_task(task))

    def last_modified(self) -> float | None:
        """Return when the source or a mark's picture was last changed."""
        times = [self.source.last_modified(), *(self._hashes(mark)[1] for mark in self.marks)]
        return max(filter(None, times), default=None)

    def _options(self) -> dict[str, Any]:
        chosen = {"apply": self.apply or None, "withhold": self.withhold or None}
        marks = [mark.stored() for mark in self.marks]
        return {"marks": marks, "regions": self.regions, **chosen, "seed": self.seed}

    def _painted(self, _split: Split, plain: ImageDataset) -> ImageDataset:
        labels = [self._labels(mark) for mark in self.marks]
        painter = Painter(self.marks, labels, self.seed, self.apply, self.withhold)
        samples = _PlantedSamples(plain, painter, self.source._evaluation, self.regions)
        return ImageDataset(samples, plain.transform, plain.cache, None, plain.channels)

    def _labels(self, mark: Mark) -> frozenset[int] | None:
        if mark.classes is None:
            return None
        names, source = self.class_names, type(self.source).__name__
        if self.task == "regression":
            raise InputError(
                f"A mark names classes, and {source} is regression data. Leave classes out."
            )
        for one in mark.classes:
            if one not in names and not (type(one) is int and 0 <= one < len(names)):
                raise InputError(
                    f"A mark names the class {one!r}, which {source} lacks. Give a class's name, "
                    f"or an index from 0 to {len(names) - 1}.{near_names(str(one), names)}"
                )
            if isinstance(one, int) and str(one) in names and names[one] != str(one):
                raise InputError(
                    f"A mark's class {one} could be the one of that name, or {names[one]!r}, which "
                    "has that index. Give the name, in quotes."
                )
        return frozenset(one if isinstance(one, int) else names.index(one) for one in mark.classes)

    @staticmethod
    def _hashes(mark: Mark) -> tuple[np.ndarray, float | None]:
        return hash_files(list(map(bytes, mark.files)), images=False)


@dataclass(frozen=True, eq=False)
class _PlantedSamples(PaintedSamples):
    """The samples of a split with their marks, each made on request."""

    plain: ImageDataset
    painter: Painter
    view: EvaluationTransform
    regions: PlantedRegions

    def __len__(self) -> int:
        return len(self.plain)

    def _sample(self, at: int) -> Sample:
        sample = self.plain.samples[at]
        pair = LazyArray(partial(self._pair, at), sample.id)
        if self.regions == "marks":
            has_mask = bool(self.painter.deciding(sample, classes_of(sample)))
        else:
            has_mask = sample.mask is not None
        return replace(sample, image=pair, mask=pair if has_mask else None)

    def picture(self, position: int) -> tuple[Picture, np.ndarray | None]:
        """Return an image with its marks, and the source's mask."""
        plain, sample = self.plain, self.plain.samples[position]
        image, mask = sample.read(
            plain.transform.min_side, plain.scaling, plain._profiles, plain.channels
        )
        return self.painter.paint(sample, image, mask, self.view.box(image.shape)), mask

    def _pair(self, position: int) -> tuple[np.ndarray, np.ndarray | None]:
        (picture, mask), sample = self.picture(position), self.plain.samples[position]
        if self.regions == "marks":
            layers = [[label] for label in sample.objects] or [[*classes_of(sample)]]
            mask = np.zeros((*picture.foreground.shape, len(layers)), bool)
            for layer, classes in enumerate(layers):
                for at in self.painter.deciding(sample, classes):
                    mask[..., layer] |= picture.marks[at].mask
            mask = mask if sample.objects else mask[..., 0]
        return picture.image, mask


def _as_mark(mark: object) -> Mark:
    if isinstance(mark, Mark):
        return mark
    if not isinstance(mark, Mapping):
        raise InputError(f"A mark is {mark!r}. Give a Mark, or a dict of its options.")
    options = [option.name for option in fields(Mark)]
    for name in mark:
        if name not in options:
            raise InputError(f"A mark has no option {name!r}.{near_names(str(name), options)}")
    return Mark(**mark)
