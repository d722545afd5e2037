"""The loggers of a run: always the CSV file, and those that the user adds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer

from lightning_xai.cli.console import is_first_rank
from lightning_xai.core import InputError
from lightning_xai.evaluation.publishing import wandb_loggers
from lightning_xai.results import Run


def as_list(value: Any) -> list[Any]:
    """Return a Trainer argument that takes one thing, several or none, as a list."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def place_wandb(trainer_config: Namespace, run: Run) -> None:
    """Have W&B keep its files in the run's folder and take the folder's name, unless told."""
    for logger in as_list(trainer_config.logger):
        if logger.class_path.endswith(".WandbLogger"):
            options = logger.init_args
            options.name = options.name or run.folder.resolve().name
            if str(options.save_dir) == ".":
                options.save_dir = str(run.folder.resolve())


@contextmanager
def tracked(trainer: Trainer, settings: dict[str, Any]) -> Iterator[None]:
    """Open the W&B runs with the resolved config, and close them, which Lightning never does."""
    opened = []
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
        yield
        status = 0
    finally:
        for experiment in opened:
            experiment.finish(exit_code=status)
