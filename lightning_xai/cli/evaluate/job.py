"""Carrying out ``evaluate`` in a run's folder."""

import time
from functools import partial

from lightning.pytorch.callbacks import LambdaCallback
from torchmetrics import Metric

from lightning_xai.cli.console import ImageLines, is_first_rank, print_comparison, say
from lightning_xai.cli.evaluate.command import EvaluateCommand, fixed_settings
from lightning_xai.cli.evaluate.entries import Entry, build_explainers, build_metrics
from lightning_xai.cli.evaluate.sources import Sources
from lightning_xai.cli.explain.methods import default_name
from lightning_xai.cli.lifecycle import (
    chosen_folder,
    claimed,
    exit_status,
    resumes_run_dir,
    running,
    write_summary,
)
from lightning_xai.cli.trainers import trainer_in_run
from lightning_xai.core import Classifier, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.files import is_config
from lightning_xai.core.unused import allowing_unused
from lightning_xai.data import Grid
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.framing import framed
from lightning_xai.evaluation.module import target_rule
from lightning_xai.evaluation.pairing import check_data, check_model
from lightning_xai.evaluation.selection import Selection
from lightning_xai.results import Run
from lightning_xai.results.report import write_report

_DEFAULT_METRICS = ("deletion", "insertion", "insertion_minus_deletion")


def evaluate(args: list[str]) -> int:
    """Run the command, and return its exit status."""
    return exit_status(lambda: _run(EvaluateCommand("evaluate", args)))


def _run(command: EvaluateCommand) -> None:
    plan, resumed = command.plan, resumes_run_dir(command)
    if command.config.trainer.limit_test_batches == 0 and not command.config.get("model"):
        raise InputError("limit_test_batches is 0, so evaluate would do nothing. Leave it out.")
    with allowing_unused(resumed):
        build = _planned(command)
    command.started = time.monotonic()
    folder, resumed = chosen_folder(command, resumed)
    if command.config.resume and not resumed:
        say("Nothing to resume: starting from the beginning.")

    with claimed(command, folder, resumed) as run:
        if resumed:
            _require_same_settings(run, command)
        evaluation = build(run.folder)
        command.data_facts = evaluation.selection.data.describe()

        def begin(*_: object) -> None:
            if is_first_rank():
                run.summary.unlink(missing_ok=True)
                run.write_start(command.fingerprint, command.data_facts["digest"])
                run.write_config(command.settings)

        options = command.config.trainer.clone()
        # The precision is that of training: maps and scores are never made in less than float32.
        options.precision = "64-true" if str(options.precision).startswith("64") else "32-true"
        beginning = LambdaCallback(on_test_start=begin)
        trainer = trainer_in_run(command, options, run, [beginning], ImageLines())
        with running(command, run, trainer):
            (metrics,) = trainer.test(evaluation, verbose=False) or [{}]
        if not trainer.is_global_zero:
            return
        write_summary(command, run, trainer, dict(metrics), method="Evaluation")
        directions = {name: m.higher_is_better for name, m in evaluation.comparison.metrics.items()}
        print_comparison(metrics, plan.split, evaluation.counts, directions)
        report = write_report([run.folder], run.folder)
        for verdict in report.verdicts:
            say(verdict)
        say(f"Finished. Open {report.files[0]}")


def _planned(command: EvaluateCommand) -> "partial[Evaluation]":
    """Check what is cheap, train what is missing, and return what builds the module in a folder."""
    plan = command.plan
    if plan.classifier and not is_config(plan.classifier):
        command.frame_for_classifier()
    data = command.datamodule
    rule = target_rule(plan.targets, data)
    selection = Selection(data, plan.split, plan.images, plan.only_with_masks)
    # Which grids there are can depend on the model, but every grid has regions.
    has_masks = isinstance(data, Grid) or selection.has_masks
    metrics = _metrics(command, has_masks)
    check_data(metrics, data, has_masks, rule)
    several = rule == "objects" and data.several_objects
    explainers = partial(build_explainers, seed=command.seed)
    entries = [Entry.read(item) for item in plan.explainers]
    ready = explainers(entry for entry in entries if not entry.config)

    def rehearse(untrained: Classifier) -> None:
        check_model(framed(untrained, data, None)[0], ready, metrics, several, own_weights=False)

    resolved = Sources(command, rehearse).resolve(entries)
    model = command.frame_for_classifier()
    if not entries:
        resolved.append(Entry(default_name(model)))
    plan.explainers = [entry.stored() for entry in resolved]
    return partial(
        Evaluation,
        plan.classifier,
        command.datamodule,
        explainers(resolved),
        _metrics(command, has_masks),
        targets=rule,
        split=plan.split,
        images=plan.images,
        only_with_masks=plan.only_with_masks,
        keep_maps=plan.keep_maps,
        seed=command.seed,
        classifier_options=plan.classifier_options,
        speed=command.config.speed,
    )


def _metrics(command: EvaluateCommand, has_masks: bool) -> dict[str, Metric]:
    plan = command.plan
    plan.metrics = plan.metrics or [*["region_attribution"] * has_masks, *_DEFAULT_METRICS]
    entries = [Entry.read(item) for item in plan.metrics]
    return build_metrics(entries, command.seed, command.datamodule.image_size)


def _require_same_settings(run: Run, command: EvaluateCommand) -> None:
    stored = read_config(run.config)
    if "evaluation" not in stored:
        raise InputError(f"{run.folder} is not a run of evaluate. Give another --run_dir.")
    before, now = fixed_settings(stored), fixed_settings(command.settings)
    for name in before.keys() & now.keys() | {n for n in before | now if ".grid." in n}:
        # Where files lie does not matter: the weights and each image are checked by their digests.
        if before.get(name) != now.get(name) and name not in ("data.root", "evaluation.classifier"):
            raise InputError(
                f"{run.folder} was started with {name} = {before.get(name)}, not {now.get(name)}. "
                "A resumed evaluation can gain explainers, metrics and images; for other changes, "
                "start a new run."
            )
