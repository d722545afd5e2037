import numpy as np
import pytest
import torch
from PIL import Image

from lightning_xai.viz import map_defect, overlay

GREY = Image.new("RGB", (120, 60), (128, 128, 128))


def test_the_brightest_place_is_the_peak_of_the_map():
    values = torch.zeros(3, 4)
    values[2, 1] = 1e-9
    drawn = np.asarray(overlay(GREY, values)).sum(2)
    row, column = np.unravel_index(drawn.argmax(), drawn.shape)
    assert abs(row - 50) <= 10
    assert abs(column - 45) <= 1


def test_a_signed_map_is_red_for_and_blue_against():
    drawn = np.asarray(overlay(GREY, torch.tensor([[1.0, 0, -1]]), signed=True)).astype(int)
    assert drawn[0, 0].argmax() == 0
    assert drawn[0, -1].argmax() == 2
    assert np.ptp(drawn[0, 60]) < 20


def test_a_fixed_scale_tells_low_importance_from_high():
    low, high = (np.asarray(overlay(GREY, torch.full((2, 2), v), limit=1)) for v in (0.1, 0.9))
    assert high.mean() > low.mean() + 50


@pytest.mark.parametrize(
    ("values", "word"),
    [([[0.0, 0.0]], "empty"), ([[3.0, 3.0]], "constant"), ([[1.0, torch.nan]], "not finite")],
)
def test_a_map_that_shows_nothing_is_a_labelled_blank(values, word):
    values = torch.tensor(values)
    assert word in map_defect(values)
    drawn = np.asarray(overlay(Image.new("RGB", (120, 60), "red"), values))
    assert (np.ptp(drawn, axis=2) == 0).all()
    assert drawn[20:40].min() < 150 < drawn[:10].min()
