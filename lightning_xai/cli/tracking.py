"""The loggers of a run: always the CSV file, and those that the user adds."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lightning_xai.cli.console import is_first_rank
from lightning_xai.core import InputError
from lightning_xai.evaluation.protocol import recipe_of
from lightning_xai.evaluation.publishing import wandb_loggers
from lightning_xai.results import Run
from lightning_xai.results.settings import essentials, short_digest

# A checkpoint as a setting names it, perhaps inside an explainer's entry.
_CHECKPOINT = re.compile(r"(var(?:,[^:]*)?:)?(.+?\.ckpt)(,.*)?")


def as_list(value: Any) -> list[Any]:
    """Return a Trainer argument that takes one thing, several or none, as a list."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def place_wandb(
    trainer_config: Namespace, run: Run, command: str, name: str, settings: dict[str, Any]
) -> None:
    """Give W&B the run's folder, name and group, where the user has not chosen them.

    Args:
        trainer_config: Its loggers are changed.
        run: The run. If it is resumed, so is its W&B run.
        command: The kind of job.
        name: What a new folder for these settings is called.
        settings: The resolved config. Runs share a group if only their seeds differ.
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
            group = f"{re.sub(r'-seed[0-9]+$', '', name)}-{_recipe(settings)}"
            options.group = options.group or os.environ.get("WANDB_RUN_GROUP") or group
            options.job_type = options.job_type or os.environ.get("WANDB_JOB_TYPE") or command


def _recipe(settings: dict[str, Any]) -> str:
    kept = essentials(settings) | {"seed_everything": 0, "evaluation": settings.get("evaluation")}
    return short_digest(_without_checkpoints(kept))[:8]


def _without_checkpoints(value: Any) -> Any:
    """Replace each run's checkpoint, which is another for each seed, by that run's recipe."""
    if isinstance(value, dict):
        return {key: _without_checkpoints(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without_checkpoints(inner) for inner in value]
    if isinstance(value, str) and (found := _CHECKPOINT.fullmatch(value)):
        with suppress(InputError):  # A run that never finished has no recipe.
            return [found[1], recipe_of(found[2]) or found[2], found[3]]
    return value


@contextmanager
def tracked(trainer: Trainer, settings: dict[str, Any]) -> Iterator[dict[str, float]]:
    """Open the W&B runs with the resolved config, and close them, which Lightning never does.

    Yields:
        A dict for the metrics of their summaries. If it stays empty, the last logged are used.
    """
    opened = []
    metrics: dict[str, float] = {}
    status = 1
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
        yield metrics
        for experiment in opened:
            final = metrics or trainer.callback_metrics
            experiment.summary.update({name: float(value) for name, value in final.items()})
        status = 0
    finally:
        for experiment in opened:
            experiment.finish(exit_code=status)
