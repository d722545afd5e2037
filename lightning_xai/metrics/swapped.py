"""What a method scores by looking at the image, beyond what its maps of other images score."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_xai.core import (
    Attribution,
    Classifier,
    Explainer,
    InputError,
    ModelRunner,
    Task,
    derive_seed,
    image_generators,
)
from lightning_xai.core.checks import check_classifier, check_images
from lightning_xai.core.errors import check_int
from lightning_xai.core.hardware import to_device
from lightning_xai.core.memoize import ByIdentity
from lightning_xai.core.seeding import seed_bytes
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.calling import arguments, scores_of
from lightning_xai.metrics.explaining import (
    check_explainer,
    require_own_size,
    require_single_targets,
)
from lightning_xai.metrics.maps import are_finite, finite_or_zero, if_finite, raw_maps


def swapped(
    metric: Metric,
    donors: Tensor,
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
    masks: Tensor | None = None,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return the (B, K) gains. :class:`Swapped` lists the settings."""
    gain = Swapped(metric, donors, **settings)
    return gain.scores(model, images, attribution, explainer, masks, labels).values


class Swapped(ImageMetric):
    """A metric's score, less its mean with the same method's maps of other images.

    A method that ignores the image gains exactly 0, whichever place it favours, and the swapped
    maps have the method's own smoothness and sparsity. A true cue that is always in one place earns
    nothing either, so read the gain beside the plain score. The better direction is the metric's.

    Args:
        metric: Any metric that reads the attribution, and does not run the explainer itself.
        donors: (N, channels, H, W) images, whose maps of their predicted classes are swapped in.
            An image never gets its own. An evaluation takes 32 of its split by default.
        swaps: How many of those maps each image gets. Each costs the metric's passes once more.
        seed: Combined with each image's pixels to choose them.

    Example:
        >>> from lightning_xai.explainers import Centre
        >>> from lightning_xai.metrics import Insertion
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images, centre = torch.rand(4, 3, 4, 4), Centre()
        >>> Swapped(Insertion(), donors=images)(model, images, centre(model, images), centre)
        tensor(0.)
    """

    def __init__(
        self,
        metric: Metric,
        donors: Tensor | None = None,
        swaps: int = 3,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(metric, Metric):
            raise InputError(
                f"Got {metric!r} to swap maps in. Give a metric: Swapped(Insertion())."
            )
        if "explainer" in (taken := arguments(metric)) or "attribution" not in taken:
            raise InputError(
                f"{type(metric).__name__} does not score a given map by itself, so it cannot score "
                "a swapped one. Give a metric such as insertion_minus_deletion."
            )
        check_int("swaps", swaps)
        self.metric, self.donors, self.swaps, self.seed = metric, donors, swaps, seed

    @property
    def higher_is_better(self) -> bool | None:  # type: ignore[override]
        """As for the metric."""
        return self.metric.higher_is_better

    @property
    def required(self) -> tuple[str, ...]:
        """What the metric cannot do without."""
        return tuple(name for name, needed in arguments(self.metric).items() if needed)

    def wording(self, task: Task) -> tuple[str, tuple[str, str]]:
        """Say what is subtracted, and then what the metric measures."""
        own = "The score less that of the same method’s maps of other images."
        inner = self.metric.wording if isinstance(self.metric, ImageMetric) else super().wording
        text, (across, _) = inner(task)
        return f"{own} {text}".strip(), (across, "gain over swapped maps")

    def check(self, model: Classifier, explainer: Explainer) -> None:
        """Refuse what the metric refuses, and a method that cannot explain one class alone."""
        require_single_targets(explainer, type(self).__name__)
        if isinstance(self.metric, ImageMetric):
            self.metric.check_task(model.task)
            self.metric.check(model, explainer)

    def scores(
        self,
        model: Classifier,
        images: Tensor,
        attribution: Attribution,
        explainer: Explainer,
        masks: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Scores:
        """Return the gains, with those of the metric's curves."""
        check_classifier(model)
        check_explainer(explainer)
        require_single_targets(explainer, type(self).__name__)
        maps, given = raw_maps(attribution, images), {"masks": masks, "labels": labels}

        def score(values: Tensor) -> Scores:
            inputs = {"images": images, "attribution": replace(attribution, values=values)}
            return scores_of(self.metric, model, given | inputs)

        with ModelRunner.opened(model) as runner:
            others = self._swapped_maps(model, images, explainer)
            require_own_size(explainer, others, maps)
            own, gains, curves = score(maps if runner.owns(maps) else finite_or_zero(maps)), [], []
            for other in to_device(others, maps.device, maps.dtype).split(1, dim=1):
                theirs = score(runner.adopt(finite_or_zero(other).expand_as(maps)))
                is_known = are_finite(other).to(own.values.device)
                gains.append((own.values - theirs.values).where(is_known, torch.nan))
                if own.curves is not None and theirs.curves is not None:
                    curves.append(
                        (own.curves - theirs.curves).where(is_known[..., None], torch.nan)
                    )
        values = if_finite(torch.stack(gains).nanmean(0).to(maps.device), maps)
        return Scores(values, torch.stack(curves).nanmean(0) if curves else None, own.points)

    def _swapped_maps(self, model: Classifier, images: Tensor, explainer: Explainer) -> Tensor:
        """Return (B, swaps, h, w) maps. Each donor is explained alone, once for the runner."""
        donors, runner = self._checked_donors(model, images), ModelRunner.of(model)
        known = runner.once((Swapped, ByIdentity(donors)), lambda: seed_bytes(donors))

        def donors_map(at: int) -> Tensor:
            def explain() -> Tensor:
                with runner.scope():
                    return explainer(model, to_device(donors[at, None], model.device)).values[0, 0]

            return runner.once((Swapped, ByIdentity(donors), ByIdentity(explainer), at), explain)

        on_host, rows = images.cpu(), []
        generators = image_generators(on_host, derive_seed(self.seed, "donors"))
        for pixels, generator in zip(seed_bytes(on_host), generators, strict=True):
            order = torch.randperm(len(donors), generator=generator).tolist()
            if not (chosen := [at for at in order if known[at] != pixels]):
                raise InputError("Swapped has no other image to take a map from. Give more images.")
            rows.append(torch.stack([*map(donors_map, (chosen * self.swaps)[: self.swaps])]))
        return torch.stack(rows)

    def _checked_donors(self, model: Classifier, images: Tensor) -> Tensor:
        if self.donors is None:
            raise InputError(
                "Swapped needs other images to take maps from, and only evaluate chooses those by "
                "itself. Give them as Swapped(metric, donors=images)."
            )
        if not ModelRunner.of(model).owns(images):
            check_images(images, channels=model.channels)
        if getattr(self.donors, "shape", ())[1:] != images.shape[1:] or not len(self.donors):
            shape = ", ".join(map(str, images.shape[1:]))
            raise InputError(f"The donors are not like the images. Give a tensor of (N, {shape}).")
        return self.donors
