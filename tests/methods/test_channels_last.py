"""Narrow networks train. Where oneDNN's fault is met, the process dies, so each has its own."""

import copy
import multiprocessing

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from lightning_xai.core import Batch, Classifier
from lightning_xai.methods.importance.parts import ComponentNet, ImportanceNet
from tests.methods.bcos.small import bcos
from tests.methods.tiny import classification, ia

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Narrow(nn.Module):
    def __init__(self, channels=4, outputs=8, reentrant=None):
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.kernel = nn.Parameter(torch.randn(outputs, channels, 1, 1))
        self.reentrant = reentrant

    def shrink(self, features):
        return F.conv2d(features, weight=self.kernel, stride=(2, 2)).tanh()

    def forward(self, images):
        features = self.stem(images)
        if self.reentrant is None:
            return self.shrink(features).mean((2, 3))
        return checkpoint(self.shrink, features, use_reentrant=self.reentrant).mean((2, 3))


class NarrowImportance(ImportanceNet):
    def __init__(self, patch_size, grid):
        super().__init__(patch_size, grid)
        self.body = Narrow(6, grid * grid)

    def forward(self, inputs):
        return self.body(inputs).sigmoid().view(-1, self.grid, self.grid)


class NarrowComponents(ComponentNet):
    def __init__(self, patch_size, embedding_size):
        super().__init__(patch_size, embedding_size)
        self.body = nn.Conv2d(3, embedding_size, 1, 2)

    def forward(self, patches):
        return self.body(patches).tanh().mean((2, 3))


def holding(network):
    module = classification()
    module.adopt(Classifier(network))
    return module


NARROW = {
    "B-cos": bcos,
    "functional": lambda: holding(Narrow()),
    # With AVX-512, the workspace of a small image has room for the overrun.
    "under a register of AVX-512": lambda: holding(nn.Sequential(nn.Upsample(112), Narrow(12))),
    "transposed": lambda: holding(
        nn.Sequential(nn.ConvTranspose2d(3, 3, 1, 2, output_padding=1), Narrow())
    ),
    "kernels in channels-last": lambda: holding(Narrow(7).to(memory_format=torch.channels_last)),
    "checkpointed": lambda: holding(Narrow(reentrant=False)),
    "checkpointed, reentrant": lambda: holding(Narrow(reentrant=True)),
    "IA with networks of one's own": lambda: ia(
        importance_net=f"{__name__}.NarrowImportance", component_net=f"{__name__}.NarrowComponents"
    ),
}


class Layouts(TorchDispatchMode):
    """For each strided 1×1 convolution's gradient: its channels, and whether they come last."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution_backward.default:
            _, features, weight, _, stride, *_ = args
            if weight.shape[2:] == (1, 1) and max(stride) > 1:
                self.seen.append((weight.shape[1], features.stride(1) == 1 or weight.stride(3) > 1))
        return func(*args, **(kwargs or {}))


def step(module, dtype=torch.float32):
    images = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    batch = Batch(images.contiguous(memory_format=torch.channels_last), torch.arange(8), [""] * 8)
    loss = module.to(dtype).training_step(batch, 0)
    with Layouts() as layouts:
        module.backward(loss)
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()]), layouts.seen


def compare_with_float64(module):
    """Float64 has kernels of its own, which lack the fault."""
    expected, _ = step(copy.deepcopy(module), torch.float64)
    found, layouts = step(module)
    assert (found - expected).norm() < 1e-3 * expected.norm()
    assert layouts
    assert not any(last for _, last in layouts)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="Needs fork")
@pytest.mark.parametrize("kind", NARROW)
def test_a_narrow_network_gets_its_true_gradients(kind):
    context = multiprocessing.get_context("fork")
    process = context.Process(target=compare_with_float64, args=[NARROW[kind]()])
    process.start()
    process.join(60)
    process.kill()
    assert process.exitcode == 0


def test_a_wide_network_stays_in_channels_last():
    assert step(holding(Narrow(16)))[1] == [(16, True)]
