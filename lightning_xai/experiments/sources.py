"""Training what an evaluation names by config, or finding the runs that already did."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.files import is_config
from lightning_xai.evaluation.registry import Entry
from lightning_xai.experiments.configs import as_json
from lightning_xai.experiments.evaluation_config import EvaluationExperiment
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.stages import dotted, stage_arguments
from lightning_xai.methods import PostHoc, SelfExplaining


@dataclass
class Sources:
    """Replaces each config in an evaluation's plan by the checkpoint that it gives.

    Attributes:
        command: The evaluation.
        rehearse: Shown the untrained classifier, to refuse it before time is spent on training.
        train: Whether to train what has no finished run, or raise ``NotTrainedError``.
    """

    command: EvaluationExperiment
    rehearse: Callable[[Classifier], None]
    train: bool = True

    def resolve(self, entries: list[Entry]) -> list[Entry]:
        """Settle the plan's classifier, and return the explainers with the config's own first."""
        plan, config = self.command.plan, self.command.config
        stages = {e.config: self._explainer_stage(e.config) for e in entries if e.config}
        own = []
        if config.get("model"):
            own = self._own_model()
            config.earlier_stage = self._shared_options()
            # It shortened that model's own test, in batches of another size.
            config.trainer.limit_test_batches = None
        if is_config(plan.classifier):
            stage = self.command.earlier(plan.classifier)
            if self._shared_options().get("data") == "own":
                _handed_down(stage, self._shared_options())
            plan.classifier = self._trained(plan.classifier, stage, explained=True)
        plan.classifier = PostHoc.stage_source(plan.classifier)
        checkpoints = {}
        for name, stage in stages.items():
            if issubclass(stage.method, PostHoc):
                self._point_at_classifier(stage)
            checkpoints[name] = self._trained(name, stage)
        config.model, config.earlier_stage = None, {}
        return own + [e.trained_as(checkpoints[e.config]) if e.config else e for e in entries]

    def _own_model(self) -> list[Entry]:
        """Train the config's own model, which is the classifier unless another is named."""
        plan, settings = self.command.plan, self.command.settings
        stage = Experiment(
            "fit", ["--config", as_json(settings | {"evaluation": {}})], is_stage=True
        )
        posthoc, has_maps = (issubclass(stage.method, kind) for kind in (PostHoc, SelfExplaining))
        if plan.classifier is not None and not has_maps:
            raise InputError(
                f"The config trains a {stage.method.__name__} to explain, and "
                f"evaluation.classifier names another model, {plan.classifier}. Give only one, or "
                "start from evaluate.yaml."
            )
        if plan.classifier is not None and posthoc:
            self._point_at_classifier(stage)
        explained = posthoc or plan.classifier is None
        checkpoint = self._trained("this config's model", stage, explained)
        plan.classifier = plan.classifier or checkpoint
        if posthoc:
            plan.classifier = stage.config.model.init_args.classifier
            plan.classifier_options = stage.config.model.init_args.get("classifier_options")
        return [Entry(checkpoint)] * has_maps

    def _shared_options(self) -> dict[str, Any]:
        """Return what ``earlier_stage`` sets for every stage; its model's options fit only one."""
        options = dotted(self.command.settings["earlier_stage"])
        return {name: value for name, value in options if not name.startswith("model")}

    def _explainer_stage(self, name: str) -> Experiment:
        shared = self._shared_options()
        shared.pop("data.batch_size", None)  # It is the classifier's; the rest have the data's.
        args = stage_arguments(name, self.command.settings | {"earlier_stage": shared})
        stage = Experiment("fit", args, is_stage=True)
        if not issubclass(stage.method, SelfExplaining):
            raise InputError(
                f"{name} trains a {stage.method.__name__}, which makes no maps. Give it as the "
                "classifier."
            )
        return _handed_down(stage, shared)

    def _point_at_classifier(self, stage: Experiment) -> None:
        plan, arguments = self.command.plan, stage.config.model.init_args
        arguments.classifier, arguments.classifier_options = (
            plan.classifier,
            plan.classifier_options,
        )
        if not is_config(plan.classifier):
            stage.config.earlier_stage = {}

    def _trained(self, name: str, command: Experiment, explained: bool = False) -> str:
        def rehearse() -> None:
            if explained:
                self.rehearse(command.new_model().model)

        return str(self.command.stage_run(name, command, self.train, rehearse).best.resolve())


def _handed_down(stage: Experiment, options: dict[str, Any]) -> Experiment:
    """Give the IA of an EA or a PA the options for every stage. It keeps that stage's data."""
    if stage.method.earlier_stage and not issubclass(stage.method, PostHoc):
        handed = {name: value for name, value in options.items() if name != "data"}
        stage.config.earlier_stage = {**stage.config.earlier_stage, **handed}
    return stage
