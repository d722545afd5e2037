"""A transformer's named parts give the CPU's maps on an accelerator."""

import pytest

from lightning_xai.explainers import InFlow, LibraFullGrad, TransformerLRP
from lightning_xai.explainers.attention import LeGrad
from tests.models.other_vits import SIZE, HandWritten, classifier, scrambled
from tests.models.tiny_vits import pictures


def difference(device, explainer):
    model, images = classifier(scrambled(HandWritten())).float(), pictures(2, SIZE).float()
    expected = explainer(model, images, 1).values
    found = explainer(classifier(model.network).float().to(device), images.to(device), 1).values
    return float((found.cpu() - expected).abs().max() / expected.abs().max())


@pytest.mark.parametrize("kind", [InFlow, LeGrad, LibraFullGrad, TransformerLRP])
def test_its_maps_are_those_of_the_cpu(kind, on_accelerator):
    assert on_accelerator(difference, kind()) < 1e-3
