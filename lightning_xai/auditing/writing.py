"""The last stage of an audit: from its stored steps to a verdict, and its files."""

import json
from typing import Any

import numpy as np

from lightning_xai.auditing import exports
from lightning_xai.auditing.budget import left_out, ranked_classes
from lightning_xai.auditing.changes import compare, is_found
from lightning_xai.auditing.findings import Finding
from lightning_xai.auditing.folder import CONTENTS, PAGE, PATCHES, PREDICTIONS, REGIONS, strict
from lightning_xai.auditing.giveaways import check_data
from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.mistake_maps import read_maps
from lightning_xai.auditing.mistakes import find_mistakes
from lightning_xai.auditing.module import AuditWork
from lightning_xai.auditing.page import write_page
from lightning_xai.auditing.predictions import Predictions
from lightning_xai.auditing.result import Audit
from lightning_xai.auditing.verdict import judge
from lightning_xai.core.errors import counted
from lightning_xai.core.files import atomic_write
from lightning_xai.data import ImageDataModule
from lightning_xai.evaluation.protocol import data_name
from lightning_xai.results.escaping import as_text
from lightning_xai.results.run import FORMAT_VERSION

_FROM_TRAINING = (
    "These images are a share of the data's training images. If the model was trained on them, its "
    "scores here are too high. Give images that it has never seen."
)


def write_results(
    work: AuditWork,
    data: ImageDataModule,
    described: dict[str, Any],
    methods_hash: str,
    baseline: Audit | None,
) -> AuditImages:
    """Judge every class that the folder holds, write all the results, and return their images.

    Args:
        work: It is done. Without methods, no page is written.
        data: Its images.
        described: The ``model`` and the ``settings`` of audit.json.
        methods_hash: Names the stored maps.
        baseline: An earlier audit to compare with.
    """
    folder, predictions = work.folder, work.predictions()
    images = predictions.images(work.predictor.dataset)
    labels = sorted(folder.audited() & {*range(len(images.class_names))})
    audits = list(map(folder.read_class, labels))
    for retest in work.retests:
        own, stored = audits[labels.index(retest.label)].findings, folder.read_step(retest.step)
        if stored and not is_found(retest.earlier, own):
            own.append(Finding.from_stored(stored))
    verdict, performance = judge(audits), find_mistakes(predictions)
    findings, checks = verdict.findings, check_data(data, predictions, images, work.seed)
    table = exports.predictions_table(
        predictions, data, work.predictor.outputs, performance.mistakes
    )
    headline, tested = verdict.headline, [one.class_name for one in audits if one.complete]
    if 0 < len(tested) < (classes := len(images.class_names) + len(predictions.lacking)):
        headline += f" Of the data's {classes:,} classes, {classes - len(tested):,} went untested."
    if predictions.task == "multiclass" and (lost := sum(predictions.lacking.values())):
        headline += f" Left out, since the model lacks their class: {counted(lost, 'image')}."
    ranked = ranked_classes(predictions, folder.screened())
    not_tested = [*left_out(predictions, ranked, labels), *verdict.not_tested, *checks.not_tested]
    if not described["model"]["trained_here"] and _are_training_images(data, predictions):
        not_tested.insert(0, _FROM_TRAINING)
    maps, weights = folder.maps(methods_hash), described["model"]["weights"]
    contents = {
        "format_version": FORMAT_VERSION,
        "verdict": verdict.verdict,
        "headline": headline,
        "tested": verdict.tested,
        "not_tested": not_tested,
        **({"changes": compare(baseline, weights, table, findings, tested)} if baseline else {}),
        "model": described["model"],
        "data": _described_data(data, predictions),
        "settings": described["settings"] | {"classes": tested, "methods": list(work.methods)},
        "findings": [finding.stored() for finding in findings],
        "mistakes": [mistake.id for mistake in performance.mistakes],
        "performance": performance.stored(),
        "giveaways": checks.stored(),
        "maps": folder.read_step(maps.folder.name) if work.methods else None,
    }
    contents = strict(contents)
    regions = exports.regions_table(findings, dict(zip(table.id, table.label_name, strict=True)))

    def maps_of(row: int) -> dict[int, dict[str, np.ndarray]] | None:
        return read_maps(maps, predictions.ids[row]) or None

    with folder.replacing() as draft:
        draft.write_table(PREDICTIONS, table.map(as_text))
        draft.write_table(REGIONS, regions.map(as_text))
        retested = {retest.place: retest.crops for retest in work.retests}
        exports.write_patches(draft.folder / PATCHES, findings, images, retested)
        if work.methods:
            write_page(draft.folder / PAGE, contents, predictions, images, maps_of)
        for finding in contents["findings"]:
            del finding["trials"]
        with atomic_write(draft.folder / CONTENTS) as stream:
            stream.write(json.dumps(contents, indent=1, allow_nan=False).encode() + b"\n")
    return images


def _are_training_images(data: ImageDataModule, predictions: Predictions) -> bool:
    partition = data.partition()
    listed = partition.catalogue.given.get("train", ())
    return not partition.is_whole and predictions.catalogue_rows[0] in listed


def _described_data(data: ImageDataModule, predictions: Predictions) -> dict[str, Any]:
    return {
        "name": data_name(data),
        "images": len(predictions),
        **data.view,
        "channels": data.channels,
        "classes": predictions.class_names,
        "unreadable": predictions.unreadable,
        "lacking": predictions.lacking,
    }
