"""The threshold curves of a tested IA or EA."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_xai.core import Batch
from lightning_xai.evaluation.publishing import publish_picture, wandb_loggers
from lightning_xai.metrics import ThresholdCurves
from lightning_xai.results import Run
from lightning_xai.viz import threshold_figure


class CurveLog(Callback):
    """Measures ``ThresholdCurves`` on the test set, and writes them as a table and a figure.

    Args:
        run: Where they go.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.curves = ThresholdCurves()

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start afresh."""
        self.curves.to(pl_module.device).reset()

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Batch, *_: Any, **__: Any
    ) -> None:
        """Add the batch, at the precision at which it was tested."""
        with trainer.precision_plugin.forward_context():
            self.curves.update(pl_module, batch.images, batch.labels)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write ``curves.csv`` and ``figures/curves.png``, and log both to W&B."""
        curves = {name: values.tolist() for name, values in self.curves.compute().items()}
        if not trainer.is_global_zero:
            return
        self.run.write_table("curves.csv", curves)
        publish_picture(trainer, self.run, "test/curves_figure", "curves", threshold_figure(curves))
        for logger in wandb_loggers(trainer):
            rows = [list(row) for row in zip(*curves.values(), strict=True)]
            logger.log_table("test/curves", list(curves), rows, step=trainer.global_step)
