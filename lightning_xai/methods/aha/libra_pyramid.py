"""A vision transformer's features at four depths, with Libra's evidence for a class."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core import Classifier
from lightning_xai.core.runner import frozen_eval
from lightning_xai.models.tracing.feature_pyramid import STAGES, on_image, standardized
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.libra import LibraTrace

_SUBJECT = "AHA with evidence=libra"


@dataclass(frozen=True)
class LibraPass:
    """As ``PyramidPass``, for one pass under Libra's rules.

    Attributes:
        features: (B, D, h, w) for each stage, detached.
        vit: The network.
        trace: Its pass.
        spans: The blocks of each stage that gives evidence.
        size: (H, W) of the images.
    """

    features: list[Tensor]
    vit: ViT
    trace: LibraTrace
    spans: Sequence[range]
    size: Sequence[int]

    @property
    def logits(self) -> Tensor:
        """(B, C)."""
        return self.trace.logits

    def evidence(self, targets: Tensor) -> list[Tensor]:
        """Return (B, 4, h, w) maps of the evidence for (B,) classes, at each traced stage.

        The channels are the whole Libra FullGrad+ map, the sum of the stage's own terms, the sum of
        their magnitudes, and the terms of the biases. A few patches hold most of such a map, so
        each goes through an arsinh, which keeps its order, and is then standardised.
        """
        blocks, biases = (terms[..., self.vit.prefix :] for terms in self.trace.terms(targets))
        maps = []
        for span in self.spans:
            own = blocks[span.start : span.stop]
            sums = torch.stack([blocks.sum(0) + biases, own.sum(0), own.abs().sum(0), biases], 1)
            sizes = sums.abs().mean(2, keepdim=True) + torch.finfo(sums.dtype).tiny ** 0.5
            cells = standardized((sums / sizes).asinh().unflatten(2, self.trace.grid))
            maps.append(_on_image(self.vit, cells, self.size))
        return maps


class LibraPyramid:
    """As ``FeaturePyramid``: the outputs of up to four evenly spaced blocks.

    Args:
        model: A vision transformer for which Libra has a rule for each layer.
        size: (H, W) of the images.

    Attributes:
        shapes: (D, h, w) of each stage.

    Example:
        >>> import timm
        >>> LibraPyramid(Classifier(timm.create_model("test_vit", img_size=32)), (32, 32)).shapes
        [(64, 2, 2), (64, 2, 2), (64, 2, 2), (64, 2, 2)]
    """

    def __init__(self, model: Classifier, size: tuple[int, int]) -> None:
        with frozen_eval(model) as ready:
            vit = ViT(ready, _SUBJECT, class_token=False)
            vit.require_known_layers()
            ends = sorted({round(vit.depth * part / STAGES) for part in range(STAGES + 1)})
            self._spans = list(map(range, ends, ends[1:]))
            blank = torch.zeros(1, model.channels, *size, device=ready.device, dtype=ready.dtype)
            features = self.read(ready, blank).features
        self.shapes = [
            (depth, rows, columns) for _, depth, rows, columns in (f.shape for f in features)
        ]

    def read(self, model: Classifier, images: Tensor, traced: int = 0) -> LibraPass:
        """Run the model, or a copy of it, frozen. Its last ``traced`` stages give evidence."""
        vit, outputs = ViT(model, _SUBJECT, class_token=False), []
        with ExitStack() as stack:
            for span in self._spans:
                block = vit.blocks[span[-1]]
                hook = block.register_forward_hook(lambda _, __, out: outputs.append(out.detach()))
                stack.enter_context(hook)
            trace = LibraTrace(vit, model.normalize(images))
        size = images.shape[2:]
        patches = (tokens[:, vit.prefix :].mT.unflatten(2, trace.grid) for tokens in outputs)
        features = [_on_image(vit, cells, size) for cells in patches]
        return LibraPass(features, vit, trace, self._spans[len(self._spans) - traced :], size)


def _on_image(vit: ViT, cells: Tensor, size: Sequence[int]) -> Tensor:
    cells, extent = vit.located(cells, size)
    return on_image(extent, cells, size)
