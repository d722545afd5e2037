import copy

import captum.attr
import pytest
import timm.layers.activations as spelt
import torch
import torch.nn.functional as F
import torchvision
from timm.layers import BatchNormAct2d, SEModule
from timm.layers.activations_me import SwishMe
from torch import nn

from lightning_xai.core import UnsupportedModelError
from lightning_xai.explainers.gradients import input_gradients
from lightning_xai.explainers.propagation import GuidedBackprop, GuidedGradCAM
from lightning_xai.models.tracing.interception import guided_logits
from tests.explainers.subjects import (
    Apply,
    classifier,
    convnet,
    linear,
    relative_error,
    resnet,
    vit,
    with_used_norms,
)

# captum announces its hooks with a warning.
pytestmark = pytest.mark.filterwarnings("ignore:Setting backward hooks on ReLU")


def captum_guided(model, images, target, absolute=True):
    inputs = model.normalize(images).requires_grad_()
    maps = captum.attr.GuidedBackprop(model.network).attribute(inputs, target=target)
    return (maps.abs() if absolute else maps).sum(1, keepdim=True)


def plain_gradient(model, images, target):
    targets = torch.full((len(images), 1), target)
    return input_gradients(model.logits, model.normalize(images), targets).abs().sum(2)


def overwrite(features):
    features.relu_()
    return features


@pytest.mark.parametrize("absolute", [True, False])
def test_guided_backprop_agrees_with_captum_on_a_resnet(absolute):
    model, images = resnet(), torch.rand(2, 3, 32, 48)
    attribution = GuidedBackprop(absolute=absolute)(model, images, 3)
    assert relative_error(attribution.values, captum_guided(model, images, 3, absolute)) < 1e-4
    assert attribution.signed != absolute


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(inplace=True),
        Apply(F.relu),
        Apply(torch.Tensor.relu),
        Apply(lambda features: torch.relu(input=features)),
        Apply(overwrite),
        BatchNormAct2d(8, eps=1e-12),
    ],
    ids=["in place", "functional", "method", "keyword", "result unused", "inside a norm"],
)
def test_every_spelling_of_a_reused_relu_gives_the_same_map(activation):
    plain, images = convnet(), torch.rand(2, 3, 8, 12)
    model = copy.deepcopy(plain)
    model.network[1] = model.network[3] = activation
    maps = GuidedBackprop()(model, images, 1).values
    assert relative_error(maps, captum_guided(plain, images, 1)) < 1e-4


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_functional_relu_of_torchvisions_densenet_is_guided(checkpointed):
    network = torchvision.models.DenseNet(4, (2, 2), 8, num_classes=5)
    model, images = classifier(with_used_norms(network)), torch.rand(2, 3, 16, 24)
    head = nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), network.classifier
    expected = captum_guided(classifier(nn.Sequential(network.features, *head)), images, 2)
    assert relative_error(captum_guided(model, images, 2), expected) > 0.1
    for module in network.modules():
        module.memory_efficient = checkpointed
    assert relative_error(GuidedBackprop()(model, images, 2).values, expected) < 1e-4


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.PReLU),
        *(spelt.QuickGELU, spelt.GELUTanh, spelt.HardSwish, SwishMe),
        lambda: nn.SiLU(inplace=True),
        lambda: spelt.Swish(inplace=True),
    ],
)
def test_other_activations_clip_the_gradient_that_leaves_them(activation):
    model, images = convnet(activation).double(), torch.rand(2, 3, 8, 12).double()
    features = [model.normalize(images).requires_grad_()]
    for layer in model.network:
        features.append(layer(features[-1].clone()))
    signal = F.one_hot(torch.tensor([1, 1]), 5).double()
    for index in reversed(range(len(model.network))):
        (signal,) = torch.autograd.grad(features[index + 1], features[index], signal)
        signal = signal.clamp(min=0) if index in (1, 3) else signal
    maps = GuidedBackprop()(model, images, 1).values
    assert relative_error(maps, signal.abs().sum(1, keepdim=True)) < 1e-10
    assert relative_error(maps, plain_gradient(model, images, 1)) > 0.1


@pytest.mark.parametrize("gate", [nn.Sigmoid, nn.Hardsigmoid, lambda **_: nn.Softmax(1)])
def test_gates_keep_their_true_gradient(gate):
    model, images = convnet(), torch.rand(2, 3, 8, 12)
    model.network.insert(2, SEModule(8))
    model.network[2].gate = gate()
    expected = captum_guided(model, images, 0)
    assert relative_error(GuidedBackprop()(model, images, 0).values, expected) < 1e-4
    if gate is nn.Hardsigmoid:
        model.network[2].gate = spelt.HardSigmoid()
        assert relative_error(GuidedBackprop()(model, images, 0).values, expected) < 1e-4


def test_guiding_a_vit_changes_the_gradient_and_not_the_logits():
    model, images = vit(), torch.rand(2, 3, 32, 48)
    logits = guided_logits(model, model.normalize(images).requires_grad_())
    assert torch.equal(logits, model(images))
    maps = GuidedBackprop()(model, images, 0).values
    assert relative_error(maps, plain_gradient(model, images, 0)) > 0.1


def test_a_network_without_activations_is_refused():
    with pytest.raises(UnsupportedModelError, match="plain gradient"):
        GuidedBackprop().check(convnet(nn.Sigmoid))
    with pytest.raises(UnsupportedModelError, match="plain gradient"):
        GuidedBackprop()(linear((4, 6))[0], torch.rand(1, 3, 4, 6))


# TorchScript is deprecated, but such models are still about.
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_activations_hidden_in_torchscript_are_refused():
    model = convnet()
    model.network[1] = torch.jit.script(nn.ReLU())
    with pytest.raises(UnsupportedModelError, match="TorchScript"):
        GuidedBackprop().check(model)


@pytest.mark.parametrize("layer", [None, "layer2"])
def test_guided_grad_cam_agrees_with_captum(layer):
    model, images = resnet(), torch.rand(2, 3, 64, 96)
    oracle = captum.attr.GuidedGradCam(
        model.network, model.network.get_submodule(layer or "layer4")
    )
    inputs, targets = model.normalize(images).requires_grad_(), model(images).argmax(1)
    expected = oracle.attribute(inputs, targets, interpolate_mode="bilinear")
    for absolute, channels in ((True, expected.abs()), (False, expected)):
        maps = GuidedGradCAM(layer=layer, absolute=absolute)(model, images).values
        assert relative_error(maps, channels.sum(1, keepdim=True)) < 1e-4
