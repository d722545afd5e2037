"""The comparison's table, the study of metrics and the replay of races, on known cases."""

import numpy as np
import pandas as pd
import pytest
import torch

import lightning_xai as lx
from benchmarks.comparison import DEFAULTS, cells, leads
from benchmarks.metric_study import TRUTHS, agreement, true_maps, true_scores
from benchmarks.race_replay import CONTROLS, replay
from lightning_xai.core import Attribution
from tests.explainers.subjects import convnet


def test_the_true_map_wins_by_both_truths_and_a_flat_one_scores_chance():
    mask = torch.zeros(1, 1, 96, 96, dtype=torch.bool)
    mask[..., 32:48, 64:80] = True
    maps = true_maps(mask, 0) | {"flat": torch.ones(1, 1, 3, 3)}
    target = torch.zeros(1, 1, dtype=torch.long)
    table = pd.DataFrame({k: true_scores(Attribution(v, target), mask) for k, v in maps.items()})
    assert (table.drop(columns="true").max(axis=1) < table["true"]).all()
    assert table["flat"].tolist() == pytest.approx([1 / 36] * 2, rel=0.05)


def test_agreement_is_one_for_the_true_order_and_zero_for_a_tie():
    signs = dict.fromkeys(TRUTHS, 1) | {"right": 3, "reversed": -1, "tied": 0}
    rows = [(i, m, name, sign * m) for i in "ab" for m in range(4) for name, sign in signs.items()]
    found = agreement(pd.DataFrame(rows, columns=["image", "map", "score", "value"]))
    means = found.groupby("score").mean().mean(axis=1).to_dict()
    assert means == pytest.approx({"right": 1, "reversed": -1, "tied": 0})


def test_a_replay_counts_the_passes_of_the_race_and_of_the_confirmation():
    drawn = np.random.default_rng(0).normal([0.9, 0.1, 0, 0, 0], 0.01, (200, 5))
    scores = pd.DataFrame(drawn, columns=["good", "poor", *CONTROLS])
    scores.index = scores.index.map(str)
    found = replay(scores, (scores * 0).add([2, 1, 1, 1, 1]), seed=0)
    share = (9 * 3 + 16 * 5) / (200 * 6)
    assert found == {"picked": "good", "is_right": True, "share": pytest.approx(share)}


def test_a_lead_is_positive_where_the_first_method_is_better_and_slow_methods_are_left_out():
    rng, costs = np.random.default_rng(0), {"first": 1, "worse": 5, "slow": 6}
    rows = [(i, name, "seconds", cost) for name, cost in costs.items() for i in range(9)]
    for metric in DEFAULTS:
        sign = -1 if metric == "infidelity" else 1
        rows += [(i, n, metric, rng.normal(-sign * c, 0.01)) for i, n, _, c in rows[:27]]
    found = leads(pd.DataFrame(rows, columns=["id", "explainer", "metric", "value"]))
    assert found["over"].tolist() == ["worse"] * 4
    assert found["lead"].tolist() == pytest.approx([4] * 4, abs=0.02)


def test_the_cells_have_the_marks_of_the_report(tmp_path):
    def brightness(model, images, targets):
        return images.mean(1, keepdim=True)

    def spoilt_once(model, images, targets):
        return brightness(model, images, targets) + 0.001 * images[:, :1, :1, :1]

    masks = torch.rand(12, 16, 16) < 0.2
    masks[:, 0, 0] = torch.arange(12) == 0
    data = torch.utils.data.TensorDataset(
        masks[:, None].repeat(1, 3, 1, 1).float(), torch.zeros(12).long(), masks
    )
    methods = {"right": brightness, "same": spoilt_once, "wrong": lambda *a: 1 - brightness(*a)}
    model = lx.load_classifier(convnet().network, image_size=16)
    lx.evaluate(model, data, methods, "region_attribution,blur=false", out=tmp_path, progress=False)
    found = cells(tmp_path, "region_attribution,blur=false")
    assert found[list(methods)].tolist() == ["**1.000**", "1.000†", "0.000‡"]
