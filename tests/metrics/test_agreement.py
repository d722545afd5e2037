import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_xai.core import Attribution, InputError
from lightning_xai.metrics import (
    MacroIoU,
    Reproducibility,
    SegmentationDifference,
    Sparsity,
    macro_iou,
    reproducibility,
    segmentation_difference,
)


def maps(values):
    values = torch.as_tensor(values, dtype=torch.float32)
    values = values.reshape(-1, 1, *values.shape[-2:])
    return Attribution(values, torch.zeros(len(values), 1, dtype=torch.long))


# The 2×2 patches hold 1, 3/4 and 0 foreground above, and 1/2, 1/4 and 0 below.
MASK = torch.tensor(
    [[1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 0, 0], [1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0]], dtype=bool
)[None, None]
MAP = maps([[0.9, 0.5, 0.0], [0.7, 0.25, 0.6]])


def test_difference_equals_the_value_worked_by_hand():
    expected = (0.1 + 0.25 + 0 + 0.2 + 0 + 0.6) / 6
    assert SegmentationDifference()(MAP, MASK) == pytest.approx(expected)


def test_iou_equals_the_value_worked_by_hand_with_a_half_as_background():
    # Foreground: the map has cells 0, 3, 5 and the mask 0, 1. Background: 1, 2, 4 and 2, 3, 4, 5.
    assert MacroIoU()(MAP, MASK) == pytest.approx((1 / 4 + 2 / 5) / 2)


def test_sparsity_is_the_mean_importance():
    assert Sparsity()(MAP) == pytest.approx(2.95 / 6)


def test_reproducibility_equals_the_value_worked_by_hand():
    runs = [maps([[0.2, 0.5]]), maps([[0.4, 0.5]]), maps([[0.9, 0.5]])]
    assert Reproducibility()(runs) == pytest.approx(((0.09 + 0.01 + 0.16) / 2) ** 0.5 / 2)


@pytest.mark.parametrize("value", [0, 1])
def test_a_side_that_neither_map_nor_mask_has_is_left_out_of_iou(value):
    masks = torch.full((1, 1, 4, 4), value)
    assert macro_iou(maps(torch.full((2, 2), value)), masks) == 1
    assert macro_iou(maps(torch.full((2, 2), 1 - value)), masks) == 0


@given(st.integers(0, 2**31), st.integers(1, 4), st.integers(1, 4), st.integers(1, 3))
def test_scores_match_plain_loops(seed, rows, columns, patch):
    random = np.random.default_rng(seed)
    a = random.random((rows, columns)).astype(np.float32)
    mask = random.random((rows * patch, columns * patch)) < 0.5
    m = np.array(
        [
            [
                mask[r * patch : (r + 1) * patch, c * patch : (c + 1) * patch].mean()
                for c in range(columns)
            ]
            for r in range(rows)
        ]
    )
    cells = set(np.ndindex(rows, columns))
    found, true = {c for c in cells if a[c] > 0.5}, {c for c in cells if m[c] > 0.5}
    ious = [
        len(x & y) / len(x | y) for x, y in ((found, true), (cells - found, cells - true)) if x | y
    ]
    masks = torch.from_numpy(mask)[None, None]
    assert segmentation_difference(maps(a), masks).item() == pytest.approx(
        abs(m - a).mean(), abs=1e-6
    )
    assert macro_iou(maps(a), masks).item() == pytest.approx(np.mean(ious))


@pytest.mark.parametrize("metric", [SegmentationDifference, MacroIoU])
def test_the_batch_size_changes_no_bit(metric):
    attribution, masks = maps(torch.rand(11, 3, 3)), torch.rand(11, 1, 6, 6) > 0.5
    results = set()
    for size in (1, 4, 11):
        accumulated = metric()
        for start in range(0, 11, size):
            part = slice(start, start + size)
            accumulated.update(attribution=attribution[part], masks=masks[part])
        accumulated.update(attribution=attribution[:0], masks=masks[:0])
        results.add(accumulated.compute().item())
        assert accumulated.count == 11
    assert len(results) == 1


def test_each_target_is_scored_against_its_own_mask():
    values = torch.tensor([[[[1.0, 0.0]], [[0.0, 1.0]]]])
    attribution = Attribution(values, torch.tensor([[0, 1]]))
    assert segmentation_difference(attribution, values.bool()).tolist() == [[0, 0]]
    assert segmentation_difference(attribution, values[:, :1].bool()).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("attribution", "masks", "cause"),
    [
        (maps([[2.0, 0.0]]), MASK, r"in \[0, 1\]"),
        (maps([[torch.nan, 0.0]]), MASK, r"in \[0, 1\]"),
        (maps(torch.rand(3, 3)), MASK, "whole patches"),
        (MAP, MASK[0], "shape"),
        (MAP, MASK * 255, "other than 0 and 1"),
    ],
)
def test_input_that_would_give_a_wrong_score_is_refused(attribution, masks, cause):
    with pytest.raises(InputError, match=cause):
        segmentation_difference(attribution, masks)


@pytest.mark.parametrize("runs", [[MAP], [MAP, maps(torch.rand(3, 3))]])
def test_reproducibility_needs_several_runs_on_one_grid(runs):
    with pytest.raises(InputError, match="two or more runs"):
        reproducibility(runs)
