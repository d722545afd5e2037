"""The cells in which AHA ranks and masks an image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import InputError

_EDGE_BLUR = 1.0  # σ, in pixels.


def check_grid(cells: int, size: tuple[int, ...]) -> None:
    """Refuse a grid whose cells would be smaller than a pixel."""
    if cells > min(size):
        raise InputError(
            f"A grid of {cells}×{cells} cells is larger than images of {size[0]}×{size[1]}. Give "
            f"grid_sizes of at most {min(size)}, or use larger images."
        )


class Grid:
    """G×G cells over an image. A shift makes the cells along its border wider or narrower.

    Args:
        cells: G.
        like: (..., H, W), which gives the size, device and type.
        shift: Down and to the right, in cells, each from −0.5 to 0.5.

    Example:
        >>> maps = torch.arange(16.0).view(1, 4, 4)
        >>> Grid(2, maps).pool(maps)
        tensor([[ 2.5000,  4.5000, 10.5000, 12.5000]])
    """

    def __init__(self, cells: int, like: Tensor, shift: tuple[float, float] = (0.0, 0.0)) -> None:
        size = tuple(like.shape[-2:])
        check_grid(cells, size)
        self.cells = cells
        # Built in float64, which autocast leaves alone.
        members = [_members(cells, *axis).double() for axis in zip(size, shift, strict=True)]
        self._means = [(axis / axis.sum(0)).to(like) for axis in members]
        self._spreads = [(_blur(len(axis)) @ axis).to(like) for axis in members]

    def pool(self, maps: Tensor) -> Tensor:
        """Return each cell's mean: (..., H, W) to (..., G²)."""
        return (self._means[0].T @ maps @ self._means[1]).flatten(-2)

    def spread(self, masks: Tensor) -> Tensor:
        """Give each pixel its cell's value, and blur the edges: (..., G²) to (..., H, W)."""
        return self._spreads[0] @ masks.unflatten(-1, (self.cells, -1)) @ self._spreads[1].T


def _members(cells: int, pixels: int, shift: float) -> Tensor:
    """Return (pixels, cells), with 1 where a pixel's centre lies in a cell."""
    places = (torch.arange(pixels, dtype=torch.float64) + 0.5) * cells / pixels - shift
    return F.one_hot((places.ceil().long() - 1).clamp(0, cells - 1), cells)


def _blur(pixels: int) -> Tensor:
    distances = (torch.arange(pixels)[:, None] - torch.arange(pixels)).double() / _EDGE_BLUR
    weights = (-(distances**2) / 2).exp() * (distances.abs() <= 3)
    return weights / weights.sum(1, keepdim=True)
