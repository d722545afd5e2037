"""Sending a picture to the run's folder and to W&B."""

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from lightning_xai.core.files import atomic_write
from lightning_xai.results import Run


def wandb_loggers(trainer: Trainer) -> list[WandbLogger]:
    """Return the trainer's W&B loggers; there are none unless the user asks."""
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]


def publish_picture(trainer: Trainer, run: Run, key: str, name: str, picture: Image.Image) -> None:
    """Save ``figures/<name>.png``, and log the picture to W&B under ``key``."""
    with atomic_write(run.figures / f"{name}.png") as stream:
        picture.save(stream, "png")
    for logger in wandb_loggers(trainer):
        logger.log_image(key, [picture], step=trainer.global_step, caption=[name])
