"""Every trained method gives the CPU's results on an accelerator, and seldom waits for it."""

from functools import partial

import pytest
import torch

from benchmarks.device_checks import METHODS
from lightning_xai.methods.aha.sorting import sinkhorn
from tests.accelerator.waits import (
    CountLastBatches,
    assert_fixed_and_few,
    difference,
    small_and_large,
)
from tests.methods.aha.test_sorting import plain_sinkhorn

# The settings that decide how long a method's loops are: few rounds, and then many.
LOOPS = {
    "AHA": (
        {"sinkhorn_rounds": 3, "points": 1, "metric_points": 3, "refine_steps": 1},
        {"sinkhorn_rounds": 40, "points": 3, "metric_points": 6, "refine_steps": 3},
    ),
    "DiffMask": ({"score_depths": True},) * 2,
    "PA": ({"blank_colour": (0.0, 0.5, 1.0)},) * 2,
}


@pytest.mark.parametrize("name", METHODS)
def test_it_trains_validates_tests_and_explains_as_on_the_cpu(name, on_accelerator):
    assert on_accelerator(difference, "method", name) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("EA", {"context": "transformer", "context_strides": (1, 2, 2)}),
        ("BCos", {"explanation": "alpha"}),
    ],
    ids=str,
)
def test_other_settings_give_the_results_of_the_cpu_too(name, settings, on_accelerator):
    assert on_accelerator(partial(difference, **settings), "method", name) < 1e-3


def count(device, name):
    results = []
    for (checks, images), settings in zip(
        small_and_large(device), LOOPS.get(name, ({}, {})), strict=True
    ):
        counter, module = CountLastBatches(), checks.untrained(name, **settings)
        trainer = checks.trainer(max_epochs=1, limit_val_batches=0, callbacks=counter)
        data = checks.data(images, test_batches=2)
        trainer.fit(module, data)
        trainer.test(module, data, verbose=False)
        trainer.predict(module, data.test_dataloader(), return_predictions=False)
        results.append(counter.counts)
    return results


@pytest.mark.parametrize("name", METHODS)
def test_a_batch_waits_a_fixed_few_times(name, on_accelerator):
    small, large = on_accelerator(count, name)
    # Each sees that its loss is finite. AHA also sees that its classifier's fused copy is current.
    assert_fixed_and_few(small["train"], large["train"], most=2 if name == "AHA" else 1)
    for stage in ("test", "predict"):
        assert_fixed_and_few(small[stage], large[stage])


def sort(device, log_kernel, weights):
    log_kernel = log_kernel.to(device).requires_grad_()
    permutation = sinkhorn(log_kernel, 120)
    (gradient,) = torch.autograd.grad(permutation, log_kernel, weights.to(device))
    return permutation.detach().cpu(), gradient.cpu()


@pytest.mark.parametrize("spread", [1, 300])
def test_sinkhorn_needs_no_look_at_its_scalings_to_keep_them_in_range(spread, on_accelerator):
    log_kernel, weights = spread * torch.randn(2, 49, 49), torch.randn(2, 49, 49)
    wide = log_kernel.double().requires_grad_()
    expected = plain_sinkhorn(wide, 120)
    (gradient,) = torch.autograd.grad(expected, wide, weights.double())
    found = on_accelerator(sort, log_kernel, weights)
    torch.testing.assert_close(found, (expected.float(), gradient.float()), atol=2e-4, rtol=1e-3)
