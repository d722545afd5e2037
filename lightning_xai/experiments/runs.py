"""A command's run from start to end: its folder, its loggers, its summary and its exit status."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_xai.experiments.console import is_first_rank, quiet_lightning, rank_zero_print
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.folders import (
    lock_run,
    new_run,
    remove_drafts,
    require_unused,
)
from lightning_xai.experiments.planning import latest
from lightning_xai.experiments.signals import STOPPED, asked, stop_now, stopping, watch_parent
from lightning_xai.experiments.stages import launched_outside
from lightning_xai.experiments.tracking import tracked
from lightning_xai.experiments.trainer import lightning_refusals
from lightning_xai.results import Run
from lightning_xai.results.spec import RunSpec

# DDP runs the whole command again for each further rank, which must find the same folder.
_RUN_VARIABLE = "LIGHTNING_XAI_RUN_DIR"


def exit_status(work: Callable[[], None]) -> int:
    """Do a command's work, and return 0, or the status of the signal that stopped it."""
    try:
        with stopping(stop_now), quiet_lightning(), lightning_refusals():
            watch_parent()
            work()
    except (SIGTERMException, RuntimeError) as error:
        # A signal to the whole job also ends the loaders' workers and the other ranks.
        if isinstance(error, RuntimeError) and not asked.is_set():
            raise
        rank_zero_print("Stopped by a signal.")
        # Lightning kills the first rank as soon as one that it has started fails.
        return STOPPED if is_first_rank() or launched_outside() else 0
    except SystemExit as stop:
        # Lightning turns Ctrl-C into status 1.
        return 130 if isinstance(stop.__context__, KeyboardInterrupt) else int(stop.code or 0)
    return 0


def resumes_run_dir(command: Experiment) -> bool:
    """Return whether ``--run_dir`` holds a run to resume. Any other content there is refused."""
    folder = command.run_dir
    resumed = command.config.resume and folder is not None and Run(folder).config.is_file()
    if folder is not None and not resumed and is_first_rank():
        require_unused(folder)
    return resumed


def chosen_folder(
    command: Experiment, resumed: bool, fits: Callable[[Run], bool]
) -> tuple[Path | None, bool]:
    """Return the run's folder, if known, and whether it is resumed. Call once stages are settled.

    With ``--resume`` and no ``--run_dir``, it is the latest that ``fits``. So it is, without
    ``--resume``, for an unfinished run that a W&B agent starts again under the same id.
    """
    if command.run_dir is not None or not is_first_rank():
        return command.run_dir, resumed
    trial, found = os.environ.get("WANDB_RUN_ID"), None

    def is_relaunched(run: Run) -> bool:
        return run.read_start().get("wandb_run") == trial and not run.summary.exists() and fits(run)

    if command.config.resume or trial:
        found = latest(command.parents[0], fits if command.config.resume else is_relaunched)
    if found is None:
        return None, False
    command.config.resume = True
    return found.folder, True


def write_start(command: Experiment, run: Run, spec: RunSpec) -> None:
    """Store what the run is: its spec, and its config."""
    # A resumed fit keeps its first digest: a checkpoint without a history finds its splits by it.
    begun = command.name == "fit" and run.start.is_file()
    digest = run.read_start()["data_digest"] if begun else command.data_facts["digest"]
    spec.write(run, digest, wandb_run=os.environ.get("WANDB_RUN_ID"))
    run.write_config(command.settings)


@contextmanager
def open_run(
    command: Experiment, folder: Path | None, resumed: bool, parent: Path | None = None
) -> Iterator[Run]:
    """Yield the run's folder: that which was asked for, or a new one in ``parent``."""
    if not is_first_rank():
        yield Run(Path(os.environ.get(_RUN_VARIABLE) or command.config.run_dir).expanduser())
        return
    run = Run(folder) if folder else new_run(parent or command.parents[0], command.run_name)
    with lock_run(run):
        if not resumed:
            require_unused(run.folder)
        remove_drafts(run)
        os.environ[_RUN_VARIABLE] = str(run.folder)
        try:
            yield run
        finally:
            del os.environ[_RUN_VARIABLE]


@contextmanager
def running(command: Experiment, run: Run, trainer: Trainer) -> Iterator[dict[str, float]]:
    """Keep the loggers open, say where the run is, and yield a dict for its final metrics."""
    with tracked(trainer, command.settings) as metrics:
        rank_zero_print(f"Running in {run.folder}, on {_hardware(trainer)}.")
        yield metrics


def write_summary(
    command: Experiment, run: Run, trainer: Trainer, metrics: dict[str, float], **facts: Any
) -> None:
    """Mark the run as finished."""
    seed = command.config.seed_everything
    run.write_summary(
        metrics,
        command=command.name,
        **facts,
        seed=None if seed is False else seed,
        data=command.data_facts,
        hardware=_hardware(trainer),
        seconds=round(time.monotonic() - command.started, 1),
    )


def _hardware(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"CPU ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type
    return f"{trainer.world_size} × {kind}, precision {trainer.precision}"
