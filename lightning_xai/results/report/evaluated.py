"""A finished run of ``evaluate``, read and checked."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.results.migrations import (
    allowed_tf32,
    caveats_of_evaluation,
    mistaken,
    with_added_options,
)
from lightning_xai.results.report.comparison import UNIT
from lightning_xai.results.report.files import (
    PREDICTIONS,
    SCORES,
    read_frame,
    read_settings,
    reading,
    require,
    require_known_format,
    require_mean,
)
from lightning_xai.results.report.precision import FULL, trainer_precision
from lightning_xai.results.run import Run

_TARGETS = {
    "id": str,
    "target": int,
    "target_name": str,
    "label_name": str,
    "probability": float,
    "chance": float,
}
_PREDICTIONS = PREDICTIONS | {"prediction_name": str, "probability": float}
_LABELLED = {"label_name": str, "correct": int}
_DEFECTS = {"id": str, "explainer": str, "target": int, "defect": str}
_CURVES = {"explainer": str, "metric": str, "point": float, "value": float, "count": int}
_OTHER_RUN = "it does not match the run's other files"


@dataclass(frozen=True)
class Spec:
    """An explainer or a metric, as protocol.json describes it.

    Attributes:
        kind: Its class.
        settings: Its arguments.
        recipe: A digest of both, without seeds.
        control: Whether the explainer is a control.
        signed: Whether its maps are signed.
        class_specific: Whether they depend on the class.
        higher_is_better: The metric's direction.
        caveat: Why the explainer's maps cannot be trusted; ``None`` if that is not known.
    """

    kind: str
    settings: dict[str, Any]
    recipe: str
    control: bool
    signed: bool
    class_specific: bool
    higher_is_better: bool | None
    caveat: str | None = ""

    @classmethod
    def parse(cls, entry: dict[str, Any], caveat: str | None = "") -> "Spec":
        """Read one entry of the protocol."""
        direction = entry.get("higher_is_better")
        return cls(
            str(entry["class"]).rpartition(".")[2],
            dict(entry["settings"]),
            str(entry["recipe"]),
            bool(entry.get("control")),
            bool(entry.get("signed")),
            bool(entry.get("class_specific")),
            None if direction is None else bool(direction),
            caveat,
        )


@dataclass(frozen=True)
class Examples:
    """A few explained images, and the mean maps of all.

    Attributes:
        keys: The id and target of each.
        images: (E, H, W, 3) bytes.
        masks: (E, H, W).
        maps: By explainer, (E, h, w) raw values.
        mean_maps: By explainer, the mean share of positive attribution in each cell of a grid.
        mean_mask: The mean of the masks on that grid.
        ranked_by: The metric that orders their maps.
        mistakes: How many come first because the model is wrong about them.
        worst: How many follow because their maps score worst; the rest are typical.
    """

    keys: list[tuple[str, int]]
    images: np.ndarray
    masks: np.ndarray
    maps: dict[str, np.ndarray]
    mean_maps: dict[str, np.ndarray]
    mean_mask: np.ndarray
    ranked_by: str
    mistakes: int
    worst: int


@dataclass(frozen=True, eq=False)
class Evaluated:
    """What the report needs of a run of ``evaluate``. docs/runs.md describes its files.

    Attributes:
        folder: Where it is.
        seed: Its seed.
        hardware: What it ran on.
        speed: Which fast path it took.
        precision: The type in which it passed perturbed images.
        tf32: Whether its float32 convolutions could be rounded to TF32.
        setting: The classifier's name and recipe, the targets, and the images: flat and plain.
        weights: A digest of the classifier's weights.
        explainers: By name, in the user's order.
        metrics: Likewise.
        targets: A row for each explained target, indexed by ``UNIT``.
        scores: The same rows, and a column for each explainer and metric.
        defects: A row for each map that shows nothing.
        curves: The mean curves.
        accuracy: The classifier's on these images, if the summary has it.
        mistakes: The wrong predictions by id, the most confident first, if the run can tell.
        examples: The pictures.
        assumptions: What was assumed about the classifier.
        data: What the protocol says of the data.
    """

    folder: Path
    seed: Any
    hardware: str
    setting: dict[str, Any]
    weights: str
    explainers: dict[str, Spec]
    metrics: dict[str, Spec]
    targets: pd.DataFrame
    scores: pd.DataFrame
    defects: pd.DataFrame
    curves: pd.DataFrame
    accuracy: float | None
    mistakes: pd.DataFrame | None
    examples: Examples
    assumptions: list[str]
    data: dict[str, Any]
    speed: str = "plain"
    precision: str = FULL
    tf32: bool = False


def read_evaluated(folder: Path, summary: dict[str, Any]) -> Evaluated:
    """Read the run, or raise ``UnusableRunError``."""
    with reading(folder / "protocol.json") as path:
        protocol = json.loads(path.read_bytes())
        require_known_format(path, protocol)
        protocol = with_added_options(protocol)
        caveats = caveats_of_evaluation(Run(folder), protocol)
        explainers = {n: Spec.parse(one, caveats[n]) for n, one in protocol["explainers"].items()}
        metrics = {name: Spec.parse(entry) for name, entry in protocol["metrics"].items()}
        classifier, data, seed = protocol["classifier"], protocol["data"], protocol["seed"]
        weights = str(classifier["weights"])
        assumptions = [str(text) for text in classifier.get("assumptions") or ()]
        setting = {
            "classifier": str(classifier["name"]),
            "data": str(data["name"]),
            "targets": str(protocol["targets"]),
            "split": str(data["split"]),
            "images": int(data["images"]),
            "image_size": data["image_size"],
            "classifier_recipe": str(classifier["recipe"]),
            "data_digest": str(data["digest"]),
        }
    setting |= {k: v for k, v in read_settings(folder).items() if k.startswith("data.")}

    with reading(folder / "summary.json"):
        means = {
            name.removeprefix(f"{setting['split']}/"): float(mean)
            for name, mean in summary["metrics"].items()
            if mean is not None
        }
    with reading(folder / "predictions.csv") as path:
        predictions = read_frame(path, _PREDICTIONS)
        require(len(predictions) == setting["images"], _OTHER_RUN)
    with reading(folder / "targets.parquet") as path:
        targets = read_frame(path, _TARGETS).assign(model=weights).set_index(UNIT)
        require(targets.index.is_unique, "it lists a target twice")
        require(set(targets.index.unique("id")) <= set(predictions["id"]), _OTHER_RUN)
    with reading(folder / "predictions.csv") as path:
        mistakes = _mistakes(path, predictions, targets, means.get("accuracy"))
    with reading(folder / "scores.parquet") as path:
        long = read_frame(path, SCORES).assign(model=weights)
        scores = long.pivot(index=UNIT, columns=["explainer", "metric"], values="value")
        expected = {(explainer, metric) for explainer in explainers for metric in metrics}
        require(set(scores.columns) == expected, _OTHER_RUN)
        require(scores.index.symmetric_difference(targets.index).empty, _OTHER_RUN)
        for cell, mean in scores.mean().items():
            require_mean(cell[1], mean, means.get("/".join(cell), mean))
    with reading(folder / "defects.parquet") as path:
        defects = read_frame(path, _DEFECTS)
        require(set(defects["explainer"]) <= set(explainers), _OTHER_RUN)
    with reading(folder / "score_curves.csv") as path:
        curves = read_frame(path, _CURVES)
        require(
            set(zip(curves["explainer"], curves["metric"], strict=True)) <= expected, _OTHER_RUN
        )
    with reading(folder / "examples.npz") as path:
        examples = _read_examples(path)
        require(set(examples.maps) <= set(explainers), _OTHER_RUN)
        require(all((weights, *key) in targets.index for key in examples.keys), _OTHER_RUN)

    return Evaluated(
        folder=folder,
        seed=seed,
        hardware=str(summary.get("hardware")),
        # Runs from before the fast path record neither.
        speed=str(protocol.get("speed", "plain")),
        precision=str(protocol.get("precision") or trainer_precision(summary)),
        tf32=allowed_tf32(protocol, str(summary.get("hardware"))),
        setting=setting,
        weights=weights,
        explainers=explainers,
        metrics=metrics,
        targets=targets,
        scores=scores,
        defects=defects,
        curves=curves,
        accuracy=means.get("accuracy"),
        mistakes=mistakes,
        examples=examples,
        assumptions=assumptions,
        data=data,
    )


def _mistakes(
    path: Path, predictions: pd.DataFrame, targets: pd.DataFrame, accuracy: float | None
) -> pd.DataFrame | None:
    if accuracy is None:  # An image with several objects has no one right class.
        return None
    if "correct" in pd.read_csv(path, nrows=0):
        rows = predictions.join(read_frame(path, _LABELLED))
        wrong = rows["correct"] == 0
    else:
        names = targets.groupby("id")["label_name"].first()
        labels = predictions["id"].map(names).fillna(predictions["label"].astype(str))
        rows = predictions.assign(label_name=labels)
        if (wrong := mistaken(rows, accuracy)) is None:
            return None
    return rows[wrong].sort_values("probability", ascending=False, kind="stable").set_index("id")


def _read_examples(path: Path) -> Examples:
    with path.open("rb") as stream, np.load(stream) as stored:
        names = stored["explainers"].tolist()
        examples = Examples(
            keys=list(zip(stored["ids"].tolist(), stored["targets"].tolist(), strict=True)),
            images=stored["images"].astype(np.uint8),
            masks=stored["masks"].astype(bool),
            maps={name: stored[f"maps_{at}"].astype(np.float32) for at, name in enumerate(names)},
            mean_maps=dict(zip(names, stored["mean_maps"].astype(float), strict=True)),
            mean_mask=stored["mean_mask"].astype(float),
            ranked_by=str(stored["ranked_by"]),
            mistakes=int(stored.get("mistakes", 0)),
            worst=int(stored["worst"]),
        )
    grid, stacks = examples.mean_mask.shape, (examples.masks, *examples.maps.values())
    require(
        examples.images.shape == (*examples.masks.shape, 3)
        and all(stack.ndim == 3 and len(stack) == len(examples.keys) for stack in stacks)
        and len(grid) == 2
        and all(mean.shape == grid for mean in examples.mean_maps.values()),
        "its arrays have the wrong shapes",
    )
    return examples
