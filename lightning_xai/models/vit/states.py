"""What a vision transformer holds for each patch, and what it says when patches are replaced."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_xai.models.vit.adapter import ViT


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
    """Run (B, 3, H, W) images in [0, 1] through the network, without a graph."""
    states: list[Tensor] = []

    def keep_bare(_module: nn.Module, _args: object, embeddings: Tensor) -> None:
        states.append(embeddings.flatten(1, -2))

    def keep(tokens: Tensor) -> None:
        states.append(tokens[:, vit.prefix :])

    with ExitStack() as stack:
        stack.enter_context(vit.network.patch_embed.register_forward_hook(keep_bare))
        stack.enter_context(vit.blocks[0].register_forward_pre_hook(lambda _, args: keep(args[0])))
        for block in vit.blocks:
            stack.enter_context(block.register_forward_hook(lambda _, __, output: keep(output)))
        logits, grid = vit.run(vit.model.normalize(images))
    return PatchStates([state.unflatten(1, grid) for state in states], logits)


@torch.no_grad()
def blank_embedding(vit: ViT) -> Tensor:
    """Return the (D,) bare embedding of a patch in the colour of the model's mean."""
    embedding = vit.network.patch_embed
    size = embedding.img_size or embedding.patch_size
    inputs = torch.zeros(1, 3, *size, dtype=vit.model.dtype, device=vit.model.device)
    return embedding(inputs).flatten(0, -2).mean(0)


def masked_logits(vit: ViT, images: Tensor, masks: Tensor, baseline: Tensor) -> Tensor:
    """Return (B, C) logits with each bare patch embedding e replaced by z·e + (1 − z)·b.

    Positions are added afterwards, so the network still knows where a masked patch was.

    Args:
        vit: The network.
        images: (B, 3, H, W) in [0, 1].
        masks: z, as (B, h, w) in [0, 1].
        baseline: b, as (D,).
    """

    def replace(_module: nn.Module, _args: object, embeddings: Tensor) -> Tensor:
        # The embeddings are (B, N, D), or (B, h, w, D) in a network that takes any size.
        kept = masks.reshape(*embeddings.shape[:-1], 1)
        return (kept * embeddings + (1 - kept) * baseline).to(embeddings.dtype)

    with vit.network.patch_embed.register_forward_hook(replace):
        return vit.run(vit.model.normalize(images))[0]
