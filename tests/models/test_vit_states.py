import pytest
import torch
import torch.nn.functional as F

from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import masked_logits, patch_states
from tests.models.tiny_vits import GRID, RELATIVE, VARIANTS, frozen_vit, pictures

KINDS = {
    **VARIANTS,
    **RELATIVE,
    "any size": {"dynamic_img_size": True, "reg_tokens": 2},
    "averaged": {"global_pool": "avg", "class_token": False},
    "attention pool": {"global_pool": "map", "class_token": False},
}


def vit_of(**settings):
    return ViT(frozen_vit(**settings), None, class_token=False)


@pytest.fixture(params=KINDS)
def vit(request):
    return vit_of(**KINDS[request.param])


def test_a_mask_of_ones_gives_the_original_logits(vit):
    ones, baseline = torch.ones(2, *GRID).double(), torch.randn(16).double()
    expected = vit.model(pictures())
    assert torch.equal(masked_logits(vit, pictures(), ones, baseline), expected)
    assert torch.equal(patch_states(vit, pictures()).logits, expected)


def test_masking_with_the_blank_embedding_is_fading_those_pixels_to_the_mean(vit):
    masks = torch.rand(2, *GRID).double()
    pixels = F.interpolate(masks[:, None], scale_factor=4)
    faded = pixels * pictures() + (1 - pixels) * vit.model.mean
    found = masked_logits(vit, pictures(), masks, vit.blank_embedding())
    assert torch.allclose(found, vit.model(faded))
    assert not torch.allclose(found, vit.model(pictures()), atol=1e-3)


def test_the_states_are_the_bare_patches_and_timms_own_intermediates(vit):
    inputs = vit.model.normalize(pictures())
    states = [state.movedim(-1, 1) for state in patch_states(vit, pictures()).states]
    blocks = vit.network.forward_intermediates(inputs, intermediates_only=True)
    assert len(states) == 5
    assert torch.equal(states[0], vit.network.patch_embed.proj(inputs))
    if not hasattr(vit.network, "dist_token"):
        assert all(map(torch.allclose, states[2:], blocks))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in vit.model.modules())


def test_the_second_state_adds_the_position():
    vit = vit_of()
    bare, placed, *_ = patch_states(vit, pictures()).states
    assert torch.allclose(placed - bare, vit.network.pos_embed[:, 1:].unflatten(1, GRID))


def test_a_network_of_any_size_gives_the_grid_of_its_images():
    vit, images = vit_of(dynamic_img_size=True), pictures(2, (20, 8))
    assert {state.shape for state in patch_states(vit, images).states} == {(2, 5, 2, 16)}
    nothing = masked_logits(vit, images, torch.zeros(2, 5, 2).double(), torch.randn(16).double())
    assert torch.allclose(nothing[0], nothing[1])


def test_gradients_reach_the_mask_and_the_baseline():
    vit = vit_of(depth=1)
    inputs = torch.rand(1, *GRID).double().requires_grad_(), torch.randn(16).double()
    assert torch.autograd.gradcheck(
        lambda masks, baseline: masked_logits(vit, pictures(1), masks, baseline),
        (inputs[0], inputs[1].requires_grad_()),
        fast_mode=True,
    )
