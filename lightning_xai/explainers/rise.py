"""RISE: average random masks, each weighted by how well the class survives it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, require_positive
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.hardware import to_device
from lightning_xai.explainers.occlusion import target_outputs
from lightning_xai.models.optimize import forward_only


@dataclass(kw_only=True)
class RISE(Explainer):
    """Σ (f − mean f) · M / (N · p) over N smooth random masks M, where f is p_c(x ⊙ M).

    From "RISE: Randomized Input Sampling for Explanation of Black-box Models". One set of masks
    serves every image and class. It is made a chunk at a time, so memory does not grow with N.

    Args:
        masks: The number of masks, N.
        cells: The side of the grid from which a mask is upsampled, s.
        keep_probability: The chance that a cell is left visible, p.
        seed: Fixes the masks.
        centred: Subtract the mean of f over the masks, so that a pixel which the model ignores
            gets 0, and one that speaks against the class less. The paper does not, which adds
            about that mean to every pixel.
    """

    masks: int = 4000
    cells: int = 7
    keep_probability: float = 0.5
    seed: int = 0
    centred: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(masks=self.masks, cells=self.cells)
        if not 0 < self.keep_probability < 1:
            raise InputError(
                f"keep_probability is {self.keep_probability}. Give a number between 0 and 1."
            )
        self.signed = self.centred

    @torch.no_grad()
    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, H, W) estimates of what seeing a pixel adds to the class's probability."""
        inputs, forward = model.normalize(images), forward_only(model, images.shape[2:])
        totals = images.new_zeros(*targets.shape, *images.shape[-2:])
        origins, sums = images.new_zeros(2, *targets.shape)
        coverage = images.new_zeros(images.shape[-2:])
        for chunk, masks in enumerate(self._masks(images, self.copies_per_pass(model, images))):
            coverage += masks.sum(0)
            copies = inputs * masks[:, None, None]
            probabilities = target_outputs(lambda x: forward(x).softmax(1), copies, targets)
            if self.centred and chunk == 0:
                # Summed from 0, the floor's rounding would drown a faint map.
                origins = probabilities[0]
            gains = probabilities - origins
            sums += gains.sum(0)
            totals += torch.einsum("nbk,nhw->bkhw", gains, masks)
        if self.centred:
            totals -= sums[..., None, None] / self.masks * coverage
        return totals / (self.masks * self.keep_probability)

    def _masks(self, images: Tensor, count: int) -> Iterator[Tensor]:
        """Yield (n, H, W) masks, at most ``count`` at a time."""
        height, width = images.shape[-2:]
        cell = [math.ceil(side / self.cells) for side in (height, width)]
        padded = [(self.cells + 1) * side for side in cell]
        generator = torch.Generator().manual_seed(self.seed)
        for start in range(0, self.masks, count):
            # Drawing mask by mask keeps the sequence the same for every chunk size.
            grids, shifts = [], []
            for _ in range(min(count, self.masks - start)):
                grids.append(torch.rand(1, self.cells, self.cells, generator=generator))
                shifts.append([int(torch.randint(side, (), generator=generator)) for side in cell])
            kept = to_device(
                torch.stack(grids) < self.keep_probability, images.device, images.dtype
            )
            smooth = F.interpolate(kept, padded, mode="bilinear")[:, 0]
            crops = zip(smooth, shifts, strict=True)
            yield torch.stack([mask[y : y + height, x : x + width] for mask, (y, x) in crops])
