"""An evaluation from Python's objects, which leaves the caller's process as it was."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.export import ExportedProgram
from torchmetrics import Metric

from lightning_xai.core import Explainer, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.hardware import Speed
from lightning_xai.core.unused import allowing_unused
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.pairing import load_pair
from lightning_xai.evaluation.registry import (
    Entry,
    Given,
    build_explainers,
    for_model,
    read_entries,
)
from lightning_xai.experiments.calls import entered_call, is_object, plain_values, stored_source
from lightning_xai.experiments.configs import object_placeholder
from lightning_xai.experiments.console import ImageProgress, QuietWorkers
from lightning_xai.experiments.evaluation import (
    EvaluationJob,
    Plan,
    RunFiles,
    checked_metrics,
    dropped_images,
)
from lightning_xai.experiments.runs import open_run, require_unused
from lightning_xai.experiments.trainer import (
    trainer_in_run,
)
from lightning_xai.methods.class_paths import trusting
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
    with entered_call(out, seed, hardware) as call, ExitStack() as stack:
        run, writes = Run(call.folder), call.writes
        resumed = run.config.is_file()
        if writes and not resumed:
            require_unused(run.folder, "Give another folder as out.")
        # A DiffMask or an AHA may load the factory or the file that the model came from.
        with allowing_unused(resumed), trusting([source_name(source)], is_object(source)):
            job = _job(source, images, *entries, plan, int(seed), speed, hardware)
        if writes:
            stack.enter_context(open_run(run, resumed))
        evaluation = job.module(run, resumed, call.device)
        if resumed and run.summary.is_file():
            _require_nothing_lost(run, job, evaluation)
        callbacks: list[Callback] = [QuietWorkers(), RunFiles(job.planned, run, resumed)]
        if progress:
            callbacks.append(ImageProgress(bar=True))
        trainer = trainer_in_run(call.options | {"logger": logger}, run, callbacks)
        trainer.test(evaluation, verbose=False)
        call.wait_for_first(trainer)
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
    stored = replace(
        plan,
        classifier=stored_source(source),
        explainers=[_stored_entry(entry) for entry in rows],
        metrics=[_stored_entry(entry) for entry in columns],
    )
    settings = {
        "seed_everything": seed,
        "data": data,
        "trainer": hardware,
        "speed": speed or model.speed,
        "evaluation": asdict(stored),
    }
    return EvaluationJob(plain_values(settings), source, model, data, explainers, metrics)


def _stored_entry(entry: Entry) -> str | dict[str, Any]:
    if entry.instance is None:
        return entry.stored()
    return {entry.title(entry.text): object_placeholder(entry.instance)}


def _require_nothing_lost(run: Run, job: EvaluationJob, evaluation: Evaluation) -> None:
    """Refuse a call that would take scores out of a finished run's tables, or replace any."""
    before, now = job.planned.spec_of(run), job.planned.spec
    changes, protocol = before.differences(now), run.read_protocol()
    titles = {"explainers": set(evaluation.comparison.explainers), "metrics": set(job.metrics)}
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
