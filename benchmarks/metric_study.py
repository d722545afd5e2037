"""Which metrics to believe: how well each orders maps as a known answer does.

A model that ``known_answer.yaml`` has fine-tuned relies on one logo. Several methods explain it,
beside the true map and spoilt copies of it. On each validation image, a metric's agreement is
Spearman's correlation between its scores of those maps and their true scores. A metric that runs
the method again cannot score the true maps, so its agreement is over the methods alone.

    python -m benchmarks.metric_study RUN... --photos ~/data --out study

Scores are stored as they come, so a stopped call goes on where it was.
"""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

import lightning_xai as lx
from lightning_xai.core import Attribution, Batch, Classifier, Explainer, ModelRunner, derive_seed
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data import KnownAnswer, Pets
from lightning_xai.evaluation import registry
from lightning_xai.evaluation.selection import Selection
from lightning_xai.metrics import RegionAttribution, region_average_precision
from lightning_xai.metrics.calling import arguments, scores_of
from lightning_xai.models.identity import weights_hash

#: The two true scores. The first reads a map's values, and the second only the order of its pixels.
TRUTHS = ("share on the logo", "average precision")
#: The metrics of one group share passes.
METRICS = (
    (
        "deletion",
        "insertion",
        "insertion_minus_deletion",
        "insertion_minus_deletion,points=11",
        "single_deletion",
        "infidelity",
        "average_drop",
        "complexity",
    ),
    ("insertion_minus_deletion,points=11,reference=blur",),
    ("road",),
    ("insertion_minus_deletion,points=11,grid=14",),
    ("positive_perturbation", "negative_perturbation"),
    ("aic", "sic"),
    ("target_sensitivity", "sensitivity", "randomisation"),
)
_FOR_BOTH = ("gradcam", "ixg", "saliency")
_FOR_CNN = ("gradcam++", "layercam,layer=layer3", "gbp", "guidedgradcam", "lrp")
_FOR_VIT = ("rollout", "gradrollout", "inflow", "legrad", "libra")
_COLUMNS = ["image", "map", "score", "value"]


def true_maps(mask: Tensor, seed: int) -> dict[str, Tensor]:
    """Return a (1, 1, H, W) mask of a square as a map, and three spoilt copies of it."""
    side, true = round(float(mask.sum()) ** 0.5), mask.float()
    noise = torch.randn(true.shape, generator=torch.Generator().manual_seed(seed))
    is_left = true[..., : true.shape[3] // 2].sum() >= true.sum() / 2
    return {
        "true": true,
        "true, blurred": gaussian_blur(true, [4 * side + 1] * 2, [float(side)] * 2),
        "true, moved by half": true.roll(side // 2 if is_left else -side // 2, 3),
        "true, with noise": true + noise,
    }


def true_scores(maps: Attribution, mask: Tensor) -> dict[str, float]:
    """Return the :data:`TRUTHS` of one map."""
    share = RegionAttribution().scores(maps, mask).values
    precision = region_average_precision(maps, mask)
    return dict(zip(TRUTHS, (float(share), float(precision)), strict=True))


def score_image(
    model: Classifier, batch: Batch, methods: Mapping[str, Explainer], names: Sequence[str]
) -> pd.DataFrame:
    """Return the true scores of one image's maps, and theirs by these metrics. Higher is better."""
    assert batch.masks is not None
    metrics, rows = registry.build_metrics(list(names), 0, batch.images.shape[2]), []
    with ModelRunner.of(model).scope(shares=True):
        images, targets, image = batch.images, batch.labels[:, None], batch.ids[0]
        maps = {name: method(model, images, targets) for name, method in methods.items()}
        for name, values in true_maps(batch.masks, derive_seed(image)).items():
            maps[name] = Attribution(values, targets)
        for name, one in maps.items():
            scores = true_scores(one, batch.masks)
            given = {"attribution": one, "images": images, "labels": batch.labels}
            for title, metric in metrics.items():
                if name in methods or "explainer" not in arguments(metric):
                    found = scores_of(metric, model, given | {"explainer": methods.get(name)})
                    scores[title] = float(found.values) * (1 if metric.higher_is_better else -1)
            rows += [(image, name, *pair) for pair in scores.items()]
    return pd.DataFrame(rows, columns=_COLUMNS)


def measure(run: Path, data: KnownAnswer, images: int, groups: int, out: Path) -> pd.DataFrame:
    """Return all scores for one model, after making and storing those that are missing."""
    model = lx.load_classifier(run)
    data.setup("test")
    data.pair_with(model)
    selection = Selection(data, "val", images, only_with_masks=True)
    is_vit = registry.fits(registry.parse_method("rollout").explainer, model)
    methods = registry.build_explainers([*_FOR_BOTH, *(_FOR_VIT if is_vit else _FOR_CNN)], 0)
    stored = out / f"{weights_hash(model)[:16]}.csv"
    scores = pd.read_csv(stored) if stored.exists() else pd.DataFrame(columns=_COLUMNS)
    with ModelRunner(model), frozen_eval(model) as ready:
        for names in METRICS[:groups]:
            for image in selection.positions:
                if set(names) - set(scores.loc[scores["image"] == image, "score"]):
                    new = score_image(ready, selection.load(image), methods, names)
                    scores = pd.concat([scores, new]).drop_duplicates(_COLUMNS[:3])
                    scores.to_csv(stored, index=False)
    asked = [*TRUTHS, *itertools.chain(*METRICS[:groups])]
    return scores[scores["image"].isin(selection.positions) & scores["score"].isin(asked)]


def agreement(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each image's correlation of each score with each truth. It is 0 if all maps tie."""
    table = scores.astype({"value": float}).pivot(index=_COLUMNS[:2], columns="score")["value"]
    each = table.groupby("image").apply(lambda maps: maps.corr("spearman")[list(TRUTHS)])
    return each.drop(list(TRUTHS), level="score").fillna(0)


def main(arguments: Sequence[str] | None = None) -> None:
    """Print each metric's mean agreement for each run, with its standard error."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path, nargs="+", help="runs of fit --config known_answer.yaml")
    parser.add_argument("--photos", required=True, help="the folder that holds Oxford-IIIT Pet")
    parser.add_argument("--out", type=Path, required=True, help="a folder for the scores")
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--groups", type=int, default=len(METRICS), help="of metrics, to be quick")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    for run in options.runs:
        data = KnownAnswer(Pets(root=options.photos, download=False, image_size=224, limit=1024))
        found = agreement(measure(run, data, options.images, options.groups, options.out))
        print(run.name, found.groupby("score").agg(["mean", "sem"]).round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
