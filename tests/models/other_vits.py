"""Tiny vision transformers of other libraries, most of them with the weights of one of timm's."""

import re

import torch
import torchvision
import transformers
from timm.layers import SwiGLU
from timm.models.deit import VisionTransformerDistilled
from torch import nn

from lightning_xai.core import Classifier
from lightning_xai.models.loading.building import CLASS_AND_MEAN, ClassAndMeanPool
from lightning_xai.models.loading.zero_shot import ZeroShot
from lightning_xai.models.vit import ViTAttention, ViTBlock, ViTParts
from tests.models.tiny_vits import pictures, tiny_vit

SIZE = (12, 12)
SHAPE = {
    "image_size": 12,
    "patch_size": 4,
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "layer_norm_eps": 1e-6,
}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 8, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}

# From the other libraries' names to timm's. The first that matches is used.
_BLOCK_NAMES = {
    r"ln_1|layernorm_before|layer_norm1|norm1": "norm1",
    r"ln_2|layernorm_after|layer_norm2|norm2": "norm2",
    r"\w+\.(out_proj|o_proj|output\.dense)|proj": "attn.proj",
    r"mlp\.(0|fc1)|intermediate\.dense|linear1": "mlp.fc1",
    r"mlp\.(3|fc2|down_proj)|output\.dense|linear2": "mlp.fc2",
    r"mlp\.gate_proj": "mlp.fc1_g",
    r"mlp\.up_proj": "mlp.fc1_x",
    r"qkv": "attn.qkv",
}
_OTHER_NAMES = {
    r"conv_proj|.*patch_embeddings\.projection|.*patch_embedding|stem": "patch_embed.proj",
    r".*head\.attention\.out_proj": "attn_pool.proj",
    r".*head\.layernorm": "attn_pool.norm",
    r".*head\.mlp\.fc1": "attn_pool.mlp.fc1",
    r".*head\.mlp\.fc2": "attn_pool.mlp.fc2",
    r".*pre_layrnorm": "norm_pre",
    r"encoder\.ln|.*layernorm|norm": "norm",
    r"distillation_classifier": "head_dist",
    r"heads\.head|.*classifier|head|head\.linear": "head",
}
_TOKENS = {
    r".*(cls_token|class_token|class_embedding)": "cls_token",
    r".*distillation_token": "dist_token",
    r".*register_tokens": "reg_token",
    r".*(pos_embedding|position_embeddings|position_embedding\.weight|positions)": "pos_embed",
    r".*head\.probe": "attn_pool.latent",
}


def _timm_weight(name, state):
    def renamed(text, names):
        return next((new for old, new in names.items() if re.fullmatch(old, text)), None)

    owner, _, kind = name.rpartition(".")
    if token := renamed(name, _TOKENS):
        return state[token]
    if block := re.fullmatch(r".*(?:layers?\.|layer_|blocks\.)(\d+)\.(.+)", owner):
        at, part = f"blocks.{block[1]}", block[2]
        if kind.startswith("in_proj"):
            return state[f"{at}.attn.qkv.{kind.removeprefix('in_proj_')}"]
        if third := re.fullmatch(r".*\.(?:([qkv])_proj|(q)uery|(k)ey|(v)alue)", part):
            return state[f"{at}.attn.qkv.{kind}"].chunk(3)["qkv".index(third[third.lastindex])]
        if kind == "lambda1":
            return state[f"{at}.ls{part[-1]}.gamma"]
        return state[f"{at}.{renamed(part, _BLOCK_NAMES)}.{kind}"]
    if kind.startswith("in_proj"):
        kind = kind.removeprefix("in_proj_")
        return torch.cat([state[f"attn_pool.q.{kind}"], state[f"attn_pool.kv.{kind}"]])
    return None if kind == "mask_token" else state[f"{renamed(owner, _OTHER_NAMES)}.{kind}"]


def classifier(network, size=SIZE, **options):
    model = Classifier(network, (0.4, 0.5, 0.6), (0.2, 0.3, 0.25), size, **options)
    return model.double().eval()


def with_weights_of(twin, network):
    """Return timm's model and the other, which is known to give the same logits."""
    state, model = twin.network.state_dict(), classifier(network)
    for name, parameter in network.named_parameters():
        if (weight := _timm_weight(name, state)) is not None:
            parameter.data = weight.reshape(parameter.shape).clone()
    torch.testing.assert_close(model(pictures(2, SIZE)), twin(pictures(2, SIZE)), rtol=0, atol=1e-5)
    return twin, model


def timm_vit(**settings):
    return tiny_vit(img_size=SIZE, **settings)


def scrambled(network):
    """Give a network weights under which its attention is far from uniform."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in network.named_parameters():
        noise = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.data = noise + (parameter.ndim == 1 and "bias" not in name)
    return network


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(16, 1e-6), nn.LayerNorm(16, 1e-6)
        self.qkv, self.proj = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 16))

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, 2, 8)).unbind(2)
        weights = (torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5).softmax(3)
        x = x + self.proj(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))
        return x + self.mlp(self.norm2(x))


class HandWritten(nn.Module):
    def __init__(self, block=Attention, channels=3, classes=5):
        super().__init__()
        self.stem = nn.Conv2d(channels, 16, 4, stride=4)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 16))
        self.positions = nn.Parameter(torch.zeros(1, 10, 16))
        self.blocks = nn.Sequential(*(block() for _ in range(3)))
        self.norm, self.head = nn.LayerNorm(16, 1e-6), nn.Linear(16, classes)

    def tokens(self, images):
        patches = self.stem(images).flatten(2).mT
        return torch.cat([self.cls_token.expand(len(images), -1, -1), patches], 1) + self.positions

    def forward(self, images):
        return self.head(self.norm(self.blocks(self.tokens(images))[:, 0]))

    def vit_parts(self):
        blocks = [
            ViTBlock(b.norm1, ViTAttention(b.qkv, b.proj, heads=2), b.norm2, b.mlp)
            for b in self.blocks
        ]
        return ViTParts(patch_embedding=self.stem, blocks=blocks, norm=self.norm, head=self.head)


class SequenceFirst(HandWritten):
    """torch's own layers, on (N, B, D) tokens whose patches go column by column."""

    def __init__(self):
        settings = {"activation": "gelu", "layer_norm_eps": 1e-6, "norm_first": True}
        super().__init__(lambda: nn.TransformerEncoderLayer(16, 2, 32, **settings))
        self.turned = nn.Identity()

    def forward(self, images):
        patches = self.turned(self.stem(images).mT).flatten(2).mT
        places = self.positions[:, 1:].unflatten(1, (3, 3)).transpose(1, 2).flatten(1, 2)
        first = (self.cls_token + self.positions[:, :1]).expand(len(images), -1, -1)
        tokens = torch.cat([first, patches + places], 1).transpose(0, 1)
        return self.head(self.norm(self.blocks(tokens)[0]))

    def vit_parts(self):
        return ViTParts(
            patch_embedding=self.turned, blocks=self.blocks, norm=self.norm, head=self.head
        )


class Backbone(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(16, 5)

    def forward(self, images):
        return self.head(self.backbone(images).last_hidden_state[:, 0])


def hf_vit():
    config = transformers.ViTConfig(**SHAPE, intermediate_size=32, num_labels=5)
    return transformers.ViTForImageClassification(config)


def zero_shot(family, **settings):
    vision = SHAPE | {"intermediate_size": 32} | settings
    config = getattr(transformers, f"{family}Config")(vision_config=vision, text_config=TEXT)
    config.projection_dim = 6
    model = getattr(transformers, f"{family}Model")(config)
    texts = torch.eye(5, 6 if family == "CLIP" else 16)
    return classifier(scrambled(ZeroShot(model, texts, list("abcde"), ["{}"])))


def _deit():
    config = transformers.DeiTConfig(**SHAPE, intermediate_size=32, num_labels=5)
    network = transformers.DeiTForImageClassificationWithTeacher(config)
    return with_weights_of(timm_vit(kind=VisionTransformerDistilled), network)


def _dinov2(family="Dinov2", backbone=False, **settings):
    config = getattr(transformers, f"{family}Config")(**SHAPE, num_labels=5, **settings)
    config.mlp_ratio, gated = (3, True) if settings.get("use_swiglu_ffn") else (2, False)
    registers = settings.get("num_register_tokens", 0)
    mlp = {"mlp_layer": SwiGLU, "act_layer": "silu"} if gated else {}
    twin = timm_vit(init_values=1.0, reg_tokens=registers, no_embed_class=True, **mlp)
    if backbone:
        network = Backbone(getattr(transformers, f"{family}Model")(config))
    else:
        network, inner = (
            getattr(transformers, f"{family}ForImageClassification")(config),
            twin.network,
        )
        inner.global_pool, inner.pool_include_prefix = CLASS_AND_MEAN, True
        inner.attn_pool = ClassAndMeanPool(1 + registers)
        inner.head = scrambled(nn.Linear(32, 5)).double()
    # timm's class token gets no position here, and DINOv2's does.
    positions = twin.network.pos_embed
    padded = nn.functional.pad(positions.detach(), (0, 0, 1, 0))
    twin.network.register_state_dict_post_hook(lambda _m, state, *_: state.update(pos_embed=padded))
    return with_weights_of(twin, network)


def _pooled(family, **settings):
    vision = SHAPE | {"intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(vision_config=vision, text_config=TEXT)
    config.num_labels = 5
    network = getattr(transformers, f"{family}ForImageClassification")(config)
    twin = timm_vit(global_pool="avg", fc_norm=False, **settings)
    # These classifiers hold layers that they never use.
    unused = timm_vit(global_pool="map").network.state_dict()
    twin.network.register_state_dict_post_hook(lambda _m, state, *_: state.update(unused | state))
    return with_weights_of(twin, network)


def _siglip_tower():
    twin = timm_vit(global_pool="map", class_token=False, act_layer="gelu_tanh")
    config = transformers.SiglipVisionConfig(**SHAPE, intermediate_size=32)

    class Tower(Backbone):
        def forward(self, images):
            return self.head(self.backbone(images).pooler_output)

    return with_weights_of(twin, Tower(transformers.SiglipVisionModel(config)))


def _wrapped_timm():
    twin, inner = timm_vit(qk_norm=True), timm_vit(qk_norm=True).network
    head, inner.head = inner.head, nn.Identity()
    return twin, classifier(nn.Sequential(inner, nn.Dropout(), head))


def _torchvision():
    network = torchvision.models.VisionTransformer(12, 4, 3, 2, 16, 32, num_classes=5)
    return with_weights_of(timm_vit(), network)


#: Each makes timm's model and another with its weights. Their heads read the class token alone.
CLASS_TOKEN = {
    "torchvision": _torchvision,
    "vit": lambda: with_weights_of(timm_vit(), hf_vit()),
    "deit": _deit,
    "dinov2 backbone": lambda: _dinov2(backbone=True, use_swiglu_ffn=True),
    "hand-written": lambda: with_weights_of(timm_vit(), HandWritten()),
    "sequence first": lambda: with_weights_of(timm_vit(), SequenceFirst()),
    "wrapped timm": _wrapped_timm,
}
POOLED = {
    "dinov2": _dinov2,
    "dinov2 with registers": lambda: _dinov2("Dinov2WithRegisters", num_register_tokens=2),
    "siglip": lambda: _pooled("Siglip", class_token=False, act_layer="gelu_tanh"),
    "clip": lambda: _pooled("CLIP", pre_norm=True, final_norm=False, act_layer="quick_gelu"),
    "siglip tower": _siglip_tower,
}
PAIRS = CLASS_TOKEN | POOLED
