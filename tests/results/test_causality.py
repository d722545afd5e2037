import shutil

import numpy as np
import pytest
from scipy import stats

from tests.results.fake_runs import scored

KEPT = "accuracy_without_unimportant"


def test_several_seeds_get_students_interval_in_every_format(runs, written):
    kept = [0.5, 0.55, 0.65]
    for seed, value in enumerate(kept):
        scored(runs / f"{seed}", 39 - 2 * seed, kept=value, seed=seed)
    result = written()
    cell = result.cell("Custom, t=0.5", KEPT)
    low, high = stats.ttest_1samp(kept, 0).confidence_interval()
    assert cell.table == "Trained on Toy: causality of Custom"
    assert cell[["mean", "seed_sd", "seed_low", "seed_high", "seeds", "images"]].tolist() == (
        pytest.approx([np.mean(kept), np.std(kept, ddof=1), low, high, 3, 40])
    )
    assert np.isnan(cell.low)
    assert result.cell("Custom, t=0.5", "accuracy_without_important")["mean"] == pytest.approx(
        np.mean(kept) / 2
    )
    assert result.cell("Custom, t=0", KEPT).seed_high == 1
    assert f"| 0.5 | 3 | 0.567 ± 0.076 ({low:.3f}, {high:.3f}) | 0.500 ± 0.000 |" in result.md
    for text in (result.md, result.tex, result.html):
        assert f"({low:.3f}, {high:.3f})" in text
        assert "interval over seeds" in text
    assert "[U+" not in result.tex


def test_one_seed_gets_an_interval_over_images_for_accuracy_alone(runs, written):
    scored(runs / "a", 300, images=400, kept=0.3)
    result = written()
    cell = result.cell("Custom, t=0.5", KEPT)
    wilson = stats.binomtest(120, 400).proportion_ci(method="wilson")
    assert (cell.low, cell.high) == pytest.approx(wilson, abs=0.006)
    assert np.isnan(result.cell("Custom, t=0.5", "masked_unimportant").low)
    assert "interval over seeds" not in result.md


def test_curves_that_are_not_the_runs_own_are_named(runs, written):
    whole = scored(runs / "whole", 30, kept=0.5)
    shutil.copy(whole / "curves.csv", scored(runs / "a", 20, seed=1))
    scored(runs / "b", 30, kept=50, seed=2)
    with (scored(runs / "c", 30, kept=0.5, seed=3) / "curves.csv").open("a") as stream:
        stream.write("0.5,0,0,0,0\n")
    causes = (
        "its accuracy is not that in",
        "it does not hold shares",
        "it lists a threshold twice",
    )
    for reason, cause in zip(written().report.left_out, causes, strict=True):
        assert f"curves.csv is damaged ({cause}" in reason
