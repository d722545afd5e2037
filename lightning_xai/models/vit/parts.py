"""How a vision transformer names its parts, so that attention methods can look inside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from torch import Tensor, nn

Pool: TypeAlias = Literal["token", "mean", "token_and_mean"]


@dataclass(frozen=True)
class ViTAttention:
    """Global softmax attention, with scores divided by the square root of a head's width.

    Attributes:
        qkv: The layers that give the queries, the keys and the values, or one layer that gives
            all three, side by side in that order.
        projection: The layer that follows the joined heads.
        heads: The number of heads.
    """

    qkv: nn.Module | Sequence[nn.Module]
    projection: nn.Module
    heads: int


@dataclass(frozen=True)
class ViTBlock:
    """A pre-norm block: U = X + attention(norm1(X)), and then U + mlp(norm2(U)).

    Attributes:
        norm1: The norm before the attention.
        attention: Its layers, or torch's own module.
        norm2: The norm before the MLP.
        mlp: One module, or layers that run in turn. ``libra`` and ``tlrp`` need to see the layers,
            in a list or an ``nn.Sequential``.
        scales: LayerScale's (D,) factors for the two branches, if the block has them.
    """

    norm1: nn.Module
    attention: ViTAttention | nn.MultiheadAttention
    norm2: nn.Module
    mlp: nn.Module | Sequence[nn.Module]
    scales: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True, kw_only=True)
class ViTParts:
    """What a network's ``vit_parts()`` method returns: its own modules, by their roles.

    The network's own code runs up to the first block, so positions, class tokens and registers
    need no description. The tokens that are not patches must come first. From there on, these
    parts are run with explicit attention. A trial compares each block and the logits with the
    network's own, and refuses the network if they differ.

    Attributes:
        patch_embedding: The module that returns a vector for each patch, before positions are
            added.
        blocks: In order. A pre-norm ``nn.TransformerEncoderLayer`` and timm's ``Block`` can be
            given as they are.
        norm: The norm between the last block and the pooling, if there is one.
        pool: What the head reads: the first ``"token"``, the ``"mean"`` of the patches, both side
            by side, or what a module makes of all (B, N, D) tokens.
        head: One module, or layers that run in turn, from there to the logits.
        distillation_head: DeiT's head on the second token. The logits are the two heads' mean.

    Example:
        >>> import torch
        >>> from lightning_xai import Classifier
        >>> from lightning_xai.explainers.attention import LeGrad
        >>> class Small(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.stem, self.head = nn.Conv2d(3, 8, 4, stride=4), nn.Linear(8, 2)
        ...         self.block = nn.TransformerEncoderLayer(8, 2, batch_first=True, norm_first=True)
        ...
        ...     def forward(self, images):
        ...         return self.head(self.block(self.stem(images).flatten(2).mT).mean(1))
        ...
        ...     def vit_parts(self):
        ...         return ViTParts(
        ...             patch_embedding=self.stem, blocks=[self.block], pool="mean", head=self.head
        ...         )
        >>> LeGrad()(Classifier(Small()), torch.rand(1, 3, 8, 12)).values.shape
        torch.Size([1, 1, 2, 3])
    """

    patch_embedding: nn.Module
    blocks: Sequence[ViTBlock | nn.Module]
    norm: nn.Module | None = None
    pool: Pool | nn.Module = "token"
    head: nn.Module | Sequence[nn.Module]
    distillation_head: nn.Module | None = None
