"""Other libraries' methods give what those libraries give when they are called by hand."""

import copy
import random
import sys
from functools import partial

import captum.attr as captum
import numpy as np
import pytest
import pytorch_grad_cam as cams
import torch
import torch.nn.functional as F
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from timm.models.swin_transformer import SwinTransformer
from torch import nn

from lightning_xai import explainers
from lightning_xai.core import Classifier, InputError, UnsupportedModelError
from lightning_xai.evaluation.registry import default_name, parse_method
from lightning_xai.explainers import VAR
from lightning_xai.explainers.adapters import Captum, Function, PytorchGradCAM
from lightning_xai.explainers.adapters.library import seeded
from lightning_xai.explainers.adapters.stand_ins import _windows_apart
from tests.explainers.subjects import (
    classifier,
    convnet,
    linear,
    pass_sizes,
    relative_error,
    resnet,
    vit,
)
from tests.explainers.test_contract import left_as_found

# Captum announces its hooks, when the tests call it themselves.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum", "ignore:Setting .*hooks")

SIZE, TARGET = (16, 24), 0
COLOURS = torch.tensor([[0.0, 0, 0], [1, 0.5, 0]])[..., None, None]


def plain():
    """Return a network that both libraries can take as it is. Its last feature map is layer 4."""
    first = nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)
    network = nn.Sequential(*first, nn.Conv2d(6, 8, 3, 2, 1), nn.ReLU(), *head)
    return classifier(network, image_size=SIZE)


def pictures(count=1, size=SIZE):
    return torch.rand(count, 3, *size, generator=torch.Generator().manual_seed(1))


def captum_by_hand(name, model, image):
    network, inputs = copy.deepcopy(model.network), model.normalize(image).requires_grad_()
    zeros, options = torch.zeros_like(inputs), {"target": TARGET}
    rows, columns = torch.arange(16) // 8, torch.arange(24) // 12
    regions = {"feature_mask": (2 * rows[:, None] + columns).repeat(1, 3, 1, 1)}
    two = model.normalize(COLOURS.expand(-1, -1, *SIZE))
    options |= {
        "GradientShap": {"baselines": zeros, "n_samples": 4},
        "LayerGradientShap": {"baselines": zeros, "n_samples": 4},
        "DeepLiftShap": {"baselines": two},
        "LayerDeepLiftShap": {"baselines": two},
        "Occlusion": {"sliding_window_shapes": (3, 8, 8), "strides": (3, 8, 8)},
        "FeatureAblation": regions,
        "ShapleyValueSampling": regions | {"n_samples": 4},
        "Lime": regions | {"n_samples": 20},
        "KernelShap": regions | {"n_samples": 20},
        "LayerFeatureAblation": {"layer_mask": torch.arange(24).view(1, 1, 4, 6)},
        "NoiseTunnel": {"nt_samples": 3, "nt_samples_batch_size": 1},
    }.get(name, {})
    arguments = [network]
    if name == "NoiseTunnel":
        arguments = [captum.Saliency(network)]
    if name == "LayerActivation":
        options = {}
    if "DeepLiftShap" in name:
        # Captum loses the rule of a pool that follows a ReLU, and these baselines need it.
        network[2] = nn.Sequential(nn.ZeroPad2d(0), network[2])
    if "LRP" in name:
        network[6].rule = sys.modules["captum.attr._utils.lrp_rules"].EpsilonRule()
    if Captum(name).reads_layer:
        # Captum gives a ReLU no relevance, and hooks one that is DeepLift's layer otherwise.
        arguments.append(network[3 if name in BEFORE_THE_RELU else 4])
    with seeded(0, image):
        scores = getattr(captum, name)(*arguments).attribute(inputs, **options)
    return scores[:, :1] if Captum(name).perturbs else scores.sum(1, keepdim=True)


BEFORE_THE_RELU = ("LayerLRP", "LayerDeepLift", "LayerDeepLiftShap")
OPTIONS = {
    "GradientShap": {"n_samples": 4},
    "LayerGradientShap": {"n_samples": 4},
    "DeepLiftShap": {"baselines": COLOURS},
    "LayerDeepLiftShap": {"baselines": COLOURS},
    "Occlusion": {"sliding_window_shapes": 8},
    "FeatureAblation": {"grid": 2},
    "ShapleyValueSampling": {"grid": 2, "n_samples": 4},
    "Lime": {"grid": 2, "n_samples": 20},
    "KernelShap": {"grid": 2, "n_samples": 20},
    "NoiseTunnel": {"nt_samples": 3},
}


@pytest.mark.parametrize("name", Captum.methods)
def test_each_of_captums_classes_gives_its_own_result_in_bounded_passes(name, capsys):
    model, images = plain(), pictures(2)
    model.network[-1].weight.data *= 30  # Lime's lasso would drop smaller effects.
    layer = {"layer": "3"} if name in BEFORE_THE_RELU else {}
    explainer = Captum(name, chunk_size=3, **layer, **OPTIONS.get(name, {}))
    with left_as_found(model, images), pass_sizes(model) as sizes:
        found = explainer(model, images, TARGET)
    assert max(sizes) <= 3
    assert capsys.readouterr() == ("", "")
    assert relative_error(found.values[1:], captum_by_hand(name, model, images[1:])) < 1e-3
    assert found.signed or (found.values >= 0).all()


def test_every_attribution_class_of_captum_works_or_is_refused_by_name():
    exported = (getattr(captum, name) for name in captum.__all__)
    kinds = {c.__name__ for c in exported if isinstance(c, type) and hasattr(c, "attribute")}
    assert kinds <= {*Captum.methods, *Captum.refused}
    for name in Captum.refused:
        with pytest.raises(InputError, match=f"captum:{name} cannot be used here. It "):
            Captum(name)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("captum:Saliency", "saliency"),
        ("captum:IntegratedGradients,n_steps=6,baselines=0", "ig,steps=6,baseline=0"),
        ("captum:LRP", "ixg"),
        ("captum:GuidedBackprop", "gbp,absolute=false"),
        ("captum:LayerGradCam,relu_attributions=true", "gradcam"),
        ("captum:Occlusion,sliding_window_shapes=48,strides=16", "occlusion,window=48,stride=16"),
        ("var:captum:InputXGradient", "var:ixg"),
    ],
)
def test_a_resnet_gets_the_maps_of_our_own_methods(theirs, ours):
    model, images, targets = resnet().double(), pictures(2, (64, 64)), [[0, 3], [4, 1]]
    found, expected = (parse_method(t).explainer(model, images, targets) for t in (theirs, ours))
    torch.testing.assert_close(found.values, expected.values, rtol=1e-3, atol=1e-7)
    assert expected.values.any()


class Untidy(nn.Module):
    """One in-place ReLU that runs twice, a function, a residual sum, and overlapping windows."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(n, 6, 3, padding=1) for n in (3, 6, 6))
        self.relu, self.fc = nn.ReLU(inplace=True), nn.Linear(6, 5)

    def forward(self, x):
        x = self.convs[0](x)
        self.relu(x)
        x = F.max_pool2d(x, 3, 2, 1)
        y = self.convs[1](F.silu(x))
        y += x
        return self.fc(torch.tanh(self.convs[2](self.relu(y))).mean((2, 3)))


@pytest.mark.parametrize("name", ["DeepLift", "LayerDeepLift"])
@pytest.mark.parametrize("subject", [lambda: classifier(Untidy()), resnet])
def test_deep_lift_is_complete_whatever_the_activations_look_like(subject, name):
    model, image = subject().double(), pictures(1, (64, 64)).double()
    change = (model(image) - model(0 * image))[0, TARGET].item()
    maps = Captum(name, baselines="black")(model, image, TARGET).values
    assert maps.sum().item() == pytest.approx(change, rel=1e-6)


def test_deep_lift_on_a_reused_relu_in_place_equals_captum_on_separate_ones():
    model, image = plain(), pictures()
    expected = captum_by_hand("DeepLift", model, image)
    model.network[1] = model.network[4] = nn.ReLU(inplace=True)
    assert relative_error(Captum("DeepLift")(model, image, TARGET).values, expected) < 1e-3


def test_deep_lift_on_a_resnet_equals_a_direct_call():
    model, image = resnet().double(), pictures(1, (64, 64)).double()
    direct = captum.DeepLift(copy.deepcopy(model.network))
    expected = direct.attribute(model.normalize(image).requires_grad_(), target=TARGET)
    found = Captum("DeepLift")(model, image, TARGET).values
    assert relative_error(found, expected.sum(1, keepdim=True)) < 1e-6


@pytest.mark.parametrize("settings", [(3, 2, 1), (2,), ((3, 2), (1, 2), 1, 2), (3, 2, 0, 1, True)])
def test_a_max_pools_windows_side_by_side_have_the_same_maxima(settings):
    features = torch.randn(2, 3, 10, 13) - 5
    assert F.max_pool2d(*_windows_apart(features, *settings)).equal(
        F.max_pool2d(features, *settings)
    )


@pytest.mark.parametrize(
    ("text", "subject", "message"),
    [
        ("captum:DeepLift", vit, "not complete on this network"),
        ("captum:LayerDeepLiftShap", vit, "not complete on this network"),
        ("captum:LRP", vit, "no rule for"),
        ("captum:GuidedBackprop", vit, "guides only ReLUs"),
        ("captum:Deconvolution", lambda: linear(SIZE)[0], "has no ReLU"),
        ("pytorch_grad_cam:FullGrad", vit, "other norms"),
        ("captum:LayerGradCam,layer=blocks.9", vit, "no layer called"),
        ("captum:DeepLift,baselines=[black,blur]", plain, "takes one baseline"),
        ("captum:Lime,baselines=2", plain, r"a colour in \[0, 1\]"),
        ("captum:Occlusion,sliding_window_shapes=20", plain, "from 1 to 16×24"),
        ("captum:IntegratedGradients,method=simpson", plain, "fails on this model"),
    ],
)
def test_what_would_be_wrong_is_refused_before_any_image(text, subject, message):
    model = subject()
    model.image_size = model.image_size or SIZE
    with pytest.raises(InputError, match=message):
        parse_method(text).explainer.check(model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("captum:DeepLif", "Did you mean 'DeepLift'"),
        ("DeepLift", "Did you mean 'captum:DeepLift'"),
        ("captun:DeepLift", "Did you mean 'captum'"),
        ("captum:Lime,samples=3", "Did you mean 'n_samples'"),
        ("captum:Lime,n_samples=0", "a whole number from 1"),
        ("captum:Lime,n_samples", "option=value"),
        ("captum:Saliency,abs=3", "true or false"),
        ("captum:Saliency,layer=1", "not an option"),
        ("captum:Saliency,name=1", "not an option"),
        ("pytorch_grad_cam:EigenCAN", "Did you mean 'EigenCAM'"),
        ("pytorch_grad_cam:GradCAM,smooth=true", "aug_smooth"),
        ("pytorch_grad_cam:RefineCAM", "several layers"),
        ("var:pytorch_grad_cam:EigenCAM", "EigenCAM gives every class the same map"),
    ],
)
def test_a_bad_name_or_option_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_method(text)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pytorch_grad_cam", None)
    with pytest.raises(InputError, match=r"pip install 'lightning_xai\[grad-cam\]'"):
        PytorchGradCAM("GradCAM")


def test_draws_follow_the_seed_and_the_image_and_leave_the_generators_alone():
    model, images = plain(), pictures(2)
    shap = partial(Captum, "GradientShap", n_samples=2, stdevs=0.1)
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    both = shap()(model, images, TARGET).values
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    assert shap(chunk_size=1)(model, images[1:], TARGET).values.equal(both[1:])
    assert not shap(seed=1)(model, images, TARGET).values.allclose(both)


@pytest.mark.parametrize("name", PytorchGradCAM.methods)
def test_each_of_grad_cams_classes_gives_its_own_result_in_bounded_passes(name, capsys):
    model, images = plain(), pictures(2)
    options = {"num_scales": 2} if name == "SESS" else {}
    if name == "SESS":
        model.image_size, images = (16, 16), pictures(2, (16, 16))
    with left_as_found(model, images), pass_sizes(model) as sizes:
        found = PytorchGradCAM(name, chunk_size=3, **options)(model, images, TARGET).values
    assert max(sizes) <= 3
    assert capsys.readouterr() == ("", "")
    network, goal = copy.deepcopy(model.network), {"targets": [ClassifierOutputTarget(TARGET)]}
    if name == "FinerCAM":
        goal = {"target_idx": TARGET}
    with getattr(cams, name)(network, [network[4]], **options) as cam, seeded(0, images[1:]):
        expected = torch.from_numpy(cam(model.normalize(images[1:]), **goal))
    torch.testing.assert_close(found[1], expected, rtol=0, atol=1e-4)


def swin():
    settings = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 2), "window_size": 2}
    return classifier(SwinTransformer((32, 48), num_classes=5, **settings), image_size=(32, 48))


@pytest.mark.parametrize("subject", [vit, swin, lambda: classifier(Untidy())])
def test_tokens_and_maps_that_no_module_returns_are_laid_out_as_for_our_grad_cam(subject):
    model, image = subject(), pictures(1, (32, 48))
    ours = explainers.GradCAM()(model, image, [[0, 1, 2, 3, 4]])
    assert ours.values.any()
    theirs = Captum("LayerGradCam", relu_attributions=True)(model, image, ours.targets)
    torch.testing.assert_close(theirs.values, ours.values, rtol=1e-4, atol=1e-8)
    stretched = PytorchGradCAM("GradCAM")(model, image, ours.targets).values
    expected = ours.resized((32, 48)).values
    expected = expected - expected.amin((2, 3), keepdim=True)
    expected = expected / (expected.amax((2, 3), keepdim=True) + 1e-12)
    torch.testing.assert_close(stretched, expected, rtol=0, atol=2e-3)
    for other in (Captum("LayerActivation"), Captum("LayerFeatureAblation")):
        assert other(model, image).values.shape[2:] == ours.values.shape[2:]


def test_a_layer_method_on_a_vit_equals_captum_without_the_class_token():
    model, image = vit(), pictures(1, (32, 48))
    by_hand = captum.LayerIntegratedGradients(model.network, model.network.blocks[-1].norm1)
    tokens = by_hand.attribute(model.normalize(image), target=TARGET, n_steps=4)
    found = Captum("LayerIntegratedGradients", n_steps=4)(model, image, TARGET).values
    assert relative_error(found, tokens[:, 1:].sum(2).view(1, 1, 4, 6)) < 1e-4


def test_one_channel_and_a_single_logit():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)
    model = Classifier(nn.Sequential(*layers), [0.5], [0.25], SIZE)
    image = pictures()[:, :1]
    expected = explainers.InputXGradient()(model, image, [[0, 1]]).values
    assert relative_error(Captum("LRP")(model, image, [[0, 1]]).values, expected) < 1e-3
    shares = Captum("KernelShap", grid=2, n_samples=30)(model, image, 1).values
    change = (model(image) - model(0 * image + 0.5))[0, 1].item()
    assert shares[0, 0, ::8, ::12].sum().item() == pytest.approx(change, rel=1e-2)


def gradient(model, images, targets):
    model(images.requires_grad_()).gather(1, targets[:, None]).sum().backward()
    return images.grad


@pytest.mark.parametrize(
    "shaped",
    [
        lambda maps: maps,
        lambda maps: maps.sum(1),
        lambda maps: maps.sum(1, keepdim=True),
        lambda maps: maps.squeeze(),
        lambda maps: maps.sum(1).squeeze().numpy()[..., ::-1][..., ::-1],
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_function_may_return_any_natural_shape(shaped, count):
    (model, weights), images = linear(SIZE), pictures(count)
    with left_as_found(model, images):
        found = Function(lambda *inputs: shaped(gradient(*inputs)))(model, images, [[1, 4]] * count)
    expected = (weights[[1, 4]] / model.std).sum(1).expand(count, -1, -1, -1)
    torch.testing.assert_close(found.values, expected)


def test_var_takes_a_bare_function():
    def times_input(model, images, targets):
        return gradient(model, images, targets) * (images - model.mean)

    model, images = convnet(), pictures(2)
    expected = VAR(explainers.InputXGradient())(model, images).values
    assert relative_error(VAR(times_input)(model, images).values, expected) < 1e-4


def test_a_function_that_fails_shows_its_own_line():
    def broken(model, images, targets):
        return F.conv2d(images, torch.ones(1, 7, 1, 1))

    with pytest.raises(InputError, match=r"test_adapters.py, line \d+: return F.conv2d\(images"):
        Function(broken)(convnet(), pictures())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: images, "cannot be a method"),
        (lambda model, images, targets: None, "returned a NoneType"),
        (lambda model, images, targets: images.permute(0, 2, 3, 1), r"shape \(2, 16, 24, 3\)"),
        (lambda model, images, targets: images[0, 0], r"shape \(16, 24\)"),
    ],
)
def test_a_function_of_another_form_is_refused(function, message):
    with pytest.raises(InputError, match=message):
        Function(function)(convnet(), pictures(2))


def with_task(task, outputs):
    network = convnet(classes=outputs).network
    return Classifier(network, image_size=SIZE, task=task)


def test_two_labels_compete_by_magnitude_since_their_maps_are_no_mirror_images():
    model, images, both = with_task("multilabel", 2), pictures(), [[0, 1]]
    base = explainers.InputXGradient()
    expected = explainers.var.refine(base(model, images, both).values[0])
    torch.testing.assert_close(VAR(base)(model, images, both).values[0], expected)


@pytest.mark.parametrize(
    ("explainer", "task", "outputs", "message"),
    [
        (VAR(explainers.GradCAM()), "regression", 3, "no meaning for a regression"),
        (VAR(explainers.GradCAM()), "multilabel", 1, "has only one"),
        (PytorchGradCAM("FinerCAM"), "multilabel", 3, "FinerCAM has no meaning"),
    ],
)
def test_a_task_without_a_meaning_is_refused(explainer, task, outputs, message):
    with pytest.raises(UnsupportedModelError, match=message):
        explainer.require_fit(with_task(task, outputs))


@pytest.mark.parametrize(("side", "name"), [(16, "occlusion"), (8, "rise")])
def test_a_network_without_gradients_has_a_default_method(side, name):
    class Opaque(nn.Module):
        def forward(self, x):
            return x.detach().mean((2, 3))

    assert default_name(Classifier(Opaque(), image_size=(side, side))) == name
