"""What the commands that use a Trainer print."""

import logging
import re
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lightning_xai.viz.sheets import UNRELIABLE, marked

# Warnings that no user of this command can act on, or that describe what it does on purpose.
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
_EPOCH_METRICS = ("val/accuracy", "val/loss", "val/macro_iou", "val/kl", "val/kept")


def is_first_rank() -> bool:
    """Return whether this is the process that writes, which is known before there is a trainer."""
    return getattr(rank_zero_only, "rank", 0) == 0


@rank_zero_only
def rank_zero_print(message: str) -> None:
    """Print a line, once however many processes there are."""
    print(message, flush=True)


@rank_zero_only
def print_metrics(metrics: Mapping[str, float | None]) -> None:
    """Print a closing table, with a column for each control."""
    rows: dict[str, dict[str, str]] = {}
    for name, value in metrics.items():
        split, *control, metric = name.split("/") if "/" in name else ("", name)
        cell = "" if value is None else f"{value:.0f}" if "images" in metric else f"{value:.4f}"
        rows.setdefault(f"{split}/{metric}".lstrip("/"), {})["/".join(control)] = cell
    controls = sorted({control for row in rows.values() for control in row} - {""})
    table = Table("metric")
    for title in ("value", *(f"{control} control" for control in controls)):
        table.add_column(Text(title), justify="right")
    for name, row in sorted(rows.items()):
        table.add_row(Text(name), *(row.get(column, "") for column in ("", *controls)))
    Console().print(table)


@rank_zero_only
def print_comparison(
    metrics: Mapping[str, float],
    split: str,
    counts: Mapping[tuple[str, str], int],
    higher_is_better: Mapping[str, bool | None],
    caveats: Mapping[str, str | None],
) -> None:
    """Print an evaluation's means, with a row for each explainer, any smaller n and any caveat.

    No row is marked as the best: that takes the report's tests against the controls.
    """
    images = round(metrics[f"{split}/images"])

    def cell(explainer: str, metric: str) -> str:
        count, mean = counts[explainer, metric], metrics[f"{split}/{explainer}/{metric}"]
        text = f"{mean:.3f}" if count else ""
        return f"{text} (n = {count})" if count < images else text

    table = Table(caption=f"Means over {images} images")
    table.add_column("explainer", overflow="fold")
    for name, direction in higher_is_better.items():
        title = re.sub("[_,]", " ", name) + {True: " ↑", False: " ↓", None: ""}[direction]
        table.add_column(Text(title), justify="right", overflow="fold")
    for explainer in dict.fromkeys(explainer for explainer, _ in counts):
        title = marked(explainer, caveats[explainer])
        table.add_row(Text(title), *(cell(explainer, name) for name in higher_is_better))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
    for explainer, caveat in caveats.items():
        if caveat:
            rank_zero_print(f"{explainer} is {UNRELIABLE}. {caveat}")


class ImageLines(Callback):
    """Prints a line for each tenth of an evaluation, where a progress bar cannot be drawn."""

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the clock."""
        self._started = time.monotonic()

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Print how far the first process has come."""
        total = int(trainer.num_test_batches[0])
        if total >= 20 and 10 * (batch_idx + 1) // total > 10 * batch_idx // total:
            rank_zero_print(
                f"Image {batch_idx + 1}/{total}  {time.monotonic() - self._started:.0f} s"
            )


class EpochLines(Callback):
    """Prints a line for each epoch, where a progress bar cannot be drawn."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start the clock."""
        self._started = time.monotonic()

    # A run that is resumed within an epoch has no start of that epoch.
    on_train_start = on_train_epoch_start

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Print the epoch's validation metrics."""
        scores = "".join(
            f"  {name} {float(value):.4f}"
            for name, value in sorted(trainer.callback_metrics.items())
            if name in _EPOCH_METRICS or name == pl_module.monitor[0]
        )
        seconds = time.monotonic() - self._started
        rank_zero_print(
            f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}  {seconds:.0f} s{scores}"
        )


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and needless warnings, and keep the rest."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
