"""Deletion and insertion as a loss that a map can descend."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Classifier, InputError, require_positive
from lightning_xai.core.references import REFERENCES, Reference, reference_images
from lightning_xai.methods.aha.grid import Grid
from lightning_xai.methods.aha.passes import MaskedPasses
from lightning_xai.methods.aha.sorting import gumbel_noise, soft_permutation, top_masks
from lightning_xai.models.optimize import optimize

_PEAK_WINDOW = 15


@dataclass(frozen=True)
class SoftCurves:
    """Estimates the areas under the deletion and insertion curves through a soft sort.

    Each call draws a grid, its shift and a reference. One sort serves both curves, since insertion
    keeps what deletion removes. The curves' ends are left out: they carry no gradient, and cancel
    in the difference of the areas. The attributes are described at :class:`AHA`.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)))
        >>> maps = torch.randn(1, 8, 8, requires_grad=True)
        >>> curves = SoftCurves(grid_sizes=(4, 8))
        >>> deletion, insertion = curves(model, torch.rand(1, 3, 8, 8), maps, torch.tensor([[1]]))
        >>> (deletion - insertion).sum().backward()
        >>> maps.grad.shape
        torch.Size([1, 8, 8])
    """

    grid_sizes: tuple[int, int] = (7, 28)
    shift_grid: bool = True
    references: Sequence[Reference] = ("black", "imagenet_mean", "blur")
    points: int = 3
    stratified: bool = True
    noise: float = 1.0
    sinkhorn_rounds: int = 30
    warm_start: bool = True
    chunk_size: int = 16

    def __post_init__(self) -> None:
        require_positive(sinkhorn_rounds=self.sinkhorn_rounds, chunk_size=self.chunk_size)
        if len(self.grid_sizes) != 2 or not 2 <= self.grid_sizes[0] <= self.grid_sizes[1]:
            raise InputError(
                f"grid_sizes is {list(self.grid_sizes)}. Give the fewest and the most cells along "
                "a side, from 2 up, such as [7, 28]."
            )
        if not self.references or not set(self.references) <= set(REFERENCES):
            raise InputError(
                f"references is {self.references!r}. Give a list of {', '.join(REFERENCES)}."
            )
        if self.points < (1 if self.stratified else 3):
            raise InputError(
                f"points is {self.points}. Give at least 1 if they are stratified, and otherwise "
                "at least 3, since they include both ends."
            )
        if not self.noise >= 0:
            raise InputError(f"noise is {self.noise}. Give 0 or more.")

    def __call__(
        self,
        model: Classifier,
        images: Tensor,
        maps: Tensor,
        classes: Tensor,
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the (B,) areas of deletion and of insertion. Only the maps get a gradient.

        Args:
            model: In eval mode.
            images: (B, 3, H, W) in [0, 1].
            maps: (B, H, W) scores, in float32 or float64.
            classes: (B, K). Their probabilities are averaged, and come from the same passes.
            temperature: Of the sort.
            generator: A CPU stream for every draw; by default, torch's own.
        """

        def uniform(*shape: int) -> Tensor:
            device = "cpu" if generator else maps.device
            return torch.rand(shape, generator=generator, device=device)

        size, choice, down, right = uniform(4).tolist()
        fewest, most = self.grid_sizes
        shift = (down - 0.5, right - 0.5) if self.shift_grid else (0.0, 0.0)
        grid = Grid(fewest + int(size * (most - fewest + 1)), maps, shift)
        kind = self.references[int(choice * len(self.references))]
        if self.stratified:
            strata = self.points
            fractions = uniform(len(maps), 2, strata).to(maps) + torch.arange(strata).to(maps)
        else:
            strata = self.points - 1
            fractions = torch.arange(1, strata).to(maps).expand(len(maps), 2, -1)
        with torch.autocast(maps.device.type, enabled=False):
            scores, noise = grid.pool(maps), None
            if self.noise:
                noise = self.noise * gumbel_noise(uniform(*scores.shape, grid.cells**2).to(maps))
            permutation = soft_permutation(
                scores,
                temperature,
                rounds=self.sinkhorn_rounds,
                noise=noise,
                warm_start=self.warm_start,
            )
            deleted, inserted = top_masks(permutation, fractions.flatten(1) / strata).chunk(2, 1)
        visible = torch.cat([1 - deleted, inserted], 1)
        references = reference_images(model, images, kind)
        twin = optimize(model, images.shape[2:])
        passes = MaskedPasses(twin, images, references, classes, self.chunk_size, grid.spread)
        found = passes(visible)
        deletion, insertion = found.unflatten(1, (2, -1)).sum(2).unbind(1)
        return deletion / strata, insertion / strata


def peak_penalty(maps: Tensor) -> Tensor:
    """Return the (B,) mean square of the amount by which a pixel exceeds its 15×15 mean."""
    padded = F.pad(maps[:, None], [_PEAK_WINDOW // 2] * 4, mode="replicate")
    means = F.avg_pool2d(F.avg_pool2d(padded, (1, _PEAK_WINDOW), 1), (_PEAK_WINDOW, 1), 1)
    return (maps - means[:, 0]).relu().square().mean((1, 2))


def with_second_class(logits: Tensor, labels: Tensor) -> Tensor:
    """Return (B, 2) classes: the prediction, then the label or, if they agree, the runner-up.

    Example:
        >>> with_second_class(torch.tensor([[1.0, 3.0, 2.0]] * 2), torch.tensor([0, 1]))
        tensor([[1, 0],
                [1, 2]])
    """
    best, second = logits.topk(2).indices.unbind(1)
    return torch.stack([best, labels.where(labels != best, second)], 1)
