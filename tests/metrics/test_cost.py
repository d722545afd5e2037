import time

import pytest
import torch

from lightning_xai import explainers
from lightning_xai.core import Attribution, Explainer, UnsupportedModelError
from lightning_xai.core.sharing import sharing
from lightning_xai.metrics import passes, seconds
from tests.explainers.subjects import pass_sizes, resnet, vit
from tests.metrics.planted import convnet

SETTINGS = {
    "RISE": {"masks": 5},
    "TIS": {"masks": 5},
    "IntegratedGradients": {"steps": 5},
    "VAR": {"explainer": explainers.InputXGradient()},
    "SmoothGrad": {"explainer": explainers.InputXGradient(), "samples": 3},
    "Contrast": {"explainer": explainers.InputXGradient()},
    "Shared": {"explainer": explainers.InputXGradient()},
    "GreedyInsertion": {"explainer": explainers.InputXGradient(), "grid": 2},
}


class Slow(Explainer):
    calls = 0

    def attribute(self, model, images, targets):
        self.calls += 1
        time.sleep(0.02)
        return images[:, :1]


@pytest.mark.parametrize("name", sorted(set(explainers.__all__) - {"Explainer"}))
def test_passes_are_the_images_that_reach_the_first_layer(name):
    explainer = getattr(explainers, name)(**SETTINGS.get(name, {}))
    model, images, targets = resnet(), torch.rand(2, 3, 64, 64), [[0, 1], [2, 3]]
    try:
        attribution = explainer(model, images, targets)
    except UnsupportedModelError:
        model, images = vit(), images[..., :32, :48]
        attribution = explainer(model, images, targets)
    model.class_names = tuple("abcde")  # Spares the pass that finds the number of classes.
    with pass_sizes(model) as sizes:
        found = passes(model, images, attribution, explainer)
    assert found.sum(0).tolist() == [sum(sizes)] * 2
    assert name == "GreedyInsertion" or torch.equal(*found)


@pytest.mark.parametrize(
    ("make", "explainer"), [(resnet, explainers.GradCAM()), (vit, explainers.Rollout())]
)
def test_the_first_image_is_not_billed_for_what_is_found_once(make, explainer):
    model, images = make(), torch.rand(2, 3, 32, 48)
    model.network.register_forward_pre_hook(lambda *_: None)
    attribution = Attribution(torch.rand(2, 1, 2, 3), torch.zeros(2, 1, dtype=torch.long))
    assert passes(model, images, attribution, explainer).tolist() == [[1], [1]]


def test_a_method_is_timed_in_a_run_of_its_own_which_also_counts_its_passes():
    model, images, explainer = convnet(), torch.rand(1, 3, 8, 8), Slow()
    with sharing(model):
        attribution = explainer(model, images)
        started = time.perf_counter()
        found = seconds(model, images, attribution, explainer)
        assert 0.02 <= found <= time.perf_counter() - started
        assert passes(model, images, attribution, explainer) == 0
    assert explainer.calls == 2
