"""A plain classifier: the model to explain, and the baseline of the self-explaining ones."""

import json
import os
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor

from lightning_xai.core import Batch, InputError, derive_seed
from lightning_xai.core.cells import cell_indices, grid_shape
from lightning_xai.core.errors import check_choice, check_int, counted, require_valid
from lightning_xai.core.hardware import to_device
from lightning_xai.core.unused import refuse_unused
from lightning_xai.methods.base import Outcome
from lightning_xai.methods.channels_last import run_channels_last
from lightning_xai.methods.checkpoints import HEADER
from lightning_xai.methods.mitigation import Mitigation
from lightning_xai.methods.starting_weights import copy_weights, load_start
from lightning_xai.methods.supervised import Supervised
from lightning_xai.methods.untrusted import building_from_file
from lightning_xai.models.loading.hub import find_published, head_parameters

_DEFAULT_ARCHITECTURE = "resnet18"


class Classification(Supervised):
    """Trains or fine-tunes any timm model.

    Args:
        architecture: A timm name such as ``resnet50.a1_in1k``, or a Hugging Face ViT or DINOv2.
        pretrained: Whether to start from its published weights.
        architecture_options: Plain values for timm's constructor, such as ``drop_path_rate``.
        finetune: ``full``, or ``head`` to keep all else fixed, BatchNorm statistics included.
        start_from: A trained model to go on from, with a new optimiser and schedule: a run or a
            checkpoint of this class, a file of weights for ``architecture``, or a published
            model's name. It keeps those of its outputs that the data has classes for, and
            takes the place of ``pretrained``.
        start_options: ``class_names``, ``mean``, ``std`` or ``use_ema``, as ``load_classifier``
            takes them for that model.
        mitigate: The folder of an audit. While fitting, what it flagged is given to training and
            validation images of every class, as :class:`Mitigation` describes.
        mitigate_share: The share of those images that get each finding.
        delete_cell: The side of a grid. Half of the training images get the mean colour in one
            random cell, so that ``SingleDeletion`` with that grid shows the model nothing new.

    Example:
        >>> import torch
        >>> module = Classification("test_resnet", num_classes=3, image_size=32).eval()
        >>> module(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        architecture: str = _DEFAULT_ARCHITECTURE,
        pretrained: bool = False,
        architecture_options: dict[str, Any] | None = None,
        finetune: Literal["full", "head"] = "full",
        start_from: str | Path | None = None,
        start_options: dict[str, Any] | None = None,
        mitigate: str | Path | None = None,
        mitigate_share: float = 0.8,
        delete_cell: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_choice("finetune", finetune, ("full", "head"))
        is_share = 0 < mitigate_share <= 1
        require_valid(("mitigate_share", mitigate_share, is_share, "a share above 0, up to 1"))
        if start_from is None:
            refuse_unused(Classification, "without start_from", start_options=start_options)
        if mitigate is None:
            refuse_unused(Classification, "without mitigate", mitigate_share=mitigate_share)
        if delete_cell is not None:
            check_int("delete_cell", delete_cell, 2)
        self._grid = delete_cell
        self._audit = None if mitigate is None else str(Path(mitigate).expanduser().absolute())
        self._share = mitigate_share
        self._mitigation: Mitigation | None = None
        self._audit_contents: object = None
        # A checkpoint has the weights, and needs the audit only if it is trained further.
        if not building_from_file():
            self._read_audit()
        if start_from is None or building_from_file():
            self.adopt(self.create_backbone(architecture, pretrained, architecture_options))
        else:
            self._start(start_from, architecture, architecture_options or {}, start_options or {})
        # A checkpoint holds only plain values, and these may be or hold paths.
        given = {"start_from": start_from, "start_options": start_options, "mitigate": self._audit}
        plain = json.loads(json.dumps(given, default=str))
        self.hparams.update({name: v for name, v in plain.items() if name in self.hparams})
        self.finetune = finetune
        if finetune == "head":
            self.model.requires_grad_(False)
            for parameter in head_parameters(self.model):
                parameter.requires_grad_(True)

    def forward(self, images: Tensor) -> Tensor:
        """Return (B, C) logits for (B, channels, H, W) images in [0, 1]."""
        return run_channels_last(self.model, images)

    def train(self, mode: bool = True) -> Self:
        """Set the mode; a network whose head alone is trained stays in eval mode."""
        super().train(mode)
        if self.finetune == "head":
            self.model.eval()
        return self

    def setup(self, stage: str) -> None:
        """Also read the audit again, for a run that is resumed."""
        super().setup(stage)
        if stage == "fit" and self._mitigation is None:
            self._read_audit()

    def on_train_start(self) -> None:
        """Also say what it is trained against."""
        super().on_train_start()
        if self._mitigation is not None:
            findings = "; ".join(self._mitigation.findings)
            self.print(f"Images of every class get what {self._audit} has flagged: {findings}.")

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the loss."""
        changed = self._without_a_cell(self._mitigated(batch, self.current_epoch))
        return super().training_step(changed, batch_idx)

    def validation_step(self, batch: Batch, batch_idx: int) -> Outcome:  # type: ignore[override]
        """Add a batch to the metrics."""
        # On plain validation images, the best checkpoint would be the one that kept the shortcut.
        return super().validation_step(self._mitigated(batch, "val"), batch_idx)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Also store a hash of the audit's cues, but none of its pixels."""
        super().on_save_checkpoint(checkpoint)
        if self._audit_contents is not None:
            checkpoint[HEADER]["audit"] = self._audit_contents

    @classmethod
    def restore(cls, checkpoint: dict[str, Any], source: str | Path, **overrides: Any) -> Self:
        """Also recall which cues it was trained against."""
        module = super().restore(checkpoint, source, **overrides)
        if "mitigate" not in overrides:
            module._audit_contents = checkpoint[HEADER].get("audit")
        return module

    def _mitigated(self, batch: Batch, epoch: int | str) -> Batch:
        """While fitting, give out the audit's cues by the seed, the epoch and each image's id."""
        if self._mitigation is None or self.trainer.state.fn != "fit":
            return batch
        seeds = _seeds(batch, "mitigate", epoch)
        masks = None if batch.masks is None else batch.masks.any(1)
        return batch._replace(images=self._mitigation(batch.images, masks, seeds))

    def _without_a_cell(self, batch: Batch) -> Batch:
        if self._grid is None:
            return batch
        images, seeds = batch.images, _seeds(batch, "delete", self.current_epoch)
        shape = grid_shape(self._grid, images)
        # Half of these numbers are those of no cell.
        cells = to_device([seed % (2 * shape[0] * shape[1]) for seed in seeds], images.device)
        deleted = cell_indices(shape, images) == cells.view(-1, 1, 1, 1)
        return batch._replace(images=torch.where(deleted, self.model.mean.to(images), images))

    def _read_audit(self) -> None:
        if self._audit is None:
            return
        mitigation = Mitigation(self._audit, self._share)
        if mitigation.channels != self.channels:
            raise InputError(
                f"The audit in {self._audit} is of images with "
                f"{counted(mitigation.channels, 'channel')}, and these have {self.channels}. Give "
                "an audit of a model for these images."
            )
        if self._audit_contents not in (None, mitigation.contents):
            raise InputError(
                f"The audit in {self._audit} has changed since this training began. Restore it, or "
                "start a new run."
            )
        self._mitigation, self._audit_contents = mitigation, mitigation.contents

    def _start(
        self, source: str | Path, architecture: str, shape: dict[str, Any], options: dict[str, Any]
    ) -> None:
        start, blueprint = load_start(source, architecture, self.image_size, options)
        if blueprint is not None:
            is_own = architecture in (_DEFAULT_ARCHITECTURE, blueprint.architecture)
            if not is_own and find_published(architecture).architecture != blueprint.architecture:
                raise InputError(
                    f"architecture is {architecture}, and start_from is a {blueprint.architecture}."
                    " Leave architecture out."
                )
            architecture, shape = blueprint.architecture, blueprint.options | shape
        self.adopt(self.create_backbone(architecture, False, shape))
        copy_weights(start, self.model, self.hparams["class_names"], source)


def _seeds(batch: Batch, *parts: int | str) -> list[int]:
    """Return a seed for each image, from the run's seed, these parts and the image's id."""
    seed = os.environ.get("PL_GLOBAL_SEED", "0")
    return [derive_seed(seed, *parts, image) for image in batch.ids]
