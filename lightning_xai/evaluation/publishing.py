"""Sending pictures and tables to the run's folder and to W&B."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import WandbLogger
from PIL import Image

from lightning_xai.core.files import atomic_write
from lightning_xai.results import Run
from lightning_xai.viz.sheets import marked

if TYPE_CHECKING:
    import pandas as pd


def wandb_loggers(trainer: Trainer) -> list[WandbLogger]:
    """Return the trainer's W&B loggers; there are none unless the user asks."""
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]


def publish_picture(trainer: Trainer, run: Run, key: str, name: str, picture: Image.Image) -> None:
    """Save ``figures/<name>.png``, and log the picture to W&B under ``key``."""
    with atomic_write(run.figures / f"{name}.png") as stream:
        picture.save(stream, "png", compress_level=2)
    for logger in wandb_loggers(trainer):
        logger.log_image(key, [picture], step=trainer.global_step, caption=[name])


def publish_comparison(
    trainer: Trainer,
    run: Run,
    values: "pd.DataFrame",
    curves: "pd.DataFrame",
    sheet: Image.Image,
    caveats: Mapping[str, str | None],
) -> None:
    """Save the sheet of examples, and log it to W&B with the table of means and the curves.

    Args:
        trainer: Has the loggers.
        run: Where the picture goes.
        values: A row for each map, and a column for each explainer and metric.
        curves: The rows of score_curves.csv.
        sheet: The examples.
        caveats: Each explainer's.
    """
    publish_picture(trainer, run, "examples", "examples", sheet)
    for logger in wandb_loggers(trainer):
        import wandb

        table = values.agg(["mean", "std", "count"]).T.rename_axis(["explainer", "metric"])
        table = table.reset_index()
        table["caveat"] = [caveats[name] or "" for name in table["explainer"]]
        logger.experiment.summary.update({f"caveat/{k}": v for k, v in caveats.items() if v})
        logger.log_table("scores", dataframe=table, step=trainer.global_step)
        for metric, rows in curves.groupby("metric", sort=False):
            lines = dict(list(rows.groupby("explainer", sort=False)))
            xs, ys = (
                [line[axis].tolist() for line in lines.values()] for axis in ("point", "value")
            )
            names = [marked(name, caveats[name]) for name in map(str, lines)]
            chart = wandb.plot.line_series(xs, ys, names, str(metric), "point")
            logger.experiment.log({f"curves/{metric}": chart})
