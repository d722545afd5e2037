"""A Trainer that keeps everything in a run's folder."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lightning
from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import LayerSync

from lightning_xai.core import InputError, require_positive
from lightning_xai.evaluation import (
    ClassPictures,
    CurveLog,
    DepthPictures,
    ImageRecords,
    ImportancePictures,
)
from lightning_xai.experiments.checkpoints import Resumable, run_checkpoints
from lightning_xai.experiments.configs import as_list
from lightning_xai.experiments.console import EpochLines
from lightning_xai.experiments.csv_log import CSVLog
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.signals import StopSignals
from lightning_xai.experiments.stages import launched_processes, with_environment
from lightning_xai.experiments.tracking import place_wandb
from lightning_xai.methods import EA, IA, Method, PostHoc
from lightning_xai.methods.checkpoints import AtomicCheckpointIO
from lightning_xai.methods.synchronising import SharedStatistics
from lightning_xai.results import Run

_PREVIEW_IMAGES = 8
# With fewer images on each device, BatchNorm's statistics are too noisy to leave unshared.
_SMALL_BATCH = 32
_PICTURES = (ImportancePictures, DepthPictures, ClassPictures)
_LIMITS = {"validate": "val", "test": "test", "predict": "predict"}


def new_trainer(
    command: Experiment, run: Run, model: Method, resumed_step: int = 0, *extra: Callback
) -> Trainer:
    """Build the user's trainer, with the run's logger, checkpoints and records added."""
    config = command.config.trainer.clone()
    _check(command.name, config)
    # What a method scores in its own run stays in float32, whatever it trains in.
    model.model.speed = "plain" if command.config.speed == "plain" else "exact"
    callbacks = [*_callbacks(command, run, model), *extra]
    return trainer_in_run(command, config, run, callbacks, EpochLines(), resumed_step)


def trainer_in_run(
    command: Experiment,
    config: Namespace,
    run: Run,
    callbacks: list[Callback],
    lines: Callback,
    resumed_step: int = 0,
) -> Trainer:
    """Build a trainer that writes to the run, with ``lines`` where no progress bar can be drawn."""
    place_wandb(config, run, command)
    options = command.parser.build_trainer_options(config)
    callbacks = [*as_list(options["callbacks"]), *callbacks, StopSignals()]
    plugins = [*with_environment(options), AtomicCheckpointIO()]
    shares = options["sync_batchnorm"] or command.datamodule.batch_size < _SMALL_BATCH
    if shares and not any(isinstance(plugin, LayerSync) for plugin in plugins):
        plugins.append(SharedStatistics())
        options["sync_batchnorm"] = False
    if options["enable_progress_bar"] is None and not sys.stdout.isatty():
        options["enable_progress_bar"] = False
        callbacks.append(lines)
    options |= {
        "callbacks": callbacks,
        "default_root_dir": run.folder,
        "enable_model_summary": bool(options["enable_model_summary"]),
        "logger": [CSVLog(run.folder, resumed_step), *as_list(options["logger"])],
        "plugins": plugins,
    }
    trainer = Trainer(**options)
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
    return trainer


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


def _check(name: str, config: Namespace) -> None:
    if name == "fit" and config.enable_checkpointing is False:
        raise InputError("fit ends by testing its best checkpoint. Leave checkpointing on.")
    if name in _LIMITS and config[limit := f"limit_{_LIMITS[name]}_batches"] == 0:
        raise InputError(f"{limit} is 0, so {name} would do nothing. Set --trainer.{limit} 1.0.")
    counts = ("accumulate_grad_batches", "check_val_every_n_epoch")
    require_positive(**{count: config[count] for count in counts if config[count] is not None})


def _callbacks(command: Experiment, run: Run, model: Method) -> list[Callback]:
    data = command.datamodule
    output_name = model.model.class_name if isinstance(model, PostHoc) else None
    callbacks: list[Callback] = [ImageRecords(run, data.class_names, output_name)]
    for pictures in _PICTURES:
        if isinstance(model, pictures.method):
            tests_only = command.name in ("test", "predict")
            preview = data.preview(_PREVIEW_IMAGES, "test" if tests_only else "val")
            callbacks.append(pictures(run, preview))
    if isinstance(model, IA | EA):
        callbacks.append(CurveLog(run))
    if command.name == "fit":
        callbacks += run_checkpoints(run, model.monitor)
        callbacks.append(Resumable(run.last, command.config.save_minutes))
    return callbacks
