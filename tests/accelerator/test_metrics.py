"""Every metric gives the CPU's scores on an accelerator, and seldom waits for it."""

from functools import partial

import pytest

from benchmarks.device_checks import METRICS, OTHER_METRICS, small_metric
from lightning_xai.core.references import REFERENCES
from tests.accelerator.waits import (
    FEW,
    assert_fixed_and_few,
    difference,
    second_call,
    small_and_large,
)


@pytest.mark.parametrize("name", METRICS)
def test_its_scores_are_those_of_the_cpu(name, on_accelerator):
    assert on_accelerator(difference, "metric", name) < 5e-3


@pytest.mark.parametrize("name", OTHER_METRICS)
def test_its_summary_is_that_of_the_cpu(name, on_accelerator):
    assert on_accelerator(difference, "other_metric", name) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("Insertion", {"reference": reference, "points": 3}) for reference in REFERENCES),
        ("PositivePerturbation", {"protocol": "diffmask", "reading": "kl"}),
        ("RegionIoU", {"threshold": "mean", "negatives": "abs"}),
        ("CountingFaithfulness", {"scaling": "best"}),
    ],
    ids=str,
)
def test_other_settings_give_the_scores_of_the_cpu_too(name, settings, on_accelerator):
    assert on_accelerator(partial(difference, **settings), "metric", name) < 5e-3


def count(device, name):
    results = []
    for (checks, size), points in zip(small_and_large(device), (3, 7), strict=True):
        inputs = {
            key: checks.moved(value) for key, value in checks.metric_inputs(name, size).items()
        }
        donors = checks.batch(1).images.flip(2)
        metric = small_metric(name, points=points, chunk_size=16, donors=donors).to(device)
        results.append(second_call(metric.update, **inputs))
    return results


@pytest.mark.parametrize("name", METRICS + OTHER_METRICS)
def test_a_batch_waits_a_fixed_few_times(name, on_accelerator):
    # These compress pictures on the host. They fetch the pixels, targets and ranks, and the
    # readings of the curves' ends, which decide whether the other points are needed.
    # Swapped is two calls of another metric, and one of the explainer.
    curves = dict.fromkeys(("AIC", "SIC", "ClippedInformation"), FEW + 3)
    most = (curves | {"Swapped": 3 * FEW}).get(name, FEW)
    assert_fixed_and_few(*on_accelerator(count, name), most)
