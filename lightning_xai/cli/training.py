"""Carrying out fit, validate, test and predict in a run's folder."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_xai.cli.checkpointing import RunCheckpoint
from lightning_xai.cli.command import Command
from lightning_xai.cli.console import is_first_rank, print_metrics, quiet_lightning, say
from lightning_xai.cli.folders import (
    changed_settings,
    find_to_resume,
    fingerprint,
    new_run,
    occupied,
    require_unused,
)
from lightning_xai.cli.stages import launched_outside
from lightning_xai.cli.tracking import tracked
from lightning_xai.core import InputError
from lightning_xai.methods import Method
from lightning_xai.methods.checkpoints import checkpoint_file, read_checkpoint
from lightning_xai.methods.class_paths import class_path
from lightning_xai.results import Run

# DDP runs the whole command again for each further rank, which must find the same folder.
_RUN_VARIABLE = "LIGHTNING_XAI_RUN_DIR"


def run_trainer(name: str, args: list[str]) -> int:
    """Run one of the four commands, and return its exit status."""
    try:
        with quiet_lightning():
            command = Command(name, args)
            if launched_outside() and command.run_dir is None:
                raise InputError("Under torchrun or SLURM, give all ranks one --run_dir.")
            (_fit if name == "fit" else _evaluate)(command)
    except SIGTERMException:
        return 143
    except MisconfigurationException as error:
        raise InputError(f"The trainer's options cannot be used: {error}") from None
    except SystemExit as stop:
        # Lightning turns Ctrl-C into status 1.
        return 130 if isinstance(stop.__context__, KeyboardInterrupt) else int(stop.code or 0)
    return 0


def _fit(command: Command) -> None:
    config, folder = command.config, command.run_dir
    resumable = config.resume and folder is not None and Run(folder).config.is_file()
    if folder is not None and not resumable and is_first_rank():
        require_unused(folder)
    if config.ckpt_path:
        config.ckpt_path = str(checkpoint_file(config.ckpt_path).resolve())
    model = command.new_model()
    settings = command.settings
    if config.resume and folder is None:
        found = find_to_resume(settings, command.parents[0])
        folder, resumable = (found.folder, True) if found else (None, False)

    with _claimed(command, folder, resumable) as run:
        altered = resumable and bool(changed_settings(run, settings))
        if resumable and not altered and run.summary.is_file():
            say(f"{run.folder} is already finished.")
            print_metrics(run.read_summary()["metrics"])
            return
        continues = resumable and run.last.is_file()
        start = str(run.last) if continues else config.ckpt_path
        step = _checked_start(model, start) if start else 0
        if config.resume:
            say(f"Resuming at step {step}." if continues else "No checkpoint yet: starting afresh.")
        trainer = command.new_trainer(run, model, step if continues else 0)
        with _running(command, run, trainer) as metrics:
            trainer.fit(model, datamodule=command.datamodule, ckpt_path=start)
            metrics |= _keep_best(trainer, run)
            # Given a path, the trainer would also wind its step back to that checkpoint's.
            model.load_state_dict(read_checkpoint(run.best)["state_dict"])
            for result in trainer.test(model, datamodule=command.datamodule, verbose=False):
                metrics |= result
        # A run whose schedule changed half way stands for no config.
        key = None if altered else fingerprint(settings, command.data_facts["digest"])
        _finish(command, run, trainer, metrics, fingerprint=key)


def _evaluate(command: Command) -> None:
    if command.config.resume:
        raise InputError(f"{command.name} cannot be resumed. Leave out --resume.")
    model = command.trained_model()
    folder, parent = command.run_dir, command.parents[0]
    if folder is not None and Run(folder).best.is_file():
        parent = folder
        folder = None
    with _claimed(command, folder, False, parent) as run:
        trainer = command.new_trainer(run, model)
        with _running(command, run, trainer) as metrics:
            if command.name == "predict":
                trainer.predict(model, datamodule=command.datamodule, return_predictions=False)
            else:
                score = trainer.test if command.name == "test" else trainer.validate
                for result in score(model, datamodule=command.datamodule, verbose=False):
                    metrics |= result
        _finish(command, run, trainer, metrics)


@contextmanager
def _claimed(
    command: Command, folder: Path | None, resumed: bool, parent: Path | None = None
) -> Iterator[Run]:
    """Yield the run's folder: that which was asked for, or a new one in ``parent``."""
    if not is_first_rank():
        yield Run(Path(os.environ.get(_RUN_VARIABLE) or command.config.run_dir).expanduser())
        return
    run = Run(folder) if folder else new_run(parent or command.parents[0], command.run_name)
    with occupied(run):
        if not resumed:
            require_unused(run.folder)
        os.environ[_RUN_VARIABLE] = str(run.folder)
        try:
            yield run
        except InputError:
            # A run that was refused before it did anything does not use up its folder.
            if not resumed and list(run.folder.glob("[!.]*")) == [run.config]:
                run.config.unlink()
            raise
        finally:
            del os.environ[_RUN_VARIABLE]


@contextmanager
def _running(command: Command, run: Run, trainer: Trainer) -> Iterator[dict[str, float]]:
    """Start the run's record, and yield the metrics that are to close it."""
    settings = command.settings
    with tracked(trainer, settings):
        if trainer.is_global_zero:
            run.summary.unlink(missing_ok=True)
            run.write_config(settings)
        say(f"Running in {run.folder}, on {_hardware(trainer)}.")
        yield {}


def _checked_start(model: Method, path: str) -> int:
    """Refuse a checkpoint that this model cannot continue from, and return its step."""
    checkpoint = read_checkpoint(path)
    model.check_continues(checkpoint, path)
    return checkpoint["global_step"]


def _keep_best(trainer: Trainer, run: Run) -> dict[str, float]:
    """Make sure of both checkpoints, and return the validation score that chose the best."""
    chooser = next(
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, RunCheckpoint) and callback.monitor
    )
    for path in (run.last, run.best):
        if not trainer.strategy.broadcast(path.is_file()):
            trainer.save_checkpoint(path)
    if chooser.best_model_score is None:
        say("Validation never ran, so the last weights stand as the best.")
        return {}
    return {str(chooser.monitor): float(chooser.best_model_score)}


def _finish(
    command: Command, run: Run, trainer: Trainer, metrics: dict[str, float], **facts: Any
) -> None:
    if not trainer.is_global_zero:
        return
    seed = command.config.seed_everything
    run.write_summary(
        metrics,
        command=command.name,
        method=class_path(command.method),
        seed=None if seed is False else seed,
        data=command.data_facts,
        hardware=_hardware(trainer),
        seconds=round(time.time() - run.config.stat().st_mtime, 1),
        **facts,
    )
    if metrics:
        print_metrics(metrics)
    say(f"Finished: {run.folder}")


def _hardware(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"CPU ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type
    return f"{trainer.world_size} × {kind}, precision {trainer.precision}"
