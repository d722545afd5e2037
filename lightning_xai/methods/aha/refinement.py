"""Improving a map at test time, on its own image."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from lightning_xai.core import (
    Attribution,
    Classifier,
    ModelRunner,
    image_generators,
    require_positive,
)
from lightning_xai.core.errors import require_valid
from lightning_xai.core.hardware import to_device
from lightning_xai.core.references import Reference, gaussian_blur, reference_images
from lightning_xai.methods.aha.loss import MaskedPasses
from lightning_xai.metrics import InsertionMinusDeletion

Steps: TypeAlias = int | Literal["auto"]

# The width of a mask's edge, as a share of the ranks. Softer masks reward scattered maps, whose
# hard masks then ruin insertion.
_EDGE = 0.03
_SMOOTHING = 0.06  # σ of the blur on each gradient, as a share of the image's side.
_MOMENTUM = 0.5
_LAST_RATE = 0.3
_ROUND = 10  # Steps between hard scores.
_MOST_ROUNDS = 10
_LEAST_GAIN = 0.01
_MOST_TIED = 0.05  # One step of the default curves.


@dataclass(frozen=True)
class Refinement:
    """Climbs insertion minus deletion by moving the pixels of one map through its ranking.

    Each step reads both curves at a few stratified fractions, under nearly hard masks of pixels,
    and moves the ranks along their blurred gradient. The hard metric scores the unrefined map,
    every tenth step and the last, and the best is returned. That score therefore flatters the
    result. A refined map holds the values of the unrefined one, in new places. Equal values cannot
    show an order, so a flat map, of which over 5% has one value, gets new ones from its ranks.
    They would make any order look decisive, so it stays as it is unless they gain over 0.01.

    The paper reports such a step, but its code has none; this procedure is our own.

    Attributes:
        steps: Gradient steps; 0 changes nothing. With ``auto``, each map takes rounds of ten, up
            to a hundred steps, and stops after the first round that gains less than 0.01.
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

    steps: Steps = 0
    lr: float = 0.04
    points: int = 2
    reference: Reference = "imagenet_mean"
    metric_points: int = 21
    chunk_size: int = 16

    def __post_init__(self) -> None:
        is_count = type(self.steps) is int and self.steps >= 0
        require_valid(
            (
                "refine_steps",
                self.steps,
                is_count or self.steps == "auto",
                "a whole number from 0, or auto",
            ),
            (
                "refine_points",
                self.points,
                type(self.points) is int and self.points >= 1,
                "a whole number from 1",
            ),
        )
        require_positive(refine_lr=self.lr)

    def __call__(self, model: Classifier, images: Tensor, maps: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, H, W) maps, which share passes. Each image seeds its own draws.

        Args:
            model: In eval mode, outside inference mode, as an explainer receives it.
            images: (B, channels, H, W) in [0, 1].
            maps: (B, K, H, W).
            targets: (B, K).
        """
        if not self.steps:
            return maps.detach().clone()
        finite = maps.isfinite().all((2, 3), keepdim=True)
        start = maps.detach().where(finite, 0)
        if self.steps == "auto":
            refined = self._while_gaining(model, images, start, targets)
        else:
            candidates = self._candidates(model, images, start, targets, self.steps)
            scores = self._scores(model, images, candidates, targets)
            scores[..., 0] += _LEAST_GAIN * _is_flat(start)
            refined = candidates.take_along_dim(scores.argmax(2)[..., None, None, None], 2)[:, :, 0]
        return refined.where(finite, maps.detach())

    def _while_gaining(
        self, model: Classifier, images: Tensor, maps: Tensor, targets: Tensor
    ) -> Tensor:
        """Give each map further rounds, from its best so far, until one gains too little."""
        images, targets = images.repeat_interleave(targets.shape[1], 0), targets.reshape(-1, 1)
        best = maps.flatten(0, 1)[:, None].clone()
        scores = self._scores(model, images, best[:, None], targets).flatten()
        gaining = torch.arange(len(best), device=best.device)
        for seed in range(_MOST_ROUNDS):
            own, classes = images[gaining], targets[gaining]
            last = self._candidates(model, own, best[gaining], classes, _ROUND, seed)[:, :, 1:]
            gains = self._scores(model, own, last, classes).flatten() - scores[gaining]
            is_better = gains > _LEAST_GAIN * _is_flat(best[gaining, 0])
            best[gaining[is_better]] = last[is_better, 0]
            scores[gaining] += gains.relu()
            if not len(gaining := gaining[gains > _LEAST_GAIN]):
                break
        return best.view_as(maps)

    def _scores(
        self, model: Classifier, images: Tensor, candidates: Tensor, targets: Tensor
    ) -> Tensor:
        """Return the (B, K, S) hard scores of (B, K, S, H, W) maps."""
        metric = InsertionMinusDeletion(
            reference=self.reference, points=self.metric_points, chunk_size=self.chunk_size
        )
        own, count = ModelRunner.of(model).adopt, candidates.shape[2]
        choices = Attribution(
            own(candidates.flatten(1, 2).clone()), own(targets.repeat_interleave(count, 1))
        )
        return metric.scores(model, own(images.clone()), choices).values.unflatten(1, (-1, count))

    def _candidates(
        self,
        model: Classifier,
        images: Tensor,
        maps: Tensor,
        targets: Tensor,
        steps: int,
        seed: int = 0,
    ) -> Tensor:
        """Return (B, K, S, H, W): the given maps, and those of the steps that are scored."""
        generators = image_generators(images, seed)
        draws = [torch.rand(steps, 2, self.points, generator=each) for each in generators]
        fractions = (torch.stack(draws) + torch.arange(self.points)) / self.points
        fractions = to_device(fractions, maps.device, maps.dtype)
        references = reference_images(model, images, self.reference)
        # From here on, each of the B·K maps has a row of its own.
        images, references, fractions = (
            values.repeat_interleave(targets.shape[1], 0)
            for values in (images, references, fractions)
        )
        passes = MaskedPasses(model, images, references, targets.reshape(-1, 1), self.chunk_size)
        start = moved = maps.flatten(0, 1)
        candidates, velocity = [moved], torch.zeros_like(moved)
        for step in range(steps):
            ranks = _ranks(moved)
            velocity.lerp_(_direction(passes, ranks, fractions[:, step]), 1 - _MOMENTUM)
            moved = ranks + self.lr * (1 - (1 - _LAST_RATE) * step / steps) * velocity
            if (step + 1) % _ROUND == 0 or step + 1 == steps:
                candidates.append(_rearranged(start, moved))
        return torch.stack(candidates, 1).unflatten(0, targets.shape)


@torch.enable_grad()
def _direction(passes: MaskedPasses, ranks: Tensor, fractions: Tensor) -> Tensor:
    """Return the blurred gradient of insertion minus deletion, with a mean square of 1 in each map.

    Args:
        passes: Of N images, each with its class.
        ranks: (N, H, W) from 0 to 1.
        fractions: (N, 2, P), at which deletion and then insertion are read.
    """
    ranks = ranks.clone().requires_grad_()
    top = ((ranks[:, None, None] - fractions[..., None, None]) / _EDGE).sigmoid()
    deletion, insertion = passes(torch.cat([1 - top[:, 0], top[:, 1]], 1)).chunk(2, 1)
    (gradient,) = torch.autograd.grad((insertion - deletion).sum(), ranks)
    sigma = _SMOOTHING * min(ranks.shape[1:])
    # Scaled first, since the gradient of a saturated probability underflows when squared.
    gradient = (gradient / gradient.abs().amax((1, 2), keepdim=True)).nan_to_num(0, 0, 0)
    gradient = gaussian_blur(gradient, 2 * math.ceil(2 * sigma) + 1, sigma)
    return (gradient / gradient.square().mean((1, 2), keepdim=True).sqrt()).nan_to_num(0, 0, 0)


def _rearranged(maps: Tensor, order: Tensor) -> Tensor:
    """Return (N, H, W) maps with their own values in this order, or with new ones if flat."""
    values, places = maps.flatten(1).sort().values, order.flatten(1).argsort(stable=True)
    own = torch.empty_like(values).scatter(1, places, values).view_as(maps)
    # Centred quantiles of an exponential: with even steps, half of a picture would stand out.
    new = -_ranks(-order).log() - 1
    return new.where(_is_flat(maps)[:, None, None], own)


def _is_flat(maps: Tensor) -> Tensor:
    """Return whether each of (..., H, W) maps has too many equal values to show an order."""
    ordered = maps.flatten(-2).sort().values
    run = math.ceil(_MOST_TIED * ordered.shape[-1])
    return (ordered[..., run:] == ordered[..., :-run]).any(-1)


def _ranks(maps: Tensor) -> Tensor:
    """Return each value's place in its map, from 0 to 1. Equal values share their mean place."""
    flat = maps.flatten(1).contiguous()
    ordered = flat.sort().values
    places = torch.searchsorted(ordered, flat) + torch.searchsorted(ordered, flat, right=True)
    return places.to(maps).view_as(maps) / (2 * flat.shape[1])
