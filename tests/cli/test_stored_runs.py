"""A run folder that was edited to name code, or places outside itself."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from lightning_xai.cli.main import main
from tests.cli.forks import alone, needs_fork
from tests.cli.shorthand import BRIEF, SMALL, summary
from tests.cli.test_bad_input import LAUGHS

MARKER = """
from pathlib import Path
from lightning.pytorch import Callback
from lightning_xai.data import Synthetic
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import Passes

Path("imported").touch()
class Data(Synthetic): pass
class Maps(Saliency): pass
class Score(Passes): pass
class Hook(Callback): pass
"""
GRID, DATA = "lightning_xai.data.Grid", {"class_path": "marker.Data"}
TINY = ["--config=classifier.yaml", "--model.architecture=test_resnet", *BRIEF]
TEST = ["test", "--ckpt_path=fit"]
FIT = ["fit", "--run_dir=fit", "--resume"]
EVALUATE = ["evaluate", "--run_dir=scores", "--resume"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    plan = ["--evaluation.metrics=[passes]", "--evaluation.explainers=[saliency]"]
    plan += [f"--evaluation.classifier={folder / 'fit'}", "--evaluation.images=2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())
        assert main(["fit", *TINY, f"--run_dir={folder / 'fit'}"]) == 0
        data = ["--data=Synthetic", *SMALL]
        assert main(["evaluate", *data, *plan, f"--run_dir={folder / 'scores'}"]) == 0
    return folder


@pytest.fixture(autouse=True)
def _runs_beside_a_marker(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    (tmp_path / "marker.py").write_text(MARKER)
    (tmp_path / "source.yaml").write_text(yaml.safe_dump(DATA))
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("marker", None)


def edit(folder, key, value):
    path = Path(folder, "config.yaml")
    inner = config = yaml.safe_load(path.read_text())
    *groups, name = key.split("/")
    for group in groups:
        inner = inner[group]
    inner[name] = value
    path.write_text(yaml.safe_dump(config))


def grid(source):
    return {"class_path": GRID, "init_args": {"source": source}}


def wandb(**options):
    return {"class_path": "lightning.pytorch.loggers.WandbLogger", "init_args": options}


@pytest.mark.parametrize(
    ("args", "key", "value"),
    [
        (TEST, "data", DATA),
        (TEST, "data", grid("marker.Data")),
        (["validate", "--run_dir=fit"], "data", grid(json.dumps(DATA))),
        (["predict", "--ckpt_path=fit/checkpoints/last.ckpt"], "data", grid(DATA)),
        (TEST, "data", {"class_path": GRID, "dict_kwargs": {"source": "marker.Data"}}),
        (TEST, "data", {"class_path": GRID, "init_args": {"source.class_path": "marker.Data"}}),
        (TEST, "model/class_path", "marker.Data"),
        (FIT, "imports", ["marker"]),
        (FIT, "trainer/callbacks", ["marker.Hook"]),
        (FIT, "trainer/logger", "marker.Hook"),
        (FIT, "trainer/plugins", [{"class_path": "marker.Hook"}]),
        (EVALUATE, "data", grid("marker.Data")),
        (EVALUATE, "evaluation/explainers", ["var:marker.Maps"]),
        (EVALUATE, "evaluation/metrics", [{"class_path": "marker.Score"}]),
    ],
)
def test_a_class_that_a_run_names_is_refused_with_the_remedy(args, key, value, refused):
    edit("scores" if args is EVALUATE else "fit", key, value)
    assert "--imports marker" in refused(*args)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("args", "key", "value"),
    [
        (TEST, "model/init_args/architecture_options", {"a": json.dumps(DATA), "b": DATA}),
        (FIT, "trainer/strategy", json.dumps(DATA)),
        (FIT, "trainer.callbacks", ["marker.Hook"]),
        (TEST, "data", "source.yaml"),
        (TEST, "data", grid("source.yaml")),
        (FIT, "config", "source.yaml"),
        (EVALUATE, "model", DATA),
        (EVALUATE, "evaluation/classifier_options", {"mean": DATA}),
    ],
)
def test_a_class_in_a_setting_that_takes_other_values_is_not_imported(args, key, value):
    edit("scores" if args is EVALUATE else "fit", key, value)
    assert main(args) in (0, 2)
    assert not Path("imported").exists()


def test_the_name_of_a_folder_vouches_for_nothing(refused):
    edit("fit", "data", DATA)
    Path("fit").rename("marker.Data")
    assert "--imports marker" in refused("test", "--ckpt_path", "marker.Data")
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer/callbacks", [{"class_path": "ModelCheckpoint", "init_args": {"dirpath": "out"}}]),
        ("trainer/logger", {"class_path": "CSVLogger", "init_args": {"save_dir": "out"}}),
        ("trainer/logger", wandb(save_dir="out")),
        ("trainer/logger", json.dumps(wandb(entity="theirs"))),
        ("trainer/profiler", {"class_path": "SimpleProfiler", "init_args": {"dirpath": "out"}}),
        ("evaluation/explainers", ["source.yaml"]),
    ],
)
def test_a_run_cannot_write_elsewhere_or_start_another(key, value, refused):
    edit("scores", key, value)
    assert "--config" in refused(*EVALUATE)
    assert not Path("out").exists()


def test_a_run_is_not_resumed_through_a_link(refused):
    Path("fit/checkpoints").rename("mine")
    Path("fit/checkpoints").symlink_to(Path("mine").resolve())
    assert "a link" in refused(*FIT, "--trainer.max_epochs=2")


def test_a_run_downloads_nothing_to_a_place_of_its_choice(refused, monkeypatch):
    monkeypatch.setattr("lightning_xai.data.disk.download", pytest.fail)
    edit("fit", "data", grid({"class_path": "Pets", "init_args": {"root": "out"}}))
    assert "--data.download true" in refused(*TEST)


def test_interpolation_stays_text(refused, monkeypatch):
    monkeypatch.setenv("PLACE", "secret")
    edit("fit", "data", {"class_path": "Folder", "init_args": {"root": "${oc.env:PLACE}"}})
    assert "${oc.env:PLACE}" in refused(*TEST)


@pytest.mark.parametrize("args", [TEST, FIT, EVALUATE, ["report", "fit", "--out=page"]])
def test_a_runs_config_has_the_limits_of_any_other(args, refused):
    for folder in ("fit", "scores"):
        with Path(folder, "config.yaml").open("a") as stream:
            stream.write(LAUGHS)
    assert "config.yaml" in refused(*args)


@needs_fork
def test_the_process_of_an_earlier_stage_inherits_the_guard(monkeypatch):
    def fit(args, *_):
        stage = Path(args[args.index("--config") + 1])
        stage.write_text(json.dumps(json.loads(stage.read_text()) | {"data": DATA}))
        raise SystemExit(alone(*args))

    monkeypatch.setattr("lightning_xai.experiments.stages._fit", fit)
    assert main([*EVALUATE, "--evaluation.explainers+=ia.yaml"]) == 2
    assert not Path("imported").exists()


def test_own_classes_work_once_they_are_named(run):
    edit("fit", "data/class_path", "marker.Data")
    run(*TEST, "--imports=marker", "--run_dir=tested")
    assert summary("tested")["metrics"]["test/loss"] == summary("fit")["metrics"]["test/loss"]
    del sys.modules["marker"]
    edit("scores", "trainer/callbacks", [{"class_path": "LearningRateMonitor"}])
    run(*EVALUATE, "--evaluation.explainers+=marker.Maps", "--trainer.profiler=PassThroughProfiler")
    assert any("/Maps/" in name for name in summary("scores")["metrics"])


def test_a_config_that_is_named_is_trusted_even_after_a_guarded_command(run, refused):
    edit("fit", "trainer/callbacks", ["marker.Hook"])
    refused(*FIT)
    run("test", "--config=fit/config.yaml")
    assert Path("imported").exists()
