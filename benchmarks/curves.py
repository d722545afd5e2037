"""Deletion and insertion: their speed, and how much of their time the model takes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from unittest import mock

import torch
from torch import Tensor

from benchmarks.agreement import agree
from benchmarks.curve_peers import AREA_LIMIT, PEERS, STEPS, faster_peer, our_metrics, rank
from benchmarks.setting import Setting
from benchmarks.table import Row, counted, speed_up, with_range, without_bfloat16
from benchmarks.timing import race, timed
from lightning_xai import Attribution, Classifier
from lightning_xai.core.hardware import has_bfloat16
from lightning_xai.core.sharing import sharing
from lightning_xai.explainers import GradCAM
from lightning_xai.metrics import Deletion, ImageMetric, Insertion

#: How far bfloat16 may move a mean score, for its target to be met.
MEAN_LIMIT = 0.005
#: How far it may move the area of one or two images, before that is an error.
BFLOAT16_LIMIT = 0.05


def deletion_and_insertion(setting: Setting) -> Iterator[Row]:
    """Both curves of Grad-CAM's maps, in float32 and then in bfloat16."""
    name, peer = faster_peer(setting)
    images, attribution = _explained(setting, setting.count(2))
    ranked = rank(setting, images, attribution.values[:, 0], attribution.targets[:, 0])
    score = partial(_mean_areas, our_metrics().values(), images, attribution)
    speeds = speeds_of(setting)
    *ours, theirs = race(
        [
            *(setting.ours(score, speed) for speed in speeds),
            partial(PEERS[name], setting.network(), ranked),
        ],
        setting.rounds(2),
    )
    work = f"Deletion and insertion, {STEPS + 1} points, {counted(len(images))}"
    difference = agree(ours[0].output, theirs.output, AREA_LIMIT)
    yield speed_up(work, peer, ours[0], theirs, 1.4, difference)
    if "fastest" not in speeds:
        yield without_bfloat16(work)
        return
    difference = agree(ours[1].output, theirs.output, BFLOAT16_LIMIT)
    row = speed_up(f"{work}, bfloat16", peer, ours[1], theirs, 4, difference)
    images, attribution = _explained(setting, setting.count(12, tiny=4))
    score = partial(_mean_areas, our_metrics().values(), images, attribution)
    exact, fastest = (setting.ours(score, speed)() for speed in speeds)
    shift = agree(fastest, exact, BFLOAT16_LIMIT)
    yield replace(
        row,
        result=f"{row.result}; means over {counted(len(images))} move by {shift:.4f}",
        target=f"{row.target}, within {MEAN_LIMIT}",
        met=row.met and shift <= MEAN_LIMIT,
    )


def model_share(setting: Setting) -> Iterator[Row]:
    """The share of the time of both curves, at their defaults, that ``Classifier.logits`` takes."""
    images, attribution = _explained(setting, setting.count(1))
    metrics = Deletion(), Insertion()
    for speed in speeds_of(setting):
        score = setting.ours(partial(_mean_areas, metrics, images, attribution), speed)
        first, _ = timed(score)
        totals, shares = [], []
        for _ in range(setting.rounds(2)):
            with _timing_passes() as passes:
                totals.append(timed(score)[0])
            shares.append(100 * sum(passes) / totals[-1])
        precision = ", bfloat16" * (speed == "fastest")
        yield Row(
            f"Share of deletion and insertion inside the model, {counted(len(images))}{precision}",
            "the limit, 100%",
            median(totals),
            result=with_range(shares, ".1f", "%"),
            target="≥ 92%",
            met=median(shares) >= 92,
            first=first,
        )


def speeds_of(setting: Setting) -> tuple[str, ...]:
    """Return ``exact``, and ``fastest`` where it is another thing."""
    return ("exact", "fastest") if has_bfloat16(setting.device) else ("exact",)


def _explained(setting: Setting, count: int) -> tuple[Tensor, Attribution]:
    images = setting.photos(count)
    return images, setting.ours(lambda model: GradCAM()(model, images))()


def _mean_areas(
    metrics: Iterable[ImageMetric], images: Tensor, attribution: Attribution, model: Classifier
) -> Tensor:
    with sharing(model):
        return torch.stack([m.scores(model, images, attribution).values.mean() for m in metrics])


@contextmanager
def _timing_passes() -> Iterator[list[float]]:
    """Yield a list that gets the seconds of each call of ``Classifier.logits``."""
    seconds: list[float] = []
    original = Classifier.logits

    def logits(*args: object, **options: object) -> Tensor:
        before = len(seconds)
        taken, output = timed(partial(original, *args, **options))
        seconds[before:] = [taken]  # A call within this one is not counted twice.
        return output

    with mock.patch.object(Classifier, "logits", logits):
        yield seconds
