"""Training a method with ``fit``, and using its weights with validate, test and predict."""

import itertools
import re
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import LayerSync

from lightning_xai.core import CheckpointError, InputError, require_positive
from lightning_xai.core.configs import read_config
from lightning_xai.data import ImageDataModule
from lightning_xai.evaluation import (
    ClassPictures,
    CurveLog,
    DepthPictures,
    ImageRecords,
    ImportancePictures,
)
from lightning_xai.experiments.checkpoints import Resumable, RunCheckpoint
from lightning_xai.experiments.configs import as_list, option_values
from lightning_xai.experiments.console import EpochLines, is_first_rank, rank_zero_print
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.runs import PlannedRun, describe_change
from lightning_xai.experiments.stages import NotTrainedError
from lightning_xai.experiments.tracking import requeued_if_stopped
from lightning_xai.methods import EA, IA, Method, PostHoc
from lightning_xai.methods.checkpoints import AtomicCheckpointIO, checkpoint_file, read_checkpoint
from lightning_xai.methods.class_paths import class_path
from lightning_xai.methods.importance.second_stage import SecondStage
from lightning_xai.methods.learned import adjustable_settings
from lightning_xai.methods.synchronising import SharedStatistics
from lightning_xai.results import Run
from lightning_xai.results.report import write_report
from lightning_xai.results.spec import DATA, DEVICES, SOURCE, RunSpec, flat_settings, names_a_file

_PREVIEW_IMAGES = 8
# With fewer images on each device, BatchNorm's statistics are too noisy to leave unshared.
_SMALL_BATCH = 32
_LIMITS = {"validate": "val", "test": "test", "predict": "predict"}


def planned_fit(experiment: Experiment, train: bool = True) -> PlannedRun:
    """Settle the weights that ``fit`` starts from, and return the run that it makes."""
    config = experiment.config
    if config.ckpt_path:
        config.ckpt_path = str(checkpoint_file(config.ckpt_path).resolve())
        if Path(config.ckpt_path).is_dir():
            raise InputError(
                "ckpt_path is an export, which has no state of the optimiser to go on from. Give "
                "a run's folder or checkpoint."
            )
    experiment.resolve_stage(train)
    return experiment.planned()


def fit(experiment: Experiment) -> Run:
    """Train the method, or go on training it, then test its best weights."""
    # A folder that is in use is refused before a stage is trained.
    if experiment.resumes_run_dir() and experiment.datamodule.task != "multiclass":
        last = Run(Path(str(experiment.run_dir))).last
        if last.is_file() and not issubclass(experiment.method, PostHoc):
            experiment.read_labels_for(experiment.method.load_from_checkpoint(last).model.task)
    with requeued_if_stopped():
        planned = planned_fit(experiment)
    with experiment.in_run(planned, planned.is_met_by) as (run, resumed):
        data_hash = experiment.data_facts["digest"]
        if resumed:
            spec, changes = _continued(run, planned)
            if set(changes) <= {DEVICES} and run.summary.is_file():
                rank_zero_print(f"{run.folder} is already finished.")
                return run
            # It keeps its first hash: a checkpoint without a history finds its splits by it.
            planned, data_hash = replace(planned, spec=spec), run.read_start()["data_digest"]
        model, start, step = _starting_point(experiment, run)
        # A run without a spec gains none half way, so that it stays a seed of the same runs.
        as_begun = run.last.is_file() and not planned.spec.changed and RunSpec.read(run) is None

        @cache
        def begin() -> None:
            if is_first_rank():
                run.summary.unlink(missing_ok=True)
                if not as_begun:
                    planned.write_start(run, data_hash)

        callbacks = [
            # In this order, so that the latest checkpoint knows the best score.
            RunCheckpoint(run.best, *model.monitor),
            RunCheckpoint(run.last),
            Resumable(run.last, experiment.config.save_minutes),
            # Nothing is written, or replaced, until Lightning has accepted the options.
            LambdaCallback(on_train_start=lambda *_: begin()),
        ]
        with _running(experiment, planned, run, model, callbacks, step) as (trainer, metrics):
            trainer.fit(model, datamodule=experiment.datamodule, ckpt_path=start)
            begin()
            metrics |= _keep_best(trainer, run)
            # Given a path, the trainer would also wind its step back to that checkpoint's.
            model.load_weights(read_checkpoint(run.best))
            for result in trainer.test(model, datamodule=experiment.datamodule, verbose=False):
                metrics |= result
        if trainer.is_global_zero:
            _finish(planned, run, trainer, metrics, fingerprint=run.read_start()["fingerprint"])
            try:
                for sentences in write_report([run.folder], run.folder).conclusions:
                    rank_zero_print(sentences)
            except InputError as error:  # As without any scores. The training itself is whole.
                rank_zero_print(f"No page was written. {error}")
    return run


def score(experiment: Experiment) -> Run:
    """Run ``validate``, ``test`` or ``predict`` on trained weights, in a new folder."""
    if experiment.config.resume:
        raise InputError(f"{experiment.name} cannot be resumed. Leave out --resume.")
    model = trained_model(experiment)
    planned, folder = experiment.planned(), experiment.run_dir
    parent = folder if folder is not None and Run(folder).best.is_file() else None
    with experiment.in_run(planned, parent=parent) as (run, _):
        with _running(experiment, planned, run, model, []) as (trainer, metrics):
            if experiment.name == "predict":
                trainer.predict(model, datamodule=experiment.datamodule, return_predictions=False)
            else:
                loop = trainer.test if experiment.name == "test" else trainer.validate
                for result in loop(model, datamodule=experiment.datamodule, verbose=False):
                    metrics |= result
        if trainer.is_global_zero:
            planned.write_start(run, experiment.data_facts["digest"])
            _finish(planned, run, trainer, metrics)
    return run


def trained_model(experiment: Experiment) -> Method:
    """Load the model from its checkpoint, and make the config say what was loaded."""
    method, config = experiment.method, experiment.config
    source = checkpoint_file(_source(experiment))
    config.ckpt_path = str(source.resolve())
    wanted = experiment.settings["model"].get("init_args", {})
    flags = re.findall(r"^--model\.(?:init_args\.)?(\w+)", "\n".join(experiment.args), re.MULTILINE)
    changes = {name: wanted[name] for name in flags if name in adjustable_settings(method)}
    with experiment.trusting_config():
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
            if name in flags or option_values(experiment.args, "--config", "-c"):
                rank_zero_print(f"Using the checkpoint's {name}, {stored}, and not {value}.")
    if not isinstance(model, PostHoc):
        experiment.read_labels_for(model.model.task)
    experiment.frame_for(model.model)
    _require_same_data(model, experiment.datamodule, source)
    return model


def _source(experiment: Experiment) -> str | Path:
    """Return what the command line points at, or else the run that has its settings."""
    if option_values(experiment.args, "--ckpt_path") and experiment.config.ckpt_path:
        return experiment.config.ckpt_path
    # A run's own weights come before the ckpt_path in its config, from which it only started.
    configs = map(Path, option_values(experiment.args, "--config", "-c"))
    beside = [path.expanduser().parent for path in configs if path.name == "config.yaml"]
    for folder in (experiment.run_dir, *beside):
        if folder is not None and Run(folder).best.is_file():
            return folder
    if experiment.config.ckpt_path:
        return experiment.config.ckpt_path
    try:
        experiment.resolve_stage(train=False)
        planned = experiment.planned()
        run = planned.finished(experiment.parents)
        why = "" if run else planned.near_miss(experiment.parents)
    except NotTrainedError:
        run, why = None, ""
    if run is None:
        raise InputError(
            f"{experiment.name} needs trained weights, and no finished run in "
            f"{experiment.parents[0]} has these settings and images.{why} Give a checkpoint or run "
            "folder with --ckpt_path, or run fit."
        )
    rank_zero_print(f"Using {run.folder}, a finished run with these settings.")
    return run.folder


def _require_same_data(model: Method, data: ImageDataModule, source: Path) -> None:
    model.check_data(data)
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


def _running(
    experiment: Experiment,
    planned: PlannedRun,
    run: Run,
    model: Method,
    callbacks: list[Callback],
    resumed_step: int = 0,
) -> AbstractContextManager[tuple[Trainer, dict[str, float]]]:
    """Run the user's Trainer, with what every method's run needs added to it."""
    options = experiment.trainer_options(planned, run)
    _check_trainer(experiment.name, options)
    # What a method scores in its own run stays in float32, whatever it trains in.
    model.model.speed = "plain" if experiment.config.speed == "plain" else "exact"
    callbacks = [*_recorders(planned, run, model), *callbacks]
    options["plugins"] = plugins = [*as_list(options["plugins"]), AtomicCheckpointIO()]
    shares = options["sync_batchnorm"] or planned.data.batch_size < _SMALL_BATCH
    if shares and not any(isinstance(plugin, LayerSync) for plugin in plugins):
        plugins.append(SharedStatistics())
        options["sync_batchnorm"] = False
    if options["enable_progress_bar"] is None and not sys.stdout.isatty():
        options["enable_progress_bar"] = False
        callbacks.append(EpochLines())
    return experiment.running(planned, run, options, callbacks, resumed_step)


def _check_trainer(name: str, options: dict[str, Any]) -> None:
    if name == "fit" and options["enable_checkpointing"] is False:
        raise InputError("fit ends by testing its best checkpoint. Leave checkpointing on.")
    if name in _LIMITS and options[limit := f"limit_{_LIMITS[name]}_batches"] == 0:
        raise InputError(f"{limit} is 0, so {name} would do nothing. Set --trainer.{limit} 1.0.")
    counts = ("accumulate_grad_batches", "check_val_every_n_epoch")
    require_positive(**{count: options[count] for count in counts if options[count] is not None})


def _recorders(planned: PlannedRun, run: Run, model: Method) -> list[Callback]:
    """Return the callbacks that store a method's predictions, pictures and curves."""
    output_name = model.model.class_name if isinstance(model, PostHoc) else None
    callbacks: list[Callback] = [ImageRecords(run, planned.data.class_names, output_name)]
    for pictures in (ImportancePictures, DepthPictures, ClassPictures):
        if isinstance(model, pictures.method):
            tests_only = planned.command in ("test", "predict")
            preview = planned.data.preview(_PREVIEW_IMAGES, "test" if tests_only else "val")
            callbacks.append(pictures(run, preview))
    if isinstance(model, IA | EA):
        callbacks.append(CurveLog(run))
    return callbacks


def _continued(run: Run, planned: PlannedRun) -> tuple[RunSpec, list[str]]:
    """Return the spec of a run that goes on, and what it changes: only the trainer may."""
    run.read_start()
    before, now = planned.spec_of(run), planned.spec
    if run.last.is_file():
        # Its own checkpoint holds what it took from these files, which may since have gone.
        stored, given = flat_settings(read_config(run.config)), flat_settings(planned.settings)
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
        change = describe_change(before, name, now)
        raise InputError(f"{run.folder} was started with {change}. {remedy}")
    # Until its first checkpoint, a run starts again and so has not changed half way.
    return now.after([*before.changed, *changes] if run.last.is_file() else []), changes


def _starting_point(experiment: Experiment, run: Run) -> tuple[Method, str | None, int]:
    """Return the model, the checkpoint to continue from, and the steps already in the run's log."""
    if experiment.config.resume and run.last.is_file():
        checkpoint = read_checkpoint(run.last)
        # A checkpoint from within an epoch has the same number as the one at its end.
        begun, epochs = checkpoint["epoch"] + 1, experiment.config.trainer.max_epochs
        if epochs is not None and 0 <= epochs < begun:
            raise InputError(
                f"{run.folder} has reached epoch {begun}. Give max_epochs of that or more."
            )
        rank_zero_print(f"Resuming at step {checkpoint['global_step']}.")
        with experiment.trusting_config():
            model = experiment.method.restore(checkpoint, run.last)
        return model, str(run.last), checkpoint["global_step"]
    if experiment.config.resume:
        rank_zero_print("No checkpoint yet: starting from the beginning.")
    model, start = experiment.new_model(), experiment.config.ckpt_path
    model.check_data(experiment.datamodule)
    if start:
        model.check_continues(read_checkpoint(start), start)
    return model, start, 0


def _keep_best(trainer: Trainer, run: Run) -> dict[str, float]:
    """Make sure of both checkpoints, and return the validation score that chose the best."""
    best = next(
        callback
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, RunCheckpoint) and callback.monitor
    )
    for path in (run.last, run.best):
        if not trainer.strategy.broadcast(path.is_file()):
            trainer.save_checkpoint(path)
    if best.best_model_score is None:
        rank_zero_print("Validation never ran, so the last weights stand as the best.")
        return {}
    if best.validated_step not in (None, trainer.global_step):
        rank_zero_print(
            "The last weights were not validated, so earlier ones are tested. To include them, "
            "end the training with a whole epoch that is validated."
        )
    return {str(best.monitor): float(best.best_model_score)}


def _finish(
    planned: PlannedRun, run: Run, trainer: Trainer, metrics: dict[str, float], **facts: Any
) -> None:
    module = trainer.lightning_module
    facts |= {"method": class_path(type(module)), "caveat": module.caveat}
    if isinstance(module, PostHoc):
        facts["assumptions"] = list(module.model.assumptions)
    if isinstance(module, SecondStage):  # Its IA may be an export, which a report cannot follow.
        share = module.first_settings.get("important_share")
        facts["priors"] = {"importance.important_share": share}
    # The splits have followed the model's history since the run was planned.
    planned.finish(run, trainer, metrics, **facts, data=planned.data.describe())
