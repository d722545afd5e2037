"""An evaluation from a config, which may name models that must be trained first."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.files import is_config
from lightning_xai.core.unused import allowing_unused
from lightning_xai.data import Grid, OffCentre
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.module import target_rule
from lightning_xai.evaluation.names import EXPLAINERS, metric_classes
from lightning_xai.evaluation.options import typed_options
from lightning_xai.evaluation.pairing import check_model, match_preprocessing
from lightning_xai.evaluation.registry import (
    Entry,
    build_explainers,
    default_name,
    for_model,
    read_entries,
)
from lightning_xai.experiments.configs import as_json, as_list
from lightning_xai.experiments.console import ImageProgress, rank_zero_print
from lightning_xai.experiments.evaluation import (
    EvaluationJob,
    Plan,
    RunFiles,
    can_grow_into,
    checked_metrics,
)
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.stages import dotted, stage_arguments
from lightning_xai.experiments.tracking import requeued_if_stopped
from lightning_xai.methods import PostHoc, SelfExplaining
from lightning_xai.results import Run
from lightning_xai.results.migrations import stored_test_fraction

# Shown an untrained classifier, to refuse it before time is spent on training it.
_Precheck = Callable[[Classifier], None]


class EvaluationExperiment(Experiment):
    """One call of ``evaluate``: the options of a training config, and its ``evaluation`` key."""

    needs_model = False

    @property
    def plan(self) -> Any:
        """The ``evaluation`` key, with the fields of :class:`Plan`. Changes to it are stored."""
        return self.config.evaluation

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved config, with its ``evaluation``."""
        return self.parser.resolved(self.config)

    def add_evaluation_arguments(self, parser: LightningArgumentParser) -> None:
        """Add the plan."""
        parser.add_class_arguments(Plan, "evaluation")

    def instantiate_classes(self) -> None:
        """Build the data."""
        if self.config.ckpt_path:
            raise InputError("evaluate takes no ckpt_path. Give it as --evaluation.classifier.")
        if not (self.plan.classifier or self.config.get("model")):
            raise InputError(
                "Nothing names the model to explain. Give --evaluation.classifier, or a config "
                "such as evaluate.yaml."
            )
        options = self.config.data.get("init_args", {})
        if self.config.resume and self.run_dir and options.get("test_fraction", 0) is None:
            options.test_fraction = stored_test_fraction(Run(self.run_dir))
        self.datamodule = self.parser.build(self.config, "data")
        if self.plan.split == "test":
            self.datamodule = self.datamodule.for_evaluation()
        if self.plan.off_centre is not None:
            self.datamodule = OffCentre(self.datamodule, self.plan.off_centre)
        if self.plan.grid is not None:
            options = typed_options(Grid, dict(self.plan.grid), {}, supplied=["source"])
            self.datamodule = Grid(self.datamodule, **options)
        self.datamodule.prepare_data()

    def evaluate(self) -> Evaluation:
        """Train what is missing, score it in the run's folder, and return the tested module."""
        resumed = self.resumes_run_dir()
        if self.config.trainer.limit_test_batches == 0 and not self.config.get("model"):
            raise InputError("limit_test_batches is 0, so evaluate would do nothing. Leave it out.")
        left_open = [key for key in ("explainers", "metrics") if not self.plan[key]]
        with requeued_if_stopped(), allowing_unused(resumed):
            job = self.job()
        planned = job.planned
        with self.in_run(planned, lambda run: can_grow_into(planned, run)) as (run, resumed):
            if resumed and self._take_over_defaults(run, left_open):
                with allowing_unused():
                    job = self.job()
                planned = job.planned
            if self.config.resume and not resumed:
                rank_zero_print("Nothing to resume: starting from the beginning.")
            evaluation = job.module(run, resumed, self.bare_trainer().strategy.root_device)
            options = self.trainer_options(planned, run)
            # That precision is for training: maps and scores are never made in less than float32.
            is_double = str(options["precision"]).startswith("64")
            options["precision"] = "64-true" if is_double else "32-true"
            callbacks = [RunFiles(planned, run, resumed), *_count_images(options)]
            with self.running(planned, run, options, callbacks) as (trainer, metrics):
                trainer.test(evaluation, verbose=False)
                metrics |= evaluation.means
        return evaluation

    def _take_over_defaults(self, run: Run, keys: list[str]) -> bool:
        """Put a run's own rows or columns in place of today's defaults, and say if any differ."""
        stored, before = read_config(run.config).get("evaluation"), self.settings
        # A sweep begins a trial with another run's config, but without its protocol.
        if not (stored and run.protocol.exists()):
            return False
        for key in keys:
            # The maps of the config's own model come before the default method.
            own = self.plan[key][:-1] if key == "explainers" else []
            names = [*(EXPLAINERS if key == "explainers" else metric_classes())]
            kept = stored[key][len(own) :]
            if others := [entry for entry in kept if entry not in names]:
                raise InputError(
                    f"{run.folder} has {others[0]} among its {key}, and this config names none. "
                    "Name them, or give only --run_dir and --resume."
                )
            self.plan[key] = own + kept
        return self.settings != before

    def job(self, train: bool = True) -> EvaluationJob:
        """Find the run of each config that is named, or ``train`` it; then load the classifier."""
        with self.trusting_config():
            return self._job(train)

    def _job(self, train: bool) -> EvaluationJob:
        plan, config, seed = self.plan, self.config, int(self.config.seed_everything)
        entries, columns = read_entries(plan.explainers), read_entries(plan.metrics)
        has_default, built = not entries, {}
        if config.get("model") or is_config(plan.classifier) or any(e.config for e in entries):
            ready = [entry for entry in entries if not entry.config and entry.text != "all"]
            explainers = build_explainers(ready, seed)
            # They are not built again: a trained one would be loaded, and warn, a second time.
            for entry, (title, explainer) in zip(ready, explainers.items(), strict=True):
                built[id(entry)] = replace(entry, name=title, instance=explainer)
            entries = self._trained_entries(entries, self._precheck(explainers), train)
        plan.classifier = PostHoc.stage_source(plan.classifier)
        config.model, config.earlier_stage = None, {}
        model, self.datamodule = match_preprocessing(
            plan.classifier, self.datamodule, plan.classifier_options
        )
        self.record_view()
        columns, metrics = checked_metrics(columns, plan, self.datamodule, seed)
        if has_default:
            entries.append(Entry(default_name(model)))
        entries = for_model(entries, model)
        explainers = build_explainers([built.get(id(entry), entry) for entry in entries], seed)
        plan.explainers = [entry.stored() for entry in entries]
        plan.metrics = [entry.stored() for entry in columns]
        source, data = plan.classifier, self.datamodule
        return EvaluationJob(self.settings, source, model, data, explainers, metrics)

    def _precheck(self, explainers: dict[str, Any]) -> _Precheck:
        """Check the metrics now, and return the check of a classifier that is yet to be trained."""
        plan, data = self.plan, self.datamodule
        if plan.classifier and not is_config(plan.classifier):
            # Its view of the images is also that of the explainers which are trained for it.
            data = self.datamodule = match_preprocessing(
                plan.classifier, data, plan.classifier_options
            )[1]
            self.record_view()
        seed = int(self.config.seed_everything)
        metrics = checked_metrics(read_entries(plan.metrics), plan, data, seed)[1]
        several = target_rule(plan.targets, data) == "objects" and data.several_objects
        return lambda untrained: check_model(
            match_preprocessing(untrained, data, None)[0],
            explainers,
            metrics,
            several,
            own_weights=False,
        )

    def _trained_entries(
        self, entries: list[Entry], precheck: _Precheck, train: bool
    ) -> list[Entry]:
        """Replace each config by its run's checkpoint. The config's own model comes first."""
        plan, config = self.plan, self.config

        def checkpoint(name: str, stage: Experiment, is_explained: bool = False) -> str:
            def check() -> None:
                if is_explained:
                    precheck(stage.new_model().model)

            return str(self.stage_run(name, stage, train, check).best.resolve())

        stages = {e.config: self._explainer_stage(e.config) for e in entries if e.config}
        own = []
        if config.get("model"):
            stage = self._own_stage()
            is_posthoc = issubclass(stage.method, PostHoc)
            weights = checkpoint("this config's model", stage, is_posthoc or not plan.classifier)
            plan.classifier = plan.classifier or weights
            if is_posthoc:
                plan.classifier = stage.config.model.init_args.classifier
                plan.classifier_options = stage.config.model.init_args.get("classifier_options")
            if issubclass(stage.method, SelfExplaining):
                own.append(Entry(weights))
            config.earlier_stage = self._shared_options()
            # It shortened that model's own test, in batches of another size.
            config.trainer.limit_test_batches = None
        if is_config(plan.classifier):
            stage = self.earlier(plan.classifier)
            if (shared := self._shared_options()).get("data") == "own":
                _hand_down(stage, shared)
            plan.classifier = checkpoint(plan.classifier, stage, is_explained=True)
        plan.classifier = PostHoc.stage_source(plan.classifier)
        checkpoints = {}
        for name, stage in stages.items():
            self._point_at_classifier(stage)
            checkpoints[name] = checkpoint(name, stage)
        return own + [e.trained_as(checkpoints[e.config]) if e.config else e for e in entries]

    def _own_stage(self) -> Experiment:
        """Return the training of the config's own model: the classifier, unless one is named."""
        settings: dict[str, Any] = self.settings | {"evaluation": {}}
        stage = Experiment("fit", ["--config", as_json(settings)], is_stage=True)
        if self.plan.classifier is not None:
            if not issubclass(stage.method, SelfExplaining):
                raise InputError(
                    f"The config trains a {stage.method.__name__} to explain, and "
                    f"evaluation.classifier names another model, {self.plan.classifier}. Give "
                    "only one, or start from evaluate.yaml."
                )
            self._point_at_classifier(stage)
        return stage

    def _explainer_stage(self, name: str) -> Experiment:
        shared = self._shared_options()
        shared.pop("data.batch_size", None)  # It is the classifier's; the rest have the data's.
        args = stage_arguments(name, self.settings | {"earlier_stage": shared})
        stage = Experiment("fit", args, is_stage=True)
        if not issubclass(stage.method, SelfExplaining):
            raise InputError(
                f"{name} trains a {stage.method.__name__}, which makes no maps. Give it as the "
                "classifier."
            )
        _hand_down(stage, shared)
        return stage

    def _shared_options(self) -> dict[str, Any]:
        """Return what ``earlier_stage`` sets for every stage; its model's options fit only one."""
        options = dotted(self.settings["earlier_stage"])
        return {name: value for name, value in options if not name.startswith("model")}

    def _point_at_classifier(self, stage: Experiment) -> None:
        """Have a post-hoc method explain the plan's classifier."""
        if issubclass(stage.method, PostHoc):
            arguments = stage.config.model.init_args
            arguments.classifier = self.plan.classifier
            arguments.classifier_options = self.plan.classifier_options
            if not is_config(self.plan.classifier):
                stage.config.earlier_stage = {}


def _hand_down(stage: Experiment, options: dict[str, Any]) -> None:
    """Give the IA of an EA or a PA the options for every stage. It keeps that stage's data."""
    if stage.method.earlier_stage and not issubclass(stage.method, PostHoc):
        handed = {name: value for name, value in options.items() if name != "data"}
        stage.config.earlier_stage = {**stage.config.earlier_stage, **handed}


def _count_images(options: dict[str, Any]) -> list[Callback]:
    """Turn off Lightning's bar, which counts steps, and return what counts images instead."""
    wanted = options["enable_progress_bar"]
    if wanted is False or any(isinstance(c, ProgressBar) for c in as_list(options["callbacks"])):
        return []
    options["enable_progress_bar"] = False
    return [ImageProgress(bar=wanted or sys.stdout.isatty())]
