"""The state and the checks that metrics share."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import Attribution, InputError

# Integer sums do not depend on their order, so batch size and process count change nothing.
_STEPS_PER_UNIT = 2**30


class ImageMean(Metric):
    """The mean of a score over images and targets; NaN while there are none.

    Attributes:
        count: How many scores were added in this process.
    """

    is_differentiable = False
    full_state_update = False

    total: Tensor
    count: Tensor

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def add(self, scores: Tensor) -> None:
        """Count each of these finite scores once."""
        self.total += (scores.detach().float() * _STEPS_PER_UNIT).round().long().sum()
        self.count += scores.numel()

    def compute(self) -> Tensor:
        """Return the mean."""
        return self.total / self.count / _STEPS_PER_UNIT


def unit_values(attribution: Attribution) -> Tensor:
    """Return the (B, K, h, w) maps in float32, refusing any that leave [0, 1]."""
    values = attribution.values.detach().float()
    if not ((values >= 0) & (values <= 1)).all():
        raise InputError(
            f"The maps range from {float(values.min()):.3g} to {float(values.max()):.3g}, and this "
            "metric reads them as importance in [0, 1]. Scale them to that range first."
        )
    return values
