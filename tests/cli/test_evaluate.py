import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import yaml

from lightning_xai.cli.main import main
from tests.cli.shorthand import COMMAND, ONE_SLURM_TASK, SMALL, contents, summary
from tests.data.layouts import write_all
from tests.data.test_copies import write_scenes
from tests.evaluation.plugins import CALLS

pytestmark = pytest.mark.usefixtures("stages_in_process")

CONTROLS = ("random", "centre", "edges")
PLUGINS = "tests.evaluation.plugins"
STAGES = ["--earlier_stage.trainer.max_epochs=1"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "classifier"
    with mock.patch.dict(os.environ):
        args = ["--config=classifier.yaml", *SMALL, "--trainer.max_epochs=1", f"--run_dir={folder}"]
        assert main(["fit", *args]) == 0
    return folder


@pytest.fixture
def small(classifier):
    plan = {
        "classifier": str(classifier),
        "explainers": ["gradcam"],
        "metrics": ["region_attribution"],
        "images": 3,
    }
    return [
        "evaluate",
        "--config=evaluate.yaml",
        *SMALL,
        "--config",
        json.dumps({"evaluation": plan}),
    ]


def scores(folder):
    return pd.read_parquet(Path(folder) / "scores.parquet")


def protocol(folder):
    return json.loads((Path(folder) / "protocol.json").read_text())


def test_one_config_trains_its_stages_and_ends_by_naming_the_report(run):
    args = ["--config=ea.yaml", *SMALL, *STAGES, "--trainer.max_epochs=1"]
    plan = {"classifier": "classifier.yaml", "metrics": ["deletion"]}
    args += ["--config", json.dumps({"evaluation": plan})]
    brief = ["--evaluation.images=2", "--evaluation.explainers=[gradcam, ia.yaml]"]
    printed = run("evaluate", *args, *brief)
    folder = Path("runs/evaluate-synthetic-seed0")
    assert printed.splitlines()[-1].endswith(str(folder / "report.html"))
    assert list(protocol(folder)["explainers"]) == ["ea", "gradcam", "ia", *CONTROLS]
    means = scores(folder).groupby(["explainer", "metric"]).value.mean()
    assert summary(folder)["metrics"]["test/ia/deletion"] == pytest.approx(means["ia", "deletion"])
    assert "already finished" in run("fit", *args, "--resume"), "fit still takes this config"
    assert len(list(Path("runs").glob("*/summary.json"))) == 4

    assert "Training it" not in run("evaluate", f"--config={folder}/config.yaml", "--run_dir=again")
    pd.testing.assert_frame_equal(scores(folder), scores("again"))


def test_a_training_config_is_enough_and_its_seeds_pool(run):
    for seed in (0, 1):
        args = [
            "--config=classifier.yaml",
            *SMALL,
            "--trainer.max_epochs=1",
            "--evaluation.images=2",
        ]
        run("evaluate", *args, f"--seed_everything={seed}", f"--run_dir=seeds/{seed}")
    first, second = protocol("seeds/0"), protocol("seeds/1")
    assert list(first["explainers"]) == ["fusedcam", *CONTROLS]
    assert "region_attribution" in first["metrics"]
    assert first["classifier"]["weights"] != second["classifier"]["weights"]
    assert first["classifier"]["recipe"] == second["classifier"]["recipe"]
    assert first["data"] == second["data"]
    assert second["explainers"]["random"]["settings"]["seed"] == 1


def test_own_classes_plug_in_and_resume_adds_only_what_is_new(run, small):
    own = {"class_path": f"{PLUGINS}.Channel", "init_args": {"power": 2}, "name": "=<mine>&"}
    rows = [own, f"var:{PLUGINS}.Channel,power=3", {"Flat": f"{PLUGINS}.Constant,value=1"}]
    plan = [f"--evaluation.explainers={json.dumps(rows)}", "--evaluation.metrics=[deletion]"]
    run(*small, *plan, "--run_dir=a")
    before = scores("a")
    assert set(before.explainer) == {"=<mine>&", "var:Channel,power=3", "Flat", *CONTROLS}
    CALLS.clear()
    added = [f"--evaluation.metrics+={PLUGINS}.Mass,factor=2", "--evaluation.explainers+=ixg"]
    run("evaluate", "--run_dir=a", "--resume", *added)
    assert CALLS == [("mass", 2)] * 3 * 7
    assert len(scores("a").merge(before)) == len(before)
    assert "ixg" in yaml.safe_load(Path("a/config.yaml").read_text())["evaluation"]["explainers"]
    assert "\n'=<mine>&,deletion" in Path("a/score_curves.csv").read_text("utf-8")
    assert "=&lt;mine&gt;&amp;" in Path("a/report.html").read_text()


@pytest.mark.parametrize("place", [["--run_dir=a"], []])
def test_a_resumed_run_keeps_the_defaults_that_it_began_with(run, refused, small, place):
    open_ = ["--config", json.dumps({"evaluation": {"explainers": [], "metrics": []}})]
    run(*small, *place, "--evaluation.metrics=[deletion]")
    (folder,) = (file.parent for file in Path().rglob("protocol.json"))
    before = scores(folder)
    run(*small, *open_, *place, "--resume")
    pd.testing.assert_frame_equal(scores(folder), before)

    run(*small, *place, "--resume", "--evaluation.explainers=[{ig: 'ig,steps=2'}]")
    assert "this config names none" in refused(*small, *open_, *place, "--resume")

    run(*small, *open_, "--run_dir=new")
    assert {*protocol("new")["explainers"]} == {"fusedcam", *CONTROLS}
    defaults = {"insertion", "insertion_minus_deletion", "infidelity", "seconds"}
    assert {*protocol("new")["metrics"]} == {"region_attribution", *defaults}


def test_resume_finds_its_run_and_refuses_another_subject(run, refused, small, classifier):
    run(*small)
    run(*small, "--resume", "--evaluation.images=4")
    (folder,) = Path("runs").iterdir()
    assert summary(folder)["metrics"]["test/images"] == 4
    before = contents(folder)
    assert "already in use" in refused(*small, f"--run_dir={folder}")
    for change in ("--evaluation.targets=label", "--data.shortcut=true", "--seed_everything=1"):
        assert "start a new run" in refused(*small, f"--run_dir={folder}", "--resume", change)
    assert contents(folder) == before
    shutil.copytree(classifier, "training")
    assert "not a run of evaluate" in refused(*small, "--run_dir=training", "--resume")


def test_images_off_centre_are_scored_by_the_model_of_the_plain_ones(run, refused, small):
    run(*small, "--run_dir=plain")
    run(*small, "--evaluation.off_centre=0.4", "--run_dir=moved")
    assert protocol("moved")["classifier"] == protocol("plain")["classifier"]
    name = "test/centre/region_attribution"
    assert summary("moved")["metrics"][name] != summary("plain")["metrics"][name]
    saved = "--evaluation.explainers=[saved:plain]"
    assert "would not move" in refused(*small, "--evaluation.off_centre=0.4", saved)


def test_var_contrasts_the_objects_of_a_grid(run, small):
    run(*small, "--evaluation.grid.side=2", "--evaluation.explainers=[var:ixg]", "--run_dir=a")
    assert protocol("a")["explainers"]["var:ixg"]["settings"]["classes"] == "given"
    assert summary("a")["metrics"]["test/centre/region_attribution"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--evaluation.explainers=[gradcm]", "Did you mean 'gradcam'"),
        ("--evaluation.explainers=[rollout]", "vision transformer"),
        ("--evaluation.explainers=[ixg, ixg]", "Two of the explainers"),
        ("--evaluation.explainers=[classifier.yaml]", "makes no maps"),
        ("--evaluation.explainers=[ig, steps=3]", "in quotes"),
        ("--evaluation.explainers=[{a: 1, b: 2}]", "Cannot read the entry"),
        ("--evaluation.metrics=[deleton]", "Did you mean 'deletion'"),
        ("--evaluation.metrics+=deletion,point=3", "Did you mean 'points'"),
        ("--evaluation.metrics+=deletion,points=many", "cannot take"),
        ("--evaluation.metrics+=pathlib.Path", "not a subclass of Metric"),
        ("--evaluation.grid.sides=2", "Did you mean 'side'"),
        ("--evaluation.classifier=null", "Nothing names the model"),
        ("--config=data/folder.yaml", "root"),
        ("--ckpt_path=x.ckpt", "evaluation.classifier"),
    ],
)
def test_bad_input_is_refused_before_a_stage_is_trained(option, message, refused):
    assert message in refused("evaluate", "--config=evaluate.yaml", *SMALL, option)
    assert not list(Path().glob("runs/*"))


def test_masks_and_classes_are_checked_at_the_start(refused, small, tmp_path):
    data = ["--config=data/folder.yaml", f"--data.root={write_all(tmp_path) / 'my-images'}"]
    assert "class" in refused(*small, *data, "--evaluation.metrics=[deletion]")
    data = ["--config=data/cifar10.yaml", f"--data.root={tmp_path}", "--data.download=false"]
    assert "region_attribution needs masks" in refused(*small, *data)
    assert not list(Path().glob("runs/*"))


def test_a_folder_without_splits_is_scored_whole_unless_its_run_held_out_a_share(run, classifier):
    root = write_scenes(Path("photos"), 2, classes="abcdefgh")
    plan = {"classifier": str(classifier), "explainers": ["gradcam"], "metrics": ["passes"]}
    plan["classifier_options"] = {"class_names": list("abcdefgh")}
    config = {
        "evaluation": plan,
        "data": {"class_path": "Folder", "init_args": {"root": str(root)}},
    }
    args = ["evaluate", "--trainer.accelerator=cpu", "--config", json.dumps(config)]
    run(*args, "--run_dir=whole")
    run(*args, "--run_dir=share", "--data.test_fraction=0.1")
    for folder, count in (("whole", 16), ("share", 2)):
        for given in (args, ["evaluate"]):
            run(*given, f"--run_dir={folder}", "--resume")
            assert protocol(folder)["data"]["images"] == count


def test_a_killed_run_resumed_on_two_processes_gives_the_scores_of_an_unbroken_one(run, small):
    args = [*small, "--evaluation.images=15", "--evaluation.metrics+=deletion,points=5"]
    args.append("--evaluation.explainers+=rise,masks=64")
    run(*args, "--run_dir=whole")
    with subprocess.Popen([*COMMAND, *args, "--run_dir=killed"], stdout=subprocess.DEVNULL) as job:
        while job.poll() is None and not list(Path().glob("killed/images/*.safetensors")):
            time.sleep(0.005)
        job.kill()
    assert not Path("killed/summary.json").exists()
    resume = ["evaluate", "--run_dir=killed", "--resume", "--trainer.devices=2"]
    # It goes on as SLURM's only task, and prints to a pipe as Windows does.
    variables = os.environ | ONE_SLURM_TASK | {"PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output([*COMMAND, *resume], env=variables, timeout=600)
    assert summary("killed")["hardware"].startswith("2 × ")
    assert b"deletion,points=5 v" in printed
    pd.testing.assert_frame_equal(scores("whole"), scores("killed"), check_exact=True)
    assert summary("whole")["metrics"] == summary("killed")["metrics"]
