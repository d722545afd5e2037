import base64
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lightning_xai.cli.main import main
from lightning_xai.metrics import Reproducibility
from lightning_xai.results import Run
from tests.cli.shorthand import IA, summary
from tests.results.fake_runs import evaluated, noisy


def test_real_training_runs_are_reported_and_damaged_ones_named(run, capsys):
    run(*IA, "--run_dir=runs/a")
    run(*IA, "--run_dir=runs/b", "--seed_everything=1")
    run(*IA, "--run_dir=runs/coarse", "--model.patch_size=16")
    damaged = {name: Path(f"runs/without-{name}") for name in ("maps.npz", "summary.json")}
    for name, folder in damaged.items():
        (shutil.copytree("runs/a", folder) / name).unlink()
    shutil.copy("runs/b/scores.parquet", shutil.copytree("runs/a", "runs/mixed"))

    assert main(["report", "runs", "--out", "out"]) == 0
    printed = capsys.readouterr()
    assert "Reported on 3 runs" in printed.out
    mixed, *others = printed.err.splitlines()
    assert re.search(r"runs/mixed: scores.parquet is damaged .*not that in summary.json", mixed)
    assert others == [
        "lightning_xai: left out: runs/without-maps.npz: maps.npz is missing.",
        "lightning_xai: left out: runs/without-summary.json: it is unfinished (no summary.json); "
        "finish it with --resume, or repeat the Python call.",
    ]

    table = pd.read_csv("out/table.csv").set_index(["method", "metric"])
    fine = table.loc["IA (patch_size=8)"]
    for metric in ("accuracy", "sparsity", "segmentation_difference", "loss"):
        seeds = pd.Series(summary(f"runs/{name}")["metrics"][f"test/{metric}"] for name in "ab")
        assert fine.loc[metric, ["mean", "seed_sd"]].tolist() == pytest.approx(
            [seeds.mean(), seeds.std()], abs=1e-6
        )
    oracle = Reproducibility()([Run(Path("runs", name)).read_maps()[1] for name in "ab"])
    assert fine.loc["reproducibility", "mean"] == pytest.approx(float(oracle), abs=1e-6)
    assert fine.loc["macro_iou", "vs_centre_name"] == "centre, 4 × 4 grid"
    assert table.loc[("IA (patch_size=16)", "macro_iou"), "vs_centre_name"] == "centre, 2 × 2 grid"

    charts = re.findall(
        r'svg\+xml;base64,([^"]*)" alt="Chart: ([^"]*)', Path("out/report.html").read_text("utf-8")
    )
    drawn = {title: base64.b64decode(svg).decode() for svg, title in charts}
    assert len(drawn) == 5
    assert ">p=16<" in drawn["Accuracy against sparsity"]
    assert ">centre<" in drawn["Segmentation difference by patch size"]


def test_the_command_prints_the_verdict_and_the_page(run):
    evaluated(Path("one"), {"cam": {"inside": noisy(0.8)}})
    printed = run("report", "--out", "one", "one")
    assert "wrong on 0 of 32 images. Most of the attribution falls on the object. That" in printed
    assert printed.endswith(f"Open {Path('one/report.html')}\n")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ([], "required"),
        (["empty", "--out", "out", "--ou"], "Did you mean '--out'"),
        (["absent", "--out", "out"], "absent does not exist"),
        (["file", "--out", "out"], "file is a file. Give a run's folder"),
        (["empty", "--out", "file"], "file is a file. Give a folder for the report"),
        (["empty", "--out", "out"], "empty: it holds no runs"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(refused, args, said):
    Path("empty").mkdir()
    Path("file").touch()
    assert said in refused("report", *args)
    assert not Path("out").exists()
