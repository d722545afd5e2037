"""A trained B-cos network in the rest of the suite."""

import pytest
import torch
from lightning.pytorch import Trainer
from torch.testing import assert_close

from lightning_xai import load_classifier
from lightning_xai.core import InputError, UnsupportedModelError
from lightning_xai.data import Synthetic
from lightning_xai.explainers import LRP, GradCAM, GuidedBackprop, GuidedGradCAM, InputXGradient
from lightning_xai.methods import Learned
from lightning_xai.metrics import Randomisation
from tests.methods.bcos.small import bcos
from tests.methods.tiny import changed, fit, state

TARGETS = torch.tensor([[0, 5], [7, 1]])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    module = bcos(class_names=list("abcdefgh"), optimizer="muon", schedule="cosine", lr=0.02)
    before = state(module)
    path = tmp_path_factory.mktemp("bcos") / "model.ckpt"
    fit(module).save_checkpoint(path)
    assert before.keys() - changed(before, module) == {"model.mean", "model.std"}
    return module.eval(), path


@pytest.fixture
def images():
    return torch.rand(2, 3, 32, 32)


def test_a_checkpoint_gives_the_same_logits_and_both_maps(trained, images):
    module, path = trained
    model = load_classifier(path)
    assert_close(model(images), module(images))
    assert model.class_names == tuple("abcdefgh")
    maps = Learned(path)(model, images, TARGETS)
    assert maps.signed
    assert_close(maps.values, module.attribute(images, TARGETS))
    alpha = Learned(path, settings={"explanation": "alpha"})(model, images, TARGETS)
    assert_close(alpha.values, module.colour_explanation(images, TARGETS)[:, :, 3])
    narrow = Learned(path, settings={"explanation": "alpha", "alpha_window": 1})
    assert not torch.allclose(narrow(model, images, TARGETS).values, alpha.values)
    with pytest.raises(InputError, match="alpha_window would do nothing"):
        Learned(path, settings={"alpha_window": 1})


def test_predict_explains_each_predicted_class(trained):
    module, data = trained[0], Synthetic(8, 8, 8, image_size=32, batch_size=8)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (outcome,) = trainer.predict(module, data)
    logits = module(next(iter(data.predict_dataloader())).images)
    assert_close(outcome.attribution.values.sum((1, 2, 3)) + module.network.offset, logits.amax(1))


@pytest.mark.parametrize("explainer", [LRP, GuidedBackprop, GuidedGradCAM])
def test_methods_that_have_no_rule_for_it_refuse(explainer, trained, images):
    with pytest.raises(UnsupportedModelError, match=r"no rule|no ReLU"):
        explainer()(load_classifier(trained[1]), images)


def test_gradcam_is_the_heads_vote_in_each_cell(trained, images):
    model, votes = load_classifier(trained[1]), []
    with model.network.head.register_forward_hook(lambda *call: votes.append(call[2])):
        model(images)
    expected = votes[0][torch.arange(2)[:, None], TARGETS].relu() / 16
    assert expected.any()
    assert_close(GradCAM()(model, images, TARGETS).values, expected)


def test_randomising_it_leaves_a_gradient_to_compare(trained, images):
    model, explainer = load_classifier(trained[1]), InputXGradient()
    scores = Randomisation().scores(model, images, explainer(model, images), explainer)
    assert (scores.values.abs() < 0.9).all()
