"""How much of a recipe's training is spent waiting for data.

Two short epochs read the same batches: the first from the files, the second from whatever has been
cached. They are then weighed as in the whole recipe. Waiting is all the time between two steps, so
it includes the trainer's own work there. Validation is left out.
"""

from collections.abc import Iterator
from statistics import mean
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer

from benchmarks.setting import Setting, UnavailableError
from benchmarks.table import Row
from benchmarks.timing import clock, timed
from benchmarks.training import CONFIGS, quiet_trainer
from lightning_xai.core import DataError
from lightning_xai.core.files import is_config
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.methods import Method


def data_waiting(setting: Setting) -> Iterator[Row]:
    """A row for each ``cpu/`` recipe that trains; at tiny size, one on the built-in data."""
    if setting.tiny:
        yield _row(setting, "ea.yaml", ["--data.train_size=32", "--data.batch_size=4"], 2)
        return
    if setting.data_root is None:
        raise UnavailableError("it needs --data_root")
    options = [
        f"--data.root={setting.data_root}",
        "--data.download=false",
        "--data.allow_missing=true",
    ]
    for path in sorted((CONFIGS / "cpu").glob("*.yaml")):
        if "model" in yaml.safe_load(path.read_text(encoding="utf-8")):
            try:
                yield _row(setting, f"cpu/{path.name}", options, 8 * setting.scale)
            except DataError as error:
                yield Row(f"Waiting for data, `cpu/{path.name}`", result=f"skipped: {error}")


def first_reads(epochs: int, share: float) -> float:
    """Return the share of all reads that are an image's first.

    Args:
        epochs: Of the whole recipe.
        share: The part of the images that each epoch draws at random.
    """
    return (1 - (1 - share) ** epochs) / (epochs * share)


class _Stopwatch(Callback):
    """Times each step and the wait before it, and has every epoch draw the first one's images."""

    def __init__(self) -> None:
        self.waits: list[list[float]] = []
        self.steps: list[list[float]] = []
        self._last = 0.0

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.train_dataloader.sampler.set_epoch(0)
        self.waits.append([])
        self.steps.append([])
        self._lap()

    def on_train_batch_start(self, *_: Any) -> None:
        self.waits[-1].append(self._lap())

    def on_train_batch_end(self, *_: Any) -> None:
        self.steps[-1].append(self._lap())

    def _lap(self) -> float:
        before, self._last = self._last, clock()
        return self._last - before


def _row(setting: Setting, recipe: str, options: list[str], steps: int) -> Row:
    command = Experiment("fit", ["--config", recipe, *options])
    model, planned, watch = _untrained(command), command.config.trainer, _Stopwatch()
    set_up, loader = timed(command.datamodule.train_dataloader)
    quiet_trainer(
        setting,
        max_epochs=2,
        limit_train_batches=steps,
        limit_val_batches=0,
        gradient_clip_val=planned.gradient_clip_val,
        callbacks=[watch],
    ).fit(model, loader)
    limit = planned.limit_train_batches or 1.0
    batches = min(limit, len(loader)) if isinstance(limit, int) else limit * len(loader)
    fresh = first_reads(planned.max_epochs, batches / len(loader))
    cold, warm = map(mean, watch.waits)
    wait = fresh * cold + (1 - fresh) * warm + set_up / (planned.max_epochs * batches)
    step = mean(watch.steps[1])
    share = 100 * wait / (wait + step)
    return Row(
        f"Waiting for data, `{recipe}`",
        ours=wait + step,
        result=f"{share:.1f}% of a step; {1000 * cold:.0f} ms at the first read "
        f"({fresh:.0%} of reads), then {1000 * warm:.0f} ms",
        target="≤ 10%",
        met=share <= 10,
    )


def _untrained(command: Experiment) -> Method:
    """Build the recipe's model on an untrained earlier stage, whose steps cost the same."""
    argument = command.method.earlier_stage
    source = command.config.model.init_args[argument] if argument else ""
    if not is_config(source):
        return command.new_model()
    return command.new_model(**{argument: command.earlier(source).new_model()})
