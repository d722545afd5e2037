"""ROAD, single deletion, infidelity and the common grid, beside their oracles."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from captum.metrics import infidelity as captum_infidelity
from pytorch_grad_cam.metrics.road import NoisyLinearImputer, ROADCombined
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget
from scipy.stats import spearmanr

from lightning_xai.core import Attribution, ModelRunner
from lightning_xai.core.cells import cell_means
from lightning_xai.explainers import Occlusion
from lightning_xai.methods import Classification
from lightning_xai.metrics import (
    ROAD,
    Deletion,
    infidelity,
    insertion_minus_deletion,
    negative_perturbation,
    road,
    single_deletion,
)
from lightning_xai.metrics.imputation import impute
from tests.methods import tiny
from tests.metrics.planted import convnet, maps, spot, weighted

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__")  # In grad-cam's imputer.


def shown_to(model, work):
    """Return the images, in [0, 1], that went through the model in its last passes."""
    seen, forward = [], model.network.forward

    def recorded(inputs):
        seen.append(inputs.detach() * model.std + model.mean)
        return forward(inputs)

    model.network.forward, model.speed = recorded, "plain"
    work()
    return torch.cat(seen)


@pytest.mark.parametrize("size", [(64, 64), (37, 90), (2, 9)])
@pytest.mark.parametrize("cells", [2, 9, 90])
def test_the_fill_is_that_of_grad_cams_sparse_solver(size, cells):
    images = F.interpolate(torch.rand(3, 3, 8, 8), size, mode="bilinear")
    order = F.interpolate(torch.rand(3, 1, cells, cells), size, mode="bilinear").flatten(1)
    shares = torch.tensor([0.1, 0.5, 0.9])[:, None]
    removed = (order.argsort().argsort() < shares * order.shape[1]).view(3, 1, *size)
    found = impute(images, removed)
    for image, holes, filled in zip(images, removed, found, strict=True):
        expected = NoisyLinearImputer(noise=0)(image, ~holes[0] * 1.0)
        assert (filled - expected).abs().max() < 1e-3
        assert torch.equal(impute(image[None], holes[None])[0], filled)
    assert torch.equal(found * ~removed, images * ~removed)


def test_the_fill_reaches_across_a_large_image_from_one_pixel():
    image, removed = torch.rand(1, 1, 384, 384), torch.ones(1, 1, 384, 384, dtype=torch.bool)
    removed[..., 0] = removed[..., -1] = False
    image[..., 0], image[..., -1] = 0, 1
    assert (impute(image, removed) - torch.linspace(0, 1, 384)).abs().max() < 5e-3
    removed[:], removed[..., 7, 9] = True, False
    assert (impute(image, removed) - image[..., 7, 9]).abs().max() < 1e-5


def test_road_is_grad_cams_combined_score():
    model, images, values = convnet(), torch.rand(3, 3, 20, 20), torch.rand(3, 20, 20)
    values = F.avg_pool2d(values[:, None], 5, 1, 2)[:, 0]
    peer = ROADCombined(list(range(10, 100, 10)))
    targets = [ClassifierOutputSoftmaxTarget(1)] * 3
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn_like", torch.zeros_like)
        expected = peer(model.normalize(images), values.numpy(), targets, model.network)
    found = road(model, images, maps(values, 1), noise=0)[:, 0]
    assert abs(expected).max() > 0.003
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_road_rewards_the_true_map_and_negates_for_its_reverse():
    model, images, truth = spot()
    true_map = truth + 1e-3 * torch.rand_like(truth)
    scores = road(model, images, maps(true_map))
    assert (scores > 0.4).all()
    torch.testing.assert_close(road(model, images, maps(-true_map)), -scores, atol=1e-3, rtol=0)


def test_roads_noise_is_in_the_models_units_and_only_on_the_fill():
    model, grey = convnet(), torch.full((1, 3, 40, 40), 0.5)
    seen = shown_to(model, lambda: ROAD(points=3, noise=0.1)(model, grey, maps(torch.rand(40, 40))))
    noise = ((seen[-6:] - 0.5) / model.std).flatten(1)
    is_filled = noise.abs() > 1e-5
    assert is_filled.float().mean(1).tolist() == pytest.approx([0.25, 0.5, 0.75] * 2, abs=0.002)
    assert noise[is_filled].std() == pytest.approx(0.1, rel=0.05)


def test_single_deletion_is_scipys_correlation_and_its_passes_serve_every_map():
    model, images = convnet(), torch.rand(2, 3, 12, 16)
    targets, values = torch.tensor([[0, 2], [3, 1]]), torch.randn(2, 2, 12, 16).round()
    with ModelRunner(model) as runner:
        found = single_deletion(model, images, Attribution(values, targets))
        single_deletion(model, images, Attribution(-values, targets))
    assert runner.passes == 2 * 17
    for (row, column), target in np.ndenumerate(targets):
        falls, sums = [], []
        for top, left in np.ndindex(4, 4):
            cell = ..., slice(3 * top, 3 * top + 3), slice(4 * left, 4 * left + 4)
            inputs = model.normalize(images[row, None])
            inputs[cell] = 0
            falls.append(float((model(images)[row] - model.logits(inputs)[0])[target].detach()))
            sums.append(float(values[row, column][cell].sum()))
        assert found[row, column] == pytest.approx(spearmanr(falls, sums).statistic, abs=1e-6)


def test_single_deletion_of_occlusion_a_flat_map_and_a_blind_model():
    model, images = convnet(), torch.rand(2, 3, 16, 16)
    occlusion = Occlusion(window=4, stride=4)(model, images, 0)
    assert single_deletion(model, images, occlusion).tolist() == [[1], [1]]
    flat = maps(torch.full((2, 7, 7), 0.3))
    assert single_deletion(model, images, flat).tolist() == [[0], [0]]
    assert single_deletion(weighted(torch.zeros(16, 16)), images, occlusion).isnan().all()


def test_in_domain_training_deletes_one_cell_of_half_the_images():
    module, counts = tiny.classification(delete_cell=4), {}

    def record(_, inputs):
        is_blank = (inputs[0] == module.model.mean).all(1).unflatten(1, (4, -1))
        cells = is_blank.unflatten(3, (4, -1)).all(4).all(2).flatten(1)
        counts.setdefault(module.trainer.state.stage.value, []).append(cells)

    module.model.register_forward_pre_hook(record)
    tiny.fit(module, max_epochs=8)
    cells = torch.cat(counts["train"])
    assert cells.sum(1).max() == 1
    assert cells.any(1).float().mean() == pytest.approx(0.5, abs=0.15)
    assert cells.any(0).sum() > 10
    assert not torch.cat(counts["validate"]).any()
    with pytest.raises(ValueError, match="delete_cell is 1"):
        Classification(**tiny.DATA, architecture="test_resnet", delete_cell=1)


def test_infidelity_is_captums_given_the_same_squares():
    model, image = convnet(), torch.rand(1, 3, 16, 24)
    attribution = Occlusion(window=4, stride=2)(model, image, 1)
    found = []
    seen = shown_to(model, lambda: found.append(infidelity(model, image, attribution, samples=9)))
    copies = seen[-9:]
    squares = ((copies - image).abs() > 1e-5).any(1, keepdim=True)
    assert squares.sum((1, 2, 3)).tolist() == [16] * 9
    spread = attribution.values.expand(-1, 3, -1, -1) / 3
    removal = squares.expand(-1, 3, -1, -1).float(), copies
    expected = captum_infidelity(
        model, lambda _: removal, image, spread, target=1, n_perturb_samples=9, normalize=True
    )
    assert float(found[0]) == pytest.approx(float(expected), rel=1e-3)


def test_infidelity_is_zero_for_the_truth_at_any_scale_and_not_for_its_reverse():
    weights, images = torch.randn(16, 16), torch.rand(2, 3, 16, 16)
    model, truth = weighted(weights), images.mean(1) * weights
    exact, faint, reverse, empty = (
        infidelity(model, images, maps(factor * truth)) for factor in (1, 1e-25, -1, 0)
    )
    assert max(exact.max(), faint.max()) < 1e-8
    assert torch.equal(reverse, empty)
    assert empty.min() > 1


@pytest.mark.parametrize("metric", [insertion_minus_deletion, road, negative_perturbation])
def test_on_a_grid_only_the_cells_means_count(metric):
    model, images, coarse = convnet(), torch.rand(2, 3, 24, 24), torch.rand(2, 4, 4)
    detail = torch.tensor([[9.0, -9.0], [-9.0, 9.0]]).repeat(12, 12)
    fine = torch.kron(coarse, torch.ones(6, 6)) + detail
    options = {"reading": "probability"} if metric is negative_perturbation else {}
    on_grid = [metric(model, images, maps(one), grid=4, **options) for one in (coarse, fine)]
    assert torch.equal(*on_grid)
    assert not torch.allclose(metric(model, images, maps(fine), **options), on_grid[0])


def test_a_grid_removes_whole_cells_and_nearest_keeps_them_flat():
    weights = torch.arange(16.0).view(4, 4) / 60
    model, white = weighted(torch.kron(weights, torch.ones(3, 3)) / 9, -1), torch.ones(1, 3, 12, 12)
    left = 2 - torch.cat([torch.zeros(1), weights.flatten().flip(0).cumsum(0)])
    for options in ({"grid": 4}, {"upsampling": "nearest"}):
        metric = Deletion(reference="black", points=17, **options)
        curve = metric.scores(model, white, maps(weights)).curves[0, 0]
        torch.testing.assert_close(curve, (left - 1).sigmoid())
    smooth = Deletion(reference="black", points=17).scores(model, white, maps(weights)).curves
    assert not torch.allclose(smooth[0, 0], curve)


def test_cell_means_weigh_by_area_and_keep_ties():
    values = torch.rand(2, 7, 10)
    enlarged = values.repeat_interleave(4, 1).repeat_interleave(3, 2)
    torch.testing.assert_close(cell_means(values, (4, 3)), F.avg_pool2d(enlarged, (7, 10)))
    expected = F.interpolate(values[None], (14, 14), mode="bilinear")[0]
    torch.testing.assert_close(cell_means(values, (14, 14)), expected)
    assert len(cell_means(torch.full((37, 5), 0.3), (14, 14)).unique()) == 1
