"""How a map changes when the image is changed a little, and when the class is changed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import (
    Attribution,
    Classifier,
    Explainer,
    InputError,
    ModelRunner,
    derive_seed,
    image_generators,
)
from lightning_xai.core.errors import check_int, require_positive
from lightning_xai.core.explainer import class_count
from lightning_xai.core.hardware import to_device
from lightning_xai.core.seeding import seed_bytes, seeded_as
from lightning_xai.core.tasks import CLASSIFICATION
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.batches import joined
from lightning_xai.metrics.explaining import (
    each_explained_batch,
    require_own_size,
    require_single_targets,
)
from lightning_xai.metrics.maps import Negatives, are_finite, check_negatives, rectify_and_resize
from lightning_xai.metrics.randomisation import similarities
from lightning_xai.models.probing import count_classes


def sensitivity(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
    **settings: Any,
) -> Tensor:
    """Return the (B, K) largest relative changes. :class:`Sensitivity` lists the settings."""
    return Sensitivity(**settings).scores(model, images, attribution, explainer).values


def target_sensitivity(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
    **settings: Any,
) -> Tensor:
    """Return the (B, K) correlations. :class:`TargetSensitivity` lists the settings."""
    return TargetSensitivity(**settings).scores(model, images, attribution, explainer).values


class Sensitivity(ImageMetric):
    """The largest ‖map(x + δ) − map(x)‖ / ‖map(x)‖ over a few draws of uniform noise δ.

    The max-sensitivity of "On the (In)fidelity and Sensitivity of Explanations". The targets, any
    rival classes and a random method's draws stay those of the clean image. A map that ignores
    the image is perfect, so this says only whether a method is stable. An empty map has no score.

    Args:
        radius: The most that each value changes, in an image from 0 to 1. It stays in that range.
        samples: How many draws there are. The largest change grows with their number.
        seed: Combined with each image's pixels.
    """

    description = "How far the map moves when a little noise is added to the image."
    higher_is_better = False

    def __init__(
        self, radius: float = 0.02, samples: int = 10, seed: int = 0, **options: Any
    ) -> None:
        super().__init__(**options)
        require_positive(radius=radius)
        check_int("samples", samples)
        self.radius, self.samples, self.seed = radius, samples, seed

    def scores(
        self, model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
    ) -> Scores:
        """Return each map's largest relative change."""

        def batch(ready: Classifier, images: Tensor, maps: Tensor, targets: Tensor) -> Tensor:
            runner, pinned = ModelRunner.of(ready), explainer.pinned(ready, images, targets)
            # Another's method is seeded by its whole batch, which may not have been this one.
            given, maps = maps, explainer.checked_maps(ready, images, targets)
            require_own_size(explainer, maps, given)
            # Or the squares of a faint map would vanish.
            peaks, changes = maps.abs().amax((2, 3), keepdim=True), []
            seeds = seed_bytes(clean := images.cpu())
            generators = image_generators(clean, derive_seed(self.seed, "sensitivity"))
            for _ in range(self.samples):
                draws = [torch.rand(clean.shape[1:], generator=one) for one in generators]
                noisy = (clean + self.radius * (2 * torch.stack(draws) - 1)).clamp(0, 1)
                with runner.scope(), seeded_as(noisy, seeds):
                    copies = runner.adopt(to_device(noisy, images.device))
                    moved = pinned.checked_maps(ready, copies, runner.adopt(targets))
                changes.append(((moved - maps) / peaks).norm(dim=(2, 3)))
            return (torch.stack(changes).amax(0) / (maps / peaks).norm(dim=(2, 3)))[..., None]

        return _scores(batch, model, images, attribution, explainer)


class TargetSensitivity(ImageMetric):
    """Spearman's correlation between the target's map and that of another class, drawn at random.

    The random logit test of "When Explanations Lie: Why Many Modified BP Attributions Fail". Maps
    are compared at their own resolution. A method that ignores the class scores 1. If only the
    other class's map is constant the score is 0, and if the target's is, there is none. With two
    classes, signed maps are mirror images and pass without merit.

    Args:
        negatives: ``"keep"`` compares signed maps, ``"clip"`` their positive parts, and ``"abs"``
            their magnitudes, which shows a method whose maps change only in sign.
        seed: Combined with each image's pixels to draw the other class.
    """

    description = (
        "How similar the map is to that of a random other class. A map that stays the same does "
        "not explain its class. If the other class’s map is empty, the score is 0."
    )
    higher_is_better = False
    tasks = CLASSIFICATION

    def __init__(self, negatives: Negatives = "keep", seed: int = 0, **options: Any) -> None:
        super().__init__(**options)
        check_negatives(negatives)
        self.negatives, self.seed = negatives, seed

    def check(self, model: Classifier, explainer: Explainer) -> None:
        """Refuse a single label, and a method that cannot explain one class alone."""
        require_single_targets(explainer, type(self).__name__)
        if model.image_size is not None:
            _require_another(count_classes(model, model.image_size))

    def scores(
        self, model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
    ) -> Scores:
        """Return each map's correlation with another class's."""

        def batch(ready: Classifier, images: Tensor, maps: Tensor, targets: Tensor) -> Tensor:
            self.check_task(ready.task)
            require_single_targets(explainer, type(self).__name__)
            _require_another(classes := class_count(ready, images))
            generators = image_generators(images, derive_seed(self.seed, "other class"))
            steps = [torch.randint(1, classes, (1,), generator=one) for one in generators]
            others = (targets + to_device(torch.stack(steps), targets.device)) % classes
            theirs = explainer.checked_maps(ready, images, ModelRunner.of(ready).adopt(others))
            require_own_size(explainer, theirs, maps)
            pair = rectify_and_resize(torch.stack([maps, theirs.to(maps)]), self.negatives)
            varies = pair.amax((3, 4)) > pair.amin((3, 4))
            found = similarities(pair.flatten(1, 2), "spearman")[:, 1].view(targets.shape)
            found = found.where(varies[1], 0).where(varies[0] & are_finite(theirs), torch.nan)
            return found[..., None]

        return _scores(batch, model, images, attribution, explainer)


def _scores(
    batch: Callable[[Classifier, Tensor, Tensor, Tensor], Tensor],
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
) -> Scores:
    parts = each_explained_batch(batch, model, images, attribution, explainer)
    return Scores(joined(parts, attribution)[..., 0])


def _require_another(classes: int) -> None:
    if classes < 2:
        raise InputError(
            "TargetSensitivity compares two classes, and the model has one output. Leave it out."
        )
