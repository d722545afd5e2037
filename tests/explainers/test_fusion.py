"""FusedCAM and FusedLibra beside their parts, and the drift of a grid beside its gradient."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import nn
from torchvision.transforms import Normalize

import lightning_xai as lx
from lightning_xai.core import Classifier, InputError, UnsupportedModelError
from lightning_xai.explainers import (
    Contrast,
    FusedCAM,
    FusedLibra,
    HiResCAM,
)
from lightning_xai.models.tracing.features import find_layer
from tests.explainers.subjects import Apply, classifier, relative_error, resnet, vit

TARGETS = torch.tensor([[3, 0], [1, 4]])


class Both(nn.ModuleList):
    def forward(self, x):
        return sum(branch(x) for branch in self)


def mean_kernel(size, stride, padding=0, dilation=1):
    conv = nn.Conv2d(3, 3, size, stride, padding, dilation, bias=False)
    nn.init.constant_(conv.weight, 1 / conv.weight[0].numel())
    return conv


def with_head(*layers):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 5)
    return Classifier(nn.Sequential(nn.Sequential(*layers), *head)).eval().requires_grad_(False)


STACKS = {
    "padded strides": lambda: [mean_kernel(7, 2, 3), nn.AvgPool2d(3, 2, 1), mean_kernel(3, 2, 1)],
    "pooling": lambda: [mean_kernel(3, 1, 1), nn.AvgPool2d(2), nn.AvgPool2d(2)],
    "patches": lambda: [mean_kernel(4, 4), mean_kernel(2, 2)],
    "same padding": lambda: [nn.ZeroPad2d((0, 1, 0, 1)), mean_kernel(3, 2), nn.AvgPool2d(2)],
    "one side": lambda: [mean_kernel(3, (1, 2), 1), mean_kernel(3, 2, 2, dilation=2)],
    "a shortcut": lambda: [nn.AvgPool2d(2), Both([mean_kernel(3, 2, 1), nn.AvgPool2d(2)])],
    "flipped": lambda: [Apply(lambda x: x.flip(3)), mean_kernel(3, 2, 1), mean_kernel(1, 2)],
    "transposed": lambda: [Apply(lambda x: x.mT), mean_kernel(3, (1, 2), 1), nn.AvgPool2d(2)],
    "wide padding": lambda: [mean_kernel(3, 2, 1), nn.ZeroPad2d(2), mean_kernel(3, 2, 1)],
    "cropped": lambda: [Apply(lambda x: x[..., 16:, :64]), mean_kernel(3, 2, 1)],
}


@pytest.mark.parametrize("name", STACKS)
def test_a_cell_with_its_drift_lies_at_the_centroid_of_its_gradient(name):
    model, size = with_head(*STACKS[name]()), (64, 96)
    layer, image = find_layer(model, size, "0"), torch.rand(1, 3, *size, requires_grad=True)
    middle = [count // 2 for count in layer.layout.grid]
    cell = layer.layout.arrange(model.network[0](image))[..., middle[0], middle[1]]
    centroid = ndimage.center_of_mass(torch.autograd.grad(cell.sum(), image)[0][0, 0].numpy())
    for axis, span in enumerate(layer.extent):
        drawn = span.start + (middle[axis] + 0.5) / layer.layout.grid[axis] * (
            span.end - span.start
        )
        found = (drawn + layer.drift[axis]) * size[axis]
        assert found == pytest.approx(centroid[axis] + 0.5, abs=0.02)


@pytest.mark.parametrize("alignment", [0, 0.5, 1])
def test_fused_cam_is_its_formula(alignment):
    model, images = resnet(), torch.rand(2, 3, 64, 96)

    def lengths(targets):
        features = nn.Sequential(*[*model.network.children()][:7])(model.normalize(images))
        logits = model.network.forward_head(model.network.layer4(features))
        (gradient,) = torch.autograd.grad(logits.gather(1, targets[:, None]).sum(), features)
        return (gradient * features.detach()).square().sum(1).sqrt()

    def evidence(layer, stride):
        return drawn(HiResCAM(layer=layer)(model, images, TARGETS).values, stride)

    def drawn(maps, stride):
        maps = F.avg_pool2d(maps, max(16 // stride, 1)) * maps[0, 0].numel()
        # A ResNet's cell i is centred on pixel stride · i.
        places = [np.arange(3.5, side, 8) + alignment * (stride - 1) / 2 for side in (64, 96)]
        cells = np.meshgrid(*((p + 0.5) / max(stride, 16) - 0.5 for p in places), indexing="ij")
        planes = maps.flatten(0, 1).numpy()
        read = [ndimage.map_coordinates(one, cells, order=1, mode="nearest") for one in planes]
        return torch.tensor(np.stack(read)).view(2, 2, 8, 12)

    last, earlier = evidence("layer4", 32), evidence("layer3", 16) + evidence("layer2", 8)
    found = FusedCAM(alignment=alignment)(model, images, TARGETS).values
    length = drawn(torch.stack([*map(lengths, TARGETS.T)], 1), 16)
    first, second = (a / a.amax((2, 3), True) for a in (last.abs() + earlier.relu(), length))
    assert relative_error(found, last * first * second) < 1e-3
    assert earlier.min() < 0 < earlier.max()


def test_full_alignment_puts_the_map_of_a_spot_on_the_spot():
    model = with_head(*(mean_kernel(3, 2, 1) for _ in range(4)))
    model.network[3].weight.fill_(1)
    image = model.mean.view(1, 3, 1, 1).repeat(1, 1, 128, 128)
    image[..., 62:67, 46:51] = 1
    for alignment, is_right in ((1, True), (0, False)):
        found = FusedCAM(alignment=alignment)(model, image, 0).resized((128, 128)).values
        centroid = ndimage.center_of_mass(found[0, 0].numpy())
        assert (centroid == pytest.approx((64, 48), abs=1)) == is_right


def test_pixels_that_the_network_crops_away_get_nothing():
    layers = Apply(lambda x: x[..., 32:]), *(mean_kernel(3, 2, 1) for _ in range(3))
    found = FusedCAM()(with_head(*layers), torch.rand(2, 3, 32, 64), TARGETS).values
    assert found.shape[2:] == (32, 64)
    assert not found[..., :32].any()
    assert found[..., 32:].all()


def test_a_network_with_no_finer_map_than_its_last_gets_grad_cam_by_default():
    images = torch.rand(1, 3, 32, 32)
    for layers in (
        [mean_kernel(3, 1, 1)],
        [Normalize(0.5, 0.5), mean_kernel(8, 8)],
        [mean_kernel(4, 4), nn.Upsample(scale_factor=2)],
    ):
        assert list(lx.explain(with_head(*layers), images, progress=False)) == ["gradcam"]
    two_grids = with_head(mean_kernel(4, 4), mean_kernel(2, 2))
    assert list(lx.explain(two_grids, images, progress=False)) == ["fusedcam"]


def test_tiny_and_huge_logits_scale_the_map_and_no_more():
    model, images = resnet(), torch.rand(2, 3, 64, 96)
    plain = FusedCAM()(model, images, TARGETS).values
    for factor in (1e-15, 1e15):
        scaled = copy.deepcopy(model.network)
        scaled.fc.weight.data *= factor
        found = FusedCAM()(classifier(scaled), images, TARGETS).values
        assert relative_error(found / factor, plain) < 1e-3


def test_fused_cam_refuses_one_grid_and_an_alignment_beyond_the_fields():
    with pytest.raises(UnsupportedModelError, match="has none"):
        FusedCAM()(vit(size=(48, 64)), torch.rand(1, 3, 48, 64))
    with pytest.raises(InputError, match="from 0 to 1"):
        FusedCAM(alignment=1.5)


def test_fused_libra_passes_over_biases_that_are_all_zero():
    model, images = vit(size=(48, 64)), torch.rand(2, 3, 48, 64)
    for name, parameter in model.named_parameters():
        parameter.data *= not name.endswith("bias")
    maps = FusedLibra()(model, images, TARGETS).values
    assert maps.isfinite().all()
    assert maps.flatten(2).std(2).min() > 0


@pytest.mark.parametrize(("kind", "head"), [(FusedCAM, "fc"), (FusedLibra, "head")])
def test_a_contrast_is_the_map_of_a_head_that_holds_the_difference(kind, head):
    model = resnet() if kind is FusedCAM else vit(size=(64, 96))
    images = torch.rand(2, 3, 64, 96)
    found = Contrast(kind(), rival=1)(model, images, 3).values
    for parameter in model.network.get_submodule(head).parameters():
        parameter.data[3] -= parameter.data[1]
    assert relative_error(found, kind()(classifier(model.network), images, 3).values) < 1e-3
