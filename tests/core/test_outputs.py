import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.explainers.gradients import Saliency
from tests.explainers.subjects import convnet, pass_sizes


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
        (nn.Sigmoid(), 1),
        (lambda z: z.sigmoid_().squeeze(1), 1),
        (lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1), 1),
        (torch.sigmoid, 4),
        (nn.Softmax(1), 4),
        (lambda z: F.softmax(z, 1)[:, 1], 2),
        (lambda z: (z.softmax(1) + (2 * z).softmax(1)) / 2, 4),
        (lambda z: z.log_softmax(1).exp(), 4),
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
        (lambda z: z.sigmoid() @ torch.full((2, 1), 0.5), 2),
    ],
)
def test_logits_are_accepted_even_between_0_and_1(function, classes):
    assert Saliency()(ending_in(function, classes), torch.rand(2, 3, 8, 8)).values.any()


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # Deprecated, but such files are still about.
def test_a_sigmoid_inside_torchscript_is_seen():
    network = torch.jit.script(convnet(classes=1).network.append(nn.Sigmoid()))
    with pytest.raises(UnsupportedModelError, match="ends in a sigmoid"):
        Saliency()(Classifier(network), torch.rand(1, 3, 8, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_network_is_inspected_once_and_again_when_it_changes(dtype):
    model, images = convnet().to(dtype), torch.rand(2, 3, 8, 8)
    model.class_names = tuple("abcde")
    Saliency()(model, images, 0)
    with pass_sizes(model) as sizes:
        Saliency()(model, images, 0)
    assert sizes == [2]
    model.network.append(nn.Softmax(1))
    with pytest.raises(UnsupportedModelError, match="ends in a softmax"):
        Saliency()(model, images, 0)
