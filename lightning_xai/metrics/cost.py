"""What it takes to explain an image."""

import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer, ModelRunner
from lightning_xai.core.memoize import ByIdentity
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.batches import each_batch, joined
from lightning_xai.metrics.explaining import check_explainer


def seconds(
    model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
) -> Tensor:
    """Return the (B, K) times to explain each image alone, for all its targets."""
    return _costs(model, images, attribution, explainer)[..., 0]


def passes(
    model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
) -> Tensor:
    """Return the (B, K) numbers of forward passes to explain each image, for all its targets."""
    return _costs(model, images, attribution, explainer)[..., 1]


def _costs(
    model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
) -> Tensor:
    """Return (B, K, 2) seconds and passes, from one run for both."""
    check_explainer(explainer)

    def batch(ready: Classifier, images: Tensor, _maps: Tensor, targets: Tensor) -> Tensor:
        runner = ModelRunner.of(ready)

        def alone(image: Tensor, classes: Tensor) -> tuple[float, float]:
            with runner.profile() as cost:
                explainer.checked_maps(ready, runner.adopt(image), runner.adopt(classes))
            return cost.seconds, cost.passes

        def measure() -> Tensor:
            return torch.tensor(list(map(alone, images.split(1), targets.split(1))))

        costs = runner.cached((_costs, ByIdentity(explainer)), [images, targets], measure)
        return costs[:, None].expand(-1, targets.shape[1], -1)

    return joined(each_batch(batch, model, images, attribution), attribution)


class Seconds(ImageMetric):
    """The time by the clock to explain one image alone. Each of its targets gets that total.

    The explainer runs again for this, and reuses no other method's work. Training, and whatever is
    done only once for a model, are not included.
    """

    description = "The time to explain one image."
    higher_is_better = False

    def scores(
        self, model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
    ) -> Scores:
        """Return each image's time."""
        return Scores(seconds(model, images, attribution, explainer))


class Passes(ImageMetric):
    """The number of images, altered copies included, that go forward through the model.

    They are counted in the run that :class:`Seconds` times.

    Example:
        >>> from lightning_xai.explainers import RISE
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images, rise = torch.rand(2, 3, 4, 4), RISE(masks=20)
        >>> Passes()(model, images, rise(model, images), rise)
        tensor(20.)
    """

    description = "How many images go through the model to explain one."
    higher_is_better = False

    def scores(
        self, model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
    ) -> Scores:
        """Return each image's passes."""
        return Scores(passes(model, images, attribution, explainer))
