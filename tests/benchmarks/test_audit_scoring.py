"""The audit benchmark's rule for a hit, its tables, and the independence of its two sets."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.audit import reported, tuning
from benchmarks.audit.scoring import Score, is_on_cue, report

BOX, MISS = (0.1, 0.1, 0.3, 0.3), (0.6, 0.6, 0.8, 0.8)


@pytest.mark.parametrize(
    ("look", "kind", "regions", "expected"),
    [
        ("ring", "mark", {"a": BOX, "b": MISS}, True),
        ("ring", "mark", {"a": BOX, "b": MISS, "unmarked": BOX}, False),
        ("ring", "concept", {"a": (0.19, 0.0, 0.6, 0.6)}, True),
        ("ring", "concept", {"a": (0.21, 0.0, 0.6, 0.6)}, False),
        ("ring", "mark", {"a": (0.15, 0.15, 0.2, 0.2)}, True),
        ("ring", "concept", {"a": (0.0, 0.0, 0.7, 0.7)}, False),
        ("ring", "tint", {"a": BOX}, False),
        ("ring", "mark", {}, False),
        ("tint", "tint", {}, True),
        ("tint", "brightness", {}, False),
        ("tint", "concept", {"a": BOX}, False),
        ("background", "background", {}, True),
        ("background", "concept", {"a": (0.0, 0.6, 0.4, 1.0)}, True),
        ("background", "concept", {"a": (0.6, 0.0, 1.0, 0.4)}, False),
        ("background", "tint", {"a": BOX}, False),
        (None, "mark", {"a": BOX}, False),
    ],
)
def test_a_finding_is_on_the_cue_by_its_class_and_its_place_or_kind(look, kind, regions, expected):
    truth = {"class": "cat", "look": look, "boxes": {"a": BOX, "b": BOX}}
    right_half = np.tile(np.arange(20) >= 10, (10, 1))
    for name, wanted in (("cat", expected), ("dog", False)):
        finding = {"class": name, "kind": kind, "regions": regions}
        assert is_on_cue(finding, truth, lambda _: right_half) == wanted


def test_the_report_counts_each_group_apart():
    results = [(0.9, "x", True), (0.3, "x", False), (0.5, None, False), (0.0, "x", True)]
    results += [(None, "x", False), (None, None, False)]
    text = report([Score({"Model": "m"}, *result) for result in results])
    assert "30% or more: 2 of 3 flagged, 1 (33%) with the top finding on the cue." in text
    assert "less: 1 of 1 flagged" in text
    assert "Clean models: 1 of 2 flagged." in text
    assert "| m | x | no | 30% |" in text


def test_the_reported_models_share_nothing_with_the_tuning_set():
    def traits(cases):
        marks = {replace(case.mark, share=1) for case in cases if case.mark}
        return marks | {one for case in cases for one in (case.seed, *case.classes)}

    assert not traits(reported.CASES) & traits(tuning.CASES)
    counts = Counter((case.network, case.dataset, case.cue) for case in reported.CASES)
    assert sorted(counts.values()) == [1] * 28 + [3] * 4
