"""Putting a network's named parts together as timm's blocks, which the methods know how to read.

No weight is copied, and the network itself is not changed.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, get_args

import torch
import torch.nn.functional as F
from timm import layers
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from lightning_xai.core.tasks import Task
from lightning_xai.models.vit.layers import Affine, InputRows, PartsError, runs_as
from lightning_xai.models.vit.parts import Pool, ViTAttention, ViTBlock, ViTParts

Module = TypeVar("Module", bound=nn.Module)

_IDLE = (nn.Dropout, nn.Identity, layers.DropPath)
# The logits are what these are given.
_SQUASHES = (nn.Sigmoid, nn.Softmax, nn.LogSoftmax)
_TANH_GELUS = ("GELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")


class AssembledViT(nn.Module):
    """Everything from the first block to the logits, under the names that timm gives it.

    Attributes:
        neck: The layers of the head before its last.
        num_prefix_tokens: Unknown until the trial has found the patches.
    """

    num_prefix_tokens: int

    def __init__(self, parts: ViTParts, task: Task) -> None:
        super().__init__()
        self.parts = parts
        _require_module(parts.patch_embedding)
        self.blocks: Any = nn.Sequential(*map(_block, parts.blocks))
        self.norm = nn.Identity() if parts.norm is None else _require_module(parts.norm)
        if not isinstance(parts.pool, nn.Module) and parts.pool not in get_args(Pool):
            names = ", ".join(map(repr, get_args(Pool)))
            raise PartsError(f"its pool is {parts.pool!r}, and must be {names} or a module")
        self.attn_pool = parts.pool if isinstance(parts.pool, nn.Module) else None
        self.global_pool = parts.pool if self.attn_pool is None else type(parts.pool).__name__
        steps = list(_layers(parts.head))
        if steps and isinstance(steps[-1], _SQUASHES) and task != "regression":
            steps.pop()
        self.neck = nn.Sequential(*steps[:-1])
        self.head = steps[-1] if steps else nn.Identity()
        second = parts.distillation_head
        self.head_dist = None if second is None else Affine(second)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the output for the (B, N, D) tokens that enter the first block."""
        return self.forward_head(self.norm(self.blocks(tokens)))

    def forward_head(self, tokens: Tensor) -> Tensor:
        """Return the output for (B, N, D) tokens that have passed the final norm."""
        if self.attn_pool is not None:
            pooled = self.attn_pool(tokens)
        elif self.global_pool == "token":
            pooled = tokens[:, 0]
        else:
            mean = tokens[:, self.num_prefix_tokens :].mean(1)
            pooled = mean if self.global_pool == "mean" else torch.cat([tokens[:, 0], mean], 1)
        output = self.head(self.neck(pooled))
        return output if self.head_dist is None else (output + self.head_dist(tokens[:, 1])) / 2


def gated_mlp(gate: nn.Module, act: nn.Module, value: nn.Module, output: nn.Module) -> nn.Module:
    """Return SwiGLU over these layers: output(act(gate(x)) · value(x))."""
    members = {"fc1_g": Affine(gate), "fc1_x": Affine(value), "fc2": Affine(output)}
    return _assembled(layers.SwiGLU, "drop1 norm drop2", act=_activation(act), **members)


def attention_pool(
    query: Tensor, attention: nn.MultiheadAttention, norm: nn.Module, mlp: Sequence[nn.Module]
) -> nn.Module:
    """Return SigLIP's pooling: one learned (1, 1, D) query reads the tokens, and an MLP follows."""
    return _assembled(
        layers.AttentionPoolLatent,
        "q_norm k_norm proj_drop",
        latent=query,
        latent_len=1,
        pos_embed=None,
        pool="token",
        q=Affine(InputRows(attention, 0, 1)),
        kv=Affine(InputRows(attention, 1, 3)),
        proj=Affine(attention.out_proj),
        norm=norm,
        mlp=_mlp(mlp),
        **_head_shape(attention.embed_dim, attention.num_heads),
    )


def _assembled(kind: type[Module], identities: str = "", **members: Any) -> Module:
    """Return a module of this kind around existing members. Its constructor would make new ones."""
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    module.training = False
    for name, member in ({name: nn.Identity() for name in identities.split()} | members).items():
        setattr(module, name, member)
    return module


def _require_module(part: object) -> nn.Module:
    if not isinstance(part, nn.Module):
        raise PartsError(f"its parts must be modules, such as nn.GELU(), and one is {part!r}")
    return part


def _block(block: Any) -> nn.Module:
    if runs_as(block, Block):
        # The network's own pass enters its first block, where it must not meet a method's hooks.
        return _assembled(Block, **block._modules)
    if isinstance(block, nn.TransformerEncoderLayer) and block.norm_first:
        functions: dict[Any, Any] = {F.relu: nn.ReLU(), F.gelu: nn.GELU()}
        mlp = [block.linear1, functions.get(block.activation, block.activation), block.linear2]
        block = ViTBlock(block.norm1, block.self_attn, block.norm2, mlp)
    if not isinstance(block, ViTBlock):
        raise PartsError(
            "it needs pre-norm blocks, each a ViTBlock, timm's Block or a TransformerEncoderLayer "
            f"with norm_first, and one is a {type(block).__name__}"
        )
    first, second = (
        nn.Identity()
        if scale is None
        else _assembled(layers.LayerScale, gamma=scale, inplace=False)
        for scale in block.scales or (None, None)
    )
    return _assembled(
        Block,
        "drop_path1 drop_path2",
        norm1=_require_module(block.norm1),
        attn=_attention(block.attention),
        ls1=first,
        norm2=_require_module(block.norm2),
        mlp=_mlp(block.mlp),
        ls2=second,
    )


def _attention(parts: object) -> nn.Module:
    if isinstance(parts, nn.MultiheadAttention):
        parts = ViTAttention(InputRows(parts, 0, 3), parts.out_proj, parts.num_heads)
    if not isinstance(parts, ViTAttention):
        raise PartsError(
            f"a block's attention is a {type(parts).__name__}, and must be a ViTAttention or an "
            "nn.MultiheadAttention"
        )
    projection = Affine(parts.projection)
    qkv = parts.qkv if isinstance(parts.qkv, Sequence) else [parts.qkv]
    if not isinstance(width := projection.in_features, int):
        kind = type(parts.projection).__name__
        raise PartsError(f"an attention's projection is a {kind}, and must be a linear layer")
    return _assembled(
        layers.Attention,
        "q_norm k_norm attn_drop norm proj_drop",
        qkv=Affine(*map(_require_module, qkv)),
        proj=projection,
        gate=None,
        attn_dim=width,
        **_head_shape(width, parts.heads),
    )


def _head_shape(width: int, heads: int) -> dict[str, Any]:
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise PartsError(f"an attention of width {width} cannot have {heads!r} heads")
    size = width // heads
    return {"num_heads": heads, "head_dim": size, "scale": size**-0.5, "fused_attn": True}


def _mlp(given: nn.Module | Sequence[nn.Module]) -> nn.Module:
    match list(_layers(given)):
        case [Affine() as first, act, Affine() as second]:
            return _assembled(layers.Mlp, "drop1 norm drop2", fc1=first, act=act, fc2=second)
        case [only]:
            return only
        case steps:
            return nn.Sequential(*steps)


def _layers(given: Any) -> Iterator[nn.Module]:
    """Yield the layers that do something in eval mode, in the forms that have rules."""
    if isinstance(given, list | tuple | nn.ModuleList) or runs_as(given, nn.Sequential):
        for part in given:
            yield from _layers(part)
    elif runs_as(_require_module(given), layers.Mlp):
        yield from _layers([given.fc1, given.act, given.norm, given.fc2])
    elif hasattr(given, "in_features") and hasattr(given, "weight"):
        yield Affine(given)
    elif not runs_as(given, *_IDLE):
        yield _activation(given)


def _activation(module: nn.Module) -> nn.Module:
    """Return torch's or timm's form of an activation of transformers, and any other as it is."""
    name = type(module).__name__ if type(module).__module__ == "transformers.activations" else ""
    if name == "GELUActivation" or name in _TANH_GELUS:
        return nn.GELU("tanh" if name in _TANH_GELUS else "none")
    if name == "QuickGELUActivation":
        return layers.activations.QuickGELU()
    return nn.SiLU() if name == "SiLUActivation" else module
