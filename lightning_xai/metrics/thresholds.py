"""A model's score as patches are removed by their importance.

Tables 4 and 5 of "What is Important? Internal Interpretability of Models Processing Data with
Inherent Structure".
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_xai.core import InputError, Task
from lightning_xai.core.errors import check_choice
from lightning_xai.core.tasks import TASKS
from lightning_xai.metrics.task_scores import MAIN_SCORES, error_scores, ranking_scores

PAPER_THRESHOLDS = tuple(step / 10 for step in range(11))


class PatchModel(Protocol):
    """A model that classifies from patch embeddings weighted by importance: IA or EA."""

    def decompose(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, h, w) importance and (B, h, w, D) embeddings for images in [0, 1]."""

    def combine(self, importance: Tensor, embeddings: Tensor) -> Tensor:
        """Return (B, C) logits."""


def unimportant(importance: Tensor, threshold: float) -> Tensor:
    """Return where a < t; every other patch is important, so the two sides are complements.

    At t = 1 every patch is unimportant, even one whose sigmoid has been rounded to 1.
    """
    return (importance < threshold) | (threshold >= 1)


@torch.no_grad()
def _threshold_outputs(
    model: PatchModel, images: Tensor, thresholds: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return the (B, 2, T, C) outputs without each side of each threshold, and the removed."""
    if getattr(model, "training", False):
        raise InputError("The model is in training mode, which mixes images. Call model.eval().")
    importance, embeddings = model.decompose(images)
    below = torch.stack([unimportant(importance, t) for t in thresholds], dim=1)
    removed = torch.stack([below, ~below], dim=1)
    outputs = [
        model.combine(importance.masked_fill(patches, 0), embeddings)
        for patches in removed.flatten(1, 2).unbind(1)
    ]
    return torch.stack(outputs, dim=1).unflatten(1, (2, -1)), removed


def threshold_outcomes(
    model: PatchModel,
    images: Tensor,
    labels: Tensor,
    thresholds: Sequence[float] = PAPER_THRESHOLDS,
) -> tuple[Tensor, Tensor]:
    """Classify each image with the embeddings on one side of each threshold zeroed.

    Returns:
        Whether each prediction is right, as (B, 2, T), and which patches were removed, as
        (B, 2, T, h, w). The second axis is the side removed: unimportant, then important.
    """
    if labels.ndim != 1:
        raise InputError(
            f"Got labels of shape {tuple(labels.shape)}, and accuracy needs one class for each "
            "image. Use ThresholdCurves with task='multilabel' or task='regression'."
        )
    outputs, removed = _threshold_outputs(model, images, thresholds)
    return outputs.argmax(3) == labels[:, None, None], removed


class ThresholdCurves(Metric):
    """Accuracy and masked share at each threshold, for both sides.

    A model that relies on its importance keeps ``accuracy_without_unimportant`` (Table 4) high and
    loses ``accuracy_without_important`` (Table 5), so neither direction alone is better.

    Args:
        thresholds: The values of t.
        task: The curves of a ``multilabel`` model hold the mean ``auroc`` in place of ``accuracy``,
            and those of a ``regression`` the mean ``r2``.
    """

    is_differentiable = False
    higher_is_better = None
    full_state_update = False

    correct: Tensor
    removed: Tensor
    images: Tensor
    patches: Tensor
    outputs: list[Tensor]
    labels: list[Tensor]

    def __init__(
        self,
        thresholds: Sequence[float] = PAPER_THRESHOLDS,
        task: Task = "multiclass",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not thresholds or not all(0 <= threshold <= 1 for threshold in thresholds):
            raise InputError(f"Got thresholds {list(thresholds)}. Give one or more from 0 to 1.")
        check_choice("task", task, TASKS)
        self.thresholds, self.task = tuple(thresholds), task
        for name in ("correct", "removed"):
            self.add_state(name, torch.zeros(2, len(thresholds), dtype=torch.long), "sum")
        for name in ("images", "patches"):
            self.add_state(name, torch.tensor(0), "sum")
        for name in ("outputs", "labels") if task != "multiclass" else ():
            self.add_state(name, [], "cat")

    def update(self, model: PatchModel, images: Tensor, labels: Tensor) -> None:
        """Add a batch."""
        if self.task == "multiclass":
            correct, removed = threshold_outcomes(model, images, labels, self.thresholds)
            self.correct += correct.sum(0)
        else:
            outputs, removed = _threshold_outputs(model, images, self.thresholds)
            self.outputs.append(outputs.float().flatten())
            self.labels.append(labels.float().flatten())
        self.removed += removed.sum((0, 3, 4))
        self.images += len(images)
        self.patches += removed[:, 0, 0].numel()

    def compute(self) -> dict[str, Tensor]:
        """Return the thresholds and four curves. All but R² are shares in [0, 1]."""
        name, scores, masked = MAIN_SCORES[self.task], self._scores(), self.removed / self.patches
        return {
            "threshold": torch.tensor(self.thresholds, device=self.device),
            f"{name}_without_unimportant": scores[0],
            "masked_unimportant": masked[0],
            f"{name}_without_important": scores[1],
            "masked_important": masked[1],
        }

    def _scores(self) -> Tensor:
        if self.task == "multiclass":
            return self.correct / self.images
        labels = dim_zero_cat(self.labels).cpu().double().view(int(self.images), -1)
        outputs = dim_zero_cat(self.outputs).cpu().view(len(labels), -1, labels.shape[1])
        score = ranking_scores if self.task == "multilabel" else error_scores
        points = [score(one.double(), labels)[MAIN_SCORES[self.task]] for one in outputs.unbind(1)]
        return torch.stack(points).nanmean(1).view(2, -1).float().to(self.device)
