import numpy as np
import pytest
import torch

from lightning_xai.core import InputError
from lightning_xai.methods import DiffMask
from lightning_xai.methods.diffmask.convergence import MaskEffect
from lightning_xai.methods.diffmask.cut import CUTS, CutSearch
from tests.methods.diffmask.small import classifier, data, diffmask, fit, trainer, varied


def chosen(divergences, margin, parts=1):
    search = CutSearch(margin)
    for part in torch.as_tensor(divergences, dtype=torch.float32).chunk(parts, 1):
        search.update([MaskEffect(row, row * 0, row * 0) for row in part])
    return search.compute()[0]


def test_the_cut_leaves_two_standard_errors_within_the_margin():
    divergences = np.array(CUTS)[:, None] * np.random.default_rng(0).exponential(size=30)
    bounds = divergences.mean(1) + 2 * divergences.std(1, ddof=1) / np.sqrt(30)
    assert chosen(divergences, bounds[6] * 1.001, parts=4) == CUTS[6]
    assert chosen(divergences, bounds[6] * 0.999, parts=4) == CUTS[5]
    assert (chosen(divergences, 1e-9), chosen(divergences, 9)) == (CUTS[0], CUTS[-1])


def test_a_lucky_cut_above_one_that_misses_is_not_taken():
    divergences = np.zeros((len(CUTS), 4))
    divergences[3] = 1
    assert chosen(divergences, 0.1) == CUTS[2]


def test_validation_reports_the_cut_that_the_checkpoint_keeps(tmp_path):
    module = varied(cut="auto", margin=0.02)
    fitted = fit(module)
    logged = {name: float(value) for name, value in fitted.callback_metrics.items()}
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


@pytest.mark.parametrize("cut", [0.0, 1, "best"])
def test_a_cut_outside_the_maps_range_is_refused(cut):
    with pytest.raises(InputError, match="between 0 and 1, or auto"):
        diffmask(cut=cut)
