"""A whole audit on an accelerator."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest

from lightning_xai.auditing.predictions import Predictor
from lightning_xai.core import ModelRunner
from lightning_xai.core.runner import frozen_eval
from lightning_xai.evaluation.pairing import load_pair
from lightning_xai.experiments.audit import AuditPlan, opened_audit
from tests.accelerator.waits import assert_fixed_and_few, second_call, small_and_large
from tests.auditing.stamped import stamp_model, write_images


def audited(checks, model, data, name, on_cpu=False):
    plan, hardware = AuditPlan(name, 1, None, None, "test", None, 0), {"accelerator": "cpu"}
    with TemporaryDirectory() as out, opened_audit(model, data, plan, Path(out), hardware) as job:
        return job.run(checks.trainer(on_cpu, inference_mode=False), None)


def on_both(device, network):
    checks = small_and_large(device)[0][0]
    with TemporaryDirectory() as folder:
        if network == "stamp":
            write_images(folder, {"ant": 22, "bee": 22})
            given = stamp_model(), folder, "ant"
        else:
            data = checks.data(8, test_batches=22)
            given = checks.models[network][0], data, data.class_names[0]
        return [audited(checks, *given, on_cpu) for on_cpu in (False, True)]


@pytest.mark.parametrize("network", ["stamp", "vit"])
def test_the_results_are_those_of_the_cpu(network, on_accelerator):
    found, expected = on_accelerator(on_both, network)
    assert found.verdict == expected.verdict != "too_few_images"
    assert found.tested[0] == expected.tested[0]
    probabilities = (one.predictions["probability"] for one in (found, expected))
    assert np.allclose(*probabilities, atol=5e-3)
    if network == "stamp":
        ours, theirs = found.findings[0], expected.findings[0]
        assert (ours.flagged, ours.regions) == (True, theirs.regions)
        assert ours.transplant.margin == pytest.approx(theirs.transplant.margin, rel=1e-2)


def count_predictions(device):
    results = []
    for checks, size in small_and_large(device):
        model, data = load_pair(checks.cnn, checks.data(size, test_batches=size))
        predictor = Predictor(model, data)
        with ModelRunner(model.to(device), size), frozen_eval(model) as ready:
            results.append(second_call(predictor.predict, ready, predictor.read(0)))
    return results


def test_a_group_of_predictions_waits_a_fixed_few_times(on_accelerator):
    assert_fixed_and_few(*on_accelerator(count_predictions))
