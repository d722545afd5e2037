"""``lx.evaluate`` gives what the command gives, and leaves its caller as it was."""

import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_xai as lx
from lightning_xai.cli.main import main
from lightning_xai.core import Explainer
from lightning_xai.data import Folder, Grid, Synthetic
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import Deletion
from lightning_xai.models.loading import sources
from tests.cli.conftest import _own_folder_and_environment, refused, run  # noqa: F401
from tests.cli.forks import needs_fork, on_two_ranks, torchrun
from tests.cli.shorthand import SMALL, contents, summary
from tests.data.test_copies import ids, write_scenes

QUICK = {"explainers": ["ixg"], "metrics": ["deletion,points=3"], "progress": False}
SIZE = 16


def small_model(seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    plain = {"mean": [0.5] * 3, "std": [0.25] * 3, "image_size": SIZE}
    return lx.load_classifier(nn.Sequential(*layers), class_names=["ant", "bee"], **plain)


def tensors(count=6):
    images = torch.rand(count, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(1))
    return TensorDataset(images, torch.arange(count) % 2)


def scores(folder):
    return untimed(pd.read_parquet(Path(folder, "scores.parquet")))


def untimed(table):
    return table.assign(value=table["value"].mask(table["metric"] == "seconds"))


def untimed_summary(folder):
    means = {k: v for k, v in summary(folder)["metrics"].items() if not k.endswith("/seconds")}
    return summary(folder) | {"seconds": 0, "metrics": means}


def files(folder):
    return sorted(str(path.relative_to(folder)) for path in contents(folder))


class Counted(Explainer):
    """The image's own brightness. It notes each image, and can fail at one."""

    seen = []  # noqa: RUF012
    fails_at = None

    def attribute(self, model, images, targets):
        type(self).seen += [float(image.sum()) for image in images]
        if self.fails_at is not None and len(self.seen) > self.fails_at:
            raise KeyboardInterrupt
        return images.mean(1, keepdim=True).expand(-1, targets.shape[1], -1, -1)


class Noise(Explainer):
    """Draws from the global generator."""

    def attribute(self, model, images, targets):
        return torch.rand(*targets.shape, 4, 4)


@pytest.fixture
def model():
    return small_model()


@pytest.fixture
def photos():
    generator = np.random.default_rng(0)
    for at in range(8):
        path = Path("photos", ("ant", "bee")[at % 2], f"{at}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 256, (24, 20, 3), np.uint8)).save(path)
    return "photos"


@pytest.fixture
def weights():
    """A folder as timm publishes them, which both the command and Python can name."""
    network = timm.create_model("test_resnet", num_classes=2)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "label_names": ["ant", "bee"]}
    Path("net").mkdir()
    timm.models.save_for_hf(network, "net", safe_serialization=True)
    return "net"


def test_the_table_holds_the_means_of_scores_that_the_metric_gives_by_itself(model):
    images, labels = tensors().tensors
    results = lx.evaluate(model, tensors(), {"mine": Saliency()}, {"drop": Deletion(points=3)})
    maps = Saliency()(model, images)
    expected = Deletion(points=3).scores(model, images, maps).values[:, 0]
    found = results.scores.query("explainer == 'mine'").sort_values("id")
    assert found.value.tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    assert list(results.table.index) == ["mine", "random", "centre", "edges"]
    assert results.table.loc["mine", "drop"] == pytest.approx(float(expected.mean()), abs=1e-5)
    loader = DataLoader(TensorDataset(images, labels), batch_size=4, shuffle=True)
    again = lx.evaluate(model, loader, {"mine": "saliency"}, {"drop": "deletion,points=3"})
    pd.testing.assert_frame_equal(again.scores, results.scores)


def test_python_and_the_command_write_the_same_run_and_continue_each_others(run, photos, weights):  # noqa: F811
    lx.evaluate(weights, photos, out="python", progress=False, accelerator="cpu")
    data = ["--data=Folder", f"--data.root={photos}", "--trainer.accelerator=cpu"]
    run("evaluate", *data, f"--evaluation.classifier={weights}", "--run_dir=command")
    pd.testing.assert_frame_equal(scores("python"), scores("command"), check_exact=True)
    assert files("python") == files("command")
    assert untimed_summary("python") == untimed_summary("command")
    assert summary("python")["metrics"]["test/images"] == 8, "a folder without splits is whole"
    for name in ("start.json", "protocol.json"):
        ours, theirs = (json.loads(Path(run, name).read_text()) for run in ("python", "command"))
        assert sorted(ours.get("spec", {}).pop("defaults", [])) == sorted(
            theirs.get("spec", {}).pop("defaults", [])
        )
        assert ours == theirs
    configs = [yaml.safe_load(Path(f, "config.yaml").read_text()) for f in ("python", "command")]
    for key in ("seed_everything", "data", "evaluation", "speed"):
        assert configs[0][key] == configs[1][key]

    run("evaluate", "--run_dir=python", "--resume", "--evaluation.explainers+=ixg")
    results = lx.evaluate(weights, photos, ["fusedcam", "ixg"], out="command", progress=False)
    pd.testing.assert_frame_equal(scores("python"), untimed(results.scores), check_exact=True)


def test_a_run_of_fit_is_scored_on_its_own_test_images(run):  # noqa: F811
    run("fit", "--config=classifier.yaml", *SMALL, "--trainer.max_epochs=1", "--run_dir=trained")
    grids = Grid(Synthetic(limit=16), count=2)
    lx.evaluate("trained", grids, "gradcam", out="python", progress=False)
    assert "region_attribution" in set(scores("python").metric)
    run("evaluate", "--config=python/config.yaml", "--run_dir=again")
    pd.testing.assert_frame_equal(scores("python"), scores("again"), check_exact=True)


@pytest.mark.parametrize("given", [str, lambda root: Folder(root=root)], ids=["path", "module"])
def test_a_folder_without_splits_is_whole_unless_the_model_was_trained_on_it(given, run):  # noqa: F811
    model = lx.load_classifier(small_model(), class_names=["a", "b"])
    write_scenes(Path("scenes"), 10)
    every = {path.relative_to("scenes").as_posix() for path in Path("scenes").rglob("*.png")}
    assert set(lx.evaluate(model, given("scenes"), **QUICK).scores.id) == every
    tuning = lx.evaluate(model, given("scenes"), split="val", **QUICK)
    assert set(tuning.scores.id) == set(ids(Folder(root="scenes"), "val"))

    data = ["--data=Folder", "--data.root=scenes", "--data.image_size=32", "--data.batch_size=8"]
    network = ["--model=Classification", "--model.architecture=test_resnet"]
    run("fit", *network, *data, "--trainer.max_epochs=1", "--run_dir=trained")
    tested = set(pd.read_csv("trained/predictions.csv").id)
    assert set(lx.evaluate("trained", given("scenes"), **QUICK).scores.id) == tested < every
    write_scenes(Path("others"), 3, 1)
    assert lx.evaluate("trained", given("others"), **QUICK).scores.id.nunique() == 6


def test_the_batch_size_is_no_part_of_a_runs_identity_and_may_change(run, photos, weights):  # noqa: F811
    def start(folder):
        return json.loads(Path(folder, "start.json").read_text())

    lx.evaluate(weights, photos, out="whole", **QUICK)
    lx.evaluate(weights, photos, images=2, out="run", batch_size=2, **QUICK)
    lx.evaluate(weights, photos, images=4, out="run", batch_size=3, **QUICK)
    changes = ["--evaluation.images=null", "--evaluation.batch_size=5"]
    run("evaluate", "--run_dir=run", "--resume", *changes)
    assert yaml.safe_load(Path("run/config.yaml").read_text())["evaluation"]["batch_size"] == 5
    assert start("run")["fingerprint"] == start("whole")["fingerprint"] is not None
    pd.testing.assert_frame_equal(scores("run"), scores("whole"), atol=1e-5)
    assert "repeats seed 0" in lx.load_results(["run", "whole"]).notes[0]


def test_a_run_from_objects_is_reported_and_the_command_refuses_to_guess_them(model, run, refused):  # noqa: F811
    results = lx.evaluate(model, tensors(), [Saliency()], "deletion,points=3", out="run")
    assert Path("run/report.html").is_file()
    pd.testing.assert_frame_equal(lx.load_results("run").table, results.table)
    run("report", "run", "--out=report")
    assert Path("report/table.csv").read_text() == Path("run/table.csv").read_text()
    assert "lightning_xai.evaluate" in refused("evaluate", "--run_dir=run", "--resume")


def test_without_out_nothing_is_left_on_disk_and_the_results_still_report(model, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "temporary")
    results = lx.evaluate(model, tensors(), **QUICK)
    assert [*Path().rglob("*")] == [Path("temporary")]
    results.report("later")
    assert "ixg" in Path("later/report.html").read_text(encoding="utf-8")


def test_a_run_gains_what_it_lacks_and_computes_nothing_else(model, monkeypatch):
    monkeypatch.setattr(Counted, "seen", [])
    metric = "deletion,points=3"
    lx.evaluate(model, tensors(), Counted(), metric, images=4, out="run", progress=False)
    first, Counted.seen = set(Counted.seen), []
    rows, columns = [Counted(), "ixg"], [metric, "sparsity"]
    grown = lx.evaluate(model, tensors(), rows, columns, out="run", progress=False)
    assert len(set(Counted.seen)) == 2
    assert not first & set(Counted.seen)
    whole = lx.evaluate(model, tensors(), rows, columns, progress=False)
    pd.testing.assert_frame_equal(grown.scores, whole.scores)


def test_an_interrupt_stays_an_interrupt_and_the_same_call_finishes_the_run(model, monkeypatch):
    monkeypatch.setattr(Counted, "seen", [])
    monkeypatch.setattr(Counted, "fails_at", 2)
    handler, options = signal.getsignal(signal.SIGINT), QUICK | {"explainers": Counted()}
    with pytest.raises(KeyboardInterrupt):
        lx.evaluate(model, tensors(), out="run", **options)
    assert signal.getsignal(signal.SIGINT) is handler
    assert not Path("run/summary.json").exists()
    Counted.fails_at = None
    finished = lx.evaluate(model, tensors(), out="run", **options)
    pd.testing.assert_frame_equal(finished.scores, lx.evaluate(model, tensors(), **options).scores)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"explainers": ["saliency"]}, "'ixg', which this call leaves out"),
        ({"explainers": {"ixg": "saliency"}}, "'ixg' with other settings"),
        ({"metrics": ["sparsity"]}, "which this call leaves out"),
        ({"images": 2}, "4 images that this call leaves out"),
        ({"speed": "plain"}, "speed='exact'"),
        ({"seed": 1}, "seed_everything = 0, not 1"),
        ({"targets": "label"}, "targets"),
        ({"model": small_model(1)}, "another classifier"),
        ({"data": TensorDataset(tensors().tensors[0] / 2, torch.arange(6) % 2)}, "other images"),
    ],
)
def test_a_finished_run_never_loses_a_score(change, message, model):
    call = {"model": model, "data": tensors(), "out": "run", **QUICK}
    lx.evaluate(**call)
    before = contents("run")
    with pytest.raises(lx.InputError, match=message):
        lx.evaluate(**call | change)
    assert contents("run") == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"out": "notes"}, "Give another folder as out"),
        ({"explainers": ["gradcm"]}, "Did you mean 'gradcam'"),
        ({"explainers": ["ia.yaml"]}, "only the command line trains"),
        ({"metrics": ["region_attribution"]}, "needs masks"),
        ({"images": 0}, "images is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"speed": "turbo"}, "fastest"),
        ({"targets": "all"}, "'predicted'"),
        ({"accelerator": "abacus"}, "Lightning cannot use"),
        ({"data": "nowhere"}, "does not exist"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(change, message, model):
    Path("notes").mkdir()
    Path("notes/mine.txt").touch()
    with pytest.raises(lx.InputError, match=message):
        lx.evaluate(**{"model": model, "data": tensors(), "out": "run", **QUICK} | change)
    assert sorted(Path().rglob("*")) == [Path("notes"), Path("notes/mine.txt")]


def test_the_callers_model_and_process_are_left_as_they_were(model, monkeypatch, capfd, caplog):
    def state():
        loggers = ("", "lightning.pytorch", "lightning.fabric")
        return [
            [(p.requires_grad, p.grad, p.tolist()) for p in model.parameters()],
            [(part.training, len(part._forward_hooks)) for part in model.modules()],
            (model.speed, torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
            (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
            [logging.getLogger(name).level for name in loggers],
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            (dict(os.environ), list(warnings.filters)),
        ]

    lx.evaluate(model, tensors(), **QUICK)  # Imports may add filters of their own.
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    model.train()
    before = state()
    lx.evaluate(model, tensors(), speed="plain", **QUICK)
    assert state() == before
    assert capfd.readouterr() == ("", "")
    assert not caplog.records


def test_the_seed_also_decides_what_an_explainer_draws_from_the_global_generator(model):
    def drawn(seed):
        torch.rand(1)
        return lx.evaluate(model, tensors(), Noise(), "sparsity", seed=seed).table.iloc[0, 0]

    assert drawn(0) == drawn(0) != drawn(1)


def test_the_bar_counts_images(model, capsys):
    lx.evaluate(model, tensors(), images=5, **QUICK | {"progress": True})
    assert "5/5" in capsys.readouterr().err


def test_a_logger_gets_the_means(model):
    results = lx.evaluate(model, tensors(), logger=CSVLogger("logs", "", ""), **QUICK)
    logged = pd.read_csv("logs/metrics.csv")["test/ixg/deletion,points=3"]
    assert logged.item() == pytest.approx(results.table.iloc[0, 0])


def test_weights_are_read_once(photos, weights, monkeypatch):
    given, load = [], sources.load_network

    def noted(source, **options):
        given.append(source)
        return load(source, **options)

    monkeypatch.setattr("lightning_xai.methods.loading.load_network", noted)
    lx.evaluate(weights, photos, images=1, **QUICK)
    assert given.count(weights) == 1
    data = ["--data=Folder", f"--data.root={photos}", "--evaluation.images=1"]
    assert main(["evaluate", *data, f"--evaluation.classifier={weights}"]) == 0
    assert len([source for source in given if not isinstance(source, nn.Module)]) == 2


SCRIPT = """
import lightning_xai as lx
from tests.test_api_evaluate import QUICK, small_model, tensors

if __name__ == "__main__":
    print("The script runs.")
    results = lx.evaluate(small_model(), tensors(5), accelerator="cpu", devices=2, **QUICK)
    results.scores.to_parquet("scores.parquet")
"""


def test_a_script_runs_once_on_two_devices_and_gets_the_scores_of_one(model):
    Path("script.py").write_text(SCRIPT)
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run([sys.executable, "script.py"], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.count(b"The script runs.") == 1
    assert b"distributed" not in done.stderr
    alone = lx.evaluate(model, tensors(5), **QUICK).scores
    pd.testing.assert_frame_equal(scores("."), alone, check_exact=True)


def test_a_script_without_a_main_guard_is_refused_and_does_not_hang():
    Path("script.py").write_text(SCRIPT.replace('__name__ == "__main__"', "True"))
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, env=variables, capture_output=True, timeout=300)
    assert done.stdout.count(b"The script runs.") == 1
    assert b"Put its line 7 under if __name__" in done.stderr


def test_results_inside_the_data_are_not_taken_for_images(model, photos):
    expected = lx.evaluate(model, photos, out=Path(photos, "run"), **QUICK).scores
    for out in ("maps", "ant/maps"):
        explained = lx.explain(model, photos, "ixg", out=Path(photos, out), progress=False)
        assert len(explained.ids) == expected.id.nunique()
    pd.testing.assert_frame_equal(lx.evaluate(model, photos, **QUICK).scores, expected)


def test_a_report_never_replaces_that_of_another_run(model):
    first, _ = (lx.evaluate(model, tensors(), out=name, **QUICK) for name in "ab")
    assert first.report("a") == Path("a/report.html")
    with pytest.raises(lx.InputError, match="another run's folder"):
        first.report("b")


class AsArray(Explainer):
    def attribute(self, model, images, targets):
        return images[:, :1].numpy()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": 0.5}, "number of images"),
        ({"images": "photos"}, "the images themselves are the data"),
        ({"out": True}, "path of a folder"),
        ({"metrics": lx.metrics.deletion}, "deletion is a function"),
        ({"explainers": AsArray()}, "returned a ndarray"),
    ],
)
def test_arguments_of_the_wrong_kind_are_explained(model, options, message):
    with pytest.raises(lx.InputError, match=message):
        lx.evaluate(model, tensors(), **QUICK | options)


def test_a_path_in_the_wrong_place_is_explained(model, photos):
    with pytest.raises(lx.InputError, match="is one image"):
        lx.evaluate(model, next(Path(photos, "ant").iterdir()), **QUICK)
    with pytest.raises(lx.InputError, match=r"Give Folder\(root="):
        Folder(str(photos))


def as_a_rank(**options):
    results = lx.evaluate(small_model(), tensors(5), accelerator="cpu", **options, **QUICK)
    results.scores.to_parquet(f"rank-{os.environ['RANK']}.parquet")


@needs_fork
@pytest.mark.parametrize("options", [{"devices": 2, "out": "run"}, {"devices": 1}])
def test_under_a_launcher_every_rank_gets_all_the_scores(options, model):
    assert on_two_ranks(torchrun, as_a_rank, **options) == [0, 0]
    alone = lx.evaluate(model, tensors(5), **QUICK).scores
    for rank in range(2):
        pd.testing.assert_frame_equal(pd.read_parquet(f"rank-{rank}.parquet"), alone)
