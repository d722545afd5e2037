"""A run from Python's objects: its devices, its settings, and leaving the process as it was."""

import ast
import inspect
import json
import os
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

import lightning_xai.data
from lightning_xai.core import InputError
from lightning_xai.core.errors import require_valid
from lightning_xai.core.ranks import gathered, patient_group
from lightning_xai.data import Grid, ImageDataModule
from lightning_xai.experiments.configs import object_placeholder
from lightning_xai.experiments.console import quiet_lightning
from lightning_xai.experiments.trainer import (
    bare_trainer,
    launched_processes,
    lightning_refusals,
)
from lightning_xai.methods import PostHoc
from lightning_xai.methods.class_paths import constructor_arguments, trusting
from lightning_xai.methods.loading import source_name


@dataclass(frozen=True)
class Call:
    """Where one call works.

    Attributes:
        folder: The caller's, or else a temporary one.
        options: Of its Trainer.
        device: This process's.
        writes: Whether this is the first process.
    """

    folder: Path
    options: dict[str, Any]
    device: torch.device
    writes: bool

    def wait_for_first(self, trainer: Trainer) -> None:
        """Where every rank makes the call, wait until the first has written its files."""
        if self.options["strategy"] == "ddp":
            gathered(None, trainer.world_size, patient_group(trainer.world_size))


@contextmanager
def entered_call(
    out: Path | None, seed: int, hardware: dict[str, Any], is_command: bool = False
) -> Iterator[Call]:
    """Choose the devices and seed the generators, and afterwards undo all that a Trainer changes.

    Args:
        out: The caller's folder, if any.
        seed: Of the global generators.
        hardware: The Trainer's ``accelerator`` and ``devices``.
        is_command: Whether the process is our command, which DDP may start again for each device.
    """
    is_seed = isinstance(seed, Integral) and 0 <= seed < 2**32
    require_valid(("seed", seed, is_seed, "a whole number from 0 to 2³² − 1"))
    with _process_restored(), quiet_lightning(), lightning_refusals(), ExitStack() as stack:
        options, bare = _on_devices(hardware, is_command)
        if out is None and options["strategy"] == "ddp":
            raise InputError("Under torchrun or SLURM, give all ranks one folder as out.")
        folder = out or Path(stack.enter_context(TemporaryDirectory("-unsaved")), "run")
        device = bare.strategy.root_device
        # A notebook's processes are forked, which must happen before CUDA is first used.
        stack.enter_context(_seeded(int(seed), device.type == "cuda" and bare.world_size == 1))
        yield Call(folder, options, device, bare.is_global_zero)


def is_object(source: object) -> bool:
    """Return whether a model is given as an object, and not by a name or a path."""
    return not isinstance(source, str | Path)


def stored_source(source: object) -> str:
    """Return what stands for a model in stored settings."""
    return object_placeholder(source) if is_object(source) else PostHoc.stage_source(str(source))


def plain_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Return settings as a config holds them. Whatever has no plain value gets a placeholder."""
    return json.loads(json.dumps(settings, default=_plain))


def _stored_data(data: ImageDataModule) -> dict[str, Any]:
    """Return the ``data`` key of a config that makes this data module again."""
    cls = type(data)
    parameters = constructor_arguments(cls)
    positional, named = data.constructor_call
    own = [name for name in inspect.signature(cls).parameters if name in parameters]
    values = {name: parameter.default for name, parameter in parameters.items()}
    values |= dict(zip(own, positional, strict=False)) | named
    values |= {name: v for name, v in data.resolved_options.items() if name in values}
    if isinstance(values.get("root"), str | Path):
        values["root"] = Path(values["root"]).expanduser().resolve()
    if isinstance(data, Grid):
        values["source"] = data.source
    is_ours = getattr(lightning_xai.data, cls.__name__, None) is cls
    module = lightning_xai.data.__name__ if is_ours else cls.__module__
    return {"class_path": f"{module}.{cls.__qualname__}", "init_args": values}


def _plain(value: object) -> Any:
    match value:
        case ImageDataModule():
            return _stored_data(value)
        case Path():
            return str(value)
        case np.generic():
            return value.item()
    return object_placeholder(value)


def _on_devices(given: dict[str, Any], is_command: bool) -> tuple[dict[str, Any], Trainer]:
    """Return all the Trainer's options, and a Trainer that tells which devices they choose."""
    options = given | {
        # One device works alone, even within a job of several processes.
        "plugins": [LightningEnvironment()],
        "strategy": "auto",
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "inference_mode": False,
    }
    bare, launched = bare_trainer(options), launched_processes()
    if bare.num_devices > 1 and launched > 1:
        if launched % bare.num_devices:
            raise InputError(
                f"The launcher has started {launched} processes, and devices is "
                f"{bare.num_devices}. Give the number of processes on each machine."
            )
        options |= {"plugins": [], "strategy": "ddp", "num_nodes": launched // bare.num_devices}
        bare = bare_trainer(options)
    elif bare.num_devices > 1 and is_command:
        options["strategy"] = "ddp"
    elif bare.num_devices > 1:
        # Plain DDP would run the caller's whole script again for each further device.
        options["strategy"] = "ddp_notebook" if hasattr(sys, "ps1") else "ddp_spawn"
        if options["strategy"] == "ddp_spawn":
            _require_main_guard()
    return options, bare


def _require_main_guard() -> None:
    """Refuse a script whose spawned processes would make this call too. Python would then hang."""
    script = getattr(sys.modules["__main__"], "__file__", "")
    frames = [
        one for one in inspect.stack(0) if (one.filename, one.function) == (script, "<module>")
    ]
    # A package's __main__.py is not run again.
    if not frames or not Path(script).is_file() or Path(script).name == "__main__.py":
        return
    tests = (
        node for node in ast.walk(ast.parse(Path(script).read_bytes())) if type(node) is ast.If
    )
    guards = (node for node in tests if "__name__" in ast.unparse(node.test))
    if not any(node.lineno <= frames[-1].lineno <= (node.end_lineno or 0) for node in guards):
        raise InputError(
            f"With several devices, each process runs {script} again. Put its line "
            f'{frames[-1].lineno} under if __name__ == "__main__":, below your own classes.'
        )


@contextmanager
def _process_restored() -> Iterator[None]:
    """Undo what a Trainer changes in its process, and let Ctrl-C be what it usually is."""
    variables, rank = dict(os.environ), rank_zero_only.rank  # type: ignore[attr-defined]
    # With it, a Trainer would seed every generator again.
    os.environ.pop("PL_GLOBAL_SEED", None)
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    finally:
        rank_zero_only.rank = rank  # type: ignore[attr-defined]
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


@contextmanager
def _seeded(seed: int, with_cuda: bool) -> Iterator[None]:
    """Seed the global generators for this block alone, for users' classes that draw from them."""
    with isolate_rng(include_cuda=with_cuda):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if with_cuda:
            torch.cuda.manual_seed_all(seed)
        yield


def trusting_model(
    source: str | Path | nn.Module, options: dict[str, Any] | None
) -> AbstractContextManager[None]:
    """Let the model that a user names be loaded, with its code if it is an object or trusted."""
    is_trusted = is_object(source) or (options or {}).get("trust_code", False)
    return trusting([source_name(source)], is_trusted)
