import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from filelock import FileLock

from lightning_xai import methods
from lightning_xai.metrics import Reproducibility
from lightning_xai.results import Run
from tests.cli.shorthand import (
    BRIEF,
    COMMAND,
    EA,
    IA,
    ONE_SLURM_TASK,
    SMALL,
    contents,
    same_weights,
    summary,
)
from tests.data.layouts import write_my_images

FIRST = Path("runs/ia-synthetic-seed0")


def test_a_run_is_one_folder_whose_files_agree(run):
    printed = run(*IA, "--trainer.max_epochs=2")
    assert list(Path().iterdir()) == [Path("runs")]
    assert {path.relative_to(FIRST).as_posix() for path in contents("runs")} == {
        "config.yaml",
        "start.json",
        "metrics.csv",
        "checkpoints/best.ckpt",
        "checkpoints/last.ckpt",
        "figures/importance_epoch_000.png",
        "figures/importance_epoch_001.png",
        "figures/importance.png",
        "figures/curves.png",
        "curves.csv",
        "predictions.csv",
        "maps.npz",
        "scores.parquet",
        "summary.json",
        "previews/images.npz",
        "previews/step_000002_epoch_000.npy",
        "previews/step_000004_epoch_001.npy",
        "previews/tested.npy",
        "report.html",
        *(f"table.{kind}" for kind in ("csv", "md", "tex")),
    }
    facts = summary(FIRST)
    metrics = facts["metrics"]
    assert (facts["format_version"], facts["seed"], facts["data"]["test"]["images"]) == (1, 0, 16)
    assert f"{metrics['test/macro_iou']:.4f}" in printed

    scores = pd.read_parquet(FIRST / "scores.parquet")
    assert list(scores) == ["id", "explainer", "target", "metric", "value"]
    for (explainer, metric), values in scores.groupby(["explainer", "metric"]).value:
        name = f"test/{metric}" if explainer == "ia" else f"test/{explainer}/{metric}"
        assert (len(values), values.mean()) == (16, pytest.approx(metrics[name], abs=1e-6))
    predictions = pd.read_csv(FIRST / "predictions.csv")
    assert (predictions.label == predictions.prediction).mean() == metrics["test/accuracy"]
    assert (
        pd.read_csv(FIRST / "curves.csv").accuracy_without_unimportant[0]
        == metrics["test/accuracy"]
    )
    log = pd.read_csv(FIRST / "metrics.csv")
    assert log["train/loss"].count() == 2
    assert log["val/accuracy"].max() == metrics["val/accuracy"]


def test_the_best_checkpoint_is_tested_and_the_last_keeps_up(run, monkeypatch):
    # The epoch number, minimised, makes the first epoch the best.
    monkeypatch.setattr(methods.IA, "monitor", ("step", "min"))
    run(*IA, "--trainer.max_epochs=3", "--run_dir=a")
    epochs = [torch.load(f"a/checkpoints/{name}.ckpt")["epoch"] for name in ("best", "last")]
    assert epochs == [0, 2]
    run("test", "--ckpt_path=a", "--run_dir=best")
    run("test", "--ckpt_path=a/checkpoints/last.ckpt", "--run_dir=last")
    losses = [summary(name)["metrics"]["test/loss"] for name in ("a", "best", "last")]
    assert losses[0] == losses[1] != losses[2]


def test_the_stored_config_runs_again_to_the_same_weights_in_a_new_folder(run):
    run(*IA, "--run_dir=a")
    before = contents("a")
    run("fit", "--config", "a/config.yaml")
    assert same_weights("a/checkpoints/last.ckpt", FIRST / "checkpoints/last.ckpt")
    run(*IA, "--seed_everything=1")
    assert not same_weights(
        "a/checkpoints/last.ckpt", "runs/ia-synthetic-seed1/checkpoints/last.ckpt"
    )
    assert contents("a") == before
    (ids, first), (same_ids, second) = (
        Run(f).read_maps() for f in (FIRST, Path("runs/ia-synthetic-seed1"))
    )
    assert ids == same_ids
    assert Reproducibility()([first, second]) > 0


def test_a_new_run_never_overwrites_one(run, refused):
    run(*IA)
    before = contents(FIRST)
    run(*IA)
    assert summary("runs/ia-synthetic-seed0-2")["metrics"] == summary(FIRST)["metrics"]
    assert "will be overwritten" in refused(*IA, "--run_dir", FIRST)
    run("test", "--run_dir", FIRST)
    assert before.items() < contents(FIRST).items()


def test_the_other_commands_find_their_weights(run, refused):
    assert "--ckpt_path" in refused("test", "--config", "ia.yaml", *BRIEF)
    run(*IA)
    fitted = summary(FIRST)["metrics"]
    assert str(FIRST) in run("validate", "--config", "ia.yaml", *BRIEF, "--run_dir=v")
    assert summary("v")["metrics"]["val/accuracy"] == fitted["val/accuracy"]
    run("predict", "--config", FIRST / "config.yaml", "--run_dir=p")
    for name in ("predictions.csv", "maps.npz"):
        assert (Path("p") / name).read_bytes() == (FIRST / name).read_bytes()
    run(
        "test", "--config", "ia.yaml", *SMALL, "--ckpt_path", FIRST, "--data.limit=8", "--run_dir=t"
    )
    assert summary("t")["metrics"]["test/images_with_masks"] == 8


@pytest.mark.usefixtures("stages_in_process")
def test_the_command_line_beats_the_checkpoint_and_no_ia_is_needed(run):
    run("fit", "--config", "pa.yaml", *EA[3:], "--run_dir=pa")
    FIRST.rename("gone")
    run("test", "--ckpt_path=pa", "--model.threshold=1", "--run_dir=all")
    assert summary("pa")["metrics"]["test/masked_share"] < 1
    assert summary("all")["metrics"]["test/masked_share"] == 1
    run(
        "test",
        "--ckpt_path=pa",
        "--model.threshold=1",
        "--model.blank_colour=[1,0,0]",
        "--run_dir=red",
    )
    assert summary("red")["metrics"]["test/loss"] != summary("all")["metrics"]["test/loss"]
    assert "checkpoint's contrast" in run("test", "--ckpt_path=gone", "--model.contrast=9")
    assert "Resuming" in run("fit", "--run_dir=pa", "--resume", "--trainer.max_epochs=2")
    run(
        "fit",
        "--config",
        "ia.yaml",
        *SMALL,
        "--ckpt_path=gone",
        "--model.lr=0.03",
        "--trainer.max_epochs=3",
        "--run_dir=on",
    )
    run(
        "fit",
        "--config=ia.yaml",
        *SMALL,
        "--model.lr=0.03",
        "--trainer.max_epochs=3",
        "--run_dir=new",
    )
    continued, fresh = (torch.load(f"{name}/checkpoints/last.ckpt") for name in ("on", "new"))
    assert continued["lr_schedulers"] == fresh["lr_schedulers"]
    assert continued["lr_schedulers"][0]["base_lrs"][0] == 0.03


def test_resuming_gives_the_weights_and_the_log_of_an_unbroken_run(run, refused, monkeypatch):
    args = [*IA, "--trainer.max_epochs=3", "--data.crop_scale=0.5"]
    run(*args, "--run_dir=whole")

    def crash(self):
        if self.current_epoch == 2:
            raise RuntimeError("power cut")

    with monkeypatch.context() as patch:
        patch.setattr(methods.IA, "on_train_epoch_start", crash)
        with pytest.raises(RuntimeError, match="power cut"):
            run(*args)
    assert "--resume" in refused("test", "--ckpt_path", FIRST)
    assert "model.lr" in refused(*args, "--model.lr=0.1", "--run_dir", FIRST, "--resume")
    assert "Resuming at step 4" in run(*args, "--resume")
    assert same_weights("whole/checkpoints/last.ckpt", FIRST / "checkpoints/last.ckpt")
    assert (FIRST / "metrics.csv").read_text() == Path("whole/metrics.csv").read_text()
    before = contents(FIRST)
    assert "already finished" in run("fit", "--run_dir", FIRST, "--resume")
    assert contents(FIRST) == before


def test_a_run_that_is_in_progress_is_left_alone(run, refused):
    run(*IA)
    with FileLock(FIRST / ".lock"):
        assert "Another process" in refused(
            *IA, "--resume", "--trainer.max_epochs=2", "--run_dir", FIRST
        )


@pytest.mark.parametrize(
    "option",
    ["--trainer.fast_dev_run=true", "--trainer.limit_val_batches=0", "--trainer.max_steps=1"],
)
def test_lightnings_shortcuts_still_end_in_a_whole_run(option, run):
    run(*IA, option, "--run_dir=a")
    assert "test/accuracy" in summary("a")["metrics"]
    assert methods.IA.load_from_checkpoint("a").image_size == 32


def test_two_processes_share_one_folder_and_score_each_image_once(run):
    args = [*IA, "--data.limit=17", "--trainer.devices=2", "--trainer.strategy=ddp"]
    subprocess.run([*COMMAND, *args], env=os.environ | ONE_SLURM_TASK, check=True, timeout=300)
    assert list(Path("runs").iterdir()) == [FIRST]
    assert summary(FIRST)["hardware"].startswith("2 × ")
    run(
        "test",
        "--ckpt_path",
        FIRST,
        "--trainer.devices=1",
        "--trainer.strategy=auto",
        "--run_dir=one",
    )
    alone, shared = summary("one")["metrics"], summary(FIRST)["metrics"]
    assert alone == pytest.approx({name: shared[name] for name in alone}, abs=1e-6)
    assert len(pd.read_csv(FIRST / "predictions.csv")) == shared["test/images_with_masks"] == 17


def test_a_continued_run_is_tested_with_its_own_weights_and_really_trains(run):
    run(*IA, "--trainer.max_epochs=2", "--run_dir=a")
    options = [
        "--ckpt_path=a/checkpoints/last.ckpt",
        "--data.batch_size=16",
        "--trainer.max_epochs=4",
    ]
    run(*IA, *options, "--run_dir=b")
    first, second = (
        methods.IA.load_from_checkpoint(f"{name}/checkpoints/last.ckpt") for name in "ab"
    )
    assert not torch.equal(next(first.parameters()), next(second.parameters()))
    run("test", "--config=b/config.yaml", "--run_dir=t")
    assert summary("t")["metrics"]["test/loss"] == summary("b")["metrics"]["test/loss"]


def test_a_refused_resume_harms_nothing_and_an_extended_run_stands_for_no_config(run, refused):
    run(*IA, "--trainer.max_epochs=2", "--run_dir=a")
    before = contents("a")
    assert "max_epochs" in refused("fit", "--run_dir=a", "--resume", "--trainer.max_epochs=1")
    assert "cosine" in refused("fit", "--run_dir=a", "--resume", "--trainer.max_epochs=-1")
    assert contents("a") == before
    run("fit", "--run_dir=a", "--resume", "--trainer.max_epochs=3")
    Path("a/summary.json").unlink()
    run("fit", "--run_dir=a", "--resume")
    assert summary("a")["fingerprint"] is None
    assert pd.read_csv("a/metrics.csv")["train/loss"].count() == 3


def test_a_run_tuned_without_testing_can_be_tested_later(run, refused):
    run(*IA, "--trainer.limit_test_batches=0", "--run_dir=a")
    assert "test/accuracy" not in summary("a")["metrics"]
    assert "would do nothing" in refused("test", "--config=a/config.yaml")
    run("test", "--ckpt_path=a", "--run_dir=t")
    assert "test/accuracy" in summary("t")["metrics"]


def test_the_config_beside_a_checkpoint_imports_nothing(run, refused, monkeypatch, tmp_path):
    run(*IA, "--run_dir=a")
    Path("beside.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    config = yaml.safe_load(Path("a/config.yaml").read_text())
    config["imports"] = "beside"
    config["trainer"]["callbacks"] = [{"class_path": "beside.Thing"}]
    Path("a/config.yaml").write_text(yaml.safe_dump(config))
    run("test", "--ckpt_path=a/checkpoints/best.ckpt")
    config["data"]["class_path"] = "beside.Thing"
    Path("a/config.yaml").write_text(yaml.safe_dump(config))
    assert "--imports beside" in refused("test", "--ckpt_path=a")
    assert "beside" not in sys.modules


def test_own_images_with_any_names_train_and_are_tested_on_a_test_folder_alone(run, refused):
    write_my_images(Path())
    for number, image in enumerate(sorted(Path("my-images/ant").iterdir())):
        image.rename(image.with_name(os.fsdecode(b"caf\xe9%d.jpg" % number)))
    run(
        "fit",
        "--config=ia.yaml",
        "--config=data/folder.yaml",
        *BRIEF,
        "--data.root=my-images",
        "--run_dir=a",
    )
    assert pd.read_csv("a/predictions.csv").id.str.contains("caf").any()
    shutil.copytree("my-images", "more/test")
    run("test", "--ckpt_path=a", "--data.root=more", "--run_dir=t")
    assert summary("t")["data"]["test"]["images"] == 16
    shutil.rmtree("my-images/bee")
    assert "have changed" in refused("fit", "--run_dir=a", "--resume")
