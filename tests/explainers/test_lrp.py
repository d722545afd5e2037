import pytest
import timm.models.densenet
import timm.models.resnetv2
import torch
import torch.nn.functional as F
import torchvision
from timm.layers import BlurPool2d
from timm.models.resnet import Bottleneck
from torch import nn
from zennit.attribution import Gradient
from zennit.composites import EpsilonPlusFlat
from zennit.torchvision import ResNetCanonizer

from lightning_xai.core import UnsupportedModelError
from lightning_xai.core.runner import frozen_eval
from lightning_xai.explainers.propagation import LRP
from lightning_xai.models.relevance import relevance_logits
from tests.explainers.subjects import (
    classifier,
    convnet,
    linear,
    relative_error,
    resnet,
    vit,
    with_used_norms,
)


def torchvision_densenet(**settings):
    network = torchvision.models.DenseNet(8, (2, 2), 16, num_classes=5, **settings)
    return classifier(with_used_norms(network))


def timm_densenet(**settings):
    network = timm.models.densenet.DenseNet(8, (2, 2), num_classes=5, **settings)
    return classifier(with_used_norms(network))


@pytest.mark.parametrize(
    ("block", "ours", "theirs"),
    [
        ("BasicBlock", {}, {}),
        ("Bottleneck", {"cardinality": 2, "base_width": 16}, {"groups": 2, "width_per_group": 16}),
    ],
)
def test_timm_and_torchvision_resnets_agree_with_zennit(block, ours, theirs):
    layers, images = (2, 1, 1, 1), torch.rand(2, 3, 32, 48)
    model = resnet(
        getattr(timm.models.resnet, block), layers=layers, channels=(64, 128, 256, 512), **ours
    )
    twin = torchvision.models.ResNet(getattr(torchvision.models.resnet, block), layers, 5, **theirs)
    twin.eval().load_state_dict(model.network.state_dict())
    composite = EpsilonPlusFlat(canonizers=[ResNetCanonizer()], zero_params="bias")
    with Gradient(twin, composite) as attributor:
        _, relevance = attributor(model.normalize(images), torch.eye(5)[[1, 4]])
    for subject in (model, classifier(twin)):
        maps = LRP(oriented=False)(subject, images, [1, 4]).values
        assert relative_error(maps, relevance.sum(1, keepdim=True)) < 1e-4


@pytest.mark.parametrize(
    "build",
    [
        resnet,
        lambda: resnet(Bottleneck, layers=(2, 1, 1, 1)),
        lambda: resnet(Bottleneck, cardinality=2, base_width=32),
        lambda: resnet(stem_type="deep", stem_width=16, avg_down=True),
        lambda: resnet(stem_type="deep_tiered", stem_width=16, replace_stem_pool=True),
        lambda: resnet(act_layer=nn.SiLU, drop_rate=0.5, drop_path_rate=0.5),
        lambda: resnet(output_stride=8, global_pool="max"),
        timm_densenet,
        lambda: timm_densenet(stem_type="deep"),
        torchvision_densenet,
        lambda: torchvision_densenet(memory_efficient=True),
    ],
)
def test_relevance_is_conserved_and_logits_are_unchanged(build):
    model, images = build().requires_grad_(False), torch.rand(2, 3, 40, 56)
    totals = LRP()(model, images, [[0, 1], [2, 3]]).values.sum((2, 3))
    torch.testing.assert_close(totals.abs(), torch.ones(2, 2), atol=2e-3, rtol=0)
    inputs = model.normalize(images).requires_grad_()
    with frozen_eval(model):
        assert torch.equal(relevance_logits(model, inputs), model(images))


def share(terms, relevance):
    """Divide each output's relevance among the terms along dimension 1."""
    totals = terms.sum(1, keepdim=True)
    return terms * relevance[:, None] / (totals + torch.where(totals < 0, -1e-6, 1e-6))


def through_conv(conv, features, relevance, norm=None, flat=False):
    geometry = {"kernel_size": conv.kernel_size, "padding": conv.padding, "stride": conv.stride}
    weight = conv.weight.flatten(1)
    if norm is not None:
        weight = weight * (norm.weight / (norm.running_var + norm.eps).sqrt())[:, None]
    if flat:
        features, weight = torch.ones_like(features), torch.ones_like(weight)
    terms = (weight[:, :, None] * F.unfold(features, **geometry)).clamp(min=0)
    return F.fold(share(terms, relevance.flatten(1)).sum(0), features.shape[1:], **geometry)


def through_average(features, relevance, window):
    terms = F.unfold(features[:, None].abs(), window, stride=window)
    shares = share(terms / terms.shape[1], relevance.flatten(1))
    return F.fold(shares, features.shape[1:], window, stride=window)[:, 0]


@torch.no_grad()
def densenet_by_hand(network, inputs, target):
    """Restate the rules for one image, with every contribution written out."""
    seen, body = {}, network.features
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d | nn.BatchNorm2d | nn.Linear):
            module.register_forward_pre_hook(lambda m, args: seen.update({m: args[0][0].clone()}))
    network(inputs)
    head = network.classifier
    relevance = share(head.weight * seen[head], torch.eye(5)[target]).sum(0)
    last = body.norm5(seen[body.norm5][None])[0].relu()
    relevance = through_average(last, relevance[:, None], last.shape[1:])
    for stage in (body.denseblock2, body.transition1, body.denseblock1):
        if stage is body.transition1:
            relevance = through_average(seen[stage.pool], relevance, 2)
            relevance = through_conv(stage.conv, seen[stage.conv], relevance)
            continue
        for layer in reversed(list(stage.values())):
            old, new = relevance.split([layer.conv1.in_channels, layer.conv2.out_channels])
            new = through_conv(layer.conv2, seen[layer.conv2], new)
            relevance = old + through_conv(layer.conv1, seen[layer.conv1], new, layer.norm2)
    pooled = seen[body.pool0]
    _, winners = F.max_pool2d(pooled, 3, 2, 1, return_indices=True)
    routed = torch.zeros_like(pooled).flatten(1)
    routed.scatter_add_(1, winners.flatten(1), relevance.flatten(1))
    return through_conv(body.conv0, inputs[0], routed, flat=True).sum(0)


@pytest.mark.parametrize("build", [torchvision_densenet, timm_densenet])
def test_densenets_agree_with_the_rules_written_out(build):
    model, image = build().double(), torch.rand(1, 3, 16, 24).double()
    maps = LRP(oriented=False)(model, image, 3).values
    expected = densenet_by_hand(model.network, model.normalize(image), 3)
    assert relative_error(maps[0, 0], expected) < 1e-9


def test_oriented_maps_are_positive_where_the_evidence_is_for_the_class():
    (model, weights), images = linear((4, 6)), torch.rand(1, 3, 4, 6)
    contributions = (weights * model.normalize(images)).sum(1)[None]
    totals = contributions.sum((2, 3), keepdim=True)
    assert totals.min() < 0 < totals.max()
    targets = [list(range(5))]
    shares = LRP(oriented=False)(model, images, targets).values
    assert relative_error(shares, contributions / totals) < 1e-3
    oriented = LRP()(model, images, targets).values
    assert relative_error(oriented, contributions / totals.abs()) < 1e-3


@pytest.mark.parametrize("kept", [[4, 3, 2, 1, 0], [1, 2, 3, 4, 0], [0, 2, 4]])
@pytest.mark.parametrize("heads", [1, 2])
def test_maps_stay_oriented_when_classes_are_reordered_dropped_or_joined(kept, heads):
    class Picked(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole = model.network

        def forward(self, x):
            return torch.cat([self.whole(x)[:, kept] for _ in range(heads)], 1)

    (model, weights), images = linear((4, 6)), torch.rand(1, 3, 4, 6)
    contributions = (weights * model.normalize(images)).sum(1)[None, kept]
    totals = contributions.sum((2, 3), keepdim=True)
    assert totals.min() < 0 < totals.max()
    found = LRP()(classifier(Picked()), images, [list(range(len(kept)))]).values
    assert relative_error(found, contributions / totals.abs()) < 1e-3


def test_one_logit_is_explained_for_the_class_asked_for():
    (model, weights), images = linear((4, 6), classes=1), torch.rand(6, 3, 4, 6)
    contributions = (weights * model.normalize(images)).sum(1, keepdim=True)
    totals = contributions.sum((2, 3), keepdim=True)
    assert totals.min() < 0 < totals.max()
    expected = torch.cat([-contributions, contributions], 1) / totals.abs()
    assert relative_error(LRP()(model, images, [[0, 1]] * 6).values, expected) < 1e-3


def test_a_head_that_pools_class_scores_is_refused_and_the_remedy_is_oriented():
    body, head, pool = convnet().network[:4], nn.Conv2d(8, 5, 1), nn.AdaptiveAvgPool2d(1)
    head.weight.data[1] = -head.weight.data[1].abs()
    model, images = (
        classifier(nn.Sequential(body, head, pool, nn.Flatten())),
        torch.rand(1, 3, 9, 9),
    )
    assert LRP(oriented=False)(model, images, 1).values.sum() > 0
    with pytest.raises(UnsupportedModelError, match="Pool first"):
        LRP().check(model)
    LRP().check(classifier(nn.Sequential(body, head, nn.ReLU(), pool, nn.Flatten())))
    last = nn.Linear(8, 5)
    last.weight.data, last.bias.data = head.weight.data.flatten(1), head.bias.data
    mended = classifier(nn.Sequential(body, pool, nn.Flatten(), last))
    torch.testing.assert_close(mended(images), model(images))
    assert LRP()(mended, images, 1).values.sum().item() == pytest.approx(-1, abs=1e-3)


def preactivation_resnet():
    return classifier(
        timm.models.resnetv2.ResNetV2([2], [32], norm_layer=timm.layers.BatchNormAct2d)
    )


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: resnet(block_args={"attn_layer": "se"}), "sigmoid"),
        (lambda: resnet(aa_layer=BlurPool2d), "pad"),
        (lambda: convnet(lambda: nn.GroupNorm(2, 8)), "group_norm"),
        (lambda: convnet(lambda: nn.BatchNorm2d(8, track_running_stats=False)), "running"),
        (preactivation_resnet, "pre-activation"),
        (vit, "operation"),
    ],
)
def test_an_operation_without_a_rule_is_refused_by_the_check(build, cause):
    with pytest.raises(UnsupportedModelError, match=f"no rule for .*{cause}"):
        LRP().check(build())


# TorchScript is deprecated, but such models are still about.
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("index", [2, 6])
def test_layers_hidden_in_torchscript_are_refused(index):
    model = convnet()
    model.network[index] = torch.jit.script(model.network[index])
    with pytest.raises(UnsupportedModelError, match="TorchScript"):
        LRP().check(model)


def test_checking_a_model_in_training_leaves_its_statistics_alone():
    model = resnet().train()
    before = model.network.bn1.running_mean.clone()
    LRP().check(model)
    assert model.network.bn1.training
    assert torch.equal(model.network.bn1.running_mean, before)


def test_a_unit_that_is_active_through_its_bias_alone_keeps_its_relevance():
    model = convnet()
    nn.init.constant_(model.network[2].weight, -0.01)
    nn.init.constant_(model.network[2].bias, 5.0)
    total = LRP(oriented=False)(model, torch.rand(1, 3, 9, 9)).values.sum().item()
    assert total == pytest.approx(1, abs=1e-4)
