"""A grid of features over each image, and how much each cell speaks for a class."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.auditing.shortcuts.pixels import blur, fill, to_opponent
from lightning_xai.core import Classifier, ModelRunner, UnsupportedModelError
from lightning_xai.core.hardware import to_device
from lightning_xai.core.runner import require_gradient
from lightning_xai.models.optimize import forward_only, optimize
from lightning_xai.models.tracing.feature_pyramid import FeaturePyramid, on_image
from lightning_xai.models.tracing.features import FeatureLayer, forward_from

#: From (B, C) logits to the (B,) margins of one class.
Margin = Callable[[Tensor], Tensor]

# A coarser grid misses small marks, and a finer one is pooled.
_FEWEST_CELLS, _MOST_CELLS = 7, 16
_OCCLUSION_CELLS = 5


class Cells(ABC):
    """Reads a frozen model. Images and results are on the host.

    Attributes:
        name: Where the features come from, in a few words.
        most_images: For how many images of a class relevance is worth its cost.
    """

    name: str
    most_images: int | None = None

    def __init__(self, model: Classifier, size: int) -> None:
        self.model, self.size = model, size

    @staticmethod
    def of(model: Classifier, size: int) -> "Cells":
        """Return the features of a middle layer, or those of the pixels if no layer can be read."""

        def choose() -> Cells:
            try:
                return LayerCells(model, size)
            except UnsupportedModelError:
                return PixelCells(model, size)

        return ModelRunner.of(model).once((Cells, size), choose)

    @property
    def offset(self) -> tuple[float, float]:
        """How many pixels a cell lies below and to the right of its place in an even grid."""
        return 0.0, 0.0

    def logits(self, images: Tensor) -> Tensor:
        """Return the model's (B, C) logits."""
        forward = forward_only(self.model, images.shape[2:])
        return self._in_batches(lambda part: [forward(self.model.normalize(part))], images)[0]

    @abstractmethod
    def read(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, D, h, w) features, and the logits."""

    @abstractmethod
    def relevance(self, images: Tensor, margin: Margin, usual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, and (B, h, w) what each cell adds to a margin beyond a usual one."""

    def _in_batches(self, work: Callable[[Tensor], list[Tensor]], images: Tensor) -> list[Tensor]:
        model = self.model
        batches = ModelRunner.of(model).in_batches(
            lambda rows: work(to_device(images[rows], model.device, model.dtype)), images
        )
        return [torch.cat(parts).detach().float().cpu() for parts in zip(*batches, strict=True)]


class LayerCells(Cells):
    """The features A of a layer. A cell's relevance is (A − usual) · G, with G the gradient."""

    def __init__(self, model: Classifier, size: int) -> None:
        super().__init__(model, size)
        self.layer = _middle_layer(FeaturePyramid(model, (size, size)).layers)
        require_gradient(model, self.layer.name)
        self.name = f"the features of {self.layer.name}"

    @cached_property
    def offset(self) -> tuple[float, float]:
        """Measured with a spot in the middle: a strided CNN's cells lie up to half a cell off."""
        size, generator = self.size, torch.Generator().manual_seed(0)
        plain = blur(torch.rand(8, self.model.channels, size, size, generator=generator), 2.0)
        spotted, reach = plain.clone(), max(size // 16, 1)
        spot = spotted[..., size // 2 - reach : -(size // 2 - reach), :]
        spot = spot[..., size // 2 - reach : -(size // 2 - reach)]
        spot.copy_(torch.rand(spot.shape, generator=generator))
        change = (self.read(spotted)[0] - self.read(plain)[0]).square().sum((0, 1))
        change = (change - change.max() / 4).relu()
        offsets = []
        for profile in (change.sum(1), change.sum(0)):
            cells = len(profile)
            found = (profile * (torch.arange(cells) + 0.5)).sum() / profile.sum()
            offsets.append(float((cells / 2 - found).nan_to_num().clamp(-0.5, 0.5)) * size / cells)
        return offsets[0], offsets[1]

    def read(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the logits of one pass."""

        def forward(part: Tensor) -> list[Tensor]:
            output, logits = self._forward(part)
            return [self._grid(output), logits.detach()]

        features, logits = self._in_batches(forward, images)
        return features, logits

    def relevance(self, images: Tensor, margin: Margin, usual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and their relevance, from one pass forward and one back."""

        def both_ways(part: Tensor) -> list[Tensor]:
            output, logits = self._forward(part)
            (gradient,) = torch.autograd.grad(margin(logits).sum(), output)
            features, gradient = map(self.layer.layout.arrange, (output.detach(), gradient))
            change = features - to_device(usual, features.device, features.dtype)[:, None, None]
            return [self._grid(output), self._pooled((change * gradient).sum(1, keepdim=True))]

        features, relevance = self._in_batches(both_ways, images)
        return features, relevance[:, 0]

    def _forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        fused = optimize(self.model, images.shape[2:], keeping=self.layer.site)
        return forward_from(fused, images, self.layer)

    def _grid(self, output: Tensor) -> Tensor:
        return self._pooled(self.layer.layout.arrange(output.detach()))

    def _pooled(self, cells: Tensor) -> Tensor:
        cells = on_image(self.layer.extent, cells, (self.size, self.size))
        rows, columns = (min(n, _MOST_CELLS) for n in cells.shape[2:])
        return F.adaptive_avg_pool2d(cells, (rows, columns))


class PixelCells(Cells):
    """Colours and edges, for a model that hides its layers. Relevance comes from occlusion."""

    name = "colours and edges, because the model's layers cannot be read"
    most_images = 12

    def read(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features and the logits."""
        return self._features(images), self.logits(images)

    def _features(self, images: Tensor) -> Tensor:
        """Return each cell's mean colour, and how strong its edges are at two scales."""
        planes = [colours := to_opponent(images)]
        for step in (1, 3):
            for shift in ((0, step), (step, 0), (step, step), (step, -step)):
                planes.append(3 * (colours - colours.roll(shift, (2, 3))).abs())
        cells = min(2 * _OCCLUSION_CELLS, self.size)
        return torch.cat([F.adaptive_avg_pool2d(plane, cells) for plane in planes], 1)

    def relevance(self, images: Tensor, margin: Margin, usual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features, and how far the margin falls without each of 25 squares."""
        count, features = _OCCLUSION_CELLS, self._features(images)
        squares = torch.eye(count**2).view(-1, 1, count, count)
        squares = F.interpolate(squares, (self.size, self.size))[:, 0].bool()
        falls = []
        for image in images:
            altered = torch.cat(
                [image[None], fill(image.expand(len(squares), -1, -1, -1), squares)]
            )
            margins = margin(self.logits(altered))
            falls.append((margins[0] - margins[1:]).view(1, count, count))
        grid = features.shape[2:]
        return features, F.interpolate(torch.stack(falls), grid, mode="bilinear")[:, 0]


def _middle_layer(layers: list[FeatureLayer]) -> FeatureLayer:
    """Return the last stage that is fine enough. A transformer's last block has mixed its cells."""
    sides = [min(layer.layout.cells.shape) for layer in layers]
    if len(layers) > 1 and (sides[-1] == sides[-2] or sides[-1] <= _FEWEST_CELLS):
        layers, sides = layers[:-1], sides[:-1]
    fine = [layer for layer, side in zip(layers, sides, strict=True) if side >= _FEWEST_CELLS]
    return fine[-1] if fine else layers[max(at for at, n in enumerate(sides) if n == max(sides))]
