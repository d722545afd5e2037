"""Passes through a vision transformer that keep its attention and states, or replace patches."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_xai.core.calls import CallMode, operation_name
from lightning_xai.models.vit.adapter import ViT, override
from lightning_xai.models.vit.layers import without_bias


class Recording:
    """What modules took and returned. ``record`` is a forward hook."""

    def __init__(self) -> None:
        self.inputs: dict[nn.Module, Tensor] = {}
        self.outputs: dict[nn.Module, Tensor] = {}

    def record(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        """Keep a call's first argument, detached, and its output, with its graph."""
        self.inputs[module] = args[0].detach()
        self.outputs[module] = output


@dataclass(frozen=True)
class BlockTrace:
    """One block's part of a trace. Every tensor is detached."""

    module: Any
    recording: Recording

    @property
    def input(self) -> Tensor:
        """(B, N, D) tokens entering the block."""
        return self.recording.inputs[self.module]

    @property
    def attention(self) -> Tensor:
        """(B, heads, N, N) attention after the softmax. Row i is what token i reads."""
        return self.output_of(self.module.attn.attn_drop)

    @property
    def attention_branch(self) -> Tensor:
        """(B, N, D) that attention adds to the input, after any LayerScale."""
        return self.output_of(self.module.drop_path1)

    @property
    def mlp_branch(self) -> Tensor:
        """(B, N, D) that the MLP adds in turn, after any LayerScale."""
        return self.output_of(self.module.drop_path2)

    @property
    def output(self) -> Tensor:
        """(B, N, D) tokens leaving the block."""
        return self.output_of(self.module)

    def output_of(self, module: nn.Module) -> Tensor:
        """Return what a recorded module returned."""
        return self.recording.outputs[module].detach()

    def projected_values(self) -> Tensor:
        """Return (B, N, D) values after the output projection, less its bias, and LayerScale."""
        block, attention = self.module, self.module.attn
        tokens = block.norm1(self.input)
        if attention.qkv is None:
            values = attention.v_proj(tokens)
        else:
            values = attention.qkv(tokens).chunk(3, dim=-1)[2]
        if getattr(attention, "v_bias", None) is not None:
            values = values + attention.v_bias
        projected = without_bias(attention.proj)(values)
        if hasattr(block, "ls1"):
            return block.ls1(projected)
        return projected if block.gamma_1 is None else projected * block.gamma_1


class Trace:
    """Runs a frozen ViT once and holds what happened. The model is as it was when this returns.

    A *row* is a (B, readers, N) tensor with a number for each token, as seen from each token that
    the head reads.

    Args:
        vit: The network.
        inputs: (B, channels, H, W), normalised.
        start: The first block to keep. Earlier ones run fused and without a graph.
        gradients: Whether to build a graph, from the attention of block ``start`` to the logits.
        every_layer: Whether to record each layer of the kept blocks and of the head.

    Attributes:
        blocks: The blocks from ``start`` on.
        logits: (B, C).
        grid: The patches' (h, w).
    """

    def __init__(
        self,
        vit: ViT,
        inputs: Tensor,
        start: int = 0,
        gradients: bool = False,
        every_layer: bool = False,
    ) -> None:
        self.vit, self._size = vit, inputs.shape[2:]
        vit.fit(self._size)
        self.recording = Recording()
        kept = vit.blocks[start:]
        if every_layer:
            skipped = {module for block in vit.blocks[:start] for module in block.modules()}
            watched = [module for _, module in vit.layers() if module not in skipped]
        else:
            parts = ((b, b.attn.attn_drop, b.drop_path1, b.drop_path2) for b in kept)
            watched = [module for part in parts for module in part]
        with vit.opened(start) as stack, torch.set_grad_enabled(gradients):
            if gradients:
                stack.enter_context(kept[0].attn.attn_drop.register_forward_hook(_start_graph))
            for module in watched:
                stack.enter_context(module.register_forward_hook(self.recording.record))
            self.logits, self.grid = vit.run(inputs)
        self.blocks = [BlockTrace(block, self.recording) for block in kept]

    @property
    def identity(self) -> Tensor:
        """The (N, N) identity matrix."""
        tokens = self.blocks[0].input
        return torch.eye(tokens.shape[1], dtype=tokens.dtype, device=tokens.device)

    def gradients(self, targets: Tensor) -> tuple[Tensor, ...]:
        """Return the gradient of the (B,) targets' logits for each kept block's attention."""
        return self._differentiate(self.logits, targets, self.blocks)

    def early_gradient(self, block: BlockTrace, targets: Tensor) -> Tensor:
        """Return the gradient, for a block's attention, of the logit read just after that block.

        That logit is the head's answer to the mean of all tokens after the final norm.
        """
        tokens = self.vit.network.norm(self.recording.outputs[block.module])
        mean = tokens.mean(1, keepdim=True).expand(-1, self.vit.readers, -1)
        return self._differentiate(self.vit.head(mean), targets, [block])[0]

    def mean_gradient(self, block: BlockTrace, targets: Tensor) -> Tensor:
        """As :meth:`early_gradient`, with the mean taken before the final norm, for any pooling."""
        tokens = self.recording.outputs[block.module]
        mean = self.vit.network.norm(tokens.mean(1, keepdim=True))
        logits = self.vit.head(mean.expand(-1, self.vit.prefix + 1, -1))
        return self._differentiate(logits, targets, [block])[0]

    def row(self, matrices: Tensor) -> Tensor:
        """Return the rows of (..., N, N) matrices that belong to the tokens the head reads."""
        return matrices[..., : self.vit.readers, :]

    def chain(self, matrices: Sequence[Tensor]) -> Tensor:
        """Return the row of a product of (B, N, N) matrices, later ones on the left."""
        row = self.row(matrices[-1])
        for matrix in reversed(matrices[:-1]):
            row = row @ matrix
        return row

    def patches(self, values: Tensor) -> Tensor:
        """Drop the prefix tokens from the last axis."""
        return values[..., self.vit.prefix :]

    def read_out(self, row: Tensor) -> Tensor:
        """Return a row as (B, h, w) maps, averaged over the tokens that the head reads."""
        return self.vit.placed(self.patches(row).mean(-2).unflatten(-1, self.grid), self._size)

    def _differentiate(
        self, logits: Tensor, targets: Tensor, blocks: Sequence[BlockTrace]
    ) -> tuple[Tensor, ...]:
        attention = [self.recording.outputs[block.module.attn.attn_drop] for block in blocks]
        # Images do not interact, so the gradient of their sum is each image's own.
        score = logits.gather(1, targets[:, None]).sum()
        return torch.autograd.grad(score, attention, retain_graph=True)


class PoolTrace(CallMode):
    """Runs the final norm, an attention pooling and the head on one block's (B, N, D) output."""

    def __init__(self, vit: ViT, tokens: Tensor) -> None:
        super().__init__()
        pool = vit.network.attn_pool
        self._attention: Tensor | None = None
        features = vit.network.norm(tokens)
        with ExitStack() as stack, self:
            override(stack, pool, "fused_attn", False)
            self._logits = vit.head(features)

    def handle(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Start the graph at the pooling's softmax, which no module returns."""
        result = func(*args, **kwargs)
        if self._attention is None and operation_name(func) == "softmax":
            result = self._attention = result.detach().requires_grad_()
        return result

    def gradient(self, targets: Tensor) -> Tensor:
        """Return the (B, heads, queries, n) gradient of (B,) targets' logits for the attention."""
        assert self._attention is not None
        score = self._logits.gather(1, targets[:, None]).sum()
        return torch.autograd.grad(score, self._attention, retain_graph=True)[0]


def _start_graph(_module: nn.Module, _args: tuple[Tensor, ...], attention: Tensor) -> Tensor:
    return attention.detach().requires_grad_()


class PatchStates(NamedTuple):
    """One pass through a ViT of L blocks. Class, distillation and register tokens are left out.

    Attributes:
        states: L + 2 tensors of (B, h, w, D): the bare embedding, the input of the first block,
            which has any absolute position added, and the output of each block.
        logits: (B, C).
    """

    states: list[Tensor]
    logits: Tensor


@torch.no_grad()
def patch_states(vit: ViT, images: Tensor) -> PatchStates:
    """Run (B, channels, H, W) images in [0, 1] through the network, without a graph."""
    vit.fit(images.shape[2:])
    states: list[Tensor] = []

    def keep_bare(_module: nn.Module, _args: object, embeddings: Tensor) -> None:
        # The network may add the positions in place.
        states.append(vit.features_last(embeddings).flatten(1, -2).clone())

    def keep(tokens: Tensor) -> None:
        states.append(tokens[:, vit.prefix :])

    with ExitStack() as stack:
        stack.enter_context(vit.embedding.register_forward_hook(keep_bare))
        stack.enter_context(vit.blocks[0].register_forward_pre_hook(lambda _, args: keep(args[0])))
        for block in vit.blocks:
            stack.enter_context(block.register_forward_hook(lambda _, __, output: keep(output)))
        logits, grid = vit.run(vit.model.normalize(images))
    return PatchStates([state.unflatten(1, grid) for state in states], logits)


def masked_logits(vit: ViT, images: Tensor, masks: Tensor, baseline: Tensor) -> Tensor:
    """Return (B, C) logits with each bare patch embedding e replaced by z·e + (1 − z)·b.

    Positions are added afterwards, so the network still knows where a masked patch was.

    Args:
        vit: The network.
        images: (B, channels, H, W) in [0, 1].
        masks: z, as (B, h, w) in [0, 1].
        baseline: b, as (D,).
    """

    def replace(_module: nn.Module, _args: object, embeddings: Tensor) -> Tensor:
        # The embeddings are (B, N, D), or (B, h, w, D) in a network that takes any size.
        features = vit.features_last(embeddings)
        kept = masks.reshape(*features.shape[:-1], 1)
        return vit.as_embedded((kept * features + (1 - kept) * baseline).to(features.dtype))

    vit.fit(images.shape[2:])
    with vit.embedding.register_forward_hook(replace):
        return vit.run(vit.model.normalize(images))[0]
