"""Methods that multiply a matrix for each block of a vision transformer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError
from lightning_xai.core.explainer import Explainer
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import BlockTrace, Trace


def check_start_block(start_block: int | None) -> None:
    """Refuse a start block that no model has."""
    if start_block is not None and (not isinstance(start_block, int) or start_block < 0):
        raise InputError(f"start_block is {start_block!r}. Give a block's index, counted from 0.")


def sum_to_one(values: Tensor) -> Tensor:
    """Scale non-negative values to sum to 1 along the last axis, unless they are all zero.

    Example:
        >>> sum_to_one(torch.tensor([[1.0, 3.0], [0.0, 0.0]])).tolist()
        [[0.25, 0.75], [0.0, 0.0]]
    """
    totals = values.sum(-1, keepdim=True)
    return values / torch.where(totals == 0, 1, totals)


def gradient_rows(
    trace: Trace, targets: Tensor, matrix: Callable[[BlockTrace, Tensor], Tensor]
) -> Tensor:
    """Return (B, K, readers, N) rows of the product of ``matrix(block, gradient)`` over blocks."""

    def row(gradients: Sequence[Tensor]) -> Tensor:
        return trace.chain([matrix(*pair) for pair in zip(trace.blocks, gradients, strict=True)])

    return torch.stack([row(trace.gradients(target)) for target in targets.T], dim=1)


@dataclass(kw_only=True)
class Rollout(Explainer):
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
    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_start_block(self.start_block)

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that has the start block and reads its class token."""
        ViT(model, self).start_block(self.start_block)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, 1, h, w) shares of the class token's attention."""
        trace = Trace(ViT(model, self), model.normalize(images), self.start_block)
        matrices = [(block.attention.mean(1) + trace.identity) / 2 for block in trace.blocks]
        return trace.read_out(trace.chain(matrices))[:, None]


@dataclass(kw_only=True)
class GradRollout(Explainer):
    """Rollout of attention A weighted by its gradient G, as in the vit-explain project.

    Each block contributes I + [mean over heads of A ⊙ G]+, with rows scaled to sum to 1. Unlike
    that project's code, this pairs each block with its own gradient and scales rows, not columns.

    Args:
        discard: The share of each block's entries, smallest first, that is set to zero before I is
            added. vit-explain uses 0.9.
    """

    discard: float = 0.0

    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.discard < 1:
            raise InputError(f"discard is {self.discard}. Give a share from 0 up to, but not, 1.")

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token."""
        ViT(model, self)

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
class GenericRelevance(Explainer):
    """Generic attention relevance.

    From "Generic Attention-model Explainability for Interpreting Bi-Modal and Encoder-Decoder
    Transformers". Each block contributes I + the mean over heads of [A ⊙ G]+, where A is its
    attention and G the logit's gradient for A. Nothing is normalised.
    """

    signed = False

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that reads its class token."""
        ViT(model, self)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace = Trace(ViT(model, self), model.normalize(images), gradients=True)

        def matrix(block: BlockTrace, gradient: Tensor) -> Tensor:
            return trace.identity + (block.attention * gradient).relu().mean(1)

        return trace.read_out(gradient_rows(trace, targets, matrix))
