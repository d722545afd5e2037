"""Finished training runs, read into memory and checked. docs/runs.md describes their files."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.results import migrations, previews
from lightning_xai.results.report.files import (
    UnusableRunError,
    checking,
    read_frame,
    require,
    require_mean,
)
from lightning_xai.results.report.runs import CONTROLS, PREDICTIONS, FinishedRun
from lightning_xai.results.report.statistics import UNIT, SeedScores
from lightning_xai.results.run import Run

_WITH_MAPS = ("predictions.csv", "scores.parquet", "maps.npz")
# What a test of each method always writes. Of other methods, the report reads what is there.
_WRITTEN = {
    "Classification": ("predictions.csv",),
    "BCos": ("predictions.csv",),
    "IA": (*_WITH_MAPS, "curves.csv"),
    "EA": (*_WITH_MAPS, "curves.csv"),
    "PA": _WITH_MAPS,
}


class TrainingRun(FinishedRun):
    """A run of ``fit``, ``test`` or ``validate``.

    Attributes:
        command: What wrote it.
        method: Its class, without the module.
        split: ``test``, or ``val`` if it was not tested.
        split_size: How many images that split has; 0 if unknown.
        images: How many of them were scored, as far as the run's files tell.
        data_hash: Of its data's ids, labels and contents.
        measured: By control, or ``None`` for the method itself, and then by metric.
        curves: The threshold curves.
        maps: The ids of the images, and their (N, h, w) maps.
        caveat: Why its weights cannot be trusted, if they cannot.
        priors: Settings of an earlier stage that the run has recorded itself.
        classes: How many classes the scored images have, if known.
        majority: The share of the test images that the most common class has, if known.
        validations: A row for each validation of a training, by step.
        previews: Its maps of a few images over the training, if it stored any.
    """

    def __init__(self, folder: Path, summary: dict[str, Any], config: dict[str, Any]) -> None:
        with checking(folder / "summary.json"):
            super().__init__(folder, summary)
            self.command, self.method = summary["command"], summary["method"].rpartition(".")[2]
            self.split, self.measured = _means(summary["metrics"])
            self.priors = dict(summary.get("priors") or {})
            self.images = self.split_size = int(self.data.get(self.split, {}).get("images", 0))
        self.settings = config
        self.data_hash = f"{self.data.get('digest')}{config.get('data.contents', '')}"
        self.caveat = migrations.caveat_of_run(Run(folder), summary)
        self.curves: pd.DataFrame | None = None
        self.maps: tuple[list[str], np.ndarray] | None = None
        self.classes: int | None = None
        self.majority: float | None = None
        self.validations = pd.DataFrame()
        self.previews: previews.Previews | None = None
        if self.command == "fit":
            self._add_progress(folder)
        readers = {
            "predictions.csv": self._add_predictions,
            "scores.parquet": self._add_scores,
            "curves.csv": self._add_curves,
            "maps.npz": self._add_maps,
        }
        for name, read in readers.items() if self.split == "test" else ():
            if name in _WRITTEN.get(self.method, ()) or (folder / name).exists():
                with checking(folder / name) as path:
                    read(path)

    def _add_progress(self, folder: Path) -> None:
        with checking(folder / "metrics.csv") as path:
            if path.is_file() and path.stat().st_size:
                logged = pd.read_csv(path, index_col="step").filter(regex="^val/").astype(float)
                self.validations = logged.rename(columns=lambda name: name.removeprefix("val/"))
        with checking(folder / previews.PREVIEWS) as path:
            self.previews = previews.Previews.read(path) if path.is_dir() else None

    def _add_predictions(self, path: Path) -> None:
        judged = "accuracy" in self.measured[None]
        rows = read_frame(path, PREDICTIONS if judged else {"id": str})
        if judged:
            self.classes = rows["label"].nunique()
            self.majority = float(rows["label"].value_counts(normalize=True).max())
            right = rows["label"] == rows["prediction"]
            self._replace_mean(None, "accuracy", rows.assign(value=right.astype(float)))
        self.images = len(rows)

    def _add_scores(self, path: Path) -> None:
        for (name, metric), rows in self._read_scores(path).groupby(["explainer", "metric"]):
            self._replace_mean(name if name in CONTROLS else None, metric, rows)

    def _replace_mean(self, control: str | None, metric: str, rows: pd.DataFrame) -> None:
        """Put each image's score in place of the summary's mean, with which they must agree."""
        if metric in self.measured.get(control, ()):
            # Methods predict different classes, so they are paired by image alone.
            found = SeedScores.of(rows.assign(model="", target=0).set_index(UNIT)["value"])
            require_mean(metric, found.mean, self.measured[control][metric].mean)
            require(rows["id"].is_unique, "it lists an image twice")
            self.measured[control][metric] = found

    def _add_curves(self, path: Path) -> None:
        score, sides = main_score(self.measured[None]), ("unimportant", "important")
        names = [f"{kind}_{side}" for side in sides for kind in (f"{score}_without", "masked")]
        frame = read_frame(path, dict.fromkeys(["threshold", *names], float))
        # R² has no lower bound, and neither it nor AUROC is defined for constant labels.
        shares = frame.drop(columns=[] if score == "accuracy" else names[::2]).to_numpy()
        require(shares.size and ((shares >= 0) & (shares <= 1)).all(), "it does not hold shares")
        require(frame["threshold"].is_unique, "it lists a threshold twice")
        self.curves = frame.set_index("threshold")
        accuracy = self.measured[None].get("accuracy")
        if accuracy and self.images and 0 in self.curves.index:
            # Nothing is removed at t = 0. That is a second pass, in which a near tie may turn.
            gap = abs(self.curves["accuracy_without_unimportant"][0] - accuracy.mean)
            require(gap <= 1 / self.images + 1e-3, "its accuracy is not that in summary.json")

    def _add_maps(self, path: Path) -> None:
        with path.open("rb") as stream, np.load(stream) as stored:
            ids, values = self.maps = stored["ids"].tolist(), stored["values"][:, 0]
        require(values.ndim == 3 and len(ids) == len(values), "it has the wrong shapes")


def main_score(names: Collection[str]) -> str:
    """Return the score that sums up a run's predictions, from the names of those that it has."""
    return "r2" if "mae" in names else "accuracy" if "accuracy" in names else "auroc"


def _means(metrics: dict[str, Any]) -> tuple[str, dict[str | None, dict[str, SeedScores]]]:
    """Return the test metrics, or else those of validation, by control and name."""
    for split in ("test", "val"):
        means: dict[str | None, dict[str, SeedScores]] = {}
        for key, value in metrics.items():
            name = key.removeprefix(f"{split}/")
            if name != key and name != "images_with_masks":
                control, _, rest = name.partition("/")
                who, name = (control, rest) if control in CONTROLS and rest else (None, name)
                mean = math.nan if value is None else float(value)
                means.setdefault(who, {})[name] = SeedScores(mean)
        if None in means:
            return split, means
    raise UnusableRunError("it has no test or validation metrics")
