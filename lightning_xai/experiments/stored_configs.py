"""Starting from the config in a run's folder, which may be someone else's.

Such a config chooses among the classes that are loaded, and imports nothing. The rule is enforced
where a name becomes an import, in jsonargparse and in ``import_subclass``, and for as long as the
command runs. So it does not matter how a name is spelled, or in which file or string it lies.
"""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from jsonargparse import Namespace, set_parsing_settings
from jsonargparse._common import parsing_settings  # The public interface can only add rules.
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.strategies import Strategy

from lightning_xai.core import CheckpointError, Explainer, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.data import ImageDataModule
from lightning_xai.experiments.configs import as_json, option_values
from lightning_xai.methods import Method
from lightning_xai.methods.class_paths import (
    VOUCHED_VARIABLE,
    descendants,
    import_modules,
    loaded,
    trusting,
)
from lightning_xai.results import Run

_RESUMED_KEYS = {"fit": ("model", "ckpt_path"), "evaluate": ("evaluation",)}
_CLASSIFIERS = ("--evaluation.classifier", "--model.classifier", "--model.init_args.classifier")
_SHARED_KEYS = ("seed_everything", "data", "trainer", "speed", "save_minutes")
# Lightning's classes that have no say in where files go. W&B's options are checked one by one.
_HARMLESS = (
    "EarlyStopping",
    "GradientAccumulationScheduler",
    "LearningRateMonitor",
    "ModelSummary",
    "RichModelSummary",
    "RichProgressBar",
    "StochasticWeightAveraging",
    "TQDMProgressBar",
    "WandbLogger",
)
_WANDB_LABELS = ("project", "name", "group", "job_type", "tags", "notes", "prefix", "offline")
_CLASS_NAME = re.compile(r"(?<![\w./\\])(?:[A-Za-z_]\w*\.)*[A-Z]\w*(?![\w./\\])", re.ASCII)
_CONFIG_NAME = re.compile(r"\.ya?ml\s*(,|$)", re.IGNORECASE)


def stored_run(command: str, args: list[str]) -> Run | None:
    """Return the run whose config is used, if the command line names a run and no config."""
    resumable = command in _RESUMED_KEYS
    if option_values(args, "--config", "-c") or (resumable and "--resume" not in args):
        return None
    options = ("--run_dir",) if resumable else ("--ckpt_path", "--run_dir")
    named = (value for option in options for value in option_values(args, option)[-1:])
    return next(filter(None, (Run.of(Path(one).expanduser().absolute()) for one in named)), None)


@contextmanager
def guarding_imports(command: str, args: list[str]) -> Iterator[None]:
    """If the command starts from a run's config, import only what the command line names."""
    sources, modules = option_values(args, *_CLASSIFIERS), option_values(args, "--imports")
    with trusting(sources, "--trust_code" in args, modules), _denying_imports(command, args):
        yield


@contextmanager
def _denying_imports(command: str, args: list[str]) -> Iterator[None]:
    inherited = os.environ.get(VOUCHED_VARIABLE)
    if inherited is None and stored_run(command, args) is None:
        yield
        return
    modules = option_values(args, "--imports")
    import_modules(modules)
    vouched = [*modules, *_typed_classes(args)] if inherited is None else json.loads(inherited)
    before = dict(parsing_settings)
    os.environ[VOUCHED_VARIABLE] = json.dumps(vouched)
    try:
        set_parsing_settings(
            import_path_denylist=["*"],
            import_path_allowlist=_allowed_paths(vouched),
            instantiate_subclass_spec_in_any=False,
        )
        yield
    finally:
        parsing_settings.update(before)
        if inherited is None:
            del os.environ[VOUCHED_VARIABLE]


def with_stored_config(command: str, args: list[str]) -> list[str]:
    """Put what the command needs of a run's own config before the arguments, if it is used."""
    if (run := stored_run(command, args)) is None:
        return args
    stored = read_config(run.config)
    if command == "evaluate" and "evaluation" not in stored:
        raise InputError(f"{run.folder} is not a run of evaluate. Give another --run_dir.")
    needed = ("data", "trainer", "evaluation" if command == "evaluate" else "model")
    if lacking := [key for key in needed if not isinstance(stored.get(key), dict)]:
        raise CheckpointError(
            f"{run.config} has no {lacking[0]} settings. Restore it, or give the run of a trained "
            "model."
        )
    if command in _RESUMED_KEYS:
        _check_resumable(run, stored, args)
        keys = (*_SHARED_KEYS, *_RESUMED_KEYS[command])
    else:
        keys = ("seed_everything", "model", "data", "trainer")
        stored["trainer"] = {"precision": stored["trainer"].get("precision")}
    return ["--config", as_json({key: stored[key] for key in keys if key in stored}), *args]


def confine(config: Namespace, command: str, args: list[str]) -> None:
    """Keep a run's own config, once parsed, from writing or sending anything outside the run."""
    if (run := stored_run(command, args)) is None:
        return
    typed = set(re.findall(r"\w+", " ".join(a.partition("=")[0] for a in args if a[:2] == "--")))
    if "default_root_dir" not in typed:
        config.trainer.default_root_dir = "runs"
    if not typed & {"root", "download"}:
        for key in list(config.data.keys()):
            if key.endswith(".download"):
                config.data[key] = False
    loggers = config.trainer.logger
    for logger in loggers if isinstance(loggers, list) else [loggers]:
        if isinstance(logger, Namespace) and logger.class_path.endswith(".WandbLogger"):
            options = dict(logger.init_args.items(branches=True, nested=False))
            for name, value in (options | logger.get("dict_kwargs", {})).items():
                unset = not value or (name, value) == ("save_dir", ".")
                if not (unset or name in _WANDB_LABELS or name in typed):
                    raise _untrusted(run, f"sets W&B's {name} to {value!r}")
    for text in _strings([config.get("model"), config.get("evaluation")]):
        if _CONFIG_NAME.search(text) and not any(text in arg for arg in args):
            raise _untrusted(run, f"names another config, {text}")


def _check_resumable(run: Run, stored: dict[str, Any], args: list[str]) -> None:
    for module in _strings(stored.get("imports")):
        if module not in option_values(args, "--imports"):
            raise CheckpointError(
                f"{run.config} imports {module}, and a stored run never imports code. If you "
                f"trust it, pass --imports {module}."
            )
    for path in sorted(run.folder.iterdir()):
        if path.is_symlink() and not path.resolve().is_relative_to(run.folder.resolve()):
            raise _untrusted(run, f"would write through {path.name}, a link that leads out of it")


def _untrusted(run: Run, what: str) -> CheckpointError:
    return CheckpointError(
        f"The run in {run.folder} {what}, which a stored run may not do unasked. If you trust "
        f"it, add --config {run.config} before the other options."
    )


def _typed_classes(args: list[str]) -> list[str]:
    """Return the paths of the classes that the user has named. A run's folder may have any name."""
    values = (arg.partition("=")[2] if arg.startswith("--") else arg for arg in args)
    typed = (value for value in values if not os.path.lexists(value))
    names = [name for value in typed for name in _CLASS_NAME.findall(value)]
    short = {name.rpartition(".")[2] for name in names}
    return [name for name in names if "." in name] + _lightning_paths(short)


def _allowed_paths(vouched: list[str]) -> list[str]:
    """Return the import paths that jsonargparse may follow, with all that lies under them."""
    import_module("lightning_xai.explainers")
    ours = (cls for base in (Method, ImageDataModule, Explainer) for cls in descendants(base))
    paths = [*vouched, *_lightning_paths(_HARMLESS), *_paths(ours)]
    return [path for path in paths if re.fullmatch(r"(?!jsonargparse\b)\w+(\.\w+)*", path)]


def _lightning_paths(names: Collection[str]) -> list[str]:
    bases = (Callback, Logger, Precision, Profiler, Strategy)
    return [*_paths(cls for base in bases for cls in descendants(base) if cls.__name__ in names)]


def _paths(classes: Iterable[type]) -> Iterator[str]:
    """Yield each class's path in its module, and in the packages above that export it."""
    for cls in classes:
        module = cls.__module__
        while module:
            if loaded(path := f"{module}.{cls.__name__}") is cls:
                yield path
            module = module.rpartition(".")[0]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, Namespace | dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner)
