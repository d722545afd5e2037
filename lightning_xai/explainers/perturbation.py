"""Methods that hide parts of the input and watch the prediction. They need no gradient."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import (
    InputError,
    UnsupportedModelError,
    require_positive,
    require_valid,
)
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.hardware import to_device
from lightning_xai.core.references import Colour, check_colour, normalized_colour
from lightning_xai.core.seeding import image_generators
from lightning_xai.core.tasks import CLASSIFICATION, TASKS, Task
from lightning_xai.models.optimize import forward_only
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import Trace

_MOST_ITERATIONS = 100


def _check_share(name: str, share: float) -> None:
    require_valid((name, share, 0 < share < 1, "a share above 0 and below 1"))


def _tasks(centred: bool) -> tuple[Task, ...]:
    """A quantity has no natural zero, and without centring its offset would be the whole map."""
    return TASKS if centred else CLASSIFICATION


def target_outputs(forward: Callable[[Tensor], Tensor], copies: Tensor, targets: Tensor) -> Tensor:
    """Return the (n, B, K) outputs of (B, K) targets for n copies of B images, from one pass."""
    outputs = forward(copies.flatten(0, 1)).unflatten(0, copies.shape[:2])
    return outputs.gather(2, targets.expand(len(copies), -1, -1))


@dataclass(kw_only=True)
class Occlusion(Explainer):
    """Gives each pixel the mean fall in the logit over the windows that cover it.

    From "Visualizing and Understanding Convolutional Networks", which plots the probability. The
    last window of a row or column may hang over the border, so that every pixel is covered.

    Args:
        window: The side of the square window, in pixels.
        stride: The step between windows, in pixels.
        baseline: What fills the window: a grey level, or a level for each channel, in [0, 1]. By
            default it is the model's mean colour.
    """

    window: int = 16
    stride: int = 8
    baseline: Colour = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(window=self.window, stride=self.stride)
        check_colour(self.baseline)
        if self.stride > self.window:
            raise InputError(
                f"A stride of {self.stride} leaves gaps between windows of {self.window}. Give a "
                f"stride of at most {self.window}."
            )

    def check(self, model: Classifier) -> None:
        """Refuse a baseline of other channels, and a window that is larger than the images."""
        normalized_colour(model, self.baseline)
        if model.image_size is not None:
            self._require_fit(*model.image_size)

    @torch.no_grad()
    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, H, W) mean falls."""
        height, width = images.shape[-2:]
        self._require_fit(height, width)
        inputs = model.normalize(images)
        baseline = normalized_colour(model, self.baseline)
        forward = forward_only(model, (height, width))
        clean = forward(inputs.clone()).gather(1, targets)
        totals = images.new_zeros(*targets.shape, height, width)
        counts = images.new_zeros(height, width)
        for windows in self._windows(images, self.copies_per_pass(model, images)):
            counts += windows.sum(0)
            covered = torch.where(windows[:, None, None], baseline, inputs)
            falls = clean - target_outputs(forward, covered, targets)
            totals += torch.einsum("nbk,nhw->bkhw", falls, windows.to(falls))
        return totals / counts

    def _require_fit(self, height: int, width: int) -> None:
        if self.window > min(height, width):
            raise UnsupportedModelError(
                f"A window of {self.window} does not fit in images of {height}×{width}. Give a "
                "smaller window and stride."
            )

    def _windows(self, images: Tensor, count: int) -> Iterator[Tensor]:
        """Yield boolean (n, H, W) windows, at most ``count`` at a time."""
        (height, width), device = images.shape[-2:], images.device
        starts = (range(0, s - self.window + self.stride, self.stride) for s in (height, width))
        for chunk in to_device(list(itertools.product(*starts)), device).split(count):
            rows = torch.arange(height, device=device)[:, None] - chunk[:, 0, None, None]
            columns = torch.arange(width, device=device) - chunk[:, 1, None, None]
            yield (rows >= 0) & (rows < self.window) & (columns >= 0) & (columns < self.window)


@dataclass(kw_only=True)
class RISE(Explainer):
    """Σ (f − mean f) · M / (N · p) over N smooth random masks M, where f is p_c(x ⊙ M).

    From "RISE: Randomized Input Sampling for Explanation of Black-box Models". One set of masks
    serves every image and class. It is made a chunk at a time, so memory does not grow with N.
    For a regression, f is the predicted value, and the map must be centred.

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
        _check_share("keep_probability", self.keep_probability)
        self.signed, self.tasks = self.centred, _tasks(self.centred)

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
            probabilities = target_outputs(lambda x: model.predictions(forward(x)), copies, targets)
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


@dataclass(kw_only=True)
class TIS(Explainer):
    """Transformer input sampling.

    From "Explaining through Transformer Input Sampling". Every channel of every block's output is
    a vector over the patches. k-means groups these, and each centre's highest patches are a mask.
    The model runs on each mask's tokens, with the others dropped, and a patch's score is the mean
    probability of the target over the masks that hold it, less the mean over all masks, or 0 if
    none holds it. No class token is needed. For a regression, the predicted value takes the place
    of the probability, and the map must be centred.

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
        _check_share("keep", self.keep)
        self.signed, self.tasks = self.centred, _tasks(self.centred)

    def check(self, model: Classifier) -> None:
        """Require a vision transformer whose tokens carry their own positions."""
        ViT(model, self, class_token=False).require_absolute_positions()

    @torch.no_grad()
    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps, in the prediction's units."""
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
            vit.model.predictions(vit.run_on_patches(trace.blocks[0].input[0], chunk))[:, targets]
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
