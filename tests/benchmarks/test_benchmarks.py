"""The benchmarks' own checks, at tiny size. No time is judged."""

import os
import re
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks import timing
from benchmarks.agreement import DisagreementError, agree, maps_agree
from benchmarks.command import BENCHMARKS, main
from benchmarks.evaluation import reordered_gaps
from benchmarks.setting import Setting, UnavailableError
from benchmarks.table import speed_up
from benchmarks.training import DefaultLayout
from benchmarks.waiting import first_reads
from lightning_xai.explainers import GradCAM, IntegratedGradients
from lightning_xai.methods import IA

TINY = Setting(tiny=True)


# These time our work alone, or check it in ways that give no difference.
ALONE = {"engine", "model_share", "waiting", "help", "index", "copies"}
# For each kind of comparison, a fault in our side that it must notice.
FAULTS = {
    "gradcam": (GradCAM, "weights", lambda _, __, gradient: gradient.abs().mean((2, 3))),
    "var": ("lightning_xai.explainers.var._refine_each", lambda maps, *_, **__: maps),
    "ig": (IntegratedGradients, "_nodes", lambda _: ([1.0], [1.0])),
    "occlusion": ("lightning_xai.explainers.perturbation.normalized_colour", lambda *_: 1.0),
    "curves": ("lightning_xai.metrics.perturbed_forward.pixel_count", lambda share, total: total),
    "sinkhorn": ("benchmarks.training.sinkhorn", lambda logs, rounds: logs.softmax(1)),
}


def first_row(name):
    # A recipe sets its seed in the environment.
    with mock.patch.dict(os.environ):
        try:
            first, *_ = BENCHMARKS[name](TINY)
        except UnavailableError as reason:
            pytest.skip(str(reason))
    return first


# scaling starts two processes that import torch, which takes longer than all of this file.
@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name != "scaling"])
def test_we_agree_with_the_peer_and_give_a_verdict(name):
    row = first_row(name)
    assert name in ALONE or row.difference < 0.02
    assert re.search(r"\d.* \| (met|\*\*missed\*\*) \|", str(row))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_ours_is_noticed(name, monkeypatch):
    monkeypatch.setattr(*FAULTS[name])
    with pytest.raises(DisagreementError, match="the outputs differ"):
        first_row(name)


def test_a_wrong_map_is_an_error_and_later_rows_still_run(monkeypatch, tmp_path):
    monkeypatch.setattr(*FAULTS["gradcam"])
    out = tmp_path / "table.md"
    with mock.patch("benchmarks.command.prepare_process"):
        assert main(["gradcam_captum", "sinkhorn", "--tiny", "--out", str(out)]) == 1
    *_, wrong, right = out.read_text(encoding="utf-8").splitlines()
    assert "**error**: the outputs differ by" in wrong
    assert right.startswith("| Sinkhorn")


@pytest.mark.parametrize(
    "args", [["gradcma"], ["--repeats", "0"], ["--device", "tpu"], ["--images", "EMPTY"]]
)
def test_bad_options_are_refused(args, tmp_path):
    with mock.patch("benchmarks.command.prepare_process"), pytest.raises(SystemExit, match="2"):
        main([str(tmp_path) if arg == "EMPTY" else arg for arg in args])


def test_outputs_that_show_nothing_do_not_agree():
    ones = torch.ones(1, 2)
    for other in (ones * torch.nan, ones[0]):
        with pytest.raises(DisagreementError):
            agree(ones, other, 1)
    with pytest.raises(DisagreementError, match="empty"):
        maps_agree(0 * ones, 0 * ones, 1)


def test_rivals_take_turns_and_ratios_are_taken_within_a_round(monkeypatch):
    calls = []
    monkeypatch.setattr(timing, "clock", lambda: sum(seconds for _, seconds in calls))

    def rival(name, *times):
        remaining = iter(times)
        return lambda: calls.append((name, next(remaining)))

    ours, theirs = timing.race([rival("a", 9, 1, 2, 4), rival("b", 7, 3, 4, 20)], 3)
    assert "".join(name for name, _ in calls) == "ababbaab"
    row = speed_up("work", "peer", ours, theirs, 3.5, 0.0)
    assert (row.first, row.ours, row.theirs) == (9, 2, 4)
    assert (row.result, row.met) == ("3.00× (2.00–5.00)", False)


def test_the_baseline_of_ia_never_meets_channels_last():
    network = DefaultLayout(IA(patch_size=8, num_classes=3, image_size=32, head="conv").network)
    layouts = []

    def note(_, inputs, output):
        layouts.extend([inputs[0].is_contiguous(), output.is_contiguous()])
        output.register_hook(lambda gradient: layouts.append(gradient.is_contiguous()))

    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_hook(note)
    network(torch.rand(2, 3, 32, 32)).sum().backward()
    assert set(layouts) == {True}


def test_a_change_of_order_is_found_with_its_gap():
    table = torch.tensor([[1.0, 5.0], [2.0, 5.0], [4.0, 7.0]])
    other = torch.tensor([[1.0, 6.0], [4.0, 5.0], [3.0, 7.0]])
    assert reordered_gaps(table, other).tolist() == [2.0]


@pytest.mark.parametrize("drawn", [250, 1000])
def test_first_reads_are_those_of_shuffled_epochs(drawn):
    reads = torch.cat([torch.randperm(1000)[:drawn] for _ in range(6)])
    assert first_reads(6, drawn / 1000) == pytest.approx(len(reads.unique()) / len(reads), abs=0.02)
