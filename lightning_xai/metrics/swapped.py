"""What a method scores by looking at the image, beyond what its maps of other images score."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, TypeAlias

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
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.calling import arguments, scores_of
from lightning_xai.metrics.explaining import (
    check_explainer,
    require_own_size,
    require_single_targets,
)
from lightning_xai.metrics.maps import are_finite, finite_or_zero, if_finite, raw_maps

Donors: TypeAlias = Tensor | Sequence[Tensor]


def swapped(
    metric: Metric,
    donors: Donors,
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

    A map that is the same for all images gains exactly 0, wherever it points, and the swapped
    maps have the method's own smoothness and sparsity. A true cue that is always in one place earns
    nothing either, so read the gain beside the plain score. The better direction is the metric's.

    Args:
        metric: Any metric that reads the attribution, and does not run the explainer itself.
        donors: (N, channels, H, W) images, whose maps of their predicted classes are swapped in.
            An image never gets its own. An evaluation takes its whole split by default. Give at
            least as many as are scored: the luck of a few would be shared by all scores, and no
            interval would show it.
        swaps: How many of those maps each image gets. Each costs a map and a score once more.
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
        donors: Donors | None = None,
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
                theirs = score(finite_or_zero(other).expand_as(maps))
                is_known = are_finite(other).to(own.values.device)
                gains.append((own.values - theirs.values).where(is_known, torch.nan))
                if own.curves is not None and theirs.curves is not None:
                    curves.append(
                        (own.curves - theirs.curves).where(is_known[..., None], torch.nan)
                    )
        values = if_finite(torch.stack(gains).nanmean(0).to(maps.device), maps)
        return Scores(values, torch.stack(curves).nanmean(0) if curves else None, own.points)

    def _swapped_maps(self, model: Classifier, images: Tensor, explainer: Explainer) -> Tensor:
        """Return (B, swaps, h, w) maps, which other metrics of these images use too."""
        runner, donors = ModelRunner.of(model), self.donors
        if donors is None:
            raise InputError(
                "Swapped needs other images to take maps from, and only evaluate chooses those by "
                "itself. Give them as Swapped(metric, donors=images)."
            )
        if not runner.owns(images):
            check_images(images, channels=model.channels)
        key = Swapped, ByIdentity(donors), self.swaps, self.seed

        def explain() -> Tensor:
            chosen = runner.cached(key, [images], lambda: self._chosen(donors, images.cpu()))
            with runner.scope():
                maps = explainer(model, to_device(chosen, model.device)).values
            return maps[:, 0].unflatten(0, (len(images), self.swaps))

        return runner.cached((key, ByIdentity(explainer)), [images], explain)

    def _chosen(self, donors: Donors, images: Tensor) -> Tensor:
        """Return the donors of each image in turn. With too few, it gets some twice."""
        chosen: list[Tensor] = []
        generators = image_generators(images, derive_seed(self.seed, "donors"))
        for image, generator in zip(images, generators, strict=True):
            order = torch.randperm(len(donors), generator=generator).tolist()
            drawn = (donors[at].to(image) for at in order)
            others = [*islice((one for one in drawn if not one.equal(image)), self.swaps)]
            if not others:
                raise InputError("Swapped has no other image to take a map from. Give more images.")
            if others[0].shape != image.shape:
                shape = ", ".join(map(str, image.shape))
                raise InputError(f"The donors are not like the images. Give (N, {shape}).")
            chosen += islice(cycle(others), self.swaps)
        return torch.stack(chosen)
