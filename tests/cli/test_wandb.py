import json
import os
import signal
import sys
from pathlib import Path

import pytest
import wandb

from lightning_xai.cli.main import main
from lightning_xai.experiments.configs import as_list
from tests.cli.forks import alone, needs_fork
from tests.cli.shorthand import EA, IA, summary
from tests.cli.wandb_files import offline_runs, records, values


def test_each_run_is_mirrored_with_its_metrics_config_pictures_and_curves(run):
    for seed in (0, 1):
        run(*IA, "--config=wandb.yaml", "--trainer.max_epochs=2", f"--seed_everything={seed}")
    wandb.teardown()
    assert list(Path().iterdir()) == [Path("runs")]
    for seed in (0, 1):
        folder = Path(f"runs/ia-synthetic-seed{seed}")
        (file,) = folder.glob("wandb/offline-run-*/run-*.wandb")
        logged = list(records(file))
        history = [values(record.history.item) for record in logged if record.HasField("history")]
        config = {k: v for record in logged for k, v in values(record.config.update).items()}
        assert config["resolved"]["seed_everything"] == seed
        assert config["resolved"]["model"]["init_args"]["patch_size"] == 8
        (tested,) = (row for row in history if "test/macro_iou" in row)
        assert tested["test/macro_iou"] == summary(folder)["metrics"]["test/macro_iou"]
        assert sum(any(key.startswith("importance") for key in row) for row in history) == 3
        assert len(list(file.parent.glob("files/media/images/**/*.png"))) == 4
        (table,) = file.parent.glob("files/media/table/**/*.json")
        assert len(json.loads(table.read_text())["data"]) == 11
        assert (folder / "metrics.csv").is_file()


def test_a_missing_login_is_explained_before_training(refused, monkeypatch):
    def no_login(**_):
        raise wandb.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", no_login)
    assert "wandb login" in refused(*IA, "--config=wandb.yaml")
    assert not list(Path("runs").iterdir())


def test_an_evaluation_is_mirrored_with_its_table_curves_and_examples(run, stages_in_process):
    plan = ["--evaluation.images=2", "--evaluation.metrics=[deletion]", "--run_dir=a"]
    run("evaluate", *IA[1:], "--config=wandb.yaml", *plan, "--evaluation.explainers=[ixg]")
    wandb.teardown()
    (file,) = Path("a").glob("wandb/offline-run-*/run-*.wandb")
    history = [
        values(record.history.item) for record in records(file) if record.HasField("history")
    ]
    (means,) = (row for row in history if "test/ixg/deletion" in row)
    assert means["test/ixg/deletion"] == pytest.approx(summary("a")["metrics"]["test/ixg/deletion"])
    tables = [
        json.loads(path.read_text()) for path in file.parent.glob("files/media/table/**/*.json")
    ]
    assert sorted(len(table["data"]) for table in tables) == [5, 5 * 21]
    assert len(list(file.parent.glob("files/media/images/**/*.png"))) == 1


@pytest.mark.parametrize(
    ("variable", "options", "project"),
    [
        (None, [], "lightning_xai"),
        ("theirs", [], "theirs"),
        ("theirs", ["--trainer.logger.project=given"], "given"),
    ],
)
def test_the_project_is_the_option_or_else_the_variable(variable, options, project, run):
    os.environ.update({"WANDB_PROJECT": variable} if variable else {})
    run(*IA, "--config=wandb.yaml", "--trainer.limit_test_batches=0", *options)
    wandb.teardown()
    assert [found.run.project for found in offline_runs(Path("runs"))] == [project]


def test_a_trials_earlier_stage_goes_to_the_project_of_its_sweep(monkeypatch):
    def fit(args, *_):
        (logger,) = as_list(json.loads(Path(args[2]).read_text())["trainer"]["logger"])
        sys.exit(logger["init_args"]["project"] != "sweeps")

    monkeypatch.setattr("lightning_xai.experiments.stages._fit", fit)
    os.environ.update(WANDB_SWEEP_ID="abc", WANDB_PROJECT="sweeps")
    assert main([*EA, "--config=wandb.yaml", "--trainer.logger.project=configs"]) == 0


@needs_fork
def test_a_preempted_trial_asks_to_be_queued_again_and_goes_on_in_its_folder():
    os.environ["WANDB_RUN_ID"] = "trial1"
    line = [*IA, "--config=wandb.yaml", "--trainer.max_epochs=2", "--trainer.limit_test_batches=0"]
    assert alone(*line, send=signal.SIGTERM, at_step=2) == 143
    (folder,) = Path("runs").iterdir()
    (file,) = folder.glob("wandb/offline-run-*/run-*.wandb")
    ends = [record.WhichOneof("record_type") for record in records(file)]
    assert [end for end in ends if end in ("preempting", "exit")] == ["preempting", "exit"]
    assert alone(*line) == 0
    assert list(Path("runs").iterdir()) == [folder]
    assert summary(folder)["command"] == "fit"
