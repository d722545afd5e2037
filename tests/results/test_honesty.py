"""What a report refuses to claim, and what it must say."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats

from lightning_xai.results import Run
from tests.results.fake_runs import CLASSES, evaluated, noisy, trained

FAILED = "DiffMask did not converge: its KL is 3."


def scores(metric="inside", **means):
    return {name: {metric: noisy(m, seed=at)} for at, (name, m) in enumerate(means.items())}


def bold(result):
    """Return the best rows, after checking that the four formats agree on their number."""
    best = result.rows.method[result.rows.best].tolist()
    marks = result.md.count("**") // 2, result.tex.count(r"\textbf"), result.html.count('"best"')
    assert marks == (len(best),) * 3
    return best


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("measured", "best"),
    [
        (scores(a=0.8, b=0.5, random=0.2, centre=0.6), ["a"]),
        (scores(a=0.8, b=0.5, random=0.2, centre=0.9), []),
        (scores(a=0.8, b=0.5, random=0.2, centre=0.795), []),
        (scores("deletion", a=0.2, b=0.5, random=0.1), []),
        (scores("seconds", a=2, b=3, random=1), []),
        (scores(a=0.8, b=0.5), ["a"]),
        (scores(a=0.8, b=0.5, random=np.nan), ["a"]),
    ],
    ids=["beats", "loses", "ties", "lower is better", "cost", "no control", "unscored control"],
)
def test_only_a_row_that_beats_every_control_is_bold(runs, written, measured, best):
    evaluated(runs / "a", measured)
    result = written()
    assert bold(result) == best
    assert best or not re.search(r"\bbest\b", result.md + result.tex)
    assert best or "the best" not in result.html


def test_a_bold_row_passes_a_paired_test_against_each_control(runs, written):
    random = np.random.default_rng(0)
    names, metrics = ["a", "b", "random", "centre"], [f"m{at}" for at in range(40)]
    values = {
        name: {
            m: random.normal(random.uniform(0, 2 if len(name) == 1 else 1), 1, 32) for m in metrics
        }
        for name in names
    }
    evaluated(runs / "a", values)
    rows = written().rows.query("best")
    assert 0 < len(rows) < len(metrics)
    for name, metric in zip(rows.method, rows.metric, strict=True):
        for control in names[2:]:
            test = stats.ttest_rel(values[name][metric], values[control][metric])
            assert test.statistic > 0
            assert test.pvalue < 0.05


def test_a_row_must_beat_both_forms_of_one_control(runs, written):
    evaluated(runs / "a", scores(a=0.6, b=0.4, random=0.2))
    evaluated(runs / "b", scores(random=0.7), settings={"random": {"grid": 7}})
    assert bold(written()) == []


def test_a_row_with_a_caveat_is_marked_everywhere_and_decides_nothing(runs, written):
    measured = scores(mask=0.9, a=0.4, b=0.35, random=0.2)
    evaluated(runs / "a", measured, caveats={"mask": FAILED}, examples=2)
    result = written()
    assert bold(result) == ["a"]
    assert set(result.rows.vs_best_name.dropna()) == {"a"}
    assert (
        result.rows.caveat.dropna().tolist() == [FAILED] == [result.cell("mask", "inside").caveat]
    )
    for text in (result.md, result.tex, result.html):
        assert "mask (unreliable)" in text
        assert FAILED in text
    assert result.report.caveats == [f"net on Toy: mask is unreliable. {FAILED}"]
    assert "2 of 2 methods" in result.html


def test_one_failed_seed_marks_the_row(runs, written):
    for seed, caveats in enumerate([{}, {"mask": FAILED}, {}]):
        evaluated(runs / f"{seed}", scores(mask=0.9, a=0.4), caveats=caveats, seed=seed)
    result = written()
    assert result.cell("mask", "inside").caveat == f"For 1 of 3 seeds: {FAILED}"
    assert bold(result) == ["a"]


def diffmask_run(folder, selection, kept=0.1, **options):
    metrics = {"test/kept": kept} | ({} if selection is None else {"val/selection": selection})
    return trained(folder, metrics, method="lightning_xai.methods.DiffMask", **options)


def test_a_training_run_is_marked_by_its_caveat_or_else_by_its_selection(runs, written):
    diffmask_run(runs / "a", 0.5, kept=0.5, margin=1)
    missed = diffmask_run(runs / "b", 1.5, margin=2)
    diffmask_run(runs / "c", None, command="test", ckpt_path=str(Run(missed).best), margin=3)
    stored = diffmask_run(runs / "d", 0.1, margin=4)
    edit(stored / "summary.json", lambda summary: summary.update(caveat=FAILED))
    result = written()
    assert result.rows.caveat.str.contains("did not converge", na=False).sum() == 3
    (best,) = bold(result)
    assert "margin=1" in best


def test_an_evaluation_without_caveats_takes_diffmasks_from_its_run(runs, written, monkeypatch):
    monkeypatch.setitem(CLASSES, "mask", "lightning_xai.methods.DiffMask")
    run = Run(evaluated(runs / "scores", scores(a=0.4, mask=0.9)))
    entries = ["a", {"mask": "/moved/fit/checkpoints/best.ckpt,depth=2"}]
    run.write_config(
        yaml.safe_load(run.config.read_text()) | {"evaluation": {"explainers": entries}}
    )
    assert "not known whether the training of mask converged" in written(run.folder).report.notes[0]
    for selection, best in ((1.5, "a"), (0.5, "mask")):
        diffmask_run(runs / "fit", selection)
        result = written(run.folder)
        assert (bold(result), result.report.notes) == ([best], [])


def test_mistakes_are_counted_listed_and_shown_first(runs, written):
    wrong = {1: 0.6, 2: 0.99, 20: 0.8}
    evaluated(runs / "a", scores(a=0.9), wrong=wrong, examples=4)
    html = written().html
    assert "The model is wrong on 3 of 32 images." in html
    assert re.findall(r'"row">test/000(\d+)</th><td>(\w+)</td><td>(\w+)</td><td>(\d+)%', html) == [
        ("02", "cat", "dog", "99"),
        ("20", "cat", "dog", "80"),
        ("01", "dog", "cat", "60"),
    ]
    assert "They hold 2 of the model’s 3 mistakes, the most confident first." in html
    assert re.findall(r"<bdi>test/000(\d+)", html) == ["02", "01", "00", "03"]


def test_mistakes_do_not_depend_on_how_the_model_numbers_its_classes(runs, written):
    folder = evaluated(runs / "a", scores(a=0.9), wrong=dict.fromkeys(range(16), 0.7))
    rows = pd.read_csv(folder / "predictions.csv")
    for changed in (
        rows.assign(prediction=1 - rows.prediction),
        rows.assign(prediction_name="x", label_name="y", correct=[0] * 16 + [1] * 16),
    ):
        changed.to_csv(folder / "predictions.csv", index=False)
        listed = re.findall(r'"row">test/000(\d+)', written().html)
        assert list(map(int, listed)) == list(range(16))
    rows.assign(prediction=7, prediction_name="x").to_csv(folder / "predictions.csv", index=False)
    html = written().html
    assert "wrong on 16 of 32" in html
    assert '"row">test/' not in html


def test_the_page_states_its_conditions(runs, written):
    data = {"resize": "crop", "crop_fraction": 0.875, "bit_depth": 12, "overlap": {"test": 3}}
    evaluated(runs / "a", scores(a=0.9), assumptions=["Its mean is <ImageNet>."], data=data)
    html = written().html
    assert "16 × 16 pixels: the central square, cropped to 87.5% of its side." in html
    assert "read as 12-bit images" in html
    assert "Taken out of the test split: 3 images" in html
    assert "Its mean is &lt;ImageNet&gt;." in html


def test_runs_that_record_more_and_less_of_one_view_state_it_once(runs, written):
    evaluated(runs / "a", scores(a=0.9), data={"resize": "crop", "interpolation": "bicubic"})
    evaluated(runs / "b", scores(b=0.9), data={"resize": "crop"})
    assert re.findall(r"The model saw (.*?)\.", written().html) == [
        "16 × 16 pixels: the central square, with bicubic resizing"
    ]


@pytest.mark.parametrize(
    ("device", "precisions"),
    [
        ("NVIDIA H100", ["float32", "float32+tf32"]),
        ("CPU (4 threads)", ["float32"]),
        ("mps", ["float32"]),
    ],
)
def test_scores_that_were_made_with_tf32_are_kept_apart(runs, written, device, precisions):
    hardware = f"1 × {device}, precision 32-true"
    for seed in (0, 1):
        folder = evaluated(runs / f"{seed}", scores(a=0.5), seed=seed)
        edit(folder / "summary.json", lambda summary: summary.update(hardware=hardware))
    edit(runs / "0/protocol.json", lambda stored: stored["classifier"].update(assumptions=[]))
    rows = written().rows
    assert rows.precision.tolist() == precisions
    assert rows.seeds.sum() == 2


def test_a_training_run_states_its_conditions(runs, written):
    data = {"test": {"images": 10}, "bit_depth": 10, "overlap": {"val": 1, "test": 0}}
    facts = {"assumptions": ["Its mean is <ImageNet>."], "data": data}
    edit(diffmask_run(runs / "a", 0.5) / "summary.json", lambda summary: summary.update(facts))
    html = written().html
    assert "read as 10-bit images" in html
    assert re.findall(r"Taken out of the (\w+) split: (\d+)", html) == [("validation", "1")]
    assert "Its mean is &lt;ImageNet&gt;." in html


@pytest.mark.parametrize("kind", ["rise", "inside"], ids=["row", "column"])
@pytest.mark.parametrize(
    ("old", "new", "labels"),
    [
        ({}, {"centred": True}, ["centred=unrecorded", "centred=true"]),
        ({}, {"grid": None}, ["grid=unrecorded", "grid=null"]),
        ({"source": "aa"}, {"source": "bb"}, ["source=aa", "source=bb"]),
        ({"weights": [1]}, {"weights": [2]}, ["weights=[1]", "weights=[2]"]),
        ({"base": {"a": 1}}, {"base": {"a": 1, "b": 2}}, ["base.b=unrecorded", "base.b=2"]),
    ],
)
def test_other_recorded_settings_are_kept_apart_even_under_one_recipe(
    runs, written, kind, old, new, labels
):
    part = "explainers" if kind == "rise" else "metrics"
    for name, mean, settings in (("a", 0.2, old), ("b", 0.8, new)):
        folder = evaluated(runs / name, scores(rise=mean), settings={kind: settings})
        edit(folder / "protocol.json", lambda stored: stored[part][kind].update(recipe="same"))
    result = written()
    names = result.rows.method if kind == "rise" else result.rows.metric
    assert names.tolist() == [f"{kind} ({label})" for label in labels]
    assert result.rows["mean"].tolist() == pytest.approx([0.2, 0.8], abs=0.02)
    assert result.report.notes == []


def test_a_repeat_that_disagrees_is_not_dropped_in_silence(runs, written):
    shutil.copytree(evaluated(runs / "a", scores(mine=0.2)), runs / "b")
    evaluated(runs / "c", scores(mine=0.8))
    same, other = written().report.notes
    assert "two disagree" not in same
    assert re.search(r"disagree: mine has inside 0\.79\d against 0\.19", other)
