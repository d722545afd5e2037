"""Layer-wise relevance propagation to the attention of a vision transformer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.explainer import Explainer
from lightning_xai.explainers.rollout import check_start_block
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.relevance import propagate, require_relevance_rules
from lightning_xai.models.vit.trace import Trace


@dataclass(kw_only=True)
class TransformerLRP(Explainer):
    """T-LRP, from "Transformer Interpretability Beyond Attention Visualization".

    A relevance of 1 on the target is passed back to each block's attention. With R what arrives
    and G the logit's gradient there, the block contributes I + the mean over heads of [G ⊙ R]+.
    The map is the class token's row of the product. Nothing is normalised.

    The paper has no rule for LayerScale or SwiGLU. Relevance passes through the first unchanged,
    and the second's product gives half to each factor.

    Args:
        start_block: The first block in the product, counted from 0. By default a twelfth of the
            depth, rounded down, which is the paper's 1 of 12.
    """

    start_block: int | None = None

    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_start_block(self.start_block)

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token, with a rule for each layer."""
        vit = ViT(model, self)
        require_relevance_rules(vit)
        vit.start_block(self.start_block)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        vit = ViT(model, self)
        start = vit.start_block(self.start_block, paper=1)
        trace = Trace(vit, model.normalize(images), start, gradients=True, every_layer=True)
        groups = targets.T.split(self.copies_per_pass(model, images))
        return trace.read_out(torch.cat([_rows(trace, group) for group in groups]).transpose(0, 1))


def _rows(trace: Trace, targets: Tensor) -> Tensor:
    """Return the (K, B, readers, N) rows for (K, B) targets."""
    by_block = list(zip(*(trace.gradients(target) for target in targets), strict=True))
    matrices = [
        trace.identity + (torch.stack(gradients) * relevance).relu().mean(-3)
        for gradients, (relevance, _) in zip(by_block[::-1], propagate(trace, targets), strict=True)
    ]
    return trace.chain(matrices[::-1])
