"""Whole calls of ``evaluate`` and ``explain`` on an accelerator.

Their waits do not grow with the number of methods and metrics either, unless one needs the host.
"""

from tempfile import TemporaryDirectory

import pytest

import lightning_xai as lx
from benchmarks.device_checks import small_explainer
from tests.accelerator.pretend import Counts
from tests.accelerator.waits import (
    CountLastBatches,
    assert_fixed_and_few,
    difference,
    second_call,
    small_and_large,
)

ROWS = ["VAR:GradCAM", "Occlusion"]
MORE_ROWS = [*ROWS, "GradCAM", "Saliency", "IntegratedGradients", "GuidedGradCAM", "RISE", "LRP"]
COLUMNS = ["Deletion"]
MORE_COLUMNS = [*COLUMNS, "PositivePerturbation", "AverageDrop", "PointingGame", "MacroIoU"]


@pytest.mark.parametrize("check", ["evaluation", "explain"])
def test_the_results_are_those_of_the_cpu(check, on_accelerator):
    assert on_accelerator(difference, check) < 5e-3


def count_evaluation(device):
    results, tables = [], [(ROWS, COLUMNS, 3), (MORE_ROWS, MORE_COLUMNS, 5)]
    for (checks, size), table in zip(small_and_large(device), tables, strict=True):
        counter, data = CountLastBatches(), checks.data(size, test_batches=2)
        with TemporaryDirectory() as folder:
            evaluation = checks.table(folder, data, *table, batch_size=size)
            checks.trainer(callbacks=counter).test(evaluation, verbose=False)
        results.append(counter.counts["test"])
    return results


def test_a_step_of_an_evaluation_waits_a_fixed_few_times(on_accelerator):
    assert_fixed_and_few(*on_accelerator(count_evaluation))


def count_explain(device, targets):
    results = []
    for (checks, size), rows in zip(small_and_large(device), (ROWS, MORE_ROWS), strict=True):
        model, methods = checks.moved(checks.cnn), {name: small_explainer(name) for name in rows}
        options = {"methods": methods, "targets": targets, "batch_size": size, "progress": False}
        one, two = (
            second_call(lx.explain, model, checks.batch(count).images, **options)
            for count in (size, 2 * size)
        )
        results.append(Counts(two.syncs - one.syncs, two.uploads - one.uploads))
    return results


@pytest.mark.parametrize("targets", [None, [0, 1]])
def test_a_further_batch_of_explain_waits_a_fixed_few_times(targets, on_accelerator):
    assert_fixed_and_few(*on_accelerator(count_explain, targets))
