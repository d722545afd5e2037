"""Training on planted marks from the command line, and then against an audit of them."""

import json
import shutil
from pathlib import Path

import torch
import yaml

import lightning_xai as lx
from lightning_xai.data import Mark, Planted, Synthetic
from lightning_xai.results import Run
from lightning_xai.results.spec import RunSpec, settings_by_content
from tests.methods.test_mitigation import write_audit

SMALL = ["--data.source.image_size=32", "--data.source.limit=8", "--data.source.batch_size=4"]
FIRST = ["--config=classifier.yaml", "--config=data/planted.yaml", *SMALL, "--trainer.max_epochs=1"]


def test_a_mitigation_that_is_stopped_and_resumed_ends_as_a_whole_one(run):
    run("fit", *FIRST, "--trainer.accelerator=cpu", "--run_dir=first")
    write_audit(Path("audit"))
    recipe = ["--config=first/config.yaml", "--config=mitigate.yaml", "--model.start_from=first"]
    recipe += ["--model.schedule=constant"]
    run("fit", *recipe, "--run_dir=whole", "--trainer.max_epochs=2")
    run("fit", *recipe, "--run_dir=parts", "--trainer.max_epochs=1")
    shutil.rmtree("first")
    run("fit", "--run_dir=parts", "--resume", "--trainer.max_epochs=2")
    shutil.rmtree("audit")
    whole, parts = (lx.load_classifier(Run(Path(name)).last) for name in ("whole", "parts"))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert "model.mitigate_share" in RunSpec.read(Run(Path("whole"))).defaults
    run("test", "--run_dir=whole")


def test_an_audit_counts_by_its_content_and_not_its_place():
    def settings(name, red):
        folder = str(write_audit(Path(name), red=red))
        return settings_by_content({"model": {"init_args": {"mitigate": folder}}})

    assert settings("a", 255) == settings("b", 255) != settings("a", 200)


def test_an_evaluation_from_python_stores_a_config_that_makes_the_same_marks(run):
    run("fit", *FIRST, "--trainer.accelerator=cpu", "--run_dir=first")
    marks = [Mark("square", list(range(8)), size=(0.2, 0.3), place=(0, 1))]
    data = Planted(Synthetic(limit=4), marks, regions="marks")
    options = {"explainers": ["gradcam"], "metrics": ["pointing_game"], "accelerator": "cpu"}
    lx.evaluate("first", data, out="python", **options)
    run("evaluate", "--config=python/config.yaml", "--run_dir=command")
    ours, theirs = (json.loads(Path(n, "start.json").read_text()) for n in ("python", "command"))
    assert ours["spec"]["data"] == theirs["spec"]["data"]
    stored = yaml.safe_load(Path("python/config.yaml").read_text())["data"]["init_args"]
    assert stored["source"]["init_args"]["image_size"] == 32
