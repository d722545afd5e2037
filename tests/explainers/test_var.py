from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_xai.core import Classifier, Explainer, InputError, UnsupportedModelError
from lightning_xai.explainers.controls import Centre
from lightning_xai.explainers.gradients import InputXGradient, IntegratedGradients, Saliency
from lightning_xai.explainers.perturbation import RISE
from lightning_xai.explainers.propagation import LRP
from lightning_xai.explainers.var import VAR, refine
from tests.explainers.subjects import convnet, linear, pass_sizes, relative_error, vit

TABLE = torch.randn(6, 5, 7, generator=torch.Generator().manual_seed(0)) / 5


@dataclass(kw_only=True)
class Lookup(Explainer):
    """A user's own method: a fixed coarse map for each class."""

    asked: list = field(default_factory=list)

    def attribute(self, model, images, targets):
        self.asked.append(targets.tolist())
        return TABLE[targets]


class Pixels(nn.Module):
    def forward(self, inputs):
        return inputs[:, 0, 0]


def ranked(*orders):
    """Return a model, and images whose classes it ranks in these orders, best first."""
    logits = 1 - torch.tensor(orders).argsort(1) / 10
    return Classifier(Pixels()), logits[:, None, None].expand(-1, 3, 2, -1)


def by_the_formula(maps, sharpness=(0.3, 1, 5), threshold=0.0, magnitude=True, rescale=True):
    """Return the first class's refined map."""
    scores = maps.double().abs() if magnitude else maps.double()
    if rescale:
        scores = scores / (scores.norm() / scores.numel() ** 0.5)
    q = torch.stack([(beta * scores).softmax(0)[0] for beta in sharpness]).mean(0)
    return (maps[0] * q * (q - 1 / len(maps) > threshold)).float()


@given(st.integers(0, 2**32), st.integers(2, 7), st.booleans())
def test_refinement_shrinks_keeps_signs_and_ignores_class_order(seed, count, magnitude):
    generator = torch.Generator().manual_seed(seed)
    maps = torch.randn(count, 4, 5, generator=generator)
    refined = refine(maps, magnitude=magnitude)
    torch.testing.assert_close(refined[0], by_the_formula(maps, magnitude=magnitude))
    assert (refined.abs() <= maps.abs()).all()
    assert (refined * maps >= 0).all()
    order = torch.randperm(count, generator=generator)
    torch.testing.assert_close(refine(maps[order], magnitude=magnitude), refined[order])
    shares = refine(maps, threshold=-1, magnitude=magnitude) / maps
    torch.testing.assert_close(shares.sum(0), torch.ones(4, 5))


@pytest.mark.parametrize("scale", [1e4, 1, 1e-8, 1e-30])
def test_two_classes_split_the_pixels_by_score_at_any_scale(scale):
    maps = scale * torch.randn(2, 20, 20)
    for rescale in (True, False):
        assert torch.equal(refine(maps, rescale=rescale)[0] != 0, maps[0].abs() > maps[1].abs())


@dataclass(kw_only=True)
class Scaled(Explainer):
    """The maps of :class:`Lookup`, times a factor for each image."""

    factors: tuple

    def attribute(self, model, images, targets):
        return TABLE[targets] * torch.tensor(self.factors).view(-1, 1, 1, 1)


@pytest.mark.parametrize(
    "settings", [{}, {"classes": "given"}, {"preset": "code", "rescale": True}]
)
def test_each_image_is_refined_alike_whatever_the_scale_of_its_maps(settings):
    factors = (1e-30, 1e-6, 1.0, 1e30)
    model, images = ranked(*[[3, 1, 4, 0, 5, 2]] * 4)
    maps = VAR(Scaled(factors=factors), **settings)(model, images, [[3, 0]] * 4).values
    assert maps[2].any()
    for found, factor in zip(maps, factors, strict=True):
        torch.testing.assert_close(found / factor, maps[2])


def test_a_preset_that_leaves_nothing_is_refused_and_each_remedy_works():
    faint, subject = Scaled(factors=(1e-4,)), ranked([3, 1, 4, 0, 5, 2])
    with pytest.raises(InputError, match=r"leaves nothing.*rescale=True, or threshold=0"):
        VAR(faint, preset="code")(*subject)
    for remedy in ({"rescale": True}, {"threshold": 0}):
        assert VAR(faint, preset="code", **remedy)(*subject).values.any()
    assert not VAR(faint, preset="code", threshold=0.01)(*subject).values.any()
    assert not VAR(Scaled(factors=(0.0,)), preset="code")(*subject).values.any()


def test_a_rivals_loss_of_probability_is_not_its_claim_on_a_pixel():
    class Halves(nn.Module):
        def forward(self, inputs):
            left, right = (8 * half.mean((1, 2, 3)) for half in inputs.chunk(2, 3))
            return torch.stack([left, right, 0 * left - 20], 1)

    var = VAR(RISE(masks=600, cells=4, chunk_size=600), classes="given")
    maps = var(Classifier(Halves()), torch.ones(1, 3, 8, 16), [[0, 1]]).values[0]
    assert (maps[0, :, :5] > 0).all()
    assert (maps[1, :, 11:] > 0).all()
    assert not maps[0, :, 11:].any()


@pytest.mark.parametrize("count", range(2, 13))
def test_identical_maps_give_exactly_zero(count):
    assert not refine(torch.randn(9, 9).expand(count, -1, -1)).any()


def test_a_nan_is_not_hidden():
    assert refine(torch.tensor([1.0, torch.nan])).isnan().all()


@pytest.mark.parametrize(
    ("settings", "target", "rivals"),
    [
        ({}, 3, [1, 2]),
        ({}, 1, [3, 2]),
        ({}, 0, [3, 1]),
        ({}, 2, [3, 1]),
        ({"top": 3}, 3, [1, 4, 2]),
        ({"top": 50}, 3, [0, 1, 2, 4, 5]),
        ({"classes": "extremes"}, 3, [2]),
        ({"classes": "extremes"}, 0, [3, 2]),
        ({"classes": [5]}, 0, [5]),
        ({"classes": [5, 0, 4, 5]}, 0, [4, 5]),
    ],
)
def test_each_target_meets_the_documented_rivals(settings, target, rivals):
    model, images = ranked([3, 1, 4, 0, 5, 2])
    maps = VAR(Lookup(), **settings)(model, images, target).values
    torch.testing.assert_close(maps[0, 0], by_the_formula(TABLE[[target, *rivals]]))


def test_base_maps_are_computed_once_for_the_classes_that_are_needed():
    model, images = ranked([3, 1, 4, 0, 5, 2], [0, 1, 2, 3, 4, 5])
    base, targets = Lookup(), torch.tensor([[3, 4], [2, 2]])
    maps = VAR(base)(model, images, targets).values
    assert [[set(row) for row in call] for call in base.asked] == [[{1, 2, 3, 4}, {0, 1, 2}]]
    assert len(base.asked[0][0]) == 4
    singly = [VAR(base)(model, images, column).values for column in targets.T]
    assert torch.equal(maps, torch.cat(singly, 1))


def test_given_targets_meet_one_another_and_duplicates_count_once():
    model, images = ranked([3, 1, 4, 0, 5, 2], [0, 1, 2, 3, 4, 5])
    maps = VAR(Lookup(), classes="given")(model, images, [[5, 0, 2], [4, 1, 4]]).values
    sets = [[5, 0, 2], [0, 5, 2], [2, 0, 5], [4, 1], [1, 4], [4, 1]]
    expected = torch.stack([by_the_formula(TABLE[classes]) for classes in sets])
    torch.testing.assert_close(maps.flatten(0, 1), expected)


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"rescale": False}, {"sharpness": (1, 5, 100)}),
        ({"preset": "paper"}, {"sharpness": (1, 0.2, 0.01), "magnitude": False}),
        ({"preset": "code", "rescale": True}, {"sharpness": (10,), "threshold": 0.01}),
        ({"preset": "code"}, {"sharpness": (10,), "threshold": 0.01}),
        ({"preset": "code", "classes": [1, 2]}, {"sharpness": (10,), "threshold": 0.1}),
        ({"preset": "code", "threshold": 0, "sharpness": 3}, {"sharpness": (3,)}),
        ({"sharpness": [2, 7], "magnitude": False}, {"sharpness": (2, 7), "magnitude": False}),
    ],
)
def test_presets_and_overrides(settings, formula):
    maps = VAR(Lookup(), **settings)(*ranked([3, 1, 4, 0, 5, 2])).values
    rescale = settings.get("rescale", "preset" not in settings)
    expected = by_the_formula(TABLE[[3, 1, 2]], **formula, rescale=rescale)
    torch.testing.assert_close(maps[0, 0], expected)


def test_the_code_preset_lets_classes_compete_in_each_colour_channel():
    (model, weights), images = linear((4, 6)), torch.rand(1, 3, 4, 6)
    maps = VAR(InputXGradient(), preset="code", classes=[2])(model, images, 0).values
    channels = weights[[0, 2]] * model.normalize(images)
    expected = by_the_formula(channels, (10,), 0.1, rescale=False).sum(0)
    assert relative_error(maps[0, 0], expected) < 1e-5


@pytest.mark.parametrize("classes", ["top", "extremes"])
def test_two_classes_meet_each_other(classes):
    maps = VAR(Lookup(), classes=classes)(*ranked([1, 0])).values
    torch.testing.assert_close(maps[0, 0], by_the_formula(TABLE[[1, 0]], magnitude=False))


def test_one_logit_gives_each_class_its_own_evidence():
    model, images = convnet(classes=1), torch.rand(1, 3, 8, 12)
    base = InputXGradient()(model, images, [[0, 1]]).values
    maps = VAR(InputXGradient())(model, images, [[0, 1]]).values
    assert maps.any()
    assert torch.equal(maps != 0, base > 0)
    with pytest.raises(UnsupportedModelError, match="same map"):
        VAR(Saliency())(model, images)


@pytest.mark.parametrize(
    ("outer", "inner", "bound"),
    [({}, 20, 20), ({"chunk_size": 2}, 20, 2), ({"chunk_size": 9}, 3, 3)],
)
def test_the_tighter_chunk_size_holds(outer, inner, bound):
    model, base = convnet(), IntegratedGradients(steps=25, chunk_size=inner)
    with pass_sizes(model) as sizes:
        VAR(base, **outer)(model, torch.rand(4, 3, 6, 6))
    assert max(sizes) == bound
    assert base.chunk_size == inner


def test_the_base_decides_the_sign_and_which_models_fit():
    assert not VAR(Saliency())(convnet(), torch.rand(1, 3, 6, 6)).signed
    with pytest.raises(UnsupportedModelError, match="LRP"):
        VAR(LRP()).check(vit())


@pytest.mark.parametrize(
    ("base", "settings", "targets", "message"),
    [
        (Centre(), {}, 0, "every class the same map"),
        (Saliency, {}, 0, "Give an explainer"),
        (Lookup(), {"classes": "given"}, 0, "no other class"),
        (Lookup(), {"classes": "given"}, [[2, 2]], "no other class"),
        (Lookup(), {"classes": [1]}, 1, "no other class"),
        (Lookup(), {"classes": [3]}, 0, "0 to 2"),
        (Lookup(), {"classes": [-1]}, 0, "class indices"),
        (Lookup(), {"classes": []}, 0, "class indices"),
        (Lookup(), {"classes": "all"}, 0, "extremes"),
        (Lookup(), {"preset": "best"}, 0, "paper"),
        (Lookup(), {"top": 0}, 0, "top is 0"),
        (Lookup(), {"sharpness": [1, -1]}, 0, "sharpness"),
        (Lookup(), {"threshold": -0.1}, 0, "threshold"),
        (Lookup(), {"threshold": 0.5, "classes": [1]}, 0, "lead by more than 0.5"),
    ],
)
def test_bad_input_is_refused(base, settings, targets, message):
    with pytest.raises(InputError, match=message):
        VAR(base, **settings)(*ranked([0, 1, 2]), targets)


def test_two_logits_that_nearly_mirror_each_other_keep_their_own_evidence():
    (model, weights), images = linear((8, 12), classes=2), torch.rand(1, 3, 8, 12)
    weights[1] = -weights[0] * (1 + 0.01 * torch.randn(8, 12))
    base = InputXGradient()(model, images, 0).values
    assert torch.equal(VAR(InputXGradient())(model, images, 0).values != 0, base > 0)
    assert (VAR(InputXGradient(), magnitude=True)(model, images, 0).values < 0).any()


def test_saliency_on_one_logit_is_refused_before_any_work():
    one, two = convnet(classes=1), convnet(classes=2)
    one.image_size = two.image_size = (8, 8)
    VAR(Saliency()).check(two)
    with pytest.raises(UnsupportedModelError, match="same map"):
        VAR(Saliency()).check(one)


def test_maps_on_a_device_without_float64_are_refined_on_the_cpu():
    class OnMPS(torch.Tensor):
        is_mps = True

        def double(self):
            raise TypeError("MPS has no float64")

        def cpu(self):
            return self.as_subclass(torch.Tensor)

    assert torch.equal(
        refine(TABLE.as_subclass(OnMPS), [2], 0.1, False), refine(TABLE, [2], 0.1, False)
    )
