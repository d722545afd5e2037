"""How well a multi-label or a regression model predicts, over all the images of a split."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_xai.core import Task
from lightning_xai.core.tasks import THRESHOLD

#: The score by which a task's predictions are summed up in one number, where higher is better.
MAIN_SCORES: dict[Task, str] = {"multiclass": "accuracy", "multilabel": "auroc", "regression": "r2"}

_NAMES_SHOWN = 5


def has_both_values(labels: Tensor) -> Tensor:
    """Return which of (N, C) labels are present in some image and absent from another."""
    present = labels > 0.5
    return present.any(0) & ~present.all(0)


def ranking_scores(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return each label's (C,) ``auroc`` and ``average_precision``, from (N, C) values.

    Both are NaN for a label that all images have, or none, or that has a NaN. Logits are ranked as
    they are, since their sigmoids round to ties.

    Example:
        >>> logits, labels = torch.tensor([[3.0, 2.0, 1.0]]).T, torch.tensor([[1.0, 0.0, 1.0]]).T
        >>> {name: round(v.item(), 3) for name, v in ranking_scores(logits, labels).items()}
        {'auroc': 0.5, 'average_precision': 0.833}
    """
    scores, present = logits.T.contiguous(), labels.T.contiguous() > 0.5
    positives = scores.where(present, -torch.inf).sort().values
    negatives = scores.where(~present, -torch.inf).sort().values

    def count(ordered: Tensor, with_ties: bool) -> Tensor:
        above = len(logits) - torch.searchsorted(ordered, scores, right=not with_ties)
        return above.to(scores.dtype)

    def mean_over_positives(values: Tensor) -> Tensor:
        means = values.where(present, 0).sum(1) / present.sum(1)
        return means.where(has_both_values(labels) & ~logits.isnan().any(0), torch.nan)

    hits, false_alarms = count(positives, True), count(negatives, True)
    outranked = (false_alarms + count(negatives, False)) / 2 / (~present).sum(1, keepdim=True)
    return {
        "auroc": mean_over_positives(1 - outranked),
        "average_precision": mean_over_positives(hits / (hits + false_alarms)),
    }


def decision_scores(probabilities: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return each label's (C,) ``sensitivity`` and ``specificity``, at a probability of 0.5.

    A score is NaN if the images that it needs, with the label or without it, are missing.
    """
    present, found = labels > 0.5, probabilities >= THRESHOLD
    return {
        "sensitivity": (found & present).sum(0).to(labels) / present.sum(0),
        "specificity": (~found & ~present).sum(0).to(labels) / (~present).sum(0),
    }


def error_scores(outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return each quantity's (C,) ``mae``, ``rmse`` and ``r2``, from (N, C) values.

    R² is NaN for a quantity that is the same in all images.
    """
    squares, varies = (outputs - labels).square().mean(0), (labels != labels[:1]).any(0)
    return {
        "mae": (outputs - labels).abs().mean(0),
        "rmse": squares.sqrt(),
        "r2": (1 - squares / labels.var(0, correction=0)).where(varies, torch.nan),
    }


class TaskScores(Metric):
    """The means of :func:`ranking_scores` or :func:`error_scores` over the columns that have them.

    It keeps every output, so the scores are exact for any batches and any number of processes.
    Several quantities may have different units, so each also gets scores of its own, such as
    ``mae_age``.

    Args:
        task: ``multilabel`` or ``regression``.
        names: Of the columns.
        warn: Whether to name the columns that are left out of a mean, once for each set of them.
    """

    full_state_update = False

    outputs: list[Tensor]
    labels: list[Tensor]

    def __init__(self, task: Task, names: Sequence[str], warn: bool = False) -> None:
        super().__init__(compute_with_cache=False)
        self.task, self.names, self.warn = task, list(names), warn
        self._warned: set[tuple[str, ...]] = set()
        # Flat and in float32: processes can share no other kind of list if one of them is empty.
        self.add_state("outputs", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        """Add (B, C) logits or quantities, and their truth."""
        self.outputs.append(outputs.detach().float().flatten())
        self.labels.append(labels.float().flatten())

    def compute(self) -> dict[str, Tensor]:
        """Return the scores by name."""
        outputs, labels = (
            dim_zero_cat(values).cpu().double().view(-1, len(self.names))
            for values in (self.outputs, self.labels)
        )
        columns = (ranking_scores if self.task == "multilabel" else error_scores)(outputs, labels)
        if self.warn and outputs.isfinite().all():
            self._name_left_out(columns[MAIN_SCORES[self.task]].isnan().tolist())
        scores = {name: values.nanmean() for name, values in columns.items()}
        if self.task == "regression" and len(self.names) > 1:
            for at, column in enumerate(self.names):
                # In the name of a logged score, a slash separates the split.
                suffix = column.replace("/", "_")
                scores |= {f"{name}_{suffix}": values[at] for name, values in columns.items()}
        if not outputs.isfinite().all():
            scores = {name: value * torch.nan for name, value in scores.items()}
        return {name: value.float().to(self.device) for name, value in scores.items()}

    def _name_left_out(self, flags: list[bool]) -> None:
        names = tuple(name for name, flag in zip(self.names, flags, strict=True) if flag)
        if names and names not in self._warned:
            self._warned.add(names)
            logging.getLogger(__name__).warning(
                "%d of the %d columns have one value in all the scored images, and are left out of "
                "%s: %s%s.",
                len(names),
                len(self.names),
                "R²" if self.task == "regression" else "the mean AUROC and average precision",
                ", ".join(names[:_NAMES_SHOWN]),
                ", …" if len(names) > _NAMES_SHOWN else "",
            )
