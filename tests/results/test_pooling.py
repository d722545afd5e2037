import numpy as np
import pytest
from scipy import stats

from tests.results.fake_runs import CLASSES, evaluated, noisy


def deletion(**means):
    return {name: {"deletion": noisy(m, seed=at)} for at, (name, m) in enumerate(means.items())}


def test_seeds_pool_and_their_spread_stays_apart_from_the_interval(runs, written):
    values = noisy(0.3, sd=0.01)
    for seed, shift in enumerate((0, 0.1, 0.2)):
        evaluated(runs / f"{seed}", {"cam": {"deletion": values + shift}}, seed=seed)
    cell = written().cell("cam", "deletion")
    assert (cell.seeds, cell.images) == (3, 32)
    assert (cell["mean"], cell.seed_sd) == pytest.approx((values.mean() + 0.1, 0.1))
    assert cell.high - cell.low == pytest.approx(2 * 2.04 * stats.sem(values), rel=0.1)


def test_the_mean_is_over_targets_then_over_seeds(runs, written):
    owners = [0, 0, 0, 1]
    evaluated(runs / "a", {"cam": {"deletion": [0, 0, 0, 1.0]}}, owners=owners)
    evaluated(runs / "b", {"cam": {"deletion": [np.nan] * 3 + [0.75]}}, owners=owners, seed=1)
    cell = written().cell("cam", "deletion")
    assert (cell["mean"], cell.images) == (0.5, 2)


def test_a_repeat_is_not_a_second_seed_but_other_weights_are(runs, written):
    evaluated(runs / "a", deletion(cam=0.2))
    evaluated(runs / "b", deletion(cam=0.9))
    result = written(runs, runs / "a")
    assert result.cell("cam", "deletion")[["mean", "seeds"]].tolist() == pytest.approx(
        [0.2, 1], abs=0.02
    )
    (note,) = result.report.notes
    assert f"{runs / 'b'} repeats seed 0 of {runs / 'a'} for cam" in note
    assert note.replace("'", "&#39;") in result.html
    evaluated(runs / "c", deletion(cam=0.4), weights="w1", classifier="net-seed1")
    assert written().cell("cam", "deletion")[["table", "seeds"]].tolist() == ["net* on Toy", 2]


@pytest.mark.parametrize(
    ("change", "named", "reason"),
    [
        ({"digest": "d1"}, "data_hash=d1", "images"),
        ({"targets": "label"}, "targets=label", "explained classes"),
        ({"recipe": "r1"}, "classifier_hash=r1", "classifier"),
    ],
)
def test_other_images_targets_or_classifiers_get_another_table(
    runs, written, change, named, reason
):
    evaluated(runs / "a", deletion(cam=0.2))
    evaluated(runs / "b", deletion(cam=0.6), seed=1, **change)
    result = written()
    assert result.rows.seeds.tolist() == [1, 1]
    assert named in result.rows.table[1]
    assert f"differ in their {reason}." in result.md


def test_other_settings_get_rows_and_columns_that_name_them(runs, written):
    evaluated(
        runs / "a", deletion(ig=0.2), settings={"ig": {"steps": 8}, "deletion": {"points": 21}}
    )
    evaluated(
        runs / "b", deletion(ig=0.3), settings={"ig": {"steps": 64}, "deletion": {"points": 21}}
    )
    evaluated(
        runs / "c", deletion(ig=0.4), settings={"ig": {"steps": 8}, "deletion": {"points": 5}}
    )
    assert written().rows[["method", "metric", "seeds"]].to_numpy().tolist() == [
        ["ig (steps=8)", "deletion (points=21)", 1],
        ["ig (steps=8)", "deletion (points=5)", 1],
        ["ig (steps=64)", "deletion (points=21)", 1],
    ]


def test_an_explainers_own_seed_is_a_seed(runs, written):
    for seed in (0, 1):
        evaluated(runs / f"{seed}", deletion(rise=0.2), settings={"rise": {"seed": seed}})
    assert written().cell("rise", "deletion").seeds == 2


def test_added_methods_join_the_table_and_are_paired_on_common_images(runs, written):
    cam, ig, random = noisy(0.20), noisy(0.23, seed=1), noisy(0.24, seed=2)
    ig[:4] = np.nan
    evaluated(runs / "a", {"cam": {"deletion": cam}, "random": {"deletion": random}})
    evaluated(runs / "b", {"ig": {"deletion": ig}, "random": {"deletion": random}})
    result = written()
    assert result.report.notes == []
    assert result.rows.method.tolist() == ["cam", "ig", "random"]
    assert result.rows.best.tolist() == [True, False, False]

    cell = result.cell("ig", "deletion")
    assert (cell.images, cell.unscored, cell.vs_best_images, cell.vs_best_name) == (
        28,
        4,
        28,
        "cam",
    )
    oracle = stats.ttest_rel(ig[4:], cam[4:])
    assert cell.vs_best_difference == pytest.approx((ig - cam)[4:].mean())
    assert (cell.vs_best_low, cell.vs_best_high) == pytest.approx(
        tuple(oracle.confidence_interval()), abs=0.003
    )
    raw = [
        stats.ttest_rel(cam, random).pvalue,
        oracle.pvalue,
        stats.ttest_rel(ig[4:], random[4:]).pvalue,
    ]
    assert raw == sorted(raw)
    ours = [result.cell("cam", "deletion").vs_random_p, cell.vs_best_p, cell.vs_random_p]
    assert ours == pytest.approx(np.maximum.accumulate(np.multiply(raw, [3, 2, 1])))
    assert "n = 28" in result.md


def test_methods_that_explained_different_weights_are_not_paired(runs, written):
    evaluated(runs / "a", deletion(cam=0.2))
    evaluated(runs / "b", deletion(ig=0.6), weights="w1")
    cell = written().cell("ig", "deletion")
    assert cell.vs_best_images == 0
    assert np.isnan(cell.vs_best_p)


def test_marks_follow_the_direction_and_controls_are_never_best(runs, written):
    evaluated(runs / "a", deletion(good=0.2, close=0.21, bad=0.8, centre=0.5))
    lines = {line.split()[1]: line for line in written().md.splitlines() if line.startswith("| ")}
    marks = {
        name: [mark for mark in ("**", "†", "‡") if mark in line] for name, line in lines.items()
    }
    assert "Deletion ↓" in lines["Method"]
    assert [marks[n] for n in ("good", "close", "bad", "Centre")] == [["**"], ["†"], ["‡"], []]

    result = written(evaluated(runs / "b", deletion(one=0.5, other=0.6, random=0.1)))
    assert not result.rows.best.any()


def test_a_metric_without_a_direction_has_no_best(runs, written):
    evaluated(runs / "a", {"a": {"neutral": noisy(0)}, "b": {"neutral": noisy(1)}})
    assert not written().rows.best.any()


def test_times_are_not_pooled_across_hardware_nor_tested_against_controls(runs, written):
    scores = {
        name: {"deletion": noisy(0.5), "seconds": noisy(time)}
        for name, time in (("cam", 2), ("random", 1))
    }
    evaluated(runs / "a", scores)
    evaluated(runs / "b", scores, seed=1, hardware="gpu")
    result = written()
    assert result.cell("cam", "deletion").seeds == 2
    for hardware in ("cpu", "gpu"):
        cell = result.cell("cam", f"seconds (hardware={hardware})")
        assert cell.seeds == 1
        assert np.isnan(cell.vs_random_p)


def test_times_are_not_pooled_across_speeds_but_scores_are(runs, written):
    scores = {"cam": {"deletion": noisy(0.5), "seconds": noisy(2)}}
    evaluated(runs / "a", scores)
    evaluated(runs / "b", scores, seed=1, speed="exact", precision="float32")
    result = written()
    assert dict(zip(result.rows.metric, result.rows.seeds, strict=True)) == {
        "deletion": 2,
        "seconds (speed=plain)": 1,
        "seconds (speed=exact)": 1,
    }
    assert "Precision: float32." in result.md


def test_bfloat16_is_shown_and_splits_only_the_metrics_that_used_it(runs, written):
    scores = {"deletion": noisy(0.5), "inside": noisy(0.5)}
    half = {"precision": "bfloat16"}
    result = written(evaluated(runs / "a", {"cam": scores}, settings={"deletion": half}, **half))
    assert result.rows.precision.tolist() == ["bfloat16", "float32"]
    for text in (result.md, result.tex, result.html):
        assert "bfloat16 for deletion; otherwise float32." in text

    evaluated(runs / "b", {"ig": scores})
    result = written()
    assert result.cell("ig", "inside").vs_best_images == 32
    assert result.cell("cam", "deletion (precision=bfloat16)").seeds == 1
    assert np.isnan(result.cell("ig", "deletion (precision=float32)").vs_best_images)


@pytest.mark.parametrize(
    "recorded", [{"precision": "float64"}, {"hardware": "1 × CPU, precision 64-true"}]
)
def test_float64_is_not_pooled_with_float32(runs, written, recorded):
    evaluated(runs / "a", deletion(cam=0.2))
    evaluated(runs / "b", deletion(cam=0.2), seed=1, **recorded)
    assert written().rows[["metric", "seeds", "precision"]].to_numpy().tolist() == [
        [f"deletion (precision={kind})", 1, kind] for kind in ("float32", "float64")
    ]


def test_a_metric_that_applied_to_no_image_says_so(runs, written):
    evaluated(runs / "a", {"cam": {"inside": [np.nan] * 4}, "ig": {"inside": [np.nan] * 4}})
    result = written()
    assert result.cell("cam", "inside")[["images", "unscored"]].tolist() == [0, 4]
    assert "| cam |  | – n = 0 |" in result.md


def test_vars_gain_is_paired_with_its_own_base_on_the_images_that_both_scored(
    runs, written, monkeypatch
):
    monkeypatch.setitem(CLASSES, "other", "ig")
    base = np.linspace(0, 1, 32)
    refined = np.where(base > 0.5, base + noisy(0.1, sd=0.01), np.nan)
    scores = {"other": base / 2, "ig": base, "VAR": refined}
    steps = {"other": {"steps": 2}, "ig": {"steps": 8}}
    settings = steps | {"VAR": {"explainer": {"class": "lightning_xai.ig", "steps": 8}}}
    evaluated(runs / "a", {k: {"deletion": v} for k, v in scores.items()}, settings=settings)
    cell = written().cell("VAR minus ig", "deletion")
    assert (cell["mean"], cell.images) == (pytest.approx(np.nanmean(refined - base)), 16)
    assert 0.09 < cell.low < cell.high < 0.11
