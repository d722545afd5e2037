"""An earlier stage that is named by a config: reuse its run, or train it first."""

import copy
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lightning_xai.core import InputError
from lightning_xai.core.files import atomic_write
from lightning_xai.experiments.configs import as_json, as_list
from lightning_xai.experiments.console import rank_zero_print
from lightning_xai.experiments.runs import PlannedRun
from lightning_xai.experiments.signals import asked, ending_with_this_process, stop_now, stopping
from lightning_xai.experiments.trainer import launched_outside
from lightning_xai.results import Run

_INHERITED = (
    "accelerator",
    "devices",
    "num_nodes",
    "precision",
    "strategy",
    "sync_batchnorm",
    "default_root_dir",
    "enable_progress_bar",
    "logger",
)
# The data's options that leave the splits and the training images as they are.
_OWN_DATA = ("data.batch_size", "data.crop_fraction", "data.interpolation", "data.resize")
# How the images are batched and shown. With "data: own", a stage does not inherit these.
_VIEWS = (
    "batch_size",
    "cache",
    "color_jitter",
    "crop_fraction",
    "crop_scale",
    "flip",
    "interpolation",
    "resize",
)
# A sweep agent sets these for its trial, and the stage is a W&B run of its own.
_TRIAL_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_SERVICE")


class NotTrainedError(InputError):
    """An earlier stage has no finished run, and was not to be trained."""


def dotted(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield ``{"model": {"lr": 1}}``, ``{"model/lr": 1}`` and ``{"model.lr": 1}`` alike."""
    for name, value in options.items():
        if name in ("model", "data", "trainer") and isinstance(value, dict):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name.replace("/", "."), value


def stage_arguments(name: str, later: dict[str, Any]) -> list[str]:
    """Give a config the later run's seed, data, hardware and loggers, then its overrides."""
    overrides = list(dotted(later["earlier_stage"]))
    own = ("data", "own") in overrides
    inherited = {
        "seed_everything": later["seed_everything"],
        "imports": later["imports"],
        "speed": later["speed"],
        "save_minutes": later["save_minutes"],
        "data": _without_views(later["data"]) if own else later["data"],
        "trainer": {key: later["trainer"][key] for key in _INHERITED},
    }
    args = ["--config", name, "--config", as_json(inherited)]
    for option, value in overrides:
        if option == "data":
            if value != "own":
                raise InputError(
                    f"earlier_stage.data is {value!r}. Both stages share their images; give 'own' "
                    "to let the earlier one keep its config's batches and views of them."
                )
            continue
        group = option.split(".")[0]
        if group not in ("model", "trainer", "seed_everything") and option not in _OWN_DATA:
            raise InputError(
                f"earlier_stage sets {option!r}. Both stages share their data; set only the "
                f"earlier one's model.*, trainer.*, seed_everything, {', '.join(_OWN_DATA)}."
            )
        args += [f"--{option}", value if isinstance(value, str) else json.dumps(value)]
    return args


def _without_views(data: dict[str, Any]) -> dict[str, Any]:
    """Return the data as an overlay that changes the images, and not how a config shows them."""
    shared = {k: v for k, v in data.get("init_args", {}).items() if k not in _VIEWS}
    return data | {"init_args": shared, "prior_init_args": "keep"}


def _in_sweeps_project(settings: dict[str, Any]) -> dict[str, Any]:
    """Send a stage where its trial goes: W&B's agent overrules the project of a trial's config."""
    settings = copy.deepcopy(settings)
    for logger in as_list(settings["trainer"]["logger"]) if "WANDB_SWEEP_ID" in os.environ else ():
        if logger["class_path"].endswith(".WandbLogger"):
            for option in ("project", "entity"):
                if chosen := os.environ.get(f"WANDB_{option.upper()}"):
                    logger["init_args"][option] = chosen
    return settings


def train_stage(name: str, planned: PlannedRun, parents: list[Path]) -> Run:
    """Train an earlier stage, unless a process that holds its lock does so first.

    Args:
        name: Its config, as the user named it.
        planned: The run that this config makes, with what it inherits.
        parents: The folders in which to look for that run. A new run goes in the first.
    """
    folder, key = parents[0] / ".stages", planned.spec.config_hash
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / f"{key}.yaml"
    lock = FileLock(folder / f"{key}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        rank_zero_print(f"Waiting for another process to train the earlier stage, {name}.")
        lock.acquire()
    try:
        if (run := planned.finished(parents)) is None:
            with atomic_write(config) as stream:
                stream.write(as_json(_in_sweeps_project(planned.settings)).encode())
            _fit(["fit", "--config", str(config), "--resume"], name, planned, parents)
            run = planned.finished(parents)
    finally:
        lock.release()
    if run is None:
        raise InputError(
            f"The earlier stage {name} left no finished run with its settings in "
            f"{parents[0]}. Train it by itself, and give its run folder."
        )
    return run


def _fit(args: list[str], name: str, planned: PlannedRun, parents: list[Path]) -> None:
    """Run the stage as a process of its own, which DDP can start again for each rank."""
    if launched_outside():
        first = [*args, "--run_dir", str(parents[0] / f"stage-{planned.spec.config_hash}")]
        raise InputError(
            f"The earlier stage {name} is not trained yet, and cannot be started under "
            f"torchrun or SLURM. Launch this first, in the same way:\n  lightning_xai "
            f"{shlex.join(first)}"
        )
    why = planned.near_miss(parents)
    rank_zero_print(f"No finished run is the same as the earlier stage, {name}.{why} Training it.")
    variables = {k: v for k, v in os.environ.items() if k not in _TRIAL_VARIABLES}
    variables |= ending_with_this_process()
    command = [sys.executable, "-m", "lightning_xai", *args]
    with subprocess.Popen(command, env=variables) as process, stopping(process.terminate):
        status = process.wait()
    if asked.is_set():
        stop_now()
    if status:
        print(f"The earlier stage, {name}, did not finish.", file=sys.stderr)
        raise SystemExit(status if status > 0 else 128 - status)
