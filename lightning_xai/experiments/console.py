"""What a run prints while it is under way: notes and progress, without Lightning's advice."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

# Warnings that no user can act on, or that describe what is done on purpose.
_NOISE = (
    r".*does not have many workers",
    r".*is smaller than the logging interval",
    r".*module\(s\) in eval mode at the start of training",
    r".*Checkpoint directory .* exists and is not empty",
    r".*LeafSpec",
    r"It is recommended to use `self.log\(.(test|val)/",
    r".*Grad strides do not match",
    r".*could not find the monitored key",
    r".*Using `DistributedSampler` with the dataloaders",
)
_LOGGERS = ("lightning.pytorch", "lightning.fabric")
_EPOCH_METRICS = (
    "val/accuracy",
    "val/auroc",
    "val/average_precision",
    "val/mae",
    "val/rmse",
    "val/r2",
    "val/loss",
    "val/macro_iou",
    "val/kl",
    "val/kept",
)


def is_first_rank() -> bool:
    """Return whether this is the process that writes, which is known before there is a trainer."""
    return getattr(rank_zero_only, "rank", 0) == 0


@rank_zero_only
def rank_zero_print(message: str) -> None:
    """Print a line, once however many processes there are."""
    print(message, flush=True)


class ImageProgress(Callback):
    """Shows how many images an evaluation has scored, judging by its first process.

    Args:
        bar: Whether to draw a bar. Otherwise a line is printed for each tenth, as suits a log.
    """

    def __init__(self, bar: bool) -> None:
        self.bar = bar
        self._progress: tqdm | None = None

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Start counting."""
        self._done, self._total = 0, len(pl_module.selection.positions)
        self._started = time.monotonic()
        if self.bar and trainer.is_global_zero:
            self._progress = tqdm(desc="Evaluating", total=self._total, unit="image")

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Count this step's images, and as many for each other process."""
        before, total = self._done, self._total
        count = len(batch) if isinstance(batch, list) else 1
        self._done = done = min(before + count * trainer.world_size, total)
        if self._progress is not None:
            self._progress.update(done - before)
        elif total >= 20 and 10 * done // total > 10 * before // total:
            rank_zero_print(f"Image {done}/{total}  {time.monotonic() - self._started:.0f} s")

    def on_test_epoch_end(self, *_: Any, **__: Any) -> None:
        """Close the bar."""
        if self._progress is not None:
            self._progress.close()
        self._progress = None

    on_exception = on_test_epoch_end


class EpochLines(Callback):
    """Prints a line for each epoch, where a progress bar cannot be drawn."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the clock."""
        self._started = time.monotonic()
        self._scores = ""

    # A run that is resumed within an epoch has no start of that epoch.
    on_train_start = on_train_epoch_start

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Keep the scores for this epoch alone. The trainer keeps them for later ones too."""
        self._scores = "".join(
            f"  {name} {float(value):.4f}"
            for name, value in sorted(trainer.callback_metrics.items())
            if name in _EPOCH_METRICS or name == pl_module.monitor[0]
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the epoch's time, and its validation metrics if it has any."""
        epoch, seconds = trainer.current_epoch + 1, time.monotonic() - self._started
        rank_zero_print(f"Epoch {epoch}/{trainer.max_epochs}  {seconds:.0f} s{self._scores}")


class QuietWorkers(Callback):
    """Has the processes that Lightning spawns be as quiet as within :func:`quiet_lightning`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Being unpickled is the only chance to act before Lightning greets in a new process.
        return _hide_advice, ()


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and needless warnings, and keep the rest."""
    levels = {name: logging.getLogger(name).level for name in _LOGGERS}
    with warnings.catch_warnings():
        _hide_advice()
        try:
            yield
        finally:
            for name, level in levels.items():
                logging.getLogger(name).setLevel(level)


def _hide_advice() -> Callback:
    """Hide it from now on, and return a callback that does nothing."""
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    return Callback()
