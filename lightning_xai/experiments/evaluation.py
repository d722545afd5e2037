"""An evaluation as a run: what ``lightning_xai.evaluate`` and the command both carry out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn
from torchmetrics import Metric

from lightning_xai.core import Classifier, Explainer, InputError
from lightning_xai.core.configs import read_config
from lightning_xai.core.unused import allowing_unused
from lightning_xai.data import Grid, ImageDataModule, OffCentre
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.module import target_rule, with_controls
from lightning_xai.evaluation.pairing import check_data
from lightning_xai.evaluation.protocol import describe
from lightning_xai.evaluation.registry import Entry, build_metrics
from lightning_xai.evaluation.selection import Selection
from lightning_xai.experiments.runs import NETWORK, PlannedRun, describe_change, spec_of_config
from lightning_xai.methods.loading import hides_contents, network_hash
from lightning_xai.results import Run
from lightning_xai.results.migrations import as_first_scored, with_added_options
from lightning_xai.results.run import printable
from lightning_xai.results.spec import DATA, SOURCE

# Those that agree well with a known answer, on a map's order and on its values, and the cost.
_DEFAULT_METRICS = ("insertion", "insertion_minus_deletion", "infidelity", "seconds")
# What a resumed evaluation may change: how many images it has, what is in its table, and how
# it is computed.
_COUNTS = ("images", "count", "limit")
_ADJUSTABLE = (*_COUNTS, "explainers", "metrics", "keep_maps", "batch_size", "devices")


@dataclass
class Plan:
    """What to compare, and on what.

    Args:
        classifier: The model to explain: a timm name, torchvision:NAME, a Hugging Face id,
            package.module:function, a run folder, a file, or a config to train. By default, this
            config's own model.
        classifier_options: Its architecture, class_names, mean, std, image_size, task, prompt,
            use_ema and trust_code, as load_classifier takes them.
        explainers: Names as explain takes them (gradcam, var:gradcam, "ig,steps=32",
            captum:NAME, pytorch_grad_cam:NAME, module:function, saved:FOLDER), class paths, run
            folders or configs to train. By default, one that fits the model.
        metrics: Names (deletion, "insertion,protocol=rise") or class paths. By default insertion,
            insertion_minus_deletion, infidelity, seconds and, with masks, region_attribution.
        targets: What is explained. By default the objects where an image has several, and
            otherwise the predicted class.
        split: The test images, or the validation images for tuning.
        images: Score only a fixed, class-balanced subset of this size.
        only_with_masks: Leave out images that have no mask.
        grid: Tile the images into grids, with these of Grid's options, such as side: 2.
        off_centre: Shift each image and its mask by this share of its side, so that a blob in the
            middle no longer finds the subject. Models are still trained on the plain images.
        keep_maps: Store the maps, so that a metric added later need not make them again.
        batch_size: The most images in one pass through the model, altered copies included. By
            default it is chosen for the device and the image size. It halves if memory runs out.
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
    off_centre: float | None = None
    keep_maps: bool = True
    batch_size: int | None = None


def checked_metrics(
    entries: list[Entry], plan: Plan, data: ImageDataModule, seed: int
) -> tuple[list[Entry], dict[str, Metric]]:
    """Return these entries or else the default ones, with their metrics, if they fit the data."""
    rule = target_rule(plan.targets, data)
    selection = Selection(data, plan.split, plan.images, plan.only_with_masks)
    # Which grids there are can depend on the model, but every grid has regions.
    has_masks = isinstance(data, Grid) or selection.has_masks
    defaults = ("region_attribution", *_DEFAULT_METRICS) if has_masks else _DEFAULT_METRICS
    entries = entries or [Entry(name) for name in defaults]
    metrics = build_metrics(entries, seed, data.image_size)
    check_data(metrics, data, has_masks, rule)
    return entries, metrics


@dataclass(frozen=True)
class EvaluationJob:
    """An evaluation whose model is loaded and whose table is known.

    Attributes:
        settings: Its config.yaml. The key ``evaluation`` has the fields of :class:`Plan`.
        source: Where the model came from, which gives it its name.
        model: The classifier, as ``match_preprocessing`` returns it.
        data: The images that are scored, likewise.
        explainers: The table's rows, by their titles.
        metrics: Its columns, likewise.
    """

    settings: dict[str, Any]
    source: str | Path | nn.Module
    model: Classifier
    data: ImageDataModule
    explainers: Mapping[str, Explainer]
    metrics: Mapping[str, Metric]

    @property
    def seed(self) -> int:
        """The seed of whatever is random in explainers and metrics."""
        return int(self.settings["seed_everything"])

    @cached_property
    def planned(self) -> PlannedRun:
        """The run that it makes."""
        # Which grids there are follows from their source, their settings and the classifier.
        data = self.data.source if isinstance(self.data, Grid) else self.data
        parts = {f"row {title}": describe(row) for title, row in self.explainers.items()}
        parts |= {f"column {title}": describe(column) for title, column in self.metrics.items()}
        sources = {name: part.stored()["recipe"] for name, part in parts.items()}
        if hides_contents(self.source):
            sources[NETWORK] = network_hash(self.model)
        spec = spec_of_config(self.settings, data.describe()["contents"], **sources)
        name = self.settings["data"]["class_path"].rpartition(".")[2]
        if self.settings["evaluation"]["grid"] is not None:
            name += "-grids"
        if isinstance(data, OffCentre):
            name += "-off-centre"
        name = f"evaluate-{name}-seed{self.seed}".lower()
        return PlannedRun("evaluate", name, self.settings, spec, data)

    def module(self, run: Run, resumed: bool, device: torch.device) -> Evaluation:
        """Return the module that scores into a run's folder. Test it with a :class:`RunFiles`.

        Raises:
            InputError: The run is ``resumed``, and was started with other settings.
        """
        plan = Plan(**self.settings["evaluation"])
        evaluation = Evaluation(
            self.source,
            self.data,
            self._continued(run) if resumed else self.explainers,
            self.metrics,
            run.folder,
            targets=plan.targets,
            split=plan.split,
            images=plan.images,
            only_with_masks=plan.only_with_masks,
            batch_size=plan.batch_size,
            keep_maps=plan.keep_maps,
            seed=self.seed,
            classifier_options=plan.classifier_options,
            speed=self.settings["speed"],
            device=device,
            loaded=self.model,
        )
        if resumed and run.summary.is_file():
            self._require_scored_images(run, evaluation.selection)
        return evaluation

    def _continued(self, run: Run) -> dict[str, Explainer]:
        """Refuse a run with other settings, and return the rows with the defaults that they had."""
        if "evaluation" not in read_config(run.config):
            raise InputError(f"{run.folder} is not a run of evaluate. Give another folder.")
        before, now = self.planned.spec_of(run), self.planned.spec
        for name in _fixed(before.differences(now)):
            # The module compares the classifier itself, whichever file it comes from.
            if not name.startswith("evaluation.classifier"):
                raise InputError(
                    f"{run.folder} was started with {describe_change(before, name, now)}. A "
                    "resumed evaluation can gain explainers, metrics and images; for other "
                    "changes, start a new run."
                )
        rows = with_controls(self.explainers, self.seed, run)
        stored = with_added_options(run.read_protocol()) if run.protocol.exists() else {}
        typed = map(str, self.settings["evaluation"]["explainers"])
        entries = dict(zip(self.explainers, typed, strict=True))
        with allowing_unused():
            for title in rows.keys() & stored.get("explainers", ()):
                row = stored["explainers"][title]
                rows[title] = as_first_scored(rows[title], row, entries.get(title, ""))
        return rows

    def _require_scored_images(self, run: Run, selection: Selection) -> None:
        """Refuse to drop images from a run's tables, unless the user has asked for fewer."""
        names = self.planned.spec_of(run).differences(self.planned.spec)
        if any(name.rpartition(".")[2] in _COUNTS for name in names):
            return
        if gone := dropped_images(run, selection):
            raise InputError(
                f"{len(gone)} of the images that {run.folder} scored, such as {min(gone)}, are no "
                f"longer in the {selection.split} split: files have changed, or copies of training "
                "images were found. The run stays as it is. For today's images, start a new one."
            )


class RunFiles(Callback):
    """Writes the files that make an evaluation's folder a whole run: config, start and summary."""

    def __init__(self, planned: PlannedRun, run: Run, resumed: bool) -> None:
        self.planned, self.run, self.resumed = planned, run, resumed

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Begin a new run, which needs its config before the module writes its protocol."""
        if trainer.is_global_zero and not self.resumed:
            self._write_start(pl_module)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Go on with an unfinished run, now that the module has accepted it."""
        if trainer.is_global_zero and self.resumed and not self.run.summary.is_file():
            self._write_start(pl_module)

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Finish the run. One that was finished before has stayed as it was until now."""
        if trainer.is_global_zero:
            if self.resumed:
                self._write_start(pl_module)
            facts = {"method": "Evaluation", "data": pl_module.selection.data.describe()}
            self.planned.finish(self.run, trainer, pl_module.means, **facts)

    def _write_start(self, evaluation: Evaluation) -> None:
        self.planned.write_start(self.run, evaluation.selection.data.describe()["digest"])


def can_grow_into(planned: PlannedRun, run: Run) -> bool:
    """Return whether a run scored this classifier on these images, or on fewer or more of them."""
    names = planned.spec_of(run).differences(planned.spec)
    return not _fixed(names) and (DATA not in names or "data.limit" in names)


def dropped_images(run: Run, selection: Selection) -> set[str]:
    """Return the ids that a run's tables have, and a selection lacks."""
    return run.scored_images() - set(map(printable, selection.positions))


def _fixed(differences: list[str]) -> list[str]:
    """Return those of the differences that are settings which a resumed run may not change."""
    is_row = (name for name in differences if name.startswith(SOURCE) and name != SOURCE + NETWORK)
    others = {DATA, *is_row}
    settings = (name for name in differences if name not in others)
    return [name for name in settings if name.rpartition(".")[2] not in _ADJUSTABLE]
