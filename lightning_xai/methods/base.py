"""What every trained method shares: its checkpoint, and its place in the suite."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from lightning_xai.core import (
    Attribution,
    Batch,
    CheckpointError,
    Classifier,
    InputError,
    Task,
    derive_seed,
)
from lightning_xai.core.errors import counted
from lightning_xai.core.history import History, read_history, stored_history
from lightning_xai.core.tasks import TASK_WORDS
from lightning_xai.core.unused import allowing_unused
from lightning_xai.data.base import ImageDataModule
from lightning_xai.methods.channels_last import safe_convolutions
from lightning_xai.methods.checkpoints import (
    FORMAT_VERSION,
    HEADER,
    checked,
    checkpoint_file,
    read_checkpoint,
)
from lightning_xai.methods.class_paths import class_path, loaded_subclass
from lightning_xai.methods.untrusted import untrusted
from lightning_xai.results.migrations import unrecorded_run


@dataclass(frozen=True)
class Outcome:
    """What an evaluation step found for a batch.

    Attributes:
        probabilities: (B, C), or the values that a regression predicts.
        attribution: The method's own maps, if it has any.
        scores: For each explainer and metric, a (B,) score that is NaN where it does not apply.
    """

    probabilities: Tensor
    attribution: Attribution | None = None
    scores: dict[tuple[str, str], Tensor] = field(default_factory=dict)

    def to(self, device: torch.device | str) -> "Outcome":
        """Return it on a device, as ``Trainer.predict`` asks of what it returns."""
        scores = {key: values.to(device) for key, values in self.scores.items()}
        maps = self.attribution and self.attribution.to(device)
        return Outcome(self.probabilities.to(device), maps, scores)


class Method(LightningModule):
    """A trained method. Its checkpoint holds plain settings and tensors, and loads by itself.

    Attributes:
        monitor: The metric that picks the best checkpoint, and ``"max"`` or ``"min"``.
        earlier_stage: The argument that names the stage trained before this one, if any.
        earlier_method: The method of that stage.
        weight_arguments: Other arguments that name a file of weights, on which a run depends.
        adjustable: The settings that can be changed once it is trained.
        model: The classifier that the method trains or explains.
        caveat: Why these weights cannot be trusted, such as a training that did not converge.
    """

    monitor: tuple[str, str]
    earlier_stage: ClassVar[str | None] = None
    earlier_method: ClassVar[type["Method"]]
    weight_arguments: ClassVar[tuple[str, ...]] = ()
    adjustable: ClassVar[tuple[str, ...]] = ()

    model: Classifier
    caveat: str | None = None

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, C) logits for (B, channels, H, W) images in [0, 1]."""
        with safe_convolutions(images.device):
            return self.model(images)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Backpropagate. Checkpointed layers run again here, and must do so as they did before."""
        # Started from a tensor, the backward pass would run outside the context.
        start = get_gradient_edge(loss)
        with safe_convolutions(loss.device):
            torch.autograd.backward(start, *args, **kwargs)

    @classmethod
    def stage_source(cls, source: str | Path) -> str:
        """Return the name under which a run stores its earlier stage: its checkpoint's path."""
        return str(checkpoint_file(source).resolve())

    def settings(self) -> dict[str, Any]:
        """Return the plain values from which :meth:`from_settings` builds this module again."""
        return dict(self.hparams)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """Build the module with random weights."""
        return cls(**settings)

    @classmethod
    def restore(cls, checkpoint: dict[str, Any], source: str | Path, **overrides: Any) -> Self:
        """Return the module in a checkpoint that was read from ``source``, in eval mode."""
        header = checkpoint[HEADER]
        method = loaded_subclass(header["method"], Method)
        if not issubclass(method, cls):
            raise CheckpointError(_other_method(source, header["method"], cls))
        if method is not cls:
            return method.restore(checkpoint, source, **overrides)
        limited = untrusted(header["settings"], checkpoint["state_dict"], source)
        try:
            with torch.random.fork_rng(devices=[]), allowing_unused(), limited:
                module = cls.from_settings(header["settings"] | overrides)
        except InputError:
            raise
        except Exception as error:  # Settings of the wrong types can fail in any way.
            raise CheckpointError(
                f"The settings in {source} do not describe a {header['method']} ({error}). If a "
                "newer release wrote it, upgrade lightning_xai."
            ) from error
        module.check_weights(checkpoint["state_dict"], source)
        module.load_weights(checkpoint)
        module._take_history(checkpoint, source)
        return module.eval()

    def load_weights(self, checkpoint: dict[str, Any]) -> None:
        """Take a checkpoint's weights, and its caveat on them."""
        self.load_state_dict(checkpoint["state_dict"])
        self.caveat = self.stored_caveat(checkpoint)

    def stored_caveat(self, checkpoint: dict[str, Any]) -> str | None:
        """Return what a checkpoint says against its own weights."""
        return str(checkpoint[HEADER].get("caveat") or "") or None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | Path,
        map_location: str | torch.device | None = None,
        *,
        weights_only: bool | None = None,
        strict: bool | None = None,
        **overrides: Any,
    ) -> Self:
        """Load a checkpoint or run folder, in eval mode, without running any code from it.

        Args:
            checkpoint_path: A local file, a finished run's folder, or an export's folder or Hub id.
            map_location: The device; the CPU by default.
            weights_only: Accepted as in Lightning. Loading is always of this kind.
            strict: Accepted as in Lightning. Loading is always strict.
            **overrides: Settings that replace the stored ones.
        """
        module = cls.restore(read_checkpoint(checkpoint_path), checkpoint_path, **overrides)
        return module.to(map_location or "cpu")

    def check_continues(self, checkpoint: dict[str, Any], source: str | Path) -> None:
        """Refuse the checkpoint of another method or architecture."""
        method = checked(checkpoint, source)[HEADER]["method"]
        if method != class_path(type(self)):
            raise CheckpointError(_other_method(source, method, type(self)))
        self.check_weights(checkpoint["state_dict"], source)

    def check_weights(self, weights: dict[str, Any], source: str | Path) -> None:
        """Refuse weights that are not exactly this module's, in name and shape."""
        ours = {name: tuple(tensor.shape) for name, tensor in self.state_dict().items()}
        theirs = {name: tuple(getattr(tensor, "shape", ())) for name, tensor in weights.items()}
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise CheckpointError(
                    f"The weights in {source} do not fit these settings: {name} is "
                    f"{theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here. "
                    "Use the config.yaml of the run that wrote them. If this is an export, copy "
                    "the whole of it again."
                )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the format's version and what builds the module, unless a step has spoiled it."""
        self.require_finite(
            torch.stack([p.detach().float().sum() for p in self.parameters()]).sum()
        )
        checkpoint[HEADER] = {
            "format_version": FORMAT_VERSION,
            "method": class_path(type(self)),
            "settings": self.settings(),
            "caveat": self.caveat,
            "history": stored_history(self.model.history),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Refuse a checkpoint that the trainer is about to load, if it is not this module's."""
        self.check_continues(checkpoint, self.trainer.ckpt_path or "The checkpoint")
        self.caveat = self.stored_caveat(checkpoint)
        self._take_history(checkpoint, self.trainer.ckpt_path or "The checkpoint")
        self._share_history()

    def setup(self, stage: str) -> None:
        """Check the data, and keep the images that it was trained on out of validation and test."""
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, ImageDataModule):
            self.check_data(data)
        self._share_history()

    def check_data(self, data: ImageDataModule) -> None:
        """Refuse data whose images or labels are of another kind than the model's."""
        name = type(self).__name__
        if data.channels != self.model.channels:
            raise InputError(
                f"{name} takes images of {counted(self.model.channels, 'channel')}, and those of "
                f"{type(data).__name__} have {data.channels}. Give both the same channels."
            )
        if self.model.stated_task is None and data.task != "multiclass":
            raise InputError(
                f"{type(data).__name__} is {TASK_WORDS[data.task]} data, and the classifier of "
                f"{name} does not state its task. Give it one: task={data.task!r} for "
                "load_classifier, or in classifier_options."
            )

    def on_fit_start(self) -> None:
        """Note the data's splits, and leave eval mode, in which a loaded module would train."""
        data = getattr(self.trainer, "datamodule", None)
        if data is not None and hasattr(data, "history_after_training"):
            self.model.history = data.history_after_training()
        self.train()

    def _share_history(self) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if data is not None and hasattr(data, "history_after_training"):
            data.follow(self.model.history)

    def _take_history(self, checkpoint: dict[str, Any], source: str | Path) -> None:
        if "history" in checkpoint[HEADER]:
            self.model.history = history_of(checkpoint, source)
        elif (run := unrecorded_run(source)) not in self.model.history:
            self.model.history += (run,)

    def on_train_epoch_start(self) -> None:
        """Reseed, so that a resumed run draws what the whole run would, and ranks differ."""
        seed = os.environ.get("PL_GLOBAL_SEED")
        if seed is not None:
            torch.manual_seed(derive_seed(seed, self.current_epoch, self.global_rank))

    def test_step(self, batch: Batch, batch_idx: int) -> Any:
        """Score a batch as validation does."""
        return self.validation_step(batch, batch_idx)

    def on_test_epoch_start(self) -> None:
        """Start as validation does."""
        self.on_validation_epoch_start()

    def planned_steps(self, optional: bool = True) -> int:
        """Return how many steps the schedule spans. If ``optional``, it could be made constant."""
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            other = ", or use --model.schedule constant" if optional else ""
            raise InputError(
                "A cosine schedule needs to know when training ends. Set --trainer.max_epochs "
                f"above 0{other}."
            )
        return int(steps)

    def log_means(self, stage: str, means: Mapping[str, Any], shown: Collection[str] = ()) -> None:
        """Log an epoch's results as ``stage/name``, with those in ``shown`` on the progress bar."""
        # Metrics sum over processes themselves, so all of them log the same numbers.
        for name, mean in means.items():
            value = mean.float() if isinstance(mean, Tensor) else mean
            self.log(f"{stage}/{name}", value, prog_bar=name in shown, sync_dist=True)

    def require_finite(self, loss: Tensor) -> Tensor:
        """Return the loss, or stop the run before it can spoil a checkpoint."""
        if not loss.isfinite():
            raise InputError(
                f"The loss is {float(loss.detach())} at step {self.global_step}, so training has "
                "stopped; the checkpoints so far are kept. Lower --model.lr, or set "
                "--trainer.gradient_clip_val."
            )
        return loss


class SelfExplaining(Method, ABC):
    """A method that makes maps of its own.

    Attributes:
        class_specific: Whether the maps depend on the target.
        signed: Whether they can be negative.
        ranks_only: Whether only their order has a meaning, and not their sign.
    """

    class_specific: ClassVar[bool]
    signed: ClassVar[bool]
    ranks_only: ClassVar[bool] = False

    @abstractmethod
    def attribute(self, images: Tensor, targets: Tensor) -> Tensor:
        """Return maps as ``Explainer.attribute`` does."""

    def require_effect(self, changes: dict[str, Any], scored: bool) -> None:
        """Refuse changes to a trained module's settings that would do nothing.

        Args:
            changes: The new values, which it already has.
            scored: Whether it may validate or test itself, and not only make maps.
        """


def top_outputs(outputs: Tensor, task: Task) -> Tensor:
    """Return the (B, 1) outputs whose maps a run stores: the highest, or a regression's first."""
    top = outputs.argmax(1, keepdim=True)
    return torch.zeros_like(top) if task == "regression" else top


def history_of(checkpoint: dict[str, Any], source: str | Path) -> History:
    """Return what the weights in a checkpoint were trained on."""
    header = checkpoint[HEADER]
    if "history" in header:
        return read_history(header["history"], source)
    return (unrecorded_run(source),)


def _other_method(source: str | Path, found: str, wanted: type) -> str:
    return (
        f"{source} is a checkpoint of {found}, and one of {wanted.__name__} is needed here. Give "
        f"the checkpoint or folder of a run of {wanted.__name__}."
    )
