"""The change in confidence when an image is multiplied by its map.

From "Grad-CAM++: Improved Visual Explanations for Deep Convolutional Networks".
"""

from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.probe import Keyed, Probe, probe_maps
from lightning_xai.metrics.views import Negatives, chosen, unit_peak, viewed


class ConfidenceChange(ImageMetric):
    """Compares the target's probability Y on an image with O on the image times its map.

    The map is resized to the image and then stretched to [0, 1]. A constant map cannot be: it
    keeps everything if it is positive, and otherwise nothing. One image is passed at a time.

    Args:
        negatives: ``"keep"`` stretches from the most negative value, ``"clip"`` hides all negative
            pixels, and ``"abs"`` takes magnitudes.
    """

    def __init__(self, negatives: Negatives = "keep", **options: Any) -> None:
        super().__init__(**options)
        self.negatives = chosen("negatives", negatives, Negatives)

    def _log_ratios(self, model: Classifier, images: Tensor, attribution: Attribution) -> Tensor:
        """Return (B, K) log(O / Y), which is sound where both probabilities round to 0."""

        def measure(probe: Probe, values: Tensor, target: int, _: int) -> Tensor:
            image = probe.image.values
            view = viewed(unit_peak(values), self.negatives, image.shape[1:])
            low, high = view.aminmax()
            mask = (view - low) / (high - low) if high > low else view > 0
            masked = Keyed.of(image * mask.to(image))
            return (probe.read_one(masked) - probe.read_one(probe.image))[target]

        return probe_maps(model, images, attribution, 1, 1, measure)[..., 0]


class AverageDrop(ConfidenceChange):
    """100 · max(Y − O, 0) / Y. A map that highlights everything gets the best score.

    Example:
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> everything = Attribution(torch.ones(1, 1, 2, 2), torch.tensor([[3]]))
        >>> AverageDrop()(model, torch.rand(1, 3, 4, 4), everything)
        tensor(0.)
    """

    higher_is_better = False

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return the drops, in percent."""
        ratios = self._log_ratios(model, images, attribution)
        return Scores(100 * torch.expm1(ratios.clamp(max=0)).abs())


class AverageIncrease(ConfidenceChange):
    """100 if O > Y, and otherwise 0. The mean is the percentage of images that gain."""

    higher_is_better = True

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return 0 or 100 for each map."""
        ratios = self._log_ratios(model, images, attribution)
        return Scores((100.0 * (ratios > 0)).where(~ratios.isnan(), torch.nan))


def average_drop(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) values of :class:`AverageDrop` with these settings."""
    return AverageDrop(**settings).scores(model, images, attribution).values


def average_increase(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) values of :class:`AverageIncrease` with these settings."""
    return AverageIncrease(**settings).scores(model, images, attribution).values
