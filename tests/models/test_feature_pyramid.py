import pytest
import timm
import torch
from torch import nn

from lightning_xai.core import Classifier
from lightning_xai.models.tracing.feature_pyramid import FeaturePyramid
from tests.models.tiny_vits import GRID, frozen_vit, pictures


def standardized(maps):
    deviation, mean = torch.std_mean(maps, (-2, -1), correction=0, keepdim=True)
    return (maps - mean) / deviation


def test_a_cnns_stages_are_timms_own():
    network = timm.create_model("test_resnet", zero_init_last=False).eval().requires_grad_(False)
    model, images = Classifier(network), torch.rand(2, 3, 64, 96)
    reading = FeaturePyramid(model, (64, 96)).read(model, images)
    expected = network.forward_intermediates(images, indices=4, intermediates_only=True)
    assert all(map(torch.equal, reading.features, expected))
    assert len(reading.features) == 4
    assert not reading.logits.requires_grad


@pytest.mark.parametrize(("headless", "last"), [(False, "blocks.7.norm1"), (True, "norm")])
def test_a_vits_stages_are_evenly_spaced_blocks_without_the_prefix(headless, last):
    model = frozen_vit(depth=8, reg_tokens=2)
    stages = FeaturePyramid(model, (12, 16), headless)
    assert [layer.name for layer in stages.layers[:2]] == ["blocks.1", "blocks.3"]
    assert stages.layers[3].name == last
    assert stages.shapes == [(16, *GRID)] * 4
    inputs = model.normalize(pictures())
    (expected,) = model.network.forward_intermediates(inputs, [3], intermediates_only=True)
    assert torch.equal(stages.read(model, pictures()).features[1], expected)


def test_evidence_is_its_formula_at_every_traced_stage():
    first, second = nn.Conv2d(3, 4, 2, 2), nn.Conv2d(4, 5, 2, 2)
    head = nn.Sequential(nn.Flatten(), nn.Linear(5 * 3 * 4, 3))
    model = Classifier(nn.Sequential(first, nn.Sequential(second, nn.Tanh()), head)).double()
    early = first(pictures())
    late = second(early).tanh()
    gradients = torch.autograd.grad(head(late)[[0, 1], [2, 0]].sum(), (early, late))
    stages = FeaturePyramid(model.requires_grad_(False), (12, 16))
    found = stages.read(model, pictures(), traced=2).evidence(torch.tensor([2, 0]))
    for maps, features, g in zip(found, (early, late), gradients, strict=True):
        for channel, weights in enumerate((g.mean((2, 3), keepdim=True), g, g.relu())):
            expected = standardized((weights * features).sum(1))
            assert torch.allclose(maps[:, channel], expected, atol=0.02)
        norms = g.norm(dim=1).log()
        assert torch.allclose(maps[:, 3], norms - norms.mean((1, 2), keepdim=True), atol=0.02)
    assert len(stages.read(model, pictures(), traced=1).evidence(torch.tensor([2, 0]))) == 1


@pytest.mark.parametrize("weight", [0.0, 0.3])
def test_flat_evidence_stays_flat(weight):
    head = nn.Linear(4, 2)
    head.weight.data.fill_(weight)
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    model = Classifier(network).requires_grad_(False)
    reading = FeaturePyramid(model, (7, 7)).read(model, torch.full((1, 3, 7, 7), 0.3), traced=1)
    assert reading.evidence(torch.tensor([0]))[0].abs().max() < 0.01
