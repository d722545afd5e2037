"""Carrying out fit, validate, test and predict in a run's folder."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_xai.cli.checkpointing import RunCheckpoint
from lightning_xai.cli.command import Command
from lightning_xai.cli.console import is_first_rank, print_metrics, quiet_lightning, say
from lightning_xai.cli.folders import (
    changed_settings,
    find_to_resume,
    new_run,
    occupied,
    require_unused,
)
from lightning_xai.cli.stages import launched_outside
from lightning_xai.cli.tracking import tracked
from lightning_xai.cli.trained import trained_model
from lightning_xai.cli.trainers import lightning_refusals, new_trainer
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
        with quiet_lightning(), lightning_refusals():
            command = Command(name, args)
            if launched_outside() and command.run_dir is None:
                raise InputError("Under torchrun or SLURM, give all ranks one --run_dir.")
            (_fit if name == "fit" else _evaluate)(command)
    except SIGTERMException:
        return 143
    except SystemExit as stop:
        # Lightning turns Ctrl-C into status 1.
        return 130 if isinstance(stop.__context__, KeyboardInterrupt) else int(stop.code or 0)
    return 0


def _fit(command: Command) -> None:
    config, folder = command.config, command.run_dir
    resumed = config.resume and folder is not None and Run(folder).config.is_file()
    if folder is not None and not resumed and is_first_rank():
        require_unused(folder)
    if config.ckpt_path:
        config.ckpt_path = str(checkpoint_file(config.ckpt_path).resolve())
    command.resolve_stage(train=True)
    command.started = time.monotonic()
    key: str | None = command.fingerprint
    if config.resume and folder is None and is_first_rank():
        found = find_to_resume(command.fingerprint, command.parents[0])
        folder, resumed = (found.folder, True) if found else (None, False)
    digest = command.data_facts["digest"]

    with _claimed(command, folder, resumed) as run:
        if resumed and changed_settings(run, command.settings, digest):
            key = None  # A run whose schedule changed half way stands for no config.
        elif resumed and run.summary.is_file():
            say(f"{run.folder} is already finished.")
            print_metrics(run.read_summary()["metrics"])
            return
        elif resumed:
            key = run.read_start()["fingerprint"]
        model, start, step = _starting_point(command, run)

        @cache
        def begin() -> None:
            if is_first_rank():
                run.summary.unlink(missing_ok=True)
                run.write_start(key, digest)
                run.write_config(command.settings)

        # Nothing is written, or replaced, until Lightning has accepted the options.
        beginning = LambdaCallback(on_train_start=lambda *_: begin())
        trainer = new_trainer(command, run, model, step, beginning)
        with _running(command, run, trainer):
            trainer.fit(model, datamodule=command.datamodule, ckpt_path=start)
            begin()
            metrics = _keep_best(trainer, run)
            # Given a path, the trainer would also wind its step back to that checkpoint's.
            model.load_state_dict(read_checkpoint(run.best)["state_dict"])
            for result in trainer.test(model, datamodule=command.datamodule, verbose=False):
                metrics |= result
        _finish(command, run, trainer, metrics, fingerprint=key)


def _starting_point(command: Command, run: Run) -> tuple[Method, str | None, int]:
    """Return the model, the checkpoint to continue from, and the steps already in the run's log."""
    if command.config.resume and run.last.is_file():
        checkpoint = read_checkpoint(run.last)
        done, epochs = checkpoint["epoch"] + 1, command.config.trainer.max_epochs
        if epochs is not None and 0 <= epochs < done:
            raise InputError(
                f"{run.folder} has trained {done} epochs. Give max_epochs of that or more."
            )
        say(f"Resuming at step {checkpoint['global_step']}.")
        model = command.method.restore(checkpoint, run.last)
        return model, str(run.last), checkpoint["global_step"]
    if command.config.resume:
        say("No checkpoint yet: starting from the beginning.")
    model, start = command.new_model(), command.config.ckpt_path
    if start:
        model.check_continues(read_checkpoint(start), start)
    return model, start, 0


def _evaluate(command: Command) -> None:
    if command.config.resume:
        raise InputError(f"{command.name} cannot be resumed. Leave out --resume.")
    model = trained_model(command)
    folder, parent = command.run_dir, command.parents[0]
    if folder is not None and Run(folder).best.is_file():
        parent = folder
        folder = None
    with _claimed(command, folder, False, parent) as run:
        trainer = new_trainer(command, run, model)
        metrics: dict[str, float] = {}
        with _running(command, run, trainer):
            if command.name == "predict":
                trainer.predict(model, datamodule=command.datamodule, return_predictions=False)
            else:
                score = trainer.test if command.name == "test" else trainer.validate
                for result in score(model, datamodule=command.datamodule, verbose=False):
                    metrics |= result
        if trainer.is_global_zero:
            run.write_config(command.settings)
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
        finally:
            del os.environ[_RUN_VARIABLE]


@contextmanager
def _running(command: Command, run: Run, trainer: Trainer) -> Iterator[None]:
    """Keep the loggers open, and say where the run is."""
    with tracked(trainer, command.settings):
        say(f"Running in {run.folder}, on {_hardware(trainer)}.")
        yield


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
        seconds=round(time.monotonic() - command.started, 1),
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
