"""Explaining a vision transformer by running it on subsets of its tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, require_positive
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.hardware import to_device
from lightning_xai.core.seeding import image_generators
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import Trace

_MOST_ITERATIONS = 100


@dataclass(kw_only=True)
class TIS(Explainer):
    """Transformer input sampling.

    From "Explaining through Transformer Input Sampling". Every channel of every block's output is
    a vector over the patches. k-means groups these, and each centre's highest patches are a mask.
    The model runs on each mask's tokens, with the others dropped, and a patch's score is the mean
    probability of the target over the masks that hold it, less the mean over all masks, or 0 if
    none holds it. No class token is needed.

    Args:
        masks: The number of centres. A model with fewer channels gets a mask for each channel.
        keep: The share of the patches in each mask, rounded down to at least one patch.
        seed: Combined with each image's pixels to choose the first centres.
        centred: Whether the mean over all masks is subtracted. Without that, a patch which the
            model ignores scores about that mean. The authors stretch their maps to [0, 1] instead.
    """

    masks: int = 1024
    keep: float = 0.5
    seed: int = 0
    centred: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(masks=self.masks)
        if not 0 < self.keep < 1:
            raise InputError(f"keep is {self.keep}. Give a share above 0 and below 1.")
        self.signed = self.centred

    def check(self, model: Classifier) -> None:
        """Require a vision transformer whose tokens carry their own positions."""
        ViT(model, self, class_token=False).require_absolute_positions()

    @torch.no_grad()
    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps, in units of probability."""
        vit = ViT(model, self, class_token=False)
        # Rounding depends on the batch's size, and k-means would turn that into other masks.
        each = zip(images, targets, image_generators(images, self.seed), strict=True)
        return torch.stack([self._one(vit, *inputs) for inputs in each])

    def _one(self, vit: ViT, image: Tensor, targets: Tensor, generator: torch.Generator) -> Tensor:
        trace = Trace(vit, vit.model.normalize(image[None]))
        channels = trace.patches(torch.cat([block.output[0].T for block in trace.blocks]))
        centres = k_means(channels, self.masks, generator)
        count = max(int(self.keep * centres.shape[1]), 1)
        kept = centres.argsort(dim=1, descending=True, stable=True)[:, :count]
        by_chunk = [
            vit.run_on_patches(trace.blocks[0].input[0], chunk).softmax(1)[:, targets]
            for chunk in kept.split(self.copies_per_pass(vit.model, image[None]))
        ]
        probabilities = torch.cat(by_chunk)
        if self.centred:
            probabilities = probabilities - probabilities.mean(0)
        masks = torch.zeros_like(centres).scatter(1, kept, 1)
        scores = probabilities.T @ masks / masks.sum(0).clamp(min=1)
        return vit.placed(scores.unflatten(-1, trace.grid), image.shape[1:])


def k_means(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return ``count`` centres of (n, D) points, or the points if there are no more than that.

    This is Lloyd's algorithm from a random choice of the points, run on their device. A centre
    that loses all its points stays where it is.

    Example:
        >>> points = torch.tensor([[0.0], [2.0], [10.0], [12.0]])
        >>> sorted(k_means(points, 2, torch.Generator().manual_seed(0)).flatten().tolist())
        [1.0, 11.0]
    """
    if count >= len(points):
        return points
    first = torch.randperm(len(points), generator=generator)[:count]
    centres = points[to_device(first, points.device)]
    indices = torch.arange(count, device=points.device)[:, None]
    for _ in range(_MOST_ITERATIONS):
        members = (torch.cdist(points, centres).argmin(1) == indices).to(points.dtype)
        sizes = members.sum(1, keepdim=True)
        # On a GPU a product adds in a fixed order, and index_add does not.
        moved = torch.where(sizes > 0, members @ points / sizes, centres)
        # Settled centres stay put, and asking an accelerator whether they have would stall it.
        if points.is_cpu and torch.equal(moved, centres):
            break
        centres = moved
    return centres
