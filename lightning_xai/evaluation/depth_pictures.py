"""Pictures of the same images' DiffMask at each depth, as training goes on."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_xai.core import Batch
from lightning_xai.evaluation.publishing import publish_picture
from lightning_xai.methods import DiffMask
from lightning_xai.results import Run
from lightning_xai.viz import depth_sheet


class DepthPictures(Callback):
    """Draws the masks of fixed images after each validation, and for the tested weights.

    Args:
        run: Where the pictures go.
        batch: The images, such as a data module's ``preview``.
    """

    def __init__(self, run: Run, batch: Batch) -> None:
        self.run = run
        self.images = batch.images

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``depths_step_<n>.png``. A long epoch may have several validations."""
        if not trainer.sanity_checking:
            self._draw(trainer, pl_module, f"depths_step_{trainer.global_step:06d}")

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``depths.png``."""
        self._draw(trainer, pl_module, "depths")

    def _draw(self, trainer: Trainer, module: LightningModule, name: str) -> None:
        if trainer.is_global_zero and isinstance(module, DiffMask):
            images = self.images.to(module.device, module.model.dtype)
            sheet = depth_sheet(self.images, module.depth_maps(module.model, images))
            publish_picture(trainer, self.run, "depths", name, sheet)
