import copy

import pytest
import torch
from torch import nn

from lightning_xai.methods.importance.residual import residual_trunk


@pytest.mark.parametrize(("size", "stride"), [((8, 8), 2), ((14, 10), 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pooling_first_trains_as_the_layers_do_one_by_one(size, stride, layout):
    trunk = residual_trunk([6, 8, 8], [2, stride, 1]).double()
    trunk[1].weight.data = torch.tensor([1.0, -0.5, 2, -3, 0.1, 1]).double()
    nn.init.normal_(trunk[1].bias)
    layers = nn.Sequential(*copy.deepcopy(trunk))
    calls = []
    trunk[1].register_forward_hook(lambda *_: calls.append(1))
    images = torch.randn(5, 3, *size).double().contiguous(memory_format=layout).requires_grad_()

    def trained(network):
        output = network(images)
        gradients = torch.autograd.grad(output.sin().sum(), [images, *network.parameters()])
        return output, gradients, network.state_dict()

    torch.testing.assert_close(trained(trunk), trained(layers), rtol=1e-9, atol=1e-9)
    assert not calls
