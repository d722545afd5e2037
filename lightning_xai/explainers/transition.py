"""Methods that weight a walk through the attention by gradients integrated along a path."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, check_choice
from lightning_xai.core.explainer import Explainer
from lightning_xai.core.runner import ModelRunner
from lightning_xai.explainers.attention import last_gradients
from lightning_xai.explainers.rollout import check_start_block, gradient_rows, sum_to_one
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import BlockTrace, Trace

# The paper's start blocks, among 12 and counted from 0.
_BIDIRECTIONAL_STARTS = {"head": 3, "token": 6}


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


def weighted_heads(attention: Tensor, gradient: Tensor) -> Tensor:
    """Return (B, heads, N, N) attention A, each head times its share of the mean of |AᵀG|."""
    return sum_to_one((attention.mT @ gradient).abs().mean((2, 3)))[..., None, None] * attention


@dataclass(kw_only=True)
class TransitionAttention(Explainer):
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

    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_start_block(self.start_block)
        _check_steps(self.steps)

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that has the start block and reads its class token."""
        ViT(model, self).start_block(self.start_block)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        vit, inputs = ViT(model, self), model.normalize(images)
        weights = path_weights(
            vit, images, targets, self.steps, self.copies_per_pass(model, images)
        )
        trace = Trace(vit, inputs, vit.start_block(self.start_block, paper=4))
        *earlier, last = (block.attention.mean(1) for block in trace.blocks)
        state = trace.chain([*(trace.identity + attention for attention in earlier), last])
        return trace.read_out(state[:, None] * weights)


@dataclass(kw_only=True)
class BidirectionalAttention(Explainer):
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

    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("weighting", self.weighting, _BIDIRECTIONAL_STARTS)
        check_start_block(self.start_block)
        _check_steps(self.steps)

    def check(self, model: Classifier) -> None:
        """Require a vision transformer that has the start block and reads its class token."""
        vit = ViT(model, self)
        vit.start_block(self.start_block)
        if self.weighting == "token":
            vit.require_linear_values()

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, K, h, w) non-negative maps."""
        vit, inputs = ViT(model, self), model.normalize(images)
        weights = path_weights(
            vit, images, targets, self.steps, self.copies_per_pass(model, images)
        )
        start = vit.start_block(self.start_block, _BIDIRECTIONAL_STARTS[self.weighting])
        trace = Trace(vit, inputs, start, gradients=self.weighting == "head")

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


def _check_steps(steps: int) -> None:
    if not isinstance(steps, int) or steps < 2:
        raise InputError(f"steps is {steps!r}. Give a whole number from 2, for the path's ends.")
