"""Choosing a run's folder, and finding the runs that already exist."""

import itertools
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from lightning_xai.core import InputError
from lightning_xai.core.files import lock_folder
from lightning_xai.results import Run

_LOCK = ".lock"
_DRAFTS = ".*.partial"


def require_unused(folder: Path) -> None:
    """Refuse a folder that holds anything but the traces of a run that was killed as it began."""
    traces = {folder / _LOCK, folder / "wandb", *folder.glob(_DRAFTS)}
    with suppress(InputError):
        Run(folder).read_start()
        traces.add(Run(folder).start)
    if folder.is_file() or set(folder.glob("*")) - traces:
        raise InputError(
            f"{folder} is already in use, and a new run never overwrites anything. Give another "
            "--run_dir, or add --resume to continue the run that is there."
        )


def remove_drafts(run: Run) -> None:
    """Delete the files that a killed process was still writing."""
    for folder in (run.folder, run.checkpoints, run.figures):
        for draft in folder.glob(_DRAFTS):
            draft.unlink(missing_ok=True)


def new_run(parent: Path, name: str) -> Run:
    """Create the first free one of ``name``, ``name-2`` and so on."""
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (name if number == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return Run(folder)


def lock_run(run: Run) -> AbstractContextManager[None]:
    """Keep other processes out of the folder, and remove it if nothing came to be written."""
    refusal = f"Another process is running in {run.folder}. Wait for it, or give another --run_dir."
    return lock_folder(run.folder / _LOCK, refusal, [run.folder])
