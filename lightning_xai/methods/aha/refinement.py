"""Improving a map at test time, on its own image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core import (
    Attribution,
    Classifier,
    InputError,
    image_generator,
    require_positive,
)
from lightning_xai.core.references import Reference, gaussian_blur, reference_images
from lightning_xai.methods.aha.passes import MaskedPasses
from lightning_xai.metrics import InsertionMinusDeletion

# The width of a mask's edge, as a share of the ranks. Softer masks reward scattered maps, whose
# hard masks then ruin insertion.
_EDGE = 0.03
_SMOOTHING = 0.06  # σ of the blur on each gradient, as a share of the image's side.
_MOMENTUM = 0.5
_LAST_RATE = 0.3
_SCORE_EVERY = 10


@dataclass(frozen=True)
class Refinement:
    """Climbs insertion minus deletion by moving the pixels of one map through its ranking.

    Each step reads both curves at a few stratified fractions, under nearly hard masks of pixels,
    and moves the ranks along their blurred gradient. The hard metric scores the unrefined map,
    every tenth step and the last, and the best is returned. That score therefore flatters the
    result. A refined map holds the values of the unrefined one, in new places.

    The paper reports such a step, but its code has none; this procedure is our own.

    Attributes:
        steps: Gradient steps; 0 changes nothing.
        lr: The share of the ranks that a typical pixel moves by, at first.
        points: The fractions of each curve that a step reads.
        reference: What stands in for removed pixels.
        metric_points: The points of the hard metric's curves.
        chunk_size: The most masked images in one pass.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)))
        >>> images, maps = torch.rand(1, 3, 8, 8), torch.randn(1, 1, 8, 8)
        >>> refined = Refinement(steps=3)(model, images, maps, torch.tensor([[1]]))
        >>> torch.equal(refined.flatten().sort().values, maps.flatten().sort().values)
        True
    """

    steps: int = 0
    lr: float = 0.04
    points: int = 2
    reference: Reference = "imagenet_mean"
    metric_points: int = 21
    chunk_size: int = 16

    def __post_init__(self) -> None:
        for name, value, least in (("steps", self.steps, 0), ("points", self.points, 1)):
            if type(value) is not int or value < least:
                raise InputError(f"refine_{name} is {value!r}. Give a whole number from {least}.")
        require_positive(refine_lr=self.lr)

    def __call__(self, model: Classifier, images: Tensor, maps: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, H, W) maps, each refined by itself, with draws seeded by its image.

        Args:
            model: In eval mode, outside inference mode, as an explainer receives it.
            images: (B, 3, H, W) in [0, 1].
            maps: (B, K, H, W).
            targets: (B, K).
        """
        refined = maps.detach().clone()
        for row, image in enumerate(images.split(1) if self.steps else ()):
            for column, target in enumerate(targets[row]):
                if (values := refined[row, column]).isfinite().all():
                    values.copy_(self._best(model, image, values, target.view(1, 1)))
        return refined

    def _best(self, model: Classifier, image: Tensor, values: Tensor, target: Tensor) -> Tensor:
        references = reference_images(model, image, self.reference)
        passes = MaskedPasses(model, image, references, target, self.chunk_size)
        generator, ordered = image_generator(image, 0), values.flatten().sort().values
        candidates, moved, velocity = [values], values, torch.zeros_like(values)
        for step in range(self.steps):
            ranks = _ranks(moved)
            velocity.lerp_(self._direction(passes, ranks, generator), 1 - _MOMENTUM)
            moved = ranks + self.lr * (1 - (1 - _LAST_RATE) * step / self.steps) * velocity
            if (step + 1) % _SCORE_EVERY == 0 or step + 1 == self.steps:
                places = moved.flatten().argsort(stable=True)
                arranged = torch.empty_like(ordered).scatter(0, places, ordered)
                candidates.append(arranged.view_as(values))
        metric = InsertionMinusDeletion(
            reference=self.reference, points=self.metric_points, chunk_size=self.chunk_size
        )
        choices = Attribution(torch.stack(candidates)[None], target.expand(1, len(candidates)))
        return candidates[int(metric.scores(model, image, choices).values.argmax())]

    @torch.enable_grad()
    def _direction(self, passes: MaskedPasses, ranks: Tensor, generator: torch.Generator) -> Tensor:
        """Return the blurred gradient of insertion minus deletion, with a mean square of 1."""
        draws = torch.rand(2, self.points, generator=generator) + torch.arange(self.points)
        ranks = ranks.clone().requires_grad_()
        top = ((ranks - (draws / self.points).to(ranks)[..., None, None]) / _EDGE).sigmoid()
        deletion, insertion = passes(torch.cat([1 - top[0], top[1]])[None])[0].chunk(2)
        (gradient,) = torch.autograd.grad((insertion - deletion).sum(), ranks)
        sigma = _SMOOTHING * min(ranks.shape)
        # Scaled first, since the gradient of a saturated probability underflows when squared.
        gradient = (gradient / gradient.abs().max()).nan_to_num(0, 0, 0)
        gradient = gaussian_blur(gradient, 2 * math.ceil(2 * sigma) + 1, sigma)
        return (gradient / gradient.square().mean().sqrt()).nan_to_num(0, 0, 0)


def _ranks(values: Tensor) -> Tensor:
    """Return each value's place from 0 to 1, lowest first; equal values share their mean place."""
    flat = values.flatten()
    ordered = flat.sort().values
    places = torch.searchsorted(ordered, flat) + torch.searchsorted(ordered, flat, right=True)
    return places.to(values).view_as(values) / (2 * len(flat))
