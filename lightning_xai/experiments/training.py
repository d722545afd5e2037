"""Carrying out fit, validate, test and predict in a run's folder."""

import itertools
import re
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

from lightning_xai.core import CheckpointError, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.data import ImageDataModule
from lightning_xai.data.splits import SPLITS, Split
from lightning_xai.experiments.checkpoints import RunCheckpoint
from lightning_xai.experiments.configs import option_values
from lightning_xai.experiments.console import is_first_rank, print_metrics, rank_zero_print
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.planning import Wanted, worded
from lightning_xai.experiments.runs import (
    chosen_folder,
    exit_status,
    open_run,
    resumes_run_dir,
    running,
    write_start,
    write_summary,
)
from lightning_xai.experiments.stages import NotTrainedError
from lightning_xai.experiments.tracking import requeued_if_stopped
from lightning_xai.experiments.trainer import new_trainer
from lightning_xai.methods import Method, PostHoc
from lightning_xai.methods.checkpoints import checkpoint_file, read_checkpoint
from lightning_xai.methods.class_paths import class_path
from lightning_xai.methods.learned import adjustable_settings
from lightning_xai.results import Run
from lightning_xai.results.spec import DATA, DEVICES, SOURCE, RunSpec, flat_settings, names_a_file


def run_trainer(name: str, args: list[str]) -> int:
    """Run one of the four commands, and return its exit status."""
    return exit_status(lambda: (_fit if name == "fit" else _score)(Experiment(name, args)))


def planned_fit(command: Experiment, train: bool = True) -> Wanted:
    """Settle the weights that ``fit`` starts from, and return the run that it makes."""
    config = command.config
    if config.ckpt_path:
        config.ckpt_path = str(checkpoint_file(config.ckpt_path).resolve())
    command.resolve_stage(train)
    return command.wanted()


def _fit(command: Experiment) -> None:
    resumed = resumes_run_dir(command)
    with requeued_if_stopped():
        wanted = planned_fit(command)
    command.started = time.monotonic()
    folder, resumed = chosen_folder(command, resumed, wanted.is_met_by)

    with open_run(command, folder, resumed) as run:
        spec, changes = _continued(command, run, wanted) if resumed else (wanted.spec, [])
        if resumed and set(changes) <= {DEVICES} and run.summary.is_file():
            rank_zero_print(f"{run.folder} is already finished.")
            print_metrics(run.read_summary()["metrics"])
            if caveat := run.read_summary().get("caveat"):
                rank_zero_print(caveat)
            return
        model, start, step = _starting_point(command, run)
        # A run without a spec gains none half way, so that it stays a seed of the same runs.
        as_begun = run.last.is_file() and not spec.changed and RunSpec.read(run) is None

        @cache
        def begin() -> None:
            if is_first_rank():
                run.summary.unlink(missing_ok=True)
                if not as_begun:
                    write_start(command, run, spec)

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
        if trainer.is_global_zero:
            _finish(command, run, trainer, metrics, fingerprint=run.read_start()["fingerprint"])


def _continued(command: Experiment, run: Run, wanted: Wanted) -> tuple[RunSpec, list[str]]:
    """Return the spec of a run that goes on, and what it changes: only the trainer may."""
    run.read_start()
    before, now = wanted.spec_of(run), wanted.spec
    if run.last.is_file():
        # Its own checkpoint holds what it took from these files, which may since have gone.
        stored, given = flat_settings(read_config(run.config)), flat_settings(command.settings)
        files = {name: value for name, value in before.settings.items() if names_a_file(value)}
        kept = {name: value for name, value in files.items() if stored[name] == given.get(name)}
        now = replace(now, settings=now.settings | kept)
    changes = before.differences(now)
    for name in changes:
        if name.startswith("trainer."):
            continue
        remedy = f"To use its own settings: lightning_xai fit --run_dir {run.folder} --resume"
        if name == DATA:
            remedy = "Restore them, or start a new run."
        elif name.startswith(SOURCE):
            remedy = f"Restore it, or go on in a new folder with --ckpt_path {run.last}."
        raise InputError(f"{run.folder} was started with {worded(name, before, now)}. {remedy}")
    # Until its first checkpoint, a run starts again and so has not changed half way.
    return now.after([*before.changed, *changes] * run.last.is_file()), changes


def _starting_point(command: Experiment, run: Run) -> tuple[Method, str | None, int]:
    """Return the model, the checkpoint to continue from, and the steps already in the run's log."""
    if command.config.resume and run.last.is_file():
        checkpoint = read_checkpoint(run.last)
        # A checkpoint from within an epoch has the same number as the one at its end.
        begun, epochs = checkpoint["epoch"] + 1, command.config.trainer.max_epochs
        if epochs is not None and 0 <= epochs < begun:
            raise InputError(
                f"{run.folder} has reached epoch {begun}. Give max_epochs of that or more."
            )
        rank_zero_print(f"Resuming at step {checkpoint['global_step']}.")
        model = command.method.restore(checkpoint, run.last)
        return model, str(run.last), checkpoint["global_step"]
    if command.config.resume:
        rank_zero_print("No checkpoint yet: starting from the beginning.")
    model, start = command.new_model(), command.config.ckpt_path
    if start:
        model.check_continues(read_checkpoint(start), start)
    return model, start, 0


def _score(command: Experiment) -> None:
    if command.config.resume:
        raise InputError(f"{command.name} cannot be resumed. Leave out --resume.")
    model = trained_model(command)
    folder, parent = command.run_dir, command.parents[0]
    if folder is not None and Run(folder).best.is_file():
        parent = folder
        folder = None
    with open_run(command, folder, False, parent) as run:
        trainer = new_trainer(command, run, model)
        with running(command, run, trainer) as metrics:
            if command.name == "predict":
                trainer.predict(model, datamodule=command.datamodule, return_predictions=False)
            else:
                score = trainer.test if command.name == "test" else trainer.validate
                for result in score(model, datamodule=command.datamodule, verbose=False):
                    metrics |= result
        if trainer.is_global_zero:
            write_start(command, run, command.wanted().spec)
        _finish(command, run, trainer, metrics)


def _say_sizes(command: Experiment) -> None:
    """Say how many images each split has, and whether the files or a random draw chose them."""
    used: dict[str, tuple[Split, ...]] = {"fit": SPLITS, "validate": ("val",)}
    given, sizes = command.datamodule.catalogue().given, []
    for split in used.get(command.name, ("test",)):
        drawn = split != "train" and not len(given.get(split, ()))
        count = command.data_facts[split]["images"]
        sizes.append(f"{count:,} {split}{' (held out at random)' * drawn}")
    rank_zero_print(f"Images: {', '.join(sizes)}.")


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
        rank_zero_print("Validation never ran, so the last weights stand as the best.")
        return {}
    return {str(chooser.monitor): float(chooser.best_model_score)}


def _finish(
    command: Experiment, run: Run, trainer: Trainer, metrics: dict[str, float], **facts: Any
) -> None:
    if not trainer.is_global_zero:
        return
    # The splits have followed the model's history since the command began.
    command.data_facts = command.datamodule.describe()
    module = trainer.lightning_module
    facts["caveat"] = module.caveat
    if isinstance(module, PostHoc):
        facts["assumptions"] = list(module.model.assumptions)
    write_summary(command, run, trainer, metrics, method=class_path(command.method), **facts)
    _say_sizes(command)
    if metrics:
        print_metrics(metrics)
    if facts["caveat"]:
        rank_zero_print(facts["caveat"])
    rank_zero_print(f"Finished: {run.folder}")


def trained_model(command: Experiment) -> Method:
    """Load the model from its checkpoint, and make the command's config say what was loaded."""
    method, config = command.method, command.config
    source = checkpoint_file(_source(command))
    config.ckpt_path = str(source.resolve())
    wanted = command.settings["model"].get("init_args", {})
    flags = re.findall(r"^--model\.(?:init_args\.)?(\w+)", "\n".join(command.args), re.MULTILINE)
    changes = {name: wanted[name] for name in flags if name in adjustable_settings(method)}
    model = method.load_from_checkpoint(source, **changes)
    if isinstance(model, PostHoc):
        config.model.init_args.classifier = model.source
    elif method.earlier_stage in flags:
        rank_zero_print(f"Using the {method.earlier_stage} that is inside the checkpoint.")
    for name, value in wanted.items():
        stored = model.hparams.get(name, value)
        stored = list(stored) if isinstance(stored, tuple) else stored
        if stored != value and name != "pretrained":
            config.model.init_args[name] = stored
            if name in flags or option_values(command.args, "--config", "-c"):
                rank_zero_print(f"Using the checkpoint's {name}, {stored}, and not {value}.")
    command.frame_for(model.model)
    _require_same_data(model, command.datamodule, source)
    return model


def _source(command: Experiment) -> str | Path:
    """Return what the command line points at, or else the run that has its settings."""
    if option_values(command.args, "--ckpt_path") and command.config.ckpt_path:
        return command.config.ckpt_path
    # A run's own weights come before the ckpt_path in its config, from which it only started.
    configs = map(Path, option_values(command.args, "--config", "-c"))
    beside = [path.expanduser().parent for path in configs if path.name == "config.yaml"]
    for folder in (command.run_dir, *beside):
        if folder is not None and Run(folder).best.is_file():
            return folder
    if command.config.ckpt_path:
        return command.config.ckpt_path
    try:
        command.resolve_stage(train=False)
        wanted = command.wanted()
        run = wanted.finished(command.parents)
        why = "" if run else wanted.near_miss(command.parents)
    except NotTrainedError:
        run, why = None, ""
    if run is None:
        raise InputError(
            f"{command.name} needs trained weights, and no finished run in {command.parents[0]} "
            f"has these settings and images.{why} Give a checkpoint or run folder with "
            "--ckpt_path, or run fit."
        )
    rank_zero_print(f"Using {run.folder}, a finished run with these settings.")
    return run.folder


def _require_same_data(model: Method, data: ImageDataModule, source: Path) -> None:
    size, names = model.model.image_size, model.model.class_names or ()
    if size and size != (data.image_size, data.image_size):
        raise CheckpointError(
            f"{source} was trained on images of {size[0]} pixels, and these have "
            f"{data.image_size}. Set --data.image_size {size[0]}."
        )
    if isinstance(model, PostHoc):  # It explains predictions, on images of any classes.
        return
    if names not in (tuple(data.class_names), tuple(map(str, range(data.num_classes)))):
        pairs = itertools.zip_longest(map(repr, names), map(repr, data.class_names))
        own, found = next(pair for pair in pairs if pair[0] != pair[1])
        raise CheckpointError(
            f"{source} was trained on other classes: it has {own or 'none'} where the data has "
            f"{found or 'none'}. Give the data the run's {len(names)} classes, under their names."
        )
