"""Finding run folders, finished or not."""

from collections.abc import Iterator
from pathlib import Path

_SURE_SIGNS = ("summary.json", "protocol.json", "start.json")
# A project's folder may hold these too, so they count only where no run lies below.
_SIGNS = ("config.yaml", "metrics.csv", "scores.parquet", "checkpoints/last.ckpt")
_NEVER_RUNS = ("wandb", "checkpoints", "figures")


def find_runs(folder: Path) -> list[Path]:
    """Return the folder if it is a run, and otherwise every run at any depth below it."""
    return [folder] if _has(folder, _SURE_SIGNS) else list(_search(folder, set()))


def _search(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        children = [child for child in sorted(folder.iterdir()) if child.is_dir()]
    except OSError:
        yield folder  # Reading it fails too, and so it is named.
        return
    below = [
        run
        for child in children
        if child.name not in _NEVER_RUNS and not child.name.startswith(".")
        for run in _search(child, seen)
    ]
    if _has(folder, _SURE_SIGNS) or (not below and _has(folder, _SIGNS)):
        yield folder
    yield from below


def _has(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).exists() for name in names)
