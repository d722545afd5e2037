"""Finished evaluations, read into memory and checked. docs/runs.md describes their files."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.results import migrations
from lightning_xai.results.report.files import (
    checking,
    read_frame,
    read_json,
    require,
    require_mean,
)
from lightning_xai.results.report.statistics import UNIT
from lightning_xai.results.run import Run

CONTROLS = ("random", "centre")
_SCORES = {"id": str, "explainer": str, "target": int, "metric": str, "value": float}
PREDICTIONS = {"id": str, "label": int, "prediction": int}
_NAMED_PREDICTIONS = PREDICTIONS | {"prediction_name": str, "probability": float}
_TARGET_NAMES = {"id": str, "target": int, "target_name": str, "label_name": str}
_TARGETS = _TARGET_NAMES | {"probability": float, "chance": float}
_CURVES = {"explainer": str, "metric": str, "point": float, "value": float, "count": int}
_DEFECTS = {"id": str, "explainer": str, "target": int, "defect": str}
_PERFORMANCE = {
    "multilabel": ("positives", "auroc", "sensitivity", "specificity"),
    "regression": ("mae", "rmse", "r2"),
}
_OTHER_RUN = "it does not match the run's other files"


class ProtocolEntry:
    """An explainer or a metric, as protocol.json describes it.

    Attributes:
        name: The user's name for it.
        kind: Its class.
        settings: Its arguments.
        config_hash: A hash of both, without seeds.
        control: Whether the explainer is a control.
        signed: Whether its maps are signed.
        diverging: Whether they are drawn in two colours. AHA's values are only ranks.
        class_specific: Whether they depend on the class.
        higher_is_better: The metric's direction.
        caveat: Why the explainer's maps cannot be trusted; ``None`` if that is not known.
        description: What the metric measures.
        curve_axes: The labels of its curve's x and y axes.
    """

    def __init__(self, name: str, entry: dict[str, Any], caveat: str | None = "") -> None:
        self.name, self.caveat, self.kind = name, caveat, str(entry["class"]).rpartition(".")[2]
        self.settings, self.config_hash = dict(entry["settings"]), str(entry["recipe"])
        self.control, self.signed = bool(entry.get("control")), bool(entry.get("signed"))
        self.diverging = self.signed and self.kind != "AHA"
        self.class_specific = bool(entry.get("class_specific"))
        direction = entry.get("higher_is_better")
        self.higher_is_better = None if direction is None else bool(direction)
        self.description = str(entry.get("description") or "")
        xlabel, ylabel = entry.get("curve_axes") or ("point", "mean score")
        self.curve_axes = str(xlabel), str(self.settings.get("reading", ylabel))


class StoredExamples:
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

    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream, np.load(stream) as stored:
            names = stored["explainers"].tolist()
            self.keys = list(zip(stored["ids"].tolist(), stored["targets"].tolist(), strict=True))
            self.images = stored["images"].astype(np.uint8)
            self.masks = stored["masks"].astype(bool)
            self.maps = {n: stored[f"maps_{at}"].astype(np.float32) for at, n in enumerate(names)}
            self.mean_maps = dict(zip(names, stored["mean_maps"].astype(float), strict=True))
            self.mean_mask = stored["mean_mask"].astype(float)
            self.ranked_by = str(stored["ranked_by"])
            self.mistakes, self.worst = int(stored.get("mistakes", 0)), int(stored["worst"])
        grid, stacks = self.mean_mask.shape, (self.masks, *self.maps.values())
        require(
            self.images.shape == (*self.masks.shape, 3)
            and all(stack.ndim == 3 and len(stack) == len(self.keys) for stack in stacks)
            and len(grid) == 2
            and all(mean.shape == grid for mean in self.mean_maps.values()),
            "its arrays have the wrong shapes",
        )


class FinishedRun:
    """What every run records.

    Attributes:
        folder: Where it was read from.
        seed: Its seed, or ``None``.
        hardware: What it ran on.
        precision: An evaluation's for perturbed images, or else the trainer's.
        settings: Those that bear on its scores, under dotted names.
        assumptions: What was assumed about the classifier.
        data: What it says of its data.
        score_file: The bytes of scores.parquet, which are far smaller than its rows.
    """

    def __init__(self, folder: Path, summary: dict[str, Any]) -> None:
        self.folder, self.seed = folder, summary.get("seed")
        self.hardware = str(summary.get("hardware"))
        # The config may leave the precision to the hardware, so only this text says it.
        used = self.hardware.partition(", precision ")[2]
        self.precision = {"": "float32", "32-true": "float32", "64-true": "float64"}.get(used, used)
        self.settings: dict[str, Any] = {}
        self.assumptions = [str(text) for text in summary.get("assumptions") or ()]
        self.data: dict[str, Any] = summary.get("data") or {}
        self.score_file: bytes | None = None

    def _read_scores(self, path: Path) -> pd.DataFrame:
        self.score_file = path.read_bytes()
        return read_frame(path, _SCORES)


class EvaluationRun(FinishedRun):
    """A run of ``evaluate``, or the folder that an ``Evaluation`` wrote.

    Attributes:
        speed: Which fast path it took.
        tf32: Whether its float32 convolutions could be rounded to TF32.
        weights: A hash of the classifier's weights.
        explainers: By name, in the user's order.
        metrics: By name, in the user's order.
        targets: A row for each explained target, indexed by ``UNIT``.
        scores: The same rows, and a column for each explainer and metric.
        defects: A row for each map that shows nothing.
        curves: The mean curves, by explainer and metric.
        task: What its labels are.
        model_task: What the model's outputs are.
        accuracy: The classifier's on these images, if each has one right class.
        performance: For multi-label and regression data, the model's scores on each column.
        mistakes: The wrong predictions by id, the worst first, if the run can tell.
        examples: The pictures.
    """

    def __init__(self, folder: Path, summary: dict[str, Any], config: dict[str, Any]) -> None:
        with checking(folder / "summary.json"):
            super().__init__(folder, summary)
            stored = summary["metrics"].items()
            means = {k.partition("/")[2]: float(mean) for k, mean in stored if mean is not None}
        with checking(folder / "protocol.json") as path:
            self._read_protocol(path)
        self.settings |= {k: v for k, v in config.items() if k.startswith("data.")}
        self.accuracy = means.get("accuracy") if self.task == "multiclass" else None
        self.performance: pd.DataFrame | None = None
        if self.task != "multiclass" and self.task == self.model_task:
            with checking(folder / "performance.csv") as path:
                columns = {"name": str} | dict.fromkeys(_PERFORMANCE[self.task], float)
                self.performance = read_frame(path, columns).set_index("name")

        with checking(folder / "predictions.csv") as path:
            predictions = read_frame(path, _NAMED_PREDICTIONS)
            require(len(predictions) == self.settings["images"], _OTHER_RUN)
        with checking(folder / "targets.parquet") as path:
            self.targets = read_frame(path, _TARGETS).assign(model=self.weights).set_index(UNIT)
            units = self.targets.index
            require(units.is_unique, "it lists a target twice")
            require(set(units.unique("id")) <= set(predictions["id"]), _OTHER_RUN)
        with checking(folder / "predictions.csv") as path:
            self.mistakes = self._find_mistakes(path, predictions)
        cells = set(itertools.product(self.explainers, self.metrics))
        with checking(folder / "scores.parquet") as path:
            long = self._read_scores(path).assign(model=self.weights)
            self.scores = long.pivot(index=UNIT, columns=["explainer", "metric"], values="value")
            require(set(self.scores.columns) == cells, _OTHER_RUN)
            require(self.scores.index.symmetric_difference(units).empty, _OTHER_RUN)
            for cell, mean in self.scores.mean().items():
                require_mean(cell[1], mean, means.get("/".join(cell), mean))
        with checking(folder / "defects.parquet") as path:
            self.defects = read_frame(path, _DEFECTS)
            require(set(self.defects["explainer"]) <= set(self.explainers), _OTHER_RUN)
        with checking(folder / "score_curves.csv") as path:
            self.curves = dict(list(read_frame(path, _CURVES).groupby(["explainer", "metric"])))
            require(self.curves.keys() <= cells, _OTHER_RUN)
        with checking(folder / "examples.npz") as path:
            self.examples = StoredExamples(path)
            require(set(self.examples.maps) <= set(self.explainers), _OTHER_RUN)
            require(all((self.weights, *key) in units for key in self.examples.keys), _OTHER_RUN)

    def _read_protocol(self, path: Path) -> None:
        protocol = migrations.with_added_options(read_json(path))
        caveats = migrations.caveats_of_evaluation(Run(self.folder), protocol)
        explainers, metrics = protocol["explainers"].items(), protocol["metrics"].items()
        self.explainers = {
            name: ProtocolEntry(name, one, caveats[name]) for name, one in explainers
        }
        self.metrics = {name: ProtocolEntry(name, described(one)) for name, one in metrics}
        classifier, self.data, self.seed = (protocol[k] for k in ("classifier", "data", "seed"))
        self.weights = str(classifier["weights"])
        self.task, self.model_task = (
            str(one.get("task", "multiclass")) for one in (self.data, classifier)
        )
        self.assumptions = [str(text) for text in classifier.get("assumptions") or ()]
        # Runs from before the fast path record neither their speed nor their precision.
        self.speed = str(protocol.get("speed", "plain"))
        self.precision = str(protocol.get("precision") or self.precision)
        self.tf32 = migrations.allowed_tf32(protocol, self.hardware)
        self.settings = {
            "classifier": str(classifier["name"]),
            "data": str(self.data["name"]),
            "targets": str(protocol["targets"]),
            "split": str(self.data["split"]),
            "images": int(self.data["images"]),
            "image_size": self.data["image_size"],
            "classifier_hash": str(classifier["recipe"]),
            "data_hash": str(self.data["digest"]),
        }

    def _find_mistakes(self, path: Path, predictions: pd.DataFrame) -> pd.DataFrame | None:
        if self.performance is not None:
            rows = predictions.join(
                read_frame(path, {"label_name": str, "correct": float, "error": float})
            )
            wrong = rows[rows["correct"] != 1].set_index("id")
            return wrong.sort_values("error", ascending=False, kind="stable")
        if self.accuracy is None:  # An image with several objects has no one right class.
            return None
        if "correct" in pd.read_csv(path, nrows=0):
            rows = predictions.join(read_frame(path, {"label_name": str, "correct": int}))
            wrong = rows["correct"] == 0
        else:
            names = self.targets.groupby("id")["label_name"].first()
            labels = predictions["id"].map(names).fillna(predictions["label"].astype(str))
            rows = predictions.assign(label_name=labels)
            if (wrong := migrations.mistaken(rows, self.accuracy)) is None:
                return None
        return (
            rows[wrong].set_index("id").sort_values("probability", ascending=False, kind="stable")
        )


def described(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a metric's entry with the ``description`` and ``curve_axes`` of its built-in class.

    Only older protocols lack them, and training runs, which name the class in snake case.
    """
    if "description" in entry:
        return entry
    from lightning_xai import metrics  # It imports torch, which takes seconds.

    classes = {one.lower(): getattr(metrics, one) for one in metrics.__all__ if one[0].isupper()}
    found = classes.get(str(entry["class"]).rpartition(".")[2].replace("_", "").lower())
    return entry | {fact: getattr(found, fact, "") for fact in ("description", "curve_axes")}
