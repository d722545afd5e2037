"""Pictures of the same images' maps for two classes, as training goes on."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_xai.core import Batch
from lightning_xai.evaluation.publishing import publish_picture
from lightning_xai.methods import AHA
from lightning_xai.results import Run
from lightning_xai.viz import as_picture, contact_sheet, overlay

_TILE = (160, 160)


class ClassPictures(Callback):
    """Draws AHA's unrefined maps of the top two classes, after each validation and the test.

    Args:
        run: Where the pictures go.
        batch: The images, such as a data module's ``preview``.
    """

    def __init__(self, run: Run, batch: Batch) -> None:
        self.run = run
        self.images = batch.images

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``maps_step_<n>.png``. A long epoch may have several validations."""
        if not trainer.sanity_checking:
            self._draw(trainer, pl_module, f"maps_step_{trainer.global_step:06d}")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``maps.png``."""
        self._draw(trainer, pl_module, "maps")

    @torch.no_grad()
    def _draw(self, trainer: Trainer, module: LightningModule, name: str) -> None:
        if not trainer.is_global_zero or not isinstance(module, AHA):
            return
        images = self.images.to(module.device, module.model.dtype)
        targets = module(images).topk(2).indices
        maps = module.network(module.model, module.backbone, images, targets).maps
        pictures = [as_picture(image).resize(_TILE) for image in self.images]
        rows = {"image": pictures}
        for title, column in zip(("prediction", "runner-up"), maps.unbind(1), strict=True):
            pairs = zip(pictures, column, strict=True)
            rows[title] = [overlay(picture, values, module.signed) for picture, values in pairs]
        publish_picture(trainer, self.run, "maps", name, contact_sheet(rows))
