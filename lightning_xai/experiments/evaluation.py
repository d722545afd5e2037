"""Carrying out ``evaluate`` in a run's folder."""

import time
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torchmetrics import Metric

from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.files import is_config
from lightning_xai.core.unused import allowing_unused
from lightning_xai.data import Grid
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.framing import framed
from lightning_xai.evaluation.module import target_rule, with_controls
from lightning_xai.evaluation.pairing import check_data, check_model
from lightning_xai.evaluation.registry import Entry, build_explainers, build_metrics, default_name
from lightning_xai.evaluation.selection import Selection
from lightning_xai.experiments.console import (
    ImageLines,
    is_first_rank,
    print_comparison,
    rank_zero_print,
)
from lightning_xai.experiments.evaluation_config import (
    EvaluationExperiment,
    can_grow_into,
    fixed_differences,
)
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
from lightning_xai.experiments.sources import Sources
from lightning_xai.experiments.tracking import requeued_if_stopped
from lightning_xai.experiments.trainer import trainer_in_run
from lightning_xai.results import Run
from lightning_xai.results.migrations import as_first_scored, with_added_options
from lightning_xai.results.report import write_report
from lightning_xai.results.run import printable

_DEFAULT_METRICS = ("deletion", "insertion", "insertion_minus_deletion")


def evaluate(args: list[str]) -> int:
    """Run the command, and return its exit status."""
    return exit_status(lambda: _run(EvaluationExperiment("evaluate", args)))


def _run(command: EvaluationExperiment) -> None:
    plan, resumed = command.plan, resumes_run_dir(command)
    if command.config.trainer.limit_test_batches == 0 and not command.config.get("model"):
        raise InputError("limit_test_batches is 0, so evaluate would do nothing. Leave it out.")
    with requeued_if_stopped(), allowing_unused(resumed):
        settle(command)
    wanted = command.wanted()
    command.started = time.monotonic()
    folder, resumed = chosen_folder(command, resumed, partial(can_grow_into, wanted))
    if command.config.resume and not resumed:
        rank_zero_print("Nothing to resume: starting from the beginning.")

    with open_run(command, folder, resumed) as run:
        with allowing_unused(resumed):
            explainers = _continued(run, command, wanted) if resumed else command.explainers
        evaluation = _evaluation(command, explainers, run)
        command.data_facts = evaluation.selection.data.describe()
        if resumed:
            _require_scored_images(run, wanted, evaluation.selection)

        # A finished run stays as it is until there are new tables to replace its own.
        def begin(*_: object) -> None:
            if is_first_rank() and not run.summary.is_file():
                write_start(command, run, wanted.spec)

        def finish(trainer: Trainer, *_: object) -> None:
            if trainer.is_global_zero:
                write_start(command, run, wanted.spec)
                write_summary(command, run, trainer, evaluation.means, method="Evaluation")

        options = command.config.trainer.clone()
        # The precision is that of training: maps and scores are never made in less than float32.
        options.precision = "64-true" if str(options.precision).startswith("64") else "32-true"
        # A new run needs its config before its protocol. A resumed one can still be refused.
        recording = LambdaCallback(
            on_test_start=None if resumed else begin,
            on_test_epoch_start=begin if resumed else None,
            on_test_end=finish,
        )
        trainer = trainer_in_run(command, options, run, [recording], ImageLines())
        with running(command, run, trainer) as metrics:
            trainer.test(evaluation, verbose=False)
            metrics |= evaluation.means
        if not trainer.is_global_zero:
            return
        directions = {name: m.higher_is_better for name, m in evaluation.comparison.metrics.items()}
        caveats = {name: one.caveat for name, one in evaluation.comparison.explainers.items()}
        print_comparison(metrics, plan.split, evaluation.counts, directions, caveats)
        report = write_report([run.folder], run.folder)
        for verdict in report.verdicts:
            rank_zero_print(verdict)
        rank_zero_print(f"Finished. Open {report.files[0]}")


def settle(command: EvaluationExperiment, train: bool = True) -> None:
    """Check what is cheap, find each stage's run or ``train`` it, and build rows and columns."""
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

    resolved = Sources(command, rehearse, train).resolve(entries)
    model = command.frame_for_classifier()
    if not entries:
        resolved.append(Entry(default_name(model)))
    plan.explainers = [entry.stored() for entry in resolved]
    command.explainers, command.metrics = explainers(resolved), _metrics(command, has_masks)


def _evaluation(
    command: EvaluationExperiment, explainers: dict[str, Explainer], run: Run
) -> Evaluation:
    plan = command.plan
    return Evaluation(
        plan.classifier,
        command.datamodule,
        explainers,
        command.metrics,
        run.folder,
        targets=plan.targets,
        split=plan.split,
        images=plan.images,
        only_with_masks=plan.only_with_masks,
        keep_maps=plan.keep_maps,
        seed=command.seed,
        classifier_options=plan.classifier_options,
        speed=command.config.speed,
        device=command.device,
    )


def _metrics(command: EvaluationExperiment, has_masks: bool) -> dict[str, Metric]:
    plan = command.plan
    plan.metrics = plan.metrics or [*["region_attribution"] * has_masks, *_DEFAULT_METRICS]
    entries = [Entry.read(item) for item in plan.metrics]
    return build_metrics(entries, command.seed, command.datamodule.image_size)


def _require_scored_images(run: Run, wanted: Wanted, selection: Selection) -> None:
    """Refuse to drop images from a run's tables, unless the user has asked for fewer."""
    names = {name.rpartition(".")[2] for name in wanted.spec_of(run).differences(wanted.spec)}
    if names & {"images", "limit", "count"} or not run.summary.is_file():
        return
    if gone := run.scored_images() - set(map(printable, selection.positions)):
        raise InputError(
            f"{len(gone)} of the images that {run.folder} scored, such as {min(gone)}, are no "
            f"longer in the {selection.split} split: files have changed, or copies of training "
            "images were found. The run stays as it is. For today's images, start a new one."
        )


def _continued(run: Run, command: EvaluationExperiment, wanted: Wanted) -> dict[str, Explainer]:
    """Refuse a run with other settings, and return the rows with the defaults that they had."""
    if "evaluation" not in read_config(run.config):
        raise InputError(f"{run.folder} is not a run of evaluate. Give another --run_dir.")
    before, now = wanted.spec_of(run), wanted.spec
    for name in fixed_differences(before, now):
        # The module compares the classifier itself, whichever file it comes from.
        if not name.startswith("evaluation.classifier"):
            raise InputError(
                f"{run.folder} was started with {worded(name, before, now)}. A resumed evaluation "
                "can gain explainers, metrics and images; for other changes, start a new run."
            )
    stored = with_added_options(run.read_protocol())["explainers"] if run.protocol.exists() else {}
    entries = dict(zip(command.explainers, map(str, command.plan.explainers), strict=True))
    return {
        title: as_first_scored(row, stored[title], entries.get(title, ""))
        if title in stored
        else row
        for title, row in with_controls(command.explainers, command.seed).items()
    }
