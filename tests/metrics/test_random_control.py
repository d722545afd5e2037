"""A metric that pools gets the random control on its own grid, and not a flat mean of pixels."""

import pytest
import torch

from lightning_xai import metrics
from lightning_xai.core import Attribution
from lightning_xai.explainers import Random
from tests.metrics.planted import convnet


def noise(images, **settings):
    return Random(**settings)(convnet(), images, 0)


@pytest.mark.parametrize(("patch_size", "grid"), [(8, (3, 6)), (12, (2, 4)), (1, (24, 48))])
def test_patch_metrics_score_what_a_draw_on_their_grid_scores(patch_size, grid):
    images, masks = torch.rand(5, 3, 24, 48), torch.ones(5, 1, 24, 48, dtype=torch.bool).triu(20)
    pairs = [(metrics.macro_iou, masks), (metrics.segmentation_difference, masks)]
    for score, other in [*pairs, (metrics.sparsity, images)]:
        expected = score(noise(images, grid=grid), other, patch_size=patch_size)
        assert torch.equal(score(noise(images), other, patch_size=patch_size), expected)


def test_the_iou_is_that_of_a_coin_and_not_that_of_a_map_of_ones():
    images, masks = torch.rand(40, 3, 56, 56), torch.zeros(40, 1, 56, 56, dtype=torch.bool)
    masks[..., :24] = True
    share = 24 / 56
    coin = sum(side / 2 / (side + (1 - side) / 2) for side in (share, 1 - share)) / 2
    found = metrics.macro_iou(noise(images), masks, patch_size=8).mean()
    assert found == pytest.approx(coin, abs=0.03)
    flat = metrics.macro_iou(noise(images, grid=None), masks, patch_size=8).mean()
    assert flat == pytest.approx(share / 2)


def test_the_counting_task_gets_a_draw_for_each_cell():
    red = (torch.rand(60, 1, 3, 3) < 0.1).float().repeat_interleave(8, 2).repeat_interleave(8, 3)
    images = torch.cat([red, 1 - red, 0 * red], 1)
    for scaling in ("none", "max", "range", "best"):
        expected = metrics.counting_faithfulness(noise(images, grid=(3, 3)), images, scaling)
        assert torch.equal(metrics.counting_faithfulness(noise(images), images, scaling), expected)


def test_a_resized_draw_is_pooled_like_any_map():
    images = torch.rand(2, 3, 16, 16)
    smooth = noise(images).resized((8, 8))
    plain = Attribution(smooth.values, smooth.targets)
    assert torch.equal(*(metrics.sparsity(maps, images, patch_size=4) for maps in (smooth, plain)))
