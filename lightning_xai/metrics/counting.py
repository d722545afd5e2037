"""Whether a map of the counting task shows what the classifier needs."""

from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Attribution
from lightning_xai.core.checks import check_images
from lightning_xai.core.errors import check_choice
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.maps import if_finite, maps_to_pool, raw_maps

Scaling = Literal["none", "max", "range", "best"]

_SIDE = 3
# Half precision keeps about this much of a pixel.
_TOLERANCE = 0.01


def counting_faithfulness(
    attribution: Attribution, images: Tensor, scaling: Scaling = "none"
) -> Tensor:
    """Return (B, K): 1 if the cells above 0.5 are exactly the red ones or exactly the others.

    Either set is enough to count, and nothing less is: section 3.2 of "Vision DiffMask: Faithful
    Interpretation of Vision Transformers with Differentiable Patch Masking". A cell's value is the
    map's mean over it. A map that shows nothing is right for 0 and 9 red cells, and scores 0.2.

    Args:
        attribution: Maps of any resolution. One that is not finite gets NaN.
        images: (B, 3, H, W). Any that is not a 3×3 grid of pure colours gets NaN.
        scaling: How a map's nine values meet the threshold. ``none`` takes them as they are, which
            suits a mask. ``max`` divides them by the largest, if that is positive. ``range``
            stretches them from 0 to 1, as a heatmap is drawn. ``best`` grants each image whichever
            threshold suits it, and so is an upper bound for every scaling.
    """
    check_choice("scaling", scaling, get_args(Scaling))
    values = raw_maps(attribution, images).float()
    check_images(images)
    if images.shape[2] % _SIDE or images.shape[3] % _SIDE:
        return values.new_full(values.shape[:2], torch.nan)
    red, is_grid = _red_cells(images.to(values))
    maps = maps_to_pool(attribution, (_SIDE, _SIDE)).float()
    # Once each value is repeated three times both ways, every cell covers whole values.
    tripled = F.interpolate(maps, scale_factor=_SIDE, mode="nearest-exact")
    cells = F.avg_pool2d(tripled, maps.shape[2:]).flatten(2)
    red = red[:, None]
    if scaling == "best":
        faithful = _lie_above(cells, red) | _lie_above(cells, ~red)
    else:
        marked = _marked(cells, scaling)
        faithful = (marked == red).all(2) | (marked != red).all(2)
    return if_finite(faithful.float().where(is_grid[:, None], torch.nan), values)


class CountingFaithfulness(ImageMetric):
    """The mean of :func:`counting_faithfulness` over images.

    Args:
        scaling: ``none``, ``max``, ``range`` or ``best``: how a map meets the threshold of 0.5.

    Example:
        >>> red = torch.eye(3)[None, None]
        >>> images = torch.cat([red, 1 - red, 0 * red], dim=1)
        >>> attribution = Attribution(0.3 * red, torch.tensor([[3]]))
        >>> [CountingFaithfulness(scaling)(attribution, images) for scaling in ("none", "max")]
        [tensor(0.), tensor(1.)]
    """

    description = "How often the map marks exactly the red cells, or exactly the others."
    higher_is_better = True

    def __init__(self, scaling: Scaling = "none", **options: Any) -> None:
        super().__init__(**options)
        check_choice("scaling", scaling, get_args(Scaling))
        self.scaling = scaling

    def scores(self, attribution: Attribution, images: Tensor) -> Scores:
        """Score a batch."""
        return Scores(counting_faithfulness(attribution, images, self.scaling))


def _red_cells(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return which cells are red, as (B, 9), and which images are grids at all, as (B,)."""
    cells = images.unflatten(3, (_SIDE, -1)).unflatten(2, (_SIDE, -1))
    colors = cells[:, :, :, :1, :, :1]
    flat = (cells - colors).abs().flatten(1).amax(1) < _TOLERANCE
    colors = colors.flatten(2)
    pure = (colors.amax(1) - colors.amin(1) > 1 - _TOLERANCE).all(1)
    return colors[:, 1:].amax(1) < _TOLERANCE, flat & pure


def _marked(cells: Tensor, scaling: Scaling) -> Tensor:
    if scaling == "none":
        return cells > 0.5
    low, high = cells.aminmax(dim=2, keepdim=True)
    return cells > (high.clamp(min=0) if scaling == "max" else low + high) / 2


def _lie_above(cells: Tensor, upper: Tensor) -> Tensor:
    return cells.where(upper, torch.inf).amin(2) > cells.where(~upper, -torch.inf).amax(2)
