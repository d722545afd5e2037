import numpy as np
import pytest
import torch

from lightning_xai.core import InputError
from lightning_xai.methods import DiffMask
from lightning_xai.methods.diffmask.cut import highest_safe_cut
from tests.methods.diffmask.small import classifier, data, diffmask, fit, trainer, varied


def test_the_cut_leaves_two_standard_errors_within_the_margin():
    draws = np.random.default_rng(0).exponential(size=30)
    bound = draws.mean() + 2 * draws.std(ddof=1) / np.sqrt(30)
    # Crowded values, between which a grid of cuts would find nothing.
    maps = 0.5 + torch.linspace(0, 0.01, 5000, dtype=torch.float64)

    def chosen(margin):
        return highest_safe_cut(maps, lambda cut: 100 * (cut - 0.5) * torch.tensor(draws), margin)

    assert 0.4 - 1 / 250 < 100 * (chosen(0.4 * bound) - 0.5) <= 0.4
    assert chosen(1e-9) == 0


def test_validation_reports_the_cut_that_the_checkpoint_keeps(tmp_path):
    module = varied(cut="auto", margin=0.1)
    fitted = fit(module)
    logged = {name: float(value) for name, value in fitted.callback_metrics.items()}
    assert logged["val/kl"] < 0.1
    assert 0 < logged["val/kept"] < 1
    assert logged["val/cut"] != 0.5
    fitted.save_checkpoint(path := tmp_path / "auto.ckpt")
    loaded = DiffMask.load_from_checkpoint(path, classifier=classifier())
    (again,) = trainer().validate(loaded, data(), verbose=False)
    for name in ("val/cut", "val/kl", "val/kept"):
        assert again[name] == pytest.approx(logged[name], abs=1e-6)
    images = data().dataset("test").batch(range(11)).images
    kept = (loaded.depth_maps(loaded.model, images)[:, -1] > logged["val/cut"]).numpy().mean()
    (tested,) = trainer().test(loaded, data(), verbose=False)
    assert (tested["test/cut"], tested["test/kept"]) == pytest.approx((logged["val/cut"], kept))
    for cut in (0.5, "auto"):
        assert diffmask(start_from=path, cut=cut).cut == 0.5


def test_plain_loaders_are_refused_before_the_first_step():
    counting, fitting = data(), trainer()
    counting.setup()
    with pytest.raises(InputError, match="give the cut a number"):
        fitting.fit(diffmask(cut="auto"), counting.train_dataloader(), counting.val_dataloader())
    assert fitting.global_step == 0


@pytest.mark.parametrize("cut", [0.0, 1, "best"])
def test_a_cut_outside_the_maps_range_is_refused(cut):
    with pytest.raises(InputError, match="between 0 and 1, or auto"):
        diffmask(cut=cut)
