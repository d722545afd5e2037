import re
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from lightning_xai.core import Classifier, Explainer
from lightning_xai.methods import DiffMask, Learned
from lightning_xai.methods.diffmask.convergence import Validation, diagnosis
from tests.methods.diffmask.small import classifier, data, diffmask, fit, varied

GOOD, MISSED = Validation(0.05, 0.4, 2), Validation(0.3, 0.2, 7)
EMPTY, FULL = Validation(4, 0, 200), Validation(0, 1, 30)
READINGS = st.builds(
    Validation, st.floats(0, 0.3), st.integers(0, 20).map(lambda n: n / 20), st.just(1.0)
)


@given(st.lists(READINGS, min_size=1))
def test_the_lowest_selection_is_the_sparsest_within_the_margin_or_else_the_closest(validations):
    best = min(validations, key=lambda validation: validation.selection(0.1))
    masks = [validation for validation in validations if 0 < validation.kept < 1]
    within = [validation for validation in masks if validation.kl <= 0.1]
    assert (best.selection(0.1) < 1) == bool(within)
    if within:
        assert best in within
        assert best.kept == min(validation.kept for validation in within)
    elif masks:
        assert best.kl == pytest.approx(min(validation.kl for validation in masks))


def test_of_two_equally_sparse_masks_the_one_with_less_divergence_is_better():
    assert GOOD._replace(kl=0.01).selection(0.1) < GOOD.selection(0.1)


@pytest.mark.parametrize(
    ("validations", "message"),
    [
        ([FULL, MISSED], r"did not meet the margin of 0.1.*KL is 0.3.*ended at 7.*multiplier_lr"),
        ([FULL, FULL], r"masks nothing.*lower --model.multiplier"),
        ([FULL, EMPTY], r"masks every patch. No checkpoint is usable.*higher --model.multiplier"),
        ([GOOD, EMPTY], r"masks every patch. The best checkpoint is from before.*40%"),
        ([EMPTY._replace(kl=0.01)], r"masks every patch.*Lower --model.margin"),
    ],
)
def test_each_failure_is_named_with_its_remedy(validations, message):
    assert re.search(message, diagnosis(validations, 0.1))


def test_a_run_that_converged_at_some_point_and_did_not_collapse_needs_no_diagnosis():
    assert diagnosis([FULL, EMPTY, GOOD, MISSED], 0.1) is None


@pytest.mark.parametrize(("patience", "epochs"), [(2, 2), (None, 3)])
def test_a_run_that_keeps_masking_everything_stops_and_says_so(caplog, patience, epochs):
    module = diffmask(multiplier=0, initial_masked=0.999, margin=1e-3, patience=patience)
    fitted = fit(module, max_epochs=3, limit_train_batches=1, num_sanity_val_steps=1)
    assert fitted.current_epoch == epochs
    assert fitted.callback_metrics["val/selection"] == 2
    assert caplog.text.count("DiffMask collapsed") == 1


def test_a_young_map_that_is_faint_everywhere_does_not_stop_the_run():
    fitted = fit(diffmask(initial_masked=0.7, patience=1), max_epochs=2, limit_train_batches=1)
    assert (fitted.current_epoch, fitted.callback_metrics["val/kept"]) == (2, 0)


@given(READINGS)
def test_a_validation_has_a_caveat_exactly_when_it_cannot_be_chosen_as_converged(validation):
    assert (validation.caveat(0.1) is None) == (validation.selection(0.1) < 1)


@dataclass
class Mean(Explainer):
    parts: list

    def attribute(self, model, images, targets):
        return sum(part.attribute(model, images, targets) for part in self.parts)


@pytest.mark.parametrize(("margin", "caveat"), [(1e-9, "above its margin of 1e-09"), (50, None)])
@pytest.mark.parametrize("stored", [True, False], ids=["stored", "from the watch"])
def test_the_caveat_goes_with_the_checkpoint(tmp_path, caplog, margin, caveat, stored):
    module, path = varied(margin=margin), tmp_path / "best.ckpt"
    best = ModelCheckpoint(tmp_path, "best", "val/selection")
    fitted = fit(module, limit_train_batches=1, callbacks=best, enable_checkpointing=True)
    assert (fitted.callback_metrics["val/kl"] > margin) == bool(caveat)
    if not stored:
        checkpoint = torch.load(path)
        del checkpoint["lightning_xai"]["caveat"]
        torch.save(checkpoint, path)
    caplog.clear()
    learned = Learned(path, settings={"classifier": classifier()})
    assert learned.caveat == module.caveat == Mean([Mean([learned]), learned]).caveat
    assert caveat in learned.caveat if caveat else learned.caveat is None
    assert ("did not converge" in caplog.text) == bool(caveat)


def test_weights_that_no_validation_saw_are_marked(tmp_path):
    module = varied(margin=50)
    fitted = fit(module, limit_train_batches=3, val_check_interval=2)
    assert fitted.callback_metrics["val/selection"] < 1
    fitted.save_checkpoint(tmp_path / "end.ckpt", weights_only=True)
    loaded = DiffMask.load_from_checkpoint(tmp_path / "end.ckpt", classifier=classifier())
    assert "never validated" in loaded.caveat


def exact_counter():
    """A ViT built by hand: its MLP marks red cells, and its head rounds their number."""
    network = VisionTransformer(
        img_size=12,
        patch_size=4,
        num_classes=10,
        embed_dim=8,
        depth=1,
        num_heads=1,
        class_token=False,
        global_pool="avg",
        norm_layer=nn.Identity,
        act_layer=nn.ReLU,
    ).requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    network.patch_embed.proj.weight[:3] = torch.eye(3)[..., None, None] / 4**2
    mlp, counts = network.blocks[0].mlp, torch.arange(10)
    mlp.fc1.weight[0, :3] = torch.tensor([1, -1, -1])
    mlp.fc2.weight[3, 0] = 9
    # Up to a term that all classes share, the logit of c is −3·(n − c)².
    network.head.weight[:, 3], network.head.bias[:] = 6 * counts, -3 * counts**2
    return Classifier(network)


def test_on_a_model_that_only_counts_red_cells_it_learns_to_keep_exactly_those(caplog):
    # The baseline stays black, so that it can stand in for any cell but a red one.
    rates = {"lr": 0.02, "baseline_lr": 1e-5}
    module = diffmask(classifier=exact_counter(), hidden_width=16, multiplier=0.5, **rates)
    counting = data(320, batch_size=16)
    batch = counting.dataset("test").batch(range(11))
    assert torch.equal(module(batch.images).argmax(1), batch.labels)
    fitted = fit(module, counting, max_epochs=3, check_val_every_n_epoch=3)
    (logged,) = fitted.test(module, counting, verbose=False)
    assert logged["test/faithful"] == logged["test/agreement"] == 1
    kept = module.attribute(batch.images, batch.labels[:, None]) > 0.5
    assert torch.equal(kept, batch.masks[..., ::4, ::4])
    assert "DiffMask" not in caplog.text
