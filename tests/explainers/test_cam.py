import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from captum.attr import LayerGradCam
from pytorch_grad_cam import GradCAM as ReferenceGradCAM
from pytorch_grad_cam import GradCAMPlusPlus as ReferencePlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, UnsupportedModelError
from lightning_xai.explainers.cam import GradCAM, GradCAMPlusPlus
from tests.explainers.subjects import Apply


def error(found, expected):
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def every_class(images, count=5):
    return torch.arange(count).expand(len(images), -1)


def captum_maps(model, layer, images):
    oracle = LayerGradCam(model, model.network.get_submodule(layer))
    maps = [oracle.attribute(images, target, relu_attributions=True) for target in range(5)]
    return torch.cat(maps, 1).detach()


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(6, 8, 3, 2, 1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )


def small_vit(**options):
    sizes = {"img_size": (32, 48), "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
    return timm.create_model("vit_tiny_patch16_224", num_classes=5, **sizes | options).eval()


def small_vgg():
    features = torchvision.models.vgg.make_layers([8, "M", 8, "M", 16, "M"])
    with torch.device("meta"):
        network = torchvision.models.VGG(features, init_weights=False)
    network.classifier = nn.Sequential(nn.Linear(16 * 49, 32), nn.ReLU(True), nn.Linear(32, 5))
    return network


def small_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, num_classes=5)


def lenet():
    stages = [nn.Conv2d(3, 4, 5), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(4, 6, 5), nn.MaxPool2d(2)]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(6 * 13 * 21, 5))


@pytest.mark.parametrize(
    ("build", "layer"),
    [(small_cnn, "3"), (small_resnet, "layer4"), (small_vgg, "features"), (lenet, "4")],
)
def test_agrees_with_captum_on_the_customary_layer(build, layer):
    model, images = Classifier(build()).eval(), torch.rand(2, 3, 64, 96)
    maps = GradCAM()(model, images, every_class(images)).values
    assert error(maps, captum_maps(model, layer, images)) < 1e-4


def test_a_named_layer_agrees_with_captum():
    model, images = Classifier(small_cnn()).eval(), torch.rand(2, 3, 16, 24)
    maps = GradCAM(layer="1")(model, images, every_class(images)).values
    assert error(maps, captum_maps(model, "1", images)) < 1e-4


@pytest.mark.parametrize(
    ("ours", "theirs"), [(GradCAM, ReferenceGradCAM), (GradCAMPlusPlus, ReferencePlusPlus)]
)
@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_agrees_with_the_grad_cam_package(ours, theirs, kind):
    def as_grid(tokens):
        return tokens[:, 1:].reshape(-1, 4, 6, 24).permute(0, 3, 1, 2)

    network, images = small_cnn() if kind == "cnn" else small_vit(), torch.rand(2, 3, 32, 48)
    layer, reshape = (network[3], None) if kind == "cnn" else (network.blocks[1].norm1, as_grid)
    maps = ours()(Classifier(network), images, [1, 3]).values[:, 0]
    targets = [ClassifierOutputTarget(1), ClassifierOutputTarget(3)]
    with theirs(network, [layer], reshape) as oracle:
        oracle(images, targets)
        hooks = oracle.activations_and_grads
        features, gradient = hooks.activations[0].numpy(), hooks.gradients[0].numpy()
        raw = oracle.get_cam_image(images, layer, targets, features, gradient)
    assert error(maps, torch.from_numpy(np.maximum(raw, 0))) < 1e-4


def test_the_map_before_clipping_sums_to_the_logit_less_its_bias():
    network, images = small_cnn().double(), torch.rand(2, 3, 16, 24).double()
    head = network[-1]
    with torch.no_grad():
        head.weight[1] = -head.weight[0]  # The second map is then what clipping takes away.
    maps = GradCAM()(Classifier(network), images, every_class(images, 2)).values
    expected = (network(images) - head.bias)[:, 0].detach()
    assert error((maps[:, 0] - maps[:, 1]).sum((1, 2)), expected) < 1e-12


def test_plus_plus_follows_its_formula_in_float64():
    network = nn.Sequential(*small_cnn()[:4], nn.Flatten(), nn.Linear(8 * 6, 5)).double()
    image = torch.rand(1, 3, 8, 12).double()
    features = network[:4](image)[0].detach()
    gradients = network[-1].weight[2].detach().view(8, 2, 3)
    expected = sum(
        channel * sum(g**3 / (2 * g**2 + g**3 * channel.sum() + 1e-6) for g in row[row > 0])
        for channel, row in zip(features, gradients, strict=True)
    )
    assert error(GradCAMPlusPlus()(Classifier(network), image, 2).values[0, 0], expected) < 1e-12


def write_into_slices(x):
    tokens = x.new_zeros(len(x), 66, 8)
    tokens[:, 2:] = x.flatten(2).mT
    return tokens


ORDER = torch.randperm(64, generator=torch.Generator().manual_seed(0))
# Each turns (B, 8, 8, 8) features into another layout, and then pools that layout to (B, 8).
DISGUISES = {
    "channels last": (lambda x: x.permute(0, 2, 3, 1), lambda x: x.mean((1, 2))),
    "channels between": (lambda x: x.permute(0, 2, 1, 3), lambda x: x.mean((1, 3))),
    "transposed": (lambda x: x.mT.contiguous(), lambda x: x.mean((2, 3))),
    "flipped": (lambda x: x.flip(3), lambda x: x.mean((2, 3))),
    "column-major tokens": (lambda x: x.mT.flatten(2).mT, lambda x: x.mean(1)),
    "shuffled tokens": (lambda x: x.flatten(2)[:, :, ORDER], lambda x: x.mean(2)),
    "sequence first": (lambda x: x.flatten(2).permute(2, 0, 1), lambda x: x.mean(0)),
    "suffix tokens": (lambda x: F.pad(x.flatten(2), (0, 17)), lambda x: x.sum(2) / 64),
    "assigned to slices": (write_into_slices, lambda x: x.sum(1) / 64),
}


@pytest.mark.parametrize("layer", [None, "4"])
@pytest.mark.parametrize("disguise", DISGUISES)
def test_the_layout_is_resolved_when_channels_rows_and_columns_are_equally_many(disguise, layer):
    plain, images = small_cnn(), torch.rand(2, 3, 32, 32)
    network = nn.Sequential(*plain[:4], *map(Apply, DISGUISES[disguise]), plain[-1])
    maps = GradCAM(layer)(Classifier(network), images, every_class(images)).values
    assert error(maps, captum_maps(Classifier(plain), "3", images)) < 1e-4


def test_densenet_features_are_read_after_its_functional_relu_unless_they_are_named():
    network = torchvision.models.DenseNet(4, (1, 1), 8, num_classes=5).eval()
    images = torch.rand(2, 3, 32, 48)
    twin = nn.Sequential(network.features, nn.ReLU(), *small_cnn()[4:6], network.classifier)
    maps = GradCAM()(Classifier(network), images, every_class(images)).values
    assert error(maps, captum_maps(Classifier(twin), "1", images)) < 1e-4
    named = GradCAM("features")(Classifier(network), images, every_class(images)).values
    assert error(named, captum_maps(Classifier(twin), "0", images)) < 1e-4


@pytest.mark.parametrize("layer", [None, "1"])
def test_a_reused_in_place_activation_gives_its_last_feature_map(layer):
    plain, relu = small_cnn().append(nn.ReLU()).append(nn.Linear(5, 5)), nn.ReLU(inplace=True)
    network = nn.Sequential(*(relu if isinstance(part, nn.ReLU) else part for part in plain))
    images = torch.rand(2, 3, 16, 24)
    maps = GradCAM(layer)(Classifier(network), images, every_class(images)).values
    assert error(maps, captum_maps(Classifier(plain), "3", images)) < 1e-4


def test_torchvision_vit_uses_the_norm_before_its_last_attention():
    network = torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5)
    nn.init.normal_(network.heads.head.weight)
    model, images = Classifier(network), torch.rand(2, 3, 32, 32)
    named = GradCAM("encoder.layers.encoder_layer_1.ln_1")(model, images).values
    assert named.shape == (2, 1, 4, 4)
    assert error(GradCAM()(model, images).values, named) == 0


def test_a_layer_pooled_to_one_cell_is_passed_over():
    model, images = Classifier(small_resnet()).eval(), torch.rand(2, 3, 32, 32)
    maps = GradCAM()(model, images, every_class(images)).values
    assert error(maps, captum_maps(model, "layer3", images)) < 1e-4


def test_a_head_of_zeros_gives_zeros_and_does_not_spoil_later_maps():
    network, images = small_vit(), torch.rand(1, 3, 32, 48)
    nn.init.zeros_(network.head.weight)
    assert not GradCAM()(Classifier(network), images).values.any()
    nn.init.normal_(network.head.weight)
    assert GradCAM()(Classifier(network), images).values.any()


def test_the_layer_is_found_again_after_the_network_changes():
    model, images = Classifier(small_vit(global_pool="avg")), torch.rand(1, 3, 32, 48)
    GradCAM()(model, images)
    model.network.global_pool = "token"
    assert (
        error(GradCAM()(model, images).values, GradCAM("blocks.1.norm1")(model, images).values) == 0
    )


def test_targets_share_one_pass_with_no_graph_below_the_layer():
    model, images = Classifier(small_cnn()).eval().requires_grad_(False), torch.rand(2, 3, 16, 16)
    GradCAM()(model, images)
    tracked = []
    model.network[2].register_forward_hook(lambda _m, _i, out: tracked.append(out.requires_grad))
    GradCAM().attribute(model, images.requires_grad_(), every_class(images))
    assert tracked == [False]


@pytest.mark.parametrize("passes", [0, 1, 2])
def test_hooks_are_removed_when_the_network_raises(passes):
    budget = iter(range(passes))

    def fail_eventually(logits):
        if next(budget, None) is None:
            raise KeyError("broken")
        return logits

    model = Classifier(small_cnn().append(Apply(fail_eventually)), class_names="abcde")
    with pytest.raises(KeyError, match="broken"):
        GradCAM()(model, torch.rand(1, 3, 16, 16), 0)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("layer", "message"),
    [("blocks.1", "do not reach the output"), ("head", "grid"), ("blocks.0.attn.k_norm", "grid")],
)
def test_a_named_layer_that_cannot_give_a_map_is_refused(layer, message):
    with pytest.raises(UnsupportedModelError, match=message):
        GradCAM(layer)(Classifier(small_vit()), torch.rand(1, 3, 32, 48))


def test_an_unknown_layer_is_refused_before_any_work_with_near_names():
    with pytest.raises(InputError, match=r"Did you mean 'blocks\.1\.norm1'"):
        GradCAM("block.1.norm1").check(Classifier(small_vit()))


def test_a_network_without_feature_maps_is_refused_before_any_work():
    model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(48, 5)), image_size=(4, 4))
    with pytest.raises(UnsupportedModelError, match="No layer"):
        GradCAM().check(model)


@pytest.mark.filterwarnings("ignore:.*torch.jit")  # Deprecated, but such files are still about.
def test_torchscript_is_refused_before_any_work():
    with pytest.raises(UnsupportedModelError, match="TorchScript"):
        GradCAM().check(Classifier(torch.jit.script(small_cnn())))


def test_parallel_branches_are_refused_until_one_is_named():
    class Ensemble(nn.ModuleList):
        def forward(self, images):
            return self[0](images) + self[1](images)

    model, images = Classifier(Ensemble([small_cnn(), small_cnn()])), torch.rand(1, 3, 16, 16)
    with pytest.raises(UnsupportedModelError, match=r"parallel branches.*layer='1\.3'"):
        GradCAM()(model, images)
    maps = GradCAM("1.3")(model, images, every_class(images)).values
    assert error(maps, captum_maps(model, "1.3", images)) < 1e-4


def test_tokens_sorted_by_content_are_refused():
    def sort(x):
        return x.flatten(2).gather(2, x.flatten(2).sum(1, True).argsort(2).expand(-1, 8, -1))

    plain = small_cnn()
    network = nn.Sequential(*plain[:4], Apply(sort), Apply(lambda x: x.mean(2)), plain[-1])
    with pytest.raises(UnsupportedModelError, match=r"Cannot follow.*layer='3'"):
        GradCAM()(Classifier(network), torch.rand(1, 3, 16, 16))


@pytest.mark.parametrize("targets", [None, 0])
def test_a_size_that_the_model_cannot_take_names_one_that_it_can(targets):
    model = Classifier(small_vit(), image_size=(32, 48), class_names="abcde")
    with pytest.raises(InputError, match=r"40×40.*32×48"):
        GradCAM()(model, torch.rand(1, 3, 40, 40), targets)


class HiddenSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        return left + right

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


def add_and_rectify_in_place(x, branch):
    branch += x
    F.relu(branch, inplace=True)
    return branch


class HandWritten(nn.Module):
    """Its blocks are joined in ``forward``. Only ``tap``, if it is used, returns the features."""

    def __init__(self, join, depth, pool=lambda x: x.mean((2, 3))):
        super().__init__()
        self.stem, self.head, self.tap = nn.Conv2d(3, 8, 3, 2, 1), nn.Linear(8, 5), None
        self.blocks = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(depth))
        self.join, self.pool = join, pool

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = self.join(x, block(x))
        return self.head(self.pool(self.tap(x) if self.tap else x))


def assert_reads_what_is_pooled(network):
    model, images = Classifier(network).eval(), torch.rand(2, 3, 16, 24)
    maps = GradCAM()(model, images, every_class(images)).values
    network.tap = Apply(torch.clone)
    assert error(maps, captum_maps(model, "tap", images)) < 1e-4


JOINS = {
    "residual": lambda x, branch: x + branch.relu(),
    "functional activation": lambda x, branch: F.relu(branch),
    "functional pooling": lambda x, branch: F.max_pool2d(branch.tanh(), 3, 1, 1),
    "in place": add_and_rectify_in_place,
    "gated": lambda x, branch: torch.lerp(x, branch, branch.sigmoid()),
    "stacked": lambda x, branch: torch.stack([x, branch]).sum(0),
    "custom function": HiddenSum.apply,
}


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("join", JOINS)
def test_features_that_no_module_returns_are_found(join, depth):
    assert_reads_what_is_pooled(HandWritten(JOINS[join], depth))


POOLS = {
    "rows first": lambda x: x.mean(3).mean(2),
    "a kernel over rows first": lambda x: F.avg_pool2d(x, (1, 12)).mean((2, 3)),
    "mean and max": lambda x: x.mean((2, 3)) + x.amax((2, 3)),
    "generalised mean": lambda x: x.clamp(min=1e-6).pow(torch.tensor(3.0)).mean((2, 3)) ** (1 / 3),
    "flattened": lambda x: x.view(len(x), -1).unflatten(1, (8, -1)).mean(2),
}


@pytest.mark.parametrize("pool", POOLS)
def test_no_step_of_a_hand_written_pooling_is_taken_for_the_features(pool):
    assert_reads_what_is_pooled(HandWritten(JOINS["residual"], 2, POOLS[pool]))


def test_a_resnet9_gets_its_last_block():
    def block(inputs=8):
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))

    network = HandWritten(torch.add, 0, nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten()))
    network.stem = nn.Sequential(block(3), block(), nn.MaxPool2d(2))
    network.blocks.extend(nn.Sequential(block(), block()) for _ in range(2))
    assert_reads_what_is_pooled(network)


def test_the_positions_that_an_attention_pool_adds_are_not_features():
    plain, images = small_cnn(), torch.rand(2, 3, 16, 16)
    pool = timm.layers.AttentionPool2d(8, 4, out_features=5, num_heads=2)
    model = Classifier(nn.Sequential(*plain[:4], pool)).eval()
    maps = GradCAM()(model, images, every_class(images)).values
    assert error(maps, captum_maps(model, "3", images)) < 1e-4


def test_a_named_layer_is_checked_at_the_models_size_but_a_call_at_its_own():
    model = Classifier(small_resnet(), image_size=(32, 32))
    for layer in "fc", "layer4":
        with pytest.raises(UnsupportedModelError, match="grid"):
            GradCAM(layer).check(model)
    assert GradCAM("layer4")(model, torch.rand(1, 3, 64, 64)).values.shape == (1, 1, 2, 2)
    assert model.image_size == (32, 32)
