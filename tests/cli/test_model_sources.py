"""Factories and model files in every command, and what a stored run may do with them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

import lightning_xai as lx
from lightning_xai.cli.explain import parse_options
from lightning_xai.cli.short_evaluate import spelt_out
from lightning_xai.core import CheckpointError
from lightning_xai.experiments.evaluation import can_grow_into
from lightning_xai.experiments.evaluation_config import EvaluationExperiment
from lightning_xai.experiments.sweeps.running import placed, trial_arguments
from lightning_xai.experiments.sweeps.trials import SweepFile
from lightning_xai.methods import AHA
from lightning_xai.results import Run
from tests.cli.shorthand import COMMAND, contents

NETS = """\
import torch
from torch import nn

import lightning_xai as lx

open("imported", "w").close()


def network(channels=3, outputs=2):
    layers = nn.Conv2d(channels, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 8, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, outputs))


def load():
    built = network()
    built.load_state_dict(torch.load("weights.pt"))
    return built


def from_file():
    return lx.load_classifier("net.pt2", trust_code=True)


def findings():
    built = network(1, 3)
    built.load_state_dict(torch.load("findings.pt"))
    return built.append(nn.Sigmoid())
"""
QUICK = ["--method=saliency", "--metric=passes", "--trainer.accelerator=cpu"]
EVALUATE = ["evaluate", "images", "--model=own_nets:load", "--image_size=16", *QUICK]
FIT = ["fit", "--model=AHA", "--model.width=4", "--model.grid_sizes=[2,4]", "--model.points=1"]
FIT += ["--model.metric_points=2", "--data=Synthetic", "--data.image_size=16", "--data.limit=4"]
FIT += ["--trainer.max_epochs=1", "--trainer.accelerator=cpu", "--trainer.num_sanity_val_steps=0"]


def forget():
    sys.modules.pop("own_nets", None)
    Path("imported").unlink(missing_ok=True)


@pytest.fixture(autouse=True)
def nets(_own_folder_and_environment, monkeypatch):
    """Write a user's code, weights and images, and return the names that the code defines."""
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_nets.py").write_text(NETS)
    exec(NETS, names := {})
    torch.save(names["network"]().state_dict(), "weights.pt")
    for index in range(4):
        Path("images", "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{'ab'[index % 2]}/{index}.png")
    forget()
    yield names
    forget()


@pytest.fixture
def pt2(nets):
    program = torch.export.export(nets["load"]().eval(), (torch.rand(1, 3, 16, 16),))
    torch.export.save(program, "net.pt2")


def change_weights(nets):
    torch.manual_seed(1)
    torch.save(nets["network"]().state_dict(), "weights.pt")


def change_code(_):
    Path("own_nets.py").write_text(NETS.replace("nn.ReLU()", "nn.Tanh()"))
    forget()


@pytest.mark.parametrize(
    ("line", "mean", "paths"),
    [
        ("--mean 0.5 --std .25 a b", [0.5], ["a", "b"]),
        ("--std 1 1 1 1 --mean 0 -0.1 1e-1 0.2 2024", [0, -0.1, 0.1, 0.2], ["2024"]),
        ("a --mean=0.1,0.2 b", [0.1, 0.2], ["a", "b"]),
        ("--mean 0.1, 0.2, 0.3 1.png", [0.1, 0.2, 0.3], ["1.png"]),
    ],
)
def test_a_mean_takes_its_numbers_and_no_paths(line, mean, paths):
    Path("2024").mkdir()
    options = parse_options([*line.split(), "--out=maps"])
    assert (options.mean, options.images) == (mean, paths)


def test_explain_takes_a_factory_with_its_options(run, nets):
    options = ["--mean", *["0.5", "0.5", "0.5"], "--std", *["0.2", "0.2", "0.2"], "images/a/0.png"]
    options += ["--task=multilabel", "--class_names=ant,bee", "--target=bee", "--method=saliency"]
    options.append("--image_size=16")
    assert "Model: own_nets:load" in run("explain", "--model=own_nets:load", *options, "--out=maps")
    pixels = torch.tensor(np.array(Image.open("images/a/0.png"))).permute(2, 0, 1)[None] / 255
    inputs = ((pixels - 0.5) / 0.2).requires_grad_()
    (gradient,) = torch.autograd.grad(nets["load"]()(inputs)[0, 1], inputs)
    (found,) = Path("maps").rglob("*.npy")
    np.testing.assert_allclose(np.load(found), gradient[0].abs().sum(0), rtol=1e-4, atol=1e-8)


def test_a_factory_that_fails_is_bad_input(refused):
    Path("weights.pt").unlink()
    message = refused(*EVALUATE)
    assert 'own_nets.py", line 16, in load\n    built.load_state_dict(' in message


def test_twelve_bit_scans_and_a_table_of_findings_go_to_a_report(run, nets):
    network = nets["network"](1, 3)
    network[-1].weight.data *= 30
    torch.save(network.state_dict(), "findings.pt")
    Path("scans").mkdir()
    labels = ["Mass", "Edema|Nodule", "No Finding", "Mass|Nodule"]
    levels = [np.random.default_rng(i).integers(0, 1024 * (i + 1), (16, 16)) for i in range(4)]
    for index, scan in enumerate(levels):
        Image.fromarray(scan.astype(np.uint16)).save(f"scans/{index}.png")
    rows = {"Image Index": [f"{index}.png" for index in range(4)], "Finding Labels": labels}
    pd.DataFrame(rows).to_csv("scans/table.csv", index=False)
    model = ["--model=own_nets:findings", "--mean=0.5", "--std=0.25", "--image_size=16"]
    run(
        "evaluate",
        "scans/table.csv",
        *model,
        "--class_names=Edema,Mass,Nodule",
        *QUICK,
        "--out=out",
    )
    right = network((torch.tensor(np.stack(levels))[:, None] / 4095 - 0.5) / 0.25).sigmoid()
    found = pd.read_csv("out/predictions.csv").sort_values("id")
    columns = [f"probability:{name}" for name in ("Edema", "Mass", "Nodule")]
    np.testing.assert_allclose(found[columns], right.detach(), atol=1e-5)
    assert "own_nets:findings" in Path("out/report.html").read_text("utf-8")


def test_the_short_form_passes_other_options_on_wherever_they_stand():
    line = "--data.label_column y --model m:f --resume t.csv --trainer.devices=2 --metric deletion"
    _, config, *rest = spelt_out(line.split())
    assert rest == ["--data.label_column", "y", "--resume", "--trainer.devices=2"]
    assert json.loads(config)["data"]["init_args"] == {"root": "t.csv"}
    long = ["--model", "IA", "--data", "Synthetic"]
    assert spelt_out(long) == long


@pytest.mark.parametrize("change", [change_weights, change_code])
def test_a_changed_factory_gets_no_stale_scores(run, refused, nets, change):
    def may_reuse():
        planned = EvaluationExperiment("evaluate", spelt_out(EVALUATE[1:])).job().planned
        return can_grow_into(planned, Run(Path("out")))

    run(*EVALUATE, "--out=out")
    assert may_reuse()
    change(nets)
    before = contents("out")
    assert "another classifier" in refused(*EVALUATE, "--out=out", "--resume")
    assert not may_reuse()
    assert contents("out") == before


def test_a_stored_evaluation_calls_no_factory_unasked(run, refused):
    run(*EVALUATE, "--out=out")
    forget()
    resume = ["evaluate", "--run_dir=out", "--resume"]
    assert "--imports own_nets" in refused(*resume)
    assert not Path("imported").exists()
    run(*resume, "--imports=own_nets")
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    for source in "os:getcwd", "own_nets:torch.seed":
        config["evaluation"]["classifier"] = source
        Path("out/config.yaml").write_text(yaml.safe_dump(config))
        assert "never imports code" in refused(*resume, "--imports=own_nets")


@pytest.mark.usefixtures("pt2")
def test_a_stored_evaluation_opens_a_program_only_if_the_user_names_it(run, refused):
    line = ["evaluate", "images", "--model=net.pt2", *QUICK, "--out=out"]
    assert "--trust_code" in refused(*line)
    run(*line, "--trust_code")
    resume = ["evaluate", "--run_dir=out", "--resume"]
    for added in [], ["--trust_code"], ["--evaluation.classifier=net.pt2"]:
        assert "--trust_code" in refused(*resume, *added)
    run(*resume, "--evaluation.classifier=net.pt2", "--trust_code")


@pytest.mark.usefixtures("pt2")
def test_a_checkpoint_calls_its_factory_only_on_the_users_word(run, refused, nets):
    line = [*FIT, "--model.classifier=own_nets:from_file", "--run_dir=aha"]
    run(*line)
    forget()
    explain = ["explain", "images/a/0.png", "--method=aha", "--out=maps", "--overwrite"]
    assert "--imports own_nets" in refused(*explain)
    assert "--imports own_nets" in refused("test", "--ckpt_path=aha")
    with pytest.raises(CheckpointError, match="never imports code"):
        AHA.load_from_checkpoint("aha")
    assert not Path("imported").exists()
    run(*explain, "--model=own_nets:from_file")
    run("test", "--ckpt_path=aha", "--imports=own_nets")
    run(*line, "--resume", "--trainer.max_epochs=2")
    AHA.load_from_checkpoint("aha", classifier="own_nets:from_file")
    lx.explain(lx.load_classifier("own_nets:from_file"), "images/a/0.png", "aha", progress=False)
    Path("own_nets.py").write_text(
        NETS.replace("trust_code=True", "trust_code=True, std=[0.5] * 3, mean=[0] * 3")
    )
    forget()
    assert "another classifier" in refused(*line, "--resume", "--trainer.max_epochs=3")


@pytest.mark.usefixtures("pt2")
def test_a_checkpoint_opens_its_program_only_on_the_users_word(run, refused):
    line = [*FIT, "--model.classifier=net.pt2", "--run_dir=aha"]
    assert "--trust_code" in refused(*line)
    run(*line, "--trust_code")
    explain = ["explain", "images/a/0.png", "--method=aha", "--out=maps"]
    assert "--trust_code" in refused(*explain, "--trust_code")
    for given in {}, {"classifier": "net.pt2"}:
        with pytest.raises(CheckpointError, match="trust_code"):
            AHA.load_from_checkpoint("aha", **given)
    run(*explain, "--model=net.pt2", "--trust_code")
    AHA.load_from_checkpoint("aha", classifier=lx.load_classifier("net.pt2", trust_code=True))


def test_python_names_a_classifier_by_its_source_and_copies_it_once(monkeypatch):
    model, copies = lx.load_classifier("own_nets:load", image_size=16), []
    copied = lx.methods.loading.copied
    monkeypatch.setattr(
        "lightning_xai.methods.loading.copied", lambda one: copies.append(one) or copied(one)
    )
    lx.evaluate(model, "images", "saliency", "passes", out="out", progress=False)
    assert Run(Path("out")).read_protocol()["classifier"]["name"] == "own_nets:load"
    assert len(copies) == 1


def test_each_process_finds_the_factory_in_the_working_folder(run):
    # Like the installed command, PYTHONSAFEPATH leaves the working folder off the path.

    done = subprocess.run(
        [*COMMAND, *EVALUATE, "--trainer.devices=2", "--out=two"],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONSAFEPATH": "1"},
    )
    assert done.returncode == 0, done.stderr
    run(*EVALUATE, "--out=one")
    tables = [pd.read_parquet(f"{folder}/targets.parquet") for folder in ("one", "two")]
    pd.testing.assert_frame_equal(*tables)


def test_explain_and_report_draw_a_figure_for_a_paper(run, refused):
    explain = ["explain", "images", "--model=own_nets:load", "--image_size=16", "--out=maps"]
    assert ".pdf" in refused(*explain, "--figure=maps.jpg")
    assert not Path("maps").exists()
    run(*explain, "--figure=maps.pdf")
    run(*EVALUATE, "--out=out")
    run("report", "out", "--out=paper", "--figure=out.pdf", "--caption=Ours", "--label=tab:ours")
    assert all(Path(name).read_bytes().startswith(b"%PDF") for name in ("maps.pdf", "out.pdf"))
    table = Path("paper/table.tex").read_text()
    assert r"\caption{Ours" in table
    assert r"\label{tab:ours}" in table


@pytest.mark.filterwarnings("ignore:.*(legacy TorchScript|feature will be removed)")
def test_a_program_and_an_onnx_file_get_their_networks_scores(nets):
    network, example = nets["load"]().eval(), (torch.rand(1, 3, 16, 16),)
    torch.onnx.export(network, example, "net.onnx", dynamo=False)
    sources = (
        lx.load_classifier(network, image_size=16),
        torch.export.export(network, example),
        "net.onnx",
    )
    right, *others = (
        lx.evaluate(
            source, "images", "occlusion,window=8", "deletion,points=3", progress=False
        ).table
        for source in sources
    )
    for table in others:
        pd.testing.assert_frame_equal(table, right, atol=1e-5)


def test_a_sweep_gives_a_changed_factory_a_new_folder(run, nets):
    options = [
        "--data=Folder",
        "--data.root=images",
        "--data.image_size=16",
        "--evaluation.metrics=[passes]",
    ]
    sweep = {
        "method": "grid",
        "command": ["lightning_xai", "evaluate", *options, "${args}"],
        "parameters": {"evaluation.classifier": {"values": ["own_nets:load"]}},
    }
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    trials = SweepFile.read(Path("sweep.yaml")).trials(["--trainer.accelerator=cpu"])
    (first,) = placed(trials, Path("out"))
    run(*trial_arguments(first, Path("out")))
    assert placed(trials, Path("out")) == [first]
    change_weights(nets)
    (second,) = placed(trials, Path("out"))
    assert (second.name, second.base_run) == (f"{first.name}-2", None)


def test_diffmask_trains_for_a_factorys_transformer(run):
    code = "import timm\ndef vit():\n return timm.create_model('test_vit', img_size=32, depth=1)\n"
    Path("own_nets.py").write_text(code)
    shared = [word for word in FIT[1:] if not word.startswith("--model")]
    run(
        "fit",
        "--model=DiffMask",
        "--model.classifier=own_nets:vit",
        *shared,
        "--data.image_size=32",
        "--run_dir=mask",
    )
    line = ["images/a/0.png", "--model=own_nets:vit", "--method=mask", "--out=maps"]
    assert "Explained 1 of 1" in run("explain", *line)


def test_a_trained_run_reads_its_table_for_its_own_task(run):
    for index in range(20):
        pixels = np.random.default_rng(index).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(f"{index}.png")
    rows = [f"{index}.png,{['a', 'a|b'][index % 2]}" for index in range(20)]
    Path("table.csv").write_text("\n".join(["path,label", *rows]))
    line = ["--config=classifier.yaml", "--config=data/folder.yaml", "--data.root=table.csv"]
    line += ["--data.image_size=32", "--trainer.accelerator=cpu", "--trainer.max_epochs=1"]
    run("fit", *line, "--data.task=multiclass", "--run_dir=run")
    # Without the option, as in a run of 0.1.0, this table has several labels in a cell.
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    del config["data"]["init_args"]["task"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert "test/accuracy" in run("test", "--ckpt_path=run")
    assert "already finished" in run("fit", "--run_dir=run", "--resume")
