"""Max-sensitivity, target sensitivity and complexity, beside their oracles."""

import math

import pytest
import torch
from captum import attr
from captum.metrics import sensitivity_max
from scipy.stats import entropy, spearmanr

from lightning_xai.core import Classifier, InputError
from lightning_xai.explainers import (
    VAR,
    Centre,
    Edges,
    GradientSHAP,
    InputXGradient,
    Random,
    Saliency,
    SmoothGrad,
)
from lightning_xai.explainers.adapters import Function
from lightning_xai.metrics import complexity, sensitivity, target_sensitivity
from tests.metrics.planted import convnet, maps, weighted


@pytest.mark.filterwarnings("ignore:Input Tensor")
def test_sensitivity_is_captums_given_the_same_noise():
    model, image, seen = convnet(), 0.1 + 0.8 * torch.rand(1, 3, 12, 12), []

    def saliency(model, images, targets):
        seen.append(images.detach().clone())
        return Saliency().attribute(model, images, targets[:, None])

    method = Function(saliency)
    found = sensitivity(model, image, method(model, image, 2), method, radius=0.05, samples=7)
    copies = torch.cat(seen[-7:])
    assert (copies - image).abs().max() == pytest.approx(0.05, rel=0.01)
    assert abs((copies - image).mean()) < 0.002

    def captums(inputs):
        inputs = inputs[0] if isinstance(inputs, tuple) else inputs
        return (attr.Saliency(model).attribute(inputs, target=2).mul(model.std).sum(1),)

    expected = sensitivity_max(captums, (image,), lambda _: copies, n_perturb_samples=7)
    assert float(found) == pytest.approx(float(expected), rel=1e-4)


def noise_of_its_own(_model, images, _targets):
    return torch.rand(len(images), 1, 4, 4)


@pytest.mark.parametrize("method", [Centre(), Random(), Function(noise_of_its_own)])
def test_a_random_method_keeps_its_draws_and_only_for_the_copies(method):
    model, images = convnet(), torch.rand(2, 3, 12, 12)
    before = method(model, images)
    assert sensitivity(model, images, before, method).tolist() == [[0], [0]]
    assert torch.equal(method(model, images).values, before.values)


def test_sampling_noise_is_not_taken_for_sensitivity_and_an_empty_map_has_no_score():
    model, images, method = convnet(), torch.rand(2, 3, 12, 12), GradientSHAP(samples=2, noise=1)
    for one in (method, SmoothGrad(method, samples=3)):
        assert sensitivity(model, images, one(model, images), one, radius=1e-6).max() < 0.01
    flat = torch.ones_like(images)
    assert sensitivity(model, flat, Edges()(model, flat), Edges()).isnan().all()


def test_target_sensitivity_is_scipys_correlation_with_a_uniformly_drawn_class():
    model, images, method = convnet(), torch.rand(90, 3, 8, 8), InputXGradient()
    found = target_sensitivity(model, images, method(model, images, 1), method)[:, 0]
    every = method(model, images, [[0, 1, 2, 3]] * 90).values.flatten(2)
    choices = torch.tensor([spearmanr(one.T).statistic[1].tolist() for one in every])
    gaps, drawn = (choices - found[:, None]).abs().min(1)
    assert gaps.max() < 1e-5
    assert drawn.bincount()[1] == 0
    assert drawn.bincount()[[0, 2, 3]].min() > 17


def test_target_sensitivity_of_maps_that_ignore_mirror_or_lack_the_class():
    model, images = weighted(torch.randn(8, 8)), torch.rand(2, 3, 8, 8)

    def scores(method, target=0, model=model, **options):
        attribution = method(model, images, target)
        return target_sensitivity(model, images, attribution, method, **options).flatten().tolist()

    assert scores(Edges()) == [1, 1]
    assert scores(Saliency()) == [0, 0]  # The other logit is constant.
    assert all(map(math.isnan, scores(Saliency(), 1)))
    binary = convnet(classes=1)
    assert scores(InputXGradient(), model=binary) == [-1, -1]
    assert scores(InputXGradient(), model=binary, negatives="abs") == [1, 1]
    with pytest.raises(InputError, match="has one output"):
        scores(Saliency(), model=Classifier(binary.network, task="multilabel"))
    with pytest.raises(InputError, match="one class alone"):
        scores(VAR(InputXGradient(), classes="given"), [[0, 1]] * 2)


def test_complexity_is_scipys_entropy_at_any_resolution_and_scale():
    values = torch.randn(3, 14, 14)
    expected = torch.tensor(entropy(values.abs().flatten(1), axis=1))[:, None]
    for same in (values, 1e-30 * values, torch.kron(values, torch.tensor([[1, -1], [-1, 1]]))):
        torch.testing.assert_close(complexity(maps(same)), expected)
    assert complexity(maps(torch.ones(3, 5))) == pytest.approx(2 * math.log(14))
    one_cell = maps([[1, 0], [0, 0]])
    assert complexity(one_cell, upsampling="nearest") == pytest.approx(2 * math.log(7))
    assert complexity(maps(torch.zeros(4, 4))).isnan()
