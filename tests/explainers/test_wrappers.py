"""SmoothGrad, the contrast and greedy insertion: their formulas, and their names."""

import itertools
from unittest.mock import patch

import pytest
import torch
from captum import attr

from lightning_xai.core import Classifier, InputError, ModelRunner
from lightning_xai.core.configs import split_entry
from lightning_xai.evaluation.comparison import for_objects
from lightning_xai.evaluation.names import WRAPPERS, instance_name
from lightning_xai.evaluation.registry import parse_method
from lightning_xai.explainers import (
    VAR,
    Centre,
    Contrast,
    GradCAM,
    GreedyInsertion,
    InputXGradient,
    Random,
    Saliency,
    Shared,
    SmoothGrad,
)
from lightning_xai.explainers.var import refine
from lightning_xai.metrics import insertion
from lightning_xai.results.headings import heading
from tests.explainers.subjects import classifier, convnet, linear, relative_error, resnet
from tests.metrics.planted import weighted


@pytest.mark.parametrize(
    ("statistic", "kind"),
    [("mean", "smoothgrad"), ("square", "smoothgrad_sq"), ("variance", "vargrad")],
)
def test_smoothgrad_is_captums_noise_tunnel_given_the_same_noise(statistic, kind):
    model, image, copies = convnet().double(), torch.rand(1, 3, 12, 12).double(), []

    def record(_model, images, _targets):
        copies.append(images)
        return images[:, :1]

    SmoothGrad(record, samples=6, chunk_size=1)(model, image, 2)
    noise = torch.cat(copies) - image
    assert noise.std() == pytest.approx(0.15 * float(image.max() - image.min()), rel=0.06)
    assert abs(noise.mean()) < 0.01
    tunnel = attr.NoiseTunnel(attr.Saliency(lambda x: model.logits(x)))
    with patch("torch.normal", return_value=noise / model.std):
        expected = tunnel.attribute(model.normalize(image), kind, 6, target=2)
    found = SmoothGrad(Saliency(), samples=6, statistic=statistic)(model, image, 2)
    assert relative_error(found.values, expected.sum(1, keepdim=True)) < 1e-6


def test_a_users_function_never_gets_two_copies_of_an_image_to_mix():
    def scaled(_model, images, _targets):
        return images[:, :1] / images.max()

    model, image = convnet(), torch.rand(1, 3, 8, 8)
    maps = [SmoothGrad(scaled, chunk_size=size)(model, image).values for size in (None, 1)]
    assert torch.equal(*maps)


def test_objects_compete_in_a_var_inside_another_wrapper():
    assert for_objects({"one": SmoothGrad(VAR(GradCAM()))})["one"].contrasts_targets


def test_smoothgrad_can_clip_its_copies():
    def lowest(_model, images, _targets):
        return images.amin(1, keepdim=True)

    images = torch.zeros(1, 3, 8, 8)
    images[..., 0, 0] = 1
    assert SmoothGrad(lowest)(convnet(), images).values.min() < 0
    assert SmoothGrad(lowest, clip=True)(convnet(), images).values.min() >= 0


def test_a_contrast_takes_the_strongest_other_class_or_the_one_that_is_named():
    (model, weights), images = linear((4, 4)), torch.rand(6, 3, 4, 4)
    model.class_names = ["a", "b", "c", "d", "e"]
    order = model(images).argsort(1, descending=True)
    found = Contrast(Saliency())(model, images, order[:, [0, 3]]).values
    expected = (weights[order[:, [0, 3]]] - weights[order[:, [1, 0]]]).abs().sum(2)
    torch.testing.assert_close(found, expected)

    named = parse_method("contrast,rival=c:ixg").explainer(model, images, [[4, 2]] * 6)
    expected = ((weights[4] - weights[2]) * model.normalize(images)).sum(1)
    torch.testing.assert_close(named.values[:, 0], expected)
    assert named.signed
    assert not named.values[:, 1].any()


def test_shared_features_are_those_that_a_soft_var_leaves_to_both_classes():
    model, images = linear((6, 6))[0], torch.rand(4, 3, 6, 6)
    three = model(images).argsort(1, descending=True)[:, [0, 1, -1]]
    found = parse_method("shared:ixg").explainer(model, images).values[:, 0]
    for maps, own in zip(InputXGradient()(model, images, three).values.relu(), found, strict=True):
        both = (refine(maps, sharpness=[1e-6])[:2] > 0).all(0)
        assert both.any()
        torch.testing.assert_close(own, maps[:2].amin(0) * both)


def test_what_one_class_or_every_class_has_is_not_shared():
    model, weights = linear((1, 3))
    weights[:] = 0
    weights[:, :, 0, 0], weights[1:3, :, 0, 1], weights[1, :, 0, 2] = 1, 1, 1
    found = Shared(Saliency(), rival=2)(model, torch.rand(1, 3, 1, 3), [[1, 2]]).values
    assert found.flatten(1).tolist() == [[0, 3, 0, 0, 0, 0]]

    def without_the_third(_model, images, targets):
        return (
            images[:, :1]
            * torch.where((targets == 1) | (targets == 2), 1, torch.nan)[..., None, None]
        )

    assert Shared(without_the_third, rival=2)(model, torch.rand(1, 3, 1, 3), 1).values.isnan().all()
    with pytest.raises(InputError, match="a third lacks"):
        Shared(Saliency())(weighted(torch.rand(4, 4)), torch.rand(1, 3, 4, 4))
    with pytest.raises(InputError, match="no map of its own"):
        Shared(Centre())


def test_a_contrast_can_be_smoothed_and_a_smoothed_method_contrasted():
    model, images = resnet(), torch.rand(2, 3, 64, 64)
    one, other = (
        parse_method(text).explainer(model, images).values
        for text in ("smooth,samples=3:contrast:saliency", "contrast:smooth,samples=3:saliency")
    )
    assert relative_error(one, other) < 1e-3


def additive(side=4):
    """Return a model to which each cell of a white image adds its weight, and those weights."""
    weights = (torch.randperm(side**2).view(side, side) + 1) / side**4 * 4
    return weighted(torch.kron(weights, torch.ones(2, 2)) / 4, -1.0), weights


def test_a_full_greedy_search_finds_the_true_order_whatever_the_prior():
    (model, weights), white = additive(), torch.ones(1, 3, 8, 8)
    full = GreedyInsertion(Random(), grid=4, candidates=16, stop=1, reference="black")
    maps = full(model, white, [[0, 1]]).values[0]
    assert torch.equal(maps[0].flatten().argsort(), weights.flatten().argsort())
    assert torch.equal(maps[1].flatten().argsort(), (-weights).flatten().argsort())
    assert maps[0].flatten().sort().values.tolist() == [at / 16 for at in range(1, 17)]


def test_greedy_tries_the_priors_best_cells_and_then_follows_it():
    (model, weights), white = additive(), torch.ones(1, 3, 8, 8)
    prior = Random(grid=(4, 4))
    unused = prior(model, white).values.flatten().argsort(descending=True).tolist()
    order, gains = [], weights.flatten()
    start, end = torch.tensor([-1, gains.sum() - 1]).sigmoid()
    while (gains[order].sum() - 1).sigmoid() < start + 0.5 * (end - start):
        order.append(max(unused[:3], key=gains.__getitem__))
        unused.remove(order[-1])
    greedy = GreedyInsertion(prior, grid=4, candidates=3, stop=0.5, reference="black")
    with ModelRunner(model) as runner:
        found = greedy(model, white, 0).values.flatten().argsort(descending=True)
    assert found.tolist() == order + unused
    assert runner.passes == 2 + 3 * len(order) < 30


def test_greedy_beats_its_prior_on_the_curve_that_it_optimises():
    model, images = convnet(), torch.rand(4, 3, 16, 16)
    model.network[-1].weight.data *= 100
    methods = Centre(grid=(4, 4)), GreedyInsertion(Centre(), grid=4, stop=1, reference="black")
    options = {"reference": "black", "points": 17}
    prior, greedy = (insertion(model, images, m(model, images), **options).mean() for m in methods)
    assert greedy > prior


def test_greedy_needs_no_gradient():
    class Opaque(torch.nn.Module):
        def forward(self, inputs):
            return inputs.detach()[:, :2, :14, :14].mean((2, 3)) * 9

    images = torch.zeros(1, 3, 28, 28)
    images[:, 0] = 1
    greedy = GreedyInsertion(grid=2, candidates=1, reference="black")
    assert greedy(Classifier(Opaque(), image_size=(28, 28)), images, 0).values[0, 0, 0, 0] == 1


def test_wrappers_are_written_alike_and_nest():
    for outer, inner in itertools.permutations(["smooth", "var", "greedy"], 2):
        text = f"{outer}:{inner}:gradcam"
        method = parse_method(text, seed=3).explainer
        assert (type(method), type(method.explainer)) == (WRAPPERS[outer], WRAPPERS[inner])
        assert instance_name(method) == text
        assert split_entry(f"{text},layer=a") == (f"{outer}:{inner}:", "gradcam", ",layer=a")
    assert parse_method("smooth,samples=4:saliency", seed=3).explainer == SmoothGrad(
        Saliency(), samples=4, seed=3
    )
    assert instance_name(parse_method("greedy,grid=7").explainer) == "greedy"
    assert heading("smooth,samples=4:ixg") == "Input × Gradient + SmoothGrad (samples=4)"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: parse_method("smooth"), "as in smooth:gradcam"),
        (lambda: parse_method("SmoothGrad"), "as in smooth:gradcam"),
        (lambda: parse_method("smoth:saliency"), "Did you mean smooth:saliency"),
        (lambda: SmoothGrad("saliency"), r"SmoothGrad\(GradCAM"),
        (lambda: SmoothGrad(Saliency(), samples=1, statistic="variance"), "samples is 1"),
        (lambda: Contrast(Centre()), "no contrast"),
        (lambda: Contrast(VAR(GradCAM())), "does not explain one logit"),
        (lambda: Contrast(GreedyInsertion()), "does not explain one logit"),
        (lambda: Contrast(InputXGradient(), rival=5)(convnet(), torch.rand(1, 3, 8, 8)), "0 to 4"),
        (lambda: GreedyInsertion(stop=90), "stop is 90"),
    ],
)
def test_what_cannot_work_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_a_contrast_needs_two_outputs():
    model = classifier(convnet(classes=1).network, task="multilabel")
    with pytest.raises(InputError, match="needs two outputs"):
        Contrast(Saliency())(model, torch.rand(1, 3, 8, 8))
