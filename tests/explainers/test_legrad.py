"""LeGrad against torchcam, and against the gradient of a pooling written out by hand."""

import pytest
import torch
from torch.testing import assert_close
from torchcam import methods

from lightning_xai.explainers.attention import LeGrad
from tests.explainers.test_vit_models import assert_refused
from tests.models import other_vits
from tests.models.tiny_vits import pictures, tiny_vit

IMAGES = pictures(2, other_vits.SIZE)


@pytest.mark.parametrize("start", [None, 0, 2])
def test_the_class_token_form_is_torchcams(start):
    model = other_vits.PAIRS["torchvision"]()[1]
    blocks = list(model.network.encoder.layers)[1 if start is None else start :]
    with methods.LeGrad(model.network, blocks) as extractor:
        scores = model(IMAGES)
        (expected,) = extractor([1, 3], scores, normalized=False)
    assert expected.std() > 1e-3
    assert_close(LeGrad(start_block=start)(model, IMAGES, [1, 3]).values[:, 0], expected)


def test_the_pooling_form_is_each_value_times_the_gradient_at_its_head():
    """The pooled vector is Σ a·v for each head, so ∂s/∂a is v times that vector's gradient."""
    model = other_vits.zero_shot("Siglip")
    tower, expected = model.network.vision_model, 0
    pool, attention = tower.head, tower.head.attention
    states = tower(model.normalize(IMAGES), output_hidden_states=True).hidden_states
    for tokens in states[-2:]:
        tokens = tower.post_layernorm(tokens)
        weights = attention(pool.probe.expand(2, 1, 16), tokens, tokens, average_attn_weights=False)
        values = tokens @ attention.in_proj_weight[32:].T + attention.in_proj_bias[32:]
        values = values.unflatten(2, (2, 8))
        mixed = torch.einsum("bhn,bnhd->bhd", weights[1][:, :, 0], values)
        pooled = attention.out_proj(mixed.flatten(1))
        logits = model.network.head(pooled + pool.mlp(pool.layernorm(pooled)))
        (gradient,) = torch.autograd.grad(logits[:, 2].sum(), mixed)
        expected += torch.einsum("bnhd,bhd->bnh", values, gradient).relu().mean(2).detach() / 2
    assert_close(logits, model(IMAGES))
    assert expected.std() > 1e-3
    assert_close(LeGrad()(model, IMAGES, [[0, 2]] * 2).values[:, 1].flatten(1), expected)


@pytest.mark.parametrize("include", [False, True])
def test_registers_are_no_cells_whether_or_not_the_pooling_reads_them(include):
    settings = {"global_pool": "map", "reg_tokens": 2, "pool_include_prefix": include}
    model = tiny_vit(**settings)
    model.network.pos_embed.data.zero_()
    maps = LeGrad()(model, pictures(), 1).values
    assert maps.std() > 1e-3
    assert_close(LeGrad()(model, pictures().roll(4, 3), 1).values, maps.roll(1, 3))


def test_the_mean_token_gives_one_map_whichever_tokens_the_head_reads():
    token, mean = tiny_vit(), tiny_vit(global_pool="avg", fc_norm=False)
    assert_close(*(LeGrad()(model, pictures(), 1).values for model in (token, mean)))


def test_an_unknown_pooling_is_refused():
    assert_refused([LeGrad()], tiny_vit(global_pool="prr"), "AttentionPoolPrr")
