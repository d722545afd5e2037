"""Rollout that also follows the residual connections of a vision transformer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.explainer import Explainer
from lightning_xai.explainers.rollout import sum_to_one
from lightning_xai.explainers.transition import weighted_heads
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import BlockTrace, Trace


@dataclass(kw_only=True)
class InFlow(Explainer):
    """InFlow, from "Explaining ViTs Using Information Flow".

    A block's attention is the strongest of its weighted heads, times the gradient of a logit read
    just after the block, clipped at 0. Each of its two residual sums then splits every token
    between branch and skip by their lengths. The map is the class token's row of the product of
    the blocks' matrices, whose rows sum to 1.
    """

    signed = False

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token."""
        ViT(model, self)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace = Trace(ViT(model, self), model.normalize(images), gradients=True)
        rows = [trace.chain(block_matrices(trace, target)) for target in targets.T]
        return trace.read_out(torch.stack(rows, dim=1))


def block_matrices(trace: Trace, targets: Tensor) -> list[Tensor]:
    """Return each block's (B, N, N) matrix for (B,) targets."""
    matrices = []
    for block, gradient in zip(trace.blocks, trace.gradients(targets), strict=True):
        strongest = weighted_heads(block.attention, gradient).amax(1)
        attention = (trace.early_gradient(block, targets).mean(1) * strongest).relu()
        matrices.append(_with_residuals(block, attention))
    return matrices


def _with_residuals(block: BlockTrace, attention: Tensor) -> Tensor:
    skip, branch = block.input.norm(dim=-1), block.attention_branch.norm(dim=-1)
    share = branch / (skip + branch)
    mixing = attention * share[:, None] + torch.diag_embed(1 - share)

    skip = (block.input + block.attention_branch).norm(dim=-1)
    branch = block.mlp_branch.norm(dim=-1)
    share = branch / (skip + branch)
    scaling = sum_to_one(branch / skip) * share + 1 - share
    return sum_to_one(mixing * scaling[:, None])
