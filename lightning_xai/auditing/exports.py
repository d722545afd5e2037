"""An audit's tables, and the crops of its findings."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from lightning_xai.auditing.findings import Finding
from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.mistakes import Mistake
from lightning_xai.auditing.predictions import Predictions
from lightning_xai.core.files import atomic_write
from lightning_xai.data import ImageDataModule
from lightning_xai.evaluation import predictions as evaluated
from lightning_xai.evaluation.targets import TargetChoice
from lightning_xai.results.run import Record

#: The most crops that are stored of one finding.
PATCHES = 64
#: The numbers of channels that a PNG file holds as a picture.
PICTURE_CHANNELS = (1, 3)

_REGION_COLUMNS = ("finding", "class", "kind", "id", "label", "left", "top", "right", "bottom")


def predictions_table(
    predictions: Predictions,
    data: ImageDataModule,
    outputs: list[tuple[int, ...]],
    mistakes: Sequence[Mistake],
) -> pd.DataFrame:
    """Return the table of an evaluation's predictions.csv, and whether each label is in doubt.

    Args:
        predictions: Those of the audit.
        data: Its images.
        outputs: For each of the data's classes, the model's outputs, if it has any.
        mistakes: From ``find_mistakes``.
    """
    task, labels = predictions.task, data.catalogue().labels[predictions.catalogue_rows]
    kind = evaluated.Predictions if task == "multiclass" else evaluated.RowPredictions
    choice = TargetChoice("predicted", outputs, False, 0.0, task, task)
    table = kind(choice, data.class_names, predictions.output_names.__getitem__)
    columns = [own[0] for own in predictions.outputs]
    for row, image in enumerate(predictions.ids):
        record: Record = {
            "label": labels[row, None],
            "prediction": predictions.top[row],
            "confidence": predictions.top_probabilities[row],
        }
        if task != "multiclass":
            logits = np.zeros(len(predictions.output_names), np.float32)
            logits[columns] = predictions.logits[row]
            values = logits if task == "regression" else np.exp(-np.logaddexp(0, -logits))
            record |= {"logits": logits, "outputs": values}
        table.add(image, record)
    doubted = np.zeros(len(predictions), int)
    doubted[[one.row for one in mistakes if one.may_be_mislabelled]] = 1
    return table.tables()["predictions.csv"].assign(may_be_mislabelled=doubted)


def regions_table(findings: Sequence[Finding], labels: Mapping[str, str]) -> pd.DataFrame:
    """Return a row for each flagged finding and each image that has it, given labels by id."""
    rows = [
        (place, finding.class_name, finding.kind, image, labels[image], *box)
        for place, finding in enumerate(findings, 1)
        if finding.flagged
        for image, box in finding.regions.items()
    ]
    return pd.DataFrame(rows, columns=_REGION_COLUMNS)


def has_place(finding: Finding) -> bool:
    """Return whether a finding is a part of an image, and not a cue of the whole."""
    return finding.kind in ("mark", "concept")


def crops(finding: Finding, images: AuditImages, count: int) -> list[Image.Image]:
    """Return up to ``count`` of its regions, the best first, as they are in the model's input."""
    if images.dataset.channels not in PICTURE_CHANNELS:
        return []
    rows, size = {image: row for row, image in enumerate(images.ids)}, images.transform.size
    known = dict.fromkeys([*finding.examples, *finding.regions])
    found = []
    for image in islice(filter(finding.regions.__contains__, known), count):
        seen = np.reshape(images.in_picture(rows[image], (0, 0, 1, 1)), (2, 2))
        corners = (np.reshape(finding.regions[image], (2, 2)) - seen[0]) / (seen[1] - seen[0])
        (left, top), (right, bottom) = np.rint(corners.clip(0, 1) * size).astype(int)
        if left < right and top < bottom:
            pixels = images.read([rows[image]])[0][0, :, top:bottom, left:right]
            levels = (pixels * 255).round().byte().permute(1, 2, 0).squeeze(2)
            found.append(Image.fromarray(levels.numpy()))
    return found


def write_patches(
    folder: Path,
    findings: Sequence[Finding],
    images: AuditImages,
    of_baseline: Mapping[int, list[Image.Image]],
) -> None:
    """Write the crops of each flagged finding that has a place, in a folder of its number."""
    for place, finding in enumerate(findings, 1):
        if finding.flagged and has_place(finding):
            earlier = of_baseline.get(finding.in_baseline or 0)
            for number, crop in enumerate(earlier or crops(finding, images, PATCHES)):
                with atomic_write(folder / str(place) / f"{number:02d}.png") as stream:
                    crop.save(stream, "png")
