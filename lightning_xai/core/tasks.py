"""What a model's outputs stand for: one class of many, separate labels, or quantities."""

from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.errors import UnsupportedModelError

Task: TypeAlias = Literal["multiclass", "multilabel", "regression"]
TASKS: tuple[Task, ...] = get_args(Task)
#: The tasks whose outputs are logits, and so give probabilities.
CLASSIFICATION: tuple[Task, ...] = ("multiclass", "multilabel")
#: The probability from which a multi-label model predicts a label.
THRESHOLD = 0.5
#: Each task as a sentence names it.
TASK_WORDS: Mapping[Task, str] = {
    "multiclass": "single-label",
    "multilabel": "multi-label",
    "regression": "regression",
}
_SPELLINGS: Mapping[str, Task] = {
    "multiclass": "multiclass",
    "singlelabel": "multiclass",
    "multilabel": "multilabel",
    "regression": "regression",
}


def predictions(outputs: Tensor, task: Task) -> Tensor:
    """Return what (B, C) outputs predict: a softmax, separate sigmoids, or the values themselves.

    Example:
        >>> [predictions(torch.zeros(1, 4), task)[0, 0].item() for task in TASKS]
        [0.25, 0.5, 0.0]
    """
    if task == "regression":
        return outputs
    return outputs.softmax(1) if task == "multiclass" else outputs.sigmoid()


def log_probabilities(logits: Tensor, task: Task) -> Tensor:
    """Return the logarithms of :func:`predictions`, which stay exact where those round to 0."""
    require_task(task, CLASSIFICATION, "A probability")
    return logits.log_softmax(1) if task == "multiclass" else F.logsigmoid(logits)


def log_outcomes(logits: Tensor, task: Task) -> Tensor:
    """Return :func:`log_probabilities`, and for separate labels then those of their absence."""
    return log_probabilities(
        torch.cat([logits, -logits], 1) if task == "multilabel" else logits, task
    )


def outcome_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Return the (B,) KL(first ‖ second) of two results of :func:`log_outcomes`, in nats."""
    probabilities = first.exp()
    return (probabilities * (first - second)).where(probabilities != 0, 0).sum(1).clamp(min=0)


def divergence(first: Tensor, second: Tensor, task: Task) -> Tensor:
    """Return the (B,) KL(first ‖ second) of two sets of logits, in nats, summed over labels."""
    return outcome_divergence(log_outcomes(first, task), log_outcomes(second, task))


def require_task(task: Task, allowed: Collection[Task], subject: str, remedy: str = "") -> None:
    """Refuse a task for which a method or a metric has no meaning."""
    if task not in allowed:
        kinds = " or ".join(TASK_WORDS[one] for one in allowed)
        raise UnsupportedModelError(
            f"{subject} has no meaning for a {TASK_WORDS[task]} model. It needs a {kinds} one. "
            f"{remedy}".rstrip()
        )


def task_in_config(config: Mapping[str, object]) -> Task | None:
    """Return the task that a model's stored settings state, in any usual spelling.

    Example:
        >>> task_in_config({"problem_type": "multi_label_classification"}), task_in_config({})
        ('multilabel', None)
    """
    for key in ("problem_type", "task", "multi_label", "multilabel"):
        stated = key if config.get(key) is True else str(config.get(key))
        letters = "".join(filter(str.isalpha, stated.lower())).removesuffix("classification")
        if letters in _SPELLINGS:
            return _SPELLINGS[letters]
    return None
