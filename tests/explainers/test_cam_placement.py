"""Maps lie on the pixels that a network sees, and come from its last layer at any size."""

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn
from torchvision.transforms import CenterCrop, Pad, Resize

from lightning_xai.core import Batch, Classifier
from lightning_xai.explainers import (
    TIS,
    VAR,
    AttentionGradCAM,
    AttentionGradient,
    BidirectionalAttention,
    GenericRelevance,
    GradCAM,
    GradRollout,
    GuidedGradCAM,
    InFlow,
    LibraFullGrad,
    Rollout,
    TransformerLRP,
    TransitionAttention,
)
from lightning_xai.methods.diffmask import DiffMask
from lightning_xai.models.tracing.feature_pyramid import FeaturePyramid
from tests.explainers.test_cam import (
    Apply,
    captum_maps,
    error,
    every_class,
    small_cnn,
    small_resnet,
    small_vit,
)

SIZE = (48, 64)


def pasted(maps, top, bottom, left, right):
    """Draw maps over a rectangle of the image's plane, and return the image's part of it."""
    canvas = torch.zeros(*maps.shape[:2], 300, 300)
    drawn = F.interpolate(maps, (bottom - top, right - left), mode="bilinear")
    canvas[..., 100 + top : 100 + bottom, 100 + left : 100 + right] = drawn
    return canvas[..., 100 : 100 + SIZE[0], 100 : 100 + SIZE[1]]


def on_a_canvas(x):
    canvas = x.new_zeros(len(x), 3, 64, 80)
    canvas[..., 10:58, 4:68] = x
    return canvas


# What a network does first, and the rows and columns that it then sees.
VIEWS = {
    "centre crop": (CenterCrop(32), (8, 40, 16, 48)),
    "one pixel less": (lambda x: x[..., 1:, :], (1, 48, 0, 64)),
    "a corner": (lambda x: x[..., :16, 40:], (0, 16, 40, 64)),
    "a chunk": (lambda x: x.chunk(2, 3)[1], (0, 48, 32, 64)),
    "by index": (lambda x: x[:, :, torch.arange(8, 40)], (8, 40, 0, 64)),
    "with a step": (lambda x: x[..., 8:40:2, ::2], (8, 39, 0, 64)),
    "crop, resize": (lambda x: Resize((40, 40))(x[..., 4:28, 30:60]), (4, 28, 30, 60)),
    "resize, crop": (lambda x: CenterCrop(64)(Resize((96, 128))(x)), (8, 40, 16, 48)),
    "shrink, crop": (lambda x: CenterCrop(16)(Resize((24, 32))(x)), (8, 40, 16, 48)),
    "negative padding": (lambda x: F.pad(x, (-8, 0, 0, -16)), (0, 32, 8, 64)),
    "padding": (Pad(16), (-16, 64, -16, 80)),
    "padding on one side": (lambda x: F.pad(x, (0, 0, 0, 16), value=0.5), (0, 64, 0, 64)),
    "mirrored padding": (Pad(12, padding_mode="reflect"), (-12, 60, -12, 76)),
    "repeated edges": (Pad([6, 0, 18, 0], padding_mode="edge"), (0, 48, -6, 82)),
    "circular padding": (lambda x: F.pad(x, (12, 12, 8, 8), "circular"), (-8, 56, -12, 76)),
    "letterbox": (lambda x: Resize((32, 32))(Pad([0, 8])(x)), (-8, 56, 0, 64)),
    "joined with zeros": (
        lambda x: torch.cat([x.new_zeros(len(x), 3, 16, 64), x], 2),
        (-16, 48, 0, 64),
    ),
    "on a canvas": (on_a_canvas, (-10, 54, -4, 76)),
    "a crop larger than the image": (CenterCrop(56), (-4, 52, 4, 60)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_the_map_of_a_view_is_drawn_where_the_view_lies(view):
    change, box = VIEWS[view]
    inner, images = small_cnn(), torch.rand(2, 3, *SIZE)
    maps = GradCAM()(Classifier(nn.Sequential(Apply(change), inner)), images, every_class(images))
    expected = captum_maps(Classifier(inner), "3", change(images))
    assert error(maps.values, pasted(expected, *box)) < 1e-4


def test_a_view_that_is_turned_over_is_drawn_the_right_way_up():
    def change(x):
        return F.pad(x[..., 16:].flip(3).mT, (0, 0, 0, 8))

    inner, images = small_cnn(), torch.rand(2, 3, *SIZE)
    maps = GradCAM()(Classifier(nn.Sequential(Apply(change), inner)), images, every_class(images))
    expected = captum_maps(Classifier(inner), "3", change(images)).mT.flip(3)
    assert error(maps.values, pasted(expected, 0, 48, 8, 64)) < 1e-4


@pytest.mark.parametrize("position", [2, 4])
def test_features_that_are_cropped_later(position):
    layers, images = small_cnn(), torch.rand(2, 3, *SIZE)
    layers.insert(position, Apply(lambda x: x[..., x.shape[2] // 3 :, : x.shape[3] // 2]))
    maps = GradCAM()(Classifier(layers), images, every_class(images)).values
    assert error(maps, pasted(captum_maps(Classifier(layers), "4", images), 16, 48, 0, 32)) < 1e-4


def test_a_head_that_pools_a_part_of_the_features():
    plain, images = small_cnn(), torch.rand(2, 3, *SIZE)
    network = nn.Sequential(*plain[:4], Apply(lambda x: x[..., 4:].mean((2, 3))), plain[-1])
    maps = GradCAM()(Classifier(network), images, every_class(images)).values
    plain.insert(4, Apply(lambda x: x[..., 4:]))
    assert error(maps, pasted(captum_maps(Classifier(plain), "4", images), 0, 48, 16, 64)) < 1e-4


def test_a_convolution_that_pads_by_more_than_its_kernel():
    network, images = small_cnn(), torch.rand(2, 3, *SIZE)
    network[0].padding = (9, 9)
    maps = GradCAM()(Classifier(network), images, every_class(images)).values
    assert error(maps, pasted(captum_maps(Classifier(network), "3", images), -8, 56, -8, 72)) < 1e-4


@pytest.mark.parametrize("explainer", [GradCAM(), VAR(GradCAM())], ids=["gradcam", "var"])
def test_the_tokens_of_a_transformer_behind_a_crop(explainer):
    inner, images = small_vit(), torch.rand(2, 3, *SIZE)
    maps = explainer(Classifier(nn.Sequential(CenterCrop((32, 48)), inner)), images).values
    assert maps.shape[2:] == SIZE
    assert maps[..., 8:40, 8:56].sum() == pytest.approx(float(maps.sum()))
    assert maps.any()


def test_guided_grad_cam_is_that_of_the_crop():
    inner, images = small_cnn(), torch.rand(2, 3, *SIZE)
    model, targets = Classifier(nn.Sequential(CenterCrop(32), inner)), every_class(images)
    expected = GuidedGradCAM()(Classifier(inner), CenterCrop(32)(images), targets).values
    assert (
        error(GuidedGradCAM()(model, images, targets).values, pasted(expected, 8, 40, 16, 48))
        < 1e-4
    )


def test_stages_cover_the_whole_image():
    inner, images = small_cnn().eval().requires_grad_(False), torch.rand(1, 3, 64, 64)
    model = Classifier(nn.Sequential(Apply(lambda x: x[..., 32:]), inner)).eval()
    reading = FeaturePyramid(model, (64, 64)).read(model, images, traced=1)
    for cells in reading.features[-1], reading.evidence(torch.tensor([0]))[-1]:
        left, right = cells.chunk(2, 3)
        assert right.any()
        assert not left.any()
    own = inner[:4](images[..., 32:])
    assert error(reading.features[-1][..., 4:], F.avg_pool2d(own, (1, 2))) < 0.2


on_patches = pytest.mark.parametrize(
    "explainer",
    [
        AttentionGradCAM(),
        AttentionGradient(),
        BidirectionalAttention(steps=2),
        GenericRelevance(),
        GradCAM(),
        GradRollout(),
        InFlow(),
        LibraFullGrad(),
        Rollout(),
        TIS(masks=1000),
        TransformerLRP(),
        TransitionAttention(steps=2),
    ],
    ids=lambda x: type(x).__name__,
)


def with_patches_of_14(**options):
    """Return a ViT, and the same one for just the 42×56 pixels that fill its patches."""
    network = small_vit(img_size=SIZE, patch_size=14, **options)
    exact = small_vit(img_size=(42, 56), patch_size=14, **options)
    exact.load_state_dict(network.state_dict())
    return network, exact


@on_patches
def test_patches_that_leave_the_last_pixels_out(explainer):
    network, exact = with_patches_of_14()
    images, targets = torch.rand(1, 3, *SIZE), [[0, 1, 2]]
    expected = explainer(Classifier(exact), images[..., :42, :56], targets).values
    assert expected.shape[2:] == (3, 4)
    maps = explainer(Classifier(network), images, targets).values
    assert error(maps, pasted(expected, 0, 42, 0, 56)) < 1e-3


@on_patches
def test_a_hook_that_crops_and_mirrors_before_the_patches(explainer):
    def change(x):
        return Resize(SIZE)(x[..., 16:]).flip(2)

    network, images, targets = small_vit(img_size=SIZE), torch.rand(1, 3, *SIZE), [[0, 1, 2]]
    expected = explainer(Classifier(network), change(images), targets).values.flip(2)
    network.register_forward_pre_hook(lambda _, args: change(args[0]))
    maps = explainer(Classifier(network), images, targets).values
    assert error(maps, pasted(expected, 0, 48, 16, 64)) < 1e-3


def test_a_stem_that_crops_for_a_transformer_of_any_size():
    network, images = small_vit(dynamic_img_size=True), torch.rand(1, 3, *SIZE)
    expected = Rollout()(Classifier(network), images[..., 16:]).values
    embedding = network.patch_embed
    embedding.proj = nn.Sequential(Apply(lambda x: x[..., 16:]), embedding.proj)
    maps = Rollout()(Classifier(network), images).values
    assert error(maps, pasted(expected, 0, 48, 16, 64)) < 1e-4


def test_patches_that_reach_into_padding():
    network = small_vit(img_size=(56, 70), patch_size=14, dynamic_img_size=True)
    network.patch_embed.dynamic_img_pad = True
    model, images, targets = Classifier(network), torch.rand(1, 3, *SIZE), [[0, 1, 2]]
    expected = GradCAM()(model, F.pad(images, (0, 6, 0, 8)), targets).values
    assert error(GradCAM()(model, images, targets).values, pasted(expected, 0, 56, 0, 70)) < 1e-4


@pytest.mark.parametrize("hooked", [False, True])
def test_diffmask_lies_on_the_patches(hooked):
    network, exact = with_patches_of_14()
    images, box = torch.rand(2, 3, *SIZE), (0, 42, 0, 56)
    if hooked:
        network.register_forward_pre_hook(lambda _, args: args[0].flip(2, 3))
        box = 6, 48, 8, 64
    module, twin = (DiffMask(x, initial_masked=None, offset=0.0) for x in (network, exact))
    twin.load_state_dict(module.state_dict())
    turned = (2, 3) * hooked
    expected = twin.depth_maps(twin.model, images.flip(turned)[..., :42, :56]).flip(turned)
    expected = pasted(expected, *box)
    assert error(module.depth_maps(module.model, images), expected) < 1e-4
    batch = Batch(images, torch.tensor([0, 1]), ["a", "b"])
    for step in module.validation_step, module.predict_step:
        with torch.inference_mode():
            assert error(step(batch, 0).attribution.values, expected[:, -1:]) < 1e-4


def halving(convolution, depth=4):
    stages = [layer for i in range(depth) for layer in (convolution(8 if i else 3), nn.Tanh())]
    return nn.Sequential(*stages, *small_cnn()[4:])


def padded_beforehand(pad):
    return lambda inputs: nn.Sequential(pad, nn.Conv2d(inputs, 8, 3, 2))


HALVINGS = {
    "symmetric": lambda inputs: nn.Conv2d(inputs, 8, 3, 2, 1),
    "same, 3": lambda inputs: Conv2dSame(inputs, 8, 3, 2),
    "same, 4": lambda inputs: Conv2dSame(inputs, 8, 4, 2),
    "same, 5": lambda inputs: Conv2dSame(inputs, 8, 5, 2),
    "same, dilated": lambda inputs: Conv2dSame(inputs, 8, 3, 2, dilation=2),
    "same pooling": lambda inputs: nn.Sequential(
        nn.Conv2d(inputs, 8, 1), timm.layers.create_pool2d("max", 3, 2, padding="same")
    ),
    "at the start": padded_beforehand(nn.ZeroPad2d((1, 0, 1, 0))),
    "mirrored": padded_beforehand(nn.ReflectionPad2d(1)),
    "circular": lambda inputs: nn.Conv2d(inputs, 8, 3, 2, 1, padding_mode="circular"),
    "for two kernels": lambda inputs: nn.Sequential(
        nn.ZeroPad2d(1), nn.Conv2d(inputs, 8, 1), nn.Conv2d(8, 8, 3, 2)
    ),
}


@pytest.mark.parametrize("kind", HALVINGS)
def test_tiny_grids_come_from_the_last_layer_and_keep_their_shape(kind):
    model = Classifier(halving(HALVINGS[kind]))
    for size in (32, 32), (33, 47), (17, 32), (16, 40):
        images = torch.rand(1, 3, *size)
        expected = captum_maps(model, "7", images)
        if expected.shape[2:].numel() > 1:
            assert error(GradCAM()(model, images, every_class(images)).values, expected) < 1e-4
            assert error(GradCAM("7")(model, images, every_class(images)).values, expected) < 1e-4


def test_kernels_without_padding_leave_a_small_grid_in_the_middle():
    model = Classifier(halving(lambda inputs: nn.Conv2d(inputs, 8, 5)))
    images = torch.rand(2, 3, 20, 24)
    maps = GradCAM()(model, images, every_class(images)).values
    assert error(maps, captum_maps(model, "7", images)) < 1e-4


def test_a_last_row_of_one_pixel_is_a_row():
    model, images = Classifier(small_resnet()).eval(), torch.rand(1, 3, 33, 33)
    maps = GradCAM()(model, images, every_class(images)).values
    assert error(maps, captum_maps(model, "layer4", images)) < 1e-4
