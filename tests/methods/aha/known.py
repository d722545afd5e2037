"""A classifier whose true importance is known: each class reads its own colour, and no more."""

import torch
from torch import nn

from lightning_xai.core import Batch, Classifier

SIDE = 16


def colour_model():
    detect = nn.Conv2d(3, 2, 1)
    detect.weight.data = torch.tensor([[1.0, -1, 0], [-1, 1, 0]])[..., None, None]
    detect.bias.data.fill_(-0.15)
    head = nn.Linear(2, 3)
    head.weight.data = torch.tensor([[80.0, 0], [0, 80], [0, 0]])
    head.bias.data = torch.tensor([-2.0, -2, 0])
    layers = detect, nn.ReLU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head
    return Classifier(nn.Sequential(*layers), image_size=(SIDE, SIDE)).eval().requires_grad_(False)


def squares(count, seed=0):
    """Return grey images with a red, a green and a blue square, and masks of the first two."""
    generator = torch.Generator().manual_seed(seed)
    images = 0.45 + 0.05 * torch.rand(count, 3, SIDE, SIDE, generator=generator)
    cells = torch.rand(count, 16, generator=generator).argsort(1)[:, :3]
    masks = nn.functional.one_hot(cells, 16).view(count, 3, 4, 4).bool()
    masks = masks.repeat_interleave(4, 2).repeat_interleave(4, 3)
    images = torch.where(masks.any(1, keepdim=True), masks.float(), images)
    labels = torch.arange(count) % 2
    return Batch(images, labels, tuple(map(str, range(count))), None, masks[:, :2])


def overlap(maps, masks):
    """Return the share of each map's 16 highest pixels that lie in its mask."""
    return masks.flatten(2).gather(2, maps.flatten(2).topk(16).indices).float().mean()
