"""The loggers of a run: always the CSV file, and those that the user adds."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lightning_xai.core import InputError
from lightning_xai.evaluation.protocol import recipe_of
from lightning_xai.evaluation.publishing import wandb_loggers
from lightning_xai.experiments.configs import as_list
from lightning_xai.experiments.console import is_first_rank
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.signals import STOPPED, asked
from lightning_xai.results import Run
from lightning_xai.results.spec import RunSpec, settings_by_content

_PROJECT = "lightning_xai"
_POLL_SECONDS = 0.1
# A checkpoint as a setting names it, perhaps inside an explainer's entry.
_CHECKPOINT = re.compile(r"(var(?:,[^:]*)?:)?(.+?\.ckpt)(,.*)?")


def place_wandb(trainer_config: Namespace, run: Run, command: Experiment) -> None:
    """Give W&B the run's folder, project, name and group, where the user has not chosen them.

    Args:
        trainer_config: Its loggers are changed.
        run: The run. If it is resumed, so is its W&B run.
        command: What makes the run. Runs share a group if only their seeds differ.
    """
    for logger in as_list(trainer_config.logger):
        if logger.class_path.endswith(".WandbLogger"):
            options = logger.init_args
            options.name = options.name or run.folder.resolve().name
            if str(options.save_dir) == ".":
                options.save_dir = str(run.folder.resolve())
            earlier = sorted(run.folder.glob("wandb/*run-*/run-*.wandb")) * run.config.is_file()
            if earlier and not (options.id or options.version or "WANDB_RUN_ID" in os.environ):
                options.id = earlier[-1].stem.removeprefix("run-")
                options.resume = options.resume or "allow"
            options.project = options.project or os.environ.get("WANDB_PROJECT") or _PROJECT
            name = re.sub(r"-seed[0-9]+$", "", command.run_name)
            group = f"{name}-{_recipe(command.settings, command.wanted().spec)}"
            options.group = options.group or os.environ.get("WANDB_RUN_GROUP") or group
            options.job_type = options.job_type or os.environ.get("WANDB_JOB_TYPE") or command.name


def _recipe(settings: dict[str, Any], spec: RunSpec) -> str:
    """Return a name that runs share if only their seeds, and their stages' seeds, differ."""
    shared = settings_by_content(_without_checkpoints(settings) | {"seed_everything": 0})
    return replace(spec, settings=shared).config_hash[:8]


def _without_checkpoints(value: Any) -> Any:
    """Replace each run's checkpoint, which is another for each seed, by that run's recipe."""
    if isinstance(value, dict):
        return {key: _without_checkpoints(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_checkpoints(inner) for inner in value]
    if isinstance(value, str) and (found := _CHECKPOINT.fullmatch(value)):
        with suppress(InputError):  # A run that never finished has no recipe.
            return f"{found[1] or ''}{recipe_of(found[2]) or found[2]}{found[3] or ''}"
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
