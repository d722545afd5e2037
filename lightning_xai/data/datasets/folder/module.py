"""The user's own images."""

import copy
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self, get_args

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.core.errors import check_choice, require_valid
from lightning_xai.core.history import SeenImages, UnrecordedRun
from lightning_xai.core.tasks import TASKS, Task
from lightning_xai.data.datasets.folder.image_lookup import ImageLookup, match_masks
from lightning_xai.data.datasets.folder.inventory import (
    TABLE_SUFFIXES,
    FolderReader,
    Inventory,
    files_in,
)
from lightning_xai.data.datasets.folder.label_columns import BlankLabels, Columns, UncertainLabels
from lightning_xai.data.datasets.folder.outputs import pair_labels
from lightning_xai.data.datasets.folder.split_search import SplitSearch
from lightning_xai.data.datasets.folder.stated_splits import (
    OR_IGNORE,
    StatedSplits,
    merge_stated_splits,
)
from lightning_xai.data.datasets.folder.table import as_value, quote_names
from lightning_xai.data.disk import DiskDataModule
from lightning_xai.data.image_files import is_image_name
from lightning_xai.data.loading import ImageDataset
from lightning_xai.data.pairing import are_numbers, sorted_names, with_names
from lightning_xai.data.sample import Sample
from lightning_xai.data.splits import Split, Splits


class Folder(DiskDataModule):
    """Your own images: in a folder per class, or listed in a CSV.

    A split that folders, columns or lists state is kept. A validation or test split that is not
    given is held out from the training images, with each patient's images together.

    A table may give each image one class, several labels, or the targets of a regression.

    Args:
        labels: A CSV with a column of paths and one of labels, and optionally splits and masks.
            By default, ``labels.csv`` in ``root``, or else the class folders, or else the only
            table there. A ``root`` that is a file is the CSV, whatever this says.
        masks: A folder of masks that are named after their images, in the same subfolders or in
            none. By default, ``masks`` in ``root`` if there is one.
        test_fraction: The share of the training images held out when there is no test split.
            By default 0.1. But unless the model is a run that was trained on the folder,
            ``evaluate`` and ``audit`` then use its validation split, or all of it if it states
            no splits.
        path_column: The heading of the images' paths or ids, if it is not a usual one.
        label_column: That of their labels, or a list with one for each label or target.
        split_column: That of their splits. No other column or folder is then asked.
        mask_column: That of their masks.
        test_fold: The value in ``split_column`` that marks the test images, such as a fold.
        val_fold: The value that marks the validation images. All others are for training.
        image_folder: Where the table's images are. By default, anywhere in ``root``.
        ignore_splits: Draw new splits from all the images, whatever the files state.
        task: ``multiclass``, ``multilabel`` or ``regression``. By default, the task of the model
            if that states one, and otherwise what the table shows: joined labels or several marks
            in a row are multi-label, and numbers with fractions are a regression's.
        group_column: The heading of the patients, or of other groups that drawn splits keep
            together. By default a usual one, such as ``Patient ID``. With ``False``, none.
        label_separator: What joins several labels in a cell, if that is not clear from the table.
        keep_labels: Use only these of the labels or targets, in this order.
        blank_labels: Count an empty label cell as ``negative``, or ``drop`` its row.
        uncertain_labels: Count a -1 among ones and zeros as ``negative`` or ``positive``, or
            ``drop`` its row.
        labels_are_outputs: The labels are the numbers of the model's outputs, from 0.
        **options: See :class:`DiskDataModule`.
    """

    def __init__(
        self,
        labels: str | None = None,
        masks: str | None = None,
        test_fraction: float | None = None,
        path_column: str | None = None,
        label_column: str | list[str] | None = None,
        split_column: str | None = None,
        mask_column: str | None = None,
        test_fold: int | str | None = None,
        val_fold: int | str | None = None,
        image_folder: str | None = None,
        ignore_splits: bool = False,
        task: Task | None = None,
        group_column: bool | str | None = None,
        label_separator: str | None = None,
        keep_labels: list[str] | None = None,
        blank_labels: BlankLabels | None = None,
        uncertain_labels: UncertainLabels | None = None,
        labels_are_outputs: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if labels is not None and Path(labels).expanduser().is_dir():
            raise InputError(f"labels is a folder, and not a CSV. Give Folder(root={labels!r}).")
        self.test_fraction = test_fraction
        test_fraction = 0.1 if test_fraction is None else test_fraction
        if not 0 < test_fraction < 1 - self.held_out["val"]:
            raise InputError(
                f"test_fraction is {test_fraction}. Give a share above 0 that, with val_fraction, "
                "leaves images for training."
            )
        # The test split is drawn first, so that val_fraction does not change it.
        self.held_out = {"test": test_fraction, **self.held_out}
        self.labels = labels
        self.masks = masks
        self.image_folder = image_folder
        self.ignore_splits = ignore_splits
        self.labels_are_outputs = labels_are_outputs
        given: dict[Split, int | str | None] = {"test": test_fold, "val": val_fold}
        folds = {as_value(str(fold)): split for split, fold in given.items() if fold is not None}
        if folds and split_column is None:
            raise InputError("test_fold and val_fold are values in a column. Give split_column.")
        if test_fold is not None and "test" not in folds.values():
            raise InputError(f"test_fold and val_fold are both {val_fold}. Give two folds.")
        if ignore_splits and split_column is not None:
            raise InputError("With ignore_splits, split_column would do nothing. Give only one.")
        check_choice("task", task, (*TASKS, None))
        check_choice("blank_labels", blank_labels, (*get_args(BlankLabels), None))
        check_choice("uncertain_labels", uncertain_labels, (*get_args(UncertainLabels), None))
        is_heading = isinstance(group_column, bool | str | None)
        require_valid(
            ("group_column", group_column, is_heading, "a heading, or false"),
            ("label_separator", label_separator, label_separator != "", "a character, such as |"),
        )
        self._given_task = task
        self.columns = Columns(
            path=path_column,
            label=_as_names("label_column", label_column),
            split=split_column,
            mask=mask_column,
            folds=folds,
            group=None if group_column is True else group_column,
            task=task,
            separator=label_separator,
            keep=_as_names("keep_labels", keep_labels),
            blank=blank_labels,
            uncertain=uncertain_labels,
        )

    @cached_property
    def folder(self) -> Path:
        """The folder that the images' paths start from."""
        if not self.root.exists():
            raise DataError(
                f"{self.root.absolute()} does not exist. Give your images' folder, or a CSV that "
                "lists them (in a command, as --data.root)."
            )
        if self.root.is_file() and is_image_name(self.root.name):
            raise DataError(
                f"{self.root} is one image. Give a folder of labelled images, or a CSV that lists "
                "them. To explain one image, use explain."
            )
        return self.root.parent if self.root.is_file() else self.root

    @cached_property
    def task(self) -> Task:  # type: ignore[override]
        """The task that was given, or else the one that the labels show. Known before ``setup``."""
        return self.columns.task or self._inventory.task

    @cached_property
    def class_names(self) -> list[str]:
        """The classes or labels, sorted: by value if they are all whole numbers.

        The columns of a multi-label table or a regression keep their order.
        """
        if self.task != "multiclass":
            return self._inventory.names
        return sorted_names({str(entry.label) for entry in self._inventory.entries})

    @property
    def resolved_options(self) -> dict[str, Any]:
        """The view, and ``test_fraction``, which is ``None`` if no test split is drawn."""
        is_whole = self._whole_unless_trained_on and self.partition().is_whole
        share = None if is_whole else self.held_out["test"]
        options = super().resolved_options | {"test_fraction": share}
        return options | ({"task": self.task} if self.columns.task != self._given_task else {})

    def for_task(self, task: Task | None) -> Self:
        """Return this data, or a copy that reads its labels for a model of this task."""
        if task is None or self._given_task not in (None, task):
            return super().for_task(task)
        # The model's task settles a table that is in doubt by itself.
        with suppress(DataError):
            if self.task == task:
                return self
        return self._read_for(task)

    def rebuild(self, run: UnrecordedRun) -> SeenImages | None:
        """Read one class for each image, as a run that stored no splits did."""
        single = self._read_for("multiclass") if self.task != "multiclass" else self
        with suppress(DataError):
            return DiskDataModule.rebuild(single, run)
        return None

    def for_evaluation(self) -> Self:
        """Return data that draws no test split, unless a model's history has trained on it.

        A model from elsewhere may have seen every training image. So it is tested on the
        validation split if the files state only that, and on all images if they state none.
        """
        if self.ignore_splits or self.test_fraction is not None:
            return self
        # A table that cannot be read yet may be, once a model has stated the task.
        with suppress(DataError):
            named = {split for one in self._statements for split in one.named}
            if "test" in named or named == {"train"}:
                return self
        whole = copy.copy(self)
        whole._whole_unless_trained_on, whole._partition, whole._datasets = True, None, {}
        return whole

    def pair_with(self, model: Classifier) -> list[tuple[int, ...]]:
        """Pair by name or by position, unless the names or the numbers leave that in doubt."""
        named = with_names(model, self.image_size, self.task)
        if not model.trained_here:
            self._warn_of_own_scale()
        try:
            return pair_labels(
                self._inventory, self.class_names, named, self._warn, self.labels_are_outputs
            )
        except InputError as error:
            if self.task != "multiclass" or self._given_task or not self._inventory.tables:
                raise
            error.args = (f"{error}{self._other_tasks(model)}",)
            raise

    def setup(self, stage: str | None = None) -> None:
        """List the images, and say if training would have no example of some label."""
        super().setup(stage)
        if stage == "fit" and self.task == "multilabel":
            counts = self.catalogue().labels[self.partition().rows["train"]].sum(0)
            if absent := [
                n for n, count in zip(self.class_names, counts, strict=True) if not count
            ]:
                self._warn(
                    f"No training image has {quote_names(absent)}, so that cannot be learnt."
                )

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images of each split that is given."""
        labels = {name: label for label, name in enumerate(self.class_names)}
        entries, masks = self._inventory.entries, self._masks()
        stated = merge_stated_splits(self._statements, [entry.id for entry in entries])
        if set(stated) == {"val"}:
            # With nothing to train on, held-out images can serve only for a test.
            stated = ["test"] * len(stated)
        splits: dict[Split, list[Sample]] = {"train": []}
        for entry, split in sorted(zip(entries, stated, strict=True), key=lambda one: one[0].id):
            label = labels[entry.label] if isinstance(entry.label, str) else entry.label
            sample = Sample(entry.id, label, entry.image, masks.get(entry.id), group=entry.group)
            splits.setdefault(split, []).append(sample)
        return splits

    def dataset(self, split: Split) -> ImageDataset:
        """Return a split, or say which file holds all the images out of training."""
        stated = [one for one in self._statements if one.named] if split == "train" else []
        if stated and all(None not in one.splits and "train" not in one.named for one in stated):
            raise DataError(
                f"By {stated[0].source}, every image in {self.folder} is held out, so none is left "
                f"for training. Add training images. {OR_IGNORE}"
            )
        return super().dataset(split)

    def _listing(self) -> tuple[dict[Split, list[Sample]], dict[Split, list[Path]]]:
        if self.is_tolerant and not self.allow_missing:
            return self.list_samples(), {}
        return super()._listing()

    def _read_for(self, task: Task) -> Self:
        other = copy.copy(self)
        other.columns = self.columns._replace(task=task)
        for name in ("task", "class_names", "_inventory", "_statements"):
            vars(other).pop(name, None)
        other._list_anew()
        other._whole_unless_trained_on = False
        return other.for_evaluation() if self._whole_unless_trained_on else other

    def _other_tasks(self, model: Classifier) -> str:
        """Say what else a table's single labels may be, when they do not fit a model."""
        if model.stated_task is None:
            other = "regression" if are_numbers(self.class_names) else "multilabel"
            return f" If the model's task is {other}, load it with task={other!r}."
        if self.columns.task:
            return (
                " The table was read with one class for each image, since the model is a "
                "single-label one. By itself it shows another task, so check the model's."
            )
        return ""

    def _check_splits(self, splits: Splits) -> None:
        self._require_enough_groups(splits)
        if self.task == "multilabel" and not self._inventory.tables:
            self._refuse_copies_in_two_folders()
        if self.task != "multiclass" or self.is_tolerant:
            return
        trained = {sample.label for sample in splits["train"]}
        unseen = {sample.label for samples in splits.values() for sample in samples} - trained
        # A folder with only a test split serves for evaluation.
        if unseen and (trained or splits["val"]):
            name = next(name for at, name in enumerate(self.class_names) if at in unseen)
            are_amounts = all(any(map(str.isdecimal, one)) for one in self.class_names)
            remedy = " If the labels are amounts, give --data.task regression."
            raise DataError(
                f"The class {name!r} in {self.folder} has too few images: none is left for "
                f"training. Add some, or check its spelling in each split."
                f"{remedy if are_amounts else ''}"
            )

    def _require_enough_groups(self, splits: Splits) -> None:
        drawn = [split for split in self.held_out if split not in self.catalogue().given]
        empty = [split for split in drawn if not splits[split]]
        groups = {sample.group for sample in splits["train"]}
        if empty and len(splits["train"]) > len(groups) and None not in groups:
            raise DataError(
                f"The images in {self.folder} are of too few patients or groups to hold out a "
                f"{empty[0]} split of whole ones. Choose another column with --data.group_column, "
                "or give --data.group_column false to divide them."
            )

    def _refuse_copies_in_two_folders(self) -> None:
        catalogue, firsts = self.catalogue(), dict[int, int]()
        for row, group in enumerate(catalogue.groups.tolist()):
            first = firsts.setdefault(group, row)
            if (catalogue.labels[first] != catalogue.labels[row]).any():
                raise DataError(
                    f"{catalogue.sample(row).id} is a copy of {catalogue.sample(first).id}, and a "
                    "class folder gives its images one label. List each image once in a table, "
                    "with its labels joined as in cat|dog."
                )

    @cached_property
    def _lookup(self) -> ImageLookup:
        images = self._located(self.image_folder, "") if self.image_folder else None
        return ImageLookup(images or self.folder, self._mask_folder)

    @cached_property
    def _inventory(self) -> Inventory:
        table = self.root if self.root.is_file() else self._located(self.labels, "labels.csv")
        reader = FolderReader(self.folder, self._lookup, self.columns, self._warn)
        inventory = reader.of_table(table, not self.ignore_splits) if table else reader.of_folder()
        names = {entry.label for entry in inventory.entries}
        if len(names) < (2 if inventory.task == "multiclass" and not self.is_tolerant else 1):
            found = f"only the class {names.pop()!r}" if names else "no images"
            remedy = "list paths and labels in a CSV"
            if not table and (unread := files_in(self.folder, TABLE_SUFFIXES)):
                remedy = f"name the columns of {unread[0].name} with --data.path_column and "
                remedy += "--data.label_column"
            raise DataError(
                f"{table or self.folder} has {found}. Give a folder (in a command, as --data.root) "
                f"that holds a folder for each of two or more classes, or {remedy}."
            )
        return inventory

    @cached_property
    def _statements(self) -> list[StatedSplits]:
        """What the user's files say of the splits."""
        if self.ignore_splits:
            return []
        found = self.folder, self._inventory, self._lookup, self.columns
        return SplitSearch(*found, self.allow_missing or self.is_tolerant, self._warn).statements()

    @cached_property
    def _mask_folder(self) -> Path | None:
        return self._located(self.masks, "masks")

    def _located(self, given: str | None, default: str) -> Path | None:
        if given is None:
            return self.folder / default if (self.folder / default).exists() else None
        for path in (self.folder / Path(given).expanduser(), Path(given)):
            if path.exists():
                return path
        raise DataError(f"{given} is not in {self.folder} or the working folder. Check the path.")

    def _masks(self) -> dict[str, Path]:
        entries = self._inventory.entries
        listed = {entry.id: entry.mask for entry in entries if entry.mask}
        if not listed:
            ids = sorted({entry.id for entry in entries})
            return match_masks(ids, self._mask_folder) if self._mask_folder else {}
        if self.is_tolerant and not self.allow_missing:
            return listed
        if absent := [mask for mask in listed.values() if not mask.is_file()]:
            self._tolerate(absent, f"the {len(listed):,} masks")
        return {name: mask for name, mask in listed.items() if mask.is_file()}


def _as_names(option: str, given: str | list[str] | None) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(map(str, given or ()))
    if len(set(names)) < len(names) or (given is not None and not names):
        raise InputError(f"{option} is {given!r}. Give one or more names, each once.")
    return names
