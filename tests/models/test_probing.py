import pytest
import torch
import transformers
from torch import nn

from lightning_xai.core import Classifier, UnsupportedModelError
from lightning_xai.explainers import LRP, GradCAM, GuidedBackprop, GuidedGradCAM


def test_a_transformers_vit_of_unknown_size_gets_its_verdict_from_the_real_pass():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32, "patch_size": 8}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = Classifier(transformers.ViTForImageClassification(config))
    images = torch.rand(1, 3, 32, 32)
    for explainer in GuidedBackprop(), GuidedGradCAM():
        assert explainer(model, images, [[0, 1]]).values.any()
    with pytest.raises(UnsupportedModelError, match="LRP has no rule"):
        LRP()(model, images)


def test_a_refusal_is_not_taken_for_a_misfit():
    with pytest.raises(UnsupportedModelError, match="no ReLU"):
        GuidedBackprop().check(Classifier(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())))


@pytest.mark.parametrize("explainer", [GradCAM(), GuidedBackprop()])
def test_a_grey_network_is_refused_before_any_work(explainer):
    network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 3))
    with pytest.raises(UnsupportedModelError, match="images of 1 channel"):
        explainer.check(Classifier(network, image_size=(8, 8)))
