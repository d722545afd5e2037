"""The relevance rules of "Transformer Interpretability Beyond Attention Visualization"."""

from collections.abc import Iterator
from typing import Any

import torch
from timm import layers
from torch import Tensor, nn

from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.layers import GATED_MLPS, LINEARS, UnitLength, runs_as
from lightning_xai.models.vit.trace import BlockTrace, Recording, Trace

_STABILISER = 1e-9


def require_relevance_rules(vit: ViT) -> None:
    """Refuse a network through which :func:`propagate` cannot pass relevance."""
    vit.require_absolute_positions()
    vit.require_known_layers()
    # The rules name these layers, and step over all others as if they mixed no features.
    mixing = [*_heads(vit), *(layer for layer in _neck(vit) if isinstance(layer, LINEARS))]
    for block in vit.blocks:
        if not runs_as(block.mlp, layers.Mlp, *GATED_MLPS):
            vit.refuse(f"it has no rule for an MLP that is a {type(block.mlp).__name__}")
        mixing += [block.attn.qkv, block.attn.proj, *_mlp_inputs(block.mlp), block.mlp.fc2]
    for name, module in vit.layers():
        if (module in mixing) != isinstance(module, LINEARS):
            vit.refuse(f"it has no rule for a {type(module).__name__} as {name}")


def propagate(trace: Trace, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pass a relevance of 1 on each image's target back through a trace of every layer.

    Args:
        trace: The forward pass.
        targets: (B,), or (K, B) for several at once, which share the rules' denominators.

    Yields:
        From the last block to the first, the (B, heads, N, N) relevance of its attention and the
        (B, N, D) relevance of its input, which sums to 1 for each image; both after any K.
    """
    relevance = _through_head(trace, targets)
    for block in reversed(trace.blocks):
        middle = block.input + block.attention_branch
        skip, branch = _through_sum(middle, block.mlp_branch, relevance)
        relevance = skip + _through_mlp(block, branch)
        skip, branch = _through_sum(block.input, block.attention_branch, relevance)
        attention, branch = _through_attention(block, branch)
        relevance = skip + branch
        yield attention, relevance


def _heads(vit: ViT) -> list[Any]:
    return [getattr(vit.network, name) for name in ("head", "head_dist")[: vit.readers]]


def _neck(vit: ViT) -> list[Any]:
    return list(getattr(vit.network, "neck", ()))


def _mlp_inputs(mlp: Any) -> list[nn.Linear]:
    return [mlp.fc1_g, mlp.fc1_x] if isinstance(mlp, layers.SwiGLU) else [mlp.fc1]


def _through_head(trace: Trace, targets: Tensor) -> Tensor:
    """Treat the heads as one linear layer on the tokens that they read."""
    heads, neck = _heads(trace.vit), _neck(trace.vit)
    weights = [trace.vit.model.as_logits(head.weight.T).T[targets] for head in heads]
    # At a fixed length, CLIP's projection and its cosines are one linear layer too.
    while neck and isinstance(neck[-1], (*LINEARS, UnitLength)):
        if isinstance(layer := neck.pop(), LINEARS):
            heads[0], weights[0] = layer, weights[0] @ layer.weight
    features = torch.stack([trace.recording.inputs[head] for head in heads], dim=1)
    shares = (features * torch.stack(weights, dim=-2)).relu()
    relevance = shares.new_zeros(*targets.shape, *trace.blocks[-1].output.shape[1:])
    shares = _divide(shares, shares.sum((-2, -1), keepdim=True))
    for layer in reversed(neck):
        if isinstance(layer, LINEARS):
            shares = _through_linear(trace.recording, layer, shares[..., 0, :])[..., None, :]
    relevance[..., : len(heads), :] = shares
    return relevance


def _through_mlp(block: BlockTrace, relevance: Tensor) -> Tensor:
    mlp = block.module.mlp
    relevance = _through_linear(block.recording, mlp.fc2, relevance)
    # On an elementwise product, the product rule gives half to each factor.
    if isinstance(mlp, layers.SwiGLU):
        half = relevance / 2
        gate, value = (_through_linear(block.recording, part, half) for part in _mlp_inputs(mlp))
        return gate + value
    if isinstance(mlp, layers.GluMlp):
        relevance = torch.cat([relevance, relevance], dim=-1) / 2
    return _through_linear(block.recording, mlp.fc1, relevance)


def _through_attention(block: BlockTrace, relevance: Tensor) -> tuple[Tensor, Tensor]:
    layer = block.module.attn

    def by_head(tokens: Tensor) -> Tensor:
        return tokens.unflatten(-1, (layer.num_heads, -1)).transpose(-3, -2)

    queries, keys = block.output_of(layer.q_norm), block.output_of(layer.k_norm)
    values = by_head(block.output_of(layer.qkv).chunk(3, dim=-1)[2])
    mixed = by_head(_through_linear(block.recording, layer.proj, relevance))
    of_attention, of_values = _through_product(block.attention, values, mixed)
    of_queries, of_keys = _through_product(queries, keys.mT, of_attention)
    parts = [part.transpose(-3, -2).flatten(-2) for part in (of_queries, of_keys.mT, of_values)]
    return of_attention, _through_linear(block.recording, layer.qkv, torch.cat(parts, dim=-1))


def _through_linear(recording: Recording, layer: Any, relevance: Tensor) -> Tensor:
    """Share each output's relevance among its positive contributions, ignoring the bias."""
    inputs = recording.inputs[layer]
    above, below = inputs.clamp(min=0), inputs.clamp(max=0)
    positive, negative = layer.weight.clamp(min=0), layer.weight.clamp(max=0)
    ratio = _divide(relevance, above @ positive.T + below @ negative.T)
    return above * (ratio @ positive) + below * (ratio @ negative)


def _through_product(left: Tensor, right: Tensor, relevance: Tensor) -> tuple[Tensor, Tensor]:
    ratio = _divide(relevance, left @ right) / 2
    return left * (ratio @ right.mT), right * (left.mT @ ratio)


def _through_sum(skip: Tensor, branch: Tensor, relevance: Tensor) -> tuple[Tensor, Tensor]:
    """Share by contribution, then rescale so that both totals are positive shares of the whole."""

    def total(values: Tensor) -> Tensor:
        return values.sum((-2, -1), keepdim=True)

    ratio = _divide(relevance, skip + branch)
    parts = skip * ratio, branch * ratio
    unit = _divide(total(relevance), total(parts[0]).abs() + total(parts[1]).abs())
    first, second = (part * _divide(unit * total(part).abs(), total(part)) for part in parts)
    return first, second


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    # The stabiliser takes the denominator's sign, so that it cannot make one zero.
    stable = denominator + _STABILISER * denominator.sign()
    return torch.where(denominator == 0, 0, numerator / stable)
