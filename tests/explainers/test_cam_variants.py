"""LayerCAM, HiResCAM, Finer-CAM and Score-CAM beside TorchCAM, grad-cam and closed forms."""

import pytest
import torch
from torchcam import methods as torchcam

from lightning_xai.core import InputError, ModelRunner, UnsupportedModelError
from lightning_xai.evaluation.registry import parse_method
from lightning_xai.explainers import FinerCAM, GradCAM, HiResCAM, LayerCAM, ScoreCAM
from tests.explainers.subjects import classifier, relative_error, resnet

TARGETS = [3, 1]
SHAPE = (3, 64, 96)


def theirs(extractor, model, images):
    with extractor:
        logits = model.network(model.normalize(images))
        return extractor(TARGETS, logits, normalized=False)[0][:, None]


@pytest.mark.parametrize("layer", ["layer2", "layer4"])
@pytest.mark.parametrize("kind", [LayerCAM, ScoreCAM])
def test_it_is_torchcams(kind, layer):
    model, images = resnet(), torch.rand(2, *SHAPE)
    model.network.fc.weight.data *= 30  # Or Score-CAM's softmax would be flat.
    found = kind(layer=layer)(model, images, TARGETS).values
    extractor = getattr(torchcam, kind.__name__)(model.network, layer, input_shape=SHAPE)
    assert relative_error(found, theirs(extractor, model, images)) < 1e-3


@pytest.mark.parametrize(("gamma", "rivals"), [(0.6, 3), (1.0, 1), (0.3, 9)])
def test_finer_cam_is_torchcams(gamma, rivals):
    model, images = resnet(), torch.rand(2, *SHAPE)
    found = FinerCAM(layer="layer3", gamma=gamma, rivals=rivals)(model, images, TARGETS).values
    options = {"base_method": torchcam.GradCAM, "gamma": gamma, "num_references": rivals}
    extractor = torchcam.FinerCAM(model.network, "layer3", input_shape=SHAPE, **options)
    expected = theirs(extractor, model, images)
    assert expected.any()
    assert (found - expected).abs().max() < 1e-4 * expected.max()


def test_finer_cam_without_a_contrast_is_grad_cam_and_keeps_pinned_rivals():
    model, other, images = resnet(), resnet(), torch.rand(2, *SHAPE)
    targets = torch.tensor([[0, 1, 2, 3, 4]] * 2)
    plain = GradCAM()(model, images, targets).values
    assert torch.equal(FinerCAM(gamma=0)(model, images, targets).values, plain)

    logits, finer = other(images), FinerCAM(rivals=1, gamma=1)
    rivals = (logits[:, None] - logits[..., None]).abs().argsort(2)[..., 1]
    features = model.network.forward_features(model.normalize(images))
    weights = model.network.fc.weight[targets] - model.network.fc.weight[rivals]
    expected = torch.einsum("bkd,bdhw->bkhw", weights, features).relu() / 6
    found = finer.pinned(other, images, targets)(model, images, targets).values
    torch.testing.assert_close(found, expected)
    assert not torch.allclose(finer(model, images, targets).values, expected)


def test_hirescam_sums_to_the_logit_and_is_grad_cams_early_in_a_network():
    model, images = resnet(), torch.rand(2, *SHAPE)
    last = HiResCAM()(model, images, TARGETS).values
    logits = (model(images) - model.network.fc.bias)[[0, 1], TARGETS]
    torch.testing.assert_close(last.sum((1, 2, 3)), logits)
    torch.testing.assert_close(last.relu(), GradCAM()(model, images, TARGETS).values)

    early = HiResCAM(layer="layer2")(model, images, TARGETS)
    early = torch.nn.functional.interpolate(early.values.relu(), SHAPE[1:], mode="bilinear")
    early -= early.amin((2, 3), keepdim=True)
    peer = parse_method("pytorch_grad_cam:HiResCAM,layer=layer2").explainer
    expected = peer(model, images, TARGETS).values
    assert relative_error(early / early.amax((2, 3), keepdim=True), expected) < 1e-3


def test_score_cams_targets_share_a_pass_for_each_channel_and_a_dead_channel_does_no_harm():
    model, images = resnet(), torch.rand(1, *SHAPE)
    model.network.layer4.register_forward_hook(
        lambda *args: args[2] * (torch.arange(16) > 0)[:, None, None]
    )
    with ModelRunner(model) as runner:
        maps = ScoreCAM()(model, images, [[0, 1, 2]]).values
    assert maps.isfinite().all()
    assert runner.passes == 1 + 16


def test_finer_cam_refuses_what_has_no_rival():
    network = resnet(num_classes=1).network
    for task in ("multilabel", "regression"):
        with pytest.raises(UnsupportedModelError):
            FinerCAM()(classifier(network, task=task), torch.rand(1, *SHAPE))
    with pytest.raises(InputError, match="gamma is -1"):
        FinerCAM(gamma=-1)
