import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lightning_xai.core import InputError
from lightning_xai.methods.bcos import BCosConv2d
from lightning_xai.methods.bcos.network import alpha, colours
from tests.methods.bcos.small import bcos, worn
from tests.methods.tiny import changed, state

TARGETS = torch.tensor([[0, 5], [7, 1], [2, 3]])


@pytest.fixture
def images():
    return torch.rand(3, 3, 32, 32)


def test_at_an_exponent_of_one_a_layer_is_a_convolution_with_unit_kernels(images):
    layer = BCosConv2d(3, 4, 3, 2, exponent=1, batch_norm=False)
    unit = layer.weight / layer.weight.square().sum((1, 2, 3), keepdim=True).sqrt()
    assert_close(layer(images), F.conv2d(images, unit, stride=2, padding=1))


@pytest.mark.parametrize("exponent", [1, 2, 2.5])
def test_the_gradient_in_training_agrees_with_finite_differences(exponent):
    layer = BCosConv2d(2, 2, 3, 2, exponent).double()
    features = torch.randn(2, 2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x, *_: layer(x), (features, layer.weight, layer.gain))


@pytest.mark.parametrize("exponent", [1, 2, 3])
def test_an_untrained_layer_keeps_the_scale_of_noise(exponent):
    layer = BCosConv2d(64, 16, exponent=exponent).eval().requires_grad_(False)
    assert float(layer(torch.randn(4, 64, 16, 16)).std()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("options", [{}, {"exponent": 2.5}, {"block": "bottleneck"}], ids=str)
def test_contributions_add_up_to_the_logit_less_its_constant(options, images):
    images = images.double()
    module = worn(bcos(temperature=0.3, **options).double(), images)
    totals = module.attribute(images, TARGETS).sum((2, 3))
    assert_close(totals - torch.tensor(7.0).double().log(), module(images).gather(1, TARGETS))


def test_a_batch_gives_what_its_images_give_in_any_mode_and_changes_nothing(images):
    module = worn(bcos(), images)
    pairs = zip(images.split(1), TARGETS.split(1), strict=True)
    singly = torch.cat([module.attribute(*pair) for pair in pairs])
    before = state(module.train())
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        together = module.attribute(images.clone(), TARGETS.clone())
    assert_close(together, singly, rtol=0, atol=1e-4 * float(singly.abs().max()))
    assert not changed(before, module)
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_pixel_shows_the_colour_that_its_weights_favour_unless_it_counts_against():
    weights = torch.tensor([[3.0, -1, 1, 1, 2, 1], [-1.0] * 6, [0.0] * 6]).T.view(1, 1, 6, 1, 3)
    assert colours(weights)[0, 0, :, 0].T.tolist() == [[0.75, 0, 0.5], [0, 0, 0], [0, 0, 0]]
    grey = torch.full((1, 3, 1, 3), 0.5)
    assert alpha(weights, grey, 1).flatten().tolist() == [1, 0, 0]
    assert not alpha(-weights.abs(), grey, 1).any()


def test_smoothing_lowers_only_the_labels_target():
    wanted = torch.full((1, 8), 1 / 8).index_fill(1, torch.tensor([2]), 0.8 + 0.2 / 8)
    logits = wanted.logit().requires_grad_()
    bcos().losses(logits, torch.tensor([2]), 0.2).sum().backward()
    assert_close(logits.grad, torch.zeros(1, 8), rtol=0, atol=1e-7)


def gradients(module, forward, images):
    loss = module.losses(forward(images), TARGETS[:, 0]).mean()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, module.parameters())])


def test_mixed_precision_follows_the_float32_gradient(images):
    module = bcos()
    mixed = torch.autocast("cpu", torch.bfloat16)(module.forward)
    both = [gradients(module, forward, images) for forward in (module, mixed)]
    assert 0 < (both[0] - both[1]).norm() < 0.05 * both[0].norm()
    assert mixed(images).dtype == torch.float32


# The compiler of torch 2.9 sets off this warning itself.
@pytest.mark.filterwarnings("ignore:.*Function'> should not be instantiated:DeprecationWarning")
def test_a_training_step_compiles_as_one_graph(images):
    module = bcos(depths=[1], widths=[4])
    compiled = torch.compile(module.network, backend="eager", fullgraph=True)
    assert_close(gradients(module, compiled, images), gradients(module, module, images))


@pytest.mark.parametrize(
    "option",
    [
        {"block": "dense"},
        {"depths": [1]},
        {"widths": [4, 0]},
        {"stem_size": 4},
        {"exponent": 0.5},
        {"temperature": 0},
        {"explanation": "colour"},
        {"alpha_window": 4},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        bcos(**option)


@pytest.mark.parametrize(
    ("targets", "cause"), [(TARGETS[:, 0], r"targets\[:, None\]"), (TARGETS + 1, "out of range")]
)
def test_bad_targets_are_refused(targets, cause, images):
    with pytest.raises(InputError, match=cause):
        bcos().colour_explanation(images, targets)
