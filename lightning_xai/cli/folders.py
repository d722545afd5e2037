"""Choosing a run's folder, and finding the runs that already exist."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_xai.core import InputError
from lightning_xai.core.configs import read_config
from lightning_xai.results import Run
from lightning_xai.results.settings import essentials, short_digest

_LOCK = ".lock"
_DRAFTS = ".*.partial"


def fingerprint(settings: dict[str, Any], contents: str) -> str:
    """Return a name that is equal for runs with the same settings and the same inputs."""
    return short_digest([essentials(settings), contents])


def find_finished(wanted: str, parents: list[Path]) -> Run | None:
    """Return the earliest finished run with this fingerprint in any of these folders."""
    for run in _runs(parents):
        with suppress(InputError):
            if run.read_summary().get("fingerprint") == wanted and run.best.is_file():
                return run
    return None


def find_to_resume(wanted: str, parent: Path) -> Run | None:
    """Return the latest run in this folder that was started with this fingerprint."""
    for run in reversed(_runs([parent])):
        with suppress(InputError):
            if run.read_start()["fingerprint"] == wanted:
                return run
    return None


def changed_settings(run: Run, settings: dict[str, Any], data_digest: str) -> list[str]:
    """Return how these settings differ from the run's, which may be only in the trainer's."""
    before, now = essentials(read_config(run.config)), essentials(settings)
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    for name in changed:
        if not name.startswith("trainer."):
            raise InputError(
                f"{run.folder} was started with {name} = {before.get(name)}, not {now.get(name)}. "
                f"To use its own settings: lightning_xai fit --run_dir {run.folder} --resume"
            )
    if run.read_start()["data_digest"] != data_digest:
        raise InputError(
            f"The images or their labels have changed since {run.folder} was started, and so have "
            "its splits. Restore them, or start a new run."
        )
    return changed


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


@contextmanager
def occupied(run: Run) -> Iterator[None]:
    """Keep other processes out of the folder, and remove it if nothing came to be written."""
    run.folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run.folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another process is running in {run.folder}. Wait for it, or give another --run_dir."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            (run.folder / _LOCK).unlink()
            run.folder.rmdir()
        lock.release()


def _runs(parents: list[Path]) -> list[Run]:
    """List the runs in these folders, oldest first."""
    started = {}
    for parent in parents:
        for config in parent.glob("*/config.yaml"):
            with suppress(OSError):
                started[Run(config.parent)] = config.stat().st_mtime
    return sorted(started, key=started.__getitem__)
