"""The heatmaps of a report: single images, mistakes first, and the means over all."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from PIL import Image, ImageOps

from lightning_xai.results.pages import embedded
from lightning_xai.results.report.evaluated import Evaluated
from lightning_xai.results.report.evidence import Evidence
from lightning_xai.results.report.pooling import Pool
from lightning_xai.viz import overlay
from lightning_xai.viz.overlays import blank_picture, boxed, outlined, share_picture

_SIDE = 192


class Tile(NamedTuple):
    """A picture as a data URL, with its name and a remark."""

    name: str
    remark: str
    picture: str


class Case(NamedTuple):
    """One image: the model's mistake if any, what was explained, and the image with its maps."""

    id: str
    mistake: str
    subject: str
    tiles: list[Tile]


class Gallery(NamedTuple):
    """The examples of one run."""

    run: Evaluated
    mistakes: list[Case]
    worst: list[Case]
    typical: list[Case]


def mean_tiles(pool: Pool, evidence: Evidence) -> list[Tile]:
    """Return an image with the hotspot boxed, the mean mask, and each method's mean map."""
    tiles, grid, run = [], evidence.mean_mask.shape, pool.runs[0]
    if evidence.agreeing and run.examples.keys:
        picture = outlined(_picture(run, 0), run.examples.masks[0])
        picture = boxed(picture, evidence.hotspots[evidence.agreeing[0]].box, grid)
        tiles.append(Tile("An image", "with the box", embedded(picture)))
    if evidence.mean_mask.any():
        picture = share_picture(evidence.mean_mask, _SIDE)
        tiles.append(Tile("The object", "mean mask", embedded(picture)))
    for row, mean_map in evidence.mean_maps.items():
        picture, remark = share_picture(mean_map, _SIDE), ""
        if spot := evidence.hotspots.get(row):
            picture, remark = boxed(picture, spot.box, grid), f"{spot.share:.0%} in the box"
        tiles.append(Tile(row.caption, remark, embedded(picture)))
    return tiles


def galleries(pool: Pool) -> Iterator[Gallery]:
    """Yield the examples of the first run of each method. Each run chose its own."""
    labels: dict[Evaluated, dict[str, str]] = {}
    for row in pool.table.rows:
        for run, name in pool.explained(row)[:1]:
            if not row.control and name in run.examples.maps:
                labels.setdefault(run, {})[name] = row.caption
    for run, names in labels.items():
        cases = [_case(run, names, at) for at in range(len(run.examples.keys))]
        first, worst = run.examples.mistakes, run.examples.worst
        # Examples that were chosen by their maps alone may hold some of the mistakes.
        wrong = {case.id: case for case in cases[: first or None] if case.mistake}
        order = () if run.mistakes is None else run.mistakes.index
        if cases:
            mistakes = [wrong[image] for image in order if image in wrong]
            yield Gallery(run, mistakes, cases[first:][:worst], cases[first + worst :])


def _picture(run: Evaluated, at: int) -> Image.Image:
    return ImageOps.contain(Image.fromarray(run.examples.images[at]), (_SIDE, _SIDE))


def _case(run: Evaluated, labels: dict[str, str], at: int) -> Case:
    examples = run.examples
    key = (run.weights, *examples.keys[at])
    target, scores = run.targets.loc[key], run.scores.loc[key]
    picture = _picture(run, at)
    tiles = [Tile("Image", "", embedded(outlined(picture, examples.masks[at])))]
    for name, label in labels.items():
        score = scores.get((name, examples.ranked_by), math.nan)
        values = torch.from_numpy(examples.maps[name][at])
        drawn = overlay(picture, values, run.explainers[name].signed)
        # A map that was never made is stored as zeros, and has no score.
        if not values.any() and scores[name].isna().all():
            drawn = blank_picture(picture.size, "not explained")
        tiles.append(Tile(label, "" if math.isnan(score) else f"{score:.3f}", embedded(drawn)))
    subject = f"Explains “{target['target_name']}” ({target['probability']:.0%})"
    image, mistake = examples.keys[at][0], ""
    if run.mistakes is not None and image in run.mistakes.index:
        called, sure, truth = run.mistakes.loc[
            image, ["prediction_name", "probability", "label_name"]
        ]
        mistake = f"“{truth}” is called “{called}” ({sure:.0%})."
    elif isinstance(truth := target["label_name"], str) and truth != target["target_name"]:
        subject += f"; the label is “{truth}”"
    return Case(image, mistake, subject, tiles)
