import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_xai.core import Attribution, Classifier, InputError
from lightning_xai.core.references import reference_images
from lightning_xai.core.runner import ModelRunner
from lightning_xai.methods.aha.loss import MaskedPasses, SoftCurves, peak_penalty
from lightning_xai.methods.aha.refinement import Refinement
from lightning_xai.metrics import deletion, insertion, insertion_minus_deletion
from tests.methods.aha.known import colour_model, overlap, squares

FIXED = SoftCurves((4, 4), False, ["black"], points=17, stratified=False, noise=0)


def pooling_model():
    layers = nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 3)
    layers[2].weight.data = 0.7 * torch.randn(3, 48)
    return Classifier(nn.Sequential(*layers)).eval().requires_grad_(False)


@pytest.mark.parametrize("reference", ["black", "imagenet_mean", "blur"])
def test_the_soft_areas_tend_to_the_hard_metrics(reference):
    model, targets = pooling_model(), torch.tensor([[0], [2]])
    images = F.interpolate(torch.rand(2, 3, 4, 4), 128)
    maps = F.interpolate(torch.rand(2, 16).argsort().view(2, 1, 4, 4).float(), 128)
    settings = {"reference": reference, "points": 17}
    hard = [f(model, images, Attribution(maps, targets), **settings) for f in (deletion, insertion)]
    ends = model(images).softmax(1) + model(reference_images(model, images, reference)).softmax(1)
    inner = torch.cat(hard, 1) - ends.gather(1, targets) / 32
    curves = replace(FIXED, references=[reference])
    errors = [
        (torch.stack(curves(model, images, maps[:, 0], targets, t), 1) - inner).abs().max()
        for t in (30, 1e-3)
    ]
    # What is left comes from the blur on the masks' edges.
    assert errors[1] < 0.015
    assert errors[1] < errors[0] / 4


def test_stratified_fractions_estimate_the_area_without_bias():
    model, image, maps = pooling_model(), torch.rand(1, 3, 8, 8), 5 * torch.randn(1, 8, 8)
    target = torch.tensor([[1]])
    dense = replace(FIXED, points=801, chunk_size=512)(model, image, maps, target)
    copies = (tensor.expand(1500, *tensor.shape[1:]) for tensor in (image, maps, target))
    sparse = replace(FIXED, points=2, stratified=True, chunk_size=512)(model, *copies)
    for exact, draws in zip(dense, sparse, strict=True):
        assert draws.std() > 0
        assert abs(draws.mean() - exact) < 4 * draws.std() / 1500**0.5 + 2e-3


def test_two_classes_are_averaged_from_the_same_passes():
    model, images, maps = pooling_model(), torch.rand(2, 3, 8, 8), torch.randn(2, 8, 8)
    classes = torch.tensor([[0, 1], [2, 0]])
    with ModelRunner(model) as runner:
        both = torch.stack(FIXED(model, images, maps, classes))
    each = [torch.stack(FIXED(model, images, maps, column)) for column in classes.split(1, 1)]
    assert torch.allclose(both, (each[0] + each[1]) / 2, atol=1e-6)
    assert runner.passes == 2 * 2 * 15


def test_every_grid_size_and_reference_is_drawn(monkeypatch):
    seen = set()

    def spy(passes, visible):
        seen.add((visible.shape[2], bool(passes.references.any())))
        return visible.mean(2)

    monkeypatch.setattr(MaskedPasses, "__call__", spy)
    curves = SoftCurves((2, 4), references=["black", "imagenet_mean"], sinkhorn_rounds=1)
    for _ in range(50):
        curves(pooling_model(), torch.rand(1, 3, 8, 8), torch.randn(1, 8, 8), torch.tensor([[0]]))
    assert seen == {(cells, bright) for cells in (4, 9, 16) for bright in (False, True)}


@pytest.mark.parametrize("chunk_size", [1, 4, 99])
def test_chunked_passes_have_plain_autograds_gradient(chunk_size):
    model, (images, references) = pooling_model(), torch.rand(2, 2, 3, 8, 8)
    visible, classes = torch.rand(2, 5, 8, 8, requires_grad=True), torch.tensor([[0], [2]])
    blends = torch.lerp(references[:, None], images[:, None], visible[:, :, None])
    plain = torch.stack([model(blends[row]).softmax(1)[:, classes[row, 0]] for row in range(2)])
    ours = MaskedPasses(model, images, references, classes, chunk_size)(visible)
    weights = torch.randn(2, 5)
    gradients = [torch.autograd.grad(values, visible, weights)[0] for values in (ours, plain)]
    assert torch.allclose(ours, plain, atol=1e-6)
    assert torch.allclose(*gradients, atol=1e-7)


def test_only_one_chunks_activations_are_ever_held():
    def most_held(points):
        held, peak = weakref.WeakSet(), 0

        class Saved:
            def __init__(self, tensor):
                nonlocal peak
                self.tensor = tensor.detach()
                held.add(self)
                peak = max(peak, sum(one.tensor.numel() for one in held if one.tensor.ndim == 4))

        curves = replace(FIXED, points=points, stratified=True, chunk_size=4)
        maps = torch.randn(1, 8, 8, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            curves(pooling_model(), torch.rand(1, 3, 8, 8), maps, torch.tensor([[0]]))
        return peak

    assert most_held(32) == most_held(2) > 0


def test_the_peak_penalty_counts_only_what_rises_above_its_surroundings():
    spike = torch.zeros(1, 31, 31)
    spike[0, 15, 15] = 225
    assert float(peak_penalty(spike + 3)) == pytest.approx(224**2 / 31**2)
    assert float(peak_penalty(-spike)) == pytest.approx(224 / 31**2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid_sizes": (9, 7)}, "grid_sizes"),
        ({"references": ["white"]}, "imagenet_mean"),
        ({"references": []}, "references"),
        ({"points": 2, "stratified": False}, "both ends"),
        ({"noise": -1}, "noise"),
        ({"chunk_size": 0}, "chunk_size"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        SoftCurves(**settings)


def test_refinement_moves_a_blind_map_onto_the_evidence():
    model, batch, targets = colour_model(), squares(3), torch.tensor([[0, 1]] * 3)
    maps = torch.randn(3, 2, 16, 16)
    refined = Refinement(30, lr=0.1, points=4)(model, batch.images, maps, targets)
    assert overlap(maps, batch.masks) < 0.15
    assert overlap(refined, batch.masks) > 0.6


@pytest.mark.parametrize("steps", [30, "auto"])
@pytest.mark.parametrize("spike", [0.0, 1.0])
def test_refinement_moves_a_flat_map_onto_the_evidence(spike, steps):
    model, batch, targets = colour_model(), squares(3), torch.tensor([[0, 1]] * 3)
    maps = torch.zeros(3, 2, 16, 16)
    maps[..., 0, 0] = spike
    refined = Refinement(steps, lr=0.1, points=4)(model, batch.images, maps, targets)
    assert overlap(refined, batch.masks) > 0.6
    assert 0 < (refined > 0).float().mean() < 0.37


@pytest.mark.parametrize("steps", [2, "auto"])
def test_refinement_never_lowers_the_hard_score(steps):
    model, batch, targets = colour_model(), squares(3), torch.tensor([[0, 1]] * 3)
    maps = batch.masks + 0.01 * torch.rand(3, 2, 16, 16)
    refined = Refinement(steps, lr=50.0)(model, batch.images, maps, targets)
    before, after = (
        insertion_minus_deletion(model, batch.images, Attribution(values, targets))
        for values in (maps, refined)
    )
    assert (after >= before).all()


def test_automatic_refinement_goes_on_only_for_the_maps_that_gain():
    model, maps, targets = colour_model(), torch.randn(1, 1, 16, 16), torch.tensor([[0]])

    def refined(images, steps):
        with ModelRunner(model) as runner:
            values = Refinement(steps, lr=0.02, points=4)(model, images, maps, targets)
        found = insertion_minus_deletion(model, images, Attribution(values, targets))
        return float(found), runner.passes

    (once, round_cost), (fully, cost) = (refined(squares(1).images, n) for n in (10, "auto"))
    assert fully > once + 0.01
    assert 1.5 * round_cost < cost < 7 * round_cost
    # A grey image gains nothing. The ends of its curves are read twice.
    assert refined(torch.full((1, 3, 16, 16), 0.5), "auto")[1] <= round_cost + 2


@pytest.mark.parametrize("steps", [3, "auto"])
def test_refinement_ignores_the_batch_the_other_targets_and_the_global_stream(steps):
    model, images, targets = colour_model(), squares(2).images, torch.tensor([[0, 1]] * 2)
    maps, refine = torch.randn(2, 2, 16, 16), Refinement(steps)
    state = torch.get_rng_state()
    together = refine(model, images, maps, targets)
    assert torch.equal(state, torch.get_rng_state())
    assert not torch.equal(together[1:, 1:], maps[1:, 1:])
    assert torch.equal(together[1:, 1:], refine(model, images[1:], maps[1:, 1:], targets[1:, 1:]))


@pytest.mark.parametrize("scale", [1, 0])
def test_refinement_keeps_a_map_that_it_has_no_gradient_for(scale):
    maps = scale * torch.randn(1, 1, 16, 16)
    grey = torch.full((1, 3, 16, 16), 0.5)
    assert torch.equal(Refinement(2)(colour_model(), grey, maps, torch.tensor([[0]])), maps)


def corner_model(scale):
    """Return a linear model that reads only the top left 4×4 of 32×32 pixels."""
    head, weights = nn.Linear(3 * 32 * 32, 2, bias=False), torch.zeros(2, 3, 32, 32)
    weights[0, :, :4, :4] = scale
    head.weight.data = weights.flatten(1)
    return Classifier(nn.Sequential(nn.Flatten(), head)).eval().requires_grad_(False)


@pytest.mark.parametrize("steps", [10, "auto"])
def test_refinement_invents_no_order_for_pixels_that_the_model_ignores(steps):
    images, maps = torch.ones(1, 3, 32, 32), torch.zeros(1, 1, 32, 32)
    refined = Refinement(steps)(corner_model(0.1), images, maps, torch.tensor([[0]]))[0, 0]
    assert len(refined[16:].unique()) == 1
    assert refined[:4, :4].min() > refined[16:].max()


@pytest.mark.parametrize("steps", [10, "auto"])
def test_an_empty_map_stays_empty_if_refinement_gains_next_to_nothing(steps):
    images, maps = torch.ones(1, 3, 32, 32), torch.zeros(1, 1, 32, 32)
    assert not Refinement(steps)(corner_model(1e-4), images, maps, torch.tensor([[0]])).any()
