import pytest
import torch
from scipy.integrate import quad
from scipy.special import expit, logit
from timm.models.swin_transformer import SwinTransformer

from lightning_xai.core import InputError, UnsupportedModelError
from lightning_xai.methods import DiffMask
from lightning_xai.methods.diffmask.network import HardConcrete
from lightning_xai.models.vit.trace import masked_logits, patch_states
from tests.methods.diffmask.small import classifier, data, diffmask, trainer, varied
from tests.models.tiny_vits import RELATIVE, VARIANTS, tiny_cnn

COINS = [HardConcrete(), HardConcrete(2 / 3, -0.1, 1.1), HardConcrete(1.5, -1e-3, 3)]
BATCH = data().dataset("test").batch(range(11))


def locations(module):
    return module.masker.gates(patch_states(module._vit(module.model), BATCH.images).states)


@pytest.mark.parametrize("coin", COINS, ids=str)
def test_the_chance_of_a_nonzero_vote_and_its_mean_match_sampling(coin):
    places = torch.tensor([-6.0, -2, 0, 1, 4])
    samples = coin.sample(places.expand(100_000, -1))
    assert samples.min() == 0
    assert samples.max() <= 1
    assert torch.allclose(coin.log_nonzero(places).exp(), (samples > 0).float().mean(0), atol=0.006)
    assert torch.allclose(coin.mean(places), samples.mean(0), atol=0.006)


@pytest.mark.parametrize("coin", COINS, ids=str)
@pytest.mark.parametrize("place", [-12.0, -1.0, 3.0, 20.0])
def test_the_mean_is_the_integral_of_the_tail(coin, place):
    def tail(level):
        return expit(place - coin.temperature * logit((level - coin.low) / (coin.high - coin.low)))

    assert coin.mean(torch.tensor(place)).item() == pytest.approx(quad(tail, 0, 1)[0], abs=2e-6)


def test_the_maps_at_each_depth_match_the_sampled_masks():
    module = varied()
    places = locations(module).detach()[3:4]
    for depth in range(4):
        masks, log_kept = module.masker.sample(
            places.expand(20_000, -1, -1, -1), torch.tensor([depth])
        )
        expected, nonzero = (module.masker.maps(places, rule) for rule in ("expected", "nonzero"))
        assert torch.allclose(expected[0, depth], masks.mean(0), atol=0.015)
        assert torch.allclose(nonzero[0, depth], (masks > 0).float().mean(0), atol=0.015)
        assert torch.allclose(nonzero[0, depth], log_kept[0].exp())


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("share", [0.05, 0.6])
def test_the_first_masks_remove_the_share_that_was_asked_for(share, standardize):
    module = diffmask(initial_masked=share, standardize=standardize, stretch=(-0.1, 1.2))
    masks, _ = module.masker.sample(locations(module).repeat(300, 1, 1, 1), torch.tensor([3]))
    assert (masks == 0).float().mean().item() == pytest.approx(share, abs=0.01)


def test_a_gate_is_the_papers_equation_on_the_bare_embedding_and_its_own_state():
    gates = varied(standardize=False, scale=7).masker.gates
    states = list(torch.randn(4, 2, 3, 3, 16))
    for depth, (first, _, last) in enumerate(gates.mlps):
        hidden = (torch.cat([states[0], states[depth]], -1) @ first.weight.T + first.bias).tanh()
        expected = 7 * (hidden @ last.weight[0]).tanh() + 3
        assert torch.allclose(gates(states)[:, depth], expected, atol=1e-5)


def test_the_map_is_that_of_the_chosen_depth_and_rule():
    def explained(**options):
        return varied(**options).attribute(BATCH.images, BATCH.labels[:, None])[:, 0]

    module = varied()
    maps = module.depth_maps(module.model, BATCH.images)
    assert maps.shape == (11, 4, 3, 3)
    assert (maps.diff(dim=1) <= 0).all()
    assert torch.equal(explained(), maps[:, 3])
    assert torch.equal(explained(depth=1), maps[:, 1])
    assert (explained(inference="nonzero") > maps[:, 3]).all()


def test_the_logged_scores_are_those_of_the_hard_mask_at_each_depth():
    module = varied(depth=2, score_depths=True)
    scores = module.test_step(BATCH, 0).scores
    (logged,) = trainer().test(module, data(), verbose=False)
    before = module.model(BATCH.images).softmax(1)
    for depth, suffix in [(2, ""), (0, "_depth_00"), (3, "_depth_03")]:
        kept = (module.depth_maps(module.model, BATCH.images)[:, depth] > 0.5).float()
        vit, baseline = module._vit(module.model), module.masker.baseline.detach()
        after = masked_logits(vit, BATCH.images, kept, baseline).softmax(1)
        expected = {
            "kl": (before * (before / after).log()).sum(1).mean(),
            "kept": kept.mean(),
            "agreement": (before.argmax(1) == after.argmax(1)).float().mean(),
        }
        for name, value in expected.items():
            assert logged[f"test/{name}{suffix}"] == pytest.approx(value.item(), abs=1e-5)
    assert 0 < logged["test/kept"] < logged["test/kept_depth_00"]
    for name in ("kl", "kept", "agreement", "faithful"):
        assert scores["diffmask", name].mean() == pytest.approx(logged[f"test/{name}"], abs=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        VARIANTS["registers"] | {"dynamic_img_size": True},
        VARIANTS["distilled"],
        VARIANTS["one logit"],
        {"global_pool": "avg", "class_token": False},
        RELATIVE["eva"],
    ],
    ids=["registers", "distilled", "one logit", "averaged", "eva"],
)
def test_one_step_reaches_every_parameter_on_any_vit(settings):
    module = varied(classifier=classifier(**settings), draw="none")
    module.training_step(BATCH, 0).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in module.parameters())


def test_a_cnn_and_a_windowed_transformer_are_refused():
    swin = SwinTransformer(img_size=32, embed_dim=8, depths=(1,), num_heads=(1,), window_size=4)
    for network in (tiny_cnn(), swin):
        with pytest.raises(UnsupportedModelError, match=r"^DiffMask cannot explain.*Grad-CAM"):
            DiffMask(network)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"stretch": (0.0, 1.0)}, "lower limit below 0"),
        ({"stretch": (-0.2, 0.9)}, "upper one of 1 or more"),
        ({"stretch": (-0.2,)}, "two limits"),
        ({"temperature": 0}, "temperature is 0"),
        ({"margin": 0}, "margin is 0"),
        ({"initial_masked": 1}, "initial_masked is 1"),
        ({"depth": 4}, "0 to 3 for this ViT"),
        ({"inference": "mean"}, "'expected', 'nonzero'"),
        ({"multiplier": 300}, "max_multiplier"),
        ({"multiplier_lr": 0}, "multiplier_lr is 0"),
    ],
    ids=str,
)
def test_impossible_settings_are_refused_before_training(setting, message):
    with pytest.raises(InputError, match=message):
        diffmask(**setting)
