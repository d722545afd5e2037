"""The change in confidence when an image is multiplied by its map.

From "Grad-CAM++: Improved Visual Explanations for Deep Convolutional Networks".
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier
from lightning_xai.core.tasks import CLASSIFICATION
from lightning_xai.metrics.base import Scores
from lightning_xai.metrics.maps import Negatives, check_negatives, rectify_and_resize, unit_peak
from lightning_xai.metrics.perturbed_forward import (
    PerturbationMetric,
    PerturbedForward,
    Queued,
    Readings,
    measure,
)


def average_drop(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    negatives: Negatives = "keep",
    chunk_size: int | None = None,
) -> Tensor:
    """Return (B, K) values of 100 · max(Y − O, 0) / Y. See :class:`ConfidenceChange`."""
    request = partial(_log_ratios, negatives=negatives)
    ratios = measure(request, model, images, attribution, chunk_size)[..., 0]
    return 100 * torch.expm1(ratios.clamp(max=0)).abs()


def average_increase(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    negatives: Negatives = "keep",
    chunk_size: int | None = None,
) -> Tensor:
    """Return (B, K) values of 100 if O > Y, and otherwise 0. See :class:`ConfidenceChange`."""
    request = partial(_log_ratios, negatives=negatives)
    ratios = measure(request, model, images, attribution, chunk_size)[..., 0]
    return (100.0 * (ratios > 0)).where(~ratios.isnan(), torch.nan)


def _log_ratios(forward: PerturbedForward, negatives: Negatives) -> Queued[Tensor]:
    """Queue (B, K, 1) values of log(O / Y), which is sound where both probabilities round to 0."""
    check_negatives(negatives)
    ConfidenceChange.check_task(forward.model.task)
    images, shape = forward.images, forward.maps.shape[:2]

    def submit() -> tuple[Queued[Tensor], Tensor]:
        view = rectify_and_resize(unit_peak(forward.maps), negatives, images.shape[2:])
        low, high = view.amin((2, 3), keepdim=True), view.amax((2, 3), keepdim=True)
        masks = torch.where(high > low, (view - low) / (high - low), view > 0).to(images)
        masked = images[:, None] * masks[:, :, None]
        untouched = (masked == images[:, None]).flatten(2).all(2, keepdim=True)
        return forward.submit(forward.owners(shape[1]), masked.flatten(0, 1).__getitem__), untouched

    queued, untouched = forward.once_for_maps((_log_ratios, negatives), submit)

    def read() -> Tensor:
        masked = Readings.of(queued().unflatten(0, (*shape, 1))).log_probability
        clean = Readings.of(forward.clean()[:, None, None]).log_probability
        # Another batch rounds otherwise, which must not pass for a change in the same image.
        return masked.where(~untouched, clean) - clean

    return read


class ConfidenceChange(PerturbationMetric):
    """Compares the target's probability Y on an image with O on the image times its map.

    The map is resized to the image and then stretched to [0, 1]. A constant map cannot be: it
    keeps everything if it is positive, and otherwise nothing.

    Args:
        negatives: ``"keep"`` stretches from the most negative value, ``"clip"`` hides all negative
            pixels, and ``"abs"`` takes magnitudes.
        chunk_size: A tighter bound on each pass than the ``ModelRunner``'s batch size.
    """

    tasks = CLASSIFICATION

    def __init__(
        self, negatives: Negatives = "keep", chunk_size: int | None = None, **options: Any
    ) -> None:
        super().__init__(chunk_size, **options)
        check_negatives(negatives)
        self.negatives = negatives

    def request(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue the masked images of one batch."""
        return _log_ratios(forward, self.negatives)


class AverageDrop(ConfidenceChange):
    """100 · max(Y − O, 0) / Y. A map that highlights everything gets the best score.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> everything = Attribution(torch.ones(1, 1, 2, 2), torch.tensor([[3]]))
        >>> AverageDrop()(model, torch.rand(1, 3, 4, 4), everything)
        tensor(0.)
    """

    description = "The percentage of probability lost when the map masks the image."
    higher_is_better = False

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return the drops, in percent."""
        return Scores(average_drop(model, images, attribution, self.negatives, self.chunk_size))


class AverageIncrease(ConfidenceChange):
    """100 if O > Y, and otherwise 0. The mean is the percentage of images that gain."""

    description = "The percentage of images that gain when the map masks them."
    higher_is_better = True

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return 0 or 100 for each map."""
        return Scores(average_increase(model, images, attribution, self.negatives, self.chunk_size))
