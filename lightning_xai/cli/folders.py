"""Choosing a run's folder, and finding the runs that already exist."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_xai.core import InputError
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


def occupied(run: Run) -> AbstractContextManager[None]:
    """Keep other processes out of the folder, and remove it if nothing came to be written."""
    refusal = f"Another process is running in {run.folder}. Wait for it, or give another --run_dir."
    return holding(run.folder / _LOCK, refusal, [run.folder])


@contextmanager
def holding(file: Path, refusal: str, removable: list[Path]) -> Iterator[None]:
    """Hold a folder's lock file, or refuse at once if another process has it.

    Args:
        file: It is deleted afterwards.
        refusal: The error's message.
        removable: Folders to remove afterwards if they are empty, the innermost first.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(refusal) from None
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
            for folder in removable:
                folder.rmdir()
        lock.release()
