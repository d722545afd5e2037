"""The gain over another image's map."""

import pytest
import torch
from torchmetrics import Metric

import lightning_xai as lx
from lightning_xai.core import InputError, ModelRunner
from lightning_xai.data import Synthetic
from lightning_xai.evaluation.registry import build_metrics
from lightning_xai.explainers import Centre, InputXGradient
from lightning_xai.explainers.adapters import Function
from lightning_xai.metrics import (
    Deletion,
    InsertionMinusDeletion,
    Randomisation,
    Swapped,
    deletion,
    swapped,
)
from tests.metrics.planted import convnet, maps, spot


def test_the_gain_is_the_own_score_less_the_mean_of_the_other_images_maps():
    model, images, method = convnet(), torch.rand(4, 3, 12, 12), InputXGradient()
    own, theirs = method(model, images, [[1, 2]] * 4), method(model, images).values
    found = Swapped(Deletion(points=5), images).scores(model, images, own, method)
    others = [theirs.roll(shift, 0).expand(-1, 2, -1, -1) for shift in (1, 2, 3)]
    scores = [deletion(model, images, lx.Attribution(m, own.targets), points=5) for m in others]
    expected = deletion(model, images, own, points=5) - torch.stack(scores).mean(0)
    torch.testing.assert_close(found.values, expected)
    torch.testing.assert_close(torch.trapezoid(found.curves, found.points), expected)


def test_a_fixed_place_gains_nothing_even_if_it_is_the_right_one():
    model, images, truth = spot()
    for method in (Centre(), Function(lambda _model, images, _targets: truth[[0] * len(images)])):
        attribution = method(model, images, 0)
        gains = swapped(InsertionMinusDeletion(), images, model, images, attribution, method)
        assert gains.tolist() == [[0]] * 3


class Inside(Metric):
    higher_is_better = True

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), "sum")

    def update(self, attribution, masks):
        self.total += (attribution.values * masks).sum() / attribution.values.sum()

    def compute(self):
        return self.total


def test_a_map_that_follows_the_object_gains_its_whole_score_by_any_metric():
    masks = torch.eye(4).view(4, 1, 2, 2).repeat_interleave(4, 2).repeat_interleave(4, 3)
    model, images = convnet(), masks.expand(-1, 3, -1, -1)
    method = Function(lambda _model, images, _targets: images[:, :1])
    gain = Swapped(Inside(), images)
    assert gain(model, images, method(model, images), method, masks=masks.bool()) == 1
    assert (gain.higher_is_better, gain.required) == (True, ("attribution", "masks"))


def test_the_batch_changes_nothing_and_two_metrics_share_the_donors_maps():
    model, images, donors = convnet(), torch.rand(6, 3, 12, 12), torch.rand(5, 3, 12, 12)
    method, gain = InputXGradient(), Swapped(Deletion(points=3), donors, swaps=2)
    attribution = method(model, images)
    whole = gain.scores(model, images, attribution, method).values
    for at in range(6):
        one = gain.scores(model, images[at, None], attribution[at : at + 1], method).values
        torch.testing.assert_close(one, whole[at, None])
    with ModelRunner(model) as runner:
        for metric in (Deletion(points=3), Deletion(points=3)):
            Swapped(metric, donors, swaps=2).scores(model, images, attribution, method)
    # A donor takes two passes. An image takes two for the curves' ends, and one for each map.
    assert runner.passes == 6 * (2 * 2 + 2 + 3)
    gain.seed = 1
    assert not torch.equal(gain.scores(model, images, attribution, method).values, whole)


def test_an_evaluation_supplies_donors_that_do_not_depend_on_how_many_images_it_scores():
    model, data = convnet(classes=8), Synthetic(test_size=12, image_size=16)
    names = ["swapped:deletion,points=3", "swapped,swaps=1:macro_iou"]
    few, more = (
        lx.evaluate(model, data, "ixg", names, images=count, progress=False) for count in (3, 8)
    )
    assert list(more.table.columns) == [names[0], f"{names[1]},patch_size=2"]
    assert more.table.loc["centre"].tolist() == [0, 0]
    assert more.table.loc["ixg"].abs().min() > 0
    both = few.scores.merge(more.scores, on=["id", "explainer", "target", "metric"])
    assert len(both) == len(few.scores)
    assert both["value_x"].to_numpy() == pytest.approx(both["value_y"].to_numpy(), abs=1e-5)


def test_what_cannot_be_swapped_is_refused():
    model, images = convnet(), torch.rand(1, 3, 8, 8)
    inputs = model, images, maps(torch.rand(8, 8)), Centre()
    for attempt, message in [
        (lambda: Swapped(Randomisation()), "does not score a given map"),
        (lambda: Swapped("deletion"), "Give a metric"),
        (lambda: build_metrics("swapped", 0, 8), "as in swapped:insertion"),
        (lambda: build_metrics("swaped:road", 0, 8), "Did you mean 'swapped:road'"),
        (lambda: Swapped(Deletion()).scores(*inputs), "donors=images"),
        (lambda: Swapped(Deletion(), images).scores(*inputs), "no other image"),
        (lambda: Swapped(Deletion(), images[..., :4]).scores(*inputs), r"\(N, 3, 8, 8\)"),
    ]:
        with pytest.raises(InputError, match=message):
            attempt()


def test_an_evaluation_does_not_keep_using_a_few_donors():
    seen = set()

    def watched(_model, images, _targets):
        seen.update(image.numpy().tobytes() for image in images)
        return images[:, :1]

    data = Synthetic(test_size=400, image_size=16)
    lx.evaluate(convnet(8), data, watched, "swapped:pointing_game", images=24, progress=False)
    assert len(seen) > 0.8 * 24 * 4
