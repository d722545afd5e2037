"""A grid of equal cells over an image, on which maps of any resolution can be compared."""

from typing import Literal, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

#: How a coarse map is enlarged: smoothly, or with each of its cells flat.
Upsampling: TypeAlias = Literal["bilinear", "nearest"]


def grid_shape(grid: int, images: Tensor) -> tuple[int, int]:
    """Return the rows and columns of a square grid, which are no more than the pixels."""
    return min(grid, images.shape[-2]), min(grid, images.shape[-1])


def cell_indices(shape: tuple[int, int], images: Tensor) -> Tensor:
    """Return the (H, W) number of the cell that holds each pixel's centre, row by row.

    Example:
        >>> cell_indices((2, 2), torch.zeros(2, 4))
        tensor([[0, 0, 1, 1],
                [2, 2, 3, 3]])
    """
    rows, columns = (
        (2 * torch.arange(side, device=images.device) + 1) * cells // (2 * side)
        for side, cells in zip(images.shape[-2:], shape, strict=True)
    )
    return rows[:, None] * shape[1] + columns


def cell_means(maps: Tensor, shape: tuple[int, int], upsampling: Upsampling = "bilinear") -> Tensor:
    """Return the mean of (..., h, w) maps over each cell. A coarser map is first enlarged.

    A value that two cells share counts for each by its area there. The sums are in float64, so
    that the cells of a flat region stay equal.

    Example:
        >>> cell_means(torch.tensor([[3.0, 0.0, 9.0]]), (1, 2))
        tensor([[2., 6.]])
    """
    if maps.shape[-2:] == shape:
        return maps
    wide = (maps.cpu() if maps.is_mps else maps).double().reshape(-1, 1, *maps.shape[-2:])
    if upsampling == "bilinear":
        wide = F.interpolate(wide, tuple(map(max, shape, wide.shape[2:])), mode="bilinear")
    rows, columns = (_shares(cells, wide, axis) for cells, axis in zip(shape, (2, 3), strict=True))
    return (rows @ wide @ columns.T).float().reshape(*maps.shape[:-2], *shape).to(maps)


def _shares(cells: int, maps: Tensor, axis: int) -> Tensor:
    """Return the (cells, side) share of each cell that each place along an axis covers."""
    side = maps.shape[axis]
    starts = torch.arange(cells, device=maps.device)[:, None] * side
    places = torch.arange(side, device=maps.device) * cells
    overlap = (starts + side).minimum(places + cells) - starts.maximum(places)
    return overlap.clamp(min=0).double() / side
