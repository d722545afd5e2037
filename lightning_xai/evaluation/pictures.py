"""Pictures of the same images' maps, as training goes on."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image
from torch import Tensor

from lightning_xai.core import Batch, InputError
from lightning_xai.evaluation.publishing import publish_picture
from lightning_xai.methods import AHA, DiffMask
from lightning_xai.methods.importance.base import ImportanceMethod
from lightning_xai.results import Run
from lightning_xai.viz import as_picture, contact_sheet, depth_sheet, importance_sheet, overlay
from lightning_xai.viz.sheets import with_caveats

_TILE = (160, 160)


class Pictures(Callback, ABC):
    """Draws fixed images after each validation, and as ``<name>.png`` for the tested weights.

    Args:
        run: Where the pictures go.
        batch: The images, such as a data module's ``preview``.

    Attributes:
        name: Of the files, and in W&B.
        method: The kind of module that it draws.
    """

    name: ClassVar[str]
    method: ClassVar[type]

    def __init__(self, run: Run, batch: Batch) -> None:
        self.run = run
        self.batch = batch

    @abstractmethod
    def sheet(self, module: Any, images: Tensor) -> Image.Image:
        """Draw the module's maps of the batch's images, which are on its device."""

    def moment(self, trainer: Trainer) -> str:
        """Name a validation. A long epoch may have several."""
        return f"step_{trainer.global_step:06d}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse a module that it cannot draw."""
        if not isinstance(pl_module, self.method):
            raise InputError(
                f"{type(self).__name__} draws the maps of {self.method.__name__}, and this module "
                f"is a {type(pl_module).__name__}. Leave the callback out. To draw a classifier's "
                "maps, use an explainer and lightning_xai.viz.overlay, or 'lightning_xai explain'."
            )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``<name>_<moment>.png``, once the module has judged its weights."""
        if not trainer.sanity_checking:
            self._draw(trainer, pl_module, f"{self.name}_{self.moment(trainer)}")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``<name>.png``."""
        self._draw(trainer, pl_module, self.name)

    @torch.no_grad()
    def _draw(self, trainer: Trainer, module: Any, file: str) -> None:
        if not trainer.is_global_zero:
            return
        images = self.batch.images.to(module.device, module.model.dtype)
        sheet = with_caveats(self.sheet(module, images), [module.caveat] * bool(module.caveat))
        publish_picture(trainer, self.run, self.name, file, sheet)


class ImportancePictures(Pictures):
    """The importance of IA, EA or PA, above the true masks."""

    name = "importance"
    method = ImportanceMethod

    def sheet(self, module: ImportanceMethod, images: Tensor) -> Image.Image:
        """Draw a column for each image."""
        maps, masks = module.attribute(images, self.batch.labels[:, None]), self.batch.masks
        return importance_sheet(images, maps[:, 0], None if masks is None else masks.any(1))

    def moment(self, trainer: Trainer) -> str:
        """Name the epoch."""
        return f"epoch_{trainer.current_epoch:03d}"


class DepthPictures(Pictures):
    """DiffMask's mask at each depth."""

    name = "depths"
    method = DiffMask

    def sheet(self, module: DiffMask, images: Tensor) -> Image.Image:
        """Draw a row for each image."""
        return depth_sheet(images, module.depth_maps(module.model, images))


class ClassPictures(Pictures):
    """AHA's unrefined maps of the top two classes."""

    name = "maps"
    method = AHA

    def sheet(self, module: AHA, images: Tensor) -> Image.Image:
        """Draw a column for each image."""
        targets = module(images).topk(2).indices
        maps = module.network(module.model, module.backbone, images, targets).maps
        pictures = [as_picture(image).resize(_TILE) for image in images]
        rows = {"image": pictures}
        for title, column in zip(("prediction", "runner-up"), maps.unbind(1), strict=True):
            pairs = zip(pictures, column, strict=True)
            rows[title] = [overlay(picture, values, module.signed) for picture, values in pairs]
        return contact_sheet(rows)
