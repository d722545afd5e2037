"""The tables of docs/results.md, from runs whose scores are known."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import lightning_xai as lx
from benchmarks.claims import aha, diffmask, importance, var
from benchmarks.claims.__main__ import CLAIMS, NOT_MEASURED, PAGE, main, with_table
from benchmarks.claims.evidence import (
    ByModel,
    Claim,
    NotMeasuredError,
    Runs,
    above,
    estimate,
    number,
    worst,
)
from benchmarks.claims.evidence import scored as scores_of
from lightning_xai.cli.main import main as command
from lightning_xai.data import Synthetic
from lightning_xai.results.report.statistics import Estimate
from tests.metrics.planted import convnet

NOISE = np.tile([-0.01, 0.01], 50)


def known(means):
    """Return a folder of runs whose every evaluation has these means, by explainer and metric."""
    index = pd.Index(map(str, range(100)), name="id")
    scores = pd.DataFrame({key: mean + mean * NOISE for key, mean in means.items()}, index)
    run = SimpleNamespace(scores=scores, explainers=[*dict.fromkeys(one for one, _ in means)])
    return SimpleNamespace(evaluations=lambda _: [run])


def test_a_verdict_needs_the_whole_interval():
    found = [above(Estimate(0.0, *ends)) for ends in ((0.1, 0.3), (-0.1, 0.3), (-0.3, -0.1))]
    assert found == ["Yes", "Unclear", "**No**"]
    assert above(Estimate(0.5)) == worst("Yes", "Unclear") == "Unclear"
    assert worst("Unclear", "**No**") == "**No**"
    assert above(Estimate(-0.2, -0.3, -0.1), -1) == "Yes"
    assert [number(value, 1, True) for value in (-0.04, 0.26, -1)] == ["0.0", "+0.3", "−1.0"]


def test_a_lower_area_is_diffmasks_lead_on_the_papers_scale():
    areas = {"diffmask": 0.5, "rollout": 1.0, "gradcam": 0.25, "tlrp": 0.5, "centre": 0.75}
    areas["Wide margin"] = 0.125
    runs = known({(name, diffmask._METRIC): area for name, area in areas.items()})
    rows = [*diffmask.perturbation(runs)][:4]
    assert [row["Holds"] for row in rows] == ["Yes", "**No**", "Unclear", "Yes"]
    assert rows[0]["Rival, DiffMask"] == "28.0, 14.0"
    assert next(diffmask.perturbation(runs, "Wide margin"))["Rival, DiffMask"] == "28.0, 3.5"


def test_aha_is_judged_against_the_best_rival_on_each_score():
    metrics = ("insertion_minus_deletion", "road", "single_deletion")
    rows = {"aha": (0.5, 0.5, 0.5), "fusedcam": (0.4, 0.3, 0.6), "gbp": (0.1, 0.7, 0.2)}
    rows |= {"aha,refine_steps=auto": (0.9, 0.9, 0.9), "centre": (0.8, 0.8, 0.8)}
    means = {(row, m): own[at] for row, own in rows.items() for at, m in enumerate(metrics)}
    found = pd.DataFrame(aha.one_pass(known(means), "resnet"))
    assert [*found["AHA's lead"].str[:4]] == ["+0.1", "−0.2", "−0.1"]
    assert [*found["Holds"]] == ["Yes", "**No**", "**No**"]
    assert [*found["Lead over the first rival"].str[:4]] == ["+0.1", "+0.2", "−0.1"]


def test_no_gain_in_aic_holds_only_where_the_paper_has_none():
    methods = [name for own in var._AIC.values() for name in own]
    metrics = ("aic,protocol=var", "clipped_information,protocol=var")
    means = {
        (p + m, one): 0.5 - 0.01 * bool(p) for m in methods for p in ("", "var:") for one in metrics
    }
    rows = (row for model in var.MODELS for row in var.information(known(means), model))
    verdicts = {row["Method"]: row["Holds"] for row in rows}
    assert (verdicts["InFlow"], verdicts["LRP"]) == ("**No**", "Yes")
    runs = known(means)
    runs.evaluations("")[0].scores.iloc[0] = np.nan
    assert {row["Holds"] for row in var.information(runs, "vit")} == {"Too few images"}


def test_ia_is_judged_against_each_rivals_best_reading_of_negative_values():
    rows = {"gbp": 0.3, "gradcam": 0.4, "IA": 0.6, "IA without a share": 0.5}
    means = {(row, metric): mean for row, mean in rows.items() for metric in importance._DIRECTIONS}
    means |= {("gbp", f"{metric},negatives=abs"): 0.7 for metric in importance._DIRECTIONS}
    gbp, gradcam, *_ = importance.masks(known(means))
    assert (gbp["Pretrained"], gbp["Holds"]) == ("0.300, 0.700, 0.700", "**No**")
    assert (gradcam["Lead without a share"][:6], gradcam["Holds"]) == ("+0.100", "Yes")


def test_a_mean_and_its_interval_are_those_of_the_runs_report(tmp_path):
    data = Synthetic(2, 2, 12, image_size=16)
    model = convnet(len(data.class_names))
    model.class_names = data.class_names
    lx.evaluate(model, data, ["ixg"], ["region_attribution"], out=tmp_path / "one")
    cell = pd.read_csv(tmp_path / "one/table.csv").set_index("method").loc["ixg"]
    found = estimate(scores_of(Runs(tmp_path).evaluations("one"), "ixg", "region_attribution"))
    assert found == pytest.approx(tuple(cell[["mean", "low", "high", "images"]]))
    with pytest.raises(NotMeasuredError, match="deletion of ixg"):
        scores_of(Runs(tmp_path).evaluations("one"), "ixg", "deletion")


def test_only_a_run_with_exactly_a_recipes_settings_and_stage_stands_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = {"class_path": "Synthetic", "init_args": {"image_size": 16, "limit": 4}}
    common = {"seed_everything": 0, "data": data, "trainer": {"max_epochs": 1}}
    narrow = {"importance_widths": [4, 4], "importance_strides": [2, 2], "patch_size": 8}
    later = {"importance": "first.yaml", "architecture": "test_resnet"}
    for name, method, options in (("first", "IA", narrow), ("second", "PA", later)):
        model = {"class_path": method, "init_args": options}
        Path(f"{name}.yaml").write_text(json.dumps(common | {"model": model}))
    for folder, config, *more in (
        ("first", "first.yaml"),
        ("other-first", "first.yaml", "--model.lr=0.01"),
        ("a-variant", "second.yaml", "--model.importance=runs/first", "--model.variant=modified"),
        ("b-other-stage", "second.yaml", "--model.importance=runs/other-first"),
        ("right", "second.yaml", "--model.importance=runs/first"),
    ):
        command(["fit", f"--config={config}", f"--run_dir=runs/{folder}", *more])
    runs = Runs(Path("runs"))
    assert runs.trainings("second.yaml", [0])[0].folder.name == "right"
    (changed,) = runs.trainings("second.yaml", [0], {"model.variant": "modified"})
    assert changed.folder.name == "a-variant"
    with pytest.raises(NotMeasuredError, match=r"seed 1 of second\.yaml"):
        runs.trainings("second.yaml", [0, 1])


def test_a_table_is_replaced_and_one_without_runs_is_kept(tmp_path):
    page, runs = "a\n<!-- key -->\nold\n<!-- end -->\nb", Runs(tmp_path)
    missing = Claim("key", ["fit"], lambda runs: runs.evaluations("none"))
    assert NOT_MEASURED in with_table(page, missing, runs)
    written = with_table(page, Claim("key", ["fit"], lambda _: [{"x": "1", "y": "2"}]), runs)
    assert "| x | y |\n| --- | --- |\n| 1 | 2 |" in written
    assert "old" not in written
    assert with_table(written, missing, runs) == written


def test_one_models_rows_are_replaced_and_the_others_are_kept():
    def rows(scores, model):
        if model not in scores:
            raise NotMeasuredError(model)
        yield {"Score": scores[model], "Holds": ""}

    claim = Claim("key", [], ByModel({"a": "First", "b": "Second"}, rows))
    page = with_table("<!-- key -->\n<!-- end -->", claim, {"b": "2"})
    assert "| Second | 2 |  |\n\nFirst has not been measured yet." in page
    page = with_table(page, claim, {"a": "1"})
    assert "| First | 1 |  |\n| Second | 2 |  |\n\n<!-- end -->" in page
    assert with_table(page, claim, {"b": "3"}) == page.replace("| 2 |", "| 3 |")


def test_the_page_has_every_claim_with_todays_commands(tmp_path):
    copy = tmp_path / "results.md"
    copy.write_bytes(PAGE.read_bytes())
    main([str(tmp_path), "--page", str(copy)])
    assert copy.read_bytes() == PAGE.read_bytes()
    assert PAGE.read_text("utf-8").count("<!-- end -->") == len(CLAIMS)
