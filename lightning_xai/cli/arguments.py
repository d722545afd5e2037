"""Changes to a command line before it is parsed."""

import json
import re
from pathlib import Path
from typing import Any

from lightning_xai.cli.configs import find_config
from lightning_xai.core import CheckpointError
from lightning_xai.core.configs import read_config
from lightning_xai.data import ImageDataModule
from lightning_xai.methods import Method
from lightning_xai.methods.class_paths import loaded_subclass
from lightning_xai.results import Run

_CONFIG = ("--config", "-c")


def option_values(args: list[str], *options: str) -> list[str]:
    """Return the values that a command line gives to these options."""
    words = _separated(args, options)
    return [words[at + 1] for at, word in enumerate(words[:-1]) if word in options]


def with_configs_read(args: list[str]) -> list[str]:
    """Replace each config's name by its settings as JSON, which is how a sweep passes its own."""
    words = _separated(args, _CONFIG)
    for at, word in enumerate(words[:-1]):
        if word in _CONFIG and not words[at + 1].lstrip().startswith("{"):
            words[at + 1] = as_json(read_config(find_config(words[at + 1])))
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


def as_json(settings: dict[str, Any]) -> str:
    """Return settings in the form that ``--config`` takes."""
    return json.dumps(settings, default=str, ensure_ascii=False)


def with_default_config(command: str, args: list[str]) -> list[str]:
    """Start from a run's own config when the command line names the run and no config."""
    resumable = command in ("fit", "evaluate")
    if option_values(args, *_CONFIG) or (resumable and "--resume" not in args):
        return args
    options = ("--run_dir",) if resumable else ("--ckpt_path", "--run_dir")
    for value in (value for option in options for value in option_values(args, option)):
        path = Path(value).expanduser().absolute()
        run = Run(path if path.is_dir() else path.parent.parent)
        if (path.is_dir() or path.parent == run.checkpoints) and run.config.is_file():
            config = str(run.config) if resumable else as_json(_inert_settings(run))
            return ["--config", config, *args]
    return args


def _inert_settings(run: Run) -> dict[str, Any]:
    """Return what is needed to score a run, which may be someone else's: nothing that imports."""
    stored = read_config(run.config)
    try:
        settings = {"seed_everything": stored["seed_everything"]}
        settings["trainer"] = {"precision": stored["trainer"]["precision"]}
        for key, base in (("model", Method), ("data", ImageDataModule)):
            path, arguments = stored[key]["class_path"], stored[key].get("init_args", {})
            ours = path.startswith("lightning_xai.")
            cls = loaded_subclass(path.rpartition(".")[2] if ours else path, base)
            if '"class_path"' in as_json(arguments):
                raise KeyError(key)
            path = f"{cls.__module__}.{cls.__qualname__}"
            settings[key] = {"class_path": path, "init_args": arguments}
    except (KeyError, TypeError, AttributeError):
        raise CheckpointError(
            f"{run.config} is incomplete or names further classes, so it is not read unasked. If "
            f"you trust it, add --config {run.config}."
        ) from None
    return settings


def _separated(args: list[str], options: tuple[str, ...]) -> list[str]:
    """Split ``--option=value`` in two, for these options."""
    words: list[str] = []
    for arg in args:
        words += arg.split("=", 1) if arg.partition("=")[0] in options else [arg]
    return words
