import captum.attr
import pytest
import torch
from torch import nn

from lightning_xai.core import Classifier, InputError, UnsupportedModelError
from lightning_xai.explainers.gradients import (
    GradientSHAP,
    InputXGradient,
    IntegratedGradients,
    Saliency,
)
from tests.explainers.subjects import convnet, linear, pass_sizes, relative_error, resnet, vit

TARGETS = torch.tensor([[0, 3], [4, 1]])


def oracle(method, model, images, **settings):
    inputs = model.normalize(images).requires_grad_()
    maps = [method(model.network).attribute(inputs, target=t, **settings) for t in TARGETS.T]
    return torch.stack(maps, 1).sum(2)


@pytest.mark.parametrize("build", [resnet, vit])
@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (Saliency(), captum.attr.Saliency, {}),
        (InputXGradient(), captum.attr.InputXGradient, {}),
        (
            IntegratedGradients(steps=5, chunk_size=3),
            captum.attr.IntegratedGradients,
            {"n_steps": 5},
        ),
    ],
)
def test_maps_agree_with_captum(build, ours, theirs, settings):
    model, images = build(), torch.rand(2, 3, 32, 48)
    expected = oracle(theirs, model, images, **settings)
    assert relative_error(ours(model, images, TARGETS).values, expected) < 1e-4


def test_input_times_gradient_sums_to_the_logit_without_biases():
    model, images = convnet(bias=False), torch.rand(2, 3, 8, 12)
    totals = InputXGradient()(model, images, TARGETS).values.sum((2, 3))
    torch.testing.assert_close(totals, model(images).gather(1, TARGETS))


@pytest.mark.parametrize("baseline", [0.0, (1.0, 0.5, 0.0)])
def test_integrated_gradients_sum_to_the_rise_from_the_baseline(baseline):
    model, images = convnet(nn.Tanh).double(), torch.rand(2, 3, 8, 12).double()
    start = torch.tensor(baseline).double().view(1, -1, 1, 1).expand_as(images)
    maps = IntegratedGradients(steps=30, baseline=baseline)(model, images, TARGETS).values
    torch.testing.assert_close(maps.sum((2, 3)), (model(images) - model(start)).gather(1, TARGETS))


class Power(nn.Module):
    def __init__(self, exponent):
        super().__init__()
        self.exponent = exponent

    def forward(self, inputs):
        return (inputs**self.exponent).sum((2, 3))


def test_the_even_rule_weighs_both_ends_like_the_other_points():
    images = torch.rand(1, 3, 4, 6)
    explainer = IntegratedGradients(steps=3, quadrature="even")
    maps = explainer(Classifier(Power(3)), images, 1).values
    torch.testing.assert_close(maps[:, 0], images[:, 1] ** 3 * (0 + 0.5**2 + 1))


def test_gradient_shap_is_weight_times_difference_on_a_linear_model():
    (model, weights), images = linear((4, 6)), torch.rand(2, 3, 4, 6)
    baseline = torch.rand(1, 3, 4, 6)
    maps = GradientSHAP(samples=3, baselines=baseline)(model, images, TARGETS).values
    difference = model.normalize(images) - model.normalize(baseline)
    assert relative_error(maps, (weights[TARGETS] * difference[:, None]).sum(2)) < 1e-5
    expected = oracle(captum.attr.GradientShap, model, images, baselines=model.normalize(baseline))
    assert relative_error(maps, expected) < 1e-4


def test_gradient_shap_converges_to_its_expectation_over_noise_and_baselines():
    images, colours = torch.rand(1, 3, 4, 6), torch.tensor([0.0, 0.8]).view(2, 1, 1, 1)
    explainer = GradientSHAP(
        samples=4000, noise=0.5, baselines=colours.expand(2, 3, 1, 1), chunk_size=500
    )
    maps = explainer(Classifier(Power(2)), images, 1).values
    expected = images[:, 1] ** 2 + 0.5**2 - (colours**2).mean()
    assert (maps[:, 0] - expected).abs().max() < 0.08


def test_gradient_shap_follows_its_seed_and_not_the_chunk_size():
    model, images = convnet(), torch.rand(1, 3, 7, 9)
    first, chunked, reseeded = (
        GradientSHAP(samples=5, noise=0.3, **settings)(model, images).values
        for settings in ({}, {"chunk_size": 2}, {"seed": 1})
    )
    assert relative_error(chunked, first) < 1e-5
    assert relative_error(reseeded, first) > 0.05


@pytest.mark.parametrize(
    ("explainer", "passes"),
    [(Saliency(), 2), (IntegratedGradients(steps=7), 14), (GradientSHAP(samples=7), 14)],
)
def test_targets_share_the_forward_passes(explainer, passes):
    model = convnet()
    model.class_names = tuple("abcde")
    explainer(model, torch.rand(1, 3, 8, 8))  # A first call also inspects the output.
    with pass_sizes(model) as sizes:
        explainer(model, torch.rand(2, 3, 8, 8), TARGETS)
    assert sum(sizes) == passes


def test_a_network_may_overwrite_its_input():
    model, images = convnet(), torch.rand(2, 3, 8, 8)
    model.network.insert(0, nn.ReLU())
    expected = InputXGradient()(model, images).values
    model.network[0].inplace = True
    assert torch.equal(InputXGradient()(model, images).values, expected)


def test_a_network_that_cuts_its_gradient_is_refused():
    model = convnet()
    model.network[1].register_forward_hook(lambda _, args, output: output.detach())
    with pytest.raises(UnsupportedModelError, match="Occlusion or RISE"):
        Saliency()(model, torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        (IntegratedGradients, {"steps": 0}, "steps is 0"),
        (IntegratedGradients, {"steps": 1, "quadrature": "even"}, "both ends"),
        (IntegratedGradients, {"quadrature": "simpson"}, "gauss-legendre"),
        (IntegratedGradients, {"baseline": 255}, "grey level"),
        (IntegratedGradients, {"baseline": "black"}, "grey level"),
        (GradientSHAP, {"noise": -1}, "noise is -1"),
        (GradientSHAP, {"baselines": torch.zeros(3, 8, 8)}, "baselines of shape"),
        (GradientSHAP, {"baselines": torch.zeros(1, 3, 4, 4)}, "that size"),
    ],
)
def test_bad_settings_are_refused(method, settings, message):
    with pytest.raises(InputError, match=message):
        method(**settings)(convnet(), torch.rand(1, 3, 8, 8))
