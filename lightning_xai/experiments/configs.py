"""Finding a config or a sweep by name, and preparing a command line for the parser."""

import json
import re
from pathlib import Path
from typing import Any

from lightning_xai.core import InputError, near_names
from lightning_xai.core.configs import read_config
from lightning_xai.results.migrations import with_moved_classes

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
_HOME = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
PACKAGED, PACKAGED_SWEEPS = _HOME / "configs", _HOME / "sweeps"

_CONFIG = ("--config", "-c")
# Not "model": evaluate takes null for none.
_SECTIONS = ("data", "trainer", "evaluation", "init_args")

_PLACEHOLDER = re.compile(r"<Python object: (\w+)>")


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


def option_values(args: list[str], *options: str) -> list[str]:
    """Return the values that a command line gives to these options."""
    words = _separated(args, options)
    return [words[at + 1] for at, word in enumerate(words[:-1]) if word in options]


def with_configs_read(args: list[str]) -> list[str]:
    """Replace each config's name by its settings as JSON, which is how a sweep passes its own."""
    words = _separated(args, _CONFIG)
    for at, word in enumerate(words[:-1]):
        if word in _CONFIG and not words[at + 1].lstrip().startswith("{"):
            words[at + 1] = as_json(
                _without_empty_sections(read_config(find_config(words[at + 1])))
            )
        if word in _CONFIG and (found := _PLACEHOLDER.search(words[at + 1])):
            raise InputError(
                f"This config was written by a call from Python with a {found[1]} object, which "
                "the command cannot make again. Call lightning_xai.evaluate as before."
            )
    return words


def with_flat_stage_options(options: list[str]) -> list[str]:
    """Make each option of the earlier stage one key, as ``stages.dotted`` reads it.

    Of two that share their next word, such as ``model``, jsonargparse keeps only the last.

    Example:
        >>> with_flat_stage_options(["--earlier_stage.model.lr=0.1"])
        ['--earlier_stage.model/lr=0.1']
    """
    name = re.compile(r"(?<=^--earlier_stage\.)[\w.]+")
    return [name.sub(lambda found: found[0].replace(".", "/"), word) for word in options]


def object_placeholder(value: object) -> str:
    """Return what a stored config has in place of a Python object that no text can name."""
    return f"<Python object: {type(value).__name__}>"


def as_list(value: Any) -> list[Any]:
    """Return a Trainer argument that takes one thing, several or none, as a list."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_json(settings: dict[str, Any]) -> str:
    """Return settings in the form that ``--config`` takes."""
    return with_moved_classes(json.dumps(settings, default=str, ensure_ascii=False))


def _without_empty_sections(settings: dict[str, Any]) -> dict[str, Any]:
    """A heading whose lines were all deleted, or commented out, sets nothing."""
    return {
        key: _without_empty_sections(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value is not None or key not in _SECTIONS
    }


def _separated(args: list[str], options: tuple[str, ...]) -> list[str]:
    """Split ``--option=value`` in two, for these options."""
    words: list[str] = []
    for arg in args:
        words += arg.split("=", 1) if arg.partition("=")[0] in options else [arg]
    return words
