"""The model's prediction for each image of an evaluation, beside the truth."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from lightning_xai.core.tasks import THRESHOLD
from lightning_xai.evaluation.targets import TargetChoice
from lightning_xai.metrics.task_scores import decision_scores, error_scores, ranking_scores
from lightning_xai.results.run import Record, printable

_COLUMNS = ("id", "label", "prediction", "prediction_name", "probability", "label_name", "correct")


class Predictions:
    """Those of images with one label each, or with several objects.

    Args:
        choice: Pairs the data's classes with the model's outputs.
        class_names: The data's.
        output_name: Names one of the model's outputs.

    Attributes:
        mistakes: How badly the model is wrong about an image, by its id: here its confidence.
    """

    def __init__(
        self, choice: TargetChoice, class_names: Sequence[str], output_name: Callable[[int], str]
    ) -> None:
        self.choice = choice
        self.class_names = [printable(name) for name in class_names]
        self._output_name = output_name
        self.mistakes: dict[str, float] = {}
        self._rows: list[tuple[Any, ...]] = []

    def add(self, image: str, record: Record) -> None:
        """Take in one image."""
        label, prediction = int(record["label"][0]), int(record["prediction"][0])
        correct, confidence = prediction in self.choice.outputs[label], record["confidence"][0]
        if not (correct or self.choice.several_objects):
            self.mistakes[image] = float(confidence)
        truth = ("", "") if self.choice.several_objects else (self.class_names[label], int(correct))
        name = self.output_name(prediction)
        self._rows.append((printable(image), label, prediction, name, confidence, *truth))

    def output_name(self, output: int) -> str:
        """Return the name of one of the model's outputs."""
        return printable(self._output_name(output))

    def label_names(self, record: Record) -> list[str]:
        """Return what the data says of each of an image's targets."""
        return [self.class_names[owner] for owner in record["objects"]]

    def most_wrong(self, record: Record) -> int:
        """Return which of an image's targets best shows its mistake."""
        return len(record["targets"]) - 1

    def means(self) -> dict[str, float]:
        """Return how well the model does on all the images."""
        if self.choice.several_objects:
            return {}
        return {"accuracy": 1 - len(self.mistakes) / len(self._rows)}

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the content of each file."""
        return {"predictions.csv": pd.DataFrame(self._rows, columns=_COLUMNS)}


class RowPredictions(Predictions):
    """Those of multi-label or regression data, whose label is a row of numbers.

    A mistake is measured by the largest distance between a label and its prediction.
    """

    def __init__(
        self, choice: TargetChoice, class_names: Sequence[str], output_name: Callable[[int], str]
    ) -> None:
        super().__init__(choice, class_names, output_name)
        self._columns = [column for column, outputs in enumerate(choice.outputs) if outputs]
        self._outputs = [choice.outputs[column][0] for column in self._columns]
        self._names = [self.class_names[column] for column in self._columns]
        self._is_regression = choice.data_task == "regression"
        # No threshold turns a softmax into separate labels.
        self._is_judged = choice.model_task == choice.data_task
        self._labels: list[np.ndarray] = []
        self._predicted: list[np.ndarray] = []
        self._logits: list[np.ndarray] = []

    def add(self, image: str, record: Record) -> None:
        """Take in one image."""
        labels, outputs = record["label"][0][self._columns], record["outputs"][self._outputs]
        self._labels.append(labels)
        self._predicted.append(outputs)
        self._logits.append(record["logits"][self._outputs])
        top, error = int(record["prediction"][0]), float(np.abs(labels - outputs).max())
        correct = not self._is_regression and np.array_equal(outputs >= THRESHOLD, labels)
        if self._is_judged and not correct:
            self.mistakes[image] = error
        said = self._text(outputs) if self._is_judged else self.output_name(top)
        verdict = int(correct) if self._is_judged and not self._is_regression else ""
        confidence = np.nan if self._is_regression else record["confidence"][0]
        row = -1, top, said, confidence, self._text(labels), verdict, error
        self._rows.append((printable(image), *row))

    def label_names(self, record: Record) -> list[str]:
        """Return the column of each target, with "no" before a label that the image lacks."""
        labels, names = record["label"][0], []
        for target, column in zip(record["targets"], record["objects"], strict=True):
            if column < 0:
                names.append(f"unknown for {self.output_name(target)}")
            else:
                lacks = not (self._is_regression or labels[column])
                names.append(
                    f"no {self.class_names[column]}" if lacks else self.class_names[column]
                )
        return names

    def most_wrong(self, record: Record) -> int:
        """Return which of an image's targets is furthest from its label."""
        columns = record["objects"]
        errors = np.abs(record["label"][0][columns] - record["probability"])
        return int(np.where(columns < 0, -1, errors).argmax())

    def means(self) -> dict[str, float]:
        """Return the means over the columns that have a score."""
        if not self._is_judged:
            return {}
        means = self._scores()[["mae", "rmse", "r2"] if self._is_regression else ["auroc"]].mean()
        return means.dropna().to_dict()

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return each image's numbers, and the scores of each column."""
        kind = "prediction" if self._is_regression else "probability"
        parts = [pd.DataFrame(self._rows, columns=[*_COLUMNS, "error"])]
        for prefix, rows in ((kind, self._predicted), ("label", self._labels)):
            parts.append(pd.DataFrame(np.stack(rows), columns=self._names).add_prefix(f"{prefix}:"))
        tables = {"predictions.csv": pd.concat(parts, axis=1)}
        if self._is_judged:
            tables["performance.csv"] = self._scores().rename_axis("name").reset_index()
        return tables

    def _scores(self) -> pd.DataFrame:
        outputs, logits, labels = (
            torch.from_numpy(np.stack(rows)).double()
            for rows in (self._predicted, self._logits, self._labels)
        )
        if self._is_regression:
            scores = error_scores(outputs, labels)
        else:
            scores = {
                "positives": labels.sum(0).long(),
                "auroc": ranking_scores(logits, labels)["auroc"],
                **decision_scores(outputs, labels),
            }
        return pd.DataFrame({name: one.numpy() for name, one in scores.items()}, self._names)

    def _text(self, row: np.ndarray) -> str:
        pairs = zip(self._names, row, strict=True)
        if self._is_regression:
            return ", ".join(f"{name} {value:,.6g}" for name, value in pairs)
        return " | ".join(name for name, value in pairs if value >= THRESHOLD) or "none"
