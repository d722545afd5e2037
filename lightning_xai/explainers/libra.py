"""Gradients that are balanced so that a vision transformer's terms add up to its logit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.explainer import Explainer
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.libra import LibraTrace


@dataclass(kw_only=True)
class LibraFullGrad(Explainer):
    """Libra FullGrad+.

    From "LibraGrad: Balancing Gradient Flow for Universally Better Vision Transformer
    Attributions". The backward pass treats attention, norm denominators and activation gates as
    constants, and halves the gradient of a SwiGLU product. A patch's score is input times gradient
    at every block, plus bias times gradient wherever a bias is added to its token. No class token
    is needed.
    """

    def check(self, model: Classifier) -> None:
        """Require a vision transformer with a rule for each layer."""
        ViT(model, self, class_token=False).require_known_layers()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) signed maps, in the logit's units."""
        vit = ViT(model, self, class_token=False)
        trace = LibraTrace(vit, model.normalize(images))
        scores = [inputs.sum(0) + biases for inputs, biases in map(trace.terms, targets.T)]
        maps = torch.stack(scores, dim=1)[..., vit.prefix :].unflatten(-1, trace.grid)
        return vit.placed(maps, images.shape[2:])
