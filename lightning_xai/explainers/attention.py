"""Methods that look only at the attention of a vision transformer's last block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.explainer import Explainer
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import Trace


def last_gradients(vit: ViT, inputs: Tensor, targets: Tensor) -> tuple[Trace, Tensor]:
    """Return a trace of the last block, and its (B, K, heads, readers, N) attention gradients."""
    trace = Trace(vit, inputs, vit.depth - 1, gradients=True)
    rows = [trace.row(trace.gradients(target)[0]).clone() for target in targets.T]
    return trace, torch.stack(rows, dim=1)


@dataclass(kw_only=True)
class AttentionGradient(Explainer):
    """The logit's gradient for the class token's last attention: the heads' mean, clipped at 0."""

    signed = False

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token."""
        ViT(model, self)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace, gradients = last_gradients(ViT(model, self), model.normalize(images), targets)
        return trace.read_out(gradients.mean(2).relu())


@dataclass(kw_only=True)
class AttentionGradCAM(Explainer):
    """Grad-CAM with the heads of the class token's last attention as its channels.

    The map is the positive part of the heads' mean of A ⊙ G, where A is the attention and G the
    logit's gradient for it, as in the code of "Explaining ViTs Using Information Flow". It is not
    stretched to [0, 1], so that classes can be compared.

    Args:
        pooled: Replace each head's G by its mean over the patches, as the baseline of "Transformer
            Interpretability Beyond Attention Visualization" does. The class then only chooses among
            the heads, and the map can be all zero.
    """

    pooled: bool = False

    signed = False

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token."""
        ViT(model, self)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace, gradients = last_gradients(ViT(model, self), model.normalize(images), targets)
        weights = trace.patches(gradients).mean(-1, keepdim=True) if self.pooled else gradients
        attention = trace.row(trace.blocks[-1].attention)[:, None]
        return trace.read_out((weights * attention).mean(2).relu())
