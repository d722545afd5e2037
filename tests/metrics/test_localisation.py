import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.classification import binary_average_precision

from lightning_xai import metrics
from lightning_xai.core import Attribution, Classifier, InputError
from lightning_xai.explainers import Centre, InputXGradient
from tests.metrics.planted import maps, spot

OVERLAPS = [metrics.region_iou, metrics.region_precision, metrics.region_recall, metrics.region_f1]
ALL = [metrics.region_attribution, metrics.pointing_game, *OVERLAPS]


def quadrants(side=24):
    cells = torch.eye(4, dtype=torch.bool).view(1, 4, 2, 2)
    return cells.repeat_interleave(side // 2, 2).repeat_interleave(side // 2, 3)


def test_scores_equal_the_values_worked_by_hand():
    attribution = maps([[4, 1, -3, 0], [0, 4, 2, 1]])
    masks = torch.tensor([[[[1, 1, 1, 1], [0, 0, 0, 0]]]])

    def scores(functions, **settings):
        return [f(attribution, masks, blur=False, **settings).item() for f in functions]

    assert scores(ALL) == pytest.approx([5 / 12, 1 / 2, 2 / 7, 2 / 5, 2 / 4, 4 / 9])
    assert scores(ALL, negatives="abs") == pytest.approx([8 / 15, 0.5, 3 / 7, 0.5, 3 / 4, 0.6])
    # The positive part's mean is 1.5, which three pixels exceed.
    assert scores(OVERLAPS, threshold="mean") == pytest.approx([1 / 6, 1 / 3, 1 / 4, 2 / 7])


@pytest.mark.parametrize("side", [1, 7, 24, 50])
@pytest.mark.parametrize("level", [1e-42, 0.3, 3e38])
def test_a_uniform_map_scores_chance_in_every_quadrant(side, level):
    attribution = maps(torch.full((1, 4, side, side), level))
    for function, expected in zip(ALL, [0.25, 0.25, 0.25, 0.25, 1, 0.4], strict=True):
        assert function(attribution, quadrants())[0].tolist() == pytest.approx([expected] * 4)
    assert not metrics.region_recall(attribution, quadrants(), threshold="mean").any()


@given(st.integers(0, 2**31), st.integers(2, 30), st.integers(2, 30), st.booleans())
def test_scores_match_opencvs_blur_and_sets_of_pixels(seed, rows, columns, clip):
    random = np.random.default_rng(seed)
    values = random.normal(0.1, 1, (rows, columns)).astype(np.float32)
    mask = random.random((30, 40)) < 0.3
    resized = cv2.resize(values.clip(0) if clip else values, (40, 30)).astype(float)
    h = cv2.GaussianBlur(resized, (11, 11), 0).clip(0)
    p, r = (set(np.flatnonzero(pixels)) for pixels in (h > 0, mask))
    both = len(p & r)
    expected = [h[mask].sum() / (h.sum() or 1), mask[h == h.max()].mean() * h.any()]
    expected += [
        both / len(p | r),
        both / (len(p) or 1),
        both / len(r),
        2 * both / (len(p) + len(r)),
    ]
    masks, negatives = torch.from_numpy(mask)[None, None], "clip" if clip else "keep"
    found = [function(maps(values), masks, negatives=negatives).item() for function in ALL]
    assert found == pytest.approx(expected, abs=2e-3)


@given(st.integers(0, 2**31))
def test_shares_of_regions_that_tile_the_image_add_up_to_one(seed):
    torch.manual_seed(seed)
    attribution = maps(torch.randint(-1, 3, (1, 1, 6, 6)).expand(1, 4, -1, -1))
    for function in (metrics.region_attribution, metrics.pointing_game, metrics.region_precision):
        assert function(attribution, quadrants()).sum() == pytest.approx(1)


@pytest.mark.parametrize("function", ALL)
def test_the_true_map_wins_and_its_reverse_loses(function):
    model, images, truth = spot()
    masks = truth[:, None] > 0
    found = InputXGradient()(model, images, 0)
    assert function(found, masks, blur=False).tolist() == [[1]] * 3
    assert function(maps(truth == 0), masks, blur=False).tolist() == [[0]] * 3
    assert (function(found, masks) >= function(Centre()(model, images), masks)).all()


@pytest.mark.parametrize("function", ALL)
def test_a_map_with_nothing_positive_scores_zero_and_an_empty_region_has_no_score(function):
    attribution = maps(torch.stack([torch.zeros(4, 4), -torch.rand(4, 4), torch.ones(4, 4)]))
    masks = torch.tensor([True, True, False]).view(3, 1, 1, 1).expand(3, 1, 8, 8)
    np.testing.assert_equal(function(attribution, masks)[:, 0].tolist(), [0, 0, np.nan])
    assert function(attribution[:0], masks[:0]).shape == (0, 1)


def test_patches_are_pooled_and_scaled_as_worked_by_hand():
    attribution = maps([[8, 8, 6, -2, -1, -3], [8, 8, 4, 0, 0, 0]])
    masks = torch.tensor([[[[1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 0, 0]]]])
    images = torch.rand(1, 3, 2, 6)
    # m is (1, 3/4, 0).
    importances = {"keep": (1, 2 / 8, 0), "clip": (1, 2.5 / 8, 0), "abs": (1, 3 / 8, 1 / 8)}
    for negatives, a in importances.items():
        settings = {"patch_size": 2, "negatives": negatives}
        difference = metrics.segmentation_difference(attribution, masks, **settings)
        assert difference.item() == pytest.approx((0.75 - a[1] + a[2]) / 3)
        assert metrics.macro_iou(attribution, masks, **settings).item() == 0.5
        assert metrics.sparsity(attribution, images, **settings).item() == pytest.approx(sum(a) / 3)


def test_a_map_on_the_patch_grid_is_not_blurred_and_a_coarser_one_is_resized():
    masks = quadrants()[:, :1]
    corner = maps([[5, 0], [0, 0]])
    assert metrics.segmentation_difference(corner, masks, patch_size=12) == 0
    expected = metrics.segmentation_difference(corner.resized((24, 24)), masks, patch_size=4)
    assert expected > 0
    torch.testing.assert_close(
        metrics.segmentation_difference(corner, masks, patch_size=4), expected
    )


def test_with_patches_an_empty_map_is_all_background_and_an_empty_mask_has_no_score():
    masks, empty = quadrants()[:, :1], maps(torch.zeros(5, 5))
    assert metrics.segmentation_difference(empty, masks, patch_size=4) == 0.25
    assert metrics.macro_iou(empty, masks & False, patch_size=4).isnan().all()
    assert metrics.macro_iou(empty[:0], masks[:0], patch_size=4).shape == (0, 1)


def test_patch_metrics_refuse_what_they_cannot_read():
    model = Classifier(torch.nn.Identity(), image_size=(24, 24))
    metrics.MacroIoU().check(model, Centre())
    metrics.MacroIoU(8).check(model, InputXGradient())
    with pytest.raises(InputError, match="Give it a patch_size"):
        metrics.MacroIoU().check(model, InputXGradient())
    with pytest.raises(InputError, match="does not divide 24×24"):
        metrics.Sparsity(16).check(model, Centre())
    with pytest.raises(InputError, match="Pass images too"):
        metrics.sparsity(maps(torch.rand(4, 4)), patch_size=2)
    with pytest.raises(InputError, match="Give a patch_size too"):
        metrics.Sparsity(negatives="abs")(maps(torch.rand(4, 4)))


@pytest.mark.parametrize("levels", [3, 1000])
def test_average_precision_is_that_of_torchmetrics_also_with_ties(levels):
    values, masks = torch.randint(levels, (3, 2, 9, 7)) / levels, torch.rand(3, 1, 9, 7) < 0.3
    shifted = Attribution(5 * values - 2, torch.zeros(3, 2, dtype=torch.long))
    expected = [
        [binary_average_precision(one, mask[0].long()).item() for one in own]
        for own, mask in zip(values, masks, strict=True)
    ]
    found = metrics.region_average_precision(shifted, masks)
    torch.testing.assert_close(found, torch.tensor(expected))


def test_average_precision_of_a_flat_map_is_chance_and_nothing_scores_without_a_region():
    flat, region = maps([[0.3] * 3] * 3), quadrants()[:, :1]
    assert metrics.region_average_precision(flat, region).item() == pytest.approx(0.25)
    assert metrics.region_average_precision(flat, region & False).isnan().all()
    assert metrics.region_average_precision(maps([[1, torch.nan]]), region).isnan().all()


def test_average_precision_on_a_grid_ranks_the_means_of_its_cells():
    values, masks = torch.randn(2, 1, 12, 12), torch.rand(2, 1, 12, 12) < 0.3
    speckled = Attribution(values, torch.zeros(2, 1, dtype=torch.long))
    means = values.abs().view(2, 3, 4, 3, 4).mean((2, 4), keepdim=True)
    flat = means.expand(2, 3, 4, 3, 4).reshape(2, 144).sigmoid()
    expected = [*map(binary_average_precision, flat, masks.view(2, 144).long())]
    found = metrics.RegionAveragePrecision("abs", grid=3).scores(speckled, masks).values
    torch.testing.assert_close(found[:, 0], torch.stack(expected))
    with pytest.raises(InputError, match="grid"):
        metrics.RegionAveragePrecision(grid=1)
