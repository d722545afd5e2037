import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.explainers import GradCAM, Occlusion, Saliency
from lightning_xai.metrics import Deletion
from tests.explainers.subjects import convnet


def ending_in(function, classes):
    """Return a model whose logits are about a half, as probabilities could be."""
    model = convnet(classes=classes)
    nn.init.constant_(model.network[-1].bias, 1 / 2)
    model.network[-1].weight.data /= 100
    model.network.register_forward_hook(lambda _module, _inputs, logits: function(logits))
    return model


@pytest.mark.parametrize(
    ("function", "classes"),
    [
        (lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1), 1),
        (lambda z: z.sigmoid().mul_(0.9), 4),
        (lambda z: F.softmax(z, 1)[:, 1], 2),
        (lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2, 4),
        (lambda z: z.log_softmax(1).exp(), 4),
        (lambda z: torch.zeros(len(z), 4).add_(z.softmax(1)), 4),
        (lambda z: torch.empty(len(z), 4).copy_(z.softmax(1)), 4),
        (lambda z: 100 * z.softmax(1), 4),
        (lambda z: 100 * z.sigmoid(), 1),
        (lambda z: 1e4 * (100 * z).softmax(1), 4),
        (lambda z: 2 * (100 * z).softmax(1) - 1, 4),
        (lambda z: z.exp() / z.exp().sum(1, keepdim=True), 4),
        (lambda z: 1 / (1 + (-z).exp()), 1),
        (lambda z: (z.tanh() + 1) / 2, 1),
        (lambda z: (100 * z).softmax(1) @ torch.eye(2).repeat(2, 1), 4),
        (lambda z: z.softmax(1) * torch.tensor([1.0, 2, 3, 4]), 4),
    ],
)
def test_probabilities_are_refused_on_every_call(function, classes):
    model = ending_in(function, classes)
    for _ in range(2):
        with pytest.raises(UnsupportedModelError, match=r"probabilities.*nn\.Identity"):
            Saliency()(model, torch.rand(2, 3, 8, 8))


@pytest.mark.parametrize(
    ("function", "classes"),
    [
        (lambda z: z, 1),
        (lambda z: z, 2),
        (nn.LogSoftmax(1), 4),
        (lambda z: z.softmax(1).log(), 4),
        (lambda z: z.sigmoid().clone().logit_(), 1),
        (lambda z: z * z.sigmoid(), 1),
        (lambda z: 30 * (z / 30).tanh(), 1),
        (F.relu, 4),
        (F.softplus, 4),
        (lambda z: z.sigmoid() @ torch.full((2, 1), 0.5), 2),
    ],
)
def test_logits_are_accepted_even_between_0_and_1(function, classes):
    assert Saliency()(ending_in(function, classes), torch.rand(2, 3, 8, 8)).values.any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # Deprecated, but such files are still about.
def test_a_sigmoid_inside_torchscript_is_seen():
    network = torch.jit.script(convnet(classes=1).network.append(nn.Sigmoid()))
    with pytest.raises(UnsupportedModelError, match="from a sigmoid that cannot be taken off"):
        Saliency()(Classifier(network), torch.rand(1, 3, 8, 8))


def test_logits_inside_a_range_that_they_can_leave_are_accepted():
    model = ending_in(lambda z: torch.cat([1 - z, z], 1), 1)
    assert Saliency()(model, torch.rand(2, 3, 8, 8)).values.any()


@pytest.mark.parametrize(
    "explainer", [GradCAM(), Saliency(), Occlusion(window=4, stride=4)], ids=repr
)
@pytest.mark.parametrize(
    "ending", [nn.LogSoftmax(1), lambda z: z.log_softmax(-1), lambda z: z.softmax(1).log()]
)
def test_log_probabilities_get_the_maps_of_their_logits(explainer, ending):
    model, images = convnet(), torch.rand(2, 3, 8, 8)
    expected = explainer(model, images, [[0, 1, 2]] * 2).values
    model.network.register_forward_hook(lambda _module, _inputs, logits: ending(logits))
    assert expected.any()
    torch.testing.assert_close(explainer(model, images, [[0, 1, 2]] * 2).values, expected)
    torch.testing.assert_close(model(images).exp().sum(1), torch.ones(2))


@pytest.mark.parametrize(
    ("function", "classes"),
    [
        (lambda z: z - z.logsumexp(1, keepdim=True), 4),
        (lambda z: (z.softmax(1) + 1e-8).log(), 4),
        (F.logsigmoid, 1),
        (lambda z: z.sigmoid().log(), 3),
    ],
)
def test_log_probabilities_that_hide_their_logits_are_refused(function, classes):
    with pytest.raises(UnsupportedModelError, match="log-probabilities"):
        GradCAM()(ending_in(function, classes), torch.rand(2, 3, 8, 8))


def test_the_remedy_for_an_ensemble_works():
    class Ensemble(nn.ModuleList):
        def forward(self, inputs):
            return torch.stack([member(inputs).softmax(1) for member in self]).mean(0).log()

    network, images = Ensemble([convnet(), convnet()]), torch.rand(1, 3, 8, 8)
    model = Classifier(network)
    curves = Deletion(points=2).scores(model, images, Saliency()(model, images, 1)).curves
    torch.testing.assert_close(curves[:, 0, 0], network(images).exp()[:, 1].detach())
