"""The study of metrics and the replay of races, on cases whose answers are known."""

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.metric_study import TRUTHS, agreement, true_maps, true_scores
from benchmarks.race_replay import CONTROLS, replay
from lightning_xai.core import Attribution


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
    share = (9 * 3 + 64 * 5) / (200 * 6)
    assert found == {"picked": "good", "is_right": True, "share": pytest.approx(share)}
