"""The kernels of other devices, which a CPU does not choose by itself, keep the layout too."""

import pytest
import timm
import torch
import torch.nn.functional as F

from lightning_xai.core import Classifier
from lightning_xai.models.tracing.features import find_feature_maps
from lightning_xai.models.tracing.layouts import LayoutTracer

aten = torch.ops.aten


def grids(model, size):
    layers, unavoidable, lost_at = find_feature_maps(model, torch.rand(1, 3, size, size))
    assert lost_at is None
    return [
        (x.name, x.layout.cells.tolist(), x in unavoidable) for x in layers if not x.site.operation
    ]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("swin_tiny_patch4_window7_224", {"depths": [2, 1], "embed_dim": 8, "num_heads": [1, 1]}),
        ("levit_128s", {"depth": (1, 1, 1)}),
    ],
)
def test_a_linear_layer_that_is_one_kernel_as_on_mps(name, options, monkeypatch):
    def whole(inputs, weight, bias=None):
        with torch._C._AutoDispatchBelowAutograd():
            return aten.linear(inputs, weight, bias)

    network = timm.create_model(name, img_size=64, **options)
    model = Classifier(network).eval().requires_grad_(False)
    expected, seen = grids(model, 64), set()
    follow = LayoutTracer._follow
    monkeypatch.setattr(F, "linear", whole)
    monkeypatch.setattr(LayoutTracer, "_follow", lambda *args: seen.add(args[2]) or follow(*args))
    assert grids(model, 64) == expected
    assert "linear" in seen


def traced(function, device="cpu"):
    image = torch.rand(1, 4, 8, 12, device=device)
    with LayoutTracer(image) as tracer:
        output = function(image)
    trace = tracer.footprints[output]
    assert trace.lost_at is None
    return trace.boxes.view(torch.int64)


def convolution(x):
    return F.conv2d(x, x.new_ones(4, 4, 3, 3), None, 2, 1)


def pooling(x):
    with torch._C._AutoDispatchBelowAutograd():
        return aten.max_pool2d(x, [3], [2], [1])


def attention(kernel, *args):
    return lambda x: kernel(*[x.flatten(2).mT[None].repeat(1, 1, 1, 2)] * 3, *args)[0]


CPU_ATTENTION = attention(aten._scaled_dot_product_flash_attention_for_cpu)
KERNELS = {
    "max_pool2d on MPS": (pooling, lambda x: F.max_pool2d(x, 3, 2, 1)),
    "attention on MPS": (attention(aten._scaled_dot_product_attention_math_for_mps), CPU_ATTENTION),
    "flash attention": (attention(aten._scaled_dot_product_flash_attention), CPU_ATTENTION),
    "efficient attention": (
        attention(aten._scaled_dot_product_efficient_attention, None, False),
        CPU_ATTENTION,
    ),
    "cuDNN's attention": (
        attention(aten._scaled_dot_product_cudnn_attention, None, False),
        CPU_ATTENTION,
    ),
    "cuDNN's norm": (
        lambda x: aten.cudnn_batch_norm(x, *x.new_ones(4, 4), False, 0.1, 1e-5)[0],
        torch.clone,
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_of_another_device_gives_the_boxes_of_the_cpus(name):
    kernel, usual = KERNELS[name]
    assert torch.equal(traced(kernel, "meta"), traced(usual))


@pytest.mark.parametrize("name", ["_mps_convolution", "cudnn_convolution"])
def test_a_convolution_of_another_device(name):
    geometry = [1, 1], [2, 2], [1, 1], 1
    rest = (None, *geometry) if "mps" in name else (*geometry, False, False, False)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda x, *_: convolution(x), "CPU")
        found = traced(lambda x: getattr(aten, name)(x, x.new_ones(4, 4, 3, 3), *rest))
    assert torch.equal(found, traced(convolution))
