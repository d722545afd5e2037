"""A finished run of ``fit``, ``test`` or ``validate``, read and checked."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.results.migrations import caveat_of_run
from lightning_xai.results.report.comparison import UNIT, Measurement
from lightning_xai.results.report.files import (
    PREDICTIONS,
    SCORES,
    UnusableRunError,
    read_frame,
    read_settings,
    reading,
    require,
    require_mean,
)
from lightning_xai.results.report.precision import FULL, trainer_precision
from lightning_xai.results.run import Run

CONTROLS = ("random", "centre")
SIDES = ("unimportant", "important")
CURVES = tuple(f"{kind}_{side}" for side in SIDES for kind in ("accuracy_without", "masked"))

_WITH_MAPS = ("predictions.csv", "scores.parquet", "maps.npz")
# What a test of each method always writes. Of other methods, the report reads what is there.
_WRITTEN = {
    "Classification": ("predictions.csv",),
    "BCos": ("predictions.csv",),
    "IA": (*_WITH_MAPS, "curves.csv"),
    "EA": (*_WITH_MAPS, "curves.csv"),
    "PA": _WITH_MAPS,
}


@dataclass(frozen=True, eq=False)
class Trained:
    """What the report needs of a training run.

    Attributes:
        folder: Where it is.
        command: What wrote it.
        method: Its class, without the module.
        seed: Its seed, or ``None``.
        hardware: What it ran on.
        precision: Its trainer's.
        settings: Those that bear on its scores, under dotted names.
        split: ``test``, or ``val`` if it was not tested.
        images: How many images that split has; 0 if unknown.
        digest: Of its data's ids, labels and contents.
        measured: By control, or ``None`` for the method itself, and then by metric.
        curves: The threshold curves.
        maps: The ids of the images, and their (N, h, w) maps.
        caveat: Why its weights cannot be trusted, if they cannot.
        assumptions: What was assumed about the classifier that it explains.
        data: What its summary says of its data.
    """

    folder: Path
    command: str
    method: str
    seed: Any
    hardware: str
    settings: dict[str, Any]
    split: str
    images: int
    digest: str
    measured: dict[str | None, dict[str, Measurement]]
    curves: pd.DataFrame | None
    maps: tuple[list[str], np.ndarray] | None
    precision: str = FULL
    caveat: str = ""
    assumptions: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)


def read_trained(folder: Path, summary: dict[str, Any]) -> Trained:
    """Read the run, or raise ``UnusableRunError``."""
    with reading(Run(folder).summary):
        split, means = _means(summary["metrics"])
        method, data = summary["method"].rpartition(".")[2], summary.get("data") or {}
        images = int(data.get(split, {}).get("images", 0))
        assumptions = [str(text) for text in summary.get("assumptions") or ()]
    settings = read_settings(folder)

    def stored(name: str) -> bool:
        return split == "test" and (name in _WRITTEN.get(method, ()) or (folder / name).exists())

    measured = {
        who: {metric: Measurement(mean) for metric, mean in own.items()}
        for who, own in means.items()
    }

    def attach(who: str | None, metric: str, rows: pd.DataFrame) -> None:
        if metric in measured.get(who, ()):
            # Methods predict different classes, so they are paired by image alone.
            found = Measurement.of(rows.assign(model="", target=0).set_index(UNIT)["value"])
            require_mean(metric, found.mean, means[who][metric])
            require(rows["id"].is_unique, "it lists an image twice")
            measured[who][metric] = found

    curves = maps = None
    if stored("predictions.csv"):
        with reading(folder / "predictions.csv") as path:
            rows = read_frame(path, PREDICTIONS)
            attach(None, "accuracy", rows.assign(value=1.0 * (rows["label"] == rows["prediction"])))
            images = len(rows)
    if stored("scores.parquet"):
        with reading(folder / "scores.parquet") as path:
            for (name, metric), rows in read_frame(path, SCORES).groupby(["explainer", "metric"]):
                attach(name if name in CONTROLS else None, metric, rows)
    if stored("curves.csv"):
        with reading(folder / "curves.csv") as path:
            curves = _read_curves(path, means[None].get("accuracy"), images)
    if stored("maps.npz"):
        with reading(folder / "maps.npz") as path, path.open("rb") as file, np.load(file) as arrays:
            maps = arrays["ids"].tolist(), arrays["values"][:, 0]
            require(maps[1].ndim == 3 and len(maps[0]) == len(maps[1]), "it has the wrong shapes")
    return Trained(
        folder=folder,
        command=summary["command"],
        method=method,
        seed=summary.get("seed"),
        hardware=str(summary.get("hardware")),
        precision=trainer_precision(summary),
        settings=settings,
        split=split,
        images=images,
        digest=f"{data.get('digest')}{settings.get('data.contents', '')}",
        measured=measured,
        curves=curves,
        maps=maps,
        caveat=caveat_of_run(Run(folder), summary),
        assumptions=assumptions,
        data=data,
    )


def _read_curves(path: Path, accuracy: float | None, images: int) -> pd.DataFrame:
    frame = read_frame(path, dict.fromkeys(["threshold", *CURVES], float))
    shares = frame.to_numpy()
    require(shares.size and ((shares >= 0) & (shares <= 1)).all(), "it does not hold shares")
    require(frame["threshold"].is_unique, "it lists a threshold twice")
    curves = frame.set_index("threshold")
    if accuracy is not None and images and 0 in curves.index:
        # Nothing is removed at t = 0. That is a second pass, in which a near tie may turn.
        gap = abs(curves["accuracy_without_unimportant"][0] - accuracy)
        require(gap <= 1 / images + 1e-3, "its accuracy is not that in summary.json")
    return curves


def _means(metrics: dict[str, float | None]) -> tuple[str, dict[str | None, dict[str, float]]]:
    """Return the test metrics, or else those of validation, by control and name."""
    for split in ("test", "val"):
        means: dict[str | None, dict[str, float]] = {}
        for key, value in metrics.items():
            name = key.removeprefix(f"{split}/")
            if name != key and name != "images_with_masks":
                control, _, rest = name.partition("/")
                who, name = (control, rest) if control in CONTROLS and rest else (None, name)
                means.setdefault(who, {})[name] = math.nan if value is None else float(value)
        if None in means:
            return split, means
    raise UnusableRunError("it has no test or validation metrics")
