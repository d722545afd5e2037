import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import entropy

from lightning_xai import metrics
from lightning_xai.core import Attribution, InputError
from lightning_xai.core.references import reference_images
from lightning_xai.core.sharing import sharing
from lightning_xai.explainers import Centre, InputXGradient, Random
from lightning_xai.metrics import (
    AIC,
    SIC,
    AverageDrop,
    AverageIncrease,
    Deletion,
    Insertion,
    InsertionMinusDeletion,
    NegativePerturbation,
    PositivePerturbation,
)
from lightning_xai.metrics.maps import Ranking
from lightning_xai.metrics.perturbed_forward import PerturbedForward
from tests.metrics.planted import convnet, maps, passes_through, spot, weighted

WHITE = torch.ones(1, 3, 2, 2)
WEIGHTS = [[1.0, -2.0], [3.0, 0.5]]
SEEDS = st.integers(0, 2**31)


def removed(image, values, share, reference, highest):
    """The image with a share of its pixels replaced, by a plain loop."""
    order = sorted(np.ndindex(values.shape), key=lambda at: float(values[at]), reverse=highest)
    image = image.clone()
    for row, column in order[: round(share * len(order))]:
        image[:, row, column] = reference[:, row, column]
    return image


def test_deletion_and_insertion_equal_the_values_worked_by_hand():
    inputs = (weighted(WEIGHTS), WHITE, maps(WEIGHTS))
    # The pixels go in the order of their weights: 3, 1, 0.5, −2.
    deleted, inserted = expit([2.5, -0.5, -1.5, -2, 0]), expit([0, 3, 4, 4.5, 2.5])
    expected = {Deletion: deleted, Insertion: inserted, InsertionMinusDeletion: inserted - deleted}
    for metric, curve in expected.items():
        scores = metric(reference="black", points=5).scores(*inputs)
        assert scores.curves[0, 0].tolist() == pytest.approx(curve, abs=1e-6)
        assert scores.points.tolist() == [0, 0.25, 0.5, 0.75, 1]
        assert scores.values.item() == pytest.approx((curve.sum() - curve[[0, -1]].mean()) / 4)


@pytest.mark.parametrize(
    ("negatives", "logits"), [("keep", [-0.5, -1.5, -2]), ("abs", [-0.5, 1.5, 0.5])]
)
def test_the_treatment_of_negative_values_decides_their_rank(negatives, logits):
    metric = Deletion(reference="black", points=5, negatives=negatives)
    curve = metric.scores(weighted(WEIGHTS), WHITE, maps(WEIGHTS)).curves[0, 0]
    assert curve[1:4].tolist() == pytest.approx(expit(logits))


def test_clipping_ties_negative_pixels_with_zero():
    model, images, values = convnet(), torch.rand(2, 3, 8, 8), torch.randn(2, 4, 4)
    clipped = metrics.deletion(model, images, maps(values), negatives="clip")
    assert torch.equal(clipped, metrics.deletion(model, images, maps(values.relu())))
    assert not torch.equal(clipped, metrics.deletion(model, images, maps(values)))


@pytest.mark.parametrize(
    ("protocol", "points", "kinds"),
    [("aha", 21, ["imagenet_mean"] * 2), ("rise", 225, ["model_mean", "rise_blur"])],
)
@torch.no_grad()
def test_each_protocol_matches_a_plain_loop(protocol, points, kinds):
    model, images, values = convnet(), torch.rand(1, 3, 14, 16), torch.randn(14, 16)
    gone, blank = (reference_images(model, images, kind)[0] for kind in kinds)
    shares = np.linspace(0, 1, points)
    for metric, start, fill in ((Deletion, images[0], gone), (Insertion, blank, images[0])):
        copies = torch.stack([removed(start, values, share, fill, True) for share in shares])
        expected = model(copies).softmax(1)[:, 2].numpy()
        scores = metric(protocol).scores(model, images, maps(values, 2))
        np.testing.assert_allclose(scores.curves[0, 0], expected, atol=1e-5)
        assert scores.values.item() == pytest.approx(np.trapezoid(expected, shares), abs=1e-5)


@pytest.mark.parametrize("metric", [PositivePerturbation, NegativePerturbation])
@pytest.mark.parametrize(
    ("protocol", "shares", "kind", "scale"),
    [("chefer", np.arange(10) / 10, "black", 100), ("diffmask", np.arange(29) / 28, "noise", 1)],
)
@torch.no_grad()
def test_each_reading_matches_a_plain_loop(metric, protocol, shares, kind, scale):
    model, images, values = convnet(), torch.rand(1, 3, 10, 14), torch.randn(10, 14)
    fill, highest = reference_images(model, images, kind)[0], metric is PositivePerturbation
    copies = torch.stack([removed(images[0], values, share, fill, highest) for share in shares])
    p = model(copies).double().softmax(1).numpy()
    label = int(p[0].argmax())
    target = (label + 1) % 4
    readings = {
        "accuracy": (p.argmax(1) == label) * 1.0,
        "probability": p[:, target],
        "kl": entropy(p[:1], p, axis=1),
        "nll": -np.log(p[:, target]),
    }
    for reading, curve in readings.items():
        inputs = (model, images, maps(values, target), torch.tensor([label]))
        scores = metric(reading, protocol).scores(*inputs)
        np.testing.assert_allclose(scores.curves[0, 0], curve, atol=1e-5)
        np.testing.assert_allclose(scores.points, shares, atol=1e-7)
        assert scores.values.item() == pytest.approx(scale * np.trapezoid(curve, shares), rel=1e-4)


def test_a_constant_accuracy_a_scores_90a_against_the_labels():
    model, images = weighted(torch.zeros(4, 4), 1.0), torch.rand(4, 3, 4, 4)
    attribution, labels = maps(torch.rand(4, 4, 4), target=1), torch.tensor([0, 0, 1, 0])
    assert PositivePerturbation()(model, images, attribution, labels) == pytest.approx(90 * 0.75)


def test_drop_and_increase_equal_the_values_worked_by_hand():
    # The maps stretch to (0, 1/2, 1/4, 1) and (1, 0, 1, 1), and the clean logit is 2.5.
    inputs = (weighted(WEIGHTS), WHITE.expand(2, -1, -1, -1))
    attribution = maps([[[-2, 2], [0, 6]], [[7, 3], [7, 7]]])
    drop = 100 * (1 - expit(0.25) / expit(2.5))
    assert metrics.average_drop(*inputs, attribution)[:, 0].tolist() == pytest.approx([drop, 0])
    assert metrics.average_increase(*inputs, attribution)[:, 0].tolist() == [0, 100]


def test_a_map_of_ones_changes_nothing_and_an_empty_one_hides_everything():
    model, images = convnet(), torch.rand(1, 3, 9, 9)
    ones = maps(torch.ones(7, 7))
    assert AverageDrop()(model, images, ones) == AverageIncrease()(model, images, ones) == 0
    drop = metrics.average_drop(weighted(WEIGHTS), WHITE, maps(torch.zeros(2, 2)))
    assert drop.item() == pytest.approx(100 * (1 - 0.5 / expit(2.5)))


def test_the_drop_is_sound_where_probabilities_round_to_zero():
    drop = metrics.average_drop(weighted([[1.0, 0]] * 2, -200), WHITE, maps([[0, 1], [1, 1]]))
    assert drop.item() == pytest.approx(100 * (1 - np.exp(-1)))


RANKING = [Deletion(), Insertion(), InsertionMinusDeletion(), AIC(), SIC()] + [
    metric(reading)
    for metric in (PositivePerturbation, NegativePerturbation)
    for reading in ("accuracy", "probability", "kl", "nll")
]


@pytest.mark.parametrize("metric", RANKING, ids=lambda metric: type(metric).__name__)
def test_the_true_map_wins_and_its_reverse_loses(metric):
    model, images, truth = spot()
    means = [
        metric(model=model, images=images, attribution=each, labels=torch.zeros(3, dtype=int))
        for each in (maps(truth), Random()(model, images, 0), maps(-truth))
    ]
    best, chance, worst = means if metric.higher_is_better else [-mean for mean in means]
    assert best > chance > worst


def test_the_true_map_keeps_confidence_and_its_reverse_does_not():
    model, images, truth = spot()
    assert metrics.average_drop(model, images, maps(truth > 0)).max() == 0
    assert metrics.average_drop(model, images, maps(truth == 0)).min() > 99


@pytest.mark.parametrize("side", [1, 3, 7, 20, 45])
@pytest.mark.parametrize("level", [0.0, 0.3])
def test_ties_favour_no_corner_at_any_resolution_of_the_map(side, level):
    images = 0.99 + 0.01 * torch.rand(12, 3, 20, 20)
    corner = torch.zeros(20, 20)
    corner[:6, :6] = 8 / 36
    flat = maps(torch.full((12, side, side), level))
    for weights in (corner, corner.flip(0, 1)):
        areas = metrics.deletion(weighted(weights, -4), images, flat, reference="black", points=9)
        # Taken first or last, the corner would give 0.12 or 0.88.
        assert areas.mean() == pytest.approx(0.5, abs=0.05)
        assert len(areas.unique()) > 6


def test_resizing_keeps_a_flat_region_tied_and_the_seed_orders_it():
    model, images, targets = convnet(), torch.rand(1, 3, 30, 30), torch.tensor([[0]])

    def ranks(values, seed):
        forward = PerturbedForward(model, images, values[None, None], targets, None)
        return forward.ranks(Ranking(seed=seed))

    flat = ranks(torch.zeros(30, 30), 0)
    assert torch.equal(ranks(torch.full((7, 7), 0.3), 0), flat)
    assert not torch.equal(ranks(torch.zeros(30, 30), 1), flat)
    assert flat.flatten().sort().values.tolist() == list(range(900))


@given(SEEDS, st.integers(3, 9), st.integers(3, 9), st.integers(1, 6))
def test_curves_keep_the_invariants_of_a_ranking(seed, height, width, steps):
    torch.manual_seed(seed)
    model, images = convnet(), torch.rand(1, 3, height, width)
    values = torch.randperm(height * width).view(height, width) - 10.0
    settings = {"reference": "blur", "points": 2 * steps}
    curve = Deletion(**settings).scores(model, images, maps(values)).curves[0, 0]
    ends = model(torch.cat([images, reference_images(model, images, "blur")])).softmax(1)[:, 0]
    torch.testing.assert_close(curve[[0, -1]], ends)
    steeper = Deletion(**settings).scores(model, images, maps(values**3 + 5)).curves[0, 0]
    assert torch.equal(steeper, curve)
    mirrored = Insertion(**settings).scores(model, images, maps(-values)).curves[0, 0]
    torch.testing.assert_close(mirrored.flip(0), curve)


def test_each_distinct_image_is_passed_once_while_the_model_is_shared():
    model, images, truth = spot()
    images, labels = (images[:1] * 255).round() / 255, torch.tensor([0])
    first, second = maps(truth[:1]), Centre()(model, images, 0)

    def cost(attribution, *all_metrics):
        with passes_through(model) as sizes:
            for metric in all_metrics:
                metric.update(model=model, images=images, attribution=attribution, labels=labels)
        return sum(sizes)

    assert cost(first, InsertionMinusDeletion()) == 2 + 2 * 19
    assert cost(first, Deletion(), Deletion()) == 2 * 21
    with sharing(model):
        assert cost(first, Deletion(), Insertion(), InsertionMinusDeletion()) == 2 + 2 * 19
        assert cost(first, Deletion(points=11), Deletion(points=41)) == 20
        assert cost(maps(truth[:1].clone()), Deletion()) == 0
        assert cost(second, Deletion()) == 19
        readings = ("accuracy", "probability", "kl")
        assert cost(first, *map(PositivePerturbation, readings)) == 9
        assert cost(first, *map(NegativePerturbation, readings)) == 9
        black = {"reference": "black", "points": 11}
        assert cost(first, Deletion(**black), Insertion(**black)) == 1
        assert cost(first, AverageDrop(), AverageIncrease()) == 1
        assert cost(first, AIC(), SIC()) == 2 + 13
        assert cost(second, AIC(), SIC()) == 13


def test_targets_with_one_map_cost_one_curve_and_no_pass_exceeds_the_chunk_size():
    model, images = convnet(), torch.rand(1, 3, 8, 8)
    attribution = Random()(model, images, [[0, 1, 2, 3]])
    with passes_through(model) as sizes:
        curves = Deletion(chunk_size=5).scores(model, images, attribution).curves
    assert (sum(sizes), max(sizes)) == (21, 5)
    torch.testing.assert_close(curves.sum(1), torch.ones(1, 21))


def test_sharing_does_not_mix_up_settings():
    model, images = convnet(), torch.rand(2, 3, 12, 12)
    signed = InputXGradient()(model, images)
    attribution = Attribution(signed.values.sign(), signed.targets)
    variants = [{}, {"seed": 1}, {"negatives": "abs"}, {"reference": "noise"}]
    variants += [{"reference": "noise", "seed": 1}, {"protocol": "rise", "points": 21}]
    apart = torch.stack([metrics.insertion(model, images, attribution, **v) for v in variants])
    with sharing(model):
        together = [metrics.insertion(model, images, attribution, **v) for v in variants]
    assert torch.equal(torch.stack(together), apart)
    assert len(apart.unique()) == apart.numel()


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (None, "reading='probability'"),
        (torch.tensor([0, 1]), r"shape \(1,\)"),
        (torch.tensor([0.0]), "class indices"),
        (torch.tensor([2]), "Label 2 is out of range"),
    ],
)
def test_accuracy_refuses_labels_that_it_cannot_use(labels, cause):
    with pytest.raises(InputError, match=cause):
        metrics.negative_perturbation(weighted(WEIGHTS), WHITE, maps(WEIGHTS), labels)
