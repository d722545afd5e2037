"""What release 0.1.0 stored opens whole, gives the same figures, and can be resumed."""

import json
import os
import pkgutil
import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_xai.experiments.configs import with_configs_read
from lightning_xai.explainers import GradCAM
from lightning_xai.results import Run
from tests.cli.shorthand import contents, summary
from tests.release.writer import MODELS, ROWS, outputs

CELL = ["id", "explainer", "target", "metric"]


def scores(folder):
    return pd.read_parquet(Path(folder, "scores.parquet")).set_index(CELL)["value"].sort_index()


def assert_same_scores(ours, theirs):
    pd.testing.assert_series_equal(ours, theirs, rtol=1e-3, atol=1e-4)


def table(folder):
    return pd.read_csv(Path(folder, "table.csv")).set_index(["table", "method", "metric"])


def measured(folder):
    return {name: v for name, v in summary(folder)["metrics"].items() if name.startswith("test/")}


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_the_same_logits_and_maps(name, expected):
    found = outputs(f"runs/{name}")
    assert found.keys() == expected[name].keys()
    for part, values in expected[name].items():
        torch.testing.assert_close(
            torch.tensor(found[part]), torch.tensor(values), rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize("name", MODELS)
def test_a_run_is_tested_on_the_same_images_with_the_same_result(name, run):
    run("test", f"--ckpt_path=runs/{name}", "--data.root=images", "--run_dir=again")
    before, now = (pd.read_csv(f"{folder}/predictions.csv") for folder in (f"runs/{name}", "again"))
    pd.testing.assert_frame_equal(now[before.columns], before, rtol=1e-3)
    assert measured("again") == pytest.approx(measured(f"runs/{name}"), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize(
    ("runs", "stored"),
    [("runs", "report"), ("seeds", "seeds"), ("scored-seeds/seed=*", "scored-seeds")],
)
def test_a_report_has_the_same_figures(runs, stored, run):
    before = contents(".")
    run("report", *sorted(Path().glob(runs)), "--out=today")
    figures = ["mean", "low", "high", "images", "seeds", "seed_sd", "vs_random_difference"]
    theirs = table(stored)[figures].sort_index()
    pd.testing.assert_frame_equal(table("today")[figures].sort_index(), theirs, rtol=1e-6)
    assert before.items() <= contents(".").items()


def test_a_killed_fit_ends_as_the_release_would_have_ended_it(run, expected):
    assert "Resuming at step" in run(
        "fit", "--run_dir=killed/vit", "--resume", "--data.root=images"
    )
    assert summary("killed/vit")["metrics"] == pytest.approx(expected["ended"], rel=1e-3)


def test_a_finished_fit_is_left_as_it_is(run):
    before = contents("runs/ia")
    assert "already finished" in run("fit", "--config=ia.yaml", "--resume")
    assert contents("runs/ia") == before


def test_a_finished_stage_is_reused(run):
    assert f"Reusing {Path('runs/ia')}" in run("fit", "--config=ea.yaml", "--run_dir=runs/later")
    assert measured("runs/later") == pytest.approx(measured("runs/ea"), rel=1e-3, abs=1e-4)


def test_a_run_is_not_reused_if_an_image_is_newer_than_it(refused, run):
    run("validate", "--config=ia.yaml", "--run_dir=before")
    os.utime("images/ant/0.png")
    assert "no finished run" in refused("validate", "--config=ia.yaml")


def test_a_killed_evaluation_ends_with_the_defaults_that_it_began_with(run):
    run("evaluate", "--run_dir=killed/cnn-scores", "--resume")
    assert_same_scores(scores("killed/cnn-scores"), scores("runs/cnn-scores"))


@pytest.mark.parametrize("name", ROWS)
def test_every_score_can_be_made_again_and_extended(name, run):
    folder = f"runs/{name}-scores"
    before = scores(folder)
    for record in Path(folder, "images").iterdir():
        record.unlink()
    for more in (["--evaluation.explainers+=edges"], []):  # Then today's protocol is read.
        run("evaluate", f"--run_dir={folder}", "--resume", *more)
        assert_same_scores(scores(folder).drop("edges", level="explainer"), before)


def test_stored_scores_are_not_computed_again(run, monkeypatch):
    monkeypatch.delattr("lightning_xai.evaluation.comparison.Comparison._score")
    before = scores("runs/cnn-scores")
    run("evaluate", "--run_dir=runs/cnn-scores", "--resume")
    assert scores("runs/cnn-scores").equals(before)


def test_maps_that_are_now_made_otherwise_are_not_mixed_with_stored_ones(refused, monkeypatch):
    first = GradCAM.attribute
    monkeypatch.setattr(GradCAM, "attribute", lambda *args: first(*args).repeat(1, 1, 2, 2))
    before = contents("killed/cnn-scores")
    assert "other maps of gradcam" in refused("evaluate", "--run_dir=killed/cnn-scores", "--resume")
    assert contents("killed/cnn-scores") == before


def test_scores_under_an_old_default_are_not_pooled_with_the_new(run):
    first, second = sorted(Path("scored-seeds").glob("seed=*"))
    classifier = "--evaluation.classifier=scored-seeds/classification-folder-seed1"
    run("evaluate", "--config=cnn-scores.yaml", classifier, "--seed_everything=1", "--run_dir=new")
    old, new = (Run(Path(folder)).read_protocol()["explainers"] for folder in (second, "new"))
    assert new["gbp"]["settings"]["absolute"]
    assert "absolute" not in old["gbp"]["settings"]
    run("report", first, "new", "--out=today")
    seeds = table("today")["seeds"].groupby("method").max()
    for changed in ("gbp", "rise", "var:gradcam"):
        rows = seeds[seeds.index.str.startswith(changed) & ~seeds.index.str.contains(" minus ")]
        assert rows.tolist() == [1, 1], changed
    assert seeds["gradcam"] == 2


@pytest.mark.parametrize("name", ["seeds", "scored-seeds"])
def test_a_finished_sweep_is_recognised(name, run):
    printed = run("sweep", f"{name}.yaml", f"--out={name}", "--dry_run")
    assert "Skipping 2 already finished" in printed


@pytest.mark.parametrize("name", ["seeds", "scored-seeds"])
def test_an_unfinished_trial_goes_on_in_its_folder(name, run):
    trial = min(Path(name).glob("seed=*"))
    before = measured(trial)
    Run(trial).summary.unlink()
    printed = run("sweep", f"{name}.yaml", f"--out={name}", "--dry_run")
    assert "Skipping 1 already finished" in printed
    run(*shlex.split(printed.splitlines()[-1])[1:])
    assert measured(trial) == pytest.approx(before, rel=1e-3, abs=1e-4)
    run("report", *Path(name).glob("seed=*"), "--out=today")
    assert set(table("today")["seeds"].dropna()) == {2}


def test_scores_that_were_made_with_tf32_stay_marked_when_the_run_is_extended(run):
    file = Path("runs/cnn-scores/summary.json")
    file.write_text(json.dumps(summary(file.parent) | {"hardware": "1 × GPU, precision 32-true"}))
    run("evaluate", f"--run_dir={file.parent}", "--resume", "--evaluation.explainers+=edges")
    assert table(file.parent)["precision"].str.contains("tf32").all()


def scored_ids(folder):
    return {name.replace("new-", "") for name in pd.read_csv(f"{folder}/predictions.csv")["id"]}


def test_a_run_is_refused_once_its_images_are_renamed_and_its_later_stage_is_not(run, refused):
    run("fit", "--config=ea.yaml", "--run_dir=runs/later")
    for image in [*Path("images").rglob("*.png"), *Path("masks").rglob("*.png")]:
        image.rename(image.with_name(f"new-{image.name}"))
    assert "train it again" in refused("test", "--ckpt_path=runs/ia", "--data.root=images")
    printed = run("test", "--ckpt_path=runs/later", "--run_dir=again")
    assert scored_ids("again") == scored_ids("runs/ea"), printed
    assert summary("again")["data"]["overlap"]["test"]
    rows = ["--evaluation.explainers=[edges]", "--evaluation.images=null"]
    run(
        "evaluate",
        "--config=cnn-scores.yaml",
        "--evaluation.classifier=runs/later",
        *rows,
        "--run_dir=scores",
    )
    assert scored_ids("scores") == scored_ids("runs/ea")


def test_a_run_that_carved_copies_apart_is_resumed_and_not_tested_on_them(run):
    carved = scored_ids("runs/vit")
    leak, trained = (
        min(carved),
        min(Path("images/cat").iterdir(), key=lambda p: f"cat/{p.name}" in carved),
    )
    Path("images", leak).write_bytes(trained.read_bytes())
    assert "Resuming at step" in run(
        "fit", "--run_dir=killed/vit", "--resume", "--data.root=images"
    )
    assert scored_ids("killed/vit") == carved - {leak}
    for checkpoint in ("runs/vit", "killed/vit"):
        run(
            "test",
            f"--ckpt_path={checkpoint}",
            "--data.root=images",
            f"--run_dir=again/{checkpoint}",
        )
        assert scored_ids(f"again/{checkpoint}") == carved - {leak}


def test_a_config_that_names_a_dataset_by_its_old_module_still_opens(run):
    assert "lightning_xai.data.folder.Folder" in Path("runs/pa-test/config.yaml").read_text()
    args = ["--data.root=images", "--ckpt_path=runs/pa", "--model.threshold=0.5", "--run_dir=again"]
    run("test", "--config=runs/pa-test/config.yaml", *args)
    assert measured("again") == pytest.approx(measured("runs/pa-test"), abs=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "Cars",
        "CIFAR10",
        "COCO",
        "Counting",
        "CUB",
        "Folder",
        "Grid",
        "ImageNet",
        "Imagenette",
        "Pets",
        "Synthetic",
    ],
)
def test_every_dataset_is_found_under_the_module_that_held_it(name):
    data = {"class_path": f"lightning_xai.data.{name.lower()}.{name}"}
    Path("old.yaml").write_text(json.dumps({"data": data | {"init_args": {"source": data}}}))
    read = json.loads(with_configs_read(["--config", "old.yaml"])[1])["data"]
    for found in (read, read["init_args"]["source"]):
        assert pkgutil.resolve_name(found["class_path"]).__name__ == name
