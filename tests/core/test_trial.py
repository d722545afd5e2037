"""Networks as people write them: each is read as its plain twin is, or refused with the remedy."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_xai.core import Classifier, Explainer, UnsupportedModelError
from lightning_xai.core.memoize import NetworkFacts
from lightning_xai.explainers import LRP, GradCAM, GuidedBackprop, Occlusion, Saliency
from lightning_xai.metrics import Deletion

OCCLUSION = Occlusion(window=4, stride=4)
SETTINGS = {"noisy": False}


class Net(nn.Module):
    def __init__(self, wiring=None, classes=4, **extras):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.side = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(3, 6, 3, padding=1)
        self.body = nn.Sequential(nn.ReLU(), nn.Conv2d(6, 6, 3, 2), nn.ReLU())
        self.fc, self.wiring = nn.Linear(6, classes), wiring or Net.usual
        for name, value in extras.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.wiring(self, x)

    def usual(self, x):
        return self.rest(self.stem(x))

    def rest(self, features):
        return self.fc(self.body(features).mean((2, 3)))


class OwnGradient(Explainer):
    def attribute(self, model, images, targets):
        model(images.requires_grad_()).gather(1, targets).sum().backward()
        return images.grad.sum(1, keepdim=True)


class HookedCAM(Explainer):
    def attribute(self, model, images, targets):
        kept = []
        hook = model.network.body.register_forward_hook(lambda *call: kept.append(call[2]))
        logits = model(images)
        kept[0].retain_grad()
        model.zero_grad()
        logits.gather(1, targets).sum().backward()
        hook.remove()
        return (kept[0] * kept[0].grad.mean((2, 3), keepdim=True)).sum(1, keepdim=True).relu()


@pytest.fixture
def images():
    return torch.rand(3, 3, 12, 12)


def maps(explainer, network, images):
    return explainer(Classifier(network), images, 1).values


@pytest.mark.parametrize("explainer", [Saliency(), GradCAM(), LRP(), OCCLUSION], ids=repr)
@pytest.mark.parametrize("classes", [1, 2, 3])
def test_a_squeezed_output_is_read_as_the_plain_one(images, classes, explainer):
    def squeezed(net, x):
        return net.fc(F.adaptive_avg_pool2d(net.body(net.stem(x)), 1).squeeze()).squeeze()

    for batch in (images[:1], images):
        expected = maps(explainer, Net(classes=classes), batch)
        torch.testing.assert_close(maps(explainer, Net(squeezed, classes), batch), expected)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda net, x: net.rest(F.dropout(net.stem(x), 0.02)),
        lambda net, x: net.usual(x + 0.01 * torch.randn_like(x)),
        lambda net, x: net.rest(net.stem(x) + (random.random() > 0.1) * net.side(x)),
        lambda net, x: net.usual(x.flip(3) if np.random.rand() < 0.5 else x),
        lambda net, x: net.usual(x * torch.rand(x.shape, generator=net.generator)),
    ],
)
def test_a_random_network_is_refused_and_no_generator_moves(images, wiring):
    network = Net(wiring, generator=torch.Generator())
    random.seed(0)
    np.random.seed(0)
    before = torch.get_rng_state()
    with pytest.raises(UnsupportedModelError, match=r"different outputs.*self\.training"):
        maps(OCCLUSION, network, images)
    assert torch.get_rng_state().equal(before)
    assert random.random() == random.Random(0).random()
    assert np.random.rand() == np.random.RandomState(0).rand()


@pytest.mark.parametrize(
    "wiring",
    [
        lambda net, x: net.usual(x - x.mean()),
        lambda net, x: net.usual(x / x.max()),
        lambda net, x: net.usual(x) / len(x),
        lambda net, x: net.usual(x) + 1e-2 * net.usual(x.mean(0, keepdim=True)),
        lambda net, x: net.rest(net.untracked(net.stem(x))),
        lambda net, x: net.rest(
            F.batch_norm(net.stem(x), net.norm.running_mean, net.norm.running_var, training=True)
        ),
    ],
)
def test_a_network_that_mixes_its_batch_is_refused_and_left_as_it_was(images, wiring):
    untracked = nn.BatchNorm2d(6, track_running_stats=False)
    network = Net(wiring, untracked=untracked, norm=nn.BatchNorm2d(6))
    before = copy.deepcopy(network.state_dict())
    with pytest.raises(UnsupportedModelError, match="other images in its batch"):
        maps(Saliency(), network, images[:1])
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert network.training


def frozen_branch(net, x):
    with torch.no_grad():
        side = net.side(x)
    return net.rest(net.stem(x) + side)


def through_numpy(net, x):
    edges = torch.from_numpy(np.abs(np.gradient(x.detach().numpy(), axis=3)))
    return net.rest(net.stem(x) + net.side(edges))


@pytest.mark.parametrize(
    "wiring",
    [
        frozen_branch,
        through_numpy,
        lambda net, x: net.rest(net.stem(x) + net.side(x).detach()),
        lambda net, x: net.rest(net.stem(x) + ((h := net.side(x)) * (h > 0)).detach()),
        lambda net, x: net.rest(net.stem(x).add_(net.side(x.data))),
        lambda net, x: net.rest(net.stem(x) * net.side(x).sigmoid().detach()),
        lambda net, x: net.usual(torch.from_numpy(x.numpy().copy())),
    ],
)
def test_a_cut_gradient_stops_only_the_methods_that_need_it(images, wiring):
    network = Net(wiring)
    for explainer in (Saliency(), GuidedBackprop(), LRP(), OwnGradient(), HookedCAM()):
        with pytest.raises(UnsupportedModelError, match=r"no gradient.*Occlusion"):
            maps(explainer, network, images)
    assert maps(OCCLUSION, network, images).any()
    assert not network._forward_pre_hooks


def test_grad_cam_needs_the_gradient_only_after_its_layer(images):
    whole = Net(lambda net, x: net.rest(net.stem(x) + net.side(x)))
    expected = maps(GradCAM(), whole, images)
    assert expected.any()
    torch.testing.assert_close(maps(GradCAM(), Net(frozen_branch), images), expected)

    def late(net, x):
        features = net.body(net.stem(x))
        return net.fc(features.mean((2, 3)) + features.detach().amax((2, 3)))

    with pytest.raises(UnsupportedModelError, match="no gradient back to the layer"):
        maps(GradCAM(), Net(late), images)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return 2 * x

    @staticmethod
    def backward(_context, gradient):
        return 2 * gradient


def steadied(net, x):
    weights = ((features := net.stem(x)) - features.amax(1, keepdim=True).detach()).exp()
    return net.rest(weights / weights.sum(1, keepdim=True))


def logged(net, x):
    net.latest = float(net.side(x).detach().mean())
    return net.usual(x)


@pytest.mark.parametrize(
    "wiring",
    [
        steadied,
        logged,
        lambda net, x: net.usual(x + ((4 * x).round() / 4 - x).detach()),
        lambda net, x: net.usual(x + ((x > 0.3).float() - x).detach()),
        lambda net, x: net.rest(net.stem(x) * (net.side(x) > 0).float()),
        lambda net, x: net.rest(F.conv2d(x, net.stem.weight.detach(), padding=1)),
        lambda net, x: net.usual(Doubled.apply(x) + torch.ones_like(x) + torch.tensor([0.5])),
        lambda net, x: net.usual(x + 0 * torch.rand(1)),
        lambda net, x: net.usual(x - x.mean((1, 2, 3), keepdim=True)),
        lambda net, x: 1e-9 * net.usual(x),
        lambda net, x: 0 * net.usual(x) + 0.25,
        lambda net, x: net.usual(x) + torch.tensor([0, 0, 0, -torch.inf]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_sound_network_gets_its_own_gradient(images, wiring, dtype):
    network, images = Net(wiring).to(dtype), images.to(dtype).requires_grad_()
    (gradient,) = torch.autograd.grad(network(images)[:, 1].sum(), images)
    with torch.inference_mode():
        found = maps(Saliency(), network, images)
    torch.testing.assert_close(found, gradient.abs().sum(1, keepdim=True))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("earlier_passes", [0, 3])
def test_torchscript_neither_cuts_a_gradient_nor_hides_a_cut(images, earlier_passes):
    swish = torch.jit.CompilationUnit("def f(x):\n    return x * torch.sigmoid(x) + 1\n").f
    for _ in range(earlier_passes):
        swish(torch.rand(1, 6, 12, 12, requires_grad=True))
    expected = maps(Saliency(), Net(lambda net, x: net.rest(F.silu(net.stem(x)) + 1)), images)
    found = maps(Saliency(), Net(lambda net, x: net.rest(swish(net.stem(x)))), images)
    torch.testing.assert_close(found, expected)
    partial = Net(lambda net, x: net.rest(swish(net.stem(x) + net.side(x).detach())))
    with pytest.raises(UnsupportedModelError, match="no gradient"):
        maps(Saliency(), partial, images)


class WithAge(Net):
    def forward(self, x, age):
        return self.usual(x) + age


class WithOptionalAge(Net):
    def forward(self, x, age=None):
        return self.usual(x) + age


def volumetric(channels):
    return nn.Sequential(nn.Conv3d(channels, 4, 3), nn.AdaptiveAvgPool3d(1), nn.Flatten())


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (WithAge, "second input.*Wrap it"),
        (WithOptionalAge, "second input.*Wrap it"),
        (lambda: volumetric(1), "3D convolutions"),
        (lambda: volumetric(3), "3D convolutions"),
        (lambda: torch.ao.quantization.quantize_dynamic(Net()), "quantised.*float model"),
        (lambda: Net(lambda net, x: net.usual(x.view(1, 3, 12, 12))), "not a batch of two"),
        (lambda: Net(lambda net, x: net.usual(x).squeeze().log_softmax(1)), "but not one image"),
        (lambda: Net(lambda net, x: net.usual(x).argmax(1)), "int64.*not logits"),
    ],
)
def test_another_kind_of_network_is_refused_with_its_remedy(images, build, remedy):
    with pytest.raises(UnsupportedModelError, match=remedy):
        maps(Saliency(), build(), images)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_network_is_tried_once_and_again_when_it_changes(images, dtype):
    network = Net(lambda net, x: net.usual(F.dropout(x, net.rates["drop"])), rates={"drop": 0.0})
    model, sizes = Classifier(network.to(dtype), class_names="abcd", speed="plain"), []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    for _ in range(2):
        Saliency()(model, images, 0)
    assert sizes == [1, 1, 2, 3, 3]
    network.rates["drop"] = 0.5
    with pytest.raises(UnsupportedModelError, match="different outputs"):
        Saliency()(model, images, 0)


def test_training_that_wakes_a_random_branch_is_noticed(images):
    network = Net(lambda net, x: net.usual(F.dropout(x)))
    nn.init.zeros_(network.fc.weight)
    assert not maps(Saliency(), network, images).any()
    nn.init.normal_(network.fc.weight)
    with pytest.raises(UnsupportedModelError, match="different outputs"):
        maps(Saliency(), network, images)


class Slotted:
    __slots__ = ("on",)


class Switched(nn.Module):
    shared = False

    def __init__(self):
        super().__init__()
        self.state = {"calls": 0, "deep": {"on": False}, "steps": [1, [-1]], "act": F.relu}
        self.options = SimpleNamespace(inner=SimpleNamespace(mode="a"), scales=np.ones(2))
        self.options.itself, self.slotted, self.seen = self.options, Slotted(), []
        self.register_buffer("flag", torch.tensor(False))

    def forward(self):
        self.state["calls"] += 1
        self.seen.append(SETTINGS["noisy"])


@pytest.mark.parametrize(
    "change",
    [
        lambda net, _: net.state["deep"].update(on=True),
        lambda net, _: net.state["steps"][1].__setitem__(0, -2),
        lambda net, _: net.state.update(act=F.gelu),
        lambda net, _: net.options.scales.fill(2),
        lambda net, _: net.flag.fill_(True),
        lambda net, _: setattr(net.options.inner, "mode", "b"),
        lambda net, _: setattr(net.slotted, "on", True),
        lambda _, patch: patch.setattr(Switched, "shared", True),
        lambda _, patch: patch.setitem(SETTINGS, "noisy", True),
    ],
)
def test_a_switch_drops_what_is_known_and_the_networks_own_counters_do_not(change, monkeypatch):
    facts = NetworkFacts(nn.Sequential(inner := Switched()))
    facts.memoize("key", inner)
    inner()
    assert facts.memoize("key", lambda: "new") is None
    change(inner, monkeypatch)
    assert facts.memoize("key", lambda: "new") == "new"


def test_an_explainer_may_call_backward_and_leaves_no_trace(images):
    network = Net()
    network.stem.requires_grad_(False)
    network.fc.bias.grad = earlier = torch.ones(4)
    expected = maps(GradCAM(layer="body"), network, images)
    assert expected.any()
    for _ in range(2):
        torch.testing.assert_close(maps(HookedCAM(), network, images), expected)
    assert [p.grad for p in network.parameters() if p.grad is not None] == [earlier]
    assert earlier.equal(torch.ones(4))
    assert (network.stem.weight.requires_grad, network.fc.weight.requires_grad) == (False, True)
    assert not network.body._forward_hooks


def test_an_explainer_that_needs_no_graph_gets_none(images):
    class InNumpy(Explainer):
        def attribute(self, model, images, targets):
            return torch.from_numpy(model(images).numpy())[:, :1, None, None]

    network = Net()
    torch.testing.assert_close(maps(InNumpy(), network, images).flatten(), network(images)[:, 0])


def precisions():
    backends = torch.backends
    operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.matmul
    return [operation.fp32_precision for operation in operations]


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cudnn, "allow_tf32", False),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_no_pass_runs_in_tf32_and_the_callers_settings_come_back(images, owner, name, value):
    seen = {"forward": set(), "backward": set()}

    def note(direction):
        old = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        seen[direction] |= {*old, *precisions()}

    def watched(net, x):
        note("forward")
        if x.requires_grad:
            x.register_hook(lambda _: note("backward"))
        return net.usual(x)

    model, usual = Classifier(Net(watched)), getattr(owner, name)
    setattr(owner, name, value)
    try:
        before = precisions()
        Deletion(points=2)(model, images, Saliency()(model, images))
        assert (precisions(), getattr(owner, name)) == (before, value)
    finally:
        setattr(owner, name, usual)
    assert torch.backends.cudnn.allow_tf32  # Reading it fails if the switches disagree.
    assert seen == {"forward": {False, "ieee"}, "backward": {False, "ieee"}}


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_masked_class_hides_no_fault_of_the_others(images, mask):
    def masked(wiring):
        return Net(lambda net, x: wiring(net, x) + torch.tensor([mask, 0, 0, 0]))

    plain = maps(Saliency(), Net(), images)
    torch.testing.assert_close(maps(Saliency(), masked(Net.usual), images), plain)
    for wiring, fault in (
        (lambda net, x: net.rest(F.dropout(net.stem(x), 0.2)), "different outputs"),
        (lambda net, x: net.usual(x - x.mean()), "other images in its batch"),
        (frozen_branch, "passes no gradient"),
    ):
        with pytest.raises(UnsupportedModelError, match=fault):
            maps(Saliency(), masked(wiring), images)


def test_rounding_that_leaves_no_gradient_is_refused_where_it_matters(images):
    def rounded(x):
        return (x * 255).round() / 255

    early = Net(lambda net, x: net.usual(rounded(x)))
    late = Net(lambda net, x: net.fc(rounded(net.body(net.stem(x)).mean((2, 3)))))
    for explainer in Saliency(), GuidedBackprop():
        with pytest.raises(UnsupportedModelError, match=r"passes no gradient.*rounding"):
            maps(explainer, early, images)
    for explainer in GradCAM(), GradCAM(layer="stem"):
        with pytest.raises(UnsupportedModelError, match=r"No gradient|all zeros"):
            maps(explainer, late, images)
    for explainer in GradCAM(), OCCLUSION:
        expected = maps(explainer, Net(), rounded(images))
        torch.testing.assert_close(
            maps(explainer, early, rounded(images)), expected, atol=1e-3, rtol=0
        )
