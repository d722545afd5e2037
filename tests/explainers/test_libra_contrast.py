"""LibraContrast, against LibraFullGrad and against a network without its first blocks."""

import copy

import pytest
import torch
from torch.testing import assert_close

from lightning_xai.core import Classifier, InputError, UnsupportedModelError
from lightning_xai.explainers.propagation import LibraContrast, LibraFullGrad
from tests.explainers.test_vit_models import assert_refused
from tests.models.tiny_vits import RELATIVE, pictures, tiny_vit

EVERY_CLASS = [range(5)] * 2


@pytest.mark.parametrize("settings", [{}, {"global_pool": "map"}, RELATIVE["beit"]])
def test_from_the_first_block_it_is_libra_less_the_mean_of_the_other_classes(settings):
    model = tiny_vit(**settings)
    maps = LibraFullGrad()(model, pictures(), EVERY_CLASS).values
    expected = maps[:, 3] - maps[:, [0, 1, 2, 4]].mean(1)
    assert_close(LibraContrast(start_block=0)(model, pictures(), 3).values[:, 0], expected)


def test_by_default_all_but_the_last_two_blocks_only_embed_the_image():
    model = tiny_vit(depth=4)
    short, early = copy.deepcopy(model), model.network.blocks[:2]
    short.network.blocks = short.network.blocks[2:]
    short.network.norm_pre = early
    found = LibraContrast()(model, pictures(), EVERY_CLASS).values
    assert_close(found, LibraContrast(start_block=0)(short, pictures(), EVERY_CLASS).values)
    assert not torch.allclose(
        found, LibraContrast(start_block=1)(model, pictures(), EVERY_CLASS).values
    )


def test_a_single_label_a_regression_and_an_impossible_block_are_refused():
    network = tiny_vit(num_classes=1).network
    single = Classifier(network, image_size=(12, 16), task="multilabel").double()
    assert_refused([LibraContrast()], single, "only one")
    with pytest.raises(UnsupportedModelError, match="only one"):
        LibraContrast()(Classifier(network, task="multilabel").double(), pictures())
    with pytest.raises(UnsupportedModelError, match="regression"):
        LibraContrast()(Classifier(network, task="regression").double(), pictures())
    assert_refused([LibraContrast(start_block=3)], tiny_vit(), "3 blocks")
    with pytest.raises(InputError, match="start_block is -1"):
        LibraContrast(start_block=-1)
