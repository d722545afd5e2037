"""Convolutions whose weights are kept in the blocked layout that oneDNN computes in.

torch's own convolution makes that layout again at every call. These operators are private, and have
no gradient; a twin that cannot use them fails its trial, and is designed without them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

Convolution = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# By the weight in torch's layout, so that they go when it does.
_packed = WeakIdKeyDictionary()


def packing(layer: nn.Conv2d) -> Convolution:
    """Return the layer's ``_conv_forward``, which is quicker wherever no gradient is needed.

    The layer's weight must never change.
    """
    own = layer.weight
    stride, padding, dilation, groups = layer.stride, layer.padding, layer.dilation, layer.groups

    def convolve(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight is not own or features.requires_grad or torch.is_autocast_enabled("cpu"):
            return torch.conv2d(features, weight, bias, stride, padding, dilation, groups)
        geometry, operators = (padding, stride, dilation, groups), torch.ops.mkldnn
        if own not in _packed:
            _packed[own] = operators._reorder_convolution_weight(own, *geometry, features.shape)
        features = features.contiguous(memory_format=torch.channels_last)
        return operators._convolution_pointwise(
            features, _packed[own], bias, *geometry, "none", [], None
        )

    return convolve


def can_pack(layer: nn.Module) -> bool:
    """Return whether a layer is an ordinary convolution, padded by a number of zeros."""
    return (
        isinstance(layer, nn.Conv2d)
        and type(layer)._conv_forward is nn.Conv2d._conv_forward
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        and "weight" in layer._parameters
    )
