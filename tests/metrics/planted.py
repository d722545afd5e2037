"""Models whose true importance is known, and shorthand for maps."""

from contextlib import contextmanager

import torch
from torch import nn

from lightning_xai.core import Attribution, Classifier
from tests.explainers.subjects import without_the_trial


def maps(values, target=0):
    """Return (h, w), (B, h, w) or (B, K, h, w) values as an attribution for one class."""
    values = torch.as_tensor(values, dtype=torch.float32)
    if values.ndim < 4:
        values = values.reshape(-1, 1, *values.shape[-2:])
    return Attribution(values, torch.full(values.shape[:2], target), signed=True)


class Weighted(nn.Module):
    """Class 0's logit is a weighted sum of the pixels' brightness, and class 1's is 0."""

    def __init__(self, weights, bias):
        super().__init__()
        self.weights, self.bias = nn.Parameter(torch.as_tensor(weights).float()), bias

    def forward(self, inputs):
        logit = (inputs.mean(1) * self.weights).sum((1, 2)) + self.bias
        return torch.stack([logit, torch.zeros_like(logit)], 1)


def weighted(weights, bias=0.0, **settings):
    return Classifier(Weighted(weights, bias).eval(), **settings)


def spot(side=32):
    """Return a model that looks at one bright square, noisy images of it, and the true map."""
    truth = torch.zeros(side, side)
    square = (slice(side // 2, side // 2 + side // 4), slice(side // 8, side // 8 + side // 4))
    truth[square] = 1 + torch.rand(side // 4, side // 4)
    images = torch.rand(3, 3, side, side) * 0.3
    images[..., square[0], square[1]] += 0.7
    return weighted(30 * truth / truth.sum(), -21.0), images, truth.expand(3, -1, -1)


def convnet(classes=4):
    """Return a confident model with batch norm, which responds to fine detail."""
    network = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()),
        *(nn.Conv2d(6, 6, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(3)),
        *(nn.Flatten(), nn.Linear(54, classes)),
    )
    network[-1].weight.data *= 20
    return Classifier(network.eval(), (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))


@contextmanager
def passes_through(model):
    """Collect the number of images in each call of the network."""
    sizes = []
    hook = model.network.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    with hook, without_the_trial(sizes):
        yield sizes
