from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_xai.core import Classifier, InputError, UnsupportedModelError

NAMES = ["tabby, tabby cat", "Crane", "crane", "sea_lion", "jack, knave", "jack, lever"]


def channel_means():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_each_channel_is_normalised_by_its_own_mean_and_std():
    model = Classifier(channel_means(), mean=(0.0, 0.5, 1.0), std=(2.0, 0.25, 1.0))
    assert model(torch.ones(1, 3, 2, 2)).tolist() == [[0.5, 2.0, 0.0]]


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_one_logit_becomes_two_classes_with_the_same_probability(shape):
    logit = torch.randn(shape)
    probabilities = Classifier(nn.Identity()).as_logits(logit).softmax(1)
    torch.testing.assert_close(probabilities[:, 1], logit.flatten().sigmoid())


def test_logits_are_taken_from_an_output_object():
    logits = torch.randn(2, 3)
    assert Classifier(nn.Identity()).as_logits(SimpleNamespace(logits=logits)) is logits


@pytest.mark.parametrize("output", [torch.zeros(2, 3, 4), (torch.zeros(2, 3, 4), None)])
def test_an_output_that_is_not_logits_is_refused(output):
    with pytest.raises(UnsupportedModelError, match="not logits"):
        Classifier(nn.Identity()).as_logits(output)


def test_the_wrong_number_of_names_is_refused():
    with pytest.raises(InputError, match="3 classes but 2 class names"):
        Classifier(channel_means(), class_names=["a", "b"])(torch.ones(1, 3, 2, 2))


@pytest.mark.parametrize("settings", [{"mean": (0.5,)}, {"std": (1, 0, 1)}])
def test_bad_statistics_are_refused(settings):
    with pytest.raises(InputError, match="one number for each"):
        Classifier(nn.Identity(), **settings)


@pytest.mark.parametrize(
    ("name", "index"), [("Tabby Cat", 0), ("Crane", 1), ("crane", 2), ("sea lion", 3), ("lever", 5)]
)
def test_classes_are_found_by_name_or_synonym(name, index):
    assert Classifier(nn.Identity(), class_names=NAMES).class_index(name) == index


@pytest.mark.parametrize(
    ("names", "name", "message"),
    [
        (NAMES, "jack", "4 is .* 5 is"),
        (NAMES, "taby", "mean 'tabby'"),
        (None, "cat", "as an index"),
    ],
)
def test_an_ambiguous_or_unknown_name_is_refused(names, name, message):
    with pytest.raises(InputError, match=message):
        Classifier(nn.Identity(), class_names=names).class_index(name)
