import copy

import numpy as np
import pytest
import torch
from torch import nn

from lightning_xai.core import Classifier, Explainer, InputError, UnsupportedModelError
from tests.explainers.subjects import convnet, linear, pass_sizes, resnet, vit


class Gradient(Explainer):
    def attribute(self, model, images, targets):
        scores = model(images.requires_grad_()).gather(1, targets).sum(0)
        maps = [torch.autograd.grad(score, images, retain_graph=True)[0] for score in scores]
        return torch.stack(maps, 1).sum(2)


@pytest.fixture
def images():
    return torch.rand(3, 3, 8, 12)


def test_the_default_target_is_each_images_prediction():
    (model, _), images = linear((8, 12)), torch.rand(9, 3, 8, 12)
    targets = Gradient(chunk_size=2)(model, images).targets
    assert torch.equal(targets, model(images).argmax(1, keepdim=True))
    assert len(targets.unique()) > 1


@pytest.mark.parametrize(
    "targets", [2, np.int64(2), torch.tensor(2), [2, 2, 2], np.full((3, 1), 2, dtype=np.uint8)]
)
def test_one_target_reaches_every_image(images, targets):
    model, weights = linear((8, 12))
    attribution = Gradient()(model, images, targets)
    assert attribution.targets.tolist() == [[2]] * 3
    torch.testing.assert_close(
        attribution.values, (weights[2] / model.std).sum(1).repeat(3, 1, 1, 1)
    )


def test_one_logit_is_explained_for_the_class_asked_for(images):
    model, weights = linear((8, 12), classes=1)
    against, towards = Gradient()(model, images, [[0, 1]] * 3).values[0]
    torch.testing.assert_close(towards, (weights / model.std).sum((0, 1)) / 2)
    assert torch.equal(against, -towards)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (5, "0 to 4"),
        ([0, -1, 0], "Target -1"),
        ([0, 1], r"shape \(2,\) for 3 images"),
        ([[], [], []], "shape"),
        (1.0, "float"),
        (True, "bool"),
        ("cat", "class_index"),
        ([[0], [0, 1], [0]], "Cannot read"),
    ],
)
def test_bad_targets_are_refused(images, targets, message):
    with pytest.raises(InputError, match=message):
        Gradient()(convnet(), images, targets)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros((1, 3, 8, 8)), "ndarray"),
        (torch.zeros(3, 8, 8), r"image\[None\]"),
        (torch.zeros(1, 8, 8, 3), "shape"),
        (torch.zeros(0, 3, 8, 8), "shape"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "255"),
        (torch.full((1, 3, 8, 8), -2.0), "not normalised"),
        (torch.full((1, 3, 8, 8), torch.nan), "nan"),
    ],
)
def test_bad_images_are_refused(bad, message):
    with pytest.raises(InputError, match=message):
        Gradient()(convnet(), bad)


def test_a_bare_network_is_refused(images):
    with pytest.raises(InputError, match="load_classifier"):
        Gradient()(convnet().network, images)


@pytest.mark.parametrize("names", [None, tuple("abcde")])
@pytest.mark.parametrize(
    ("build", "remedy"), [(vit, "32×48"), (lambda: linear((4, 4))[0], "the size it was trained on")]
)
def test_a_size_that_the_model_cannot_take_is_named(images, build, remedy, names):
    model = build()
    model.class_names = names
    with pytest.raises(InputError, match=f"cannot take images of 8×12. Resize them to {remedy}"):
        Gradient()(model, images, 0)


def test_maps_of_the_wrong_shape_are_refused(images):
    class Flat(Explainer):
        def attribute(self, model, images, targets):
            return images[:, :1]

    with pytest.raises(InputError, match=r"must return \(B, K, h, w\)"):
        Flat()(convnet(), images, [[0, 1]] * 3)


def test_a_failure_half_way_is_passed_on_and_leaves_everything_as_it_was(images):
    class Broken(Explainer):
        def attribute(self, model, images, targets):
            images.zero_()
            raise RuntimeError("wrong shape in the method")

    model = resnet().train()
    model.network.layer1.eval().requires_grad_(False)
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="in the method"):
        Broken()(model, images)
    assert images.all()
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert now.requires_grad == then.requires_grad
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing_even_for_a_model_built_in_it(images, context):
    model = resnet()
    expected = Gradient()(model, images, 1).values
    with context():
        twin = resnet()
        twin.load_state_dict(model.state_dict())
        inputs, targets = images.clone(), torch.ones(3, dtype=torch.long)
        for subject in (model, twin):
            assert torch.equal(Gradient()(subject, inputs, targets).values, expected)
    assert torch.equal(Gradient()(twin, inputs, targets).values, expected)


def test_a_frozen_model_in_training_mode_is_explained_as_in_eval_mode(images):
    model = resnet(drop_rate=0.5)
    expected = Gradient()(model, images).values
    assert torch.equal(Gradient()(model.train().requires_grad_(False), images).values, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_is_explained_in_float32_and_stays_half(images, dtype):
    model, images = convnet(nn.GELU).to(dtype), images.to(dtype)
    attribution = Gradient()(model, images)
    assert model.dtype == dtype
    assert attribution.resized((4, 4)).values.dtype == torch.float32
    assert torch.equal(attribution.values, Gradient()(model.float(), images.float()).values)


def test_the_chunk_size_bounds_every_pass_and_no_graph_is_kept(images):
    model = convnet()
    with pass_sizes(model) as sizes:
        attribution = Gradient(chunk_size=2)(model, images.requires_grad_())
    assert max(sizes) == 2
    assert not attribution.values.requires_grad
    with pytest.raises(InputError, match="chunk_size is 0"):
        Gradient(chunk_size=0)


@pytest.mark.parametrize("image_size", [None, (8, 12), (28, 28)])
@pytest.mark.parametrize("first", [lambda: nn.Conv2d(1, 1, 1), nn.Identity])
def test_a_grey_network_is_refused_with_a_remedy_that_works(images, first, image_size):
    network = nn.Sequential(first(), nn.Flatten(), nn.Linear(96, 3))
    with pytest.raises(UnsupportedModelError, match=r"1 channel.*mean=\[0.0\], std=\[1.0\]"):
        Gradient()(Classifier(network, image_size=image_size), images)
    assert Gradient()(Classifier(network, [0.0], [1.0]), images[:, :1]).values.any()
