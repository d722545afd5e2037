"""Fixing the level of importance, which cross-entropy leaves open."""

from statistics import NormalDist

import torch
from torch import Tensor, nn

from lightning_xai.core import InputError, require_positive

_MOMENTUM = 0.1
_NORMAL = NormalDist()
# Each quantile is a mean over nearby ranks, or its whole gradient would fall on one patch.
_RANK_WIDTH = 0.05


class Calibration(nn.Module):
    """Batch normalisation by quantiles: ``share`` of the scores come out positive.

    A mean and a variance would not do, because the network learns to move them with a few huge
    scores. Outside training, running values are used, so an image's map is its own.

    Args:
        share: The share of all patches whose importance is to be above 0.5.
        contrast: The spread of the result: its standard deviation, were the scores normal.
    """

    running: Tensor

    def __init__(self, share: float, contrast: float) -> None:
        super().__init__()
        require_positive(contrast=contrast)
        if not 0 < share < 1:
            raise InputError(f"important_share is {share}. Give a share between 0 and 1, or null.")
        # The spread is measured around the level, or the network would crowd its scores there.
        reach = min(share, 1 - share) / 2
        self.ranks = (1 - share - reach, 1 - share + reach, 1 - share)
        self.register_buffer("running", torch.tensor([_NORMAL.inv_cdf(r) for r in self.ranks]))
        self.spread = contrast * (_NORMAL.inv_cdf(self.ranks[1]) - _NORMAL.inv_cdf(self.ranks[0]))

    def forward(self, scores: Tensor) -> Tensor:
        """Return the scores, shifted and scaled."""
        quantiles = self.running
        if self.training:
            quantiles = self._quantiles(scores.flatten())
            self.running.lerp_(quantiles.detach(), _MOMENTUM)
        lower, upper, level = quantiles
        return (scores - level) * (self.spread / (upper - lower + 1e-3))

    def _quantiles(self, scores: Tensor) -> Tensor:
        ranks = (torch.arange(len(scores), device=scores.device) + 0.5) / len(scores)
        wanted = ranks.new_tensor(self.ranks)[:, None]
        weights = (-0.5 * ((ranks - wanted) / _RANK_WIDTH) ** 2).softmax(1)
        return weights.to(scores.dtype) @ scores.sort().values
