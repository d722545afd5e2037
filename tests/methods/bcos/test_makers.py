"""Against ``bcos``, the package of the method's makers."""

from functools import partial

import pytest
import torch
from bcos.models import resnet
from bcos.modules import BcosConv2d as TheirConv
from bcos.modules import norms
from bcos.modules.losses import UniformOffLabelsBCEWithLogitsLoss
from torch.testing import assert_close

from lightning_xai.core.configs import read_config
from lightning_xai.experiments.configs import PACKAGED
from lightning_xai.methods import BCos
from lightning_xai.methods.bcos import BCosConv2d
from tests.methods.bcos.small import worn

NORM = norms.NoBias(norms.BatchNormUncentered2d)
BLOCKS = {"basic": resnet.BasicBlock, "bottleneck": resnet.Bottleneck}


def six(images):
    return torch.cat([images, 1 - images], 1)


def paired_tensors(ours, theirs):
    layers = [m for m in ours.modules() if isinstance(m, BCosConv2d)]
    convolutions = [m for m in theirs.modules() if isinstance(m, TheirConv)]
    batch_norms = [m for m in theirs.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    for layer, convolution, norm in zip(layers, convolutions, [*batch_norms, None], strict=True):
        yield layer.weight, convolution.linear.weight
        if norm is not None:
            yield from [(layer.gain, norm.weight), (layer.variance, norm.running_var)]


@pytest.fixture
def images():
    return torch.rand(3, 3, 36, 44, dtype=torch.float64)


@pytest.fixture(params=[("basic", 2, 1), ("bottleneck", 2, 0.5), ("basic", 1.5, 1)], ids=str)
def pair(request, images):
    block, exponent, temperature = request.param
    ours = BCos(block, [2, 1, 1], [4, 8, 16], 4, 7, exponent, temperature, num_classes=5)
    theirs = resnet.BcosResNet(
        BLOCKS[block],
        [2, 1, 1],
        num_classes=5,
        inplanes=4,
        norm_layer=NORM,
        conv_layer=partial(TheirConv, b=exponent),
        logit_temperature=temperature,
    )
    ours, theirs = worn(ours.double(), images), theirs.double().eval()
    for source, destination in paired_tensors(ours, theirs):
        destination.data.copy_(source)
    return ours, theirs


def assert_near(ours, theirs, share=1e-3):
    """Where B is not 2, the two add their offset of 1e-6 to differently scaled cosines."""
    assert_close(ours, theirs, rtol=0, atol=share * float(theirs.detach().abs().max()))


def test_a_training_step_has_their_logits_loss_gradients_and_variances(pair, images):
    ours, theirs = (module.train() for module in pair)
    labels = torch.tensor([0, 4, 2])
    logits, expected = ours(images), theirs(six(images))
    assert_close(logits, expected)
    loss = ours.losses(logits, labels).mean()
    expected_loss = UniformOffLabelsBCEWithLogitsLoss()(expected, labels)
    assert_close(loss, expected_loss)
    (loss + expected_loss).backward()
    for own, their in paired_tensors(ours, theirs):
        assert_close(own, their)
        if own.requires_grad:
            assert_near(own.grad, their.grad, 1e-2 if ours.hparams.exponent != 2 else 1e-9)


def test_eval_mode_has_their_logits_and_true_gradient(pair, images):
    ours, theirs = pair
    images.requires_grad_()
    both = [ours(images), theirs(six(images))]
    assert_near(*(logits - ours.network.offset for logits in both))
    assert_near(*(torch.autograd.grad(logits[:, 1].sum(), images)[0] for logits in both))


def test_the_explanations_are_theirs(pair, images):
    ours, theirs = pair
    targets = torch.tensor([[0, 3], [4, 1], [2, 2]])
    maps, pictures = ours.attribute(images, targets), ours.colour_explanation(images, targets)
    ours.explanation = "alpha"
    assert torch.equal(ours.attribute(images, targets), pictures[:, :, 3])
    for row, column in [(0, 1), (1, 0)]:
        expected = theirs.explain(six(images[[row]]).requires_grad_(), int(targets[row, column]))
        assert_near(maps[row, column], expected["contribution_map"][0])
        if ours.hparams.exponent == 2:  # Otherwise a pixel near 0 may fall on the other side.
            picture = torch.from_numpy(expected["explanation"]).permute(2, 0, 1)
            assert_near(pictures[row, column], picture, 1e-6)


@pytest.mark.parametrize("data", ["pets", "cub"])
def test_the_papers_config_is_their_resnet_50(data):
    settings = read_config(PACKAGED / f"paper/{data}_bcos.yaml")["model"]["init_args"]
    with torch.device("meta"):
        ours = BCos(**settings, num_classes=37)
        theirs = resnet.resnet50(num_classes=37, norm_layer=NORM)
    own, their = zip(*((a.shape, b.shape) for a, b in paired_tensors(ours, theirs)), strict=True)
    assert own == their
