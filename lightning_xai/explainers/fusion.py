"""Combinations of published methods, which are the defaults of ``explain``.

Neither is a published method. Their forms and constants were chosen by measurement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.cells import cell_means
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import UnsupportedModelError, require_valid
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.runner import ModelRunner, require_gradient
from lightning_xai.explainers.cam import peak_of_one
from lightning_xai.explainers.rollout import GradRollout
from lightning_xai.models.optimize import optimize
from lightning_xai.models.probing import trial_pass
from lightning_xai.models.tracing.feature_pyramid import find_stages
from lightning_xai.models.tracing.features import FeatureLayer, check_layer, forward_through
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.libra import LibraTrace

_STAGES = 3


@dataclass(kw_only=True)
class FusedCAM(Explainer):
    """C · (|C| + ReLU(E)) · N: the last feature map's evidence C, sharpened by two earlier maps.

    These are the last layers of the two next finer grids, or of the one that there is. A layer's
    evidence is its ``HiResCAM`` map, for each unit of the image's area. E is the sum of theirs, on
    the coarser of their grids. N is the length of gradient × features in each cell of that grid.
    The last two factors are scaled to a peak of 1. So C alone gives the sign and the unit, and E
    and N say where the evidence lies within C's large cells. The map has the finest of the grids.
    It takes one pass forward and a part of one back.

    Args:
        alignment: How far each grid is moved towards its receptive fields. A padded kernel with a
            stride is centred on the first of its inputs, so a ResNet's last cells lie half a cell
            up and left of where they are usually drawn. Training makes up for a part of that.

    Example:
        >>> import timm
        >>> model = Classifier(timm.create_model("resnet10t"))
        >>> FusedCAM()(model, torch.rand(1, 3, 64, 96), [[3, 5]]).values.shape
        torch.Size([1, 2, 8, 12])
    """

    alignment: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid(("alignment", self.alignment, 0 <= self.alignment <= 1, "from 0 to 1"))

    def check(self, model: Classifier) -> None:
        """Refuse what Grad-CAM refuses, and a network with no finer map than its last."""
        check_layer(model, None)
        if model.image_size is not None:
            trial_pass(model, lambda ready, blank: fused_stages(ready, blank.shape[2:]))

    def clean_logits(self, model: Classifier, images: Tensor) -> Tensor:
        """Return the logits of the pass from which the maps are made."""
        return self._forward(model, images)[2].detach()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) signed maps."""
        (layers, outputs, logits), size = self._forward(model, images), images.shape[2:]
        maps = []
        for scores in logits.gather(1, targets).unbind(1):
            gradients = torch.autograd.grad(scores.sum(), outputs, retain_graph=True)
            maps.append(self.joined(layers, outputs, gradients, size))
        return torch.cat(maps, 1)

    def joined(
        self,
        layers: Sequence[FeatureLayer],
        outputs: Sequence[Tensor],
        gradients: Sequence[Tensor],
        size: Sequence[int],
    ) -> Tensor:
        """Return (B, 1, h, w) maps of (H, W) images, from one logit's gradients at the layers."""
        is_whole = all(layer.extent.is_whole(size) for layer in layers)
        shape, middle = layers[0].layout.grid if is_whole else size, layers[-2]
        products = [
            layer.layout.arrange(gradient * output.detach()) / _cell_area(layer)
            for layer, output, gradient in zip(layers, outputs, gradients, strict=True)
        ]
        finest, *others = (one.sum(1, keepdim=True) for one in products)
        sums = zip([cell_means(finest, middle.layout.grid), *others], layers, strict=True)
        *earlier, last = (self._drawn(cells, layer, shape) for cells, layer in sums)
        length = self._drawn(products[-2].norm(dim=1, keepdim=True), middle, shape)
        sharp = last.abs() + torch.stack(earlier).sum(0).relu()
        maps = last * peak_of_one(sharp) * peak_of_one(length)
        return maps * layers[-1].extent.place(maps.new_ones(1, 1), size)

    def _forward(
        self, model: Classifier, images: Tensor
    ) -> tuple[list[FeatureLayer], list[Tensor], Tensor]:
        """Return the layers from early to late, their outputs, and logits with a graph to them."""
        layers = fused_stages(model, size := images.shape[2:])

        def forward() -> tuple[list[Tensor], Tensor]:
            forms = [optimize(model, size, keeping=layer.site) for layer in layers]
            is_lost = any(form is model for form in forms)
            return forward_through(model if is_lost else forms[0], images, layers)

        return layers, *ModelRunner.of(model).cached(FusedCAM, [images], forward)

    def _drawn(self, maps: Tensor, layer: FeatureLayer, shape: Sequence[int]) -> Tensor:
        """Return a layer's (B, 1, h, w) cells, read bilinearly on a grid over the whole image."""
        axes = []
        for count, span, drift in zip(shape, layer.extent, layer.drift, strict=True):
            centres = (torch.arange(count, device=maps.device, dtype=maps.dtype) + 0.5) / count
            within = (centres - span.start - self.alignment * drift) / (span.end - span.start)
            axes.append(2 * within - 1)
        grid = torch.stack(torch.meshgrid(axes[::-1], indexing="xy"), -1)
        grid = grid.expand(len(maps), -1, -1, -1)
        return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)


def fused_stages(model: Classifier, size: Sequence[int]) -> list[FeatureLayer]:
    """Return the last feature map, after one or two finer ones that are not just the image."""
    *earlier, last = find_stages(model, size)
    layers = [
        layer
        for layer in earlier
        if layer.layout.cells.numel() > last.layout.cells.numel()
        and layer.layout.shape != (1, model.channels, *size)
    ]
    if not layers:
        raise UnsupportedModelError(
            "FusedCAM joins the last feature map with finer ones, and this network has none. Use "
            "GradCAM, or for a vision transformer FusedLibra."
        )
    layers = [*layers, last][-_STAGES:]
    require_gradient(model, layers[0].name)
    return layers


def _cell_area(layer: FeatureLayer) -> float:
    return math.prod(span.end - span.start for span in layer.extent) / layer.layout.cells.numel()


@dataclass(kw_only=True)
class FusedLibra(Explainer):
    """Libra FullGrad+ with an equal say for each block, smoothed, times a root of Grad-Rollout.

    Libra sums a map for each block and one for the biases, of which the early ones are the largest.
    Here each is first scaled to their average size, where a size is the mean of the magnitudes.
    Libra gives the sign, and the product keeps what the two methods agree on. It takes two passes
    each way.

    Args:
        smoothing: How far each patch is moved towards the average around it. That has the weights
            1, 2, 1 along each side, and is mirrored at the border, unless a side has one patch.
        power: Grad-Rollout's map is raised to this. A higher one gives a narrower map.

    Example:
        >>> from timm.models import VisionTransformer
        >>> network = VisionTransformer((16, 24), 8, embed_dim=8, depth=2, num_heads=2)
        >>> FusedLibra()(Classifier(network), torch.rand(1, 3, 16, 24)).values.shape
        torch.Size([1, 1, 2, 3])
    """

    smoothing: float = 0.5
    power: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid(
            ("smoothing", self.smoothing, 0 <= self.smoothing <= 1, "from 0 to 1"),
            ("power", self.power, 0 <= self.power <= 2, "from 0 to 2"),
        )

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token, with a rule for each layer."""
        ViT(model, self).require_known_layers()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) signed maps."""
        vit, size = ViT(model, self), images.shape[2:]
        libra, extent = vit.located(_balanced_libra(vit, model.normalize(images), targets), size)
        padded = F.pad(libra, [1] * 4, mode="reflect" if min(libra.shape[2:]) > 1 else "replicate")
        smooth = libra.lerp(F.avg_pool2d(F.avg_pool2d(padded, 2, 1), 2, 1), self.smoothing)
        rollout = GradRollout().attribute(model, images, targets)
        return extent.place(smooth, size) * rollout**self.power


def _balanced_libra(vit: ViT, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the (B, K, h, w) sum of Libra's maps, each scaled to their average size."""
    trace, sums = LibraTrace(vit, inputs), []
    for blocks, biases in map(trace.terms, targets.T):
        maps = torch.cat([blocks, biases[None]])[..., vit.prefix :]
        sizes = maps.abs().mean(2, keepdim=True)
        sums.append((maps / sizes.where(sizes > 0, 1)).sum(0) * sizes.mean(0))
    return torch.stack(sums, dim=1).unflatten(-1, trace.grid)
