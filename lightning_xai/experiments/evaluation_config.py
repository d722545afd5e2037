"""The options of ``evaluate``: those of a training config, and its ``evaluation`` key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser
from torchmetrics import Metric

from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.data import Grid
from lightning_xai.evaluation.framing import framed
from lightning_xai.evaluation.options import typed_options
from lightning_xai.evaluation.protocol import describe
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.planning import Wanted, at_default, user_sources
from lightning_xai.results import Run
from lightning_xai.results.migrations import stored_test_fraction
from lightning_xai.results.spec import DATA, SOURCE, RunSpec, settings_by_content

#: What a resumed evaluation may change: what is in the table, and how many images.
_GROWING = (
    "explainers",
    "metrics",
    "images",
    "keep_maps",
    "count",
    "limit",
    "batch_size",
    "devices",
)


@dataclass
class Plan:
    """What to compare, and on what.

    Args:
        classifier: The model to explain: a timm name, a Hugging Face ViT, a run folder, a
            checkpoint, or a config to train. By default, this config's own model.
        classifier_options: Its architecture, class_names, mean and std, if its source lacks them.
        explainers: Names as explain takes them (gradcam, var:gradcam, "ig,steps=32"), class
            paths, run folders or configs to train. By default, one that fits the model.
        metrics: Names (deletion, "insertion,protocol=rise") or class paths. By default deletion,
            insertion, their difference and, with masks, region_attribution.
        targets: What is explained. By default the objects where an image has several, and
            otherwise the predicted class.
        split: The test images, or the validation images for tuning.
        images: Score only a fixed, class-balanced subset of this size.
        only_with_masks: Leave out images that have no mask.
        grid: Tile the images into grids, with these of Grid's options, such as side: 2.
        keep_maps: Store the maps, so that a metric added later need not make them again.
    """

    classifier: str | None = None
    classifier_options: dict[str, Any] | None = None
    explainers: list[str | dict[str, Any]] = field(default_factory=list)
    metrics: list[str | dict[str, Any]] = field(default_factory=list)
    targets: Literal["predicted", "label", "objects"] | None = None
    split: Literal["test", "val"] = "test"
    images: int | None = None
    only_with_masks: bool = False
    grid: dict[str, Any] | None = None
    keep_maps: bool = True


class EvaluationExperiment(Experiment):
    """One call of ``evaluate``.

    Attributes:
        datamodule: The images that are scored, which may be grids of the config's data.
        explainers: The table's rows, by their titles, once the stages are settled.
        metrics: Its columns, likewise.
    """

    explainers: dict[str, Explainer]
    metrics: dict[str, Metric]

    needs_model = False

    @property
    def plan(self) -> Any:
        """The ``evaluation`` key, with the fields of :class:`Plan`. Changes to it are stored."""
        return self.config.evaluation

    @property
    def seed(self) -> int:
        """The seed of whatever is random in explainers and metrics."""
        return int(self.config.seed_everything)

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
        if self.plan.grid is not None:
            options = typed_options(Grid, dict(self.plan.grid), {}, supplied=["source"])
            self.datamodule = Grid(self.datamodule, **options)
        self.datamodule.prepare_data()

    def frame_for_classifier(self) -> Classifier:
        """Load the plan's classifier, and show the images as it expects them."""
        plan = self.plan
        model, self.datamodule = framed(plan.classifier, self.datamodule, plan.classifier_options)
        self.record_view()
        return model

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved config, with its ``evaluation``."""
        return self.parser.resolved(self.config)

    @property
    def run_name(self) -> str:
        """A name for a new run's folder."""
        data = self.config.data.class_path.rpartition(".")[2]
        kind = "-grids" * (self.plan.grid is not None)
        return f"evaluate-{data}{kind}-seed{self.seed}".lower()

    def wanted(self) -> Wanted:
        """Return the run that this command makes. Call it once its table is settled."""
        config, data = self.settings, self.datamodule
        # Which grids there are follows from their source, their settings and the classifier.
        data = data.source if isinstance(data, Grid) else data
        settings = settings_by_content(config)
        parts: dict[str, Mapping[str, Explainer | Metric]] = {
            "row": self.explainers,
            "column": self.metrics,
        }
        sources = {
            f"{kind} {title}": describe(part).stored()["recipe"]
            for kind, named in parts.items()
            for title, part in named.items()
        }
        sources |= user_sources(config["data"])
        defaults = at_default(config, settings)
        spec = RunSpec(settings, data.describe()["contents"], sources=sources, defaults=defaults)
        return Wanted(spec, data, {})


def fixed_differences(before: RunSpec, now: RunSpec) -> list[str]:
    """Name the settings that differ, and that a resumed evaluation may not change."""
    names = before.differences(now)
    settings = (name for name in names if name != DATA and not name.startswith(SOURCE))
    return [name for name in settings if name.rpartition(".")[2] not in _GROWING]


def can_grow_into(wanted: Wanted, run: Run) -> bool:
    """Return whether a run scored this classifier on these images, or on fewer or more of them."""
    before = wanted.spec_of(run)
    names = before.differences(wanted.spec)
    return not fixed_differences(before, wanted.spec) and (
        DATA not in names or "data.limit" in names
    )
