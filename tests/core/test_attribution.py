import pytest
import torch

from lightning_xai.core import Attribution, InputError


def test_growing_is_bilinear_between_cell_centres():
    attribution = Attribution(torch.tensor([[[[0.0, 4.0]]]]), torch.tensor([[7]]), signed=True)
    grown = attribution.resized((2, 4))
    assert grown.values[0, 0].tolist() == [[0, 1, 3, 4]] * 2
    assert grown.signed


def test_shrinking_does_not_skip_pixels():
    values = torch.zeros(1, 1, 16, 16)
    values[..., 0, 0] = 1
    shrunk = Attribution(values, torch.tensor([[0]])).resized((2, 2)).values[0, 0]
    # Along each axis, the first cell weighs pixels by a triangle of half-width 8 around its centre.
    weights = (1 - (torch.arange(16) - 3.5).abs() / 8).clamp(min=0)
    corner = float(weights[0] / weights.sum()) ** 2
    torch.testing.assert_close(shrunk, torch.tensor([[corner, 0], [0, 0]]))


def test_slicing_keeps_maps_with_their_targets():
    part = Attribution(torch.arange(3.0).view(3, 1, 1, 1), torch.tensor([[4], [5], [6]]))[1:]
    assert (part.values.flatten().tolist(), part.targets.tolist()) == ([1, 2], [[5], [6]])


def test_maps_without_a_target_each_are_refused():
    with pytest.raises(InputError, match="needs"):
        Attribution(torch.zeros(2, 3, 4, 4), torch.zeros(2, 1))
