"""``make gpu-check`` on the CPU. tests/accelerator runs its comparisons on a second device."""

import os
from functools import partial

import pytest
import torch

from benchmarks.agreement import DisagreementError, agree
from benchmarks.device_checks import METHODS, DeviceChecks
from benchmarks.gpu_check import main, run
from lightning_xai.explainers import Centre


def test_each_kind_of_check_runs_at_a_tiny_size(capfd):
    words = ["explainer Rollout", "metric Deletion", "method IA", "mixed", "benchmark sinkhorn"]
    assert main(["--device", "cpu", *words]) == 0
    printed, count = capfd.readouterr().out, 4 + len(METHODS)
    assert "| explainer Rollout | 0.0e+00 |" in printed
    assert printed.index("| Work | Peer |") < printed.index("| Sinkhorn, 49 cells")
    assert f"{count} of {count} checks passed" in printed


def test_a_failure_or_a_crash_hides_no_other_check(capfd):
    checks = {
        "wrong": partial(agree, torch.zeros(1), torch.ones(1), 0.1),
        "crash": partial(os._exit, 1),
        "right": partial(str, "| right |"),
    }
    assert run(checks) == 1
    printed = capfd.readouterr().out
    assert "| wrong | **failed**: DisagreementError: the outputs differ by 1," in printed
    assert "| crash | **failed**: BrokenProcessPool" in printed
    assert "| right |\n\n1 of 3 checks passed" in printed


def test_maps_that_differ_from_the_cpus_fail(monkeypatch):
    # The CPU is asked first.
    scales, attribute = iter([1.0, 1.05]), Centre.attribute
    monkeypatch.setattr(Centre, "attribute", lambda *args: next(scales) * attribute(*args))
    with pytest.raises(DisagreementError, match=r"differ by 0\.05"):
        DeviceChecks(torch.device("cpu"), dict, tiny=True).explainer("Centre")


def test_a_word_that_names_no_check_is_refused():
    with pytest.raises(SystemExit, match="2"):
        main(["--device", "cpu", "gradcma"])
