"""The LightningModule that does all of an audit's work with the model."""

import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from lightning.pytorch import LightningModule
from tqdm import tqdm

from lightning_xai.auditing.budget import ranked_classes, to_screen
from lightning_xai.auditing.folder import AuditFolder
from lightning_xai.auditing.mistake_maps import plan_maps, write_maps
from lightning_xai.auditing.mistakes import find_mistakes
from lightning_xai.auditing.predictions import ImageGroup, Predictions, Predictor
from lightning_xai.auditing.retests import Retest
from lightning_xai.auditing.shortcuts.screening import Screen
from lightning_xai.auditing.shortcuts.study import audit_class
from lightning_xai.core import Classifier, Explainer, InputError, ModelRunner
from lightning_xai.core.ranks import gathered, patient_group
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data.loading import Loader, start_worker
from lightning_xai.evaluation.protocol import describe
from lightning_xai.results.run import Record
from lightning_xai.results.spec import config_hash

#: A bar for a terminal, a line for each tenth for a log, or nothing.
Progress: TypeAlias = Literal["bar", "lines"] | None
_Step: TypeAlias = tuple[int, ImageGroup | None]


@dataclass(frozen=True, eq=False)
class AuditWork:
    """What there is to do.

    Attributes:
        folder: Where each piece is stored when it is done.
        predictor: Has the images.
        classes: Those that must be tested.
        max_classes: How many of the most suspicious classes to test as well.
        retests: The baseline's crops.
        methods: For the mistakes' maps, by their titles. There may be none.
        seed: Of the tests.
        batch_size: The most images in one pass.
        workers: Processes that read images for the predictions.
    """

    folder: AuditFolder
    predictor: Predictor
    classes: Collection[int]
    max_classes: int
    retests: Sequence[Retest]
    methods: Mapping[str, Explainer]
    seed: int
    batch_size: int | None
    workers: int

    def methods_hash(self) -> str:
        """Return a name for the methods, under which their maps are stored."""
        return config_hash([(title, describe(one).key) for title, one in self.methods.items()])

    def read(self, groups: list[int]) -> _Step:
        """Return the one group of a loader's batch, with its images unless it is predicted."""
        (group,) = groups
        is_done = bool(self.folder.predicted.read(str(group)))
        return group, None if is_done else self.predictor.read(group)

    def predictions(self) -> Predictions:
        """Return the stored predictions of all processes."""
        return self.predictor.join(map(self._record, range(len(self.predictor.groups))))

    def _record(self, group: int) -> Record:
        if not (record := self.folder.predicted.read(str(group))):
            raise InputError(
                f"Some predictions are not in {self.folder.steps}. All processes must write to one "
                "shared folder."
            )
        return record


class AuditModule(LightningModule):
    """Predicts the images, tests the classes and explains the mistakes, with ``Trainer.test``.

    The pieces of work are fixed, and each is stored when it is done. So no result depends on the
    number of processes or on a restart.

    Args:
        model: From ``load_pair``.
        work: What to do.
        progress: How the first process shows it.

    Attributes:
        methods_hash: Names the maps. A method's attributes may change once it is used.
    """

    def __init__(self, model: Classifier, work: AuditWork, progress: Progress = None) -> None:
        super().__init__()
        self.model, self.work, self.progress = model.eval(), work, progress
        self.methods_hash = work.methods_hash()
        self._size = (work.predictor.dataset.transform.size,) * 2

    def test_dataloader(self) -> Loader:
        """Return the groups of images. Lightning deals whole ones out among the processes."""
        return Loader(
            range(len(self.work.predictor.groups)),  # type: ignore[arg-type]
            collate_fn=self.work.read,
            num_workers=self.work.workers,
            worker_init_fn=start_worker,
        )

    def transfer_batch_to_device(self, batch: _Step, *_: Any, **__: Any) -> _Step:
        """Leave a group on the host. The predictor moves its pixels alone."""
        return batch

    def on_test_start(self) -> None:
        """Open the one runner of all stages."""
        self._group = patient_group(self.trainer.world_size)
        self._runner, self._predicting = ExitStack(), ExitStack()
        self._runner.enter_context(ModelRunner(self.model, self.work.batch_size))
        total = sum(map(len, self.work.predictor.groups))
        self._advance = self._predicting.enter_context(self._counting("Predicting", total, "image"))

    def test_step(self, step: _Step, batch_idx: int) -> None:
        """Predict a group of images, unless that is stored."""
        (group, images), work = step, self.work
        if images is not None:
            with frozen_eval(self.model, self._size) as ready:
                work.folder.predicted.write(str(group), work.predictor.predict(ready, images))
        self._advance(len(work.predictor.groups[group]))

    def on_test_epoch_end(self) -> None:
        """Share out the classes and the mistakes, which only all the predictions can choose."""
        self._predicting.close()
        self._first(None)
        with self._runner, frozen_eval(self.model, self._size) as ready:
            predictions = self.work.predictions()
            self._screen_classes(ready, predictions)
            self._test_classes(ready, predictions)
            self._retest(ready, predictions)
            if self.work.methods:
                self._explain_mistakes(ready, predictions)
        self._first(None)

    def _screen_classes(self, model: Classifier, predictions: Predictions) -> None:
        work, images = self.work, predictions.images(self.work.predictor.dataset)
        wanted = set(to_screen(predictions, work.max_classes))
        if labels := self._first(sorted(wanted - work.folder.screened().keys())):
            screen = Screen(model, images, work.seed)
            with self._counting("Choosing classes", len(labels), "class") as advance:
                for label in labels[self.global_rank :: self.trainer.world_size]:
                    with ModelRunner.of(model).scope():
                        work.folder.write_screened(label, screen.score(label))
                    advance(1)
            self._first(None)

    def _test_classes(self, model: Classifier, predictions: Predictions) -> None:
        work, images = self.work, predictions.images(self.work.predictor.dataset)
        ranked = ranked_classes(predictions, work.folder.screened())
        chosen = {*work.classes, *ranked[: work.max_classes]}
        # A quick process may store a class before a slow one has looked.
        labels = self._first(sorted(chosen - work.folder.audited()))
        with self._counting("Testing for shortcuts", len(labels), "class") as advance:
            for label in labels[self.global_rank :: self.trainer.world_size]:
                with ModelRunner.of(model).scope():
                    work.folder.write_class(label, audit_class(model, images, label, work.seed))
                advance(1)

    def _retest(self, model: Classifier, predictions: Predictions) -> None:
        work, images = self.work, predictions.images(self.work.predictor.dataset)
        for retest in work.retests[self.global_rank :: self.trainer.world_size]:
            if not work.folder.has_step(retest.step):
                with ModelRunner.of(model).scope():
                    finding = retest.run(model, images, work.seed)
                work.folder.write_step(retest.step, finding.stored() if finding else {})

    def _explain_mistakes(self, model: Classifier, predictions: Predictions) -> None:
        work, images = self.work, predictions.images(self.work.predictor.dataset)
        mistakes, store = find_mistakes(predictions).mistakes, work.folder.maps(self.methods_hash)
        plan = self._first(plan_maps(model, images, mistakes, work.methods))
        if self.trainer.is_global_zero:
            work.folder.write_step(store.folder.name, plan.stored())
        total = sum(stop - start for start, stop in plan.groups)
        with self._counting("Explaining mistakes", total, "image") as advance:
            for group in range(self.global_rank, len(plan.groups), self.trainer.world_size):
                write_maps(model, images, mistakes, work.methods, plan, group, store)
                start, stop = plan.groups[group]
                advance(stop - start)

    def _first(self, own: Any) -> Any:
        """Wait for all processes, and return the first one's value."""
        return gathered(own, self.trainer.world_size, self._group)[0]

    @contextmanager
    def _counting(self, title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts this process's work, and as much for each other one."""
        style = self.progress if total and self.trainer.is_global_zero else None
        done, started = 0, time.monotonic()

        def advance(count: int) -> None:
            nonlocal done
            before, done = done, min(done + count * self.trainer.world_size, total)
            bar.update(done - before)
            if style == "lines" and 10 * done // total > 10 * before // total:
                seconds = time.monotonic() - started
                print(f"{title}: {unit} {done:,}/{total:,}  {seconds:.0f} s", file=sys.stderr)

        with tqdm(desc=title, total=total, unit=unit, disable=style != "bar") as bar:
            yield advance
            advance(total)
