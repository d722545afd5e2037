"""A CNN's features at several depths, with Fused CAM among the evidence for a class."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.runner import frozen_eval
from lightning_xai.explainers.fusion import FusedCAM, fused_stages
from lightning_xai.models.tracing.feature_pyramid import FeaturePyramid, PyramidPass, standardized


@dataclass(frozen=True)
class FusedPass(PyramidPass):
    """A pass whose last stage has Fused CAM in place of Grad-CAM, on Fused CAM's finer grid.

    Attributes:
        joined: The places in ``traced`` of the stages that Fused CAM joins.
    """

    joined: list[int]

    def evidence_from(self, gradients: tuple[Tensor, ...]) -> list[Tensor]:
        """Return the maps. Fused CAM is a product of three, so its cube root is taken."""
        *earlier, last = super().evidence_from(gradients)
        layers, outputs = zip(*(self.traced[at] for at in self.joined), strict=True)
        fused = FusedCAM().joined(layers, outputs, [gradients[at] for at in self.joined], self.size)
        others = F.interpolate(last[:, 1:], fused.shape[2:], mode="bilinear")
        root = standardized(fused.sign() * fused.abs() ** (1 / 3))
        return [*earlier, torch.cat([root, others], 1)]


class FusedPyramid(FeaturePyramid):
    """A pyramid whose passes are :class:`FusedPass`.

    Args:
        model: A network that Fused CAM fits.
        size: (H, W) of the images.
        traced: The most stages that will give evidence.
    """

    def __init__(self, model: Classifier, size: tuple[int, int], traced: int) -> None:
        super().__init__(model, size)
        with frozen_eval(model) as ready:
            sites = [layer.site for layer in fused_stages(ready, size)]
        own = [layer.site for layer in self.layers]
        self._joined = [own.index(site) - len(own) for site in sites]
        if traced < -self._joined[0]:
            raise InputError(
                f"evidence_stages is {traced}, and Fused CAM reads the last {-self._joined[0]} "
                "stages of this network. Give at least that many."
            )

    def read(self, model: Classifier, images: Tensor, traced: int = 0) -> FusedPass:
        """Run the model, or a copy of it, frozen and outside inference mode."""
        return FusedPass(**vars(super().read(model, images, traced)), joined=self._joined)
