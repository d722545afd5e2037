"""Translating the ViT and DINOv2 of transformers into timm's VisionTransformer."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from lightning_xai.models.loading.building import CLASS_AND_MEAN, as_size

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # By Pillow's numbers.
_SQUASHED = ("vit", "swin", "swinv2", "beit", "deit", "siglip")
# Their saved settings say all that they do. Any other processor has to be run.
_PLAIN_PROCESSORS = ("", "ViT", "Bit", "DeiT", "Beit", "CLIP", "Siglip", "ConvNext")
_OTHER_STEPS = ("do_flip_channel_order", "include_top", "rescale_offset", "do_pad")
_RENAMES = (
    (r"^(vit|dinov2)\.", ""),
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.(intermediate\.dense|mlp\.weights_in)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out)\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
)
# Classification reads none of these.
_UNUSED = ("pooler.", "embeddings.mask_token", "decoder.")


def obstacle(config: Mapping[str, Any], processor: Mapping[str, Any]) -> str | None:
    """Return what keeps a model from becoming a timm ViT, if anything does."""
    if (kind := config.get("model_type")) not in ("vit", "dinov2"):
        return f"is a model of type {kind!r}"
    if (activation := config.get("hidden_act", "gelu")) not in _ACTIVATIONS:
        return f"has the activation {activation!r}"
    if (channels := config.get("num_channels", 3)) != 3:
        return f"takes {channels}-channel images"
    if (family := processor_family(processor)) not in _PLAIN_PROCESSORS:
        return f"has the image processor of {family}"
    if step := next(filter(processor.get, _OTHER_STEPS), None):
        return f"has an image processor with {step}"
    return None


def processor_family(processor: Mapping[str, Any]) -> str:
    """Return whose processor these settings are for, or "" if they do not say.

    Example:
        >>> processor_family({"feature_extractor_type": "ConvNextFeatureExtractor"})
        'ConvNext'
    """
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(kind))


def crop_fraction(crop: int, resized: int) -> float:
    """Return the fraction from which timm finds the resized side again, to the pixel."""
    fraction = min(1.0, crop / resized)
    return math.nextafter(fraction, 0) if crop / fraction < resized else fraction


def convert_config(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the timm architecture and options that compute what this config.json describes."""
    kind, activation = config["model_type"], config.get("hidden_act", "gelu")
    width = config.get("hidden_size", 768)
    options = {
        "patch_size": config.get("patch_size", 16 if kind == "vit" else 14),
        "embed_dim": width,
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS[activation],
        "layer_norm_eps": config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
    }
    if kind == "vit":
        architecture, hidden = "vit_base_patch16_224", config.get("intermediate_size", 3072)
    else:
        architecture, hidden = "vit_base_patch14_dinov2", int(width * config.get("mlp_ratio", 4))
        options["init_values"] = config.get("layerscale_value", 1.0)
        if "Dinov2ForImageClassification" in (config.get("architectures") or ()):
            options["global_pool"] = CLASS_AND_MEAN
        if config.get("use_swiglu_ffn"):
            architecture, hidden = "vit_giant_patch14_dinov2", (hidden * 2 // 3 + 7) // 8 * 16
            options["act_layer"] = "silu"
    # timm rounds width × ratio down, which must not lose a unit.
    exact = int(width * (hidden / width)) == hidden
    return architecture, options | {"mlp_ratio": (hidden if exact else hidden + 0.5) / width}


def convert_preprocessing(
    config: Mapping[str, Any], processor: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a ``pretrained_cfg``'s preprocessing, from config.json and its preprocessor's."""
    is_vit = config.get("model_type") == "vit"
    mean, std = (0.5, 0.5) if is_vit else (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    mean, std = processor.get("image_mean", mean), processor.get("image_std", std)
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    # The processor starts from pixels in [0, 255].
    rescales = processor.get("do_rescale", True)
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if rescales else 1)

    def per_channel(values: Any) -> list[float]:
        return [v / scale for v in (values if isinstance(values, list | tuple) else [values] * 3)]

    trained = _sides(config.get("image_size") or 224)
    size = processor.get("size") or trained
    # A bare number is both sides to a ViT's processor, and the short side to DINOv2's.
    bare = config.get("model_type") in _SQUASHED
    squashes = not size.get("shortest_edge") if isinstance(size, dict) else bare
    resize = _sides(size)
    crops = processor.get("do_center_crop", not is_vit) and processor.get("crop_size")
    crop = _sides(crops) if crops else resize
    if processor.get("crop_pct") and not crops:
        # ConvNeXt's processor, which ResNets share, takes large images whole.
        squashes = min(crop) >= 384
        resize = crop if squashes else as_size(int(min(crop) / processor["crop_pct"]))
    return {
        "mean": per_channel(mean),
        "std": per_channel(std),
        "input_size": (3, *(trained if is_vit else crop)),
        "crop_pct": crop_fraction(min(crop), min(resize)),
        "crop_mode": "squash" if squashes else "center",
        "interpolation": _FILTERS[processor.get("resample", 2 if is_vit else 3)],
    }


def convert_labels(config: Mapping[str, Any]) -> list[str] | None:
    """Return the class names, unless they are the placeholders that transformers fills in."""
    labels = config.get("id2label") or {}
    names = [str(labels[key]) for key in sorted(labels, key=int)]
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def convert_weights(
    weights: Mapping[str, Tensor], config: Mapping[str, Any], size: tuple[int, int]
) -> dict[str, Tensor]:
    """Return the weights under timm's names, with positions for images of this size."""
    state = {}
    for key, value in weights.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(_UNUSED):
            state[key] = value
    for key in [key for key in state if ".attn.query." in key]:
        parts = [key.replace("query", part) for part in ("query", "key", "value")]
        if all(part in state for part in parts):
            state[key.replace("query", "qkv")] = torch.cat([state.pop(part) for part in parts])
    patch = state.get("patch_embed.proj.weight")
    if patch is not None and "pos_embed" in state:
        old, new = (
            (height // patch.shape[2], width // patch.shape[3])
            for height, width in (_sides(config.get("image_size", 224)), size)
        )
        if old != new and state["pos_embed"].shape[1] == 1 + math.prod(old):
            # transformers does not antialias, and doing so would give other logits.
            positions = state["pos_embed"].float()
            state["pos_embed"] = resample_abs_pos_embed(positions, [*new], [*old], antialias=False)
    return state


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return as_size(size)
