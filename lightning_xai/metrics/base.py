"""The state and the checks that metrics share."""

import inspect
import itertools
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import Attribution, Classifier, Explainer, InputError, Task
from lightning_xai.core.tasks import TASKS, require_task

#: The names of the arguments that a metric may take.
VOCABULARY = ("attribution", "masks", "model", "images", "labels", "explainer")
# Integer sums do not depend on their order, so the number of processes changes no mean.
_STEPS_PER_UNIT = 2**30
_SERIAL_NUMBERS = itertools.count()


class ImageMean(Metric):
    """The mean of a score over images and targets; NaN while there are none.

    Attributes:
        count: How many scores were added in this process.
        description: What it measures, in a sentence that a report shows.
        curve_axes: The labels of its curve's x and y axes in a report, if it has a curve.
    """

    description: ClassVar[str] = ""
    curve_axes: ClassVar[tuple[str, str]] = ("point", "mean score")

    is_differentiable = False
    full_state_update = False

    units: Tensor
    total: Tensor
    count: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Whole units are kept apart, since a regression's scores can be large enough to overflow.
        self.add_state("units", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")
        # A MetricCollection takes metrics whose states agree after one batch for the same metric.
        self.add_state("serial", torch.tensor(next(_SERIAL_NUMBERS)), dist_reduce_fx="max")

    def wording(self, task: Task) -> tuple[str, tuple[str, str]]:
        """Return the ``description`` and the ``curve_axes`` that hold for a model of this task."""
        return self.description, self.curve_axes

    def add(self, scores: Tensor) -> None:
        """Count each finite score once."""
        scores = scores.detach().float().to(self.total.device)
        finite = scores.isfinite()
        whole = (known := scores.where(finite, 0)).trunc()
        self.units += whole.long().sum()
        self.total += ((known - whole) * _STEPS_PER_UNIT).round().long().sum()
        self.count += finite.sum()

    def compute(self) -> Tensor:
        """Return the mean."""
        return self.units / self.count + self.total / self.count / _STEPS_PER_UNIT


@dataclass(frozen=True, eq=False)
class Scores:
    """A metric's result for each image and target.

    Attributes:
        values: (B, K), NaN where the metric does not apply.
        curves: (B, K, P), if each value sums up a curve.
        points: (P,) positions of the curves' points.
    """

    values: Tensor
    curves: Tensor | None = None
    points: Tensor | None = None

    @classmethod
    def from_curves(cls, curves: Tensor) -> "Scores":
        """Return the areas under (B, K, P) curves whose points are evenly spaced from 0 to 1."""
        points = torch.linspace(0, 1, curves.shape[2], device=curves.device)
        return cls(torch.trapezoid(curves, dx=1 / (len(points) - 1)), curves, points)


class ImageMetric(ImageMean):
    """A score for each image and target, and their mean: one column of a comparison.

    A subclass writes :meth:`scores`, declares ``higher_is_better``, and keeps each setting in an
    attribute of its argument's name, from which the protocol is stored.

    Attributes:
        tasks: The tasks for which its score has a meaning. Other models are refused.

    Example:
        >>> class Peak(ImageMetric):
        ...     higher_is_better = True
        ...
        ...     def scores(self, attribution):
        ...         return Scores(attribution.values.amax((2, 3)))
        >>> Peak()(attribution=Attribution(torch.eye(2)[None, None], torch.tensor([[0]])))
        tensor(1.)
    """

    tasks: ClassVar[tuple[Task, ...]] = TASKS

    @abstractmethod
    def scores(self, *args: Any, **inputs: Any) -> Scores:
        """Score a batch, taking arguments by the names in ``VOCABULARY``."""

    @property
    def required(self) -> tuple[str, ...]:
        """The optional arguments of :meth:`scores` that these settings cannot do without."""
        return ()

    @classmethod
    def check_task(cls, task: Task) -> None:
        """Refuse a task that is not among :attr:`tasks`."""
        remedy = (
            "Deletion and insertion follow a regression's value." if task == "regression" else ""
        )
        require_task(task, cls.tasks, cls.__name__, remedy)

    def check(self, model: Classifier, explainer: Explainer) -> None:
        """Raise ``InputError`` if the score would be meaningless for this pairing."""

    def _filter_kwargs(self, **inputs: Any) -> dict[str, Any]:
        """Take, from a MetricCollection, only the inputs that :meth:`scores` names."""
        taken = inspect.signature(self.scores).parameters
        return {name: value for name, value in inputs.items() if name in taken}

    def update(self, *args: Any, **inputs: Any) -> None:
        """Add the scores that apply. Inputs that only other metrics take are passed over."""
        unused = set(VOCABULARY) - inspect.signature(self.scores).parameters.keys()
        values = self.scores(*args, **{k: v for k, v in inputs.items() if k not in unused}).values
        self.add(values)


def unit_values(attribution: Attribution) -> Tensor:
    """Return the (B, K, h, w) maps in float32, refusing any that leave [0, 1]."""
    values = attribution.values.detach().float()
    if not ((values >= 0) & (values <= 1)).all():
        raise InputError(
            f"The maps range from {float(values.min()):.3g} to {float(values.max()):.3g}, and this "
            "metric reads them as importance in [0, 1]. Give it a patch_size, or scale them to "
            "that range first."
        )
    return values
