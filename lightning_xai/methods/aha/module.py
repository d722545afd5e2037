"""Training AHA, and explaining with it."""

from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, MetricCollection

from lightning_xai.core import Attribution, Batch, Classifier, InputError, require_positive
from lightning_xai.core.checks import check_images
from lightning_xai.core.errors import check_choice, require_valid
from lightning_xai.core.references import Reference
from lightning_xai.core.runner import ModelRunner, frozen_eval
from lightning_xai.core.tasks import CLASSIFICATION, require_task
from lightning_xai.core.unused import refuse_unused
from lightning_xai.methods.aha.loss import SoftCurves, check_grid, peak_penalty, with_second_class
from lightning_xai.methods.aha.network import Decoded, Evidence, ExplainerNetwork
from lightning_xai.methods.aha.refinement import Refinement, Steps
from lightning_xai.methods.base import Outcome
from lightning_xai.methods.optimizers import warm_cosine
from lightning_xai.methods.posthoc import PostHoc
from lightning_xai.methods.supervised import MeanScore
from lightning_xai.methods.untrusted import any_size
from lightning_xai.metrics import Deletion, Insertion
from lightning_xai.models.tracing.feature_pyramid import load_backbone

TrainingTarget = Literal["predicted", "label", "both"]

_MOST_STAGES = 4


class AHA(PostHoc):
    """Learns to rank pixels, so that deleting the first lowers a class and inserting raises it.

    "Learn to Rank: Visual Attribution by Learning Importance Ranking". The loss is the deletion
    area + (1 − the insertion area) + a penalty on peaks, through a Gumbel-Sinkhorn sort. Validation
    and test score the hard metrics. The defaults depart from the authors' so as to learn from few
    images; ``paper/imagenet_aha.yaml`` has their settings.

    Args:
        classifier: The model to explain: a timm name, a Hugging Face ViT, a run folder, a
            checkpoint or a module, which is copied. On the command line, also a config.
        backbone: A pretrained network whose features are decoded, such as
            ``facebook/dinov2-small``. By default, the classifier's own features are.
        backbone_size: The side of the images that it sees; by default ``image_size``.
        width: Channels of the decoder's fusion.
        evidence_stages: How many of the classifier's last stages, up to 4, give the decoder maps of
            gradient times features. The backward pass ends at the earliest; 0 needs none.
        class_embedding: Learn an embedding for each class. It needs many images of each.
        score_scale: Multiplies the decoder's output. The sort is sharp only for large scores.
        target: The class that is trained on: ``predicted`` or ``label``. With ``both``, the map
            of the prediction also serves the label, or the runner-up if the prediction is right.
            A multi-label classifier takes only ``predicted``, which is its most probable label.
        grid_sizes: The fewest and the most cells along a side, of the grid drawn at each step.
        shift_grid: Shift it by up to half a cell.
        references: What may stand in for removed pixels; one is drawn at each step.
        points: The fractions at which each curve is read, at a classifier pass each.
        stratified: Draw them, one from each equal interval. Otherwise they are evenly spaced from
            0 to 1.
        temperatures: The sort's τ at the first and the last step; it falls in a line.
        noise: The scale of its Gumbel noise.
        sinkhorn_rounds: Its normalisations of rows and columns.
        warm_start: Start those from the hard sort's solution.
        peak_weight: The weight of the penalty on pixels that exceed their surroundings.
        chunk_size: The most masked images in one pass through the classifier.
        lr: The peak learning rate of AdamW, which a warm-up reaches and a cosine leaves.
        weight_decay: Decoupled weight decay.
        metric_reference: The reference of the hard metrics, in validation and in refinement.
        metric_points: The points of their curves.
        refine_steps: Gradient steps on each map when it is explained, tested or predicted. With
            ``auto``, each map takes rounds of ten steps until a round no longer improves it.
        refine_lr: Their size, as a share of the pixels that a typical pixel overtakes.
        refine_points: The fractions at which each of them reads each curve.
        evidence: The map that training starts from, and learns to correct. ``gradient`` starts
            from Grad-CAM, and fits any network. ``fused`` starts from Fused CAM, for a CNN, and
            ``libra`` from Libra FullGrad+, for a vision transformer. None costs another pass.

    Example:
        >>> import timm
        >>> module = AHA(timm.create_model("test_resnet"), image_size=32, width=8)
        >>> module.attribute(torch.rand(1, 3, 32, 32), torch.tensor([[3, 5]])).shape
        torch.Size([1, 2, 32, 32])
    """

    monitor = ("val/insertion_minus_deletion", "max")
    adjustable = (
        "refine_steps",
        "refine_lr",
        "refine_points",
        "metric_reference",
        "metric_points",
        "chunk_size",
    )
    class_specific = True
    signed = True
    ranks_only = True

    backbone: Classifier | None

    def __init__(
        self,
        classifier: str | Path | nn.Module,
        backbone: str | None = None,
        backbone_size: int | None = None,
        width: int = 32,
        evidence_stages: int = 4,
        class_embedding: bool = False,
        score_scale: float = 11.0,
        target: TrainingTarget = "predicted",
        grid_sizes: tuple[int, int] = (7, 28),
        shift_grid: bool = True,
        references: tuple[Reference, ...] = ("black", "imagenet_mean", "blur"),
        points: int = 3,
        stratified: bool = True,
        temperatures: tuple[float, float] = (1.0, 0.3),
        noise: float = 1.0,
        sinkhorn_rounds: int = 30,
        warm_start: bool = True,
        peak_weight: float = 0.0025,
        chunk_size: int = 16,
        lr: float = 2e-3,
        weight_decay: float = 1e-3,
        metric_reference: Reference = "imagenet_mean",
        metric_points: int = 21,
        refine_steps: Steps = 0,
        refine_lr: float = 0.04,
        refine_points: int = 2,
        evidence: Evidence = "gradient",
        **options: Any,
    ) -> None:
        super().__init__(classifier, **options)
        _check(self.hparams)
        remedy = "Use a method such as ig or occlusion."
        require_task(
            self.model.task, CLASSIFICATION, "AHA, which learns from probabilities,", remedy
        )
        if target != "predicted":
            subject = f"AHA's target {target!r}, one class for each image,"
            require_task(self.model.task, ["multiclass"], subject, "Give 'predicted'.")
        self.curves = SoftCurves(**{f.name: self.hparams[f.name] for f in fields(SoftCurves)})
        hard: dict[str, Any] = {"reference": metric_reference, "points": metric_points}
        self.hard_curves = {
            "deletion": Deletion(**hard, chunk_size=chunk_size),
            "insertion": Insertion(**hard, chunk_size=chunk_size),
        }
        self.eval_metrics = MetricCollection(
            {name: MeanScore() for name in self.hard_curves}, compute_groups=False
        )
        self.refinement = Refinement(
            refine_steps, refine_lr, refine_points, metric_reference, metric_points, chunk_size
        )
        self.require_effect(dict(self.hparams), scored=True)
        self.backbone = None
        if size := self.model.image_size:
            check_grid(grid_sizes[1], size)
            if backbone is not None:
                self.hparams["backbone"] = self.stage_source(backbone)
                with any_size():
                    self.hold("backbone", load_backbone(backbone, backbone_size or max(size)))
        self.network = ExplainerNetwork(
            self.model,
            self.backbone,
            width,
            evidence_stages,
            class_embedding,
            score_scale,
            evidence,
        )
        means: dict[str, Any] = {
            name: MeanMetric(nan_strategy="disable") for name in ("loss", "deletion", "insertion")
        }
        self.train_metrics = MetricCollection(means, compute_groups=False)
        self._steps = 1

    def explain(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, H, W) maps, refined by ``refine_steps``. Zero is a map's mean."""
        return self._decoded(model, images, targets, refined=True).maps

    def require_effect(self, changes: dict[str, Any], scored: bool) -> None:
        """Refuse the settings of refinement, unless there is any."""
        idle = ["refine_lr", "refine_points"]
        if not scored:
            idle += ["metric_reference", "metric_points"]
        if not self.refinement.steps:
            given = {name: changes[name] for name in idle if name in changes}
            refuse_unused(AHA, "while refine_steps is 0", **given)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss."""
        labelled = self.hparams["target"] == "label"
        targets = batch.labels[:, None] if labelled else None
        maps, classes, logits = self.network(self.model, self.backbone, batch.images, targets)
        maps = maps[:, 0]
        if self.hparams["target"] == "both":
            assert logits is not None
            classes = with_second_class(logits, batch.labels)
        deletion, insertion = self.curves(self.model, batch.images, maps, classes, self.temperature)
        losses = deletion + (1 - insertion) + self.hparams["peak_weight"] * peak_penalty(maps)
        loss = self.require_finite(losses.mean())
        for name, values in (("loss", losses), ("deletion", deletion), ("insertion", insertion)):
            self.train_metrics[name].update(values.detach())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> Outcome:  # type: ignore[override]
        """Score the predicted class's map by hard deletion and insertion."""
        check_images(batch.images, channels=self.model.channels)
        with ModelRunner(self.model) as runner:
            outcome = self._outcome(batch.images, refined=self.trainer.state.fn != "fit")
            assert outcome.attribution is not None
            maps, scores = outcome.attribution, outcome.scores
            for tensor in (batch.images, maps.values, maps.targets):
                runner.adopt(tensor)
            for name, metric in self.hard_curves.items():
                scores["aha", name] = metric.scores(self.model, batch.images, maps).values[:, 0]
                self.eval_metrics[name].update(scores["aha", name])
        difference = scores["aha", "insertion"] - scores["aha", "deletion"]
        scores["aha", "insertion_minus_deletion"] = difference
        return outcome

    def predict_step(self, batch: Batch, batch_idx: int) -> Outcome:
        """Return the classifier's predictions, and their maps."""
        return self._outcome(batch.images, refined=True)

    @property
    def temperature(self) -> float:
        """The sort's τ at this step."""
        first, last = self.hparams["temperatures"]
        return first + (last - first) * min(self.global_step / max(self._steps - 1, 1), 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Return the decoder's optimiser, once it is known that training can go ahead."""
        if self.hparams["target"] != "predicted":
            task = getattr(getattr(self.trainer, "datamodule", None), "task", "multiclass")
            if task != "multiclass":
                raise InputError(
                    f"AHA's target is {self.hparams['target']!r}, and these images have no single "
                    "class. Give 'predicted'."
                )
            self.require_same_classes()
        self._steps = self.planned_steps(optional=False)
        return torch.optim.AdamW(self.parameters())

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Set the rate from the step alone, so that a resumed run follows its own settings."""
        rate = self.hparams["lr"] * warm_cosine(self.global_step, self._steps)
        for group in self.trainer.optimizers[0].param_groups:
            group.update(lr=rate, weight_decay=self.hparams["weight_decay"])

    def on_train_epoch_end(self) -> None:
        """Log the means of the loss and of the soft areas."""
        if self.train_metrics["loss"].update_called:
            self.log_means("train", self.train_metrics.compute())
        self.train_metrics.reset()

    def on_validation_epoch_start(self) -> None:
        """Start afresh, with states that are not left from an earlier call's inference mode."""
        self.eval_metrics.reset()

    def on_validation_epoch_end(self) -> None:
        """Log the hard metrics."""
        self._log_hard("val")

    def on_test_epoch_end(self) -> None:
        """Log the hard metrics."""
        self._log_hard("test")

    def _decoded(
        self, model: Classifier, images: Tensor, targets: Tensor | None, refined: bool
    ) -> Decoded:
        with frozen_eval(model) as ready:
            images = images.detach().to(ready.dtype, copy=True)
            with torch.no_grad():
                found = self.network(ready, self.backbone, images, targets)
            if not refined:
                return found
            return found._replace(maps=self.refinement(ready, images, found.maps, found.targets))

    def _outcome(self, images: Tensor, refined: bool) -> Outcome:
        maps, targets, logits = self._decoded(self.model, images, None, refined)
        assert logits is not None
        return Outcome(self.model.predictions(logits), Attribution(maps, targets, self.signed))

    def _log_hard(self, stage: str) -> None:
        values = self.eval_metrics.compute()
        values["insertion_minus_deletion"] = values["insertion"] - values["deletion"]
        self.log_means(stage, values, ["insertion_minus_deletion"] if stage == "val" else [])


def _check(settings: Any) -> None:
    require_positive(**{name: settings[name] for name in ("width", "score_scale", "lr")})
    check_choice("target", settings["target"], get_args(TrainingTarget))
    check_choice("evidence", settings["evidence"], get_args(Evidence))
    if not settings["evidence_stages"]:
        refuse_unused(AHA, "while evidence_stages is 0", evidence=settings["evidence"])
    rules = (
        ("temperatures", lambda x: len(x) == 2 and min(x) > 0, "two numbers above 0"),
        ("backbone_size", lambda x: x is None or x > 0, "a number above 0, or null"),
        ("backbone_size", lambda x: x is None or settings["backbone"], "it only with a backbone"),
        ("width", lambda x: isinstance(x, int), "a whole number"),
        ("grid_sizes", lambda x: isinstance(x, tuple | list), "the fewest and the most cells"),
        ("metric_points", lambda x: x >= 2, "2 or more"),
        ("peak_weight", lambda x: x >= 0, "0 or more"),
        ("weight_decay", lambda x: x >= 0, "0 or more"),
    )
    for name, valid, wanted in rules:
        require_valid((name, settings[name], valid(settings[name]), wanted))
    if (stages := settings["evidence_stages"]) > _MOST_STAGES:
        cause = f"above {_MOST_STAGES}, the most stages that are read"
        refuse_unused(AHA, cause, evidence_stages=stages)
