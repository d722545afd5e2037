"""Naming the parts of the vision transformers of torchvision, transformers and timm.

These are guesses from classes and attribute names. The trial decides whether they are right.
"""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models import VisionTransformer as TorchvisionViT

from lightning_xai.models.loading.zero_shot import ZeroShot
from lightning_xai.models.vit.assembly import attention_pool, gated_mlp
from lightning_xai.models.vit.layers import PartsError, UnitLength, runs_as
from lightning_xai.models.vit.parts import Pool, ViTAttention, ViTBlock, ViTParts

# What each family's image classifier reads.
_POOLS: dict[str, Pool] = {
    "ViT": "token",
    "DeiT": "token",
    "Dinov2": "token_and_mean",
    "Dinov2WithRegisters": "token_and_mean",
    "Siglip": "mean",
    "CLIP": "mean",
}
_TOWERS = (
    *("ViTModel", "DeiTModel", "Dinov2Model", "Dinov2WithRegistersModel"),
    *("SiglipVisionModel", "CLIPVisionModel", "SiglipVisionTransformer", "CLIPVisionTransformer"),
)


def find_parts(network: nn.Module) -> ViTParts | None:
    """Return the parts of the first vision transformer in a network, if it holds one.

    The layers that a wrapper holds after it are taken to continue its head.
    """
    if (parts := _own_parts(network)) is not None:
        return parts
    children = list(network.children())
    for index, child in enumerate(children):
        if (parts := find_parts(child)) is not None:
            later = children[index + 1 :]
            if any(True for module in later for _ in module.parameters()):
                return _followed_by(parts, *later)
            return parts
    return None


def _followed_by(parts: ViTParts, *layers: nn.Module) -> ViTParts:
    head = [parts.head] if isinstance(parts.head, nn.Module) else parts.head
    return replace(parts, head=[*head, *layers])


def _own_parts(network: Any) -> ViTParts | None:
    if hasattr(network, "vit_parts"):
        if not isinstance(parts := network.vit_parts(), ViTParts):
            raise PartsError(f"its vit_parts() returns a {type(parts).__name__}, not a ViTParts")
        return parts
    try:
        return _library_parts(network)
    except AttributeError as error:
        raise PartsError(
            f"it lacks a part that its class usually has ({error}). Name its parts in a "
            "vit_parts() method"
        ) from error


def _library_parts(network: Any) -> ViTParts | None:
    if runs_as(network, VisionTransformer, VisionTransformerDistilled):
        return _timm(network)
    if isinstance(network, TorchvisionViT):
        return _torchvision(network)
    if isinstance(network, ZeroShot) and (tower := find_parts(network.vision_model)):
        return _followed_by(tower, network.projection, UnitLength(), network.head.linear)
    for name in _transformers_classes(network):
        family, _, task = name.partition("ForImageClassification")
        if name in _TOWERS:
            return _tower(network)
        if family in _POOLS and (tower := find_parts(next(network.children()))):
            if task == "WithTeacher":
                second = network.distillation_classifier
                return replace(tower, head=network.cls_classifier, distillation_head=second)
            # CLIP's final norm sees only the class token, which this head does not read.
            norm = None if family == "CLIP" else tower.norm
            return replace(tower, norm=norm, pool=_POOLS[family], head=network.classifier)
    return None


def _timm(network: Any) -> ViTParts:
    pool: Any = "mean" if network.global_pool == "avg" else network.global_pool
    return ViTParts(
        patch_embedding=network.patch_embed,
        blocks=network.blocks,
        norm=network.norm,
        # A backbone that returns all its tokens is nearly always read at the first.
        pool=network.attn_pool or pool or "token",
        head=[network.fc_norm, network.head],
        distillation_head=getattr(network, "head_dist", None),
    )


def _torchvision(network: Any) -> ViTParts:
    return ViTParts(
        patch_embedding=network.conv_proj,
        blocks=[ViTBlock(b.ln_1, b.self_attention, b.ln_2, b.mlp) for b in network.encoder.layers],
        norm=network.encoder.ln,
        head=network.heads,
    )


def _transformers_classes(network: nn.Module) -> Iterator[str]:
    for kind in type(network).__mro__:
        if kind.__module__.startswith("transformers.models."):
            yield kind.__name__


def _tower(network: Any) -> ViTParts:
    """Return a backbone with its usual pooling and no head."""
    heads = network.config.num_attention_heads
    tower = getattr(network, "vision_model", network)
    pool: Pool | nn.Module = "token"
    if (pooler := getattr(tower, "head", None)) is not None:
        pool = attention_pool(pooler.probe, pooler.attention, pooler.layernorm, _mlp(pooler))
    return ViTParts(
        patch_embedding=_member(tower.embeddings, "patch_embeddings patch_embedding"),
        blocks=[
            _block(one, heads) for one in _member(tower, "layers encoder.layers encoder.layer")
        ],
        norm=_member(tower, "layernorm post_layernorm"),
        pool=pool,
        head=[],
    )


def _block(block: Any, heads: int) -> ViTBlock:
    attention = _member(block, "attention self_attn")
    qkv = [
        _member(attention, f"{one[0]}_proj attention.{one}") for one in ("query", "key", "value")
    ]
    scaled = hasattr(block, "layer_scale1")
    return ViTBlock(
        _member(block, "layernorm_before norm1 layer_norm1"),
        ViTAttention(qkv, _member(attention, "o_proj out_proj output.dense"), heads),
        _member(block, "layernorm_after norm2 layer_norm2"),
        _mlp(block),
        (block.layer_scale1.lambda1, block.layer_scale2.lambda1) if scaled else None,
    )


def _mlp(block: Any) -> list[nn.Module]:
    mlp: Any = getattr(block, "mlp", None)
    if hasattr(mlp, "gate_proj"):
        return [gated_mlp(mlp.gate_proj, mlp.act_fn, mlp.up_proj, mlp.down_proj)]
    if mlp is None:
        return [
            block.intermediate.dense,
            block.intermediate.intermediate_act_fn,
            block.output.dense,
        ]
    if hasattr(mlp, "fc1"):
        return [mlp.fc1, _member(mlp, "activation_fn activation"), mlp.fc2]
    return [mlp]


def _member(module: nn.Module, paths: str) -> Any:
    """Return the first of these attributes. Families, and releases of transformers, differ."""
    for path in paths.split():
        try:
            return attrgetter(path)(module)
        except AttributeError:
            continue
    raise PartsError(f"its {type(module).__name__} has none of {', '.join(paths.split())}")
