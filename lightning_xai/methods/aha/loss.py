"""Deletion and insertion as a loss that a map can descend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Classifier, InputError, require_positive
from lightning_xai.core.hardware import to_device
from lightning_xai.core.references import REFERENCES, Reference, reference_images
from lightning_xai.methods.aha.sorting import gumbel_noise, soft_permutation, top_masks
from lightning_xai.models.optimize import optimize

_PEAK_WINDOW = 15
_EDGE_BLUR = 1.0  # σ, in pixels.
# A chunk's own backward pass is outside a trainer's loss scaling, and would underflow in float16.
_GRADIENT_SCALE = 64.0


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
            images: (B, channels, H, W) in [0, 1].
            maps: (B, H, W) scores, in float32 or float64.
            classes: (B, K). Their probabilities are averaged, and come from the same passes.
            temperature: Of the sort.
            generator: A CPU stream for every draw; by default, torch's own.
        """

        def uniform(*shape: int) -> Tensor:
            device = "cpu" if generator else maps.device
            return torch.rand(shape, generator=generator, device=device).to(maps)

        size, choice, down, right = torch.rand(4, generator=generator).tolist()
        fewest, most = self.grid_sizes
        shift = (down - 0.5, right - 0.5) if self.shift_grid else (0.0, 0.0)
        grid = CellGrid(fewest + int(size * (most - fewest + 1)), maps, shift)
        kind = self.references[int(choice * len(self.references))]
        if self.stratified:
            strata = self.points
            fractions = uniform(len(maps), 2, strata) + torch.arange(strata, device=maps.device)
        else:
            strata = self.points - 1
            fractions = (
                torch.arange(1, strata, device=maps.device).to(maps).expand(len(maps), 2, -1)
            )
        with torch.autocast(maps.device.type, enabled=False):
            scores, noise = grid.pool(maps), None
            if self.noise:
                noise = self.noise * gumbel_noise(uniform(*scores.shape, grid.cells**2))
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
        fused = optimize(model, images.shape[2:])
        passes = MaskedPasses(fused, images, references, classes, self.chunk_size, grid.spread)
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


def check_grid(cells: int, size: tuple[int, ...]) -> None:
    """Refuse a grid whose cells would be smaller than a pixel."""
    if cells > min(size):
        raise InputError(
            f"A grid of {cells}×{cells} cells is larger than images of {size[0]}×{size[1]}. Give "
            f"grid_sizes of at most {min(size)}, or use larger images."
        )


class CellGrid:
    """G×G cells over an image. A shift makes the cells along its border wider or narrower.

    Args:
        cells: G.
        like: (..., H, W), which gives the size, device and type.
        shift: Down and to the right, in cells, each from −0.5 to 0.5.

    Example:
        >>> maps = torch.arange(16.0).view(1, 4, 4)
        >>> CellGrid(2, maps).pool(maps)
        tensor([[ 2.5000,  4.5000, 10.5000, 12.5000]])
    """

    def __init__(self, cells: int, like: Tensor, shift: tuple[float, float] = (0.0, 0.0)) -> None:
        size = tuple(like.shape[-2:])
        check_grid(cells, size)
        self.cells = cells
        # Built in float64, which autocast leaves alone.
        members = [_members(cells, *axis).double() for axis in zip(size, shift, strict=True)]
        self._means = [to_device(a / a.sum(0), like.device, like.dtype) for a in members]
        self._spreads = [to_device(_blur(len(a)) @ a, like.device, like.dtype) for a in members]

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


@dataclass(frozen=True)
class MaskedPasses:
    """Gives the probability of classes, where masks blend images with their references.

    Each chunk is differentiated at once, and only its masks' gradient is kept. So memory holds one
    chunk's activations, and whatever made the masks sees a single backward pass.

    Attributes:
        model: In eval mode. It gets no gradient.
        images: (B, channels, H, W) in [0, 1].
        references: The same shape.
        classes: (B, K). Their probabilities are averaged, and come from the same passes.
        chunk_size: The most blends in one pass.
        spread: Turns a chunk of masks into (N, H, W) pixels, if they are not that already.
    """

    model: Classifier
    images: Tensor
    references: Tensor
    classes: Tensor
    chunk_size: int
    spread: Callable[[Tensor], Tensor] | None = None

    def __call__(self, visible: Tensor) -> Tensor:
        """Return (B, M) probabilities for (B, M, ...) masks, which are 1 where the image shows."""
        owners = torch.arange(len(visible), device=visible.device)
        chunks = zip(
            visible.flatten(0, 1).split(self.chunk_size),
            owners.repeat_interleave(visible.shape[1]).split(self.chunk_size),
            strict=True,
        )
        run = (
            _GradientAtOnce.apply
            if visible.requires_grad
            else lambda compute, *chunk: compute(*chunk)
        )
        found = [run(self._probabilities, *chunk) for chunk in chunks]
        return torch.cat(found).view(visible.shape[:2])

    def _probabilities(self, masks: Tensor, owners: Tensor) -> Tensor:
        with torch.autocast(masks.device.type, enabled=False):
            pixels = self.spread(masks) if self.spread else masks
        images, references = self.images[owners], self.references[owners]
        logits = self.model(references + pixels[:, None].to(images) * (images - references))
        return (
            self.model.predictions(logits.to(masks.dtype)).gather(1, self.classes[owners]).mean(1)
        )


class _GradientAtOnce(torch.autograd.Function):
    """Computes one value for each mask, and keeps its gradient in place of its graph."""

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[Tensor, Tensor], Tensor], masks: Tensor, owners: Tensor
    ) -> Tensor:
        with torch.enable_grad():
            masks = masks.detach().requires_grad_()
            values = compute(masks, owners)
        with torch.autocast(masks.device.type, enabled=False):
            scale = torch.full_like(values, _GRADIENT_SCALE)
            ctx.save_for_backward(torch.autograd.grad(values, masks, scale)[0] / _GRADIENT_SCALE)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        (kept,) = ctx.saved_tensors
        return None, kept * gradients[0].view(-1, *[1] * (kept.ndim - 1)), None
