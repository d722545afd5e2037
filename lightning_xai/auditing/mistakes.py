"""How often a model is wrong, on which images, and which of their labels may be wrong instead."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import optimize, special

from lightning_xai.auditing.predictions import Predictions
from lightning_xai.core import Task
from lightning_xai.core.errors import counted
from lightning_xai.core.tasks import THRESHOLD
from lightning_xai.metrics.task_scores import error_scores
from lightning_xai.results.report.labels import listed
from lightning_xai.results.report.statistics import ALPHA, ImageTotals, estimates

#: The share of a regression's images, those with the largest errors, that count as its mistakes.
LARGEST_ERRORS = 0.05
# The mean confidence of fewer images says little about their class.
_FEWEST_FOR_THRESHOLD = 5
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Score:
    """A number with its 95% interval. What the images cannot tell is ``None``.

    Attributes:
        value: The number.
        low: The interval's lower end.
        high: Its upper end.
        images: How many it is taken over.
    """

    value: float | None
    low: float | None
    high: float | None
    images: int


@dataclass(frozen=True)
class ClassScores:
    """How the model does on one class, label or target.

    Attributes:
        name: Its name.
        images: How many have it. For a regression, all.
        scores: ``accuracy`` and ``precision`` of a class; ``sensitivity`` and ``specificity`` of a
            label; ``mae``, ``rmse``, ``bias`` and ``r2`` of a target.
        missed: How many images have it, and are not given it. ``None`` for a regression.
        added: How many are given it, and do not have it. Likewise.
    """

    name: str
    images: int
    scores: dict[str, Score]
    missed: int | None = None
    added: int | None = None


@dataclass(frozen=True)
class Confusion:
    """A cell of the confusion matrix that is not empty.

    Attributes:
        label: The class of the images.
        predicted: The class that they are given.
        images: How many there are.
        outside: Whether that is one of the model's classes that the data does not have.
    """

    label: str
    predicted: str
    images: int
    outside: bool


@dataclass(frozen=True)
class Mistake:
    """An image about which the model is wrong.

    Attributes:
        id: The image.
        row: Its place in the predictions.
        label: What the data says, as a text.
        predicted: What the model says.
        confidence: The probability of the wrong answer: with several labels, of the most confident
            wrong one. ``None`` for a regression.
        predicted_output: The model's output for the predicted class, for the worst label that is
            wrongly added, or for the worst target. ``None`` if no label is added.
        true_output: That for the true class, or for the worst label that is missed, if any.
        may_be_mislabelled: Whether the model is so sure that the label deserves a second look.
        missed: Of several labels, those that the model misses, worst first.
        added: Those that it wrongly adds.
        error: For a regression, the worst target's prediction less its label.
    """

    id: str
    row: int
    label: str
    predicted: str
    confidence: float | None
    predicted_output: int | None
    true_output: int | None
    may_be_mislabelled: bool = False
    missed: list[str] = field(default_factory=list)
    added: list[str] = field(default_factory=list)
    error: float | None = None


@dataclass(frozen=True)
class Performance:
    """How well a model predicts some images.

    Attributes:
        task: How it is judged.
        images: How many there are.
        groups: How many remain if copies, and the images of one patient, count once.
        accuracy: With several labels, the share of images with all of them right. ``None`` for a
            regression.
        classes: In the data's order.
        confusion: For ``multiclass``, the cells that are not empty, the diagonal included: by
            label, and then the fullest first.
        mistakes: The most confident first. For a regression, the largest errors.
        summary: All this in a few sentences.
    """

    task: Task
    images: int
    groups: int
    accuracy: Score | None
    classes: list[ClassScores]
    confusion: list[Confusion]
    mistakes: list[Mistake]
    summary: str

    def stored(self) -> dict[str, Any]:
        """Return the values that JSON can hold."""
        return asdict(self)


def find_mistakes(predictions: Predictions) -> Performance:
    """Score the predictions, and list the wrong ones.

    A label may be wrong if the model gives another class of the data at least the mean probability
    that the images of that class get, and at least a half, while the label gets less than its own
    mean. These are the thresholds of "Confident Learning: Estimating Uncertainty in Dataset
    Labels"; the half is added, so that a class which the model has not learned accuses no label.
    Each of several labels is treated as two classes, present and absent.
    """
    task, count = predictions.task, len(predictions)
    find = {"multiclass": _of_classes, "multilabel": _of_labels, "regression": _of_targets}[task]
    classes, mistakes = find(predictions)
    accuracy = None if task == "regression" else share(predictions.correct, predictions.groups)
    groups = len(np.unique(predictions.groups))
    confusion = _confusion(predictions) if task == "multiclass" else []
    summary = _summary(task, count, groups, accuracy, classes, mistakes)
    if task == "multiclass" and (reordered := _accuracy_in_another_order(predictions)):
        summary += (
            f" With its class names in another order, it would be right on {reordered:.1%}. Check "
            "their order before you trust this audit."
        )
    return Performance(task, count, groups, accuracy, classes, confusion, mistakes, summary)


def share(hits: np.ndarray, groups: np.ndarray) -> Score:
    """Return the share of (N,) booleans that are true, with Wilson's interval.

    The images of one group are not independent, so the interval is that of the number of
    independent images whose share would vary as much. That number is never below what it would be
    if each group's images always agreed, and is taken to be so if all images agree.

    Example:
        >>> alone, in_pairs = (share(np.ones(20, bool), np.arange(20) // n) for n in (1, 2))
        >>> round(alone.low, 2), round(in_pairs.low, 2)
        (0.84, 0.72)
    """
    if not (count := len(hits)):
        return Score(None, None, None, 0)
    sums, sizes = ImageTotals.of(hits, np.unique(groups, return_inverse=True)[1])
    value, z = float(hits.mean()), special.ndtri(1 - ALPHA / 2)
    effective, residuals = count**2 / (sizes @ sizes), sums - value * sizes
    if 0 < value < 1 and len(sizes) > 1:
        # The jackknife, which leaves out a group at a time, holds up best when their sizes differ.
        variance = (1 - 1 / len(sizes)) * np.square(residuals / (count - sizes)).sum()
        # The variance is itself an estimate, from few groups.
        variance *= (special.stdtrit(max(effective - 1, 1), 1 - ALPHA / 2) / z) ** 2
        effective = np.clip(value * (1 - value) / max(variance, 1e-300), effective, count)
    pull = z**2 / effective
    centre = (value + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
    low, high = np.clip([centre - reach, centre + reach], [0, value], [value, 1]).tolist()
    return Score(value, low, high, count)


def _of_classes(predictions: Predictions) -> tuple[list[ClassScores], list[Mistake]]:
    labels, correct, groups = predictions.labels, predictions.correct, predictions.groups
    names, said = predictions.names, _said(predictions)
    own = predictions.label_probabilities.astype(float)
    classes, thresholds = [], []
    for at, name in enumerate(names):
        has, given = np.flatnonzero(labels == at), np.flatnonzero(said == at)
        scores = {
            "accuracy": share(correct[has], groups[has]),
            "precision": share(correct[given], groups[given]),
        }
        missed, added = (int((~correct[rows]).sum()) for rows in (has, given))
        classes.append(ClassScores(name, len(has), scores, missed, added))
        thresholds.append(_threshold(own[has], own))

    def mistake(row: int) -> Mistake:
        top, probabilities = predictions.top[row], predictions.top_probabilities[row]
        label, other = labels[row], said[row]
        outputs = predictions.outputs[other] if other >= 0 else top[:1]
        confidence = min(float(probabilities[np.isin(top, outputs)].sum()), 1.0)
        is_sure = other >= 0 and confidence >= thresholds[other]
        return Mistake(
            id=predictions.ids[row],
            row=row,
            label=names[label],
            predicted=names[other] if other >= 0 else predictions.output_names[top[0]],
            confidence=confidence,
            predicted_output=int(top[0]),
            true_output=int(predictions.label_outputs[row]),
            may_be_mislabelled=bool(is_sure and own[row] < thresholds[label]),
        )

    mistakes = map(mistake, np.flatnonzero(~correct).tolist())
    # Probabilities near 1 round to ties, and the margins do not.
    order = sorted(mistakes, key=lambda one: (-(one.confidence or 0), predictions.margins[one.row]))
    return classes, order


def _said(predictions: Predictions) -> np.ndarray:
    """Return each image's predicted class. Of two that share an output, that is the right one."""
    return np.where(predictions.correct, predictions.labels, predictions.predicted_labels)


def _threshold(own: np.ndarray, pooled: np.ndarray) -> float:
    """Return the probability from which a class is certain, given those of its own images."""
    return max(float((own if len(own) >= _FEWEST_FOR_THRESHOLD else pooled).mean()), THRESHOLD)


def _confusion(predictions: Predictions) -> list[Confusion]:
    names, said = [*predictions.names, *predictions.output_names], _said(predictions)
    columns = np.where(said >= 0, said, len(predictions.names) + predictions.top[:, 0])
    cells = Counter(zip(predictions.labels.tolist(), columns.tolist(), strict=True))
    return [
        Confusion(
            names[label], names[column], cells[label, column], column >= len(predictions.names)
        )
        for label, column in sorted(cells, key=lambda cell: (cell[0], -cells[cell], cell[1]))
    ]


def _accuracy_in_another_order(predictions: Predictions) -> float | None:
    """Return the accuracy under the best order of the outputs, if that is far higher."""
    if len(predictions) < 10 * len(predictions.names):
        return None
    said = np.unique(predictions.top[:, 0], return_inverse=True)[1]
    counts = np.zeros((len(predictions.names), said.max() + 1))
    np.add.at(counts, (predictions.labels, said), 1)
    best = counts[optimize.linear_sum_assignment(counts, maximize=True)].sum() / len(predictions)
    return float(best) if best >= max(0.7, predictions.correct.mean() + 0.25) else None


def _of_labels(predictions: Predictions) -> tuple[list[ClassScores], list[Mistake]]:
    members, predicted, groups = predictions.members, predictions.predicted, predictions.groups
    names, logits = predictions.names, predictions.logits
    # The log-odds against what the data says of each label.
    against = np.where(members, -logits, logits)
    pooled = np.array([special.expit(-against).mean(dtype=float)])
    classes, thresholds = [], np.zeros((len(names), 2))
    for at, name in enumerate(names):
        has, right = members[:, at], members[:, at] == predicted[:, at]
        scores = {
            "sensitivity": share(right[has], groups[has]),
            "specificity": share(right[~has], groups[~has]),
        }
        missed, added = (int((~right[rows]).sum()) for rows in (has, ~has))
        classes.append(ClassScores(name, int(has.sum()), scores, missed, added))
        own = special.expit(-against[:, at].astype(float))
        thresholds[at] = _threshold(own[~has], pooled), _threshold(own[has], pooled)

    def text(flags: np.ndarray) -> str:
        return " | ".join(names[at] for at in np.flatnonzero(flags)) or "none"

    def mistake(row: int) -> Mistake:
        wrong = np.flatnonzero(members[row] != predicted[row])
        wrong = wrong[np.argsort(-against[row, wrong], kind="stable")]
        missed, added = wrong[members[row, wrong]], wrong[~members[row, wrong]]
        confidences = special.expit(against[row, wrong].astype(float))
        needed = thresholds[wrong, predicted[row, wrong].astype(int)]
        return Mistake(
            id=predictions.ids[row],
            row=row,
            label=text(members[row]),
            predicted=text(predicted[row]),
            confidence=float(confidences[0]),
            predicted_output=_output(predictions, row, added[0]) if len(added) else None,
            true_output=_output(predictions, row, missed[0]) if len(missed) else None,
            may_be_mislabelled=bool((confidences >= needed).any()),
            missed=[names[at] for at in missed],
            added=[names[at] for at in added],
        )

    rows = np.flatnonzero(~predictions.correct)
    rows = rows[np.argsort(-against[rows].max(1), kind="stable")]
    return classes, list(map(mistake, rows.tolist()))


def _output(predictions: Predictions, row: int, name: int) -> int:
    """Return the output that stands for a label or a target: of several, the image's likeliest."""
    own = predictions.outputs[name]
    return int(next((output for output in predictions.top[row] if output in own), own[0]))


def _of_targets(predictions: Predictions) -> tuple[list[ClassScores], list[Mistake]]:
    labels, values = predictions.labels.astype(float), predictions.logits.astype(float)
    errors, count, names = values - labels, len(predictions), predictions.names
    groups = np.unique(predictions.groups, return_inverse=True)[1]
    r2 = error_scores(torch.from_numpy(values), torch.from_numpy(labels))["r2"].tolist()

    def score(*numbers: float) -> Score:
        value, low, high = (float(one) if math.isfinite(one) else None for one in numbers)
        return Score(value, low, high, count)

    classes = []
    for name, error, explained in zip(names, errors.T, r2, strict=True):
        samples = [ImageTotals.of(one, groups) for one in (np.abs(error), error**2, error)]
        mae, squares, bias = (estimate[:3] for estimate in estimates(samples))
        scores = {"mae": score(*mae), "rmse": score(*np.sqrt(squares)), "bias": score(*bias)}
        classes.append(ClassScores(name, count, scores | {"r2": score(explained, *[math.nan] * 2)}))

    # Targets have units of their own, so each one's errors are measured by its deviation.
    sizes = np.abs(errors) / np.where(np.ptp(labels, axis=0) > 0, labels.std(0), 1)

    def text(numbers: np.ndarray) -> str:
        return ", ".join(f"{name} {one:,.4g}" for name, one in zip(names, numbers, strict=True))

    def mistake(row: int) -> Mistake:
        worst = int(sizes[row].argmax())
        return Mistake(
            id=predictions.ids[row],
            row=row,
            label=text(labels[row]),
            predicted=text(values[row]),
            confidence=None,
            predicted_output=_output(predictions, row, worst),
            true_output=None,
            error=float(errors[row, worst]),
        )

    rows = np.argsort(-sizes.max(1), kind="stable")[: math.ceil(LARGEST_ERRORS * count)]
    return classes, [mistake(row) for row in rows.tolist() if sizes[row].any()]


def _summary(
    task: Task,
    count: int,
    groups: int,
    accuracy: Score | None,
    classes: list[ClassScores],
    mistakes: list[Mistake],
) -> str:
    images = counted(count, "image")
    if accuracy is None:
        errors = [f"{one.scores['mae'].value:,.4g} in {one.name}" for one in classes]
        if len(errors) > _NAMES_SHOWN + 1:
            errors[_NAMES_SHOWN:] = [f"others in {len(errors) - _NAMES_SHOWN:,} more targets"]
        sentences = [f"The model is off by {listed(errors)}, on average over {images}."]
        if mistakes:
            largest = counted(len(mistakes), "image")
            sentences.append(f"Its mistakes here are the {largest} with the largest errors.")
    else:
        what = "is wrong" if task == "multiclass" else "gets at least one label wrong"
        sentences = [
            f"The model {what} on {len(mistakes):,} of {images}. It is right on "
            f"{accuracy.value:.1%} (95% interval {accuracy.low:.1%} to {accuracy.high:.1%})."
        ]
    if doubts := sum(one.may_be_mislabelled for one in mistakes):
        sentences.append(
            f"In {counted(doubts, 'mistake')}, it is so sure that the label is worth a look."
        )
    if groups < count:
        sentences.append(
            f"Copies, and the images of one patient or group, are not independent: the intervals "
            f"allow for the {counted(groups, 'group')} that they form."
        )
    return " ".join(sentences)
