"""Runs that are killed, and runs on two ranks. They are one file so as to share one import."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_xai.cli.main import main
from tests.cli.forks import (
    alone,
    commands,
    needs_fork,
    on_two_ranks,
    slurm,
    torchrun,
    uneven_evaluation,
)
from tests.cli.shorthand import same_weights, summary
from tests.cli.wandb_files import offline_runs

pytestmark = needs_fork

METHODS = ["ia", "ea", "pa", "diffmask", "aha"]
# 13 images make three steps of four, or of two on each of two ranks, and uneven shards.
TINY = [
    "--data.limit=13",
    "--data.batch_size=4",
    "--data.image_size=48",
    "--trainer.accelerator=cpu",
    "--trainer.num_sanity_val_steps=0",
]
TWO = ["--trainer.devices=2", "--data.batch_size=2"]
UNTESTED = "--trainer.limit_test_batches=0"
AUGMENTED = "--data.crop_scale=0.5"


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """Return what gives a method's command line, in which each step draws random numbers."""
    folder = tmp_path_factory.mktemp("stages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())
        for name in ("ia", "classifier", "counting_vit"):
            args = [f"--config={name}.yaml", *TINY, UNTESTED, "--trainer.max_epochs=1"]
            assert main(["fit", *args, f"--run_dir={folder / name}"]) == 0
    own = {
        "ia": [AUGMENTED],
        "ea": [AUGMENTED, f"--model.importance={folder / 'ia'}", "--model.dropout=0.2"],
        "pa": [AUGMENTED, f"--model.importance={folder / 'ia'}"],
        "classifier": [AUGMENTED, "--model.architecture=test_efficientnet"],
        "diffmask": [f"--model.classifier={folder / 'counting_vit'}", "--model.warmup_steps=2"],
        "aha": [
            AUGMENTED,
            f"--model.classifier={folder / 'classifier'}",
            "--model.grid_sizes=[3,6]",
            "--model.metric_points=3",
            "--trainer.limit_val_batches=1",
            "--trainer.limit_test_batches=1.0",
        ],
    }

    def line(name, *options, epochs=1):
        epochs = f"--trainer.max_epochs={epochs}"
        return ["fit", f"--config={name}.yaml", *TINY, *own[name], epochs, *options]

    return line


def last(folder):
    return Path(folder, "checkpoints/last.ckpt")


def saved_step(folder):
    return torch.load(last(folder))["global_step"]


def assert_same_run(first, second):
    for name in ("last.ckpt", "best.ckpt"):
        assert same_weights(*(Path(folder, "checkpoints", name) for folder in (first, second)))
    assert Path(first, "metrics.csv").read_text() == Path(second, "metrics.csv").read_text()
    assert summary(first)["metrics"] == summary(second)["metrics"]


@pytest.mark.parametrize("name", METHODS)
def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(name, fit):
    args = fit(name, UNTESTED, "--resume", epochs=4)
    assert alone(*args, "--run_dir=whole") == 0
    workers = "--data.num_workers=2"
    # Each call continues from the checkpoint of the one before: two of epochs, and one by time.
    for options, killed, saved in [([], 4, 3), ([], 7, 6), ([workers, "--save_minutes=0"], 10, 10)]:
        status = alone(*args, *options, "--run_dir=broken", send=signal.SIGKILL, at_step=killed)
        assert (status, saved_step("broken")) == (-signal.SIGKILL, saved)
    assert alone(*args, workers, "--run_dir=broken") == 0
    assert_same_run("whole", "broken")


def test_a_signal_saves_after_the_step_even_with_max_steps_and_accumulation(fit):
    counted = [
        "--data.batch_size=2",
        "--trainer.accumulate_grad_batches=2",
        "--trainer.max_steps=8",
    ]
    args = fit("ea", UNTESTED, *counted, "--resume", epochs=-1)
    assert alone(*args, "--run_dir=whole") == 0
    # The second signal comes in an epoch's last step, and so waits for its validation.
    for number, step in [(signal.SIGTERM, 0), (signal.SIGUSR1, 2)]:
        assert alone(*args, "--run_dir=broken", send=number, at_step=step) == 143
        assert saved_step("broken") == step + 1
        assert not Path("broken/summary.json").exists()
    assert alone(*args, "--run_dir=broken") == 0
    assert_same_run("whole", "broken")


def test_a_signal_that_also_ends_the_workers_still_gives_143(fit):
    args = fit("ia", UNTESTED, "--data.num_workers=1", "--run_dir=a", epochs=9)
    assert alone(*args, send=signal.SIGTERM, at_step=3, whole_group=True) == 143
    assert saved_step("a") in (3, 4)


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(fit):
    args = fit("ia", UNTESTED, "--run_dir=a", "--resume", epochs=2)
    assert alone(*args, dies_saving=6) == -signal.SIGKILL
    assert (saved_step("a"), len(list(Path("a/checkpoints").glob(".*.partial")))) == (3, 1)
    assert alone(*args) == 0
    assert {path.name for path in Path("a/checkpoints").iterdir()} == {"best.ckpt", "last.ckpt"}


def test_two_ranks_keep_equal_weights_and_give_the_scores_of_one(fit, run):
    plan = {
        "classifier": "ia",
        "explainers": ["ixg", "ea"],
        "metrics": ["pointing_game", "deletion"],
    }
    evaluate = ["evaluate", "--config=evaluate.yaml", *TINY, "--config"]
    evaluate.append(json.dumps({"evaluation": plan | {"images": 3}}))
    lines = [fit(name, *TWO, f"--run_dir={name}") for name in METHODS]
    lines[0].append("--config=wandb.yaml")
    lines.append([*evaluate, *TWO, "--run_dir=evaluated"])
    assert on_two_ranks(torchrun, commands, lines) == [0, 0]
    assert {path.name for path in Path().iterdir()} == {*METHODS, "evaluated", "ranks"}
    assert len(offline_runs(Path())) == 1

    for name in METHODS:
        first, second = (torch.load(f"ranks/{name}-{rank}") for rank in range(2))
        assert all(torch.equal(first[key], second[key]) for key in first), name
        run("test", f"--ckpt_path={name}", "--trainer.accelerator=cpu", f"--run_dir={name}-alone")
        one, two = summary(f"{name}-alone")["metrics"], summary(name)["metrics"]
        assert one == pytest.approx({key: two[key] for key in one}, abs=1e-6), name
        assert len(pd.read_csv(f"{name}/predictions.csv")) == 13
    assert len(torch.load("ranks/diffmask-1")["multipliers"].unique()) > 1
    run(*evaluate, "--run_dir=evaluated-alone")
    one, two = (pd.read_parquet(f"evaluated{end}/scores.parquet") for end in ("-alone", ""))
    pd.testing.assert_frame_equal(one, two, check_exact=True)


def test_a_rank_waits_for_a_slower_one_beyond_the_collectives_timeout():
    assert on_two_ranks(torchrun, uneven_evaluation) == [0, 0]
    assert len(pd.read_csv("scores/predictions.csv")) == 4


def test_a_batch_trains_alike_on_one_device_and_split_over_two(fit, run):
    # IA has a calibration, and timm's EfficientNet has its activations inside its BatchNorm.
    names, exact = ("ia", "classifier"), [UNTESTED, "--trainer.precision=64-true"]
    lines = [fit(name, *exact, *TWO, f"--run_dir={name}") for name in names]
    assert on_two_ranks(torchrun, commands, lines) == [0, 0]
    for name in names:
        run(*fit(name, *exact, f"--run_dir={name}-alone"))
        one, two = (torch.load(last(f"{name}{end}"))["state_dict"] for end in ("-alone", ""))
        torch.testing.assert_close(one, two, rtol=1e-6, atol=1e-6)


def test_a_slurm_job_that_is_warned_saves_on_all_ranks_and_continues_exactly(fit):
    def job(folder, **options):
        args = ["--trainer.num_nodes=2", "--data.batch_size=2", "--resume", f"--run_dir={folder}"]
        return on_two_ranks(slurm, commands, [fit("ea", *args, UNTESTED, epochs=2)], **options)

    assert job("whole") == [0, 0]
    assert job("broken", send=signal.SIGUSR1, at_step=3, to_rank=1) == [143, 143]
    assert saved_step("broken") == 4
    assert job("broken") == [0, 0]
    assert_same_run("whole", "broken")


def test_devices_for_which_slurm_has_started_no_task_are_refused(fit, refused, monkeypatch):
    for name, value in slurm(0).items():
        monkeypatch.setenv(name, str(value))
    args = fit("ia", "--run_dir=a", "--trainer.num_nodes=2")
    assert "4 devices" in refused(*args, "--trainer.devices=2")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    assert "one task" in refused(*args)


def test_ranks_that_would_each_work_alone_are_refused(fit, refused, monkeypatch):
    for name, value in torchrun(0).items():
        monkeypatch.setenv(name, str(value))
    assert "one --run_dir" in refused(*fit("ia"))
    assert "--trainer.devices" in refused(*fit("ia", "--run_dir=a"))
    assert not Path("a").exists()


def test_a_trial_stops_when_its_sweep_is_killed():
    trial = (
        "from lightning_xai.experiments import signals; signals.watch_parent(); print(flush=True); "
    )
    trial += "import time; time.sleep(300)"
    variables = "dict(os.environ, LIGHTNING_XAI_PARENT=str(os.getpid()))"
    sweep = f"import os, subprocess, sys; subprocess.run(sys.argv[1:], env={variables})"
    command = [sys.executable, "-c", sweep, sys.executable, "-c", trial]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"\n"
        process.kill()
        # The pipe ends only once the trial, which shares it, has ended too.
        assert process.communicate(timeout=30)[0] == b""
