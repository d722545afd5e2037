"""Methods that multiply a matrix for each block of a vision transformer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, check_int
from lightning_xai.core.explainer import Explainer
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.relevance import propagate, require_relevance_rules
from lightning_xai.models.vit.trace import BlockTrace, Trace


@dataclass(kw_only=True)
class AttentionExplainer(Explainer):
    """A method that reads a vision transformer's attention, perhaps from a ``start_block`` on."""

    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if (start := getattr(self, "start_block", None)) is not None:
            check_int("start_block", start, 0)

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that has the start block and reads its class token."""
        ViT(model, self).start_block(getattr(self, "start_block", None))


def sum_to_one(values: Tensor) -> Tensor:
    """Scale non-negative values to sum to 1 along the last axis, unless they are all zero.

    Example:
        >>> sum_to_one(torch.tensor([[1.0, 3.0], [0.0, 0.0]])).tolist()
        [[0.25, 0.75], [0.0, 0.0]]
    """
    totals = values.sum(-1, keepdim=True)
    return values / torch.where(totals == 0, 1, totals)


def weighted_heads(attention: Tensor, gradient: Tensor) -> Tensor:
    """Return (B, heads, N, N) attention A, each head times its share of the mean of |AᵀG|."""
    return sum_to_one((attention.mT @ gradient).abs().mean((2, 3)))[..., None, None] * attention


def gradient_rows(
    trace: Trace, targets: Tensor, matrix: Callable[[BlockTrace, Tensor], Tensor]
) -> Tensor:
    """Return (B, K, readers, N) rows of the product of ``matrix(block, gradient)`` over blocks."""

    def row(gradients: Sequence[Tensor]) -> Tensor:
        return trace.chain([matrix(*pair) for pair in zip(trace.blocks, gradients, strict=True)])

    return torch.stack([row(trace.gradients(target)) for target in targets.T], dim=1)


@dataclass(kw_only=True)
class Rollout(AttentionExplainer):
    """Attention rollout, from "Quantifying Attention Flow in Transformers".

    Each block contributes (Ā + I)/2, where Ā is its attention averaged over heads. The map is the
    class token's row of the product, and is the same for every class.

    Args:
        start_block: The first block in the product, counted from 0.

    Example:
        >>> from timm.models import VisionTransformer
        >>> network = VisionTransformer((16, 24), 8, embed_dim=8, depth=2, num_heads=2)
        >>> Rollout()(Classifier(network), torch.rand(1, 3, 16, 24)).values.shape
        torch.Size([1, 1, 2, 3])
    """

    start_block: int = 0

    class_specific = False

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, 1, h, w) shares of the class token's attention."""
        trace = Trace(ViT(model, self), model.normalize(images), self.start_block)
        matrices = [(block.attention.mean(1) + trace.identity) / 2 for block in trace.blocks]
        return trace.read_out(trace.chain(matrices))[:, None]


@dataclass(kw_only=True)
class GradRollout(AttentionExplainer):
    """Rollout of attention A weighted by its gradient G, as in the vit-explain project.

    Each block contributes I + [mean over heads of A ⊙ G]+, with rows scaled to sum to 1. Unlike
    that project's code, this pairs each block with its own gradient and scales rows, not columns.

    Args:
        discard: The share of each block's entries, smallest first, that is set to zero before I is
            added. vit-explain uses 0.9.
    """

    discard: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.discard < 1:
            raise InputError(f"discard is {self.discard}. Give a share from 0 up to, but not, 1.")

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace = Trace(ViT(model, self), model.normalize(images), gradients=True)

        def matrix(block: BlockTrace, gradient: Tensor) -> Tensor:
            weights = (block.attention * gradient).mean(1).relu()
            entries = weights.flatten(1)
            count = int(self.discard * entries.shape[1])
            smallest = entries.topk(count, largest=False, sorted=False).indices
            return sum_to_one(entries.scatter(1, smallest, 0).view_as(weights) + trace.identity)

        return trace.read_out(gradient_rows(trace, targets, matrix))


@dataclass(kw_only=True)
class GenericRelevance(AttentionExplainer):
    """Generic attention relevance.

    From "Generic Attention-model Explainability for Interpreting Bi-Modal and Encoder-Decoder
    Transformers". Each block contributes I + the mean over heads of [A ⊙ G]+, where A is its
    attention and G the logit's gradient for A. Nothing is normalised.
    """

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace = Trace(ViT(model, self), model.normalize(images), gradients=True)

        def matrix(block: BlockTrace, gradient: Tensor) -> Tensor:
            return trace.identity + (block.attention * gradient).relu().mean(1)

        return trace.read_out(gradient_rows(trace, targets, matrix))


@dataclass(kw_only=True)
class InFlow(AttentionExplainer):
    """InFlow, from "Explaining ViTs Using Information Flow".

    A block's attention is the strongest of its weighted heads, times the gradient of a logit read
    just after the block, clipped at 0. Each of its two residual sums then splits every token
    between branch and skip by their lengths. The map is the class token's row of the product of
    the blocks' matrices, whose rows sum to 1.
    """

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


@dataclass(kw_only=True)
class TransformerLRP(AttentionExplainer):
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

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token, with a rule for each layer."""
        require_relevance_rules(ViT(model, self))
        super().check(model)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        vit = ViT(model, self)
        start = vit.start_block(self.start_block, paper=1)
        trace = Trace(vit, model.normalize(images), start, gradients=True, every_layer=True)
        groups = targets.T.split(self.copies_per_pass(model, images))
        rows = torch.cat([_relevance_rows(trace, group) for group in groups])
        return trace.read_out(rows.transpose(0, 1))


def _relevance_rows(trace: Trace, targets: Tensor) -> Tensor:
    """Return the (K, B, readers, N) rows for (K, B) targets."""
    by_block = list(zip(*(trace.gradients(target) for target in targets), strict=True))
    matrices = [
        trace.identity + (torch.stack(gradients) * relevance).relu().mean(-3)
        for gradients, (relevance, _) in zip(by_block[::-1], propagate(trace, targets), strict=True)
    ]
    return trace.chain(matrices[::-1])
