"""The few images that a report shows: mistakes, the worst maps, and some typical ones."""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from lightning_xai.core import Batch, Classifier, Explainer, ModelRunner
from lightning_xai.core.files import atomic_write
from lightning_xai.evaluation.aggregation import ScoreAggregator
from lightning_xai.evaluation.comparison import CONTROLS, Comparison
from lightning_xai.evaluation.targets import eval_batches
from lightning_xai.metrics import InsertionMinusDeletion, RegionAttribution
from lightning_xai.results import Run
from lightning_xai.results.run import ImageStore, printable
from lightning_xai.viz import contact_sheet, overlay
from lightning_xai.viz.overlays import as_picture
from lightning_xai.viz.sheets import marked, with_caveats

_MISTAKES = 12
_WORST = 8
_TYPICAL = 4
_TILE = (160, 160)
# The metrics that say most about a single map, in that order.
_TELLING = (RegionAttribution, InsertionMinusDeletion)


@dataclass(frozen=True)
class Examples:
    """The arrays of examples.npz, and the explainers whose maps they hold."""

    arrays: dict[str, Any]
    explainers: Mapping[str, Explainer]

    @classmethod
    def gather(
        cls,
        model: Classifier,
        scores: ScoreAggregator,
        store: ImageStore,
        load: Callable[[str], Batch],
    ) -> "Examples":
        """Choose the examples, and fetch their maps from the store or make them again."""
        comparison = scores.comparison
        mistakes = _confident_mistakes(scores)
        metric, others, worst = _by_score(scores, mistakes)
        rows = mistakes + others
        places = [scores.places[row] for row in rows]
        group = [load(image) for image, _ in places]
        records = [store.read(image) for image, _ in places]
        ModelRunner.of(model).clear()
        chosen, batches = eval_batches(model, group, comparison.choice)
        maps: dict[str, list[np.ndarray | None]] = {}
        for name in comparison.explainers:
            found = maps[name] = [None] * len(rows)
            for batch in batches:
                if (own := comparison.maps(model, batch, name, records)) is not None:
                    for at, values in zip(batch.indices, own.float().cpu().numpy(), strict=True):
                        found[at] = values[places[at][1]]
        pixels = np.stack([np.asarray(as_picture(image.images[0])) for image in group])
        bare = np.zeros(pixels.shape[1:3], bool)
        shown = [(one, column) for one, (_, column) in zip(chosen, places, strict=True)]
        arrays = {
            "ids": np.array([printable(image) for image, _ in places]),
            "targets": np.array([one.targets[column] for one, column in shown]),
            "images": pixels,
            "masks": np.stack([bare if one.masks is None else one.masks[at] for one, at in shown]),
            "explainers": np.array(list(maps)),
            **{f"maps_{at}": _stacked(found) for at, found in enumerate(maps.values())},
            "mean_maps": np.stack([scores.layout(name) for name in maps]),
            "mean_mask": scores.layout(None),
            "ranked_by": metric,
            "mistakes": len(mistakes),
            "worst": worst,
        }
        return cls(arrays, comparison.explainers)

    def write(self, run: Run) -> None:
        """Write examples.npz."""
        with atomic_write(run.folder / "examples.npz") as stream:
            np.savez_compressed(stream, **self.arrays)

    def sheet(self) -> Image.Image:
        """Draw the images, mistakes on the left, above each explainer's maps."""
        pictures = [Image.fromarray(image).resize(_TILE) for image in self.arrays["images"]]
        rows = {"": pictures}
        for at, (name, explainer) in enumerate(self.explainers.items()):
            pairs = zip(pictures, torch.from_numpy(self.arrays[f"maps_{at}"]), strict=True)
            drawn = [overlay(picture, values, explainer.diverging) for picture, values in pairs]
            rows[marked(name, explainer.caveat)] = drawn
        kinds = ["mistake"] * self.arrays["mistakes"] + ["worst-scoring map"] * self.arrays["worst"]
        sheet = contact_sheet(rows, kinds + ["typical map"] * (len(pictures) - len(kinds)))
        caveats = [f"{name}: {one.caveat}" for name, one in self.explainers.items() if one.caveat]
        return with_caveats(sheet, caveats)


def _confident_mistakes(scores: ScoreAggregator) -> list[int]:
    """Return a row of each of the images on which the model is most sure, and wrong."""
    mistakes, rows = scores.predictions.mistakes, scores.most_wrong
    shown = heapq.nlargest(_MISTAKES, filter(mistakes.__contains__, rows), mistakes.__getitem__)
    return [rows[image] for image in shown]


def _by_score(scores: ScoreAggregator, shown: list[int]) -> tuple[str, list[int], int]:
    """Return the metric that ranks, further rows to show, and how many of them score worst."""
    comparison, values = scores.comparison, scores.values()
    metric = _ranking_metric(comparison)
    methods = [name for name, e in comparison.explainers.items() if not isinstance(e, CONTROLS)]
    trusted = [name for name in methods if not comparison.explainers[name].caveat]
    table = values.xs(metric, axis=1, level=1)[trusted or methods or list(comparison.explainers)]
    means = table.mean(axis=1).drop(shown)
    # The map of a finding that is not there has nothing to show, and would always score worst.
    if not (predicted := means.drop(scores.unpredicted(), errors="ignore")).empty:
        means = predicted
    rising = comparison.metrics[metric].higher_is_better is not False
    ranked = means.dropna().sort_values(ascending=rising, kind="stable").index.tolist()
    worst = min(_WORST, (len(ranked) + 1) // 2)
    rest = ranked[worst:] if ranked else means.index.tolist()
    places = np.linspace(len(rest) - 1, 0, min(_TYPICAL, len(rest)), endpoint=False)[::-1]
    return (
        metric,
        ranked[:worst] + [rest[at] for at in dict.fromkeys(places.round().astype(int))],
        worst,
    )


def _ranking_metric(comparison: Comparison) -> str:
    metrics = comparison.metrics
    telling = (name for kind in _TELLING for name in metrics if isinstance(metrics[name], kind))
    return next(telling, next(iter(metrics)))


def _stacked(maps: list[np.ndarray | None]) -> np.ndarray:
    """Stack maps, with an empty one where an explainer had nothing to explain."""
    shape = next((one.shape for one in maps if one is not None), (1, 1))
    return np.stack([np.zeros(shape, np.float32) if one is None else one for one in maps])
