"""A network's features at several depths, and what each of them says for a class."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Classifier, InputError, ModelRunner, UnsupportedModelError
from lightning_xai.core.paths import forward_path
from lightning_xai.core.runner import frozen_eval
from lightning_xai.models.loading.hub import create_classifier, head_parameters
from lightning_xai.models.tracing.features import FeatureLayer, find_feature_maps, find_layer
from lightning_xai.models.tracing.interception import captured
from lightning_xai.models.tracing.receptive_fields import GridExtent

EVIDENCE_CHANNELS = 4
UNGATED_BACKBONE = "facebook/dinov2-small"
STAGES = 4


@dataclass(frozen=True)
class PyramidPass:
    """One forward pass through a network, ready for a backward pass for each class.

    Attributes:
        features: (B, D, h, w) for each stage, detached.
        logits: (B, C).
        traced: The last stages, with the outputs at which the logits can be differentiated.
        size: (H, W) of the images.
    """

    features: list[Tensor]
    logits: Tensor
    traced: list[tuple[FeatureLayer, Tensor]]
    size: Sequence[int]

    def evidence(self, targets: Tensor) -> list[Tensor]:
        """Return (B, 4, h, w) maps of the evidence for (B,) classes, at each traced stage.

        With g the gradient of the logit at the features F, the channels are Σ mean(g) F (Grad-CAM
        before its ReLU), Σ g F, Σ ReLU(g) F (LayerCAM before its ReLU) and log ‖g‖. Each is centred
        over its cells, and the first three have unit deviation.
        """
        if not self.traced:
            return []
        outputs = [output for _, output in self.traced]
        chosen = torch.zeros_like(self.logits).scatter(1, targets[:, None], 1)
        return self.evidence_from(
            torch.autograd.grad(self.logits, outputs, chosen, retain_graph=True)
        )

    def evidence_from(self, gradients: tuple[Tensor, ...]) -> list[Tensor]:
        """Return the same, from the gradient at each traced stage."""
        maps = []
        for (layer, output), gradient in zip(self.traced, gradients, strict=True):
            cells = _evidence(*map(layer.layout.arrange, (output.detach(), gradient)))
            maps.append(on_image(layer.extent, cells, self.size))
        return maps


class FeaturePyramid:
    """Up to four feature maps of a CNN or a transformer, from early to late.

    A pyramid gives the last map of each of its coarsest grids. A network with a single grid gives
    the outputs of evenly spaced blocks. Every grid covers the whole image, also where the network
    crops or pads it.

    Args:
        model: Any network in which ``find_layer`` finds a feature map.
        size: (H, W) of the images.
        headless: Whether the logits are of no interest. The last stage is then the last feature
            map, even if the head would read only its class token.

    Attributes:
        shapes: (D, h, w) of each stage.

    Example:
        >>> import timm
        >>> FeaturePyramid(Classifier(timm.create_model("resnet10t")), (64, 64)).shapes
        [(64, 16, 16), (128, 8, 8), (256, 4, 4), (512, 2, 2)]
    """

    def __init__(self, model: Classifier, size: tuple[int, int], headless: bool = False) -> None:
        with frozen_eval(model) as ready:
            self.layers = find_stages(ready, size, headless)
        layouts = (layer.layout for layer in self.layers)
        self.shapes = [(layout.shape[layout.channel_axis], *layout.grid) for layout in layouts]

    def read(self, model: Classifier, images: Tensor, traced: int = 0) -> PyramidPass:
        """Run the model, or a copy of it, frozen and outside inference mode.

        Args:
            model: In eval mode.
            images: (B, channels, H, W) in [0, 1], of the size that the stages were found for.
            traced: How many of the last stages give evidence. The graph starts at the first.
        """
        sites = [layer.site for layer in self.layers]
        first = max(len(sites) - traced, 0)
        found, logits = captured(model, images, sites, sites[first:])
        if len(found) < len(sites):
            raise UnsupportedModelError(
                "The network does not use the same layers for every batch, so it has no fixed "
                "stages. Read the features of a backbone, with no evidence."
            )
        pairs = [(layer, found[layer.site]) for layer in self.layers]
        size = images.shape[2:]
        features = [
            on_image(layer.extent, layer.layout.arrange(x.detach()), size) for layer, x in pairs
        ]
        return PyramidPass(features, logits, pairs[first:], size)


def find_stages(
    model: Classifier, size: Sequence[int], headless: bool = False
) -> list[FeatureLayer]:
    """Return the layers of a frozen model's :class:`FeaturePyramid`. They are memoized."""

    def search() -> list[FeatureLayer]:
        last = find_layer(model, size)
        image = torch.rand(1, model.channels, *size, generator=torch.Generator().manual_seed(0))
        layers, unavoidable, _ = find_feature_maps(model, image.to(model.device, model.dtype))
        if headless:
            last = unavoidable[-1]
        end = [layer.site for layer in layers].index(last.site)
        earlier = [layer for layer in layers[:end] if layer in unavoidable]
        return [*_spaced(earlier, last), last]

    key = (find_stages, *size, headless, forward_path(model, size))
    return [*ModelRunner.of(model).memoize(key, search)]


def load_backbone(name: str, image_size: int) -> Classifier:
    """Return a pretrained network whose features are wanted, whether or not it has a head.

    Args:
        name: A timm name, or a Hugging Face id or folder of a timm model, a ViT or a DINOv2.
        image_size: The side of the images, in pixels.
    """
    try:
        with torch.random.fork_rng(devices=[]):
            model, _ = create_classifier(
                name, num_classes=2, image_size=image_size, pretrained=True
            )
    except UnsupportedModelError:
        raise
    except InputError as error:
        raise type(error)(
            f"Cannot load the backbone {name}. {error} Some weights, such as DINOv3's, are gated; "
            f"{UNGATED_BACKBONE} is not. With no backbone, the classifier's own features serve."
        ) from error
    # The head is random, and must not make the same backbone look like another.
    for parameter in head_parameters(model):
        parameter.detach().zero_()
    return model.eval()


def on_image(extent: GridExtent, cells: Tensor, size: Sequence[int]) -> Tensor:
    """Return (B, D, h, w) cells, resampled so that their grid covers the whole image."""
    if extent.is_whole(size):
        return cells
    # Placing is linear, and works on each side alone: a matrix says what becomes of each line.
    rows, columns = (torch.eye(n) for n in cells.shape[2:])
    down = GridExtent(y=extent.y).place(rows[None, None], (size[0], len(rows)))
    across = GridExtent(x=extent.x).place(columns[None, None], (len(columns), size[1]))
    down, across = (
        F.adaptive_avg_pool2d(down, len(rows)),
        F.adaptive_avg_pool2d(across, len(columns)),
    )
    return down.to(cells) @ cells @ across.to(cells)


def standardized(maps: Tensor) -> Tensor:
    """Return (B, C, h, w) maps, each with a mean of 0 and a deviation of 1."""
    deviation, mean = torch.std_mean(maps, (2, 3), correction=0, keepdim=True)
    # A flat map must stay flat, and not become its rounding errors.
    return (maps - mean) / (deviation + 1e-4 * mean.abs() + torch.finfo(maps.dtype).tiny ** 0.5)


def _spaced(layers: list[FeatureLayer], last: FeatureLayer) -> Iterator[FeatureLayer]:
    """Yield the stages before the last one."""
    by_grid = {layer.layout.grid: layer for layer in layers if not layer.site.operation}
    by_grid.pop(last.layout.grid, None)
    if by_grid:
        yield from list(by_grid.values())[1 - STAGES :]
    elif modules := [layer for layer in layers if not layer.site.operation]:
        parents = [layer.name.rpartition(".")[0] for layer in modules]
        stack = Counter(parents[::-1]).most_common(1)[0][0]
        blocks = [layer for layer, parent in zip(modules, parents, strict=True) if parent == stack]
        depths = {max(round(len(blocks) * part / STAGES), 1) for part in range(1, STAGES)}
        yield from (blocks[depth - 1] for depth in sorted(depths))


def _evidence(features: Tensor, gradient: Tensor) -> Tensor:
    tiny = torch.finfo(features.dtype).tiny ** 0.5
    weights = gradient.mean((2, 3), keepdim=True), gradient, gradient.relu()
    sums = standardized(torch.stack([(weight * features).sum(1) for weight in weights], 1))
    norms = gradient.norm(dim=1, keepdim=True)
    norms = (norms + 1e-3 * norms.mean((2, 3), keepdim=True) + tiny).log()
    return torch.cat([sums, norms - norms.mean((2, 3), keepdim=True)], 1)
