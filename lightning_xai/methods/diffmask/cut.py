"""Choosing the value above which a map keeps its patch, so that the margin holds on new images."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.methods.diffmask.convergence import MaskEffect

CUTS = (0.001, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_STANDARD_ERRORS = 2.0


class CutSearch(Metric):
    """The mean :class:`MaskEffect` at each of ``CUTS``, over images and processes.

    Args:
        margin: The most mean KL that the chosen cut may cause.

    Example:
        >>> search, same = CutSearch(margin=0.25), torch.ones(5)
        >>> search.update([MaskEffect(cut * same, (1 - cut) * same, same) for cut in CUTS])
        >>> cut, effect = search.compute()
        >>> cut, effect.kept
        (0.2, tensor(0.8000))
    """

    is_differentiable = False
    full_state_update = False

    totals: Tensor
    squares: Tensor
    count: Tensor

    def __init__(self, margin: float) -> None:
        super().__init__()
        self.margin = margin
        self.add_state("totals", torch.zeros(len(CUTS), len(MaskEffect._fields)), "sum")
        self.add_state("squares", torch.zeros(len(CUTS)), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def update(self, effects: Sequence[MaskEffect]) -> None:
        """Add the same images at each cut."""
        values = torch.stack([torch.stack(effect) for effect in effects])
        self.totals += values.sum(2)
        self.squares += values[:, 0].square().sum(1)
        self.count += values.shape[2]

    def compute(self) -> tuple[float, MaskEffect]:
        """Return the highest cut that is safely within the margin, or the lowest, with its means.

        The mean KL of that cut, and of every lower one, lies two standard errors within the margin.
        The cut whose mean just meets it would miss on every second set of new images.
        """
        means = self.totals / self.count
        variances = (self.squares / self.count - means[:, 0] ** 2).relu()
        errors = (variances / (self.count - 1).clamp(min=1)).sqrt()
        safe = (means[:, 0] + _STANDARD_ERRORS * errors <= self.margin).tolist()
        at = max([*safe, False].index(False) - 1, 0)
        return CUTS[at], MaskEffect(*means[at])
