"""A B-cos network small enough to train in a moment."""

import torch

from lightning_xai.methods import BCos
from lightning_xai.methods.bcos import BCosConv2d
from tests.methods.tiny import DATA

SHAPE = {"depths": [1, 1], "widths": [4, 8], "stem_width": 4, "stem_size": 3}


def bcos(**options):
    return BCos(**DATA | SHAPE | options)


@torch.no_grad()
def worn(module, images):
    """Return it in eval mode, with gains of both signs and variances that suit the images."""
    for layer in module.modules():
        if isinstance(layer, BCosConv2d) and layer.gain is not None:
            layer.gain.uniform_(0.5, 1.5)[::3] *= -1
    for _ in range(3):
        module.train()(images)
    return module.eval()
