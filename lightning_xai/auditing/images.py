"""The images of an audit, with their labels and what the model says of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core import Task
from lightning_xai.data.loading import ImageDataset
from lightning_xai.data.transforms import Box, EvaluationTransform


@dataclass(frozen=True)
class Decisions:
    """How a model's outputs decide for and against each class of the data.

    A regression has two classes for each target: above a cut, and below it.

    Attributes:
        task: The model's.
        outputs: For each class, the model's outputs that stand for it.
        cuts: For a regression, the value at which each class begins.
        scales: For a regression, each target's deviation. It is negative for a class of low values.

    Example:
        >>> decisions = Decisions("multiclass", [(0,), (2,)])
        >>> logits = torch.tensor([[3.0, 1.0, 1.0]])
        >>> decisions.margin(logits, 0).round(decimals=2), decisions.says(logits, 1)
        (tensor([1.3100]), tensor([False]))
    """

    task: Task
    outputs: Sequence[tuple[int, ...]]
    cuts: Sequence[float] = ()
    scales: Sequence[float] = ()

    def margin(self, logits: Tensor, label: int) -> Tensor:
        """Return the (B,) log-odds of a class, or by how many deviations a value passes its cut."""
        own = self._own(logits, label)
        if self.task == "multiclass":
            inside, outside = (logits.masked_fill(left_out, -torch.inf) for left_out in (~own, own))
            return inside.logsumexp(1) - outside.logsumexp(1)
        largest = logits.masked_fill(~own, -torch.inf).amax(1)
        if self.task == "multilabel":
            return largest
        return (largest - self.cuts[label]) / self.scales[label]

    def says(self, logits: Tensor, label: int) -> Tensor:
        """Return (B,) booleans: whether the model predicts a class."""
        if self.task == "multiclass":
            return self._own(logits, label)[logits.argmax(1)]
        return self.margin(logits, label) >= 0

    def without_rival(self, logits: Tensor, before: Tensor, label: int) -> Tensor:
        """Take out of each row of logits the other class that led in that row of ``before``.

        They stay as they are if classes do not compete, or if no third one would be left.
        """
        own = self._own(logits, label)
        if self.task != "multiclass" or (~own).sum() < 2:
            return logits
        rivals = before.masked_fill(own, -torch.inf).argmax(1, keepdim=True)
        return logits.scatter(1, rivals, -torch.inf)

    def _own(self, logits: Tensor, label: int) -> Tensor:
        own = torch.zeros(logits.shape[1], dtype=torch.bool)
        own[list(self.outputs[label])] = True
        return own.to(logits.device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class AuditImages:
    """The readable images, each known by its row. Pixels are read on request, and never kept.

    Attributes:
        dataset: Uncached, with the model's own ``EvaluationTransform``.
        positions: (N,) where each row is in the dataset.
        ids: Of each row.
        class_names: The C classes of the data that the model has.
        decisions: For those classes.
        members: (N, C) booleans: whether an image is labelled with a class.
        predicted: (N, C) booleans: whether the model predicts it.
        shapes: (N, 2) height and width of each upright picture, before resizing and cropping.
        groups: (N,) numbers that are equal for copies of a picture, and for one patient's images.
    """

    dataset: ImageDataset
    positions: np.ndarray
    ids: Sequence[str]
    class_names: Sequence[str]
    decisions: Decisions
    members: np.ndarray
    predicted: np.ndarray
    shapes: np.ndarray
    groups: np.ndarray

    @cached_property
    def transform(self) -> EvaluationTransform:
        """What makes the model's input from a picture."""
        assert isinstance(self.dataset.transform, EvaluationTransform)
        return self.dataset.transform

    @cached_property
    def resolution(self) -> int:
        """How many of a typical picture's own pixels lie along the side of the model's input."""
        height, width = shape = self.shapes[self.shapes.min(1).argsort()[len(self.shapes) // 2]]
        left, top, right, bottom = self.transform.box(tuple(shape.tolist()))
        return round(min((right - left) * width, (bottom - top) * height))

    def read(self, rows: Sequence[int] | np.ndarray) -> tuple[Tensor, Tensor]:
        """Return (B, channels, H, W) images, and (B, H, W) masks that are empty where unknown."""
        batch = self.dataset.batch(self.positions[np.asarray(rows, int)].tolist())
        if batch.masks is None:
            return batch.images, torch.zeros_like(batch.images[:, 0], dtype=torch.bool)
        return batch.images, batch.masks.any(1)

    def source(self, row: int) -> np.ndarray:
        """Return the (H, W, C) pixels that :attr:`transform` is given for an image."""
        dataset = self.dataset
        sample = dataset.samples[int(self.positions[row])]
        return sample.read(self.transform.min_side, dataset.scaling, None, dataset.channels)[0]

    def in_picture(self, row: int, box: Box) -> Box:
        """Return where a part of the model's input lies in the picture as the user sees it."""
        left, top, right, bottom = self.transform.box(tuple(map(int, self.shapes[row])))
        width, height = right - left, bottom - top
        x0, y0, x1, y1 = box
        return left + x0 * width, top + y0 * height, left + x1 * width, top + y1 * height
