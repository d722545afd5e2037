import pytest
import torch
from timm.models.beit import Beit
from torch.testing import assert_close

from lightning_xai.core import InputError
from lightning_xai.explainers.rollout import Rollout
from lightning_xai.models.loading.building import CLASS_AND_MEAN, ClassAndMeanPool
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.libra import LibraTrace
from lightning_xai.models.vit.relevance import propagate
from lightning_xai.models.vit.trace import Trace
from tests.models.tiny_vits import GRID, RELATIVE, VARIANTS, frozen_vit, pictures
from tests.models.vit_restated import embed, forward

CLASS_TOKEN = VARIANTS | RELATIVE
POOLED = {
    "average": {"global_pool": "avg", "class_token": False},
    "maximum": {"global_pool": "avgmax", "fc_norm": False, "act_layer": "relu"},
    "attention": {"global_pool": "map", "reg_tokens": 1, "act_layer": "gelu_tanh"},
    "average beit": {"kind": Beit, "use_shared_rel_pos_bias": True},
}
TARGETS = torch.tensor([1, 0])


def prepared(**settings):
    model = frozen_vit(**settings)
    return ViT(model, Rollout(), class_token=False), model.normalize(pictures())


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_trace_holds_the_states_of_the_restated_forward_pass(variant):
    vit, inputs = prepared(**VARIANTS[variant])
    trace, run = Trace(vit, inputs), forward(vit.network, embed(vit.model, pictures()[1]))
    assert trace.grid == GRID
    assert_close(trace.logits, vit.model(pictures()))
    assert_close(trace.logits[1], run.logits)
    for found, expected in zip(trace.blocks, run.blocks, strict=True):
        assert found.attention.amax(3).mean() > 2 / found.attention.shape[3]
        assert_close(found.attention[1], torch.stack(expected.A))
        assert_close(found.input[1], expected.X)
        assert_close(found.attention_branch[1], expected.O)
        assert_close(found.mlp_branch[1], expected.F)


@pytest.mark.parametrize("variant", CLASS_TOKEN)
def test_attention_gradients_match_finite_differences(variant):
    vit, inputs = prepared(**CLASS_TOKEN[variant])
    gradients = Trace(vit, inputs, gradients=True).gradients(TARGETS)

    def shifted(block, shift):
        hook = block.attn.attn_drop.register_forward_hook(lambda _m, _a, out: out + shift)
        with vit.opened(), hook:
            return vit.model(pictures())[[0, 1], TARGETS]

    for block, gradient in zip(vit.blocks, gradients, strict=True):
        direction = torch.randn_like(gradient)
        slope = (shifted(block, 1e-6 * direction) - shifted(block, -1e-6 * direction)) / 2e-6
        assert slope.abs().min() > 1e-4
        assert_close((gradient * direction).sum((1, 2, 3)), slope, rtol=1e-5, atol=1e-8)
    assert not gradients[-1][:, :, vit.readers :].any()


@pytest.mark.parametrize("variant", VARIANTS)
def test_relevance_is_conserved_for_each_image_at_every_block(variant):
    vit, inputs = prepared(**VARIANTS[variant])
    trace = Trace(vit, inputs, every_layer=True)
    totals = torch.stack([relevance.sum((1, 2)) for _, relevance in propagate(trace, TARGETS)])
    assert_close(totals, torch.ones(3, 2).double(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("variant", CLASS_TOKEN | POOLED)
def test_libra_terms_add_up_to_the_logit(variant):
    vit, inputs = prepared(**(CLASS_TOKEN | POOLED)[variant])
    vit.require_known_layers()
    for name, parameter in vit.network.named_parameters():
        after_pooling = name.startswith(("head", "fc_norm", "attn_pool")) and ".kv." not in name
        if after_pooling and name.endswith("bias"):
            parameter.zero_()
    trace, logits = LibraTrace(vit, inputs), vit.model(pictures())
    inputs, biases = trace.terms(TARGETS)
    assert_close(trace.logits, logits)
    assert_close((inputs[0] + biases).sum(1), logits[[0, 1], TARGETS], rtol=0, atol=1e-12)


def test_libra_terms_add_up_under_a_head_on_the_class_token_and_the_mean():
    vit, inputs = prepared(reg_tokens=1)
    network = vit.network
    network.global_pool, network.pool_include_prefix = CLASS_AND_MEAN, True
    network.attn_pool = ClassAndMeanPool(vit.prefix)
    network.head = torch.nn.Linear(32, 5, bias=False).double()
    vit.require_known_layers()
    inputs, biases = LibraTrace(vit, inputs).terms(TARGETS)
    assert_close((inputs[0] + biases).sum(1), vit.model(pictures())[[0, 1], TARGETS])


def test_a_gate_at_zero_passes_half_of_the_gradient():
    vit, inputs = prepared(depth=1, global_pool="avg")
    layer = vit.blocks[0].mlp.fc1
    layer.bias.zero_()
    layer.weight.zero_()
    at_zero = LibraTrace(vit, inputs).terms(TARGETS)
    layer.bias.fill_(1e-12)
    assert_close(at_zero, LibraTrace(vit, inputs).terms(TARGETS))


@pytest.mark.parametrize("settings", [VARIANTS["distilled"], POOLED["attention"]])
def test_running_on_all_patches_in_any_order_gives_the_logits(settings):
    vit, inputs = prepared(**settings)
    trace = Trace(vit, inputs)
    found = vit.run_on_patches(trace.blocks[0].input[0], torch.randperm(12)[None])
    assert_close(found, trace.logits[:1])


def test_the_wrong_image_size_names_the_right_one():
    vit, inputs = prepared()
    with pytest.raises(InputError, match=r"Resize them to \(12, 16\)"):
        vit.run(inputs.mT)
