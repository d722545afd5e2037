"""The claims of "What is Important?", with its figures for Oxford Pets."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.claims.evidence import (
    SEEDS,
    Claim,
    Row,
    Runs,
    above,
    estimate,
    holds,
    number,
    of_seeds,
    scored,
    tested,
    with_interval,
    worst,
)
from lightning_xai.core.configs import read_config
from lightning_xai.results import Run
from lightning_xai.results.headings import heading
from lightning_xai.results.report.runs import EvaluationRun
from lightning_xai.results.report.training_runs import TrainingRun

_ACCURACY = {"ia": 31.6, "ea": 48.3, "pa": 49.9, "baseline": 48.3}
_D, _IOU = "segmentation_difference,patch_size=16", "macro_iou,patch_size=16"
_PRECISION = "region_average_precision,grid=7"
_DIRECTIONS = {_D: -1, _IOU: 1, _PRECISION: 1}
_FORMS = ("IA", "IA without a share")
# Table 1: d and IoU with a pretrained ResNet, and with one from scratch.
_MASKS = {
    "gradcam": ("0.322, 0.382", "0.387, 0.430"),
    "gradcam++": ("0.313, 0.423", "0.370, 0.471"),
    "saliency": ("0.330, 0.363", "0.385, 0.433"),
    "gradshap": ("0.364, 0.307", "0.408, 0.373"),
    "occlusion": ("0.379, 0.272", "0.413, 0.272"),
    "ig": ("0.352, 0.311", "0.401, 0.378"),
    "gbp": ("0.386, 0.264", "0.436, 0.256"),
    "rise": ("0.366, 0.399", "0.403, 0.410"),
    "B-cos": ("0.336, 0.329", "0.423, 0.366"),
    "IA without a share": ("0.307, 0.439", "0.307, 0.439"),
}
_CLASSIFIERS = {"masks-pretrained": "Pretrained", "masks-scratch": "From scratch"}
# Tables 4 and 5: the share of patches below t, and the accuracy without them and with only them.
_CAUSALITY = {
    0.1: "32, 49.9, 6.6",
    0.3: "57, 48.3, 17.9",
    0.5: "73, 45.3, 26.1",
    0.7: "85, 37.5, 33.9",
    0.9: "96, 19.4, 43.4",
}
# From here on so few patches are important that the others do better, in the paper too.
_REVERSED = 0.9
# The expected sample deviation of two normal values, as a share of the true one. Values that
# crowd at 0 and 1 have a lower share, so the corrected deviation is still too low for them.
_BIAS_OF_TWO = math.sqrt(2 / math.pi)
_THRESHOLDS = (0.002, 0.02, 0.1, 0.5, 0.9)


def _percent(runs: list[TrainingRun]) -> pd.Series:
    return 100 * tested(runs, "accuracy")


def _shift(run: EvaluationRun) -> float | None:
    return read_config(Run(run.folder).config)["evaluation"]["off_centre"]


def accuracy(runs: Runs) -> Iterator[Row]:
    """Yield each model's accuracy. PA may fall a point short of its baseline at most."""
    found = {name: runs.trainings(f"cpu/pets_{name}.yaml", SEEDS) for name in _ACCURACY}
    for name, seeds in found.items():
        own, is_baseline = estimate(_percent(seeds)), name == "baseline"
        lead = estimate(_percent(seeds) - _percent(found["baseline"]))
        verdict = above(lead, -1) if name == "pa" else holds(own.mean >= _ACCURACY[name])
        yield {
            "Model": heading(name).replace("baseline", "Baseline"),
            "Accuracy, %": with_interval(own, 1),
            "Each seed": ", ".join(number(_percent([run]).mean(), 1) for run in seeds),
            "Lead over the baseline": with_interval(lead, 1, True) * (name in ("ea", "pa")),
            "Paper": str(_ACCURACY[name]),
            "n": f"{own.images:,}",
            "Holds": verdict * (not is_baseline),
        }


def _best_reading(run: list[EvaluationRun], name: str, metric: str) -> pd.Series:
    """Return a row's scores, with its negative values read in the way that suits it best."""
    readings = [one for row, one in run[0].scores if row == name and one.startswith(metric)]
    found = [scored(run, name, one) for one in readings or [metric]]
    return max(found, key=lambda scores: _DIRECTIONS[metric] * scores.mean())


def masks(runs: Runs) -> Iterator[Row]:
    """Yield d, IoU and average precision, and whether IA's precision is higher."""
    tables = {title: runs.evaluations(folder) for folder, title in _CLASSIFIERS.items()}
    for name in tables["Pretrained"][0].explainers:
        method, is_rival = name.split(",")[0], name not in _FORMS
        row, precisions = {"Method": heading(method)}, []
        for (title, run), theirs in zip(tables.items(), _MASKS.get(method, ("", "")), strict=True):
            best = [_best_reading(run, name, metric) for metric in _DIRECTIONS]
            means = ", ".join(number(scores.mean(), 3) for scores in best)
            row |= {title: means, f"Paper ({title[0]})": theirs}
            precisions.append((run, best[-1]))
        told, untold = (
            [estimate(scored(run, form, _PRECISION) - other) for run, other in precisions]
            for form in _FORMS
        )
        for title, leads in (("IA's lead", told), ("Lead without a share", untold)):
            least = min(leads, key=lambda lead: lead.mean)
            row[title] = with_interval(least, 3, signed=True) * is_rival
        yield row | {"n": str(least.images), "Holds": worst(*map(above, told)) * is_rival}


def blob(runs: Runs) -> Iterator[Row]:
    """Yield the lead of both forms of IA over the tuned blob."""
    trials = runs.evaluations("blob")
    for images, distance in (("Plain", None), ("Off centre", 0.35)):
        own = [run for run in trials if _shift(run) == distance]
        seeds = of_seeds(own, SEEDS, f"blob with off_centre {distance}")
        for metric, sign in _DIRECTIONS.items():
            other = scored(seeds, "Tuned blob", metric)
            told, untold = (scored(seeds, form, metric) for form in _FORMS)
            lead = estimate(sign * (told - other))
            yield {
                "Images": images,
                "Score": f"{heading(metric.split(',')[0])} {'↑' if sign > 0 else '↓'}",
                "Random": number(scored(seeds, "random", metric).mean(), 3),
                "Tuned blob": number(other.mean(), 3),
                "IA without a share": number(untold.mean(), 3),
                "IA": number(told.mean(), 3),
                "IA's lead": with_interval(lead, 3, signed=True),
                "n": str(lead.images),
                "Holds": above(lead),
            }


def causality(runs: Runs) -> Iterator[Row]:
    """Yield EA's accuracy without the patches below each threshold, and with only those."""
    seeds = runs.trainings("cpu/pets_ea.yaml", SEEDS)
    for threshold, theirs in _CAUSALITY.items():
        rows = 100 * pd.DataFrame([run.curves.loc[threshold] for run in seeds])
        without, only = rows["accuracy_without_unimportant"], rows["accuracy_without_important"]
        yield {
            "t": str(threshold),
            "Patches below t, %": f"{rows['masked_unimportant'].mean():.0f}",
            "Without them": f"{without.mean():.1f} ± {without.std():.1f}",
            "Only them": f"{only.mean():.1f} ± {only.std():.1f}",
            "Paper: below t, without, only": theirs,
            "n": f"{seeds[0].images:,}",
            "Holds": holds((without > only).all()) * (threshold < _REVERSED),
        }


def thresholds(runs: Runs) -> Iterator[Row]:
    """Yield PA's accuracy when it blanks the patches below each threshold, and those above it."""
    for threshold in _THRESHOLDS:
        changes = {
            "model.threshold": threshold,
            "model.masked_share": None,
            "trainer.max_epochs": 20,
        }
        original, modified = (
            runs.trainings("cpu/pets_pa.yaml", [0], changes | {"model.variant": variant})
            for variant in ("original", "modified")
        )
        lead = estimate(_percent(original) - _percent(modified))
        yield {
            "t": str(threshold),
            "Patches below t, %": f"{100 * original[0].measured[None]['masked_share'].mean:.0f}",
            "Without them": number(_percent(original).mean(), 1),
            "Only them": number(_percent(modified).mean(), 1),
            "Difference": with_interval(lead, 1, signed=True),
            "n": f"{lead.images:,}",
            "Holds": above(lead) * (threshold < _REVERSED),
        }


def patch_sizes(runs: Runs) -> Iterator[Row]:
    """Yield IA's accuracy for each size, and how much its maps differ between two seeds."""
    for patch_size in (8, 16, 56):
        for embedding_size in (32, 96):
            changes = {"model.patch_size": patch_size, "model.embedding_size": embedding_size}
            seeds = runs.trainings("cpu/pets_ia.yaml", (0, 1), changes)
            first, second = (run.maps[1] for run in seeds)
            spreads, unrelated = (
                np.std([first, other], 0, ddof=1).mean((1, 2)) / _BIAS_OF_TWO
                for other in (second, np.roll(second, len(second) // 2, 0))
            )
            spread = estimate(pd.Series(spreads, pd.Index(seeds[0].maps[0], name="id")))
            yield {
                "Patch size": str(patch_size),
                "Embedding size": str(embedding_size),
                "Accuracy, %": with_interval(estimate(_percent(seeds)), 1),
                "Deviation across seeds": with_interval(spread, 3),
                "Across images": number(unrelated.mean(), 3),
                "Paper": "0.02 to 0.1",
                "n": f"{spread.images:,}",
                "Holds": holds(spread.mean <= 0.1),
            }


CLAIMS = (
    Claim("pets-accuracy", ["sweep cpu/pets_accuracy.yaml --out runs"], accuracy),
    Claim("pets-causality", [], causality),
    Claim(
        "pets-masks",
        [
            f"evaluate --config cpu/pets_{kind}masks_evaluate.yaml --run_dir runs/{folder}"
            for kind, folder in zip(("pretrained_", ""), _CLASSIFIERS, strict=True)
        ],
        masks,
    ),
    Claim(
        "pets-blob",
        ["sweep cpu/pets_blob.yaml --out runs/blob -- --trainer.default_root_dir runs"],
        blob,
    ),
    Claim("pets-thresholds", ["sweep cpu/pets_pa_thresholds.yaml --out runs"], thresholds),
    Claim("pets-patch-sizes", ["sweep cpu/pets_ia_grid.yaml --out runs"], patch_sizes),
)
