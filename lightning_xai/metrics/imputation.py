"""Filling removed pixels so that each is the weighted mean of its eight neighbours.

That is a Laplace equation with the kept pixels as its boundary. It is solved by conjugate
gradients with a multigrid preconditioner, as in "A parallel multigrid Poisson solver for fluids
simulation on large grids", for a batch at once and on the images' device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: An image is done when the estimate of its largest error is below this, in the pixels' unit.
TOLERANCE = 1e-4
_MOST_STEPS = 40
_DAMPING = 0.9


class _Level(NamedTuple):
    """The equation at one resolution.

    Attributes:
        free: (B, 1, h, w), 1 where a value is unknown.
        weights: (1, 1, h, w) sums of the weights of each place's neighbours.
        step: Likewise, what a Jacobi step multiplies a residual by.
    """

    free: Tensor
    weights: Tensor
    step: Tensor

    def residual(self, values: Tensor) -> Tensor:
        """Return by how much each unknown's neighbours outweigh it."""
        return _neighbours(values).addcmul_(self.weights, values, value=-1).mul_(self.free)


def impute(images: Tensor, removed: Tensor) -> Tensor:
    """Return (B, C, H, W) images with their (B, 1, H, W) removed pixels filled in.

    A side's neighbour weighs twice as much as a corner's. Each image must keep a pixel.

    Example:
        >>> ramp = torch.arange(5.0).view(1, 1, 1, 5)
        >>> impute(ramp**2, (ramp > 0) & (ramp < 4)).round()
        tensor([[[[ 0.,  4.,  8., 12., 16.]]]])
    """
    levels, kept = _levels(removed.to(images)), ~removed
    start = (images * kept).sum((2, 3), keepdim=True) / kept.sum((2, 3), keepdim=True)
    filled = torch.where(removed, start, images)
    residual = levels[0].residual(filled)
    direction = estimate = _cycle(levels, residual)
    length = _dot(residual, estimate)
    for _ in range(_MOST_STEPS):
        # An image that is done stays as it is, so the others in its batch do not change it.
        active = estimate.abs().amax((1, 2, 3), keepdim=True) > TOLERANCE
        # Asking an accelerator whether all are done would stall it.
        if images.is_cpu and not active.any():
            break
        change = levels[0].residual(direction)
        distance = (-length / _dot(direction, change)).where(active, 0)
        filled.addcmul_(distance, direction)
        residual.addcmul_(distance, change)
        estimate, before = _cycle(levels, residual), length
        length = _dot(residual, estimate)
        direction = torch.addcmul(estimate, (length / before).where(active, 0), direction)
    return filled


def _levels(free: Tensor) -> list[_Level]:
    """Halve the resolution again and again. A place is unknown only if all its parts are."""
    weights = _neighbours(torch.ones_like(free[:1]))
    level = _Level(free, weights, _DAMPING / weights)
    if max(free.shape[2:]) <= 2:
        return [level]
    return [level, *_levels(-F.max_pool2d(-free, 2, ceil_mode=True))]


def _cycle(levels: list[_Level], residual: Tensor) -> Tensor:
    """Estimate the error that gives this residual: smooth, correct on a coarser grid, smooth."""
    level, *coarser = levels
    error = residual * level.step
    if coarser:
        left = level.residual(error).add_(residual)
        sums = F.avg_pool2d(left, 2, ceil_mode=True, divisor_override=1).mul_(coarser[0].free)
        enlarged = F.interpolate(_cycle(coarser, sums), scale_factor=2)
        error += enlarged[..., : error.shape[2], : error.shape[3]]
    return error.addcmul_(level.residual(error).add_(residual), level.step)


def _neighbours(values: Tensor) -> Tensor:
    """Return the sums of the neighbours, with the weights 1/6 for sides and 1/12 for corners."""
    across = values * 2
    across[..., 1:] += values[..., :-1]
    across[..., :-1] += values[..., 1:]
    total = torch.add(across, values, alpha=-2).mul_(2)
    total[..., 1:, :] += across[..., :-1, :]
    total[..., :-1, :] += across[..., 1:, :]
    return total.div_(12)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2, 3), keepdim=True)
