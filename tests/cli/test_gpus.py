"""The shipped configs with ``accelerator: auto``, where that finds CUDA or MPS."""

import subprocess

import pytest
import torch

from tests.cli.shorthand import COMMAND, summary

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() or torch.backends.mps.is_available()), reason="needs a GPU"
)

METHODS = ["classifier", "ia", "ea", "pa", "diffmask", "aha"]


def brief(name):
    args = [f"--config={name}.yaml", "--data.limit=17", "--data.batch_size=4"]
    stage = ["--earlier_stage.trainer.max_epochs=1"] * (name not in ("classifier", "ia"))
    return [*args, *stage, "--trainer.max_epochs=1", "--trainer.limit_test_batches=1.0"]


def assert_a_cpu_agrees(run):
    assert "CPU" not in summary("gpu")["hardware"]
    run("test", "--ckpt_path=gpu", "--trainer.accelerator=cpu", "--run_dir=cpu")
    cpu, gpu = (summary(folder)["metrics"] for folder in ("cpu", "gpu"))
    # Rounding may move one image of the 17 across a threshold.
    assert cpu == pytest.approx({name: gpu[name] for name in cpu}, abs=0.06)


@pytest.mark.usefixtures("stages_in_process")
@pytest.mark.parametrize("name", METHODS)
def test_a_method_trains_resumes_and_is_evaluated_on_a_gpu(name, run):
    args = [*brief(name), "--trainer.devices=1"]
    run("fit", *args, "--save_minutes=0", "--run_dir=gpu")
    assert "Resuming" in run("fit", "--run_dir=gpu", "--resume", "--trainer.max_epochs=2")
    assert_a_cpu_agrees(run)
    run("evaluate", *args, "--evaluation.images=3", "--run_dir=scores")
    assert summary("scores")["metrics"]["test/images"] == 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", METHODS)
def test_a_method_trains_on_two_gpus(name, run):
    args = [*brief(name), "--trainer.devices=2", "--save_minutes=0", "--run_dir=gpu"]
    subprocess.run([*COMMAND, "fit", *args], check=True, timeout=600)
    assert_a_cpu_agrees(run)
