from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.explainers import LRP, GradCAM, GuidedBackprop, Occlusion, Saliency
from lightning_xai.metrics import Deletion, Randomisation

EXPLAINERS = [GradCAM(), Saliency(), LRP(), GuidedBackprop(), Occlusion(window=4, stride=4)]


class Net(nn.Module):
    def __init__(self, ending=lambda logits, features: logits, outputs=4, bias=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.Conv2d(6, 7, 3), nn.ReLU())
        self.head = nn.Linear(7, outputs)
        self.head.bias.data[0] += bias
        self.ending = ending
        self.eval()

    def forward(self, images):
        features = self.body(images)
        return self.ending(self.head(features.mean((2, 3))), features)


@pytest.fixture
def images():
    return torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(1))


def same_maps(model, plain, images, explainers=EXPLAINERS):
    for explainer in explainers:
        expected = explainer(plain, images, 0).values
        torch.testing.assert_close(explainer(model, images, 0).values, expected)
    assert expected.any()


@pytest.mark.parametrize(
    ("ending", "outputs", "task"),
    [
        (lambda z, _: z.sigmoid(), 4, "multilabel"),
        (lambda z, _: torch.special.expit(z).float().contiguous(), 4, "multilabel"),
        (lambda z, _: {"maps": _, "scores": F.sigmoid(z)}, 4, "multilabel"),
        (lambda z, _: (z, z.sigmoid()), 4, "multilabel"),
        (lambda z, _: z.clone().sigmoid_().squeeze(), 1, "multiclass"),
        (lambda z, _: nn.Softmax(1)(z), 4, "multiclass"),
        (lambda z, _: torch.softmax(z, dim=-1).view(len(z), -1), 4, "multiclass"),
    ],
)
def test_a_final_activation_is_taken_off_even_where_it_saturates(images, ending, outputs, task):
    network = Net(ending, outputs, bias=40)
    plain = Classifier(Net(outputs=outputs, bias=40), task=task)
    called, explained = Classifier(network), Classifier(network)
    for _ in range(2):
        torch.testing.assert_close(called(images), plain(images))
    same_maps(explained, plain, images)
    assert called.task == explained.task == task
    assert not network._forward_hooks
    assert not network._forward_pre_hooks


def test_the_probabilities_are_the_networks_own(images):
    model = Classifier(network := Net(lambda z, _: z.sigmoid()))
    curves = Deletion().scores(model, images, Saliency()(model, images, 2)).curves
    torch.testing.assert_close(curves[:, 0, 0], network(images)[:, 2].detach())


def test_randomised_copies_lose_their_activation_too(images):
    def score(model):
        return (
            Randomisation().scores(model, images, Saliency()(model, images, 1), Saliency()).curves
        )

    plain = Classifier(Net(), task="multilabel")
    torch.testing.assert_close(score(Classifier(Net(lambda z, _: z.sigmoid()))), score(plain))


@pytest.mark.parametrize("changed", ["probabilities", "logits"])
def test_logits_that_no_longer_give_the_probabilities_are_refused(images, changed):
    def ending(logits, _):
        parts = {"logits": logits, "probabilities": logits.sigmoid()}
        parts[changed][:, 1].zero_()
        return parts["probabilities"].flatten(1)

    with pytest.raises(UnsupportedModelError, match="cannot be taken off"):
        Occlusion(window=4, stride=4)(Classifier(Net(ending)), images)


def test_a_regression_keeps_its_sigmoid(images):
    network = Net(lambda z, _: z.sigmoid(), outputs=1)
    model = Classifier(network, task="regression")
    inputs = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(network(inputs).sum(), inputs)
    torch.testing.assert_close(Saliency()(model, images).values[:, 0], gradient.abs().sum(1))
    torch.testing.assert_close(model(images), network(images))


@pytest.mark.parametrize(
    ("ending", "task", "remedy"),
    [
        (lambda z, _: z.sigmoid(), "multiclass", "task='multilabel'"),
        (lambda z, _: z.softmax(1), "multilabel", "task='multiclass'"),
        (lambda z, _: z.log_softmax(1), "multilabel", "task='multiclass'"),
        (lambda z, _: z.softmax(0), None, "other images in its batch"),
    ],
)
def test_an_activation_that_contradicts_the_task_is_refused(images, ending, task, remedy):
    with pytest.raises(UnsupportedModelError, match=remedy):
        Saliency()(Classifier(Net(ending), task=task), images)


@pytest.mark.parametrize(
    ("ending", "names"),
    [
        (lambda z, features: (z,), None),
        (lambda z, features: (None, features, z), None),
        (lambda z, features: [z, [features, features]], None),
        (lambda z, features: {"out": z, "features": features}, None),
        (lambda z, features: {"aux": 2 * z, "logits": z}, None),
        (lambda z, features: SimpleNamespace(logits=z), None),
        (lambda z, features: (features[..., 0, 0], z), list("abcd")),
    ],
)
def test_the_logits_are_found_among_several_outputs(images, ending, names):
    same_maps(Classifier(Net(ending), class_names=names), Classifier(Net()), images)


@pytest.mark.parametrize(
    ("ending", "names"),
    [
        (lambda z, features: (features.mean((2, 3)), z), None),
        (lambda z, features: (features.mean((2, 3)), z[:, 0]), None),
        (lambda z, features: {"main": z, "aux": 2 * z}, list("abcd")),
    ],
)
def test_outputs_that_could_each_be_the_logits_are_refused(images, ending, names):
    with pytest.raises(UnsupportedModelError, match=r"several tensors.*class_names"):
        Saliency()(Classifier(Net(ending), class_names=names), images)
