"""Training a model on the labels of its images: classes, sets of labels or quantities."""

import math
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import MeanMetric, Metric, MetricCollection

from lightning_xai.core import (
    Batch,
    CheckpointError,
    Classifier,
    DataError,
    InputError,
    Task,
    require_positive,
)
from lightning_xai.core.errors import check_choice, counted, require_valid
from lightning_xai.core.tasks import TASK_WORDS, TASKS
from lightning_xai.core.unused import refuse_unused
from lightning_xai.data.base import ImageDataModule
from lightning_xai.methods.base import Method, Outcome
from lightning_xai.methods.channels_last import safe_convolutions
from lightning_xai.methods.checkpoints import HEADER, checked
from lightning_xai.methods.optimizers import Muon, muon_groups, warm_cosine
from lightning_xai.methods.output_scale import add_output_scale, all_labels, output_scales
from lightning_xai.methods.untrusted import building_from_file
from lightning_xai.metrics import ImageMean
from lightning_xai.metrics.task_scores import TaskScores, has_both_values
from lightning_xai.models.loading.building import registered_config
from lightning_xai.models.loading.hub import create_classifier
from lightning_xai.results.migrations import view_of_checkpoint

_MOST_CHANNELS = 4096
_ON_THE_BAR = ("accuracy", "auroc", "mae", "rmse")


class MeanScore(ImageMean):
    """The mean of scores that are already computed, and NaN where they do not apply."""

    def update(self, scores: Tensor) -> None:
        """Add those that apply."""
        self.add(scores)


class Supervised(Method):
    """Learns the labels, and keeps the checkpoint that is best on validation.

    A multiclass model minimises cross-entropy, and is judged by accuracy. A multi-label one
    minimises binary cross-entropy, and is judged by the mean AUROC of its labels. A regression
    minimises the squared error of its targets, each divided by its standard deviation in the
    training split. It is judged by RMSE, or by that loss if it has several outputs. Its outputs
    are in the labels' own units.

    Args:
        num_classes: How many classes, labels or quantities there are. The command line takes it
            from the data.
        image_size: The side of the images, in pixels. The command line takes it from the data.
        class_names: A name for each class. The command line takes them from the data.
        crop_fraction: The centre crop at test time. The command line takes it from the data.
        lr: The learning rate, or its peak.
        weight_decay: Decoupled weight decay.
        optimizer: ``adamw``, or ``muon``, which trains small CNNs in fewer epochs.
        schedule: ``constant``, or ``cosine`` after a warm-up over a tenth of the steps.
        label_smoothing: The share of each label that is spread over all classes in training. A
            multi-label model spreads it over present and absent.
        task: ``multiclass``, ``multilabel`` or ``regression``. The command line takes it from the
            data.
        channels: Of the images. The command line takes them from the data.
    """

    monitor = ("val/accuracy", "max")

    def __init__(
        self,
        num_classes: int,
        image_size: int = 224,
        class_names: list[str] | None = None,
        crop_fraction: float = 1.0,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        optimizer: Literal["adamw", "muon"] = "adamw",
        schedule: Literal["constant", "cosine"] = "constant",
        label_smoothing: float = 0.0,
        task: Task = "multiclass",
        channels: int = 3,
    ) -> None:
        super().__init__()
        # An earlier stage is a path or a module; its settings are stored in its place.
        self.save_hyperparameters(ignore=self.earlier_stage, logger=False)
        require_positive(image_size=image_size, lr=lr)
        check_choice("task", task, TASKS)
        valid = type(channels) is int and 1 <= channels <= _MOST_CHANNELS
        require_valid(("channels", channels, valid, f"a whole number from 1 to {_MOST_CHANNELS}"))
        fewest = 2 if task == "multiclass" else 1
        if num_classes < fewest or (class_names is not None and len(class_names) != num_classes):
            raise InputError(
                f"num_classes is {num_classes}. Give {'two' if fewest == 2 else 'one'} or more, "
                "and as many as the class names."
            )
        if not (weight_decay >= 0 and 0 <= label_smoothing < 1):
            raise InputError(
                f"Got weight_decay {weight_decay} and label_smoothing {label_smoothing}. Neither "
                "can be negative, and label_smoothing must be under 1."
            )
        check_choice("optimizer", optimizer, ("adamw", "muon"))
        check_choice("schedule", schedule, ("constant", "cosine"))
        if task == "regression":
            refuse_unused(Supervised, "in a regression", label_smoothing=label_smoothing)
        self.num_classes = num_classes
        self.image_size = image_size
        self.task = task
        self.channels = channels
        if self.monitor == Supervised.monitor and task == "multilabel":
            self.monitor = ("val/auroc", "max")
        elif self.monitor == Supervised.monitor and task == "regression":
            # Only the loss weighs quantities in different units alike.
            self.monitor = ("val/rmse" if num_classes == 1 else "val/loss", "min")
        self._decays: list[float] = []
        self.train_metrics = self._metrics()
        self.eval_metrics = self._metrics()

    def create_backbone(
        self, architecture: str, pretrained: bool, options: dict[str, Any] | None
    ) -> Classifier:
        """Build a network, and name it in timm's own terms in the settings."""
        if building_from_file():  # The weights are in the file, so nothing may be downloaded.
            registered_config(architecture)
            self.hparams["pretrained"] = pretrained = False
        model, blueprint = create_classifier(
            architecture,
            num_classes=self.num_classes,
            image_size=self.image_size,
            pretrained=pretrained,
            options=options,
            channels=self.channels,
        )
        self.hparams["architecture"] = blueprint.architecture
        self.hparams["architecture_options"] = blueprint.options
        return model

    def adopt(self, model: Classifier) -> None:
        """Make this the classifier that is trained, and give it the data's task and sizes."""
        if model.channels != self.channels:
            raise InputError(
                f"{type(self).__name__} was given {counted(self.channels, 'channel')}, and its "
                f"Classifier has a mean for {model.channels}. Build it for self.channels."
            )
        model.class_names, model.stated_task = self._names(), self.task
        if self.task == "regression":
            add_output_scale(model, self.num_classes)
        model.image_size = (self.image_size, self.image_size)
        model.crop_fraction = self.hparams["crop_fraction"]
        model.interpolation, model.trained_here = "bilinear", True
        self.model = model

    def check_data(self, data: ImageDataModule) -> None:
        """Also refuse data of another task."""
        super().check_data(data)
        name, given = type(self).__name__, type(data).__name__
        if data.task != self.task:
            raise InputError(
                f"This {name} is a {TASK_WORDS[self.task]} model, and {given} is "
                f"{TASK_WORDS[data.task]} data. Give the model task={data.task!r}, or the data "
                f"task={self.task!r}."
            )
        if self.task != "multiclass" and data.num_classes != self.num_classes:
            raise InputError(
                f"This {name} has {counted(self.num_classes, 'output')}, and the labels of {given} "
                f"have {counted(data.num_classes, 'column')}. Give num_classes={data.num_classes}."
            )

    def _check_order(self, data: ImageDataModule) -> None:
        """Refuse data that has one of the model's classes in another place."""
        ours = self.hparams["class_names"] or ()
        places = {name: at for at, name in enumerate(ours)}
        for at, name in enumerate(data.class_names):
            if name in places and name not in ours[at : at + 1]:
                raise InputError(
                    f"{name!r} is output {places[name]} of this {type(self).__name__}, and label "
                    f"{at} of {type(data).__name__}. Give data with the model's classes in their "
                    "order, as keep_labels does for a table's columns. Or use evaluate, which "
                    "pairs them by name."
                )

    def setup(self, stage: str) -> None:
        """Also refuse what would leave the scores without a meaning."""
        super().setup(stage)
        trainer, data = self.trainer, getattr(self.trainer, "datamodule", None)
        if self.task == "regression" and trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"precision is {trainer.precision}, which would round a regression's labels and "
                "outputs. Give bf16-mixed, 16-mixed or 32-true."
            )
        if stage != "predict" and isinstance(data, ImageDataModule):
            self._check_order(data)
        judged = self.task == "multilabel" and stage == "fit" and trainer.limit_val_batches != 0
        if judged and isinstance(data, ImageDataModule):
            labels = all_labels(data.dataset("val"))
            if not has_both_values(labels).any():
                raise DataError(
                    f"No label is both present and absent among the {len(labels):,} validation "
                    "images, so AUROC cannot choose the best checkpoint. Add validation images."
                )

    def on_train_batch_start(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """Refuse a first batch of another kind, which a loader cannot tell beforehand."""
        if batch_idx or not isinstance(batch, Batch):
            return
        name, labels = type(self).__name__, batch.labels
        if batch.images.shape[1] != self.channels:
            raise InputError(
                f"{name} takes images of {counted(self.channels, 'channel')}, and got a batch of "
                f"shape {tuple(batch.images.shape)}. Give both the same channels."
            )
        if self.trainer.predicting:
            return
        row = () if self.task == "multiclass" else (self.num_classes,)
        if labels.shape[1:] != row:
            raise InputError(
                f"This {name} is a {TASK_WORDS[self.task]} model, whose labels have the shape "
                f"{(len(labels), *row)}, and got {tuple(labels.shape)}. Give it the data's task "
                "and num_classes."
            )
        if self.task == "multilabel" and ((labels < 0) | (labels > 1)).any():
            raise InputError(
                f"This {name} is a multi-label model, and got labels from {labels.min():g} to "
                f"{labels.max():g}. Give 0 or 1 for each, or build it with task='regression'."
            )

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = on_train_batch_start

    def on_fit_start(self) -> None:
        """Note how the data frames test images, so that the trained model is always shown that."""
        super().on_fit_start()
        self._take_view(getattr(getattr(self.trainer, "datamodule", None), "given_view", {}))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Also store how test images are framed."""
        super().on_save_checkpoint(checkpoint)
        checkpoint[HEADER]["view"] = {
            "resize": "crop" if self.model.crop_mode == "center" else "squash",
            "crop_fraction": self.model.crop_fraction,
            "interpolation": self.model.interpolation,
        }

    @classmethod
    def restore(cls, checkpoint: dict[str, Any], source: str | Path, **overrides: Any) -> Self:
        """Also frame test images as the run did."""
        module = super().restore(checkpoint, source, **overrides)
        if "crop_fraction" not in overrides:
            module._take_view(checkpoint[HEADER].get("view") or view_of_checkpoint(source))
        return module

    def _take_view(self, view: dict[str, Any]) -> None:
        model = self.model
        if "resize" in view:
            model.crop_mode = "squash" if view["resize"] == "squash" else "center"
        model.crop_fraction = view.get("crop_fraction", model.crop_fraction)
        model.interpolation = view.get("interpolation", model.interpolation)

    def infer(self, batch: Batch) -> tuple[Tensor, Outcome]:
        """Return the logits of a batch and all that is recorded of it, updating extra metrics."""
        logits = self(batch.images).float()
        return logits, Outcome(self.model.predictions(logits))

    def losses(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the (B,) loss of each image."""
        if self.task == "multiclass":
            return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
        labels = labels.to(logits)
        if self.task == "regression":
            return ((logits - labels) / output_scales(self.model)[0].std.flatten()).square().mean(1)
        wanted = labels * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean(1)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss."""
        with safe_convolutions(self.device):
            logits = self(batch.images).float()
        losses = self.losses(logits, batch.labels, self.hparams["label_smoothing"])
        loss = self.require_finite(losses.mean())
        self._count(self.train_metrics, logits, batch.labels, losses.detach())
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> Outcome:  # type: ignore[override]
        """Add a batch to the metrics."""
        logits, outcome = self.infer(batch)
        self._count(self.eval_metrics, logits, batch.labels, self.losses(logits, batch.labels))
        return outcome

    def predict_step(self, batch: Batch, batch_idx: int) -> Outcome:
        """Return the predictions, and the method's maps."""
        return self.infer(batch._replace(objects=None, masks=None))[1]

    def on_train_start(self) -> None:
        """Scale a new regression, and set the rates of a run that continues within an epoch."""
        if new := [scale for scale in output_scales(self.model) if not scale.fitted]:
            labels = all_labels(self.trainer.train_dataloader)
            if labels.shape[1:] == (self.num_classes,):  # Otherwise the first batch is refused.
                for scale in new:
                    scale.fit(labels)
        if (loop := self.trainer.fit_loop).restarted_mid_epoch:
            self._set_rates(loop.epoch_loop.batch_progress.current.ready)

    def on_train_epoch_start(self) -> None:
        """Set the rates."""
        super().on_train_epoch_start()
        self._set_rates(0)

    def _set_rates(self, batches_done: int) -> None:
        """Set the rate and decay from this run's settings, where a checkpoint brought its own."""
        if not self._decays:  # A subclass has configured its own optimiser.
            return
        trainer, rate = self.trainer, self.hparams["lr"]
        groups = trainer.optimizers[0].param_groups
        for config in trainer.lr_scheduler_configs:
            if isinstance(schedule := config.scheduler, LambdaLR):
                if trainer.max_steps == -1:
                    steps, done = (
                        math.ceil(batches / trainer.accumulate_grad_batches)
                        for batches in (trainer.num_training_batches, batches_done)
                    )
                    schedule.last_epoch = self.current_epoch * steps + done
                schedule.base_lrs = [rate] * len(groups)
                rate *= schedule.lr_lambdas[0](schedule.last_epoch)
        for group, decay in zip(groups, self._decays, strict=True):
            group.update(lr=rate, weight_decay=decay)

    def on_train_epoch_end(self) -> None:
        """Log the epoch's means."""
        self._log_metrics("train", self.train_metrics)

    def on_validation_epoch_start(self) -> None:
        """Forget what a prediction may have added."""
        self.eval_metrics.reset()

    def on_validation_epoch_end(self) -> None:
        """Log the epoch's means."""
        self._log_metrics("val", self.eval_metrics)

    def on_test_epoch_end(self) -> None:
        """Log the epoch's means."""
        self._log_metrics("test", self.eval_metrics)

    def check_continues(self, checkpoint: dict[str, Any], source: str | Path) -> None:
        """Also refuse a checkpoint of another task, other classes or another kind of optimiser."""
        settings = checked(checkpoint, source)[HEADER]["settings"]
        if (task := settings.get("task", "multiclass")) != self.task:
            raise CheckpointError(
                f"{source} was trained with task={task!r}, and this run has {self.task!r}. Use the "
                "data of the run that wrote it."
            )
        super().check_continues(checkpoint, source)
        stored, ours = checkpoint[HEADER]["settings"]["class_names"], self.hparams["class_names"]
        if stored and ours and stored != ours:
            raise CheckpointError(
                f"{source} was trained on other classes ({stored[0]!r}, …). Use the data of the "
                "run that wrote it."
            )
        for name in ("optimizer", "schedule"):
            if (used := checkpoint[HEADER]["settings"][name]) != self.hparams[name]:
                raise CheckpointError(
                    f"{source} was trained with another {name}. Set --model.{name} {used}."
                )

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Return the optimiser of every weight that is not frozen, and its schedule."""
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        rates = {"lr": self.hparams["lr"], "weight_decay": self.hparams["weight_decay"]}
        optimizer = (
            Muon(muon_groups(trained), **rates)
            if self.hparams["optimizer"] == "muon"
            else torch.optim.AdamW(trained, **rates)
        )
        self._decays = [group["weight_decay"] for group in optimizer.param_groups]
        if self.hparams["schedule"] == "constant":
            return optimizer
        steps = self.planned_steps()
        # A lambda, because the scheduler would put a partial's attributes in the checkpoint.
        schedule = LambdaLR(optimizer, lambda n: warm_cosine(n, steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _names(self) -> tuple[str, ...]:
        return tuple(self.hparams["class_names"] or map(str, range(self.num_classes)))

    def _metrics(self) -> MetricCollection:
        metrics: dict[str, Metric | MetricCollection] = {"loss": MeanMetric(nan_strategy="disable")}
        if self.task == "multiclass":
            metrics["accuracy"] = MeanScore()
        else:
            metrics["scores"] = TaskScores(self.task, self._names())
        return MetricCollection(metrics, compute_groups=False)

    def _count(
        self, metrics: MetricCollection, logits: Tensor, labels: Tensor, losses: Tensor
    ) -> None:
        metrics["loss"].update(losses)
        if self.task == "multiclass":
            metrics["accuracy"].update(logits.argmax(1) == labels)
        else:
            metrics["scores"].update(logits, labels)

    def _log_metrics(self, stage: str, metrics: MetricCollection) -> None:
        means: dict[str, Tensor] = {}
        for name, metric in metrics.items():
            if isinstance(metric, TaskScores) and metric.update_called:
                whole = stage != "train" and not self.trainer.sanity_checking
                metric.warn = whole and self.trainer.is_global_zero
                means |= metric.compute()
            elif metric.update_called:
                means[name] = metric.compute()
        metrics.reset()
        self.log_means(stage, {k: v for k, v in means.items() if not v.isnan()}, _ON_THE_BAR)
