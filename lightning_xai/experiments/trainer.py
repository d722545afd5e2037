"""A Trainer that keeps everything in a run's folder, on the processes that a launcher gives it."""

import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.trainer.states import TrainerFn

from lightning_xai.core import InputError
from lightning_xai.experiments.configs import as_list
from lightning_xai.experiments.signals import asked, on_stop, stop_now
from lightning_xai.experiments.tracking import CSVLog
from lightning_xai.results import Run


class StopSignals(Callback):
    """Stops scoring at once. Training only notes the request, so that it can save first.

    Lightning's own handlers are replaced. Under DDP they start a collective wherever the signal
    finds each rank, which can hang. Under SLURM they save in the middle of a step, to a file that
    Lightning then tests in place of the best checkpoint.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Take over the signals."""
        action = None if trainer.state.fn == TrainerFn.FITTING else partial(_stop_all, trainer)
        on_stop(action)
        if action is not None and asked.is_set():
            action()

    on_validation_start = on_test_start = on_predict_start = on_train_start


def _stop_all(trainer: Trainer) -> None:
    if trainer.strategy.launcher is not None:
        trainer.strategy.launcher.kill(signal.SIGTERM)
    stop_now()


def trainer_in_run(
    options: dict[str, Any], run: Run, callbacks: list[Callback], resumed_step: int = 0
) -> Trainer:
    """Build a Trainer that writes to a run's folder.

    Args:
        options: The user's arguments of the Trainer.
        run: Gets metrics.csv, whatever other loggers there are.
        callbacks: They follow the user's own.
        resumed_step: How many steps of an earlier attempt stay in metrics.csv.
    """
    own: dict[str, Any] = {
        "callbacks": [*as_list(options.get("callbacks")), *callbacks],
        "default_root_dir": run.folder,
        "enable_model_summary": bool(options.get("enable_model_summary")),
        "logger": [CSVLog(run.folder, resumed_step), *as_list(options.get("logger"))],
        "plugins": with_environment(options),
    }
    return Trainer(**options | own)


def bare_trainer(options: dict[str, Any]) -> Trainer:
    """Return a Trainer that only tells which devices these options choose."""
    hardware = {k: v for k, v in options.items() if k in ("accelerator", "devices", "num_nodes")}
    plugins: list[Any] = [
        one for one in with_environment(options) if isinstance(one, ClusterEnvironment)
    ]
    return Trainer(**hardware, plugins=plugins, logger=False, enable_checkpointing=False)


def require_all_processes(trainer: Trainer) -> None:
    """Refuse a Trainer whose devices are not the processes that the launcher has started."""
    if trainer.world_size < (launched := launched_processes()):
        raise InputError(
            f"The launcher has started {launched} processes, and each would work alone. Set "
            "--trainer.num_nodes to the number of machines, and --trainer.devices to the "
            "processes on each."
        )
    if trainer.world_size < (wanted := trainer.num_devices * trainer.num_nodes):
        raise InputError(
            f"The trainer has {wanted} devices, and the launcher has started {trainer.world_size} "
            "processes. Start one for each device, or lower --trainer.devices."
        )


@contextmanager
def lightning_refusals() -> Iterator[None]:
    """Report the errors with which Lightning itself refuses an option as bad input."""
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        in_lightning = Path(last.filename).is_relative_to(Path(lightning.__file__).parent)
        if not (in_lightning and (last.line or "").startswith("raise")):
            raise
        reason = " ".join(str(error).split())[:600]
        raise InputError(f"Lightning cannot use these options: {reason}") from None


def launched_processes() -> int:
    """Return how many processes of this command torchrun or SLURM has started, or else 1."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment().world_size()
    return int(os.environ["SLURM_NTASKS"]) if SLURMEnvironment.detect() else 1


def launched_outside() -> bool:
    """Return whether torchrun or SLURM has started several processes of this command."""
    return launched_processes() > 1


def with_environment(options: dict[str, Any]) -> list[Any]:
    """Return a Trainer's plugins, with which SLURM's only task starts a process for each device.

    Every Trainer needs them, because making one sets the rank of the process.
    """
    plugins = as_list(options.get("plugins"))
    by_slurm = SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
    is_given = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if not by_slurm or launched_outside() or is_given:
        return plugins
    if options.get("num_nodes", 1) > 1:
        raise InputError(
            f"num_nodes is {options['num_nodes']}, and SLURM has started one task. Ask for a "
            "task for each device with --ntasks-per-node, or set --trainer.num_nodes 1."
        )
    return [*plugins, LightningEnvironment()]
