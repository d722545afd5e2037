"""What is kept about a network follows its switches, wherever they are held."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchvision.transforms import CenterCrop

from lightning_xai.core import Classifier
from lightning_xai.core.paths import forward_path
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.sharing import sharing
from lightning_xai.explainers import GradCAM, InputXGradient, Occlusion
from lightning_xai.models.cascade import cascade
from lightning_xai.models.optimize import optimize
from tests.models.test_fast import SIZE, Wired, close, plain, resnet, trained

FLAG = False


def in_a_closure(net, patch):
    on = False

    def turn():
        nonlocal on
        on = True

    return lambda: on, turn


def in_attribute(value, read, turn):
    def hold(net, patch):
        net.held = value()
        return lambda: read(net.held), lambda: turn(net.held)

    return hold


# Each gives a function that reads the switch, and one that turns it on.
SWITCHES = {
    "dict": in_attribute(dict, lambda d: d.get("on"), lambda d: d.update(on=True)),
    "list": in_attribute(list, len, lambda items: items.append(1)),
    "nested object": in_attribute(
        lambda: SimpleNamespace(inner=SimpleNamespace(on=False)),
        lambda held: held.inner.on,
        lambda held: setattr(held.inner, "on", True),
    ),
    "tensor": in_attribute(lambda: torch.zeros(()), lambda t: t > 0, lambda t: t.fill_(1)),
    "global": lambda net, patch: (lambda: FLAG, lambda: patch.setitem(globals(), "FLAG", True)),
    "closure": in_a_closure,
    "environment": lambda net, patch: (
        lambda: os.getenv("SHORTCUT"),
        lambda: patch.setenv("SHORTCUT", "1"),
    ),
}


@pytest.mark.parametrize(
    "explainer", [GradCAM(), InputXGradient(), Occlusion()], ids=lambda x: type(x).__name__
)
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_that_opens_a_shortcut_around_a_folded_norm(switch, explainer, monkeypatch):
    network = Wired(lambda net, x: net.norm(y := net.conv(x)) + (y if read() else 0))
    read, turn = SWITCHES[switch](network, monkeypatch)
    model, images, targets = trained(network), torch.rand(1, 3, *SIZE), [[0, 1, 2, 3, 4]]
    before = explainer(model, images, targets).values
    turn()
    after = explainer(model, images, targets).values
    close(after, explainer(plain(model), images, targets).values, 1e-3)
    assert not torch.allclose(before, after)


def test_a_network_with_a_switch_has_its_twin_on_both_paths(monkeypatch):
    model = trained(Wired(lambda net, x: net.norm(net.conv(x)) + (x if os.getenv("SKIP") else 0)))
    for value in "", "1":
        monkeypatch.setenv("SKIP", value)
        with frozen_eval(model) as ready:
            assert isinstance(optimize(ready, SIZE).network.norm, nn.Identity)


def test_grad_cam_follows_a_crop_that_is_switched_on(monkeypatch):
    model = trained(Wired(lambda net, x: net.conv(x[..., 15:] if os.getenv("CROP") else x)))
    images, targets = torch.rand(1, 3, *SIZE), [[0, 1, 2, 3, 4]]
    assert GradCAM()(model, images, targets).values[..., :15].any()
    monkeypatch.setenv("CROP", "1")
    maps = GradCAM()(model, images, targets).values
    assert maps[..., 16:].any()
    assert not maps[..., :15].any()


def test_grad_cam_follows_the_size_of_a_librarys_crop():
    model = Classifier(nn.Sequential(CenterCrop(56), resnet().network)).eval()
    images, targets = torch.rand(1, 3, 64, 64), [[0, 1, 2, 3, 4]]
    assert GradCAM()(model, images, targets).values[..., :12].any()
    model.network[0].size = (40, 40)
    assert not GradCAM()(model, images, targets).values[..., :12].any()


def test_randomised_copies_follow_a_switch():
    network = Wired(lambda net, x: net.conv(x) * net.held["gain"])
    network.held = {"gain": 1}
    model, image = trained(network), torch.rand(1, 3, *SIZE)
    for network.held["gain"] in 1, 2:
        with frozen_eval(model) as ready:
            assert cascade(ready, image, 0)[0].network.held == network.held


def test_watching_takes_one_pass_for_a_block_and_weights_do_not_count():
    calls = []
    model = trained(Wired(lambda net, x: calls.append(1) or x))
    with sharing(model):
        first = forward_path(model, SIZE)
        assert forward_path(model, SIZE) == first
    assert len(calls) == 1
    nn.init.normal_(model.network.stem.weight)
    assert forward_path(model, SIZE) == first
