"""Methods built on the gradient of the attention in a vision transformer's last blocks."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.core.runner import ModelRunner
from lightning_xai.explainers.rollout import AttentionExplainer, gradient_rows, weighted_heads
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import BlockTrace, PoolTrace, Trace

# The paper's start blocks, among 12 and counted from 0.
_BIDIRECTIONAL_STARTS = {"head": 3, "token": 6}


def last_gradients(vit: ViT, inputs: Tensor, targets: Tensor) -> tuple[Trace, Tensor]:
    """Return a trace of the last block, and its (B, K, heads, readers, N) attention gradients."""
    trace = Trace(vit, inputs, vit.depth - 1, gradients=True)
    rows = [trace.row(trace.gradients(target)[0]).clone() for target in targets.T]
    return trace, torch.stack(rows, dim=1)


@dataclass(kw_only=True)
class AttentionGradient(AttentionExplainer):
    """The logit's gradient for the class token's last attention: the heads' mean, clipped at 0."""

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace, gradients = last_gradients(ViT(model, self), model.normalize(images), targets)
        return trace.read_out(gradients.mean(2).relu())


@dataclass(kw_only=True)
class AttentionGradCAM(AttentionExplainer):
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

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        trace, gradients = last_gradients(ViT(model, self), model.normalize(images), targets)
        weights = trace.patches(gradients).mean(-1, keepdim=True) if self.pooled else gradients
        attention = trace.row(trace.blocks[-1].attention)[:, None]
        return trace.read_out((weights * attention).mean(2).relu())


@dataclass(kw_only=True)
class LeGrad(AttentionExplainer):
    """LeGrad, which needs no class token.

    From "LeGrad: An Explainability Method for Vision Transformers via Feature Formation
    Sensitivity". The mean of a block's output tokens goes through the final norm and the head.
    That logit's gradient for the block's attention is clipped at 0, and averaged over the heads,
    the queries and the blocks. It is not multiplied by the attention.

    A network that pools by attention, as SigLIP does, runs its final norm, its pooling and its
    head on each block's tokens instead, and the gradient is that for the pooling's attention. The
    authors' code for SigLIP also blanks the patches that an empty prompt marks. This does not, and
    it does not stretch the map to [0, 1].

    Args:
        start_block: The first block that counts, from 0. By default the last two count.

    Example:
        >>> from timm.models import VisionTransformer
        >>> network = VisionTransformer((16, 24), 8, global_pool="map", embed_dim=8, num_heads=2)
        >>> LeGrad()(Classifier(network), torch.rand(1, 3, 16, 24)).values.shape
        torch.Size([1, 1, 2, 3])
    """

    start_block: int | None = None

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that has the start block, and a known pooling."""
        vit = ViT(model, self, class_token=False)
        vit.start_block(self.start_block)
        vit.pools_by_attention()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        vit = ViT(model, self, class_token=False)
        start = max(vit.depth - 2, 0) if self.start_block is None else self.start_block
        pooled = vit.pools_by_attention()
        trace = Trace(vit, model.normalize(images), start, gradients=not pooled)
        # The pooling may read the patches alone, and they come last.
        patches = slice(-math.prod(trace.grid), None)

        def scores(block: BlockTrace) -> Tensor:
            pool = PoolTrace(vit, block.output) if pooled else None
            gradient = pool.gradient if pool else partial(trace.mean_gradient, block)
            return torch.stack([gradient(t).relu().mean((1, 2))[:, patches] for t in targets.T], 1)

        maps = torch.stack([scores(block) for block in trace.blocks]).mean(0)
        return vit.placed(maps.unflatten(-1, trace.grid), images.shape[2:])


def path_weights(vit: ViT, images: Tensor, targets: Tensor, steps: int, per_pass: int) -> Tensor:
    """Return the (B, K, readers, N) weight W of both methods.

    W is the last attention's gradient, averaged over ``steps`` evenly spaced multiples of the
    normalised inputs from 0 to 1 inclusive, clipped at 0, and then averaged over heads. A pass
    holds ``per_pass`` of those multiples of each image.
    """

    def integrate() -> Tensor:
        inputs = vit.model.normalize(images)
        scales = torch.linspace(0, 1, steps, dtype=inputs.dtype, device=inputs.device)
        total = inputs.new_zeros(())
        for chunk in scales.split(per_pass):
            scaled = (chunk.view(-1, 1, 1, 1, 1) * inputs).flatten(0, 1)
            gradients = last_gradients(vit, scaled, targets.repeat(len(chunk), 1))[1]
            total = total + gradients.unflatten(0, (len(chunk), -1)).sum(0)
        return (total / steps).relu().mean(2)

    return ModelRunner.of(vit.model).cached((path_weights, steps), [images, targets], integrate)


@dataclass(kw_only=True)
class TransitionAttention(AttentionExplainer):
    """Transition attention maps (T-attn).

    From "Explaining Information Flow Inside Vision Transformers Using Markov Chain". The state v
    starts as the class token's attention in the last block, averaged over heads, and each earlier
    block adds v·Ā. The map is v times :func:`path_weights`, which alone depends on the class.

    Args:
        start_block: The earliest block of the walk, counted from 0. By default a third of the
            depth, rounded down, which is the paper's 4 of 12.
        steps: The number of points on the path, both ends included.
    """

    start_block: int | None = None
    steps: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("steps", self.steps, 2)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        vit, per_pass = ViT(model, self), self.copies_per_pass(model, images)
        weights = path_weights(vit, images, targets, self.steps, per_pass)
        trace = Trace(vit, model.normalize(images), vit.start_block(self.start_block, paper=4))
        *earlier, last = (block.attention.mean(1) for block in trace.blocks)
        state = trace.chain([*(trace.identity + attention for attention in earlier), last])
        return trace.read_out(state[:, None] * weights)


@dataclass(kw_only=True)
class BidirectionalAttention(AttentionExplainer):
    """Bidirectional attention (Bi-attn).

    From "Beyond Intuition: Rethinking Token Attributions inside Transformers". Each block
    contributes I plus a reweighted attention. The map is the class token's row of the product
    times :func:`path_weights`.

    Args:
        weighting: ``"head"`` sums :func:`weighted_heads`. ``"token"`` takes the heads' mean and
            scales each token's column by the length of its projected value, LayerScale included,
            over its length at the block's input.
        start_block: The first block in the product, counted from 0. By default a quarter of the
            depth for ``"head"`` and half for ``"token"``, rounded down: the paper's 3 and 6 of 12.
        steps: The number of points on the path, both ends included.
    """

    weighting: Literal["head", "token"] = "head"
    start_block: int | None = None
    steps: int = 20

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("weighting", self.weighting, _BIDIRECTIONAL_STARTS)
        check_int("steps", self.steps, 2)

    def check(self, model: Classifier) -> None:
        """Weighting by token also requires values that are linear in the tokens."""
        super().check(model)
        if self.weighting == "token":
            ViT(model, self).require_linear_values()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        vit, per_pass = ViT(model, self), self.copies_per_pass(model, images)
        weights = path_weights(vit, images, targets, self.steps, per_pass)
        start = vit.start_block(self.start_block, _BIDIRECTIONAL_STARTS[self.weighting])
        trace = Trace(vit, model.normalize(images), start, gradients=self.weighting == "head")

        def by_head(block: BlockTrace, gradient: Tensor) -> Tensor:
            return trace.identity + weighted_heads(block.attention, gradient).sum(1)

        def by_token(block: BlockTrace) -> Tensor:
            lengths = block.projected_values().norm(dim=-1) / block.input.norm(dim=-1)
            return trace.identity + block.attention.mean(1) * lengths[:, None]

        if self.weighting == "head":
            rows = gradient_rows(trace, targets, by_head)
        else:
            rows = trace.chain([by_token(block) for block in trace.blocks])[:, None]
        return trace.read_out(rows * weights)
