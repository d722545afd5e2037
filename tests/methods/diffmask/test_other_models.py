"""DiffMask on other libraries' networks, other tasks and other channels."""

import pytest
import torch
from torch.distributions import Bernoulli, kl_divergence
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_xai.core import Batch, Classifier, InputError, UnsupportedModelError
from lightning_xai.methods.diffmask.convergence import mask_effect
from tests.methods.diffmask import small
from tests.models.other_vits import PAIRS, SIZE, HandWritten, scrambled


@pytest.mark.parametrize("name", ["torchvision", "vit", "siglip tower"])
def test_training_learns_what_it_learns_on_timms_network(name):
    trained = []
    for model in PAIRS[name]():
        model.image_size = SIZE
        module = small.diffmask(classifier=model.float())
        start = small.weights(module)
        torch.manual_seed(1)
        small.fit(module)
        trained.append(
            module.depth_maps(module.model, torch.linspace(0, 1, 432).view(1, 3, 12, 12))
        )
        assert (small.weights(module) - start).abs().max() > 0.01
    assert trained[0][0, -1].std() > 1e-3
    assert_close(*trained, rtol=0, atol=1e-4)


def test_the_divergence_of_several_labels_is_the_sum_of_their_own():
    model = Classifier(HandWritten(), task="multilabel")
    original = torch.tensor([[3.0, -1.0, 0.5], [3.0, -1.0, 0.5]])
    masked = torch.tensor([[0.1, -4.0, 2.0], [3.0, 1.0, 0.5]])
    found = mask_effect(model, original, masked, torch.ones(2, 3, 3))
    assert_close(
        found.kl, kl_divergence(Bernoulli(logits=original), Bernoulli(logits=masked)).sum(1)
    )
    assert found.agreement.tolist() == [1, 0]


@pytest.mark.parametrize("channels", [1, 4])
def test_it_trains_on_rows_of_labels_and_any_channels(channels):
    network = scrambled(HandWritten(channels=channels))
    model = Classifier(network, [0.5] * channels, [0.25] * channels, SIZE, task="multilabel")
    batch = Batch(torch.rand(4, channels, *SIZE), torch.rand(4, 5).round(), tuple("abcd"))
    loader = DataLoader([batch] * 3, batch_size=None, collate_fn=lambda one: one)
    module, trainer = small.diffmask(classifier=model), small.trainer()
    trainer.fit(module, loader, loader)
    assert trainer.callback_metrics["val/kl"] >= 0 < trainer.callback_metrics["val/mean_mask"]
    outcome = module.predict_step(batch, 0)
    assert_close(outcome.probabilities, model.eval()(batch.images).sigmoid())
    assert outcome.attribution.values.shape == (4, 1, 3, 3)


def test_a_regression_is_refused():
    with pytest.raises(UnsupportedModelError, match="DiffMask has no meaning for a regression"):
        small.diffmask(classifier=Classifier(HandWritten(), image_size=SIZE, task="regression"))


def test_a_network_of_unknown_size_asks_for_it():
    with pytest.raises(InputError, match="Give image_size"):
        small.diffmask(classifier=Classifier(HandWritten()))
    assert small.diffmask(classifier=Classifier(HandWritten()), image_size=12).depth == 4
