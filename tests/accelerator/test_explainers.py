"""Every explainer gives the CPU's maps on an accelerator, and seldom waits for it."""

from functools import partial

import pytest
import torch

from benchmarks.device_checks import EXPLAINERS, small_explainer
from lightning_xai.core import UnsupportedModelError
from tests.accelerator.waits import assert_fixed_and_few, difference, second_call, small_and_large

# The settings that decide how long an explainer's loops are: few rounds, and then many.
LOOPS = (
    {"steps": 2, "samples": 2, "masks": 2, "window": 32},
    {"steps": 3, "samples": 3, "masks": 3, "window": 24},
)


@pytest.mark.parametrize("name", EXPLAINERS)
def test_its_maps_are_those_of_the_cpu(name, on_accelerator):
    assert on_accelerator(difference, "explainer", name) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GradientSHAP", {"noise": 0.1, "baselines": torch.eye(3)[..., None, None]}),
        ("IntegratedGradients", {"baseline": (0.0, 0.5, 1.0)}),
        ("BidirectionalAttention", {"weighting": "token"}),
        ("VAR:InputXGradient", {"preset": "code", "threshold": 0}),
    ],
)
def test_other_settings_give_the_maps_of_the_cpu_too(name, settings, on_accelerator):
    assert on_accelerator(partial(difference, **settings), "explainer", name) < 1e-3


def count(device, name):
    results = {}
    for (checks, size), settings in zip(small_and_large(device), LOOPS, strict=True):
        # Each altered copy of the batch takes a pass of its own.
        explainer = small_explainer(name, chunk_size=size, **settings)
        images = checks.batch(size).images.to(device)
        for kind, (_, model) in checks.models.items():
            try:
                counts = second_call(explainer, model, images, [[0, 1]] * size)
            except UnsupportedModelError:
                continue
            results.setdefault(kind, []).append(counts)
    return results


# A search must know after each step whether it has ended.
@pytest.mark.parametrize("name", [name for name in EXPLAINERS if name != "GreedyInsertion"])
def test_a_batch_waits_a_fixed_few_times(name, on_accelerator):
    results = on_accelerator(count, name)
    assert results
    for small, large in results.values():
        assert_fixed_and_few(small, large)
