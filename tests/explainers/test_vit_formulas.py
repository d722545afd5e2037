"""Each transformer method equals its plain restatement, and has its formula's invariants."""

import pytest
import torch
from scipy.cluster.vq import kmeans2
from torch.testing import assert_close

from lightning_xai.core import image_generators
from lightning_xai.explainers import attention
from lightning_xai.explainers.attention import (
    AttentionGradCAM,
    AttentionGradient,
    BidirectionalAttention,
    TransitionAttention,
)
from lightning_xai.explainers.fusion import FusedLibra
from lightning_xai.explainers.perturbation import TIS
from lightning_xai.explainers.propagation import LibraFullGrad
from lightning_xai.explainers.rollout import (
    GenericRelevance,
    GradRollout,
    InFlow,
    Rollout,
    TransformerLRP,
    block_matrices,
)
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import Trace
from tests.explainers import vit_oracles as oracles
from tests.models.tiny_vits import TARGETS, VARIANTS, frozen_vit, pictures, tiny_vit

CASES = {
    "rollout": (Rollout(), oracles.rollout, {}),
    "late rollout": (Rollout(start_block=1), oracles.rollout, {"start": 1}),
    "gradrollout": (GradRollout(), oracles.grad_rollout, {}),
    "sparse gradrollout": (GradRollout(discard=0.9), oracles.grad_rollout, {"discard": 0.9}),
    "generic": (GenericRelevance(), oracles.generic, {}),
    "tlrp": (TransformerLRP(), oracles.transformer_lrp, {"start": 0}),
    "late tlrp": (TransformerLRP(start_block=1), oracles.transformer_lrp, {"start": 1}),
    "tattn": (
        TransitionAttention(start_block=0, steps=3, chunk_size=4),
        oracles.transition,
        {"start": 0, "steps": 3},
    ),
    "biattn": (BidirectionalAttention(steps=2), oracles.bidirectional, {"start": 0, "steps": 2}),
    "token biattn": (
        BidirectionalAttention(weighting="token", steps=2),
        oracles.bidirectional,
        {"start": 1, "steps": 2, "by_token": True},
    ),
    "inflow": (InFlow(), oracles.inflow, {}),
    "attngrad": (AttentionGradient(), oracles.attention_gradient, {}),
    "attngradcam": (AttentionGradCAM(), oracles.attention_grad_cam, {}),
    "pooled attngradcam": (
        AttentionGradCAM(pooled=True),
        oracles.attention_grad_cam,
        {"pooled": True},
    ),
    "libra": (LibraFullGrad(), oracles.libra, {}),
    "fusedlibra": (FusedLibra(), oracles.fused_libra, {}),
    "narrow fusedlibra": (
        FusedLibra(smoothing=0.2, power=1),
        oracles.fused_libra,
        {"smoothing": 0.2, "power": 1},
    ),
}


def assert_restated(model, explainer, oracle, **settings):
    found = explainer(model, pictures(), TARGETS).values
    expected = torch.stack(
        [
            torch.stack([oracles.as_map(oracle, model, image, int(t), **settings) for t in targets])
            for image, targets in zip(pictures(), TARGETS, strict=True)
        ]
    )
    assert expected.std((2, 3)).max() > 1e-6
    # Only relevance propagation has a stabiliser, which the restatement leaves out.
    tolerance = 1e-4 if isinstance(explainer, TransformerLRP) else 1e-9
    assert_close(found, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
    assert explainer.signed == bool((found < 0).any())


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("case", CASES)
def test_maps_equal_the_restated_formula(case, variant):
    explainer, oracle, settings = CASES[case]
    assert_restated(tiny_vit(**VARIANTS[variant]), explainer, oracle, **settings)


@pytest.mark.parametrize("fc_norm", [True, False])
def test_libra_needs_no_class_token(fc_norm):
    model = tiny_vit(class_token=False, global_pool="avg", fc_norm=fc_norm)
    assert_restated(model, LibraFullGrad(), oracles.libra)


@pytest.mark.parametrize(
    "settings",
    [
        *(VARIANTS[name] for name in ("registers", "norms", "distilled", "one logit")),
        {"class_token": False, "global_pool": "avg"},
    ],
)
def test_tis_has_a_mask_for_each_channel_of_a_small_model(settings):
    model = tiny_vit(**settings, depth=2, embed_dim=8)
    assert_restated(model, TIS(chunk_size=5), oracles.tis, keep=6)


def test_uncentred_tis_is_the_mean_probability():
    model = tiny_vit(depth=2, embed_dim=8)
    assert_restated(model, TIS(centred=False), oracles.tis, keep=6, centred=False)


def test_transformer_lrp_shows_no_evidence_for_a_class_that_every_feature_speaks_against():
    model, image = tiny_vit(), pictures()[:1]
    features = model.network.forward_features(model.normalize(image))[0, 0].detach()
    head = model.network.head
    head.weight.data[0] = head.weight.data[0].abs() * features.sign()
    head.weight.data[1] = -head.weight.data[0]
    maps = TransformerLRP()(model, image, [[0, 1]]).values[0]
    assert maps[0].min() >= 0 < maps[0].max()
    assert not maps[1].any()
    head.bias.data -= 1000
    assert_close(TransformerLRP()(model, image, [[0, 1]]).values[0], maps)


@pytest.mark.parametrize(("masks", "keep", "count"), [(7, 0.5, 6), (2, 0.01, 1)])
def test_tis_masks_are_k_means_centres_and_unseen_patches_score_zero(masks, keep, count):
    model, image = tiny_vit(), pictures()[0]

    def cluster(channels):
        first = torch.randperm(len(channels), generator=image_generators(image[None], 3)[0])[:masks]
        centres, _ = kmeans2(channels.numpy(), channels[first].numpy(), iter=50, minit="matrix")
        return centres

    found = TIS(masks=masks, keep=keep, seed=3)(model, image[None], 2).values[0, 0]
    assert_close(found, oracles.as_map(oracles.tis, model, image, 2, keep=count, cluster=cluster))
    assert 0 < found.count_nonzero() <= masks * count


def test_tis_gives_exactly_the_same_map_in_any_batch():
    model, images, explainer = tiny_vit().float(), pictures(3).float(), TIS(masks=9)
    singly = torch.cat([explainer(model, image[None], 1).values for image in images])
    assert torch.equal(explainer(model, images, 1).values, singly)
    assert not torch.equal(TIS(masks=9, seed=1)(model, images, 1).values, singly)


@pytest.fixture
def whole_rows(monkeypatch):
    """Make maps keep the prefix tokens, over which the invariants also sum."""
    monkeypatch.setattr(Trace, "read_out", lambda _, row: row)


@pytest.mark.usefixtures("whole_rows")
@pytest.mark.parametrize("explainer", [Rollout(), GradRollout(), InFlow()])
def test_the_row_of_a_stochastic_product_sums_to_one(explainer):
    rows = explainer(tiny_vit(reg_tokens=2), pictures(), TARGETS).values
    assert_close(rows.sum((2, 3)), torch.ones(2, 2).double())


def test_every_row_of_an_inflow_matrix_is_a_distribution():
    model = frozen_vit()
    trace = Trace(ViT(model, InFlow()), model.normalize(pictures()), gradients=True)
    matrices = torch.stack(block_matrices(trace, TARGETS[0]))
    assert matrices.min() >= 0
    assert_close(matrices.sum(3), torch.ones(3, 2, 13).double())


@pytest.mark.usefixtures("whole_rows")
@pytest.mark.parametrize(
    ("explainer", "depth", "total"),
    [
        (TransitionAttention(), 12, 2 ** (12 - 1 - 4)),
        (TransitionAttention(start_block=0), 4, 2**3),
        (TransitionAttention(start_block=3), 4, 1),
        (BidirectionalAttention(), 12, 2 ** (12 - 3)),
    ],
)
def test_each_block_of_a_walk_doubles_its_mass(explainer, depth, total, monkeypatch):
    monkeypatch.setattr(attention, "path_weights", lambda *_: torch.ones(2, 2, 1, 1))
    rows = explainer(tiny_vit(depth=depth), pictures(), TARGETS).values
    assert_close(rows.sum((2, 3)), torch.full((2, 2), total).double())
    if isinstance(explainer, TransitionAttention):
        assert torch.equal(rows[:, 0], rows[:, 1])


def test_uniform_attention_rolls_out_to_a_flat_map_for_every_class():
    model = tiny_vit(qkv_bias=False)
    for block in model.network.blocks:
        block.attn.qkv.weight.data[:16] = 0
    maps = Rollout()(model, pictures(), TARGETS).values
    assert_close(maps, torch.full_like(maps, (1 - 2**-3) / 13))


def test_generic_relevance_of_one_block_is_its_weighted_attention():
    def one_block(run, target, reader):
        heads = [(a * g).relu() for a, g in oracles.pairs(run, target, run.blocks[0])]
        return oracles.mean(heads)[reader]

    assert_restated(tiny_vit(depth=1), GenericRelevance(), one_block)


@pytest.mark.parametrize(
    ("kind", "settings", "starts"),
    [
        (TransformerLRP, {}, {2: 0, 12: 1, 24: 2}),
        (TransitionAttention, {"steps": 2}, {2: 0, 4: 1, 12: 4, 24: 8}),
        (BidirectionalAttention, {"steps": 2}, {2: 0, 4: 1, 12: 3}),
        (BidirectionalAttention, {"steps": 2, "weighting": "token"}, {1: 0, 2: 1, 12: 6}),
    ],
)
def test_the_default_start_block_scales_with_depth(kind, settings, starts):
    for depth, start in starts.items():
        model, image = tiny_vit(depth=depth), pictures()[:1]
        expected = kind(**settings, start_block=start)(model, image, [range(5)]).values
        assert expected.max() > 0
        assert torch.equal(kind(**settings)(model, image, [range(5)]).values, expected)
