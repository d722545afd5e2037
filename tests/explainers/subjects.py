"""Tiny classifiers to explain, and ways to compare and watch them."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from lightning_xai.core import Classifier, runner

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def classifier(network, **settings):
    return Classifier(network.eval(), MEAN, STD, **settings)


def with_used_norms(network):
    """Give each BatchNorm the shifts and mixed-sign scales that training leaves."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            sign = torch.where(torch.rand_like(module.weight) < 0.2, -1, 1)
            module.weight.data.uniform_(0.5, 1.5).mul_(sign)
            module.bias.data.normal_(0, 0.1)
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 1.5)
    return network


def resnet(block=BasicBlock, num_classes=5, **settings):
    settings = {"layers": (1, 1, 1, 1), "channels": (16, 16, 16, 16), **settings}
    return classifier(with_used_norms(ResNet(block, num_classes=num_classes, **settings)))


def vit(depth=2, size=(32, 48)):
    network = VisionTransformer(size, 8, num_classes=5, embed_dim=16, depth=depth, num_heads=2)
    for parameter in network.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return classifier(network, image_size=size)


def convnet(activation=nn.ReLU, classes=5, bias=True):
    return classifier(
        nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1, bias=bias), activation()),
            *(nn.Conv2d(8, 8, 3, stride=2, bias=bias), activation()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes, bias=bias)),
        )
    )


def linear(size, classes=5):
    """Return a linear classifier and its (classes, 3, H, W) weights."""
    layer = nn.Linear(3 * size[0] * size[1], classes)
    weights = layer.weight.detach().view(classes, 3, *size)
    return classifier(nn.Sequential(nn.Flatten(), layer)), weights


def attributes(module):
    """Return what a module holds, but for the facts that a classifier remembers of its network."""
    remembered = dict.fromkeys(["_facts", "_may_give_probabilities"])
    return vars(module) | {"runner": getattr(module, "runner", None)} | remembered


def relative_error(found, expected):
    """Return the largest error of any one map, relative to that map's norm."""
    assert found.shape == expected.shape
    found, expected = (maps.detach().double().flatten(-2) for maps in (found, expected))
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


@contextmanager
def pass_sizes(model):
    """Collect the number of images in each pass through the network's first layer.

    A ViT is watched further in, because some methods embed an image once and vary its tokens.
    """
    sizes = []
    body = getattr(model.network, "blocks", model)
    first = next(m for m in body.modules() if isinstance(m, nn.Conv2d | nn.Linear))
    # A pre-hook would count as the network's own code, whose path is watched in a further pass.
    hook = first.register_forward_hook(lambda _, args, output: sizes.append(len(args[0])))
    with hook, without_the_trial(sizes):
        yield sizes


def without_the_trial(records):
    """Return a context that takes out of a list whatever a network's trial adds to it."""
    behaviour_of = runner.behaviour_of

    def unrecorded(*args):
        length = len(records)
        found = behaviour_of(*args)
        del records[length:]
        return found

    return patch.object(runner, "behaviour_of", unrecorded)
