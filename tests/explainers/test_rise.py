import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_xai.core import Classifier, InputError
from lightning_xai.explainers.perturbation import RISE
from tests.explainers.subjects import convnet, relative_error


class OnePixel(nn.Module):
    """Predicts class 1 when the pixel at row 3, column 20 is bright."""

    def forward(self, inputs):
        return 20 * (inputs[:, 0, 3, 20] - 0.5)


def test_a_constant_probability_gives_an_empty_map_or_uncentred_that_probability():
    model = convnet()
    nn.init.zeros_(model.network[-1].weight)
    images = torch.rand(1, 3, 7, 9)
    assert not RISE(masks=50)(model, images, 2).values.any()
    uncentred = RISE(masks=2000, keep_probability=0.3, chunk_size=500, centred=False)
    maps = uncentred(model, images, 2).values
    assert (maps / model(images).softmax(1)[0, 2] - 1).abs().max() < 0.12


def test_the_map_peaks_at_the_pixel_that_decides():
    explainer = RISE(masks=1000, cells=6, chunk_size=250)
    maps = explainer(Classifier(OnePixel()), torch.ones(1, 3, 18, 24), [[1, 0]]).values[0]
    assert divmod(int(maps[0].argmax()), 24) == divmod(int(maps[1].argmin()), 24) == (3, 20)


def test_pixels_that_the_model_ignores_get_next_to_nothing():
    maps = RISE(masks=2000, chunk_size=500)(Classifier(OnePixel()), torch.ones(1, 3, 18, 24), 1)
    assert maps.signed
    assert maps.values[..., 10:, :12].abs().mean() < 0.05 * maps.values.max()


@pytest.mark.parametrize("centred", [True, False])
def test_the_map_restates_from_the_smooth_masks_that_the_network_saw(centred):
    model, images = convnet().double(), 0.6 + 0.4 * torch.rand(2, 3, 12, 20).double()
    model.class_names = tuple("abcde")
    RISE(masks=1)(model, images)  # A first call also inspects the output.
    seen = []
    with model.network.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        explainer = RISE(masks=30, cells=4, chunk_size=30, centred=centred)
        maps = explainer(model, images, [[1, 3], [0, 2]]).values
    seen = torch.cat(seen).unflatten(0, (30, 2)).transpose(0, 1)
    first, second = (s / x for s, x in zip(seen, model.normalize(images), strict=True))
    torch.testing.assert_close(first, second)
    masks = second[:, 0]
    assert masks.min() == 0
    assert masks.max() == pytest.approx(1)
    # Cells are 3 pixels tall and 5 wide, and bilinear masks change by at most 1 across each.
    assert masks.diff(dim=1).abs().max() == pytest.approx(4 / 15)
    assert masks.diff(dim=2).abs().max() == pytest.approx(4 / 25)
    probabilities = model.network(seen[1]).softmax(1)[:, 2]
    probabilities = probabilities - centred * probabilities.mean()
    expected = sum(p * mask for p, mask in zip(probabilities, masks, strict=True)) / (30 * 0.5)
    assert relative_error(maps[1, 1], expected) < 1e-10


def test_the_seed_fixes_the_masks():
    model, images = convnet(), torch.rand(1, 3, 8, 8)
    first, again, other = (RISE(masks=9, seed=seed)(model, images).values for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


class PeakBytes(TorchFunctionMode):
    """Tracks the most bytes that the results of torch operations hold at once."""

    def __init__(self):
        super().__init__()
        self.live, self.total, self.peak = set(), 0, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if id(storage) not in self.live:
                self.live.add(id(storage))
                self.total += storage.nbytes()
                self.peak = max(self.peak, self.total)
                weakref.finalize(storage, self.release, id(storage), storage.nbytes())
        return result

    def release(self, key, size):
        self.live.remove(key)
        self.total -= size


def test_peak_memory_follows_the_chunk_size_and_not_the_number_of_masks():
    def peak(masks, chunk_size):
        with PeakBytes() as meter:
            RISE(masks=masks, chunk_size=chunk_size)(model, images, 1)
        return meter.peak

    model, images = Classifier(OnePixel()), torch.rand(1, 3, 8, 24)
    few = peak(400, 50)
    assert peak(4000, 50) < 1.01 * few
    assert peak(400, 400) > 4 * few


@pytest.mark.parametrize("settings", [{"masks": 0}, {"cells": 0}, {"keep_probability": 1}])
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        RISE(**settings)
