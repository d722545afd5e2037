"""Finding a config or a sweep by name."""

from pathlib import Path

from lightning_xai.core import InputError, near_names

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
_HOME = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
PACKAGED, PACKAGED_SWEEPS = _HOME / "configs", _HOME / "sweeps"


def packaged_names(folder: Path = PACKAGED) -> list[str]:
    """Return the name of every config, or every sweep, that ships with the package."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.yaml"))


def find_config(name: str) -> Path:
    """Return the file at this path, or else the packaged config of this name."""
    return _find(name, PACKAGED, "config", "ia.yaml")


def find_sweep(name: str) -> Path:
    """Return the file at this path, or else the packaged sweep of this name."""
    return _find(name, PACKAGED_SWEEPS, "sweep", "smoke.yaml")


def _find(name: str, folder: Path, kind: str, example: str) -> Path:
    for path in (Path(name).expanduser(), folder / name.removeprefix(f"{folder.name}/")):
        if path.is_file():
            return path
    hint = near_names(name, packaged_names(folder)) or f" Give a path, or a name such as {example}."
    raise InputError(f"There is no {kind} {name!r}, here or among the packaged ones.{hint}")
