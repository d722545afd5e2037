"""Which models the transformer methods explain or refuse, and how they treat them."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from timm import layers
from timm.models import vision_transformer
from timm.models.beit import Beit
from timm.models.eva import Eva
from timm.models.swin_transformer import SwinTransformer
from torch import nn
from torch.testing import assert_close

from lightning_xai.core import Classifier, InputError, UnsupportedModelError
from lightning_xai.explainers.attention import (
    AttentionGradCAM,
    AttentionGradient,
    BidirectionalAttention,
    LeGrad,
    TransitionAttention,
)
from lightning_xai.explainers.perturbation import TIS
from lightning_xai.explainers.propagation import LibraFullGrad
from lightning_xai.explainers.rollout import (
    GenericRelevance,
    GradRollout,
    InFlow,
    Rollout,
    TransformerLRP,
)
from tests.explainers.subjects import attributes
from tests.models.tiny_vits import RELATIVE, TARGETS, pictures, tiny_cnn, tiny_vit

ATTENTION = [
    Rollout(),
    GradRollout(),
    GenericRelevance(),
    TransitionAttention(steps=3),
    BidirectionalAttention(steps=3),
    BidirectionalAttention(steps=3, weighting="token"),
    InFlow(),
    AttentionGradient(),
    AttentionGradCAM(),
]
ALL = [*ATTENTION, LeGrad(), TransformerLRP(), LibraFullGrad(), TIS()]


class GatedAttention(layers.Attention):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings, gated=True)


def each(explainers):
    return pytest.mark.parametrize("explainer", explainers, ids=lambda e: type(e).__name__)


def state(model):
    return [
        {key: dict(v) if isinstance(v, dict) else v for key, v in attributes(m).items()}
        for m in model.modules()
    ]


def assert_refused(explainers, model, reason):
    for explainer in explainers:
        with pytest.raises(UnsupportedModelError, match=f"{type(explainer).__name__}.*{reason}"):
            explainer.check(model)


@each(ALL)
@pytest.mark.parametrize("size", [(8, 20), (20, 8)])
def test_moving_patches_moves_their_cells(explainer, size):
    model = tiny_vit(dynamic_img_size=True, reg_tokens=1)
    model.network.pos_embed.data.zero_()
    images, targets = pictures(1, size), [[0, 1, 2, 3, 4]]
    maps = explainer(model, images, targets).values
    assert maps.shape[2:] == (size[0] // 4, size[1] // 4)
    for axis in (2, 3):
        moved = explainer(model, images.roll(4, axis), targets).values
        assert not torch.allclose(moved, maps)
        assert_close(moved, maps.roll(1, axis))


@each(ALL)
def test_fused_attention_and_checkpointing_change_nothing_and_are_restored(explainer):
    model = tiny_vit(attn_drop_rate=0.5, drop_path_rate=0.5, patch_drop_rate=0.5)
    for block in model.network.blocks:
        block.attn.fused_attn = False
    expected = explainer(model, pictures(), TARGETS).values
    for block in model.network.blocks[1:]:
        block.attn.fused_attn = True
    model.train().network.set_grad_checkpointing()
    before = state(model)
    with torch.inference_mode():
        assert_close(explainer(model, pictures(), TARGETS).values, expected)
    assert state(model) == before
    assert all(parameter.grad is None for parameter in model.parameters())


@each(ALL)
def test_the_model_is_restored_after_an_exception(explainer):
    def fail(*_):
        if not model.network.blocks[-1].attn.fused_attn:
            raise MemoryError

    model = tiny_vit(act_layer=partial(nn.SiLU, inplace=True))
    model.network.set_grad_checkpointing()
    model.network.blocks[-1].attn.fused_attn = True
    model.network.head.register_forward_hook(fail)
    before = state(model)
    with pytest.raises(MemoryError):
        explainer(model, pictures(), TARGETS)
    assert state(model) == before


@each([TransformerLRP(), LibraFullGrad(), InFlow()])
def test_in_place_layers_change_nothing(explainer):
    model = tiny_vit(act_layer="silu", init_values=1.0)
    expected = explainer(model, pictures(), TARGETS).values
    for block in model.network.blocks:
        block.mlp.act.inplace = block.ls1.inplace = block.ls2.inplace = True
    assert_close(explainer(model, pictures(), TARGETS).values, expected)


@each(ALL)
def test_passes_are_bounded_by_the_chunk_size_and_shared_by_targets(explainer):
    model, sizes = tiny_vit(), []
    model.network.blocks[0].register_forward_hook(lambda _m, _a, out: sizes.append(len(out)))
    explainer(model, pictures(1), 1)  # A first call also tries the network.
    sizes.clear()
    chunked = replace(explainer, chunk_size=2)
    one = chunked(model, pictures(3), 1).values
    for_one = sizes.copy()
    sizes.clear()
    several = chunked(model, pictures(3), [[0, 1, 2]] * 3).values
    assert sizes == for_one
    assert max(sizes) == 2
    assert_close(several[:, 1:2], one)
    assert_close(explainer(model, pictures(3), 1).values, one)


@each([TransitionAttention(steps=2), AttentionGradient(), AttentionGradCAM()])
def test_only_the_last_block_has_a_graph_when_only_its_gradient_is_needed(explainer):
    model, graphs = tiny_vit(), set()
    for index, block in enumerate(model.network.blocks):
        block.register_forward_hook(lambda _m, _a, out, i=index: graphs.add((i, out.requires_grad)))
    for _ in range(2):  # A first call also tries the network.
        graphs.clear()
        explainer(model, pictures(), TARGETS)
    assert {index for index, has_graph in graphs if has_graph} == {2}


@each([*ATTENTION, LeGrad(), LibraFullGrad()])
@pytest.mark.parametrize("settings", [{"kind": Beit}, {"kind": Eva}, {"kind": Eva, "qkv_fused": 0}])
def test_beit_and_eva_equal_the_vit_with_their_weights(explainer, settings):
    model = tiny_vit(**settings, global_pool="token", init_values=1.0)
    weights = {
        name.replace("gamma_1", "ls1.gamma").replace("gamma_2", "ls2.gamma"): value
        for name, value in model.network.state_dict().items()
    }
    for index in range(3):
        at = f"blocks.{index}.attn."
        if f"{at}q_proj.weight" in weights:
            weights[f"{at}qkv.weight"] = torch.cat([weights[f"{at}{p}_proj.weight"] for p in "qkv"])
        q, v = (weights.get(f"{at}{p}_bias", weights.get(f"{at}{p}_proj.bias")) for p in "qv")
        weights[f"{at}qkv.bias"] = torch.cat([q, 0 * q, v])
    twin = tiny_vit(init_values=1.0)
    twin.network.load_state_dict({name: weights[name] for name in twin.network.state_dict()})
    assert_close(model(pictures()), twin(pictures()))
    before = state(model)
    found, expected = (explainer(m, pictures(), TARGETS).values for m in (model, twin))
    assert_close(found, expected)
    assert state(model) == before


def test_a_convolutional_stem_sets_the_grid():
    def stem(**settings):
        backbone = nn.Conv2d(3, 4, 2, stride=2)
        return layers.HybridEmbed(backbone, **{**settings, "patch_size": 1})

    # The stem and the projection after it are linear, so together they are one patch embedding.
    model, plain = tiny_vit(embed_layer=stem), tiny_vit(patch_size=2)
    weights, embedding = model.network.state_dict(), model.network.patch_embed
    first, projection = embedding.backbone, embedding.proj.weight[:, :, 0, 0]
    weights["patch_embed.proj.weight"] = torch.einsum("de,echw->dchw", projection, first.weight)
    weights["patch_embed.proj.bias"] = projection @ first.bias + embedding.proj.bias
    plain.network.load_state_dict({name: weights[name] for name in plain.network.state_dict()})
    found, expected = (Rollout()(one, pictures()).values for one in (model, plain))
    assert found.shape == (2, 1, 6, 8)
    assert_close(found, expected)


def test_networks_without_global_attention_are_refused():
    swin = SwinTransformer(16, 4, embed_dim=8, depths=(1,), num_heads=(1,), window_size=2)
    for model in (tiny_cnn(), Classifier(swin)):
        assert_refused(ALL, model, "global attention")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"block_fn": vision_transformer.ResPostBlock}, "block 0 is a ResPostBlock"),
        ({"block_fn": vision_transformer.ParallelScalingBlock}, "ParallelScalingBlock"),
        ({"block_fn": vision_transformer.ParallelThingsBlock}, "ParallelThingsBlock"),
        ({"kind": Eva, "use_post_norm": True}, "EvaBlockPostNorm"),
        ({"attn_layer": "diff"}, "DiffAttention"),
        ({"attn_layer": GatedAttention}, "gated"),
        ({"global_pool": ""}, "returns tokens"),
    ],
)
def test_other_blocks_are_refused(settings, reason):
    assert_refused(ALL, tiny_vit(**settings), reason)


@pytest.mark.parametrize(
    ("part", "reason"),
    [
        ("", "unchanged"),
        ("patch_embed", "patch grid"),
        ("blocks.1", "block 1"),
        ("blocks.2.attn", "block 2"),
    ],
)
def test_a_subclass_is_refused_only_when_its_forward_pass_differs(part, reason):
    model = tiny_vit()
    module = model.network.get_submodule(part)
    expected = Rollout()(model, pictures()).values
    module.__class__ = type("Custom", (type(module),), {})
    assert torch.equal(Rollout()(model, pictures()).values, expected)
    type(module).forward = lambda _, x: x
    assert_refused(ALL, model, reason)


def test_a_block_that_runs_twice_is_refused():
    model = tiny_vit()
    model.network.blocks[1] = model.network.blocks[0]
    assert_refused(ALL, model, "run once")


@pytest.mark.parametrize(
    "settings",
    [{"global_pool": "avg"}, {"global_pool": "map", "class_token": False}, {"kind": Beit}],
)
def test_attention_methods_refuse_a_head_that_ignores_the_class_token(settings):
    assert_refused([*ATTENTION, TransformerLRP()], tiny_vit(**settings), "class token")


@pytest.mark.parametrize("variant", RELATIVE)
def test_methods_without_a_rule_for_relative_positions_refuse_them(variant):
    assert_refused([TransformerLRP(), TIS()], tiny_vit(**RELATIVE[variant]), "positions")


def test_propagation_refuses_layers_without_a_rule():
    assert_refused([TransformerLRP(), LibraFullGrad()], tiny_vit(act_layer=nn.Tanh), "act, a Tanh")
    assert_refused([LibraFullGrad()], tiny_vit(global_pool="prr"), "attn_pool")
    model = tiny_vit()
    model.network.head = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 5))
    assert_refused([TransformerLRP()], model, "Sequential as head")
    token_wise = BidirectionalAttention(weighting="token")
    assert_refused([token_wise], tiny_vit(scale_attn_norm=True), "normalises their mixture")


@each([Rollout(), LeGrad(), TransformerLRP(), TransitionAttention(), BidirectionalAttention()])
def test_an_impossible_start_block_is_an_error(explainer):
    assert_refused([replace(explainer, start_block=3)], tiny_vit(), "3 blocks. Give 0 to 2")
    with pytest.raises(InputError, match="start_block is -1"):
        replace(explainer, start_block=-1)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (GradRollout, "discard", 1),
        (TransitionAttention, "steps", 1),
        (BidirectionalAttention, "steps", 2.5),
        (BidirectionalAttention, "weighting", "heads"),
        (TIS, "masks", 0),
        (TIS, "keep", 1),
        (TIS, "chunk_size", 0),
    ],
)
def test_bad_settings_are_named(kind, name, value):
    with pytest.raises(InputError, match=f"{name} is"):
        kind(**{name: value})


def test_a_grid_that_reaches_into_padding_is_refused():
    model = tiny_vit(dynamic_img_size=True, dynamic_img_pad=True)
    with pytest.raises(InputError, match=r"multiple of \(4, 4\)"):
        Rollout()(model, pictures(1, (13, 16)))
