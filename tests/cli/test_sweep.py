import json
import os
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lightning_xai.cli.main import main
from lightning_xai.experiments.sweeps import running as processes
from tests.cli.shorthand import EA, summary
from tests.cli.wandb_files import offline_runs

# Stands in for the command. Its parameter "does" says how it ends.
FAKE = """
import json, os, pathlib, signal, sys, time
settings = json.loads(sys.argv[-3])
folder = pathlib.Path(sys.argv[-2].removeprefix("--run_dir="))
folder.mkdir(exist_ok=True)
with open("calls", "a") as calls:
    print(json.dumps([settings, sys.argv[1:], os.environ.get("CUDA_VISIBLE_DEVICES")]), file=calls)
match settings.get("does"):
    case "refuse":
        print("lightning_xai: error: lr is 0.\\nGive more.", file=sys.stderr)
        sys.exit(2)
    case "die":
        os.kill(os.getpid(), signal.SIGKILL)
    case "nothing":
        sys.exit(0)
    case "wait":
        deadline = time.monotonic() + 120
        while len(open("calls").readlines()) < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
    case "stop":
        signal.signal(signal.SIGTERM, lambda *_: ((folder / "saved").touch(), sys.exit(143)))
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(120)
(folder / "summary.json").touch()
"""
COMMAND = ["${env}", "lightning_xai", "fit", "--config=ia.yaml", "--config", "${args_json}"]


def write(parameters=None, **keys):
    parameters = parameters or {"seed_everything": {"values": [0, 1]}}
    config = {"method": "grid", "command": COMMAND, "parameters": parameters} | keys
    Path("s.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return "s.yaml"


@pytest.fixture
def reported(monkeypatch):
    """Run fake trials, and return the folders that each report was given."""
    reports = []
    monkeypatch.setattr(processes, "PROGRAM", [sys.executable, "-S", "-c", FAKE])
    monkeypatch.setattr("lightning_xai.cli.sweep.report", lambda a: reports.append(a[:-1]))
    return reports


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_two_trials_at_once_train_their_shared_stage_once_and_end_in_a_report(run):
    command = ["lightning_xai", *EA, "--config=wandb.yaml", "${args}"]
    file = write({"model.lr": {"values": [0.01, 0.02]}}, command=command)
    del os.environ["WANDB_MODE"]
    printed = run("sweep", file, "--out=out", "--jobs=2")
    assert {path.name for path in Path().iterdir()} == {file, "out"}
    (stage,), trials = Path("out").glob("ia-*"), sorted(Path("out").glob("lr=*"))
    for trial in trials:
        config = yaml.safe_load((trial / "config.yaml").read_text())
        assert Path(config["model"]["init_args"]["importance"]).parents[1] == stage.resolve()
    assert "Reported on 3 runs" in printed
    assert "0.02" in Path("out/table.md").read_text()

    logged = offline_runs(Path("out"))
    assert len({found.run.run_group for found in logged}) == 3
    for folder, found in zip([stage, *trials], logged, strict=True):
        assert summary(folder)["metrics"].items() <= found.summary.items()
        assert "test/accuracy" in found.summary
        assert found.config["resolved"] == yaml.safe_load((folder / "config.yaml").read_text())
        assert len(found.pictures) == 3
    assert "Started" not in run("sweep", file, "--out=out")


def test_failed_trials_stop_no_other_and_are_the_only_ones_tried_again(reported, capsys):
    file = write({"does": {"values": ["refuse", "die", "nothing", "work"]}})
    assert main(["sweep", file]) == 1
    printed = capsys.readouterr()
    assert "lr is 0.\n    Give more." in printed.out
    assert "killed by signal 9" in printed.out
    assert "3 of 4 trials failed" in printed.err
    assert reported == [[str(path.absolute()) for path in Path("runs/sweep-s").glob("does=work-*")]]
    assert main(["sweep", file]) == 1
    assert [settings["does"] for settings, *_ in calls()[4:]] == ["refuse", "die", "nothing"]


def test_a_trial_is_new_when_its_config_or_its_options_change(reported, run):
    Path("mine.yaml").write_text("trainer: {max_epochs: 1}")
    args = ["sweep", write(), "--", "--config=mine.yaml"]
    run(*args)
    Path("mine.yaml").write_text("trainer:\n  max_epochs: 1  # The same.")
    write({"seed_everything": {"values": [2, 1, 0]}})
    assert "Skipping 2" in run(*args)
    Path("mine.yaml").write_text("trainer: {max_epochs: 2}")
    run(*args)
    assert [settings["seed_everything"] for settings, *_ in calls()] == [0, 1, 2, 2, 1, 0]
    assert list(map(len, reported)) == [2, 3, 3]
    assert calls()[0][1][2:5] == ["--config=ia.yaml", "--config=mine.yaml", "--config"]


def test_each_gpu_has_one_trial_at_a_time_and_takes_the_next_when_free(reported, run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    run("sweep", write({"does": {"values": ["wait", "a", "b", "c"]}}))
    given = {settings["does"]: device for settings, _, device in calls()}
    assert given == {"wait": "3", "a": "5", "b": "5", "c": "5"}


def test_sigterm_reaches_the_running_trial_and_starts_no_other(reported):
    assert main(["sweep", write({"does": {"values": ["stop", "work"]}})]) == 143
    assert (len(calls()), len(list(Path().glob("runs/*/*/saved"))), reported) == (1, 1, [])


def test_a_random_sweep_draws_the_same_trials_again_and_can_grow(reported, run, refused):
    nested = {"model": {"parameters": {"lr": {"min": 0.1, "max": 0.2}}}}
    assert "--count" in refused("sweep", write(nested, method="random"))
    file = write(nested, method="random", run_cap=2)
    run("sweep", file)
    assert "Skipping 2" in run("sweep", file, "--count=3")
    assert "Skipping" not in run("sweep", file, "--seed=1", "--dry_run")
    rates = {settings["model"]["lr"] for settings, *_ in calls()}
    assert len(rates) == len(calls()) == 3
    assert all(0.1 <= rate <= 0.2 for rate in rates)


@pytest.mark.parametrize("name", ["smoke.yaml", "sweeps/smoke.yaml"])
def test_a_packaged_sweep_is_found_by_name_and_a_dry_run_writes_nothing(name, run):
    lines = run("sweep", name, "--dry_run").splitlines()[1:]
    assert [line.count("--run_dir=runs/sweep-smoke/seed=") for line in lines] == [1, 1, 1]
    assert not list(Path().iterdir())


def test_no_value_can_put_a_trial_outside_the_sweeps_folder(reported, run):
    run("sweep", write({"data.root": {"values": ["../..", "/a/b", "é" * 300]}}), "--out=out")
    assert len(list(Path("out").glob("root=*/summary.json"))) == 3


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"method": "bayes"}, "wandb agent"),
        ({"parameter": {}}, "Did you mean 'parameters'"),
        ({"model": {}}, "this is a config"),
        ({"run_cap": 0}, "run_cap is 0"),
        ({"command": ["python", "train.py", "${args}"]}, "starts with lightning_xai"),
        ({"command": COMMAND[:-2]}, "exactly one of"),
        ({"command": [*COMMAND[:-2], "${args_json}"]}, "--config before it"),
        ({"command": [*COMMAND, "--run_dir=a"]}, "its own folder"),
        ({"command": [*COMMAND, "--data.root=${envvar:UNSET_ROOT}"]}, "UNSET_ROOT"),
        ({"command": [*COMMAND, "--config=iaa.yaml"]}, "Did you mean 'ia.yaml'"),
        ({"parameters": {"earlier_stage.model.lr": {"value": 1}}}, "End command with ${args}"),
        ({"parameters": {"a": [0, 1]}}, "a: {values: [0, 1]}"),
        ({"parameters": {"a": {"valuez": [0]}}}, "Did you mean 'values'"),
        ({"parameters": {"a": {"values": []}}}, "Give a list"),
        ({"parameters": {"a": {"values": [0, 1], "probabilities": [1, 1]}}}, "sum of 1"),
        ({"parameters": {"a": {"min": 0.1, "max": 0.2}}}, "continuous"),
        ({"parameters": {"a": {"min": 2, "max": 1}}}, "above its max"),
        ({"parameters": {"a": {"min": 0, "max": 10**12}}}, "limit is 10,000"),
        ({"parameters": {"a": {"distribution": "loguniform"}}}, "'log_uniform'"),
        ({"parameters": {"a": {"distribution": "log_uniform_values", "min": 0}}}, "above 0"),
    ],
)
def test_a_wrong_file_is_refused_before_any_trial(keys, cause, refused):
    assert cause in refused("sweep", write(**keys))
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["smok.yaml"], "Did you mean 'smoke.yaml'"),
        (["smoke.yaml", "--jobs=0"], "jobs is 0"),
        (["smoke.yaml", "--data.root=a"], "after ' -- '"),
        (["smoke.yaml", "--", "--seed_everything=3"], "The sweep sets seed_everything"),
        (["smoke.yaml", f"--out={__file__}"], "is a file"),
    ],
)
def test_a_wrong_command_line_is_refused(args, cause, refused):
    assert cause in refused("sweep", *args)
