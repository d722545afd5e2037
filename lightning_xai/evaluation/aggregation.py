"""From the records of single images to an evaluation's tables."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.core.tasks import THRESHOLD
from lightning_xai.evaluation.comparison import DEFECTS, LAYOUT, Comparison
from lightning_xai.evaluation.predictions import Predictions, RowPredictions
from lightning_xai.results import Run
from lightning_xai.results.escaping import as_text
from lightning_xai.results.run import Record, printable

# In its long form, a score takes some twenty times its own memory.
_SCORES_AT_ONCE = 2**15


class _Mean:
    """The running mean of rows, in each place over those that are finite there; else 0."""

    def __init__(self, shape: tuple[int, ...] = LAYOUT) -> None:
        self.total = np.zeros(shape)
        self.count = np.zeros(shape, np.int64)

    def add(self, rows: np.ndarray) -> None:
        self.total += rows.sum(0, np.float64, where=np.isfinite(rows))
        self.count += np.isfinite(rows).sum(0)

    def value(self) -> np.ndarray:
        return (self.total / self.count.clip(min=1)).astype(np.float32)


class ScoreAggregator:
    """Adds up records, and holds only a few numbers for each. docs/runs.md lists the files.

    Args:
        comparison: What was scored.
        class_names: The data's.
        output_name: Names one of the model's outputs.
    """

    def __init__(
        self, comparison: Comparison, class_names: Sequence[str], output_name: Callable[[int], str]
    ) -> None:
        self.comparison = comparison
        kind = Predictions if comparison.choice.data_task == "multiclass" else RowPredictions
        self.predictions = kind(comparison.choice, class_names, output_name)
        self.cells = {
            (explainer, metric): comparison.cell(explainer, metric)
            for explainer in comparison.explainers
            for metric in comparison.metrics
        }
        #: A hash of the scored pixels, labels and masks, and of the rule that drops objects.
        self.inputs = hashlib.blake2b(
            str(comparison.choice.min_probability).encode(), digest_size=8
        )
        #: The image's id and the target's column in its record, for each row of :meth:`values`.
        self.places: list[tuple[str, int]] = []
        #: For each image, the row of the target that the model is most wrong about.
        self.most_wrong: dict[str, int] = {}
        self._values = array("d")
        self._targets: list[tuple[Any, ...]] = []
        self._defects: list[tuple[Any, ...]] = []
        self._layouts: dict[str | None, _Mean] = defaultdict(_Mean)
        self._curves: dict[tuple[str, str], tuple[np.ndarray, _Mean]] = {}

    def add(self, image: str, record: Record) -> None:
        """Take in one image. The order of images must not depend on how the work was split."""
        name, targets = printable(image), record["targets"].tolist()
        self.inputs.update(name.encode() + record["inputs"].tobytes())
        self.predictions.add(image, record)
        labels = self.predictions.label_names(record)
        facts = zip(targets, labels, record["probability"], record["chance"], strict=True)
        if targets:
            self.most_wrong[image] = len(self.places) + self.predictions.most_wrong(record)
        for column, (target, *others) in enumerate(facts):
            self.places.append((image, column))
            self._targets.append((name, target, self.predictions.output_name(target), *others))
        values = np.stack([record[f"{cell}/values"] for cell in self.cells.values()], axis=1)
        self._values.extend(values.ravel().tolist())
        if "layout" in record:
            self._layouts[None].add(record["layout"])
        for explainer, row in self.comparison.explainer_keys.items():
            if f"{row}/layout" in record:
                self._layouts[explainer].add(record[f"{row}/layout"])
                found = zip(targets, record[f"{row}/defects"], strict=True)
                self._defects += [(name, explainer, t, DEFECTS[code]) for t, code in found if code]
        for pair, cell in self.cells.items():
            if f"{cell}/curves" in record:
                points, scored = record[f"{cell}/points"], np.isfinite(record[f"{cell}/values"])
                _, mean = self._curves.setdefault(pair, (points, _Mean(points.shape)))
                mean.add(record[f"{cell}/curves"][scored])

    def values(self) -> pd.DataFrame:
        """Return a row for each image and target, and a column for each explainer and metric."""
        columns = pd.MultiIndex.from_tuples(self.cells)
        return pd.DataFrame(self._grid(), columns=columns, copy=False)

    def unpredicted(self) -> list[int]:
        """Return the rows that explain a label which a multi-label model does not predict."""
        if self.comparison.choice.data_task != "multilabel":
            return []
        return [
            row for row, (*_, probability, _) in enumerate(self._targets) if probability < THRESHOLD
        ]

    def layout(self, explainer: str | None) -> np.ndarray:
        """Return an explainer's mean share of attribution in each cell, or else the mean mask."""
        return self._layouts[explainer].value()

    def curves(self) -> pd.DataFrame:
        """Return the mean curves, with the number of maps that define each point."""
        rows = [
            (*pair, point, value if count else np.nan, count)
            for pair, (points, mean) in self._curves.items()
            if mean.count.any()
            for point, value, count in zip(points, mean.value(), mean.count, strict=True)
        ]
        return pd.DataFrame(rows, columns=["explainer", "metric", "point", "value", "count"])

    def write(self, run: Run) -> None:
        """Write the tables."""
        columns = ["id", "target", "target_name", "label_name", "probability", "chance"]
        targets = pd.DataFrame(self._targets, columns=columns)
        run.write_pieces("scores.parquet", self._scores(targets))
        tables = {
            "targets.parquet": targets,
            "defects.parquet": pd.DataFrame(
                self._defects, columns=["id", "explainer", "target", "defect"]
            ),
            "score_curves.csv": self.curves().map(as_text),
        }
        tables |= {name: one.map(as_text) for name, one in self.predictions.tables().items()}
        for name, table in tables.items():
            run.write_table(name, table)

    def _grid(self) -> np.ndarray:
        """Return the scores without a copy. No image can be added while the result is held."""
        return np.frombuffer(memoryview(self._values).toreadonly()).reshape(-1, len(self.cells))

    def _scores(self, targets: pd.DataFrame) -> Iterator[dict[str, np.ndarray]]:
        """Yield the rows of scores.parquet, for a few targets at a time."""
        explainers, metrics = (np.array(names, object) for names in zip(*self.cells, strict=True))
        step = max(1, _SCORES_AT_ONCE // len(self.cells))
        for start in range(0, len(targets), step):
            piece = targets.iloc[start : start + step]
            yield {
                "id": np.repeat(piece["id"].to_numpy(), len(self.cells)),
                "explainer": np.tile(explainers, len(piece)),
                "target": np.repeat(piece["target"].to_numpy(), len(self.cells)),
                "metric": np.tile(metrics, len(piece)),
                "value": self._grid()[start : start + step].ravel(),
            }
