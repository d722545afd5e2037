"""ROAD: removing pixels without leaving a hole whose shape could tell the class.

From "A Consistent and Efficient Evaluation Strategy for Attribution Methods".
"""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Task, derive_seed, image_generators
from lightning_xai.core.cells import Upsampling
from lightning_xai.core.errors import check_int, require_valid
from lightning_xai.core.hardware import to_device
from lightning_xai.metrics.base import Scores
from lightning_xai.metrics.imputation import impute
from lightning_xai.metrics.maps import Negatives, Ranking
from lightning_xai.metrics.perturbed_forward import (
    PerturbationMetric,
    PerturbedForward,
    Queued,
    Readings,
    measure,
    pixel_count,
)


def road(model: Classifier, images: Tensor, attribution: Attribution, **settings: Any) -> Tensor:
    """Return the (B, K) combined scores. :class:`ROAD` lists the settings."""
    return ROAD(**settings).scores(model, images, attribution).values


class ROAD(PerturbationMetric):
    """Half the mean gap in the target's probability between removing lowest and highest pixels.

    Each removed pixel becomes the weighted mean of its neighbours, plus a little noise. This is
    pytorch-grad-cam's combined score. A random order expects 0, and a reversed map gets the
    opposite score. Scattered pixels are filled in almost perfectly, so a noisy map scores near 0
    even if it is in the right place. A ``grid`` gives fine and coarse maps equal terms.

    Args:
        points: How many shares of the pixels are removed, evenly spaced between none and all.
        noise: The standard deviation of the noise, in the normalised image.
        negatives: As for :class:`Deletion`, and so are the other settings.

    Example:
        >>> from lightning_xai.explainers import InputXGradient
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images = torch.rand(2, 3, 4, 4)
        >>> ROAD(points=3).scores(model, images, InputXGradient()(model, images)).points
        tensor([0.2500, 0.5000, 0.7500])
    """

    description = (
        "How much more the class’s probability falls when the map’s top pixels are painted over "
        "than when its lowest are."
    )
    curve_axes = ("share of pixels removed", "(lowest first − highest first) / 2")
    higher_is_better = True

    def __init__(
        self,
        points: int = 9,
        noise: float = 0.01,
        negatives: Negatives = "keep",
        seed: int = 0,
        grid: int | None = None,
        upsampling: Upsampling = "bilinear",
        chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(chunk_size, **options)
        check_int("points", points, 2)
        require_valid(("noise", noise, noise >= 0, "a standard deviation of 0 or more"))
        self._ranking = Ranking(negatives, seed, grid, upsampling)
        self.points, self.noise, self.negatives, self.seed = points, noise, negatives, seed
        self.grid, self.upsampling = grid, upsampling

    def wording(self, task: Task) -> tuple[str, tuple[str, str]]:
        """Speak of a regression's value in place of a class's probability."""
        text, axes = super().wording(task)
        is_value = task == "regression"
        return text.replace("class’s probability", "predicted value") if is_value else text, axes

    def request(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue the curves of one batch."""
        key = (ROAD, self.points, self.noise, self._ranking)
        queued = forward.once_for_maps(key, lambda: self._submit(forward))

        def read() -> Tensor:
            outputs = Readings.of(queued().unflatten(0, (*forward.maps.shape[:2], -1)))[0]
            outputs = outputs if forward.model.task == "regression" else outputs.exp()
            return (outputs[..., : self.points] - outputs[..., self.points :]) / 2

        return read

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return the means, with their curves over the share of pixels removed."""
        curves = measure(self.request, model, images, attribution, self.chunk_size)
        shares = to_device([*map(float, self._shares)], curves.device, curves.dtype)
        return Scores(curves.mean(2), curves, shares)

    @property
    def _shares(self) -> list[Fraction]:
        return [Fraction(step + 1, self.points + 1) for step in range(self.points)]

    def _submit(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue each map's copies: without its lowest pixels, and then without its highest."""
        images, total = forward.images, self._ranking.count(forward.images)
        # With nothing kept, there would be nothing to fill in from.
        counts = [min(pixel_count(share, total), total - 1) for share in self._shares]
        spans = [(total - count, total) for count in counts] + [(0, count) for count in counts]
        ends = to_device(spans, images.device, torch.int32)[..., None, None, None]
        ranks = forward.ranks(self._ranking).flatten(0, 1)[:, None]
        owners = forward.owners(forward.maps.shape[1] * len(spans))
        noise = forward.once_for_images((ROAD, self.seed), lambda: self._draw(forward))

        def make(rows: slice) -> Tensor:
            copies = torch.arange(rows.start, rows.stop, device=images.device)
            own, (start, stop) = ranks[copies // len(spans)], ends[copies % len(spans)].unbind(1)
            removed = (own >= start) & (own < stop)
            return (
                impute(images[owners[rows]], removed) + self.noise * removed * noise[owners[rows]]
            )

        return forward.submit(owners, make)

    def _draw(self, forward: PerturbedForward) -> Tensor:
        """Return noise for each image, which has a deviation of 1 once it is normalised."""
        images = forward.images
        generators = image_generators(forward.host_images(), derive_seed(self.seed, "road"))
        draws = torch.stack([torch.randn(images.shape[1:], generator=one) for one in generators])
        return to_device(draws, images.device, images.dtype) * forward.model.std.to(images)
