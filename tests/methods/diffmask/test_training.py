import multiprocessing
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision

from lightning_xai.core import CheckpointError, InputError, UnsupportedModelError
from lightning_xai.methods import DiffMask, Learned
from lightning_xai.methods.diffmask.network import HardConcrete
from tests.methods.diffmask.small import classifier, data, diffmask, fit, trainer, varied, weights
from tests.methods.tiny import changed, state

BATCH = data().dataset("test").batch(range(11))


@pytest.fixture(autouse=True)
def _seeded_as_by_the_command(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


@pytest.fixture
def no_noise(monkeypatch):
    """Make a step depend on its images alone."""
    monkeypatch.setattr(HardConcrete, "sample", HardConcrete.mean)


def first_gradients(**options):
    """Return the gradients that the first step used: those of the masker, and that of λ."""
    module = varied(draw="none")
    optimizer = fit(module, max_steps=1, limit_val_batches=0, **options).optimizers[0]
    used = {p: optimizer.state[p]["exp_avg"].flatten() / 0.1 for p in module.parameters()}
    return torch.cat([used[p] for p in module.masker.parameters()]), -used[module.multipliers]


def last(folder):
    return ModelCheckpoint(folder, "last", enable_version_counter=False)


def test_training_changes_all_of_diffmask_and_nothing_of_the_classifier():
    module = diffmask(classifier=classifier(drop_rate=0.5, drop_path_rate=0.5))
    own, frozen, logits = state(module), state(module.model), module(BATCH.images)
    fitted = fit(module)
    assert fitted.global_step == fitted.optimizers[0].param_groups[0]["steps"] == 4
    assert changed(own, module) == set(own)
    assert not changed(frozen, module.model)
    assert torch.equal(module.train()(BATCH.images), logits)
    assert all(name.startswith(("masker.", "multipliers")) for name in own)
    names = ("kl", "kept", "agreement", "multiplier")
    wanted = {f"train/{name}_depth_0{depth}" for name in names for depth in range(4)}
    assert wanted <= set(fitted.callback_metrics)


@pytest.mark.parametrize(("margin", "direction"), [(1e-6, 1), (100, -1)])
def test_each_multiplier_follows_its_constraint(margin, direction):
    module = diffmask(margin=margin, initial_masked=0.8)
    fit(module, limit_val_batches=0)
    assert ((module.multipliers - 2).sign() == direction).all()


@pytest.mark.parametrize(("draw", "depths"), [("image", 4), ("batch", 1), ("none", 1)])
def test_a_step_moves_only_the_multipliers_of_the_depths_drawn(draw, depths):
    module = varied(draw=draw)
    module.training_step(data().dataset("train").batch(range(32)), 0).backward()
    drawn = module.multipliers.grad.nonzero()[:, 0]
    assert len(drawn) == depths
    assert (module.masker.gates.offsets.grad != 0).tolist() == [d <= drawn[-1] for d in range(4)]
    assert draw != "none" or drawn == 3


@pytest.mark.parametrize(("penalty", "expected"), [("share", 0.7), ("log", -0.356675)])
def test_the_loss_is_the_penalty_plus_the_weighted_violation(penalty, expected):
    module = diffmask(penalty=penalty, draw="none", initial_masked=0.3, multiplier=2, margin=0.1)
    loss = module.training_step(BATCH, 0).item()
    kl = module.train_effects.take()[3].kl.item()
    assert loss == pytest.approx(expected + 2 * (kl - 0.1), abs=1e-5)


@pytest.mark.usefixtures("no_noise")
def test_accumulating_two_half_batches_is_one_step_on_the_whole():
    whole, halves = varied(draw="none"), varied(draw="none")
    fit(whole, data(64, batch_size=8))
    fitted = fit(halves, data(64, batch_size=4), accumulate_grad_batches=2)
    assert fitted.global_step == fitted.optimizers[0].param_groups[0]["steps"] == 8
    assert torch.allclose(weights(whole), weights(halves), atol=1e-4)


@pytest.mark.usefixtures("no_noise")
def test_clipping_bounds_the_gradient_of_the_masker_and_leaves_that_of_the_multipliers():
    free, violation = first_gradients()
    clipped, same = first_gradients(gradient_clip_val=1e-3)
    assert torch.allclose(clipped, 1e-3 * free / free.norm(), atol=1e-8)
    assert torch.equal(same, violation)
    assert violation.abs().max() > 1e-3


@pytest.mark.usefixtures("no_noise")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_steps_on_unscaled_and_then_clipped_gradients(precision):
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if precision == "16-mixed" else None
    exact, violation = first_gradients(gradient_clip_val=0.1)
    plugin = MixedPrecision(precision, "cpu", scaler)
    rounded, near = first_gradients(gradient_clip_val=0.1, plugins=[plugin])
    assert rounded.norm().item() == pytest.approx(0.1, 1e-3)
    assert torch.cosine_similarity(rounded, exact, 0) > 0.95
    assert torch.allclose(near, violation, rtol=0.1)


def test_a_step_that_the_scaler_skips_moves_nothing_and_is_not_counted():
    module, seen = varied(), []
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**60, backoff_factor=2.0**-56)
    start = weights(module)
    watch = LambdaCallback(on_train_batch_end=lambda *_: seen.append(weights(module)))
    fitted = fit(module, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], callbacks=[watch])
    assert torch.equal(seen[0], start)
    assert not torch.equal(seen[1], start)
    assert fitted.optimizers[0].param_groups[0]["steps"] == 3


def test_a_cosine_lowers_the_rates_of_the_gates_and_the_baseline_only():
    rates = []

    def note(trainer, *_):
        rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])

    module = diffmask(schedule="cosine", lr=0.1, baseline_lr=0.2, multiplier_lr=0.3)
    fit(module, limit_val_batches=0, callbacks=[LambdaCallback(on_train_batch_end=note)])
    assert rates[::2] == [
        pytest.approx([0.1, 0.1, 0.2, 0.3]),
        pytest.approx([0.05, 0.05, 0.1, 0.3]),
    ]
    with pytest.raises(InputError, match="needs to know when training ends"):
        fit(module, max_epochs=-1)


@pytest.mark.usefixtures("no_noise")
def test_weight_decay_shrinks_the_layers_of_the_gates_and_nothing_else():
    plain, decayed = (varied(warmup_steps=0, weight_decay=decay) for decay in (0, 5))
    start = weights(plain.masker.gates.mlps)
    for module in (plain, decayed):
        fit(module, max_steps=1, limit_val_batches=0)
    assert all(".mlps." in name for name in changed(state(plain), decayed))
    shrinkage = weights(plain.masker.gates.mlps) - weights(decayed.masker.gates.mlps)
    assert torch.allclose(shrinkage, 0.01 * 5 * start, atol=1e-6)


def test_a_resumed_run_ends_exactly_where_the_whole_run_does(tmp_path):
    whole, resumed = diffmask(), diffmask()
    history = fit(whole, max_epochs=2).callbacks[-1].validations
    fit(diffmask(), enable_checkpointing=True, callbacks=[last(tmp_path)])
    options = {"enable_checkpointing": True, "callbacks": [last(tmp_path)]}
    with pytest.warns(UserWarning, match="exists and is not empty"):
        fitted = fit(resumed, ckpt_path=tmp_path / "last.ckpt", max_epochs=2, **options)
    assert torch.equal(weights(resumed), weights(whole))
    assert fitted.callbacks[0].validations == history


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_two_ranks_draw_differently_and_keep_equal_weights_and_multipliers(tmp_path):
    command = [sys.executable, "-m", "tests.methods.diffmask.two_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first["draw"] != second["draw"]
    assert torch.equal(first["weights"], second["weights"])
    assert first["steps"] == 8
    assert first["logged"] == second["logged"]
    module = varied(cut="auto")
    module.cut.fill_(first["logged"]["val/cut"])
    assert (first["weights"][:4] != module.multipliers).all()
    torch.nn.utils.vector_to_parameters(first["weights"], module.parameters())
    for name, value in trainer().validate(module, data(), verbose=False)[0].items():
        assert first["logged"][name] == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize(
    ("spoiled_batch", "name"), [(0, "gates.offsets"), (3, "gates.offsets"), (3, "baseline")]
)
def test_weights_that_are_not_finite_stop_the_run_and_leave_the_last_good_checkpoint(
    tmp_path, spoiled_batch, name
):
    def spoil(trainer, module, outputs, batch, index):
        if (trainer.current_epoch, index) == (1, spoiled_batch):
            module.masker.get_parameter(name).data.fill_(torch.nan)

    callbacks = [last(tmp_path), LambdaCallback(on_train_batch_end=spoil)]
    with pytest.raises(InputError, match=r"The loss is nan.*checkpoints so far are kept"):
        fit(diffmask(), max_epochs=3, enable_checkpointing=True, callbacks=callbacks)
    kept = torch.load(tmp_path / "last.ckpt")
    assert kept["epoch"] == 0
    assert all(tensor.isfinite().all() for tensor in kept["state_dict"].values())


class TestCheckpoint:
    @pytest.fixture
    def trained(self, tmp_path):
        module = varied()
        fit(module, limit_val_batches=0).save_checkpoint(tmp_path / "first.ckpt")
        return module, tmp_path / "first.ckpt"

    def test_it_explains_its_own_classifier_at_an_adjustable_depth(self, trained):
        module, path = trained
        learned = Learned(path, settings={"classifier": classifier(), "depth": 1})
        maps = module.depth_maps(module.model, BATCH.images)
        assert torch.allclose(learned(classifier(), BATCH.images).values, maps[:, 1:2], atol=1e-6)
        with pytest.raises(UnsupportedModelError, match="another classifier"):
            learned(classifier(init_values=1.0), BATCH.images)

    def test_it_is_refused_for_another_classifier(self, trained):
        other = classifier(init_values=1.0)
        with pytest.raises(CheckpointError, match="another classifier"):
            DiffMask.load_from_checkpoint(trained[1], classifier=other)
        with pytest.raises(CheckpointError, match="another classifier"):
            fit(diffmask(classifier=other), ckpt_path=trained[1], max_epochs=2)

    def test_a_run_that_continues_from_it_has_its_own_rates(self, trained):
        fitted = fit(varied(lr=0.5, multiplier_lr=0.7), ckpt_path=trained[1], max_epochs=2)
        assert [group["lr"] for group in fitted.optimizers[0].param_groups][::3] == [0.5, 0.7]

    def test_another_classifier_of_its_shape_can_start_from_it(self, trained, tmp_path):
        first, path = trained
        other = classifier(num_classes=3)
        second = diffmask(classifier=other, start_from=path, multiplier=9)
        assert torch.equal(weights(second.masker), weights(first.masker))
        assert (second.multipliers == 9).all()
        with pytest.raises(CheckpointError, match=r"start_from.*5 gates"):
            diffmask(classifier=classifier(depth=3), start_from=path)
        fit(second, limit_val_batches=0).save_checkpoint(tmp_path / "second.ckpt")
        path.unlink()
        loaded = DiffMask.load_from_checkpoint(tmp_path / "second.ckpt", classifier=other)
        assert torch.equal(weights(loaded), weights(second))
