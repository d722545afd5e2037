"""A contrast must be the map that the method gives a network whose output is the difference."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import pytest
import timm
import torch
from timm.models import VisionTransformer
from torch import nn
from torchvision.models import VisionTransformer as TorchvisionViT

import lightning_xai as lx
from lightning_xai.auditing import mistake_maps
from lightning_xai.auditing.mistake_maps import choose_methods, plan_maps, read_maps, write_maps
from lightning_xai.auditing.mistakes import find_mistakes
from lightning_xai.auditing.predictions import predict
from lightning_xai.core import Classifier, Explainer, InputError, ModelRunner
from lightning_xai.core.runner import frozen_eval
from lightning_xai.data import Synthetic
from lightning_xai.evaluation.pairing import load_pair
from lightning_xai.evaluation.registry import parse_method
from lightning_xai.explainers import RISE, GradCAM
from lightning_xai.explainers.contrast import contrast_maps
from lightning_xai.results.run import ImageStore

PAIRS = torch.tensor([[3, 1], [0, 3], [2, 4]])


def cnn(classes=5, bias=True):
    layers = [nn.Conv2d(3, 6, 3, 2, 1, bias=bias), nn.ReLU(), nn.Conv2d(6, 8, 3, 2, 1, bias=bias)]
    layers += [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes, bias=bias)]
    return nn.Sequential(*layers)


def vit():
    return VisionTransformer(16, 4, num_classes=5, embed_dim=16, depth=3, num_heads=2)


def other_vit():
    network = TorchvisionViT(16, 4, 2, 2, 16, 32, num_classes=5)
    nn.init.normal_(network.heads.head.weight)
    return network


def classifier(network, side=16, **options):
    return Classifier(network.eval(), (0.5,) * 3, (0.25,) * 3, (side, side), **options)


def with_difference(network, first, second):
    """Return a copy whose output 0 is the difference of two of the network's."""
    network = copy.deepcopy(network)
    head = [module for module in network.modules() if isinstance(module, nn.Linear)][-1]
    for values in head.parameters():
        values.data[0] = values.data[first] - values.data[second]
    return network


CNN_METHODS = "gradcam gradcam++ saliency ixg ig,steps=4 gbp guidedgradcam captum:Saliency"
VIT_METHODS = "inflow generic gradrollout tlrp tattn,steps=2 biattn,steps=2 legrad libra gradcam"


@pytest.mark.parametrize(
    ("build", "name"),
    [(cnn, name) for name in (*CNN_METHODS.split(), "occlusion,window=8,stride=4")]
    + [(cnn, "pytorch_grad_cam:HiResCAM")]
    + [(vit, name) for name in VIT_METHODS.split()]
    + [(other_vit, name) for name in ("inflow", "libra", "tlrp")],
)
def test_the_contrast_is_the_map_of_the_difference_of_the_logits(build, name):
    network, images, method = build(), torch.rand(3, 3, 16, 16), parse_method(name).explainer
    model = classifier(network)
    with ModelRunner(model, batch_size=2):
        maps = contrast_maps(method, model, images, PAIRS)
        alone = method(model, images, PAIRS).values
        assert model(images).shape == (3, 5)
    expected = [
        method(classifier(with_difference(network, *pair)), image[None], 0).values[0, 0]
        for image, pair in zip(images, PAIRS, strict=True)
    ]
    for found, wanted in ((maps[:, :2], alone), (maps[:, 2], torch.stack(expected))):
        assert wanted.any()
        assert (found - wanted).abs().max() <= 1e-3 * wanted.abs().max()


def test_grad_cams_contrast_is_taken_before_its_relu_also_in_a_fused_network():
    network, images = timm.create_model("test_resnet", num_classes=5), torch.rand(3, 3, 96, 96)
    model = classifier(network, 96)
    maps = contrast_maps(GradCAM(), model, images, PAIRS)
    features = network.forward_features(model.normalize(images)).detach()
    weights = network.fc.weight[PAIRS[:, 0]] - network.fc.weight[PAIRS[:, 1]]
    expected = torch.einsum("bd,bdhw->bhw", weights.detach(), features).relu() / 9
    assert torch.allclose(maps[:, 2], expected, atol=1e-6)
    assert not torch.allclose((maps[:, 0] - maps[:, 1]).relu(), expected, atol=1e-4)
    refined = contrast_maps(parse_method("var:gradcam").explainer, model, images, PAIRS)
    assert torch.allclose(refined[:, 2], expected, atol=1e-6)


@pytest.mark.parametrize("classes", [5, 1])
@pytest.mark.parametrize("name", ["lrp", "lrp,oriented=false"])
def test_lrps_contrast_sums_to_the_difference_of_the_logits(name, classes):
    model, images = classifier(cnn(classes, bias=False)), torch.rand(3, 3, 16, 16)
    pairs = PAIRS if classes > 1 else torch.tensor([[0, 1], [1, 0], [0, 1]])
    total = contrast_maps(parse_method(name).explainer, model, images, pairs)[:, 2].sum((1, 2))
    first, second = model(images).detach().gather(1, pairs).T
    assert torch.allclose(total, first - second, rtol=0.02, atol=1e-4)


def test_no_contrast_gets_into_rises_softmax():
    model, images, rise = classifier(cnn()), torch.rand(3, 3, 16, 16), RISE(masks=10)
    first, second = rise(model, images, PAIRS).values.unbind(1)
    assert torch.allclose(contrast_maps(rise, model, images, PAIRS)[:, 2], first - second)


@pytest.mark.parametrize(
    ("build", "task", "titles"),
    [
        (cnn, None, ["fusedcam", "var:gradcam"]),
        (cnn, "regression", ["fusedcam", "guidedgradcam"]),
        (vit, None, ["fusedlibra", "libra"]),
    ],
)
def test_the_default_is_the_models_method_and_a_cheap_one(build, task, titles):
    assert list(choose_methods(classifier(build(), task=task), 16)) == titles


def test_a_method_that_cannot_serve_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 2)))
    with pytest.raises(InputError, match="does not fit this model"):
        choose_methods(classifier(cnn()), 16, "inflow")
    with pytest.raises(InputError, match="made earlier"):
        choose_methods(classifier(cnn()), 16, f"saved:{tmp_path}")


def audited(model, folder, given=None, budget=10_000, change=None):
    model, data = load_pair(model, Synthetic(test_size=24, image_size=16))
    predictions, images = predict(model, data)
    mistakes, store = find_mistakes(predictions).mistakes, ImageStore(folder)
    mistakes, methods = change(mistakes) if change else mistakes, choose_methods(model, 16, given)
    with ModelRunner(model) as runner, frozen_eval(model, (16, 16)) as ready:
        plan = plan_maps(ready, images, mistakes, methods, budget)
        before = runner.passes
        for group in range(len(plan.groups)):
            write_maps(ready, images, mistakes, methods, plan, group, store)
        passes = runner.passes - before
    return plan, [read_maps(store, one.id) for one in mistakes], passes, (images, mistakes)


def test_a_costly_method_keeps_to_the_budget_and_a_resumed_run_repeats_nothing(tmp_path):
    model, given = classifier(cnn(8)), ["rise,masks=40", "gradcam"]
    plan, maps, passes, _ = audited(model, tmp_path, given, 200)
    costly = (200 - len(maps)) // 40
    assert len(maps) > 16
    assert passes == 40 * costly + len(maps) <= 200
    assert [list(own) for own in maps] == [[0, 1]] * costly + [[1]] * (len(maps) - costly)
    (note,) = plan.notes
    assert f"worst {costly} of the {len(maps)} mistakes got maps by rise,masks=40" in note
    assert audited(model, tmp_path, given, 200)[2] == 0


@dataclass
class Faint(Explainer):
    def attribute(self, model, images, targets):
        return 1e-20 * images[:, :1] * (1 + targets[..., None, None])


def test_stored_maps_are_small_and_keep_their_units_and_their_image(tmp_path, monkeypatch):
    monkeypatch.setattr(mistake_maps, "STORED_SIDE", 4)
    plan, maps, _, (images, mistakes) = audited(classifier(cnn(8)), tmp_path, Faint())
    assert "only if the method is linear" in plan.methods[0].contrast
    for own, one in zip(maps, mistakes, strict=True):
        cells = 1e-20 * images.read([one.row])[0][0, 0].view(4, 4, 4, 4).mean((1, 3)).numpy()
        first, second = 1 + one.predicted_output, 1 + one.true_output
        for kind, factor in {
            "predicted": first,
            "true": second,
            "contrast": first - second,
        }.items():
            np.testing.assert_allclose(own[0][kind], factor * cells, rtol=2e-3)


def test_one_class_or_a_method_for_no_class_gives_one_map(tmp_path):
    def change(mistakes):
        first, second, third = mistakes[:3]
        return [replace(first, true_output=None), replace(second, predicted_output=None), third]

    maps = audited(classifier(cnn(8)), tmp_path, ["gradcam", "edges"], change=change)[1]
    assert [list(own[0]) for own in maps] == [["predicted"], ["true"], list(mistake_maps.KINDS)]
    assert [list(own[1]) for own in maps] == [["predicted"], ["true"], ["predicted"]]


def test_no_mistakes_need_no_work(tmp_path):
    plan = audited(classifier(cnn(8)), tmp_path, change=lambda _: [])[0]
    assert (plan.groups, plan.notes) == ([], [])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["net.onnx", "net.pt"])
def test_a_model_without_layers_or_gradients_gets_maps(tmp_path, name):
    network, path = cnn(8).eval(), tmp_path / name
    if name == "net.pt":
        torch.jit.script(network).save(path)
    else:
        torch.onnx.export(network, (torch.rand(1, 3, 16, 16),), path, dynamo=False)
    options = {"trust_code": True} if name == "net.pt" else {}
    model = lx.load_classifier(path, mean=[0.5] * 3, std=[0.25] * 3, image_size=16, **options)
    plan, maps, *_ = audited(model, tmp_path / "maps", change=lambda found: found[:2])
    assert max(method.passes for method in plan.methods) <= 50
    titles = [method.title for method in plan.methods]
    expected = audited(classifier(network), tmp_path / "own", titles, change=lambda f: f[:2])[1]
    for own, wanted in zip(maps, expected, strict=True):
        contrast = wanted[0]["contrast"]
        np.testing.assert_allclose(own[0]["contrast"], contrast, atol=0.01 * abs(contrast).max())
