"""SmoothGrad: any method's maps, pooled over noisy copies of the image."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import check_choice, check_int, require_positive
from lightning_xai.core.explainer import Explainer, layers_of
from lightning_xai.core.hardware import to_device
from lightning_xai.core.runner import ModelRunner
from lightning_xai.core.seeding import derive_seed, image_generators, seed_bytes, seeded_as
from lightning_xai.explainers.gradients import ChannelExplainer
from lightning_xai.explainers.wrapper import Wrapper

Statistic = Literal["mean", "square", "variance"]


@dataclass(kw_only=True)
class SmoothGrad(Wrapper):
    """The mean of a method's maps over copies of the image with Gaussian noise.

    From "SmoothGrad: removing noise by adding noise". The targets stay those of the clean image,
    and so do the rivals of a method that chooses some.

    Args:
        explainer: The base method. A plain function is wrapped in ``Function``.
        samples: The number of copies.
        noise: Its standard deviation, as a share of the image's range before normalisation.
        statistic: ``"mean"``, ``"square"`` for the mean square (SquareGrad) or ``"variance"``
            (VarGrad). A gradient method's colour channels are squared before they are summed.
        clip: Keep the copies within [0, 1], for a method that refuses other pixels. The paper
            does not.
        seed: Combined with each image's pixels.

    Example:
        >>> from lightning_xai.explainers import Saliency
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> spread = SmoothGrad(Saliency(), statistic="variance")(model, torch.rand(1, 3, 4, 4))
        >>> bool(spread.values.any())  # A linear model has one gradient everywhere.
        False
    """

    prefix = "smooth"

    samples: int = 25
    noise: float = 0.15
    statistic: Statistic = "mean"
    clip: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("statistic", self.statistic, get_args(Statistic))
        check_int("samples", self.samples, 2 if self.statistic == "variance" else 1)
        require_positive(noise=self.noise)
        self.signed = self.signed and self.statistic == "mean"

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) maps, at the base method's resolution."""
        maps = self._maps_of_copies(model, images, targets)
        # Sums of the differences from one map keep a small variance from being lost to rounding.
        first = next(maps)
        total, squares = torch.zeros_like(first), torch.zeros_like(first)
        for one in maps:
            total += one - first
            squares += (one - first).square()
        mean = first + total / self.samples
        if self.statistic == "mean":
            return mean.sum(2)
        variance = (squares / self.samples - (total / self.samples).square()).clamp(min=0)
        return (variance if self.statistic == "variance" else variance + mean.square()).sum(2)

    def _maps_of_copies(
        self, model: Classifier, images: Tensor, targets: Tensor
    ) -> Iterator[Tensor]:
        """Yield the (B, K, channels, h, w) maps of each copy. Most methods have one channel."""
        runner, free = ModelRunner.of(model), self.bounded_base(model, images)
        base = free.pinned(model, images, targets)
        # What is pinned has one row for each image, and another's method may mix the copies.
        is_plain = base is free and all(one.is_built_in for one in layers_of(base))
        count, on_host = self.copies_per_pass(model, images) if is_plain else 1, images.cpu()
        generators = image_generators(on_host, derive_seed(self.seed, "smooth"))
        seeds = [derive_seed(one) for one in seed_bytes(on_host)]
        low, high = images.flatten(1).aminmax(dim=1)
        sigma, shape = (self.noise * (high - low)).view(-1, 1, 1, 1), images.shape[1:]
        for start in range(0, self.samples, count):
            copies = min(count, self.samples - start)
            draws = [torch.randn(shape, generator=one) for one in generators * copies]
            noise = to_device(torch.stack(draws), images.device, images.dtype)
            noisy = (images + sigma * noise.unflatten(0, (copies, -1))).flatten(0, 1)
            noisy, classes = noisy.clamp(0, 1) if self.clip else noisy, targets.repeat(copies, 1)
            # So a random base keeps its draws wherever this method keeps its own.
            own = [f"{seed} {start + at}".encode() for at in range(copies) for seed in seeds]
            with runner.scope(), seeded_as(noisy, own):
                maps = self._base_maps(base, model, runner.adopt(noisy), runner.adopt(classes))
            yield from maps.unflatten(0, (copies, -1))

    def _base_maps(
        self, base: Explainer, model: Classifier, images: Tensor, targets: Tensor
    ) -> Tensor:
        if self.statistic != "mean" and isinstance(base, ChannelExplainer):
            return base.run(base.attribute_channels, model, images, targets)
        return base.checked_maps(model, images, targets)[:, :, None]
