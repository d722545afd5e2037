"""Sending an epoch's picture to the loggers that show pictures, or else to a folder."""

import csv
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_xai.core import Attribution, Explainer, InputError
from lightning_xai.core.files import atomic_write
from lightning_xai.results.escaping import as_text
from lightning_xai.results.run import printable
from lightning_xai.viz.overlays import as_picture, outlined, overlay
from lightning_xai.viz.sheets import contact_sheet, marked, with_caveats

_TILE, _LINE, _LETTERS, _MOST_COLUMNS = 160, 16, 24, 8
_COLUMNS = ("stage", "epoch", "step", "method", "metric", "value")


def draw_sheet(
    images: Tensor,
    masks: Tensor | None,
    captions: Sequence[Sequence[str]],
    maps: Mapping[str, Attribution],
    explainers: Mapping[str, Explainer],
) -> Image.Image:
    """Draw a column for each image, under its lines of caption, and a row for each method."""
    scale = _TILE / max(images.shape[2:])
    size = (max(round(images.shape[3] * scale), 1), max(round(images.shape[2] * scale), 1))
    pictures = [as_picture(image).resize(size) for image in images]
    rows = {"image": pictures}
    if masks is not None:
        rows["image"] = [outlined(p, m.numpy()) for p, m in zip(pictures, masks, strict=True)]
    caveats = {name: explainer.caveat for name, explainer in explainers.items()}
    for name, one in maps.items():
        pairs = zip(pictures, one.values[:, 0], strict=True)
        title = marked(printable(name), caveats[name])
        rows[title] = [overlay(*pair, explainers[name].diverging) for pair in pairs]
    blocks = []
    for start in range(0, len(images), _MOST_COLUMNS):
        shown = slice(start, start + _MOST_COLUMNS)
        block = contact_sheet({name: [*map(_tile, row[shown])] for name, row in rows.items()})
        blocks.append(_captioned(block, captions[shown]))
    sheet = Image.new("RGB", (blocks[0].width, len(blocks) * blocks[0].height), "white")
    for at, block in enumerate(blocks):
        sheet.paste(block, (0, at * block.height))
    return with_caveats(sheet, [f"{name}: {text}" for name, text in caveats.items() if text])


def _tile(picture: Image.Image) -> Image.Image:
    """Widen a tall picture, so that its caption fits."""
    tile = Image.new("RGB", (_TILE, picture.height), "white")
    tile.paste(picture, ((_TILE - picture.width) // 2, 0))
    return tile


def _captioned(block: Image.Image, captions: Sequence[Sequence[str]]) -> Image.Image:
    top = _LINE * max(map(len, captions)) + _LINE // 2
    sheet = Image.new("RGB", (block.width, block.height + top), "white")
    sheet.paste(block, (0, top))
    draw, font, pitch = ImageDraw.Draw(sheet), ImageFont.load_default(13), _TILE + 4
    for column, lines in enumerate(captions, -len(captions)):
        for at, line in enumerate(lines):
            text = (
                textwrap.wrap(printable(line), _LETTERS, max_lines=1, placeholder="...") or [""]
            )[0]
            place = (block.width + (column + 0.5) * pitch, (at + 1) * _LINE)
            draw.text(place, text, "black", font, "mm")
    return sheet


def log_sheet(trainer: Trainer, key: str, sheet: Image.Image) -> None:
    """Give the picture to each W&B and TensorBoard logger."""
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            caption = f"epoch {trainer.current_epoch}"
            logger.log_image(key, [sheet], step=trainer.global_step, caption=[caption])
        elif isinstance(logger, TensorBoardLogger):
            pixels = np.asarray(sheet)
            logger.experiment.add_image(key, pixels, trainer.global_step, dataformats="HWC")


def default_folder(trainer: Trainer, name: str) -> Path | None:
    """Return a folder beside the first logger's files, unless some logger shows pictures."""
    if any(isinstance(one, WandbLogger | TensorBoardLogger) for one in trainer.loggers):
        return None
    # Trainer.log_dir would wait for the other processes.
    own = trainer.logger and (trainer.logger.log_dir or trainer.logger.save_dir)
    parent = str(own or trainer.default_root_dir)
    if "://" in parent:
        raise InputError(
            f"The logs go to {parent}, and pictures only to a local folder. Give ExplanationLogger "
            "a folder."
        )
    return Path(parent, name)


def _is_superseded(row: list[str], stage: str, epoch: int) -> bool:
    ours = len(row) == len(_COLUMNS) and row[0] == stage and row[1].isdecimal()
    return ours and (stage != "fit" or int(row[1]) >= epoch)


def write_files(
    folder: Path,
    trainer: Trainer,
    stage: str,
    sheet: Image.Image,
    scores: Mapping[tuple[str, str], float],
) -> None:
    """Write the picture, and put the scores in scores.csv in place of any that they supersede."""
    epoch = trainer.current_epoch
    name = f"epoch_{epoch:03d}" if stage == "fit" else stage
    with atomic_write(folder / f"{name}.png") as stream:
        sheet.save(stream, "png", compress_level=2)
    if not scores:
        return
    table, rows = folder / "scores.csv", []
    if table.is_file():
        # A file that was edited must not stop a training, so its rows are kept as they are.
        earlier = list(csv.reader(io.StringIO(table.read_text("utf-8", errors="replace"))))[1:]
        rows = [row for row in earlier if row and not _is_superseded(row, stage, epoch)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_COLUMNS, *rows])
    for names, value in scores.items():
        writer.writerow([stage, epoch, trainer.global_step, *map(as_text, names), value])
    with atomic_write(table) as stream:
        stream.write(text.getvalue().encode(errors="replace"))
