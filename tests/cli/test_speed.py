import json
from pathlib import Path

import pytest

from lightning_xai.experiments.experiment import Experiment
from lightning_xai.experiments.stages import stage_arguments
from tests.cli.shorthand import EA, IA


@pytest.mark.parametrize(
    ("options", "supported", "precision"),
    [
        (["--speed=fastest"], True, "bf16-mixed"),
        (["--speed=fastest"], False, None),
        (["--speed=fastest", "--trainer.precision=32-true"], True, "32-true"),
        ([], True, None),
    ],
)
def test_fastest_chooses_the_precision_of_both_stages(options, supported, precision, monkeypatch):
    monkeypatch.setattr("lightning_xai.experiments.parser.has_bfloat16", lambda _: supported)
    command = Experiment("fit", [*EA[1:], *options])
    stage = command.parser.parse(stage_arguments("ia.yaml", command.settings))
    assert command.config.trainer.precision == stage.trainer.precision == precision


def test_an_evaluation_stores_its_speed(run, stages_in_process):
    plan = ["--evaluation.images=1", "--evaluation.metrics=[sparsity]"]
    run("evaluate", *IA[1:], *plan, "--speed=plain", "--run_dir=out")
    assert json.loads(Path("out/protocol.json").read_text())["speed"] == "plain"


def test_another_speed_is_refused(refused):
    assert "fastest" in refused(*IA, "--speed=turbo")
