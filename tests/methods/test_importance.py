import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_xai.core import InputError
from lightning_xai.methods import EA, IA, PA
from lightning_xai.methods.importance.parts import Calibration
from lightning_xai.methods.importance.residual import Conv3x3, ResidualBlock
from tests.methods.tiny import NARROW, changed, ea, fit, ia, pa, settled, state


@pytest.fixture
def images():
    return torch.rand(3, 3, 32, 32)


def assert_one_embedding_follows_its_patch(module, size, patch_size):
    """Change the patch at the end of the first row, and see that only its embedding changes."""
    images, grid = torch.rand(2, 3, size, size), size // patch_size
    images[1] = images[0]
    images[1, :, :patch_size, -patch_size:] = 1
    importance, embeddings = module.eval().decompose(images)
    assert importance.shape == embeddings.shape[:3] == (2, grid, grid)
    differs = (embeddings[0] - embeddings[1]).abs().amax(2) > 1e-6
    assert differs.nonzero().tolist() == [[0, grid - 1]]
    assert torch.allclose(module.combine(importance, embeddings), module(images), atol=1e-5)


@pytest.mark.parametrize("make", [ia, ea])
def test_a_patch_embedding_ignores_the_other_patches(make, images):
    module = settled(make())
    others = torch.rand_like(images)
    others[1, :, 8:16, 24:32] = images[1, :, 8:16, 24:32]
    same = torch.isclose(module.decompose(images)[1], module.decompose(others)[1], atol=1e-6)
    assert same.all(3).nonzero().tolist() == [[1, 1, 3]]


@pytest.mark.parametrize("head", ["pooled", "conv"])
def test_ia_equals_the_formula_patch_by_patch(head, images):
    module = settled(ia(head=head))
    network, inputs = module.network, module.model.normalize(images)
    importance = network.importance_net(inputs)
    total = sum(
        importance[:, r, c, None]
        * network.component_net(inputs[..., 8 * r : 8 * r + 8, 8 * c : 8 * c + 8])
        for r, c in itertools.product(range(4), repeat=2)
    )
    assert torch.allclose(module(images), network.context_net.head(total / 4), atol=1e-5)
    assert 0 <= importance.min() < importance.max() <= 1


@pytest.mark.parametrize("make", [ia, ea, lambda: ea(context="transformer")])
def test_a_patch_of_no_importance_cannot_reach_the_logits(make, images):
    module = settled(make())
    importance, embeddings = module.decompose(images)
    importance = importance.detach().clone()
    importance[:, 2, 1] = 0
    logits = module.combine(importance, embeddings)
    reach = torch.autograd.grad(logits.square().sum(), embeddings)[0].abs().sum((0, 3))
    assert reach[2, 1] == 0
    assert reach.count_nonzero() > 8


@pytest.mark.parametrize(
    ("make", "sees_arrangement"),
    [(ia, False), (ea, True), (lambda: ea(context="transformer"), True)],
)
def test_only_ea_sees_the_arrangement(make, sees_arrangement, images):
    module = settled(make())
    parts = module.decompose(images)
    mirrored = module.combine(*(part.flip(2) for part in parts))
    assert torch.allclose(module.combine(*parts), mirrored, atol=1e-6) != sees_arrangement


def test_the_conv_head_moves_with_the_object():
    module = settled(ia(image_size=128))
    images = torch.full((2, 3, 128, 128), 0.5)
    images[0, :, 32:40, 40:48] = images[1, :, 56:64, 48:56] = torch.rand(3, 8, 8)
    first, second = module.decompose(images)[0]
    assert torch.allclose(first[3:6, 4:7], second[6:9, 5:8], atol=1e-5)
    assert not torch.allclose(first[3:6, 4:7], second[3:6, 4:7], atol=1e-3)


@pytest.mark.parametrize("make", [ea, pa])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_stage_two_leaves_importance_as_it_was_and_trains_the_rest(make, optimizer):
    first = settled(ia())
    untouched = state(first)
    module = make(first, optimizer=optimizer, weight_decay=0.5)
    before = state(module)
    fit(module)
    moved = changed(before, module)
    assert any("importance_net" in name and "running" in name for name in before)
    assert not any("importance_net" in name for name in moved)
    weights = {name for name, _ in module.named_parameters() if "importance_net" not in name}
    assert {name for name in weights if name.endswith("weight")} <= moved
    assert not changed(untouched, first)


@pytest.mark.parametrize("make", [ea, pa, lambda first: pa(first, architecture="resnet10t")])
def test_stage_two_has_the_maps_of_its_ia_whatever_its_normalisation(make, images):
    first = settled(ia())
    assert torch.allclose(
        make(first).train().decompose(images)[0], first.decompose(images)[0], atol=1e-4
    )


def test_ea_starts_from_the_components_of_its_ia(images):
    first = settled(ia())
    assert torch.equal(ea(first).eval().decompose(images)[1], first.decompose(images)[1])


def test_pa_at_threshold_zero_equals_its_backbone(images):
    module = settled(pa(threshold=0))
    expected = module.network.backbone(module.model.normalize(images))
    assert torch.allclose(module(images), expected, atol=1e-6)


@pytest.mark.parametrize("variant", ["original", "modified"])
@pytest.mark.parametrize("colour", [None, (0.0, 0.2, 1.0)])
def test_pa_blanks_exactly_the_patches_on_its_side(variant, colour, images):
    module = pa(threshold=0.5, variant=variant, blank_colour=colour).eval()
    module.network.backbone = nn.Identity()
    seen = module.network(module.model.normalize(images)) * module.model.std + module.model.mean
    importance = module.decompose(images)[0]
    expected = images.clone()
    for b, r, c in (importance < 0.5 if variant == "original" else importance > 0.5).nonzero():
        fill = module.model.mean[0] if colour is None else torch.tensor(colour)[:, None, None]
        expected[b, :, 8 * r : 8 * r + 8, 8 * c : 8 * c + 8] = fill
    assert 0 < (importance < 0.5).float().mean() < 1
    assert torch.allclose(seen, expected, atol=1e-6)


@pytest.mark.parametrize("patch_size", [4, 8, 16, 32, 56, 112])
@pytest.mark.parametrize("head", ["pooled", "conv"])
def test_every_size_in_the_paper_cuts_the_image_into_its_patches(patch_size, head):
    narrow = {"importance_widths": [4] * 9, "component_widths": [4] * 4}
    first = IA(patch_size, 16, head, num_classes=5, **narrow)
    module = EA(first, context_widths=[4] * 3, num_classes=5)
    assert_one_embedding_follows_its_patch(module, 224, patch_size)


@pytest.mark.parametrize("embedding_size", [16, 512])
def test_the_default_networks_have_the_papers_depths(embedding_size):
    module = EA(IA(embedding_size=embedding_size, num_classes=5), num_classes=5)
    depths = [
        sum(isinstance(m, ResidualBlock) for m in net.modules())
        for net in module.network.children()
    ]
    assert depths == [8, 3, 3]


@pytest.mark.parametrize(("size", "patch_size"), [(36, 12), (30, 5), (32, 32)])
def test_patches_that_are_no_power_of_two_work(size, patch_size):
    module = ia(image_size=size, patch_size=patch_size)
    assert_one_embedding_follows_its_patch(module, size, patch_size)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (1, 2), (2, 1), (3, 2)])
def test_the_shortcut_for_small_maps_is_the_convolution(shape):
    conv, features = Conv3x3(3, 5).double(), torch.randn(4, 3, *shape, dtype=torch.float64)
    ours, plain = conv(features), F.conv2d(features, conv.weight, padding=1)
    assert torch.allclose(ours, plain)
    gradients = [torch.autograd.grad(y.square().sum(), conv.weight)[0] for y in (ours, plain)]
    assert torch.allclose(*gradients)


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("share", [0.2, 0.5])
def test_calibration_meets_its_share_whatever_the_tail(skewed, share):
    calibration = Calibration(share, contrast=3)

    def scores():
        normal = 4 + 2 * torch.randn(64, 1, 8, 8)
        return (normal / 2).exp() if skewed else normal

    for _ in range(80):
        calibration(scores())
    result = calibration.eval()(scores())
    assert (result > 0).float().mean() == pytest.approx(share, abs=0.02)
    assert skewed or result.std() == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ia(patch_size=12), "image_size 24 or 36"),
        (lambda: ia(patch_size=0), "patch_size is 0"),
        (lambda: ia(component_strides=[1]), "same length"),
        (lambda: ia(important_share=40), "important_share"),
        (lambda: ia(head="mlp"), "'pooled' or 'conv'"),
        (lambda: ia(importance_net="os.system"), "not a subclass of ImportanceNet"),
        (lambda: ia()(torch.rand(2, 3, 32, 40)), "built for 32×32"),
        (lambda: ea(image_size=64), "image_size 32"),
        (lambda: ea(context="transformer", context_widths=[8, 16]), "one width"),
        (lambda: ea("ia.yaml"), "is a config"),
        (lambda: pa(threshold=10), "from 0 to 1"),
        (lambda: pa(blank_colour=(255, 0, 0)), "not to 255"),
    ],
)
def test_impossible_settings_are_refused(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


def test_a_loss_that_is_not_finite_stops_training():
    module = IA(8, 8, num_classes=8, image_size=32, lr=1e30, **NARROW)
    with pytest.raises(InputError, match=r"loss is nan.*--model\.lr"):
        fit(module)


@pytest.mark.parametrize("make", [ia, ea, pa])
def test_mixed_precision_trains_and_keeps_importance_in_float32(make, images):
    losses = []
    for precision in ("32-true", "bf16-mixed"):
        torch.manual_seed(0)
        module = make()
        before = state(module)
        trainer = fit(module, precision=precision, limit_train_batches=1)
        assert changed(before, module) & dict(module.named_parameters()).keys()
        losses.append(float(trainer.callback_metrics["train/loss"]))
    assert losses[1] == pytest.approx(losses[0], abs=0.05)
    assert losses[1] != losses[0]
    with torch.autocast("cpu", torch.bfloat16):
        importance = module.eval().decompose(images)[0]
    assert not importance.equal(importance.bfloat16().float())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("make", [ia, ea, pa])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_training_on_a_gpu_changes_the_weights(make, precision):
    module = make(optimizer="muon")
    before = state(module)
    fit(module, accelerator="cuda", devices=1, precision=precision)
    assert changed(before, module.cpu())


@pytest.mark.parametrize("variant", ["original", "modified"])
def test_a_masked_share_is_blanked_on_validation_and_its_threshold_is_stored(variant, tmp_path):
    module = pa(masked_share=0.25, variant=variant)
    trainer = fit(module, max_epochs=1)
    assert trainer.callback_metrics["val/masked_share"] == pytest.approx(0.25, abs=0.01)
    trainer.save_checkpoint(path := tmp_path / "pa.ckpt")
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(PA.load_from_checkpoint(path)(images), module.eval()(images))
    fit(changed_later := PA.load_from_checkpoint(path, threshold=0.9), max_epochs=1)
    assert changed_later.network.threshold == 0.9


def test_a_masked_share_refuses_a_threshold_and_an_importance_that_is_flat():
    assert pa().network.threshold == 0.1
    with pytest.raises(InputError, match=r"threshold would do nothing .* masked_share=null"):
        pa(masked_share=0.25, threshold=0.1)
    first = ia(important_share=None)
    for parameter in first.network.importance_net.parameters():
        parameter.data.zero_()
    with pytest.raises(InputError, match="No threshold blanks 25%"):
        fit(pa(first, masked_share=0.25))
