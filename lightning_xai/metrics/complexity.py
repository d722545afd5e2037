"""How widely a map is spread."""

from typing import Any, get_args

import torch
from torch import Tensor

from lightning_xai.core import Attribution
from lightning_xai.core.cells import Upsampling, cell_means
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.maps import (
    finite_or_zero,
    if_finite,
    maps_to_pool,
    raw_maps,
    unit_peak,
)


def complexity(attribution: Attribution, **settings: Any) -> Tensor:
    """Return the (B, K) entropies. :class:`Complexity` lists the settings."""
    return Complexity(**settings).scores(attribution).values


class Complexity(ImageMetric):
    """The entropy in nats of |map| / Σ|map|, over the cells of a grid.

    From "Evaluating and Aggregating Feature-based Model Explanations". An entropy grows with the
    resolution, so all maps are read on one grid. One bright cell is perfect wherever it lies, so
    this says only how easy a map is to read. An empty map has no score.

    Args:
        grid: The cells along each side. A flat map scores 2 ln ``grid``.
        upsampling: How a map that is coarser than the grid is enlarged.

    Example:
        >>> half = torch.tensor([[[[3.0, 0.0], [0.0, -3.0]]]])
        >>> Complexity(grid=2)(attribution=Attribution(half, torch.tensor([[0]]))).exp()
        tensor(2.)
    """

    description = "How widely the map is spread: its entropy on a common grid."
    higher_is_better = False

    def __init__(self, grid: int = 14, upsampling: Upsampling = "bilinear", **options: Any) -> None:
        super().__init__(**options)
        check_int("grid", grid, 2)
        check_choice("upsampling", upsampling, get_args(Upsampling))
        self.grid, self.upsampling = grid, upsampling

    def scores(self, attribution: Attribution) -> Scores:
        """Return each map's entropy."""
        shape = self.grid, self.grid
        sizes = unit_peak(finite_or_zero(maps_to_pool(attribution, shape)).abs())
        cells = cell_means(sizes, shape, self.upsampling).flatten(2)
        entropies = torch.special.entr(cells / cells.sum(2, keepdim=True)).sum(2)
        return Scores(if_finite(entropies.float(), raw_maps(attribution)))
