"""The parts of an intervention, each against an independent derivation."""

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from lightning_xai.auditing.images import Decisions
from lightning_xai.auditing.shortcuts.interventions import _control_shift, paired_effect
from lightning_xai.auditing.shortcuts.pixels import blur, box_of, fill, grow, paste


def square(top, left, side, size=32):
    mask = torch.zeros(size, size, dtype=torch.bool)
    mask[top : top + side, left : left + side] = True
    return mask


def test_blur_and_grow_equal_scipy():
    values = torch.rand(32, 40, generator=torch.Generator().manual_seed(0))
    inside = ndimage.gaussian_filter(np.ones((32, 40)), 1.5, mode="constant")
    expected = ndimage.gaussian_filter(values.double(), 1.5, mode="constant") / inside
    np.testing.assert_allclose(blur(values, 1.5), expected, atol=1e-5)
    grown = ndimage.binary_dilation(values > 0.99, np.ones((5, 5)))
    np.testing.assert_array_equal(grow(values > 0.99, 2), grown)


def test_a_fill_forgets_the_region_and_leaves_no_edge():
    ramp, masks = torch.linspace(0, 1, 32).expand(1, 3, 32, 32), square(10, 10, 8)[None]
    filled = fill(ramp.masked_fill(masks, 1.0), masks)
    assert torch.equal(filled, fill(ramp.masked_fill(masks, 0.0), masks))
    assert torch.equal(filled[..., ~masks[0]], ramp[..., ~masks[0]])
    assert (filled - ramp).abs().max() < 0.08


def test_a_paste_is_the_donor_inside_and_the_host_far_outside():
    masks = square(10, 12, 8)[None]
    pasted = paste(torch.zeros(1, 1, 32, 32), torch.ones(1, 1, 32, 32), masks)[:, 0]
    assert pasted[masks].min() == 1
    assert pasted[~grow(masks, 5)].max() == 0
    assert box_of(masks[0]) == (12 / 32, 10 / 32, 20 / 32, 18 / 32)


@pytest.mark.parametrize("corner", [(0, 0), (12, 12), (24, 3)])
def test_a_control_has_the_regions_shape_and_lies_elsewhere(corner):
    mask, generator = square(*corner, 8), torch.Generator().manual_seed(0)
    for _ in range(10):
        control = mask.roll(_control_shift(mask, generator).tolist(), (0, 1))
        left, top, right, bottom = box_of(control)
        assert (right - left, bottom - top) == (0.25, 0.25)
        assert not (control & mask).any()


@pytest.mark.parametrize("removes", [False, True])
def test_an_effect_is_scipys_paired_t_test(removes):
    rises = np.random.default_rng(0).normal([[0.4], [0.0]], 1, (2, 20))
    effect = paired_effect(rises, rises > 1, removes)
    one_sided = stats.ttest_rel(*rises, alternative="less" if removes else "greater")
    assert effect.p == pytest.approx(one_sided.pvalue)
    assert effect.interval == pytest.approx(tuple(stats.ttest_rel(*rises).confidence_interval()))
    assert (effect.switched, effect.control_switched) == tuple((rises > 1).mean(1))


def test_rounding_is_no_effect():
    rises = np.stack([np.full(40, 1e-6), np.zeros(40)])
    assert paired_effect(rises, rises > 1, removes=False).p > 0.4


def test_margins_are_log_odds():
    logits = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    grouped = Decisions("multiclass", [(0, 3), (1,)])
    torch.testing.assert_close(
        grouped.margin(logits, 0), logits.softmax(1)[:, [0, 3]].sum(1).logit()
    )
    assert grouped.says(logits, 0).tolist() == [top in (0, 3) for top in logits.argmax(1).tolist()]
    torch.testing.assert_close(Decisions("multilabel", [(2,)]).margin(logits, 0), logits[:, 2])
    low = Decisions("regression", [(1,), (1,)], [0.5, 0.5], [2.0, -2.0])
    torch.testing.assert_close(low.margin(logits, 1), (0.5 - logits[:, 1]) / 2)


def test_spoiling_an_images_own_class_is_no_evidence_for_another():
    decisions = Decisions("multiclass", [(0,), (1,), (2,)])
    before, spoilt = torch.tensor([[9.0, 1.0, 0.0]]), torch.tensor([[-9.0, 1.0, 0.0]])
    for logits in (before, spoilt):
        assert decisions.margin(decisions.without_rival(logits, before, 1), 1).item() == 1
