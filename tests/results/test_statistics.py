import math
import tracemalloc
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lightning_xai.results.report.statistics import (
    UNIT,
    ImageTotals,
    SeedScores,
    estimates,
    holm,
    p_value,
)
from lightning_xai.results.report.tables import BEST, Column, Row, compare


def sample(values, each=1):
    return ImageTotals.of(values, np.arange(len(values)) // each)


def test_the_interval_is_scipys_bootstrap_on_many_images():
    values = np.random.default_rng(0).exponential(size=400)
    (ours,) = estimates([sample(values)])
    theirs = stats.bootstrap((values,), np.mean, method="percentile", random_state=1)
    assert ours.mean == pytest.approx(values.mean())
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.01)


@pytest.mark.parametrize(("images", "targets"), [(8, 1), (40, 1), (40, 4)])
def test_intervals_cover_the_true_mean_95_times_in_100(images, targets):
    # An image's targets share most of their noise: resampling rows would cover about 70%.
    random = np.random.default_rng(0)
    values = random.normal(size=(1500, images)).repeat(targets, 1)
    values += 0.2 * random.normal(size=values.shape)
    found = estimates([sample(row, targets) for row in values])
    assert 0.93 < np.mean([one.low < 0 < one.high for one in found]) < 0.97


def test_an_interval_is_seeded_and_independent_of_the_other_samples():
    first, second = (sample(np.random.default_rng(seed).random(20)) for seed in (0, 1))
    assert estimates([first])[0] == pytest.approx(
        estimates([sample(np.arange(9)), second, first])[2]
    )


def test_memory_does_not_grow_with_resamples_times_images():
    many = sample(np.arange(10_000.0))
    tracemalloc.start()
    estimates([many])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # All 2,000 resamples at once would take 160 MB for their indices alone.


def test_too_few_images_get_no_interval_and_no_test():
    none, one = sample([math.nan]), sample([0.5, math.inf])
    assert [(e.images, math.isnan(e.low)) for e in estimates([none, one])] == [(0, True), (1, True)]
    assert math.isnan(estimates([sample(np.arange(7))])[0].low)
    assert math.isnan(p_value(none))
    assert math.isnan(p_value(one))


@given(st.integers(2, 60), st.integers(1, 3), st.integers(0, 1000))
def test_the_test_is_scipys_on_the_images_means(images, targets, seed):
    one, other = np.random.default_rng(seed).normal(size=(2, images, targets))
    expected = stats.ttest_rel(one.mean(1), other.mean(1)).pvalue
    assert p_value(sample((one - other).ravel(), targets)) == pytest.approx(expected)


def test_a_constant_difference_gets_the_sign_test():
    assert p_value(sample([0.1] * 7)) == pytest.approx(stats.binomtest(7, 7).pvalue)
    assert p_value(sample([0.0] * 7)) == 1


def test_the_test_keeps_its_level_when_images_have_unequal_numbers_of_targets():
    random = np.random.default_rng(0)
    owners = np.repeat(np.arange(50), random.integers(1, 5, 50))
    p = [p_value(ImageTotals.of(random.normal(size=50)[owners], owners)) for _ in range(2000)]
    assert 0.035 < np.mean(np.array(p) < 0.05) < 0.07


def test_holm_by_hand():
    corrected = holm([0.04, math.nan, 0.005, 0.011, 0.01, 0.9])
    assert corrected == pytest.approx([0.08, math.nan, 0.025, 0.04, 0.04, 0.9], nan_ok=True)
    assert holm([0.6, 0.7]) == [1, 1]


def test_the_correction_covers_every_pair_because_the_best_is_chosen_by_the_scores():
    random = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([[""], range(30), [0]], names=UNIT)
    scores = {
        Row(name): random.normal(mean, size=30)
        for name, mean in zip("abcd", (1, 0.5, 0.5, 0), strict=True)
    }
    measured = {row: [SeedScores.of(pd.Series(values, index))] for row, values in scores.items()}
    cells = compare(Column("score", "Score", True), measured)
    raw = {pair: stats.ttest_rel(*map(scores.get, pair)).pvalue for pair in combinations(scores, 2)}
    best, other = min(raw, key=raw.get)
    assert cells[best].best
    assert cells[other].contrasts[BEST].p == pytest.approx(6 * raw[best, other])


def test_the_best_is_chosen_on_the_images_that_all_methods_scored():
    index = pd.MultiIndex.from_product([[""], range(40), [0]], names=UNIT)
    base = pd.Series([0.3] * 20 + [0.9] * 20, index)
    refined = pd.Series([0.5] * 20 + [math.nan] * 20, index)
    measured = {Row("base"): [SeedScores.of(base)], Row("var"): [SeedScores.of(refined)]}
    cells = compare(Column("score", "Score", True), measured)
    assert cells[Row("base")].estimate.mean > cells[Row("var")].estimate.mean
    assert (cells[Row("base")].best, cells[Row("var")].best) == (False, True)
