"""No result is reused, resumed or pooled once one of its inputs has changed; none is lost."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lightning_xai.cli import sweep as sweep_command
from lightning_xai.cli.main import main
from lightning_xai.evaluation.comparison import Comparison
from lightning_xai.experiments.sweeps.running import trial_arguments
from lightning_xai.results import Run
from tests.cli.forks import commands, needs_fork, on_two_ranks, torchrun
from tests.cli.own_study import edit, picture
from tests.cli.shorthand import contents

pytestmark = pytest.mark.usefixtures("study", "stages_in_process")
SCORES = ["evaluate", "--config=scores.yaml"]
BRIGHTNESS = "--evaluation.explainers=[users_code.Brightness]"


def replace_an_image():
    picture(99).save("images/ant/3.png")


def scores(folder, explainer):
    table = pd.read_parquet(Path(folder, "scores.parquet"))
    return table[table.explainer == explainer].value.tolist()


def seeds(*folders):
    assert main(["report", *map(str, folders), "--out=report"]) == 0
    table = pd.read_csv("report/table.csv")
    return table[~table.control].groupby(["table", "method"]).seeds.max().tolist()


@pytest.fixture
def scored(monkeypatch):
    """The explainers that were run, once for each image."""
    names, score = [], Comparison._score

    def counted(self, model, batches, missing, records):
        names.extend(name for _ in records for name in missing)
        return score(self, model, batches, missing, records)

    monkeypatch.setattr(Comparison, "_score", counted)
    return names


@pytest.fixture
def sweep(run, monkeypatch):
    """Run a sweep of one trial in this process, and return what it printed."""

    def run_trials(trials, out, _):
        for trial in trials:
            assert main(trial_arguments(trial, out)) == 0

    def call(*command):
        words = ["lightning_xai", *command, "${args}"]
        file = {"method": "grid", "command": words, "parameters": {"seed_everything": {"value": 0}}}
        Path("sweep.yaml").write_text(json.dumps(file))
        return run("sweep", "sweep.yaml", "--out=out")

    monkeypatch.setattr(sweep_command, "run_trials", run_trials)
    return call


def test_a_stage_is_reused_after_a_move_and_trained_again_after_an_image_is_replaced(run):
    run("fit", "--config=net.yaml")
    shutil.move("images", "photos")
    assert "Reusing" in run("fit", "--config=later.yaml", "--data.root=photos")
    shutil.move("photos", "images")
    replace_an_image()
    assert "Reusing" not in run("fit", "--config=later.yaml")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (replace_an_image, "other images"),
        (lambda: edit("users_code.py", "POWER = 1", "POWER = 2"), "its code"),
    ],
)
def test_fit_does_not_resume_once_an_input_has_changed(change, cause, run, refused):
    run("fit", "--config=mine.yaml", "--run_dir=runs/a")
    before = contents("runs/a")
    change()
    again = ["fit", "--config=mine.yaml", "--resume"]
    assert cause in refused(*again, "--run_dir=runs/a", "--trainer.max_epochs=2")
    assert "starting from the beginning" in run(*again)
    assert contents("runs/a") == before


def test_runs_are_pooled_only_on_the_same_images_and_code(run):
    for seed, change in enumerate([str, str, replace_an_image]):
        change()
        run("fit", "--config=mine.yaml", f"--seed_everything={seed}", f"--run_dir=runs/{seed}")
    edit("users_code.py", "POWER = 1", "POWER = 2")
    run("fit", "--config=mine.yaml", "--seed_everything=3", "--run_dir=runs/3")
    assert sorted(seeds("runs")) == [1, 1, 2]


@needs_fork
def test_runs_on_one_and_two_devices_are_neither_pooled_nor_one_stage(run):
    two = ["fit", "--config=net.yaml", "--trainer.devices=2", "--run_dir=runs/two"]
    assert on_two_ranks(torchrun, commands, [two]) == [0, 0]
    assert "Reusing" not in run("fit", "--config=later.yaml")
    run("fit", "--config=net.yaml", "--seed_everything=1", "--run_dir=runs/one")
    assert seeds("runs/one", "runs/two") == [1, 1]


def test_an_edited_explainer_is_scored_again_and_both_versions_are_reported(run, scored):
    run(*SCORES, BRIGHTNESS, "--run_dir=a")
    shutil.copytree("a", "b")
    edit("users_code.py", "POWER = 1", "POWER = 4")
    run(*SCORES, BRIGHTNESS, "--run_dir=fresh")
    scored.clear()
    run(*SCORES, BRIGHTNESS, "--run_dir=b", "--resume")
    (name,) = set(scored)
    assert scores("b", name) == scores("fresh", name) != scores("a", name)
    assert seeds("a", "b") == [1, 1]


def test_corrected_class_names_do_not_keep_the_wrong_targets_scores(run, refused):
    Path("names.txt").write_text("bee\nant\n")
    options = json.dumps({"architecture": "test_resnet", "class_names": "names.txt"})
    line = [*SCORES, f"--evaluation.classifier_options={options}", "--evaluation.targets=label"]
    run(*line, "--run_dir=runs/a")
    Path("names.txt").write_text("ant\nbee\n")
    assert "class names have changed" in refused(*line, "--run_dir=runs/a", "--resume")
    assert "Nothing to resume" in run(*line, "--resume")


def test_a_refused_or_stopped_resume_leaves_the_finished_run_whole(run, refused, monkeypatch):
    def tables():
        return {k: v for k, v in contents("a").items() if k.parent.name != "images"}

    run(*SCORES, "--run_dir=a")
    before, more = tables(), [*SCORES, "--run_dir=a", "--resume", "--evaluation.explainers+=ixg"]
    with monkeypatch.context() as patch:
        patch.setattr(Run, "write_protocol", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            main(more)
    assert tables() == before
    for file in Path("images").glob("*/*.png"):
        shutil.copy(file.with_stem("0"), Path("masks", *file.parts[1:]))
    refused(*more)
    assert tables() == before
    run("report", "a", "--out=report")


def test_a_resume_drops_no_scored_image_unasked(run, refused):
    run(*SCORES, "--run_dir=a")
    before = contents("a")
    Path("images", min(Run(Path("a")).scored_images())).unlink()
    assert "no longer in the test split" in refused(*SCORES, "--run_dir=a", "--resume")
    assert contents("a") == before
    run(*SCORES, "--run_dir=a", "--resume", "--evaluation.images=2")
    assert len(Run(Path("a")).scored_images()) == 2


def test_the_sizes_of_the_splits_and_the_reason_for_no_reuse_are_printed(run, refused):
    printed = run("fit", "--config=net.yaml", "--run_dir=runs/a")
    assert "14 train, 2 val (held out at random), 4 test (held out at random)" in printed
    replace_an_image()
    assert "a was started with other images" in refused("test", "--config=net.yaml")


def test_a_sweep_makes_a_new_trial_for_other_images_and_finds_the_old_one_again(sweep):
    sweep("fit", "--config=net.yaml")
    original = Path("images/ant/3.png").read_bytes()
    replace_an_image()
    assert "Skipping" not in sweep("fit", "--config=net.yaml")
    Path("images/ant/3.png").write_bytes(original)
    assert "Skipping 1" in sweep("fit", "--config=net.yaml")
    assert len(list(Path("out").glob("[0-9a-f]" * 8 + "*/summary.json"))) == 2


def test_a_sweep_notices_a_change_in_an_earlier_stages_config(sweep):
    sweep("fit", "--config=later.yaml")
    assert "Skipping 1" in sweep("fit", "--config=later.yaml")
    edit("net.yaml", "stem_width: 8", "stem_width: 16")
    sweep("fit", "--config=later.yaml")
    assert len(list(Path("out").glob("classification-*"))) == 2
    assert len(list(Path("out").glob("[0-9a-f]" * 8 + "*/summary.json"))) == 2


def test_an_explainer_that_is_added_to_a_sweep_is_the_only_one_computed(sweep, scored):
    sweep(*SCORES)
    scored.clear()
    edit("scores.yaml", "- gradcam", "- gradcam\n  - ixg")
    sweep(*SCORES)
    assert set(scored) == {"ixg"}
    assert {"gradcam", "ixg"} <= set(pd.read_csv("out/table.csv").method)
