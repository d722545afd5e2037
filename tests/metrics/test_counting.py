import pytest
import torch

from lightning_xai.core import Attribution, InputError
from lightning_xai.data import Counting, Synthetic
from lightning_xai.metrics import CountingFaithfulness, counting_faithfulness

BATCH = Counting(2, 2, 20, image_size=12).dataset("test").batch(range(20))
RED = BATCH.masks[..., ::4, ::4].float()
MIXED = ((BATCH.labels > 0) & (BATCH.labels < 9)).float()


def scores(values, scaling="none", images=BATCH.images):
    attribution = Attribution(values, torch.zeros(values.shape[:2], dtype=torch.long))
    return counting_faithfulness(attribution, images, scaling)[:, 0]


def test_the_red_cells_or_all_others_are_faithful_and_one_cell_more_or_less_is_not():
    assert scores(RED).all()
    assert scores(1 - RED).all()
    for cell in range(9):
        flipped = (RED.flatten(2) - torch.eye(9)[cell]).abs().view_as(RED)
        assert not scores(flipped).any()
        assert not scores(1 - flipped).any()


@pytest.mark.parametrize("scaling", ["none", "max", "range", "best"])
def test_a_blank_map_is_right_only_where_all_cells_or_none_are_red(scaling):
    assert torch.equal(scores(0 * RED, scaling), 1 - MIXED)


def test_each_scaling_meets_the_threshold_in_its_own_way():
    faint, raised = 0.1 * RED, 10 + RED
    assert torch.equal(scores(faint), 1 - MIXED)
    assert scores(faint, "max").all()
    assert torch.equal(scores(raised, "max"), 1 - MIXED)
    assert scores(raised, "range").all()
    assert torch.equal(scores(RED - 5, "max"), 1 - MIXED)
    uneven = RED * 10.0 ** -torch.arange(9.0).view(3, 3)
    assert not scores(uneven, "range")[BATCH.labels > 1].any()
    assert scores(uneven, "best").all()


def test_the_best_threshold_is_what_a_search_over_thresholds_finds():
    values = RED + 1.3 * torch.rand(RED.shape)
    cuts = [*values.flatten(1).T, torch.full((20,), -1.0)]
    found = torch.stack([scores((values > cut.view(-1, 1, 1, 1)).float()) for cut in cuts]).amax(0)
    assert 0.2 < found.mean() < 1
    assert torch.equal(scores(values, "best"), found)


def test_a_cell_is_the_mean_of_the_map_over_it_at_any_resolution():
    assert scores(BATCH.masks.float()).all()
    left_column = torch.zeros(1, 3, 12, 12)
    left_column[:, 0, :, :4] = left_column[:, 1, :, 4:] = 1
    # The left half of a 1×2 map covers the first cell and half of the second.
    assert scores(torch.tensor([[[[0.9, 0.0]]]]), images=left_column) == 1
    assert scores(torch.tensor([[[[0.9, 0.2]]]]), images=left_column) == 0


def test_a_map_that_is_not_finite_is_not_scored():
    values = RED.clone()
    values[1, 0, 0, 0] = torch.inf
    assert scores(values).isnan().tolist() == [row == 1 for row in range(20)]


def test_inputs_that_do_not_belong_together_are_refused():
    with pytest.raises(InputError, match="maps of 2 images for 20"):
        scores(RED[:2])
    with pytest.raises(InputError, match="not normalised"):
        scores(RED, images=2 * BATCH.images - 1)


@pytest.mark.parametrize("size", [32, 48])
def test_other_images_are_not_scored(size):
    other = Synthetic(2, 2, 2, image_size=size).dataset("test").batch(range(2)).images
    assert scores(RED[:4], images=torch.cat([other, 0 * other])).isnan().all()


def test_the_metric_is_the_mean_and_refuses_an_unknown_scaling():
    attribution = Attribution(0 * RED, BATCH.labels[:, None])
    metric = CountingFaithfulness()
    metric.update(attribution=attribution, images=BATCH.images, labels=BATCH.labels)
    assert metric.compute() == pytest.approx(0.2)
    with pytest.raises(InputError, match="'none', 'max', 'range', 'best'"):
        CountingFaithfulness("minmax")
