from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lightning_xai.viz import sheets
from tests.cli.shorthand import summary

pytestmark = pytest.mark.usefixtures("stages_in_process")

CONFIG = [
    "--config=diffmask.yaml",
    "--data.train_size=32",
    "--data.val_size=10",
    "--data.test_size=10",
    "--trainer.accelerator=cpu",
    "--trainer.max_epochs=1",
    "--earlier_stage.trainer.max_epochs=1",
]


def test_a_run_is_trained_after_its_vit_and_then_serves_every_command(run, caplog):
    run("fit", *CONFIG, "--run_dir=runs/mask")
    metrics = summary("runs/mask")["metrics"]
    # One step leaves every patch in place, which is right for the counts 0 and 9.
    assert "DiffMask masks nothing" in caplog.text
    assert metrics["val/selection"] == 2
    assert (metrics["test/faithful"], metrics["test/agreement"]) == (pytest.approx(0.2), 1)
    scores = pd.read_parquet("runs/mask/scores.parquet")
    assert scores.groupby("metric").size().to_dict() == dict.fromkeys(
        ("agreement", "faithful", "kept", "kl"), 10
    )
    assert Path("runs/mask/maps.npz").is_file()
    assert Path("runs/mask/figures/depths.png").is_file()

    run("evaluate", *CONFIG, "--evaluation.explainers=[rollout]", "--run_dir=table")
    table = pd.read_parquet("table/scores.parquet").groupby(["explainer", "metric"]).value.mean()
    assert table["diffmask", "as is"] == pytest.approx(metrics["test/faithful"])
    assert table["rollout", "best threshold"] >= table["rollout", "over the range"]

    Image.new("RGB", (48, 48), "red").save("red.png")
    model, method = "--model=runs/classification-counting-seed0", "--method=runs/mask"
    run("explain", "red.png", model, f"{method},depth=0,inference=nonzero", "--out=maps")
    (values,) = (np.load(path) for path in Path("maps").glob("*.npy"))
    assert values == pytest.approx(0.7 ** (1 / 5), abs=1e-3)
    assert len(list(Path("maps").glob("*.depths.png"))) == 1


def test_the_depth_sheets_count_patches_by_the_runs_own_cut(run, monkeypatch):
    captions, captioned = [], sheets._captioned
    monkeypatch.setattr(
        sheets, "_captioned", lambda tile, text: captions.append(text) or captioned(tile, text)
    )
    # After one step every map is still near 0.7 ** (depth / 5): 0.93, 0.87, 0.81, 0.75, 0.7.
    shares = ["patch: 100%", "position: 100%", "block 1: 0%", "block 2: 0%", "block 3: 0%"]
    run("fit", *CONFIG, "--model.cut=0.84", "--model.inference=nonzero", "--run_dir=runs/mask")
    assert set(captions) == {"image", *shares}
    captions.clear()
    Image.new("RGB", (48, 48), "red").save("red.png")
    model = "--model=runs/classification-counting-seed0"
    run("explain", "red.png", model, "--method=runs/mask", "--out=maps")
    assert captions == ["image", *shares]


def test_a_cnn_is_refused_before_it_is_trained(refused):
    message = refused("fit", *CONFIG, "--model.classifier=classifier.yaml")
    assert "DiffMask cannot explain this ResNet" in message
    assert not list(Path().rglob("*.ckpt"))
