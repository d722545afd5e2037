"""Pictures of the same images' importance, as training goes on."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_xai.core import Batch
from lightning_xai.evaluation.publishing import publish_picture
from lightning_xai.methods.importance.base import ImportanceMethod
from lightning_xai.results import Run
from lightning_xai.viz import importance_sheet


class ImportancePictures(Callback):
    """Draws the importance of fixed images after each validation, and for the tested weights.

    Args:
        run: Where the pictures go.
        batch: The images, such as a data module's ``preview``.
    """

    def __init__(self, run: Run, batch: Batch) -> None:
        self.run = run
        self.batch = batch

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``importance_epoch_<n>.png``."""
        if not trainer.sanity_checking:
            self._draw(trainer, pl_module, f"importance_epoch_{trainer.current_epoch:03d}")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``importance.png``."""
        self._draw(trainer, pl_module, "importance")

    @torch.no_grad()
    def _draw(self, trainer: Trainer, module: LightningModule, name: str) -> None:
        if not trainer.is_global_zero or not isinstance(module, ImportanceMethod):
            return
        images, labels, _, _, masks = self.batch
        maps = module.attribute(images.to(module.device, module.model.dtype), labels[:, None])
        sheet = importance_sheet(images, maps[:, 0], None if masks is None else masks.any(1))
        publish_picture(trainer, self.run, "importance", name, sheet)
