"""What it takes to explain an image."""

from abc import abstractmethod

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer
from lightning_xai.core.sharing import Cost, metered
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.probe import explained_images, ready_for
from lightning_xai.metrics.views import if_finite, raw_maps


class CostMetric(ImageMetric):
    """The cost of explaining one image alone, for all its targets. Each target gets that total.

    The explainer runs again, unless its maps of that image are being shared. Training is not
    included.
    """

    higher_is_better = False

    def scores(
        self, model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
    ) -> Scores:
        """Return each image's cost."""
        totals = []
        with ready_for(model, images, attribution) as ready:
            for image, targets in explained_images(ready, images, attribution, explainer):
                with metered() as cost:
                    explainer.checked_maps(ready, image, targets)
                totals.append(self._amount(cost))
        maps = raw_maps(attribution)
        values = torch.tensor(totals, dtype=torch.float32, device=maps.device)
        return Scores(if_finite(values[:, None].expand(maps.shape[:2]), maps))

    @abstractmethod
    def _amount(self, cost: Cost) -> float: ...


class Seconds(CostMetric):
    """The time by the clock to explain an image."""

    def _amount(self, cost: Cost) -> float:
        return cost.seconds


class Passes(CostMetric):
    """The number of images, altered copies included, that go forward through the model.

    Example:
        >>> from lightning_xai.explainers import RISE
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images, rise = torch.rand(2, 3, 4, 4), RISE(masks=20)
        >>> Passes()(model, images, rise(model, images), rise)
        tensor(20.)
    """

    def _amount(self, cost: Cost) -> float:
        return cost.passes


def seconds(
    model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
) -> Tensor:
    """Return the (B, K) values of :class:`Seconds`."""
    return Seconds().scores(model, images, attribution, explainer).values


def passes(
    model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
) -> Tensor:
    """Return the (B, K) values of :class:`Passes`."""
    return Passes().scores(model, images, attribution, explainer).values
