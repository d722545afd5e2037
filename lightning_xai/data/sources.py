"""From whatever a user gives as data to a data module: a path, a ``Dataset`` or a loader."""

import copy
import os
from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils import data as torch_data

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.core.checks import check_classifier
from lightning_xai.core.errors import check_choice, counted
from lightning_xai.core.history import UnrecordedRun
from lightning_xai.core.tasks import TASKS, Task
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.catalogue import Catalogue
from lightning_xai.data.datasets.folder.module import Folder
from lightning_xai.data.hashing import HASHES, IDENTIFYING, MANY, hash_array, hash_files, hash_of
from lightning_xai.data.image_files import is_readable_name
from lightning_xai.data.images import as_pixels
from lightning_xai.data.item_labels import ItemLabels, as_numbers
from lightning_xai.data.masks import as_mask
from lightning_xai.data.pairing import is_unnamed, with_names
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split

#: This many images are read twice at the start, to find a random transform early.
_READ_TWICE = 8


def as_datamodule(
    source: str | Path | ImageDataModule | torch_data.Dataset | torch_data.DataLoader,
    model: Classifier,
    split: Split = "test",
) -> ImageDataModule:
    """Return a data module that holds the images on which to evaluate a model.

    A folder that states no test split gives its validation split, or all its images if it states
    no splits. But a model that was trained on it gets its own test split. Its training images, and
    copies of them, are always left out.

    Args:
        source: A folder or a CSV, as :class:`Folder` reads them; a ``Dataset`` or ``DataLoader``,
            as :class:`TorchDataset` reads them; or a data module.
        model: From ``load_classifier``.
        split: The split that will be scored. For ``val``, a folder is divided as for training.

    Example:
        >>> import torch
        >>> model = Classifier(torch.nn.Flatten(), image_size=(8, 8), class_names=["cat", "dog"])
        >>> data = as_datamodule([(torch.rand(3, 8, 8), 1), (torch.rand(3, 8, 8), 0)], model)
        >>> data.class_names, data.preview(2).images.shape
        (['cat', 'dog'], torch.Size([2, 3, 8, 8]))
    """
    check_classifier(model)
    if isinstance(source, str | os.PathLike):
        source = Folder(root=str(Path(source).expanduser().resolve()))
    data = source if isinstance(source, ImageDataModule) else TorchDataset(source)
    if split == "test":
        data = data.for_evaluation()
    return data.framed_for(model).for_history(model.history)


class _Origin(NamedTuple):
    """Where an item is, below any ``Subset`` and ``ConcatDataset``."""

    dataset: Any
    id: str
    file: Path | None = None


class TorchDataset(ImageDataModule):
    """The items of a PyTorch dataset, all as the test split.

    An item is ``(image, label)`` or ``(image, label, mask)``. An image is a PIL image, or an array
    or a tensor of uint8 or of floats in [0, 1]. Images that all have the model's size are used as
    they are; others get the model's own resizing and crop.

    A label is the index of one of the model's outputs. If the dataset has ``classes``, as those
    of torchvision do, it is an index into these, and the outputs are found by name.

    For a multi-label model, a label is a row with a 1 or a 0 for each output, or for each of the
    ``classes``. For a regression, it is a number or a row of them.

    Each item is read once on construction, and only its label and hashes are kept. Its id is its
    path in an ``ImageFolder``, and otherwise its index in the dataset that a ``Subset`` is of.

    Args:
        source: The dataset, or a ``DataLoader``, whose order and batch size do not matter.
        task: By default the model's, if it states one. Otherwise rows of ones and zeros are
            multi-label, unless all are one-hot, and numbers with fractions are a regression's.
        **options: See :class:`ImageDataModule`.

    Example:
        >>> items = [(torch.rand(3, 8, 8), label) for label in (0, 1, 1)]
        >>> [sample.id for sample in TorchDataset(items).dataset("test").samples]
        ['000000', '000001', '000002']
    """

    splits = ("test",)

    def __init__(self, source: Any, task: Task | None = None, **options: Any) -> None:
        if isinstance(source, str):
            raise InputError(
                f"The data was a Python object ({source}), which a config cannot make again. Pass "
                "that object to lightning_xai.evaluate."
            )
        check_choice("task", task, (*TASKS, None))
        dataset, indices = _dataset_and_indices(source)
        super().__init__(**{"num_workers": getattr(source, "num_workers", 0), **options})
        origins = {index: _origin(dataset, index) for index in indices}
        self._description = f"{type(dataset).__name__} of {len(indices)} images"
        # A sampler or a Subset may name one image twice.
        by_id = {origin.id: index for index, origin in origins.items()}
        self._read_all(dataset, [(by_id[name], origins[by_id[name]]) for name in sorted(by_id)])
        datasets = [origin.dataset for origin in origins.values()]
        self._classes = _classes(datasets, self._labels.are_indices)
        self._given_task, self._names = task, list[str]()
        self._samples: list[Sample] = []
        # Labels that leave the task in doubt wait for a model that states it.
        if task := task or self._labels.task:
            self._read_for(task)

    @property
    def class_names(self) -> list[str]:
        """The dataset's ``classes``, or else the model's."""
        self._require_task()
        return self._names

    @property
    def resolved_options(self) -> dict[str, Any]:
        """The view, and a few words that stand for the dataset in a stored config."""
        return super().resolved_options | {"source": self._description}

    def for_task(self, task: Task | None) -> Self:
        """Return this data, or a copy that reads its labels for a model of this task.

        The indices of classes stay so for a multi-label model.
        """
        is_settled = task == self.task or (task == "multilabel" and self._labels.are_indices)
        if task is None or self._given_task or (self._samples and is_settled):
            return super().for_task(task)
        other = copy.copy(self)
        other._read_for(task)
        return other

    def framed_for(self, model: Classifier) -> Self:
        """Return a copy for this model. Images that have its size are not cropped again."""
        framed = copy.copy(self.for_task(model.stated_task))
        framed._require_task()
        height, width = min(self._shapes)
        fits = (
            len(self._shapes) == 1 and height == width and model.image_size in (None, (width,) * 2)
        )
        if fits and not self.given_view:
            framed.given_view = {"image_size": width, "resize": "crop", "crop_fraction": 1.0}
            framed._set_view(**self.view | framed.given_view)
        framed = ImageDataModule.framed_for(framed, model)
        is_binary = model.task == "multilabel" and framed.task == "multiclass"
        if framed._classes and not is_binary:
            return framed
        names = list(with_names(model, framed.image_size, framed.task).class_names or ())
        if is_binary and len(names) == 1:
            framed._classes = []
            framed._read_for("multilabel")
        if not framed._classes:
            framed._require_outputs(len(names))
            framed._names = names
        return framed

    def pair_with(self, model: Classifier) -> list[tuple[int, ...]]:
        """Pair by name if both have names. Otherwise a label is the index of its output."""
        named = with_names(model, self.image_size, self.task)
        count = len(named.class_names or ())
        if self._classes and not (is_unnamed(model) and count == self.num_classes):
            return super().pair_with(named)
        self._require_outputs(count)
        return [(label,) for label in range(self.num_classes)]

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the items. Each is read from the dataset again when it is needed."""
        self._require_task()
        return {"train": [], "test": self._samples}

    def catalogue(self) -> Catalogue:
        """Return the items, with the hashes that were taken on construction."""
        if self._catalogue is None:
            self._catalogue = Catalogue(self.list_samples(), self._hashes)
        return self._catalogue

    def describe(self) -> dict[str, Any]:
        """Let ``contents`` cover the pixels too, which a transform changes and a file does not."""
        description = super().describe()
        contents = hash_of(description["contents"].encode(), self._pixel_hashes)
        return description | {"contents": f"{contents:016x}"}

    def _require_known(self, split: Split) -> None:
        for run in self._known_history:
            if isinstance(run, UnrecordedRun):
                self._warn_of_unknown(run)

    def _read_all(self, dataset: Any, items: list[tuple[int, _Origin]]) -> None:
        if len(items) >= MANY:
            self._warn(f"Reading the {len(items):,} items of {type(dataset).__name__} once.")
        self._items: list[Sample] = []
        labels = {}
        self._shapes: set[tuple[int, ...]] = set()
        self._hashes = np.zeros(len(items), HASHES)
        for row, (index, origin) in enumerate(items):
            pixels, labels[origin.id], mask = _read(dataset, index)
            self._hashes[row] = hash_array(pixels)
            self._shapes.add(pixels.shape[:2])
            known = int(self._hashes["hash"][row])
            settings = None if mask is None else hash_of(mask)
            item = LazyArray(partial(_read_again, dataset, index, known), settings)
            if row < _READ_TWICE:
                item()
            self._items.append(Sample(origin.id, 0, item, None if mask is None else item))
        self._labels = ItemLabels(labels)
        self._pixel_hashes = self._hashes["hash"].copy()
        # A model knows its training images by their files, whatever a transform has cropped.
        files = {row: origin.file for row, (_, origin) in enumerate(items) if origin.file}
        of_files, _ = hash_files(list(map(bytes, files.values())), images=True)
        self._hashes[IDENTIFYING][list(files)] = of_files[IDENTIFYING]

    def _read_for(self, task: Task) -> None:
        """Give the items their labels for a task."""
        labels, count = self._labels.read(task), self._labels.count(task)
        if self._classes and task == "multiclass":
            self._labels.require_below(len(self._classes), "the dataset's classes")
        elif self._classes and task == "regression" and self._labels.are_indices:
            raise DataError(
                f"The dataset's labels are indices into its classes, such as {self._classes[0]!r}, "
                "and a regression needs values. Return each image's value as its label."
            )
        elif self._classes and count != len(self._classes):
            if count > 1:
                raise DataError(
                    f"The dataset has {len(self._classes)} classes, and {count} numbers in each "
                    "label. Give it one name in classes for each number."
                )
            self._classes = []
        pairs = zip(self._items, labels, strict=True)
        self._samples = [replace(item, label=label) for item, label in pairs]
        self.task, self._names = task, self._classes or list(map(str, range(count)))
        self._list_anew()

    def _require_task(self) -> None:
        if not self._samples:
            self._labels.read("multiclass")

    def _require_outputs(self, count: int) -> None:
        if self.task == "multiclass":
            self._labels.require_below(count, "the model's outputs")
        elif (width := self._labels.count(self.task)) != count:
            raise DataError(
                f"The dataset's labels have {counted(width, 'number')} each, and the model has "
                f"{counted(count, 'output')}. Give one for each output, or name the labels in the "
                "dataset's attribute classes."
            )


def _dataset_and_indices(source: Any) -> tuple[Any, list[int]]:
    is_loader = isinstance(source, torch_data.DataLoader)
    dataset = source.dataset if is_loader else source
    has_items = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    # A dict or a DataFrame is read by its keys.
    is_keyed = hasattr(type(dataset), "keys") and not isinstance(dataset, torch_data.Dataset)
    if isinstance(dataset, torch_data.IterableDataset) or is_keyed or not has_items:
        raise InputError(
            f"Got a {type(dataset).__name__} as the data. Give a folder, a CSV, an "
            "ImageDataModule, or a Dataset or DataLoader that has a length and is read by index."
        )
    indices = _sampled(source) if is_loader else range(len(dataset))
    if not len(indices):
        raise DataError(f"The {type(source).__name__} is empty. Give one with images.")
    return dataset, sorted(set(map(int, indices)))


def _sampled(loader: torch_data.DataLoader) -> Sequence[int]:
    """Return the indices that a loader visits, if they are the same in every epoch."""
    remedy = "Give its dataset in its place, or a Subset of that."
    if loader.collate_fn not in (torch_data.default_collate, torch_data.default_convert):
        raise InputError(
            f"The DataLoader has its own collate_fn, which would not be used. {remedy}"
        )
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    if type(sampler) is torch_data.SubsetRandomSampler:
        return sampler.indices
    if type(sampler) is torch_data.SequentialSampler or (
        type(sampler) is torch_data.RandomSampler
        and not sampler.replacement
        and len(sampler) >= len(sampler.data_source)
    ):
        return range(len(sampler.data_source))
    if isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
        return np.hstack([np.zeros(0, int), *sampler]).tolist()
    raise InputError(
        f"The DataLoader's {type(sampler).__name__} may choose other images each time. {remedy}"
    )


def _origin(dataset: Any, index: int) -> _Origin:
    if isinstance(dataset, torch_data.Subset):
        return _origin(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, torch_data.ConcatDataset):
        part = int(np.searchsorted(dataset.cumulative_sizes, index, side="right"))
        inner = _origin(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
        return _Origin(inner.dataset, f"{part}/{inner.id}", inner.file)
    # These are the attributes of torchvision's ImageFolder.
    listed, root = getattr(dataset, "samples", None), getattr(dataset, "root", None)
    if isinstance(listed, list) and len(listed) == len(dataset) and isinstance(root, str | Path):
        match listed[index]:
            case (str() | Path() as path, _) if Path(path).is_file():
                file = Path(path).absolute() if is_readable_name(str(path)) else None
                return _Origin(dataset, Path(os.path.relpath(path, root)).as_posix(), file)
    return _Origin(dataset, f"{index:06d}")


def _classes(datasets: list[Any], are_indices: bool) -> list[str]:
    """Return the names of the labels, or nothing if the datasets do not say them."""
    found = set()
    for dataset in {id(one): one for one in datasets}.values():
        classes = list(getattr(dataset, "classes", None) or ())
        relabel = getattr(dataset, "target_transform", None)
        indices = range(len(classes))
        if relabel and not (
            are_indices and all(as_numbers(relabel(at)) == (at,) for at in indices)
        ):
            classes = []
        # torchvision's ImageNet gives a tuple of synonyms for each class.
        found.add(tuple(", ".join(one) if isinstance(one, tuple) else str(one) for one in classes))
    if len(found) > 1:
        raise DataError(
            "The parts of the ConcatDataset have different classes, so a label would have two "
            "meanings. Give them the same classes, or evaluate each by itself."
        )
    return list(found.pop())


def _read(dataset: Any, index: int) -> tuple[np.ndarray, tuple[float, ...], np.ndarray | None]:
    item, name = dataset[index], f"Item {index} of the dataset"
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        size = f" of {len(item)}" if isinstance(item, tuple | list) else ""
        raise DataError(
            f"{name} is a {type(item).__name__}{size}. Return (image, label) or "
            "(image, label, mask)."
        )
    pixels, label = as_pixels(item[0], name), as_numbers(item[1])
    if label is None:
        raise DataError(
            f"{name} has the label {item[1]!r:.80}. Give one whole number: the index of its class. "
            "For several labels or a regression, give a row with a number for each output."
        )
    if len(item) == 2 or item[2] is None:
        return pixels, label, None
    mask = as_mask(item[2], f"of item {index}")
    if mask.shape != pixels.shape[:2]:
        raise DataError(
            f"{name} has an image of {pixels.shape[:2]} pixels and a mask of {mask.shape}. "
            "Resize and crop both alike."
        )
    return pixels, label, mask


def _read_again(dataset: Any, index: int, known: int) -> tuple[np.ndarray, np.ndarray | None]:
    pixels, _, mask = _read(dataset, index)
    if hash_of(pixels) != known:
        raise DataError(
            f"Item {index} of the dataset has other pixels each time it is read, so its scores "
            "could not be repeated. Take the random steps out of the dataset's transform."
        )
    return pixels, mask
