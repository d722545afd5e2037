"""A run's folder: making it, locking it, and marking the run's start and end in it."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_xai.core import InputError
from lightning_xai.core.files import lock_folder
from lightning_xai.experiments.planning import PlannedRun, first_run, runs_in
from lightning_xai.experiments.trainer import describe_hardware
from lightning_xai.results import Run

_LOCK = ".lock"
_DRAFTS = ".*.partial"


def require_unused(folder: Path, remedy: str = "Give another folder.") -> None:
    """Refuse a folder that holds anything but the traces of a run that was killed as it began."""
    traces = {folder / _LOCK, folder / "wandb", *folder.glob(_DRAFTS)}
    with suppress(InputError):
        Run(folder).read_start()
        traces.add(Run(folder).start)
    if folder.is_file() or set(folder.glob("*")) - traces:
        raise InputError(
            f"{folder} is already in use, and a new run never overwrites anything. {remedy}"
        )


def new_run(parent: Path, name: str) -> Run:
    """Create the first free one of ``name``, ``name-2`` and so on."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return Run(folder)


def run_to_resume(parent: Path, asked: bool, fits: Callable[[Run], bool]) -> Run | None:
    """Return the latest run in a folder that fits, if the user has ``asked`` to resume one.

    Unasked, it is only an unfinished run that a W&B agent starts again under the same id.
    """
    trial = os.environ.get("WANDB_RUN_ID")

    def is_relaunched(run: Run) -> bool:
        return run.read_start().get("wandb_run") == trial and not run.summary.exists() and fits(run)

    if not (asked or trial):
        return None
    return first_run(runs_in([parent])[::-1], fits if asked else is_relaunched)


def lock_run(run: Run) -> AbstractContextManager[None]:
    """Keep other processes out of the folder, and remove it if nothing came to be written."""
    refusal = f"Another process is running in {run.folder}. Wait for it, or give another folder."
    return lock_folder(run.folder / _LOCK, refusal, [run.folder])


@contextmanager
def open_run(run: Run, resumed: bool) -> Iterator[None]:
    """Lock a run's folder, and delete the files that a killed process was still writing."""
    with lock_run(run):
        if not resumed:
            require_unused(run.folder)
        for folder in (run.folder, run.checkpoints, run.figures):
            for draft in folder.glob(_DRAFTS):
                draft.unlink(missing_ok=True)
        yield


def write_start(planned: PlannedRun, run: Run, data_digest: str) -> None:
    """Store what the run is: its spec, and its config."""
    planned.spec.write(run, data_digest, wandb_run=os.environ.get("WANDB_RUN_ID"))
    run.write_config(planned.settings)


def write_summary(
    planned: PlannedRun, run: Run, trainer: Trainer, metrics: dict[str, float], **facts: Any
) -> None:
    """Mark the run as finished."""
    seed = planned.settings["seed_everything"]
    run.write_summary(
        metrics,
        command=planned.command,
        **facts,
        seed=None if seed is False else seed,
        hardware=describe_hardware(trainer),
        seconds=round(time.monotonic() - planned.started, 1),
    )
