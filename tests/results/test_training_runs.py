import shutil

import pytest
import yaml
from scipy import stats

from lightning_xai.core import InputError
from lightning_xai.results import Run
from lightning_xai.results.lineage import training_hash
from lightning_xai.results.spec import flat_settings
from tests.results.fake_runs import scored, trained


def accuracy(value):
    return {"test/accuracy": value}


def two_stages(runs, seed, patch_size=8, stage_seed=None):
    stage_seed = seed if stage_seed is None else stage_seed
    first = runs / f"first-{patch_size}-{stage_seed}"
    trained(first, accuracy(0.1), method="First", seed=stage_seed, patch_size=patch_size)
    weights = str(Run(first).best)
    folder = runs / f"second-{patch_size}-{seed}"
    return trained(
        folder, accuracy(0.5 + seed / 10), method="Second", seed=seed, importance=weights
    )


def seeds(result):
    return dict(zip(result.rows.method, result.rows.seeds, strict=True))


def test_runs_group_by_all_settings_but_the_seed(runs, written):
    for name, seed, lr, value in (
        ("a", 0, 1, 0.4),
        ("b", 1, 1, 0.6),
        ("c", 0, 2, 0.9),
        ("d", 1, 1, 0),
    ):
        trained(runs / name, accuracy(value), seed=seed, lr=lr)
    result = written()
    assert seeds(result) == {"Custom (lr=1)": 2, "Custom (lr=2)": 1}
    cell = result.cell("Custom (lr=1)", "accuracy")
    assert (cell["mean"], cell.seed_sd) == pytest.approx((0.5, 0.02**0.5))
    assert f"{runs / 'd'} repeats seed 1 of {runs / 'b'}" in result.report.notes[0]


def test_speed_changes_no_fingerprint_and_splits_no_seeds(runs, written):
    for seed, speed in enumerate(({}, {"speed": "exact"}, {"speed": "fastest"})):
        run = Run(trained(runs / f"{seed}", accuracy(0.5), seed=seed))
        config = yaml.safe_load(run.config.read_bytes())
        run.write_config(config | speed)
        assert flat_settings(config | speed) == flat_settings(config)
        assert training_hash(run) == training_hash(Run(runs / "0"))
    assert seeds(written()) == {"Custom": 3}


def test_other_images_get_another_table(runs, written):
    trained(runs / "a", accuracy(0.4))
    trained(runs / "b", accuracy(0.6), seed=1, digest="d1")
    assert written().rows.table.nunique() == 2


def test_second_stages_group_by_their_first_stages_settings_even_after_a_move(
    runs, written, tmp_path
):
    for seed, patch_size in ((0, 8), (1, 8), (0, 16)):
        two_stages(runs, seed, patch_size)
    expected = {"Second (importance.patch_size=8)": 2, "Second (importance.patch_size=16)": 1}
    assert seeds(written(*runs.glob("second*"))) == expected
    moved = runs.rename(tmp_path / "moved")
    assert seeds(written(*moved.glob("second*"))) == expected

    for first in moved.glob("first*"):
        shutil.rmtree(first)
    result = written(moved)
    assert list(seeds(result).values()) == [1, 1, 1]
    assert "not pooled" in result.report.notes[0]


def test_seeds_that_share_a_first_stage_are_flagged(runs, written):
    result = written(*(two_stages(runs, seed, stage_seed=0) for seed in (0, 1)))
    assert seeds(result) == {"Second": 2}
    assert "share an earlier stage" in result.report.notes[0]


def test_the_recipe_ignores_seeds_and_nothing_else(runs):
    one, other, coarse = (
        training_hash(Run(two_stages(runs, *it))) for it in ((0, 8), (1, 8), (0, 16))
    )
    assert one == other != coarse
    same, changed = (trained(runs / digest, {}, digest=digest) for digest in ("d0", "d1"))
    assert training_hash(Run(same)) != training_hash(Run(changed))
    Run(same).config.write_text("a list of words")
    with pytest.raises(InputError, match="not the readable config"):
        training_hash(Run(same))


def test_a_later_test_is_a_repeat_unless_it_changes_a_setting(runs, written):
    weights = str(Run(trained(runs / "fit", accuracy(0.5), threshold=1)).best)
    for threshold in (1, 2):
        folder = runs / "fit" / f"test-{threshold}"
        trained(folder, accuracy(0.5), command="test", ckpt_path=weights, threshold=threshold)
    result = written()
    assert seeds(result) == {"Custom (threshold=1)": 1, "Custom (threshold=2)": 1}
    assert len(result.report.notes) == 1


def test_a_setting_changed_for_a_test_is_not_pooled_with_training_under_it(runs, written):
    weights = str(Run(trained(runs / "low", accuracy(0.5), threshold=1)).best)
    trained(runs / "again", accuracy(0.1), command="test", ckpt_path=weights, threshold=2)
    trained(runs / "high", accuracy(0.4), seed=1, threshold=2)
    assert seeds(written()) == {
        "Custom (threshold=1)": 1,
        "Custom (threshold=2)": 1,
        "Custom (threshold=2, trained.threshold=1)": 1,
    }


def test_the_precision_that_the_trainer_used_splits_seeds_and_is_named(runs, written):
    for seed, precision in enumerate(("32-true", "32-true", "bf16-mixed")):
        trained(runs / f"{seed}", accuracy(0.5), seed=seed, hardware=f"GPU, precision {precision}")
    result = written()
    half = "Custom (trainer.precision=bf16-mixed)"
    assert seeds(result) == {"Custom (trainer.precision=float32)": 2, half: 1}
    assert result.rows.precision.tolist() == ["float32", "bf16-mixed"]
    assert f"Precision: bf16-mixed for {half}; otherwise float32." in result.md
    assert "compares rows in bf16-mixed and float32" in result.report.notes[0]


def test_one_seeds_accuracy_has_an_interval_over_images(runs, written):
    scored(runs / "a", 120, images=400, method="BCos")
    result = written()
    cell = result.cell("BCos", "accuracy")
    assert (cell.seeds, cell.images) == (1, 400)
    wilson = stats.binomtest(120, 400).proportion_ci(method="wilson")
    assert (cell.low, cell.high) == pytest.approx(wilson, abs=0.006)
    assert "interval over images" in result.md


def test_escaped_and_plain_ids_are_the_same_images(runs, written):
    scored(runs / "a", 30, prefix="=", method="Old")
    scored(runs / "b", 20, prefix="'=", method="New")
    assert written().cell("New", "accuracy").vs_best_images == 40


def test_any_test_metric_is_shown_and_validation_stands_apart(runs, written):
    trained(
        runs / "a",
        {"test/faithful": 0.9, "test/own": float("nan"), "val/loss": 1},
        method="DiffMask",
    )
    trained(runs / "b", {"val/accuracy": 0.7})
    trained(runs / "c", {}, command="predict")
    result = written()
    assert result.rows.metric.tolist() == ["faithful", "own", "accuracy"]
    assert result.rows.table.tolist()[1:] == [
        f"Trained on Toy (split={s})" for s in ("test", "val")
    ]
    assert result.report.left_out == [f"{runs / 'c'}: it has no test or validation metrics."]
