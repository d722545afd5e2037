"""Sweep files against W&B's own schema, search and agent."""

import random
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import yaml
from scipy.stats import ks_2samp
from sweeps import SweepConfig, next_runs
from sweeps.params import HyperParameter
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

from lightning_xai.cli import sweep as sweep_command
from lightning_xai.cli.main import main
from lightning_xai.core.configs import read_config
from lightning_xai.evaluation.registry import Entry, build_explainers
from lightning_xai.experiments.configs import PACKAGED, PACKAGED_SWEEPS, packaged_names
from lightning_xai.experiments.evaluation_config import EvaluationExperiment
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.stages import stage_arguments
from lightning_xai.experiments.sweeps.space import Space
from lightning_xai.experiments.sweeps.trials import SweepFile
from lightning_xai.results.spec import flat_settings

NAMES = packaged_names(PACKAGED_SWEEPS)


def wandb_trials(config, count):
    """Return the settings and the command line of each trial, as W&B's agent would run it."""
    runs = filter(None, next_runs(SweepConfig(config), [], n=count))
    trials = []
    for run in runs:
        macros = create_sweep_command_args({"args": run.config}) | {"env": []}
        words = create_sweep_command(list(config["command"]))
        line = [part for w in words for part in (macros[w[2:-1]] if w[:2] == "${" else [w])]
        trials.append((macros["args_dict"], line))
    return trials


@cache
def parser(name):
    cls = EvaluationExperiment if name == "evaluate" else Experiment
    return cls(name, ["--config=ia.yaml", "--data.limit=2"]).parser


def assert_parses(settings, line):
    program, command, *args = line
    assert program == "lightning_xai"
    resolved = parser(command).resolved(parser(command).parse(args))
    assert resolved["trainer"]["logger"]["class_path"].endswith("WandbLogger")
    found = flat_settings(resolved)
    if resolved["earlier_stage"] and command == "fit":
        stage = parser("fit").parse(stage_arguments(found["model.importance"], resolved))
        earlier = flat_settings(parser("fit").resolved(stage))
        found |= {f"earlier_stage.{name}": value for name, value in earlier.items()}
    if command == "evaluate":
        found |= {f"evaluation.{name}": value for name, value in resolved["evaluation"].items()}
        entries = map(Entry.read, found["evaluation.explainers"])
        assert build_explainers([entry for entry in entries if not entry.config], 0)
    wanted = dict(settings)
    if "config" in wanted:
        swept = read_config(PACKAGED / wanted.pop("config"))
        for key in swept.keys() & {"model", "data"}:
            assert resolved[key]["class_path"].endswith(swept[key]["class_path"])
        if "evaluation" in swept:
            assert found["evaluation.explainers"] == swept["evaluation"]["explainers"]
    assert {name: found[name] for name in wanted} == wanted


@pytest.mark.parametrize("name", NAMES)
def test_wandb_accepts_a_sweep_and_starts_the_trials_that_we_do(name):
    config = yaml.safe_load((PACKAGED_SWEEPS / name).read_text())
    theirs = wandb_trials(config, 2 if config["method"] == "random" else 1000)
    if config["method"] == "grid":
        # W&B sorts the parameters by name, and we keep the file's order.
        Path("sorted.yaml").write_text(yaml.safe_dump(config, sort_keys=True))
        ours = SweepFile.read(Path("sorted.yaml")).trials([])
        assert [trial.args for trial in ours] == [line[1:] for _, line in theirs]
    else:
        assert len(SweepFile.read(PACKAGED_SWEEPS / name).trials([], 2)) == 2
    assert {settings.get("config", "ia.yaml") for settings, _ in theirs} <= set(packaged_names())
    # The last trial differs from the recipe in every parameter.
    assert_parses(*theirs[-1])


def test_every_packaged_method_has_a_sweep_over_seeds():
    methods = {Path(name).stem for name in NAMES if name.startswith("seeds/")}
    assert methods >= {"classifier", "ia", "ea", "pa", "diffmask", "aha", "bcos"}


def test_options_change_a_swept_recipe_and_outlast_a_swept_overlay():
    options = ["--data.root=/images", "--trainer.max_epochs=1", "--config", '{"model.lr": 0.5}']
    for name, dataset in (("cpu/pets_accuracy.yaml", "Pets"), ("paper/causality.yaml", "CUB")):
        _, *args = SweepFile.read(PACKAGED_SWEEPS / name).trials(options)[-1].args
        found = flat_settings(parser("fit").resolved(parser("fit").parse(args)))
        assert found["model.class_path"].endswith("EA")
        assert found["data.class_path"].endswith(dataset)
        assert (found["data.root"], found["trainer.max_epochs"]) == ("/images", 1)
        assert found["model.lr"] == 0.5


def test_a_config_cannot_be_swept_from_inside_another(refused):
    config = yaml.safe_load((PACKAGED_SWEEPS / "smoke.yaml").read_text())
    config["parameters"] = {"config": {"values": ["ia.yaml"]}}
    Path("s.yaml").write_text(yaml.safe_dump(config))
    assert "End command with ${args}" in refused("sweep", "s.yaml")


def test_the_report_can_go_in_a_folder_of_its_own(monkeypatch, refused):
    reports = []
    monkeypatch.setattr(sweep_command, "is_finished", lambda *_: True)
    monkeypatch.setattr(sweep_command, "report", reports.append)
    assert main(["sweep", "smoke.yaml", "--out=runs", "--report=pages"]) == 0
    ((*trials, destination),) = reports
    assert {Path(trial).parent for trial in trials} == {Path("runs").absolute()}
    assert destination == "--out=pages"
    Path("pages").touch()
    assert "folder for the report" in refused("sweep", "smoke.yaml", "--report=pages")


def test_the_guide_names_every_sweep_of_a_paper_and_no_file_that_is_missing():
    guide = (Path(__file__).parents[2] / "docs/reproducing.md").read_text()
    named = set(re.findall(r"[\w/]+\.yaml", guide))
    assert {name for name in NAMES if name.startswith(("cpu/", "paper/"))} <= named
    assert named <= {*NAMES, *packaged_names()}


@pytest.mark.parametrize("macro", [["${args}"], ["${args_no_equals}"], ["-c", "${args_json}"]])
def test_ranges_constants_and_macros_expand_as_in_wandb(macro, monkeypatch):
    monkeypatch.setenv("RECIPE", "ia")
    config = {
        "method": "grid",
        "command": ["${env}", "lightning_xai", "fit", "--config=${envvar:RECIPE}.yaml", *macro],
        "parameters": {
            "a": {"min": 2, "max": 4},
            "b": {"distribution": "q_uniform", "min": 0, "max": 1, "q": 0.25},
            "c": {"value": [1, "x"]},
            "d": {"values": [True, None]},
        },
    }
    Path("s.yaml").write_text(yaml.safe_dump(config))
    ours = [trial.args for trial in SweepFile.read(Path("s.yaml")).trials([])]
    assert ours == [line[1:] for _, line in wandb_trials(config, 100)]


@pytest.mark.parametrize(
    "entry",
    [
        {"min": 1, "max": 4},
        {"min": 1.0, "max": 4.0},
        {"values": [1, 2, 3], "probabilities": [0.7, 0.1, 0.2]},
        {"distribution": "q_uniform", "min": 0, "max": 10, "q": 4},
        {"distribution": "log_uniform_values", "min": 0.001, "max": 1},
        {"distribution": "q_log_uniform_values", "min": 8, "max": 256, "q": 8},
        {"distribution": "inv_log_uniform_values", "min": 0.01, "max": 0.5},
        {"distribution": "normal", "mu": 3, "sigma": 2},
        {"distribution": "q_log_normal", "mu": 2, "sigma": 0.5, "q": 2},
        {"distribution": "beta", "a": 2, "b": 5},
    ],
    ids=str,
)
def test_draws_follow_wandbs_distributions(entry):
    stream, space = random.Random(0), Space.read({"x": entry})
    ours = [space.draw(stream)["x"] for _ in range(2000)]
    parameter = HyperParameter("x", entry)
    theirs = [parameter.ppf(share) for share in np.linspace(0.001, 0.999, 200)]
    assert ks_2samp(ours, theirs, method="asymp").statistic < 0.04
