"""The loggers of a run: always the CSV file, and those that the user adds."""

import csv
import io
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_xai.core import InputError
from lightning_xai.core.configs import split_entry
from lightning_xai.core.files import atomic_write
from lightning_xai.evaluation.protocol import recipe_of
from lightning_xai.evaluation.publishing import wandb_loggers
from lightning_xai.experiments.configs import as_list
from lightning_xai.experiments.console import is_first_rank
from lightning_xai.experiments.runs import PlannedRun
from lightning_xai.experiments.signals import STOPPED, asked
from lightning_xai.results import Run
from lightning_xai.results.spec import settings_by_content

_PROJECT = "lightning_xai"
_POLL_SECONDS = 0.1


class CSVLog(Logger):
    """Writes a row each time that metrics are logged.

    Lightning's own CSV logger deletes the log of a resumed run and rewrites its file in place.

    Args:
        folder: The run's folder.
        resumed_step: Rows of an earlier attempt are kept if they come before this step.
    """

    def __init__(self, folder: Path, resumed_step: int = 0) -> None:
        super().__init__()
        self._path = folder / "metrics.csv"
        self._rows: list[dict[str, Any]] = []
        if resumed_step and self._path.is_file():
            with self._path.open(newline="", encoding="utf-8") as stream:
                rows = csv.DictReader(stream)
                self._rows = [row for row in rows if int(row["step"]) < resumed_step]
        self._saved = len(self._rows)

    @property
    def name(self) -> str:
        """Empty, so that Lightning adds no folder of its own."""
        return ""

    @property
    def version(self) -> str:
        """Empty, so that Lightning adds no folder of its own."""
        return ""

    @property
    def save_dir(self) -> str:
        """The run's folder."""
        return str(self._path.parent)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: the settings are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Add a row."""
        self._rows.append({"step": step or 0, **metrics})

    @rank_zero_only
    def save(self) -> None:
        """Write the file, unless only a few rows of a long log are new."""
        if len(self._rows) > self._saved * 1.02:
            self.finalize("running")

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """Write the file."""
        if len(self._rows) == self._saved:
            return
        names = {name for row in self._rows for name in row}
        text = io.StringIO()
        writer = csv.DictWriter(text, ["epoch", "step", *sorted(names - {"epoch", "step"})])
        writer.writeheader()
        writer.writerows(self._rows)
        with atomic_write(self._path) as stream:
            stream.write(text.getvalue().encode())
        self._saved = len(self._rows)


def place_wandb(trainer_config: Namespace, run: Run, planned: PlannedRun) -> None:
    """Give W&B the run's folder, project, name and group, where the user has not chosen them.

    Args:
        trainer_config: Its loggers are changed.
        run: The run. If it is resumed, so is its W&B run.
        planned: What it will be. Runs share a group if only their seeds differ.
    """
    for logger in as_list(trainer_config.logger):
        if logger.class_path.endswith(".WandbLogger"):
            options = logger.init_args
            options.name = options.name or run.folder.resolve().name
            if str(options.save_dir) == ".":
                options.save_dir = str(run.folder.resolve())
            earlier = sorted(run.folder.glob("wandb/*run-*/run-*.wandb"))
            has_id = options.id or options.version or "WANDB_RUN_ID" in os.environ
            if earlier and run.config.is_file() and not has_id:
                options.id = earlier[-1].stem.removeprefix("run-")
                options.resume = options.resume or "allow"
            options.project = options.project or os.environ.get("WANDB_PROJECT") or _PROJECT
            options.group = options.group or os.environ.get("WANDB_RUN_GROUP") or _group(planned)
            job_type = os.environ.get("WANDB_JOB_TYPE") or planned.command
            options.job_type = options.job_type or job_type


def _group(planned: PlannedRun) -> str:
    """Return a name that runs share if only their seeds, and their stages' seeds, differ."""
    shared = settings_by_content(_without_checkpoints(planned.settings) | {"seed_everything": 0})
    name = re.sub(r"-seed[0-9]+$", "", planned.name)
    return f"{name}-{replace(planned.spec, settings=shared).config_hash[:8]}"


def _without_checkpoints(value: Any) -> Any:
    """Replace each run's checkpoint, which is another for each seed, by a hash of its training."""
    if isinstance(value, dict):
        return {key: _without_checkpoints(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_checkpoints(inner) for inner in value]
    if isinstance(value, str):
        wrapper, source, options = split_entry(value)
        with suppress(InputError):  # A run that never finished has no such hash.
            if source.endswith(".ckpt"):
                return f"{wrapper}{recipe_of(source) or source}{options}"
    return value


@contextmanager
def tracked(trainer: Trainer, settings: dict[str, Any]) -> Iterator[dict[str, float]]:
    """Open the W&B runs with the resolved config, and close them, which Lightning never does.

    Yields:
        A dict for the metrics of their summaries. If it stays empty, the last logged are used.
    """
    opened: list[Any] = []
    metrics: dict[str, float] = {}
    status, over = 1, threading.Event()

    def mark_when_asked() -> None:
        """Have W&B queue a stopped trial again, without waiting for a save that may come late."""
        while not (asked.is_set() or over.wait(_POLL_SECONDS)):
            pass
        if asked.is_set() and status:
            for experiment in opened:
                experiment.mark_preempting()

    watcher = threading.Thread(target=mark_when_asked, daemon=True)
    try:
        for logger in wandb_loggers(trainer) if is_first_rank() else ():
            import wandb

            try:
                opened.append(logger.experiment)
            except wandb.Error as error:
                raise InputError(
                    f"W&B could not start a run: {str(error).splitlines()[0]}\nRun 'wandb login', "
                    "set WANDB_MODE=offline, or leave out wandb.yaml."
                ) from None
            logger.log_hyperparams({"resolved": settings})
        if opened:
            watcher.start()
        yield metrics
        for experiment in opened:
            final = metrics or trainer.callback_metrics
            experiment.summary.update({name: float(value) for name, value in final.items()})
            if caveat := getattr(trainer.lightning_module, "caveat", None):
                experiment.summary["caveat"] = caveat
        status = 0
    finally:
        over.set()
        if watcher.is_alive():
            watcher.join()
        for experiment in opened:
            experiment.finish(exit_code=STOPPED if status and asked.is_set() else status)


@contextmanager
def requeued_if_stopped() -> Iterator[None]:
    """Have W&B queue a sweep's trial again if it is stopped here, before it has opened its run."""
    try:
        yield
    finally:
        if asked.is_set() and is_first_rank() and "WANDB_SWEEP_ID" in os.environ:
            import wandb

            trial = wandb.init(resume="allow")
            trial.mark_preempting()
            trial.finish(exit_code=STOPPED)
