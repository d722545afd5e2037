"""An evaluation from Python's objects, which leaves the caller's process as it was."""

import ast
import inspect
import json
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from torch.export import ExportedProgram
from torchmetrics import Metric

import lightning_xai.data
from lightning_xai.core import Explainer, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.errors import require_valid
from lightning_xai.core.hardware import Speed
from lightning_xai.core.ranks import gathered, patient_group
from lightning_xai.core.unused import allowing_unused
from lightning_xai.data import Grid, ImageDataModule
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.pairing import load_pair
from lightning_xai.evaluation.registry import (
    Entry,
    Given,
    build_explainers,
    for_model,
    read_entries,
)
from lightning_xai.experiments.configs import object_placeholder
from lightning_xai.experiments.console import ImageProgress, QuietWorkers, quiet_lightning
from lightning_xai.experiments.evaluation import (
    EvaluationJob,
    Plan,
    RunFiles,
    checked_metrics,
    dropped_images,
)
from lightning_xai.experiments.runs import open_run, require_unused
from lightning_xai.experiments.trainer import (
    bare_trainer,
    launched_processes,
    lightning_refusals,
    trainer_in_run,
)
from lightning_xai.methods import PostHoc
from lightning_xai.methods.class_paths import constructor_arguments, trusting
from lightning_xai.methods.loading import source_name
from lightning_xai.models.loading.sources import as_network
from lightning_xai.results import Results, Run
from lightning_xai.results.spec import DATA, SOURCE


def evaluate_objects(
    source: str | Path | nn.Module,
    images: Any,
    explainers: Given[Explainer] | None,
    metrics: Given[Metric] | None,
    plan: Plan,
    *,
    out: Path | None,
    seed: int,
    speed: Speed | None,
    hardware: dict[str, Any],
    logger: Logger | list[Logger] | None,
    progress: bool,
) -> Results:
    """Carry out ``lightning_xai.evaluate``, which describes the arguments."""
    entries = read_entries(explainers), read_entries(metrics)
    if isinstance(source, ExportedProgram):
        source = as_network(source)
    is_seed = isinstance(seed, Integral) and 0 <= seed < 2**32
    require_valid(("seed", seed, is_seed, "a whole number from 0 to 2³² − 1"))
    with _process_restored(), quiet_lightning(), lightning_refusals(), ExitStack() as stack:
        options, bare = _on_devices(hardware)
        is_launched = options["strategy"] == "ddp"
        if out is None and is_launched:
            raise InputError("Under torchrun or SLURM, give all ranks one folder as out.")
        run = Run(out or Path(stack.enter_context(TemporaryDirectory("-unsaved")), "run"))
        resumed, writes = run.config.is_file(), bare.is_global_zero
        if writes and not resumed:
            require_unused(run.folder, "Give another folder as out.")
        device = bare.strategy.root_device
        # A notebook's processes are forked, which must happen before CUDA is first used.
        stack.enter_context(_seeded(int(seed), device.type == "cuda" and bare.world_size == 1))
        # A DiffMask or an AHA may load the factory or the file that the model came from.
        with allowing_unused(resumed), trusting([source_name(source)], _is_object(source)):
            job = _job(source, images, *entries, plan, int(seed), speed, hardware)
        if writes:
            stack.enter_context(open_run(run, resumed))
        evaluation = job.module(run, resumed, device)
        if resumed and run.summary.is_file():
            _require_nothing_lost(run, job, evaluation)
        callbacks: list[Callback] = [QuietWorkers(), RunFiles(job.planned, run, resumed)]
        if progress:
            callbacks.append(ImageProgress(bar=True))
        trainer = trainer_in_run(options | {"logger": logger}, run, callbacks)
        trainer.test(evaluation, verbose=False)
        if is_launched:  # The other ranks wait until the first has written the tables.
            gathered(None, trainer.world_size, patient_group(trainer.world_size))
        results = Results.load(run.folder)
        if writes and out is not None:
            results.report(run.folder)
        return results


def _job(
    source: str | Path | nn.Module,
    images: Any,
    rows: list[Entry],
    columns: list[Entry],
    plan: Plan,
    seed: int,
    speed: Speed | None,
    hardware: dict[str, Any],
) -> EvaluationJob:
    """Load the model once, and write down the config that the command would have resolved."""
    if config := next((entry.config for entry in rows if entry.config), None):
        raise InputError(
            f"{config} is a config, which only the command line trains. In Python, give the "
            "folder of its finished run."
        )
    explainers = build_explainers([row for row in rows if row.text != "all"], seed)
    model, data = load_pair(source, images, plan.split)
    columns, metrics = checked_metrics(columns, plan, data, seed)
    if (completed := for_model(rows, model)) != rows:
        rows, explainers = completed, build_explainers(completed, seed)
    is_object = _is_object(source)
    stored = replace(
        plan,
        classifier=object_placeholder(source) if is_object else PostHoc.stage_source(str(source)),
        explainers=[_stored_entry(entry) for entry in rows],
        metrics=[_stored_entry(entry) for entry in columns],
    )
    settings = {
        "seed_everything": seed,
        "data": _stored_data(data),
        "trainer": hardware,
        "speed": speed or model.speed,
        "evaluation": asdict(stored),
    }
    # This makes plain values of all. Whatever has none stands as a placeholder.
    settings = json.loads(json.dumps(settings, default=_plain))
    return EvaluationJob(settings, source, model, data, explainers, metrics)


def _is_object(source: object) -> bool:
    return not isinstance(source, str | Path)


def _stored_entry(entry: Entry) -> str | dict[str, Any]:
    if entry.instance is None:
        return entry.stored()
    return {entry.title(entry.text): object_placeholder(entry.instance)}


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


def _require_nothing_lost(run: Run, job: EvaluationJob, evaluation: Evaluation) -> None:
    """Refuse a call that would take scores out of a finished run's tables, or replace any."""
    before, now = job.planned.spec_of(run), job.planned.spec
    changes, protocol = before.differences(now), run.read_protocol()
    titles = {"explainers": {*job.explainers, "random", "centre"}, "metrics": set(job.metrics)}
    lost = [
        f"scores for {title!r}, which this call leaves out"
        for kind, kept in titles.items()
        for title in protocol[kind]
        if title not in kept
    ]
    lost += [
        f"scores for {name.partition(' ')[2]!r} with other settings or code"
        for name in before.sources
        if SOURCE + name in changes
    ]
    if dropped := dropped_images(run, evaluation.selection):
        lost.append(f"scores of {len(dropped)} images that this call leaves out")
    if DATA in changes and "data.limit" not in changes:
        lost.append("scores on other images, masks or labels")
    if (speed := read_config(run.config).get("speed", "exact")) != job.settings["speed"]:
        lost.append(f"scores that were made with speed={speed!r}")
    if lost:
        raise InputError(
            f"{run.folder} holds {lost[0]}. A run can only gain explainers, metrics and images. "
            "Ask for all that it has, or give another folder as out."
        )


def _on_devices(given: dict[str, Any]) -> tuple[dict[str, Any], Trainer]:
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
