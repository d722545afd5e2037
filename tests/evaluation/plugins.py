"""A user's own explainer and metrics, which count their calls."""

from dataclasses import dataclass

import torch
from torchmetrics import Metric

from lightning_xai.core import Explainer

CALLS = []


@dataclass(kw_only=True)
class Channel(Explainer):
    """Shows the colour channel whose number is the target's remainder."""

    power: float = 1.0

    def attribute(self, model, images, targets):
        CALLS.extend([("map", self.power)] * len(images))
        return torch.stack(
            [image[row % 3] for image, row in zip(images, targets, strict=True)]
        ) ** (self.power)


class Constant(Explainer):
    """Keeps its argument under another name, as plain classes may."""

    def __init__(self, value: float):
        super().__init__()
        self._level = value

    def attribute(self, model, images, targets):
        return torch.full((*targets.shape, 2, 2), self._level)


class Mass(Metric):
    """A plain torchmetrics Metric: the mean of the map inside the mask."""

    higher_is_better = True

    def __init__(self, factor: float = 1.0):
        super().__init__()
        self.factor = factor
        self.add_state("inside", [], dist_reduce_fx="cat")

    def update(self, attribution, masks):
        CALLS.append(("mass", self.factor))
        self.inside.append(attribution.resized(masks.shape[-2:]).values[masks])

    def compute(self):
        return self.factor * torch.cat(self.inside).mean()
