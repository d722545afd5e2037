"""Carrying out fit, validate, test and predict in a run's folder."""

import time
from functools import cache
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from lightning_xai.cli.checkpointing import RunCheckpoint
from lightning_xai.cli.command import Command
from lightning_xai.cli.console import is_first_rank, print_metrics, say
from lightning_xai.cli.folders import changed_settings
from lightning_xai.cli.lifecycle import (
    chosen_folder,
    claimed,
    exit_status,
    resumes_run_dir,
    running,
    write_summary,
)
from lightning_xai.cli.trained import trained_model
from lightning_xai.cli.trainers import new_trainer
from lightning_xai.core import InputError
from lightning_xai.methods import Method
from lightning_xai.methods.checkpoints import checkpoint_file, read_checkpoint
from lightning_xai.methods.class_paths import class_path
from lightning_xai.results import Run


def run_trainer(name: str, args: list[str]) -> int:
    """Run one of the four commands, and return its exit status."""
    return exit_status(lambda: (_fit if name == "fit" else _score)(Command(name, args)))


def _fit(command: Command) -> None:
    config, resumed = command.config, resumes_run_dir(command)
    if config.ckpt_path:
        config.ckpt_path = str(checkpoint_file(config.ckpt_path).resolve())
    command.resolve_stage(train=True)
    command.started = time.monotonic()
    key: str | None = command.fingerprint
    folder, resumed = chosen_folder(command, resumed)
    digest = command.data_facts["digest"]

    with claimed(command, folder, resumed) as run:
        if resumed and changed_settings(run, command.settings, digest):
            key = None  # A run whose schedule changed half way stands for no config.
        elif resumed and run.summary.is_file():
            say(f"{run.folder} is already finished.")
            print_metrics(run.read_summary()["metrics"])
            if caveat := run.read_summary().get("caveat"):
                say(caveat)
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
        with running(command, run, trainer) as metrics:
            trainer.fit(model, datamodule=command.datamodule, ckpt_path=start)
            begin()
            metrics |= _keep_best(trainer, run)
            # Given a path, the trainer would also wind its step back to that checkpoint's.
            model.load_weights(read_checkpoint(run.best))
            for result in trainer.test(model, datamodule=command.datamodule, verbose=False):
                metrics |= result
        _finish(command, run, trainer, metrics, fingerprint=key)


def _starting_point(command: Command, run: Run) -> tuple[Method, str | None, int]:
    """Return the model, the checkpoint to continue from, and the steps already in the run's log."""
    if command.config.resume and run.last.is_file():
        checkpoint = read_checkpoint(run.last)
        # A checkpoint from within an epoch has the same number as the one at its end.
        begun, epochs = checkpoint["epoch"] + 1, command.config.trainer.max_epochs
        if epochs is not None and 0 <= epochs < begun:
            raise InputError(
                f"{run.folder} has reached epoch {begun}. Give max_epochs of that or more."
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


def _score(command: Command) -> None:
    if command.config.resume:
        raise InputError(f"{command.name} cannot be resumed. Leave out --resume.")
    model = trained_model(command)
    folder, parent = command.run_dir, command.parents[0]
    if folder is not None and Run(folder).best.is_file():
        parent = folder
        folder = None
    with claimed(command, folder, False, parent) as run:
        trainer = new_trainer(command, run, model)
        with running(command, run, trainer) as metrics:
            if command.name == "predict":
                trainer.predict(model, datamodule=command.datamodule, return_predictions=False)
            else:
                score = trainer.test if command.name == "test" else trainer.validate
                for result in score(model, datamodule=command.datamodule, verbose=False):
                    metrics |= result
        if trainer.is_global_zero:
            run.write_config(command.settings)
        _finish(command, run, trainer, metrics)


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
    facts["caveat"] = trainer.lightning_module.caveat
    write_summary(command, run, trainer, metrics, method=class_path(command.method), **facts)
    if metrics:
        print_metrics(metrics)
    if facts["caveat"]:
        say(facts["caveat"])
    say(f"Finished: {run.folder}")
