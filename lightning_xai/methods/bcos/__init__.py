"""B-cos networks, whose logits are exact sums of the pixels' contributions."""

from lightning_xai.methods.bcos.layers import BCosConv2d
from lightning_xai.methods.bcos.module import BCos
from lightning_xai.methods.bcos.network import BCosResNet

__all__ = ["BCos", "BCosConv2d", "BCosResNet"]
