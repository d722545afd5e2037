"""Tiny float64 vision transformers on a 3×4 grid, whose attention is far from uniform."""

from functools import cache

import torch
from timm import layers
from timm.models.beit import Beit
from timm.models.deit import VisionTransformerDistilled
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from lightning_xai.core import Classifier

GRID = (3, 4)
TARGETS = torch.tensor([[1, 0], [0, 1]])

VARIANTS = {
    "plain": {},
    "registers": {"reg_tokens": 2, "no_embed_class": True, "init_values": 1.0},
    "norms": {"qk_norm": True, "pre_norm": True, "scale_mlp_norm": True, "fc_norm": True},
    "swiglu": {"mlp_layer": layers.SwiGLU, "act_layer": "silu", "norm_layer": layers.RmsNorm},
    "packed": {"mlp_layer": layers.SwiGLUPacked, "act_layer": "silu", "qkv_bias": False},
    "distilled": {"kind": VisionTransformerDistilled},
    "one logit": {"num_classes": 1, "act_layer": "quick_gelu"},
}
RELATIVE = {
    "beit": {"kind": Beit, "use_rel_pos_bias": True, "init_values": 1.0, "global_pool": "token"},
    "eva": {
        "kind": Eva,
        "use_rot_pos_emb": True,
        "qkv_fused": False,
        "swiglu_mlp": True,
        "scale_mlp": True,
        "global_pool": "token",
    },
}


def tiny_vit(kind=VisionTransformer, **settings):
    shape = {"img_size": (12, 16), "patch_size": 4, "embed_dim": 16, "num_heads": 2}
    network = kind(**{**shape, "depth": 3, "num_classes": 5, "mlp_ratio": 2, **settings})
    generator = torch.Generator().manual_seed(0)
    for name, parameter in network.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1 and "bias" not in name:
            parameter.data = 1 + 0.3 * noise
        else:
            parameter.data = 0.3 * noise
    return Classifier(network, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25)).double().eval()


def frozen_vit(**settings):
    return tiny_vit(**settings).requires_grad_(False)


def tiny_cnn():
    return Classifier(nn.Sequential(nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()))


@cache
def pictures(count=2, size=(12, 16)):
    generator = torch.Generator().manual_seed(1)
    return torch.rand(count, 3, *size, generator=generator, dtype=torch.float64)
