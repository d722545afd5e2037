import copy

import pytest
import timm
import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.explainers import (
    LRP,
    GradCAM,
    GuidedBackprop,
    GuidedGradCAM,
    InputXGradient,
    LibraFullGrad,
    TransformerLRP,
)
from tests.explainers.test_cam import error, small_cnn, small_vit

TARGETS = [[0, 1, 2, 3, 4]] * 2


class Frugal(nn.Module):
    def __init__(self, run):
        super().__init__()
        layers = small_cnn()
        self.body, self.head, self.run = layers[:4], layers[4:], run

    def forward(self, images):
        return self.head(self.run(self.body, images))


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, body, inputs):
        ctx.body, ctx.inputs = body, inputs.detach().requires_grad_()
        return body(inputs)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.body(ctx.inputs), ctx.inputs, gradient)


RUNS = {
    "reentrant": lambda body, x: checkpoint(body, x, use_reentrant=True),
    "not reentrant": lambda body, x: checkpoint(body, x, use_reentrant=False),
    "in segments": lambda body, x: checkpoint_sequential(body, 2, x, use_reentrant=True),
    "nested": lambda body, x: checkpoint(RUNS["reentrant"], body, x, use_reentrant=False),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "explainer",
    [GradCAM(), GradCAM("body.1"), GuidedGradCAM(), LRP(), InputXGradient()],
    ids=repr,
)
def test_maps_are_those_of_the_same_network_without_checkpointing(explainer, run):
    network, images = Frugal(RUNS[run]), torch.rand(2, 3, 16, 16)
    plain = copy.deepcopy(network)
    plain.run = lambda body, x: body(x)
    found, expected = (explainer(Classifier(n), images, TARGETS).values for n in (network, plain))
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("explainer", [GradCAM(), TransformerLRP(), LibraFullGrad()], ids=repr)
def test_a_transformer_that_timm_checkpoints(explainer, reentrant, monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", reentrant)
    network, images = small_vit(), torch.rand(2, 3, 32, 48)
    expected = explainer(Classifier(network), images, TARGETS).values
    network.set_grad_checkpointing()
    assert error(explainer(Classifier(network), images, TARGETS).values, expected) < 1e-5
    assert network.grad_checkpointing


@pytest.mark.parametrize("run", ["reentrant", "not reentrant"])
def test_checkpointing_works_again_afterwards_even_after_a_refusal(run):
    network, calls = Frugal(RUNS[run]), []
    with pytest.raises(UnsupportedModelError):
        GradCAM("head.6")(Classifier(network), torch.rand(1, 3, 16, 16))
    network.body[0].register_forward_pre_hook(lambda *_: calls.append(1))
    network(torch.rand(1, 3, 16, 16, requires_grad=True)).sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("explainer", [GuidedBackprop(), LRP()], ids=repr)
def test_rules_that_cannot_reach_into_hand_written_checkpointing_refuse_it(explainer):
    network = Frugal(lambda body, x: Recompute.apply(body[2:], body[:2](x)))
    with pytest.raises(UnsupportedModelError, match=r"custom autograd|no rule"):
        explainer(Classifier(network), torch.rand(1, 3, 16, 16))


def test_grad_cam_reads_what_hand_written_checkpointing_returns():
    network, images = Frugal(lambda body, x: body(x)), torch.rand(2, 3, 16, 16)
    expected = GradCAM()(Classifier(network), images, TARGETS).values
    network.run = lambda body, x: Recompute.apply(body[2:], body[:2](x))
    assert error(GradCAM()(Classifier(network), images, TARGETS).values, expected) < 1e-5
