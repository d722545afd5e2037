"""What data modules share that paint on the images of another."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from lightning_xai.core import Classifier, derive_seed
from lightning_xai.core.errors import InputError, counted
from lightning_xai.core.history import History
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.catalogue import Catalogue
from lightning_xai.data.loading import ImageDataset
from lightning_xai.data.partition import Partition
from lightning_xai.data.sample import Sample
from lightning_xai.data.splits import Split
from lightning_xai.data.transforms import EvaluationTransform, Library

_INHERITED = (
    *("task", "splits", "library", "several_objects", "min_probability", "missing", "limit"),
    *("cache", "given_view", "image_size", "resize", "crop_fraction", "interpolation"),
    "is_tolerant",
)


class PaintedSamples(Sequence[Sample]):
    """The samples of a split, each made on request."""

    def __getitem__(self, key: Any) -> Any:
        at = range(len(self))[key]
        return [*map(self._sample, at)] if isinstance(at, range) else self._sample(at)

    @abstractmethod
    def _sample(self, at: int) -> Sample:
        """Return the one at a position from 0."""


class PaintedDataModule(ImageDataModule):
    """Keeps a source's ids, splits and view. A subclass sets its options before it calls this."""

    draws_marks: ClassVar[bool] = True

    def __init__(self, source: ImageDataModule) -> None:
        if not isinstance(source, ImageDataModule):
            raise InputError(
                f"{type(self).__name__}'s source is a {type(source).__name__}. Give a data module, "
                "such as Folder(root=...) or TorchDataset(...)."
            )
        super().__init__(source.image_size, source.batch_size, source.num_workers)
        self._wrapped: object = None
        self._wrap(source)

    @property
    def class_names(self) -> list[str]:
        """The source's."""
        return self.source.class_names

    @property
    def channels(self) -> int:
        """The source's."""
        return self.source.channels

    @property
    def resolved_options(self) -> dict[str, Any]:
        """The source's."""
        return self.source.resolved_options

    def prepare_data(self) -> None:
        """Find or download the source."""
        self.source.prepare_data()

    def setup(self, stage: str | None = None) -> None:
        """Set up the source, and refuse marks that do not fit it."""
        self.source.setup(stage)
        super().setup(stage)

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images of each split. Each is painted when it is read."""
        return {split: list(one.samples) for split, one in self._all_datasets().items()}

    def dataset(self, split: Split) -> ImageDataset:
        """Return a split, unless the source refuses it."""
        self.source.dataset(split)
        return super().dataset(split)

    def pair_with(self, model: Classifier) -> list[tuple[int, ...]]:
        """Pair the source's classes with the model's outputs."""
        return self.source.pair_with(model)

    def last_modified(self) -> float | None:
        """Return the source's."""
        return self.source.last_modified()

    def catalogue(self) -> Catalogue:
        """Return the source's, whose images have no marks."""
        return self.source.catalogue()

    def partition(self) -> Partition:
        """Return the source's."""
        return self.source.partition()

    def history_after_training(self) -> History:
        """Return the source's."""
        return self.source.history_after_training()

    def follow(self, history: History) -> None:
        """Mark the source's images as a model's history leaves them."""
        self._wrap(self.source.for_history(history))

    def for_history(self, history: History) -> Self:
        """Return the marks on the source as it is after a model's history."""
        return self._over(self.source.for_history(history))

    def for_evaluation(self) -> Self:
        """Return the marks on the source as it is used only to evaluate."""
        return self._over(self.source.for_evaluation())

    def tolerant(self) -> Self:
        """Return the marks on a source that lists its unreadable files."""
        return self._over(self.source.tolerant())

    def framed_for(self, model: Classifier) -> Self:
        """Return the marks on the source as the model expects it."""
        return self._over(self.source.framed_for(model))

    def resized_by(self, library: Library) -> Self:
        """Return the marks on the source as that library resizes it."""
        return self._over(self.source.resized_by(library))

    @abstractmethod
    def _options(self) -> dict[str, Any]:
        """Return plain values, so that a run from Python stores a config that makes this again."""

    @abstractmethod
    def _painted(self, split: Split, plain: ImageDataset) -> ImageDataset:
        """Return one of the source's splits with its marks."""

    def _with_own_contents(self, description: dict[str, Any], settings: str) -> dict[str, Any]:
        # The ids count too, since they decide what is done to each image.
        contents = derive_seed(description["contents"], description["digest"], settings)
        return description | {"contents": f"{contents:016x}"}

    def _already_framed(self, samples: PaintedSamples, plain: ImageDataset) -> ImageDataset:
        """Return a split of images that were painted as the model sees them."""
        whole = EvaluationTransform(self.image_size, "squash", 1.0, "bilinear", "opencv")
        return ImageDataset(samples, whole, plain.cache, None, plain.channels)

    def _over(self, source: ImageDataModule) -> Self:
        if source is self.source:
            return self
        other = copy.copy(self)
        other._wrap(source)
        return other

    def _wrap(self, source: ImageDataModule) -> None:
        self.source = source
        vars(self).update({name: getattr(source, name) for name in _INHERITED})
        self.constructor_call = (), {"source": source, **self._options()}

    def _require_known(self, split: Split) -> None:
        """Leave it to the source, which has the history."""

    def _all_datasets(self) -> dict[Split, ImageDataset]:
        # The source makes a new dict whenever its images change.
        if (plain := self.source._all_datasets()) is not self._wrapped:
            if self.draws_marks and self.channels not in (1, 3):
                raise InputError(
                    f"Marks are grey or in colour, and the images of {type(self.source).__name__} "
                    f"have {counted(self.channels, 'channel')}. Give images of 1 or 3."
                )
            self._datasets = {split: self._painted(split, one) for split, one in plain.items()}
            self._wrapped = plain
        return self._datasets
