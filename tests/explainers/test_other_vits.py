"""The transformer methods on the networks of torchvision, of transformers and of users."""

import copy
from dataclasses import replace
from functools import cache

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lightning_xai.core import InputError, ModelRunner, UnsupportedModelError
from lightning_xai.explainers import TIS, GradCAM, LeGrad, LibraFullGrad, Rollout, TransformerLRP
from lightning_xai.explainers.propagation import LibraContrast
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.libra import LibraTrace
from lightning_xai.models.vit.relevance import propagate
from lightning_xai.models.vit.trace import Trace, masked_logits, patch_states
from tests.explainers.test_vit_models import ALL, ATTENTION, assert_refused, state
from tests.models import other_vits
from tests.models.other_vits import CLASS_TOKEN, PAIRS, POOLED, SIZE, HandWritten, classifier
from tests.models.tiny_vits import TARGETS, pictures

ANY_POOLING = [LeGrad(), LibraContrast(), LibraFullGrad(), TIS()]
IMAGES = pictures(2, SIZE)


@cache
def pair(name):
    return PAIRS[name]()


def gap(explainer, model, twin, images=IMAGES):
    """Return the largest difference between two models' maps, as a share of the largest value."""
    with ModelRunner(model), ModelRunner(twin):
        found, expected = (explainer(one, images, TARGETS).values for one in (model, twin))
    assert found.shape == expected.shape
    assert expected.std((2, 3)).max() > 1e-3 * expected.abs().max() > 0
    return float((found - expected).abs().max() / expected.abs().max())


def assert_same_maps(explainers, model, twin, tolerance=1e-6):
    gaps = {repr(explainer): gap(explainer, model, twin) for explainer in explainers}
    assert not {name: found for name, found in gaps.items() if not found < tolerance}


@pytest.mark.parametrize("name", PAIRS)
def test_the_same_weights_give_timms_maps_and_the_model_is_left_as_found(name):
    twin, model = pair(name)
    model(IMAGES)  # transformers installs its own hooks at a first call.
    before = state(model)
    assert_same_maps([*ALL, LibraContrast()] if name in CLASS_TOKEN else ANY_POOLING, model, twin)
    assert state(model) == before


@pytest.mark.parametrize("name", ["torchvision", "vit"])
def test_the_maps_agree_in_single_precision(name):
    twin, model = (one.float() for one in PAIRS[name]())
    assert_same_maps(ALL, model, twin, 1e-4)


@pytest.mark.parametrize("name", PAIRS)
def test_grad_cam_finds_the_layer_that_it_finds_in_timm(name):
    twin, model = pair(name)
    assert gap(GradCAM(), model, twin) < 1e-6


@pytest.mark.parametrize(
    ("family", "layer"), [("Siglip", "post_layernorm"), ("CLIP", "layer_norm1")]
)
def test_grad_cam_of_a_zero_shot_model_reads_the_last_tokens_that_count(family, layer):
    model, kept = other_vits.zero_shot(family), []
    tower = model.network.vision_model
    module = getattr(tower if family == "Siglip" else tower.encoder.layers[-1], layer)
    with module.register_forward_hook(lambda _m, _a, output: kept.append(output)):
        (gradient,) = torch.autograd.grad(model(IMAGES)[:, 1].sum(), kept)
    expected = (kept[0][:, -9:] * gradient[:, -9:].mean(1, keepdim=True)).sum(2).relu()
    assert expected.max() > 0
    assert_close(GradCAM()(model, IMAGES, 1).values.flatten(1), expected.detach())


@pytest.mark.parametrize("name", POOLED)
def test_methods_that_follow_a_class_token_refuse_other_pooling(name):
    assert_refused([*ATTENTION, TransformerLRP()], pair(name)[1], "class token.*LeGrad")


@pytest.mark.parametrize("name", PAIRS)
def test_diffmask_reads_and_replaces_the_same_patches_as_in_timm(name):
    timm, other = (ViT(one, None, class_token=False) for one in pair(name))
    masks, blank = torch.rand(2, 3, 3).double(), timm.blank_embedding()
    turn = (lambda x: x.transpose(1, 2)) if name == "sequence first" else (lambda x: x)
    assert_close(other.blank_embedding(), blank)
    assert_close(list(map(turn, patch_states(other, IMAGES).states)), patch_states(timm, IMAGES)[0])
    assert_close(other.placed(turn(masks), SIZE), masks)
    found = masked_logits(other, IMAGES, turn(masks), blank)
    assert_close(found, masked_logits(timm, IMAGES, masks, blank))


def test_an_unmerged_lora_gives_the_maps_of_the_merged_one():
    config = peft.LoraConfig(r=2, target_modules="all-linear", modules_to_save=["classifier"])
    adapted = other_vits.scrambled(peft.get_peft_model(other_vits.hf_vit(), config)).double()
    merged = copy.deepcopy(adapted).merge_and_unload()
    assert_same_maps(ALL, classifier(adapted), classifier(merged))
    with adapted.disable_adapter():
        assert gap(LibraFullGrad(), classifier(adapted), classifier(merged)) > 0.1


def test_a_lora_inside_timms_own_network_counts_in_the_projected_values():
    model = other_vits.timm_vit()
    config = peft.LoraConfig(r=2, target_modules=r".*attn\.proj")
    adapted = other_vits.scrambled(peft.get_peft_model(model.network, config))
    merged = classifier(copy.deepcopy(adapted).double().merge_and_unload())
    assert_same_maps(ATTENTION, model.double().eval(), merged)
    assert_refused([LibraFullGrad()], model, "no rule for blocks.0.attn.proj")


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_libra_terms_add_up_to_a_zero_shot_logit(family):
    model = other_vits.zero_shot(family).requires_grad_(False)
    for name, parameter in model.network.named_parameters():
        if "head." in name and name.endswith(".bias"):
            parameter.zero_()
    vit, logits = ViT(model, None, class_token=False), model(IMAGES)[[0, 1], TARGETS[0]]
    vit.require_known_layers()
    inputs, biases = LibraTrace(vit, model.normalize(IMAGES)).terms(TARGETS[0])
    assert logits.abs().min() > 0.01
    assert_close((inputs[0] + biases).sum(1), logits)


def test_relevance_passes_through_clips_projection():
    model = other_vits.zero_shot("CLIP").requires_grad_(False)
    trace = Trace(ViT(model, None), model.normalize(IMAGES), every_layer=True)
    totals = torch.stack([relevance.sum((1, 2)) for _, relevance in propagate(trace, TARGETS[0])])
    assert_close(totals, torch.ones(3, 2).double(), rtol=0, atol=1e-4)
    # Up to the embedding's length, the projection and the cosines are one layer.
    direct = copy.deepcopy(model)
    direct.network.projection = nn.Identity()
    head = direct.network.head.linear
    head.in_features, head.weight.data = 16, head.weight @ model.network.projection.weight

    def relevance(one):
        trace = Trace(ViT(one, None), one.normalize(IMAGES), every_layer=True)
        return list(propagate(trace, TARGETS[0]))[-1][1]

    assert_close(relevance(model), relevance(direct), rtol=1e-4, atol=1e-6)
    assert all(one(model, IMAGES, TARGETS).values.std() > 0 for one in ALL)


class Framed(nn.Module):
    def __init__(self, network, frame, after=lambda logits: logits):
        super().__init__()
        self.network, self.frame, self.after = network, frame, after

    def forward(self, images):
        return self.after(self.network(self.frame(images)))


def test_a_map_follows_a_wrapper_that_mirrors_or_crops():
    twin, model = pair("torchvision")
    expected = Rollout()(twin, IMAGES).values
    mirror = classifier(Framed(model.network, lambda x: x.flip(3)))
    assert_close(Rollout()(mirror, IMAGES.flip(3)).values, expected.flip(3))
    crop = classifier(Framed(model.network, lambda x: x[..., 6:]), (12, 18))
    drawn = F.pad(F.interpolate(expected, SIZE, mode="bilinear"), (6, 0))
    assert_close(Rollout()(crop, F.pad(IMAGES, (6, 0))).values, drawn)


def test_a_network_of_any_size_gets_the_grid_of_its_images():
    model = pair("dinov2")[1]
    for size in [(8, 20), SIZE]:
        assert LeGrad()(model, pictures(1, size)).values.shape[2:] == (size[0] // 4, size[1] // 4)
    with pytest.raises(InputError, match="12"):
        LeGrad()(pair("vit")[1], pictures(1, (8, 20)))


@pytest.mark.parametrize("name", ["torchvision", "wrapped timm"])
def test_a_wrapper_that_changes_the_logits_is_refused(name):
    model = classifier(Framed(pair(name)[1].network, lambda x: x, lambda z: 1.01 * z))
    assert_refused(ALL, model, "differ at the last MLP.*vit_parts")
    model.image_size = None
    with pytest.raises(UnsupportedModelError, match="differ at"):
        Rollout()(model, IMAGES)


def with_block(**changes):
    def change(parts):
        blocks = list(parts.blocks)
        blocks[1] = replace(blocks[1], **{name: new(blocks[1]) for name, new in changes.items()})
        return replace(parts, blocks=blocks)

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_block(attention=lambda b: replace(b.attention, heads=4)), "attention of block 1"),
        (with_block(attention=lambda b: replace(b.attention, heads=3)), "cannot have 3 heads"),
        (with_block(attention=lambda b: b.mlp), "must be a ViTAttention"),
        (with_block(mlp=lambda b: [b.mlp[0], nn.ReLU(), b.mlp[3]]), "MLP of block 1"),
        (with_block(mlp=lambda b: [b.mlp[0], F.gelu, b.mlp[3]]), "must be modules"),
        (with_block(mlp=lambda b: b.mlp[3]), "MLP of block 1 fails"),
        (with_block(norm2=lambda b: None), "must be modules"),
        (lambda parts: replace(parts, blocks=parts.blocks[:2]), "differ at the last MLP"),
        (lambda parts: replace(parts, blocks=parts.blocks * 2), "calls those 6 times"),
        (lambda parts: replace(parts, blocks=[nn.Linear(2, 2)]), "one is a Linear"),
        (lambda parts: replace(parts, blocks=[]), "at least one block"),
        (lambda parts: replace(parts, norm=None), "the final norm"),
        (lambda parts: replace(parts, pool="mean"), "the pooling"),
        (lambda parts: replace(parts, pool="cls"), "pool is 'cls'"),
        (lambda parts: replace(parts, patch_embedding=parts.norm), "patch embedding"),
        (lambda parts: HandWritten().vit_parts(), "never calls"),
        (lambda parts: vars(parts), "returns a dict"),
    ],
)
def test_wrong_parts_are_refused_with_the_place(change, reason):
    # At their first values, the logits hardly depend on the attention.
    torch.manual_seed(0)
    network = HandWritten()
    network.vit_parts = lambda: change(HandWritten.vit_parts(network))
    assert_refused([LeGrad()], classifier(network).float(), reason)


def test_the_trial_is_repeated_when_a_hook_or_training_changes_the_network():
    network = other_vits.scrambled(HandWritten())
    model = classifier(network)
    Rollout().check(model)
    with network.blocks[1].register_forward_hook(lambda _m, _a, output: 2 * output):
        assert_refused([Rollout()], model, "MLP of block 1")
    network.vit_parts = lambda: replace(HandWritten.vit_parts(network), norm=None)
    nn.init.zeros_(network.head.weight)
    Rollout().check(model)
    nn.init.normal_(network.head.weight)
    assert_refused([Rollout()], model, "final norm")


def test_a_librarys_network_that_has_lost_a_part_is_refused():
    network = other_vits.hf_vit()
    del network.classifier
    assert_refused([Rollout()], classifier(network), "lacks a part.*classifier")


def test_a_class_token_that_comes_last_is_refused():
    network = HandWritten()
    network.tokens = lambda images: HandWritten.tokens(network, images).flip(1)
    assert_refused([LeGrad()], classifier(network), "come before the patches")


def test_propagation_refuses_a_projection_that_is_not_linear():
    network = other_vits.scrambled(HandWritten())
    network.blocks[2].proj.register_forward_hook(lambda _m, _a, output: output.tanh())
    model = classifier(network)
    Rollout().check(model)
    assert_refused([LibraFullGrad(), TransformerLRP()], model, "no rule for blocks.2.attn.proj")
    assert_refused([ATTENTION[5]], model, "not linear")
