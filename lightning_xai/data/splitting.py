"""Keeping a data module's splits true to its listing, and to what a model was trained on."""

import copy
import logging
import math
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any, ClassVar, Self

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only

from lightning_xai.core.errors import DataError, InputError
from lightning_xai.core.history import History, SeenImages, UnrecordedRun
from lightning_xai.core.tasks import TASK_WORDS, Task
from lightning_xai.data.bit_depth import Window, scaling_for
from lightning_xai.data.catalogue import Catalogue
from lightning_xai.data.loading import ImageDataset
from lightning_xai.data.partition import (
    Partition,
    follow_seen_splits,
    is_trained_on,
    limit_rows,
    make_splits,
    rebuild_splits,
    seen_ranks,
    undivided,
    with_groups,
    with_run,
)
from lightning_xai.data.sample import SampleTable
from lightning_xai.data.splits import SPLITS, Split, Splits

logger = logging.getLogger(__name__)


class SplitDataModule(LightningDataModule, ABC):
    """Decides which listed images are in each split. ``ImageDataModule`` describes the options."""

    default_val_fraction: ClassVar[float] = 0.1
    task: Task = "multiclass"
    #: Set by :meth:`tolerant`.
    is_tolerant = False

    def __init__(
        self, limit: int | None, val_fraction: float, split_seed: int, bit_depth: int | None
    ) -> None:
        super().__init__()
        self.limit = limit
        self.split_seed = split_seed
        self.bit_depth = bit_depth
        self.window: Window | None = None
        self._history: History = ()
        self._known_history: History = ()
        self._catalogue: Catalogue | None = None
        self._partition: Partition | None = None
        self._datasets: dict[Split, ImageDataset] = {}
        self._whole_unless_trained_on = False
        self._warned: set[str] = set()
        self.held_out: dict[Split, float] = {"val": val_fraction}

    @property
    @abstractmethod
    def class_names(self) -> list[str]:
        """The name of each label. Known before ``setup``."""

    def for_task(self, task: Task | None) -> Self:
        """Return this data, or a copy whose labels are read as a model of this task needs them.

        A single-label dataset that is built in stays so for a multi-label model.

        Args:
            task: The model's ``stated_task``. With ``None``, the labels stay as they are.

        Raises:
            InputError: The labels have no meaning for that task.
        """
        if task in (None, self.task) or (task, self.task) == ("multilabel", "multiclass"):
            return self
        assert task is not None
        raise InputError(
            f"The model is a {TASK_WORDS[task]} one, and the labels of {type(self).__name__} are "
            f"for a {TASK_WORDS[self.task]} model. Give data of the model's kind or, if the model "
            f"is a {TASK_WORDS[self.task]} one, load it with task={self.task!r}."
        )

    def tolerant(self) -> Self:
        """Return a copy for a reader that skips bad files, and trains nothing.

        It lists the files that cannot be read, each of which raises when it is. A folder may then
        have one class, or classes without training images.
        """
        other = copy.copy(self)
        other.is_tolerant = True
        return other

    def catalogue(self) -> Catalogue:
        """Return the listed images, with their hashes."""
        if self._catalogue is None:
            listed = self._checked(self._usable_samples())
            self._catalogue = Catalogue(listed, tolerant=self.is_tolerant)
        return self._catalogue

    def partition(self) -> Partition:
        """Return which of the listed images are in each split."""
        if self._partition is None:
            self._partition = self._make_partition()
        return self._partition

    def follow(self, history: History) -> None:
        """Keep a model's training images out of the other splits, and read scans as it did.

        A method calls this with its ``model.history`` before a trainer runs it on this data.
        """
        if history != self._history:
            before, self._history, self._partition = self._partition, history, None
            if before is None or not self.partition().has_same_images(before):
                self._datasets = {}

    def for_history(self, history: History) -> Self:
        """Return this data, or a copy of it, that follows a model's history."""
        if history == self._history:
            return self
        later = copy.copy(self)
        later.follow(history)
        return later

    def history_after_training(self) -> History:
        """Return the history that this data follows, with its own splits added."""
        partition = self.partition()  # It recovers the splits of runs that stored none.
        return with_run(self._known_history, partition)

    def rebuild(self, run: UnrecordedRun) -> SeenImages | None:
        """Return the splits of a run that stored none, if it was trained on this very listing."""
        if run.dataset == type(self).__name__:
            shares: dict[Split, float] = {**self.held_out, "val": self.default_val_fraction}
            with suppress(TypeError, ValueError):  # The run's options come from a file.
                return rebuild_splits(run, self.catalogue(), shares, self._variant())
        return None

    def last_modified(self) -> float | None:
        """Return when a file of the data was last changed, or ``None`` if it has no files."""
        return self.catalogue().last_modified

    def _variant(self) -> str:
        """Name a choice of regions, so that the hash of the ids tells it from the others."""
        return ""

    @abstractmethod
    def _usable_samples(self) -> Splits:
        """List the samples of each official split that can be read."""

    def _checked(self, listed: Splits) -> Splits:
        """Refuse labels that are not of the data's task."""
        parts = (part for part in listed.values() if not isinstance(part, SampleTable))
        count = 0 if self.task == "multiclass" else len(self.class_names)
        for sample in (sample for part in parts for sample in part):
            label = sample.label
            if not isinstance(label, tuple):
                is_right = self.task == "multiclass"
            elif self.task == "multilabel":
                is_right = len(label) == count and {*label} <= {0, 1}
            else:
                is_right = len(label) == count > 0 and all(map(math.isfinite, label))
            if not is_right:
                wanted = {
                    "multiclass": "the index of its class, or set the class's task to 'multilabel' "
                    "or 'regression'",
                    "multilabel": f"a tuple with a 1 or a 0 for each of the {count} class_names",
                    "regression": f"a tuple of one finite number for each of {count} class_names",
                }
                raise DataError(
                    f"{sample.id} has the label {label!r:.80}, and the task of "
                    f"{type(self).__name__} is {self.task}. Give {wanted[self.task]}."
                )
        return listed

    def _check_splits(self, splits: Splits) -> None:
        """Let a subclass refuse the three splits, once drawn and before ``limit`` applies."""

    def _list_anew(self) -> None:
        """Forget the splits, once something has changed what :meth:`list_samples` gives."""
        self._catalogue = None
        self._partition = None
        self._datasets = {}

    def _make_partition(self) -> Partition:
        catalogue, name = self.catalogue(), type(self).__name__
        rebuilt = [
            self.rebuild(run) if isinstance(run, UnrecordedRun) else None for run in self._history
        ]
        pairs = zip(rebuilt, self._history, strict=True)
        self._known_history = tuple(found or self._recover(run) for found, run in pairs)
        runs = [run for run in self._known_history if isinstance(run, SeenImages)]
        seen = seen_ranks(catalogue, runs)
        may_be_whole = self._whole_unless_trained_on and "test" not in catalogue.given
        is_whole = may_be_whole and not is_trained_on(self._known_history, seen)
        # A run on this listing that stored no record took no notice of groups. It keeps its splits.
        by_group = not any(rebuilt)
        if is_whole:
            rows, overlap = undivided(catalogue)
            if "val" in catalogue.given:
                self._warn("The files state no test split, so their validation split is tested.")
        else:
            rows, overlap = make_splits(catalogue, self.held_out, self.split_seed, by_group)
        for split, count in overlap.items():
            if count and len(rows[split]):
                self._warn(
                    f"Leaving out {count:,} of {name}'s {split} images, which "
                    f"{self._overlap_cause('val' if is_whole else split)}."
                )
        self._check_splits({split: catalogue.take(rows[split]) for split in SPLITS})
        drawn = [] if is_whole else [s for s in self.held_out if s not in catalogue.given]
        if drawn and runs and by_group:
            seen = with_groups(catalogue, seen, (rows[split] for split in ("train", *drawn)))
        earlier = {split: seen[rows[split]] < SPLITS.index(split) for split in SPLITS[1:]}
        leaks = {split: int(marks.sum()) for split, marks in earlier.items() if marks.any()}
        if leaks or (may_be_whole and not is_whole):
            rows = follow_seen_splits(rows, seen, drawn)
        if leaks:
            overlap |= {split: overlap[split] + count for split, count in leaks.items()}
            self._warn(
                f"The model was trained or validated on "
                f"{' and '.join(f'{n:,} {split}' for split, n in leaks.items())} images of "
                f"{name}, or on copies of them. Following its own splits leaves "
                f"{len(rows['val']):,} val and {len(rows['test']):,} test images."
            )
        rows = limit_rows(catalogue, rows, self.limit, self.split_seed)
        if shared := catalogue.shared_groups(rows):
            self._warn(
                f"{len(shared):,} patients or groups of {name}, such as {shared[0]!r}, have images "
                "in more than one split, since the files or the model's training put them there. "
                "Scores on held-out images may be too high."
            )
        scaling = scaling_for(
            catalogue.extents, self._known_history, self.bit_depth, self._warn, self.window
        )
        return Partition(catalogue, rows, overlap, scaling, self._variant(), is_whole)

    def _recover(self, run: SeenImages | UnrecordedRun) -> SeenImages | UnrecordedRun:
        """Make a run's splits again from the folder that it names."""
        if isinstance(run, SeenImages):
            return run
        found = None
        # Only this package's own classes, so that a run's config imports nothing.
        package = sys.modules["lightning_xai.data"]
        kind: Any = getattr(package, run.dataset) if run.dataset in package.__all__ else None
        is_ours = isinstance(kind, type) and issubclass(kind, SplitDataModule)
        if is_ours and "root" in run.options:
            with suppress(TypeError, ValueError, OSError):
                found = kind(**run.options | {"download": False}).rebuild(run)
        return found or run

    def _require_known(self, split: Split) -> None:
        """Refuse to hold out images that a run without a record may have been trained on."""
        catalogue, name = self.partition().catalogue, type(self).__name__
        if split == "train" or catalogue.last_modified is None:
            return
        is_held_out = split in self.held_out and np.size(catalogue.given.get("train", ()))
        for run in self._known_history:
            if isinstance(run, SeenImages) or (run.dataset and "root" not in run.options):
                continue
            if run.dataset == name and is_held_out:
                raise DataError(
                    f"{run.name} stored only the names of its images, and no folder at hand has "
                    f"those names and labels, so these {split} images may have been trained on. "
                    "Restore the files as they were, or train it again. To score images that it "
                    "has never seen, give a folder that holds only test/."
                )
            self._warn_of_unknown(run)

    def _warn_of_own_scale(self) -> None:
        """Say that these files chose the scale of their scans, for a model trained elsewhere."""
        if self._partition is None or self.window is not None:
            return
        scaling = self._partition.scaling
        if ends := (self.bit_depth is None and scaling.integers) or scaling.floats:
            self._warn(
                f"The model's scale for scans is unknown. These are read from {ends[0]:.10g} "
                f"(black) to {ends[1]:.10g}, which holds them all, and other files would get "
                "another scale. Give the one of its training as bit_depth or window, here and to "
                "explain."
            )

    def _warn_of_unknown(self, run: UnrecordedRun) -> None:
        known = f"The images that {run.name} was trained on are not known"
        self._warn(f"{known}, so these are assumed to be others.")

    def _overlap_cause(self, split: Split) -> str:
        earlier = "training" if split == "val" else "training or validation"
        pair = self.catalogue().overlapping_pair(split)
        example = f" ({pair[0]} is a copy of {pair[1]})" if pair else ""
        whose = " of the model" if self._history and not pair else ""
        return f"are {earlier} images{whose}, or copies of them{example}"

    def _warn(self, message: str) -> None:
        """Say something once, in the first process."""
        first = self.trainer.is_global_zero if self.trainer else not vars(rank_zero_only)["rank"]
        if first and message not in self._warned:
            self._warned.add(message)
            logger.warning(message)
