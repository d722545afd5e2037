"""The page with which ``fit`` ends."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import lightning_xai as lx
from lightning_xai.data import Synthetic
from lightning_xai.methods import Method
from lightning_xai.results.previews import TILE, Previews
from lightning_xai.viz import overlay
from tests.cli.shorthand import BRIEF, IA, summary


def page(folder):
    return " ".join(Path(folder, "report.html").read_text(encoding="utf-8").split())


def sheets(folder):
    found = re.findall(r'class="previews" src="data:image/jpeg;base64,([^"]+)"', page(folder))
    return [Image.open(io.BytesIO(base64.b64decode(one))) for one in found]


def test_it_has_the_result_beside_chance_the_prior_and_the_maps_of_each_epoch(run):
    assert str(Path("a/report.html")) in run(*IA, "--trainer.max_epochs=2", "--run_dir=a")
    labels = pd.read_csv("a/predictions.csv")["label"]
    accuracy, most = summary("a")["metrics"]["test/accuracy"], np.bincount(labels).max()
    assert f"IA has a test accuracy of {accuracy:.1%}." in page("a")
    assert f"most common class gets {most / len(labels):.1%}." in page("a")
    assert "about 20% of the patches matter" in page("a")
    assert "not clearly better than that, so its maps may mean nothing" in page("a")
    marked = (np.load("a/maps.npz")["values"] > 0.5).mean()
    assert (f"IA marks {marked:.0%} of the test" in page("a")) == (abs(marked - 0.2) > 0.1)
    assert "Chart: Validation accuracy" in page("a")

    stored = Previews.read(Path("a/previews"))
    assert list(stored.moments) == ["epoch 1", "epoch 2"]
    data = Synthetic(limit=16, image_size=32)
    with torch.no_grad():
        best = Method.load_from_checkpoint("a").decompose(data.preview(8, "val").images)[0]
    np.testing.assert_allclose(stored.tested, best, atol=1e-3)
    assert [sheet.height // TILE[1] for sheet in sheets("a")] == [5]

    run(*IA, "--trainer.max_epochs=2", "--seed_everything=1", "--run_dir=b")
    lx.load_results(["a", "b"]).report("both")
    assert [sheet.height // TILE[1] for sheet in sheets("both")] == [5, 4]


@pytest.mark.parametrize(("p", "verdict"), [(1e-9, "maps match"), (0.5, "do not clearly beat")])
def test_the_maps_are_praised_only_if_they_beat_the_controls(p, verdict, run, monkeypatch):
    run(*IA, "--run_dir=a")
    scores = pd.read_parquet("a/scores.parquet")
    scores.loc[scores.eval("explainer == 'ia' and metric == 'macro_iou'"), "value"] = 0.99
    scores.to_parquet("a/scores.parquet")
    monkeypatch.setattr("lightning_xai.results.report.training_runs.require_mean", lambda *_: None)
    monkeypatch.setattr("lightning_xai.results.report.tables.p_value", lambda _: p)
    assert verdict in lx.load_results("a").conclusions[0]


def test_the_deviation_is_drawn_on_its_fixed_scale_and_only_for_the_same_images():
    picture = Image.new("RGB", TILE, "grey")
    first, second, other = (
        Previews([name], [picture], None, {}, np.array([[[0.5, level]]]))
        for name, level in (("a", 0.2), ("a", 0.7), ("b", 0.7))
    )
    sheet = np.asarray(first.across_seeds([second]))
    expected = overlay(picture, np.array([[0, 0.5 / 2**0.5]]), limit=0.5)
    np.testing.assert_allclose(sheet[-TILE[1] - 4 : -4, -TILE[0] - 4 : -4], expected, atol=1)
    assert first.across_seeds([second, other]) is None


def test_a_run_without_scores_still_finishes(run):
    limits = "--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0"
    printed = run("fit", "--config=classifier.yaml", *BRIEF, *limits, "--run_dir=a")
    assert "No page was written" in printed
    assert Path("a/summary.json").is_file()


def test_a_score_of_some_test_images_is_not_shown_as_that_of_all(run):
    classifier = "fit", "--config=classifier.yaml", *BRIEF, "--data.batch_size=4"
    limits = "--trainer.limit_val_batches=0.5", "--trainer.limit_test_batches=1"
    printed = run(*classifier, *limits, "--run_dir=a")
    assert "16 train, 16 val (50% used), 16 test (at most 1 batch used)." in printed
    labels = pd.read_csv("a/predictions.csv")["label"]
    assert len(labels) == 4
    assert f"only for the first 4 of the 16 test images, which show {labels.nunique()}" in page("a")
    assert "means over 4 test images" in (lx.export("a", "shared") / "README.md").read_text()

    printed = run(*classifier, "--trainer.limit_test_batches=1.0", "--run_dir=b")
    assert "16 train, 16 val, 16 test." in printed
    assert "only for the first" not in page("b")


@pytest.mark.parametrize("epochs", [2, 3])
def test_an_epoch_without_validation_shows_no_score(epochs, run):
    options = f"--trainer.max_epochs={epochs}", "--trainer.check_val_every_n_epoch=2"
    printed = run("fit", "--config=classifier.yaml", *BRIEF, *options, "--run_dir=a")
    lines = [line for line in printed.splitlines() if line.startswith("Epoch")]
    assert ["val/" in line for line in lines] == [False, True, False][:epochs]
    (accuracy,) = pd.read_csv("a/metrics.csv")["val/accuracy"].dropna()
    assert f"val/accuracy {accuracy:.4f}" in lines[1]
    assert ("The last weights were not validated" in printed) == (epochs == 3)


def test_of_equally_accurate_checkpoints_the_last_is_kept(run):
    frozen = "--model.lr=1e-12", "--trainer.max_epochs=2", "--trainer.limit_train_batches=1"
    without_batch_norm = "--config=classifier.yaml", "--model.architecture=test_vit"
    run("fit", *without_batch_norm, *BRIEF, *frozen, "--run_dir=a")
    first, second = pd.read_csv("a/metrics.csv")["val/accuracy"].dropna()
    assert first == second
    assert torch.load("a/checkpoints/best.ckpt")["epoch"] == 1


@pytest.mark.usefixtures("stages_in_process")
def test_a_masked_share_is_one_row_with_its_own_later_test(run):
    options = "--model.masked_share=0.3", "--earlier_stage.trainer.max_epochs=1"
    run("fit", "--config=pa.yaml", *BRIEF, *options, "--model.threshold=null", "--run_dir=a")
    run("test", "--config=a/config.yaml", "--run_dir=b")
    assert [name for name in lx.load_results(["a", "b"]).table.index if "PA" in name] == ["PA"]
    assert page("a").count("about 20% of the patches matter") == 1
