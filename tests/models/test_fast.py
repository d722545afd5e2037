"""The fast path against the network as it is."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from lightning_xai import Classifier, Explainer, InputError, load_classifier
from lightning_xai.core.explainer import frozen_eval
from lightning_xai.core.runner import ModelRunner
from lightning_xai.core.sharing import sharing
from lightning_xai.explainers import (
    RISE,
    VAR,
    GradCAM,
    GuidedBackprop,
    IntegratedGradients,
    Occlusion,
    Saliency,
)
from lightning_xai.metrics import Deletion
from lightning_xai.models.optimize import choosing, forward_only, optimize
from lightning_xai.models.optimize.post_ops import GraphNetwork, post_op_graph

SIZE = (32, 32)


def trained(network):
    """Return a classifier whose norms are far from the identity."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 2)
            if module.affine:
                nn.init.normal_(module.weight, 0.7, 0.6)
                nn.init.normal_(module.bias, 0, 0.2)
    return Classifier(network, (0.4, 0.5, 0.6), (0.2, 0.3, 0.2), SIZE).eval()


def resnet():
    return trained(timm.create_model("test_resnet", num_classes=5))


def plain(model):
    return load_classifier(model, speed="plain")


def norms(model):
    return sum(isinstance(module, nn.BatchNorm2d) for module in model.modules())


def close(found, expected, share=1e-4):
    torch.testing.assert_close(found, expected, rtol=0, atol=share * float(expected.abs().max()))


class Wired(nn.Module):
    def __init__(self, wiring, **options):
        super().__init__()
        self.wiring = wiring
        self.stem, self.conv = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, **{"padding": 1} | options)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(4, 5)

    def forward(self, inputs):
        return self.head(self.wiring(self, self.stem(inputs)).relu().mean((2, 3)))


def usual(net, x):
    return net.norm(net.conv(x))


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_resnet"),
        lambda: timm.create_model("test_efficientnet"),
        lambda: timm.create_model("test_byobnet"),
        lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=5),
        lambda: Wired(usual, padding="same"),
        lambda: Wired(usual, padding_mode="reflect"),
        lambda: Wired(usual, stride=(2, 1), dilation=(1, 2), padding=(0, 3), groups=2),
        lambda: Wired(lambda net, x: usual(net, x).view(len(x), -1).view(x.shape)),
    ],
)
def test_a_fused_copy_has_no_norm_left_and_the_same_logits(build):
    model, inputs = trained(build()), torch.randn(3, 3, *SIZE)
    with frozen_eval(model):
        assert norms(optimize(model, SIZE)) == 0
        close(forward_only(model, SIZE)(inputs), model.logits(inputs))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda net, x: net.norm(y := net.conv(x)) + 1e-6 * y,
        lambda net, x: usual(net, x) + 1e-6 * net.conv(x),
        lambda net, x: usual(net, x) + 1e-6 * net.norm(x),
        lambda net, x: net.norm(net.conv(x).mul_(1 + 1e-6)),
        lambda net, x: usual(net, x) if x.max() < 100 else net.conv(x),
        lambda net, x: usual(net, x) if len(x) > 1 else net.norm(net.conv(x) + 0),
    ],
)
def test_a_norm_stays_where_folding_is_wrong_however_little_a_trial_would_show(wiring):
    with frozen_eval(trained(Wired(wiring))) as model:
        assert norms(optimize(model, SIZE)) == 1


@pytest.mark.parametrize(
    ("wiring", "merged", "in_place"),
    [
        (lambda net, x: F.relu(usual(net, x)), 1, 0),
        (lambda net, x: F.relu(x + usual(net, x)), 1, 0),
        (lambda net, x: F.relu(usual(net, x) + 1), 0, 0),
        (lambda net, x: F.relu((y := usual(net, x)) + y), 0, 0),
        (lambda net, x: F.relu(y := usual(net, x)) - y, 0, 0),
        (lambda net, x: F.relu(y := usual(net, x) + x) - y, 0, 0),
        (lambda net, x: F.relu(net.conv(F.relu(net.conv(x))) + x), 2, 1),
        (lambda net, x: F.relu(net.conv(F.relu(net.conv(x))) + x) * x, 2, 0),
        (lambda net, x: x[:, :1] * F.relu(net.conv(F.relu(net.conv(x))) + x), 2, 0),
    ],
)
def test_sums_and_relus_go_into_a_convolution_only_if_nothing_else_reads_them(
    wiring, merged, in_place
):
    model, inputs = trained(Wired(wiring)), torch.randn(3, 3, *SIZE)
    with frozen_eval(model), torch.no_grad():
        fused = optimize(model, SIZE).network
        graph = post_op_graph(fused)
        nodes = [n for n in (graph.nodes if graph else ()) if n.name.startswith("_convolve")]
        assert (len(nodes), sum(node.args[-1] for node in nodes)) == (merged, in_place)
        if graph:
            close(GraphNetwork(fused, graph)(inputs), model.network(inputs))


@pytest.mark.parametrize(
    "build", [lambda: timm.create_model("test_resnet"), lambda: torchvision.models.resnet18()]
)
def test_a_resnet_scores_images_without_a_separate_sum_and_follows_its_weights(build):
    model, inputs = trained(build()), torch.randn(3, 3, *SIZE)
    for _ in range(2):
        with frozen_eval(model):
            forward = forward_only(model, SIZE)
            with torch.profiler.profile(acc_events=True) as profile:
                found = forward(inputs)
            close(found, model.logits(inputs))
        assert not {"aten::add_", "aten::add"} & {event.name for event in profile.events()}
        model.network.layer2[0].conv1.weight.data.mul_(-2)


def test_two_sizes_in_turn_are_packed_once_each():
    model, packed = resnet(), []
    for size in (32, 48, 32, 48, 40):
        with torch.profiler.profile(acc_events=True) as profile:
            GradCAM()(model, torch.rand(1, 3, size, size))
        packed.append(any("_reorder_convolution" in event.name for event in profile.events()))
    assert packed == [True, True, False, False, True]


@pytest.mark.parametrize(
    "explainer",
    [
        GradCAM(),
        GradCAM(layer="layer2.0.conv1"),
        GradCAM(layer="layer2.0.bn1"),
        VAR(GradCAM()),
        Saliency(),
        GuidedBackprop(),
        IntegratedGradients(steps=5),
        Occlusion(window=16, stride=16),
        RISE(masks=5),
    ],
    ids=repr,
)
def test_maps_are_those_of_the_plain_network_which_is_left_alone(explainer):
    model, images = resnet(), torch.rand(3, 3, *SIZE)
    before, targets = pickle.dumps(model), [[0, 1], [2, 3], [4, 0]]
    with ModelRunner(model, batch_size=2):
        found = explainer(model, images, targets).values
    assert pickle.dumps(model) == before
    expected = explainer(plain(model), images, targets).values
    assert expected.any()
    close(found, expected, 1e-3)


@pytest.mark.parametrize("name", [n for n in Wired(usual).state_dict() if "batches" not in n])
def test_a_change_to_the_weights_is_seen_even_through_data(name):
    model, inputs = trained(Wired(usual)), torch.randn(2, 3, *SIZE)
    with frozen_eval(model):
        first = forward_only(model, SIZE)(inputs)
    model.network.state_dict(keep_vars=True)[name].data += 1
    with frozen_eval(model):
        second = forward_only(model, SIZE)(inputs)
        close(second, model.logits(inputs))
    assert not torch.allclose(first, second, atol=1e-3)


def test_norms_are_folded_again_only_after_a_change():
    model, inputs, folded = trained(Wired(usual)), torch.randn(2, 3, *SIZE), []
    for model.network.norm.eps in (1e-5, 1e-5, 1.0):
        with frozen_eval(model):
            with torch.profiler.profile(acc_events=True) as profile:
                forward = forward_only(model, SIZE)
            close(forward(inputs), model.logits(inputs))
        folded.append(any(event.name == "aten::rsqrt" for event in profile.events()))
    assert folded == [True, False, True]


def test_an_explainer_that_shakes_the_weights_gets_no_stale_pass():
    @dataclass
    class Shaken(Explainer):
        def attribute(self, model, images, targets):
            weight = model.network.conv1[0].weight
            weight.data.neg_()
            maps = GradCAM().attribute(model, images, targets)
            weight.data.neg_()
            return maps

    model, images = resnet(), torch.rand(1, 3, *SIZE)
    expected = Shaken()(plain(model), images, [[0, 1, 2]]).values
    with sharing(model):
        GradCAM()(model, images)
        close(Shaken()(model, images, [[0, 1, 2]]).values, expected, 1e-3)


def test_an_inner_explainer_is_not_answered_from_before_the_weights_were_shaken():
    inner, seen = GradCAM(), []

    class Twice(GradCAM):
        def attribute(self, model, images, targets):
            for _ in range(2):
                model.network.conv1[0].weight.data.neg_()
                seen.append(inner(model, images, targets).values)
            return seen[0]

    Twice()(resnet(), torch.rand(1, 3, *SIZE), [[0, 1, 2]])
    assert not torch.allclose(*seen)


def test_a_network_that_reaches_its_layers_another_way_stays_plain():
    network = Wired(lambda net, x: net.listed[1](net.listed[0](x)))
    network.listed = [network.conv, network.norm]
    with frozen_eval(trained(network)) as model:
        assert optimize(model, SIZE) is model


def test_a_number_that_opens_a_shortcut_is_seen():
    network = Wired(lambda net, x: net.norm(y := net.conv(x)) + (y if net.skip else 0))
    model, inputs = trained(network), torch.randn(2, 3, *SIZE)
    for network.skip in (0.0, 1.0):
        with frozen_eval(model):
            close(forward_only(model, SIZE)(inputs), model.logits(inputs))


def test_metrics_call_a_classifiers_own_forward():
    class Sharpened(Classifier):
        def forward(self, images):
            return 10 * self.extra(super().forward(images))

    model, images = Sharpened(resnet().network), torch.rand(1, 3, *SIZE)
    model.extra = nn.Identity().eval()
    curve = Deletion(points=2).scores(model, images, GradCAM()(model, images)).curves
    close(curve[0, 0, 0], model(images).softmax(1).max().detach())


@pytest.mark.parametrize("speed", ["plain", "exact"])
def test_one_image_gets_its_gradient_through_a_norm_before_tokens(speed):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.BatchNorm2d(8))
            self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(128, 5))
            self.spare = nn.Conv2d(1, 1, 1)

        def forward(self, inputs):
            return self.head(self.stem(inputs).flatten(2).transpose(1, 2).contiguous())

    model, images = load_classifier(trained(Tokens()), speed=speed), torch.rand(2, 3, *SIZE)
    close(Saliency()(model, images[:1], 0).values, Saliency()(model, images, 0).values[:1])


def test_a_hook_of_the_user_sees_the_network_as_it_is():
    model, seen = resnet(), []
    model.network.bn1.register_forward_hook(lambda *_: seen.append(1))
    with frozen_eval(model):
        seen.clear()
        forward_only(model, SIZE)(torch.randn(1, 3, *SIZE))
    assert seen == [1]


def test_weights_converted_in_inference_mode_can_be_differentiated_later():
    model, images = resnet(), torch.rand(1, 3, *SIZE)
    with torch.inference_mode(), torch.autocast("cpu"):
        optimize(model, SIZE)
    close(Saliency()(model, images).values, Saliency()(plain(model), images).values, 1e-3)


@pytest.mark.parametrize("explainer", [GradCAM(), VAR(GradCAM())], ids=repr)
def test_choosing_the_class_takes_no_pass_of_its_own(explainer):
    model = load_classifier(resnet(), class_names=list("abcde"))
    images = torch.rand(3, 3, *SIZE)
    explainer(model, images)
    with ModelRunner(model) as runner:
        attribution = explainer(model, images)
    assert runner.passes == len(images)
    assert attribution.targets[:, 0].equal(model(images).argmax(1))


@pytest.mark.parametrize("supported", [True, False])
def test_fastest_is_bfloat16_only_for_scores_and_where_the_hardware_has_it(supported, monkeypatch):
    monkeypatch.setattr(choosing, "has_bfloat16", lambda _: supported)
    model, images = resnet(), torch.rand(2, 3, *SIZE)
    fastest = load_classifier(model, speed="fastest")
    assert model.speed == "exact"
    for explainer in (Saliency(), Occlusion(window=16, stride=16)):
        maps = explainer(model, images)
        assert explainer(fastest, images).values.equal(maps.values)
    exact, found = (Deletion(points=5).scores(m, images, maps).curves for m in (model, fastest))
    assert found.equal(exact) != supported
    torch.testing.assert_close(found, exact, atol=0.02, rtol=0)


def test_speed_is_checked_and_kept():
    model = load_classifier(resnet(), speed="plain")
    assert load_classifier(copy.deepcopy(model), image_size=64).speed == "plain"
    with pytest.raises(InputError, match=r"speed is 'fast'.*'plain', 'exact', 'fastest'"):
        load_classifier(model, speed="fast")
