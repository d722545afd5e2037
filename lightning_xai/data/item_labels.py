"""The labels of a PyTorch dataset's items: class indices, multi-hot rows or regression targets."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from lightning_xai.core import DataError, Task
from lightning_xai.data.sample import Label

Row = tuple[float, ...]


def as_numbers(label: Any) -> Row | None:
    """Return a number, or a row of them, as floats. Anything else gives ``None``."""
    try:
        values = np.asarray(label.tolist() if isinstance(label, torch.Tensor) else label)
    except (RuntimeError, TypeError, ValueError):
        return None
    is_row = values.dtype.kind in "biuf" and values.squeeze().ndim <= 1
    return tuple(values.astype(float).ravel().tolist()) if is_row else None


class ItemLabels:
    """Equally many finite numbers for each item, which a task gives their meaning.

    Args:
        rows: The numbers of each item, by its id.

    Attributes:
        are_indices: Whether each item has one whole number.
        task: The one that the numbers show, or ``None`` if they leave it in doubt.
    """

    def __init__(self, rows: Mapping[str, Row]) -> None:
        self._rows = rows
        self._width = len(next(iter(rows.values())))
        self._require(
            lambda row: len(row) == self._width > 0,
            "Give every item a label of one length: one whole number or, for several labels, a 1 "
            "or a 0 for each class.",
        )
        self._require(
            lambda row: all(map(math.isfinite, row)),
            "Give finite numbers, or leave such items out with a Subset.",
        )
        values = np.array(list(rows.values()))
        are_whole = bool((values % 1 == 0).all())
        self.are_indices = are_whole and self._width == 1
        self.task: Task | None = None
        if self.are_indices:
            self.task = "multiclass"
        elif np.isin(values, (0, 1)).all():
            self.task = None if (values.sum(1) == 1).all() else "multilabel"
        elif not are_whole:
            # Rows of shares that add up to 1 are as likely to be one class's smoothed label.
            are_soft = self._width > 1 and values.min() >= 0 and np.allclose(values.sum(1), 1)
            self.task = None if are_soft else "regression"

    def read(self, task: Task) -> list[Label]:
        """Return each item's label for a task, or name the items that do not fit it."""
        if task == "multiclass":
            self._require(
                lambda row: len(row) == 1 and row[0].is_integer(),
                "Give one whole number: the index of its class. If the model is multi-label or a "
                "regression, load it with task='multilabel' or task='regression'.",
            )
            return [int(row[0]) for row in self._rows.values()]
        if task == "multilabel":
            self._require(
                lambda row: {*row} <= {0, 1},
                "For a multi-label model, give a 1 or a 0 for each class.",
            )
        return list(self._rows.values())

    def count(self, task: Task) -> int:
        """Return how many classes or targets the labels show."""
        return int(max(self._rows.values())[0]) + 1 if task == "multiclass" else self._width

    def require_below(self, count: int, what: str) -> None:
        """Refuse a class index that is not among ``count`` names or outputs."""
        self._require(
            lambda row: 0 <= row[0] < count,
            f"A label is an index into {what}, so give one from 0 to {count - 1}.",
        )

    def _require(self, is_right: Callable[[Row], bool], remedy: str) -> None:
        if wrong := [name for name, row in self._rows.items() if not is_right(row)]:
            numbers = [f"{value:g}" for value in self._rows[wrong[0]]]
            label = numbers[0] if len(numbers) == 1 else f"[{', '.join(numbers):.80}]"
            also = f" Nor can {len(wrong) - 1:,} more, from {wrong[1]}." if wrong[1:] else ""
            raise DataError(
                f"The item {wrong[0]} of the dataset has the label {label}, and cannot be used."
                f"{also} {remedy}"
            )
