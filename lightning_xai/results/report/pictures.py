"""The pictures of a report's page, as data URLs: charts, mean maps and examples."""

import base64
import math
from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
from PIL import Image, ImageOps

from lightning_xai.results.escaping import embedded
from lightning_xai.results.report.evaluations import EvaluationGroup
from lightning_xai.results.report.runs import EvaluationRun
from lightning_xai.viz.charts import Chart, line_chart
from lightning_xai.viz.overlays import blank_picture, boxed, outlined, overlay, share_picture

_SIDE = 192


#: A picture's name, a remark on it, and the picture.
Tile = tuple[str, str, str]


class Example(NamedTuple):
    """One image with its maps, and its rows of the run's targets and, if it is one, mistakes."""

    id: str
    target: pd.Series
    mistake: pd.Series | None
    tiles: list[Tile]


def drawn(chart: Chart) -> str:
    """Return a chart as SVG."""
    return "data:image/svg+xml;base64," + base64.b64encode(line_chart(chart)).decode()


def mean_tiles(group: EvaluationGroup) -> list[Tile]:
    """Return an image with the hotspot boxed, the mean mask, and each method's mean map."""
    found, run = group.localisation, group.runs[0]
    tiles, grid = [], found.mean_mask.shape
    if found.agreeing and run.examples.keys:
        picture = outlined(_picture(run, 0), run.examples.masks[0])
        picture = boxed(picture, found.agreeing[0].box, grid)
        tiles.append(("An image", "with the box", embedded(picture)))
    if found.mean_mask.any():
        picture = share_picture(found.mean_mask, _SIDE)
        tiles.append(("The object", "mean mask", embedded(picture)))
    for row, mean_map in found.mean_maps.items():
        picture, remark = share_picture(mean_map, _SIDE), ""
        if spot := found.hotspots.get(row):
            picture, remark = boxed(picture, spot.box, grid), f"{spot.share:.0%} in the box"
        tiles.append((row.caption, remark, embedded(picture)))
    return tiles


def examples(group: EvaluationGroup) -> Iterator[tuple[EvaluationRun, *tuple[list[Example], ...]]]:
    """Yield the first run of each method, with its own mistakes, worst maps and typical maps."""
    labels: dict[EvaluationRun, dict[str, str]] = {}
    for row in group.table.rows:
        for run, name in group.explained(row)[:1]:
            if not row.control and name in run.examples.maps:
                labels.setdefault(run, {})[name] = row.caption
    for run, names in labels.items():
        cases = [_example(run, names, at) for at in range(len(run.examples.keys))]
        first, worst = run.examples.mistakes, run.examples.worst
        # Examples that were chosen by their maps alone may hold some of the mistakes.
        wrong = {case.id: case for case in cases[: first or None] if case.mistake is not None}
        order = () if run.mistakes is None else run.mistakes.index
        if cases:
            mistakes = [wrong[image] for image in order if image in wrong]
            yield run, mistakes, cases[first:][:worst], cases[first + worst :]


def _picture(run: EvaluationRun, at: int) -> Image.Image:
    return ImageOps.contain(Image.fromarray(run.examples.images[at]), (_SIDE, _SIDE))


def _example(run: EvaluationRun, labels: dict[str, str], at: int) -> Example:
    stored, picture = run.examples, _picture(run, at)
    image, target = stored.keys[at]
    scores = run.scores.loc[run.weights, image, target].to_dict()
    tiles = [("Image", "", embedded(outlined(picture, stored.masks[at])))]
    for name, label in labels.items():
        score, values = scores.get((name, stored.ranked_by), math.nan), stored.maps[name][at]
        shown = overlay(picture, values, run.explainers[name].signed)
        # A map that was never made is stored as zeros, and has no score.
        if not values.any() and all(math.isnan(scores[name, metric]) for metric in run.metrics):
            shown = blank_picture(picture.size, "not explained")
        tiles.append((label, "" if math.isnan(score) else f"{score:.3f}", embedded(shown)))
    wrong = run.mistakes
    mistake = wrong.loc[image] if wrong is not None and image in wrong.index else None
    return Example(image, run.targets.loc[run.weights, image, target], mistake, tiles)
