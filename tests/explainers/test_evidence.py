"""With default settings, every method and metric finds an object that is darker than its ground."""

import pytest
import torch
from torch import nn

from lightning_xai import explainers as e
from lightning_xai.core import Classifier
from lightning_xai.metrics import insertion_minus_deletion, pointing_game, region_attribution
from lightning_xai.viz import as_picture, overlay

MASK = torch.zeros(1, 1, 32, 32, dtype=torch.bool)
MASK[..., 2:14, 16:28] = True

METHODS = [
    *(e.Saliency(), e.InputXGradient(), e.IntegratedGradients(steps=4), e.GradientSHAP(samples=4)),
    *(e.GuidedBackprop(), e.GuidedGradCAM(), e.GradCAM(), e.GradCAMPlusPlus(), e.LRP()),
    *(e.Occlusion(window=4, stride=4), e.RISE(masks=800, chunk_size=800)),
    *(e.VAR(base()) for base in (e.GuidedBackprop, e.GuidedGradCAM, e.InputXGradient, e.LRP)),
]


def subject(direction):
    """Return a detector of bright (1) or dark (−1) pixels as class 0, and a square for it."""
    first, head = nn.Conv2d(3, 1, 1), nn.Linear(1, 3)
    nn.init.constant_(first.weight, direction / 3)
    nn.init.constant_(first.bias, -0.2)
    head.weight.data, head.bias.data = torch.tensor([[20.0], [-5.0], [-1.0]]), torch.zeros(3)
    network = nn.Sequential(first, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    image = (0.5 + 0.45 * direction * MASK).expand(-1, 3, -1, -1)
    return Classifier(network, mean=(0.5,) * 3, std=(0.25,) * 3), image


@pytest.mark.parametrize("explainer", METHODS, ids=lambda one: repr(one)[:32])
def test_a_dark_object_is_scored_and_drawn_as_a_bright_one(explainer):
    found = []
    for direction in (1, -1):
        model, image = subject(direction)
        attribution = explainer(model, image, 0)
        assert region_attribution(attribution, MASK) > 0.5  # Chance is 0.14.
        assert pointing_game(attribution, MASK) == 1
        assert insertion_minus_deletion(model, image, attribution) > 0.3
        ground = as_picture(torch.full((3, 32, 32), 0.5))
        found.append(
            overlay(ground, attribution.values[0, 0], attribution.signed).getpixel((22, 8))
        )
    assert all(red > blue for red, _, blue in found)


def test_the_sign_of_guided_backprop_would_miss_the_dark_object():
    assert region_attribution(e.GuidedBackprop(absolute=False)(*subject(-1), 0), MASK) == 0
