import base64
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch import Trainer
from torch import nn

from lightning_xai import Results, load_classifier
from lightning_xai.data import Synthetic
from lightning_xai.evaluation import Evaluation
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import Deletion, RegionAttribution, Sparsity
from tests.results.fake_runs import evaluated, noisy, scored, trained

OWN = {"description": "Counts <sheep>.", "curve_axes": ["hours", "sheep"]}


def scores(seed=0):
    return {
        name: {"inside": noisy(mean, seed=seed), "deletion": noisy(1 - mean, seed=seed + 9)}
        for name, mean in (("zeta", 0.8), ("alpha", 0.6), ("random", 0.25))
    }


def means(measured):
    return pd.DataFrame({name: pd.DataFrame(own).mean() for name, own in measured.items()}).T


def chart_text(html):
    (svg,) = re.findall(r'svg\+xml;base64,([^"]*)', html)
    return re.findall(r">([^<>]+)</text>", base64.b64decode(svg).decode())


def test_results_hold_the_means_in_the_users_order_after_their_folder_is_gone(runs, tmp_path):
    stored = pd.read_parquet(evaluated(runs, scores(), examples=2) / "scores.parquet")
    results = Results.load(str(runs))
    shutil.rmtree(runs)
    pd.testing.assert_frame_equal(results.table, means(scores()), check_names=False)
    pd.testing.assert_frame_equal(results.scores, stored)
    page = results.report(str(tmp_path / "new" / "report"))
    assert "Worst-scoring maps" in page.read_text("utf-8")
    written = pd.read_csv(page.with_name("table.csv"))
    assert written["mean"].tolist() == pytest.approx(results.table.to_numpy().ravel())


def test_seeds_are_averaged_and_each_score_names_its_run(runs):
    folders = [evaluated(runs / f"{seed}", scores(seed), seed=seed) for seed in (0, 1)]
    results = Results.load(folders)
    expected = (means(scores(0)) + means(scores(1))) / 2
    pd.testing.assert_frame_equal(results.table, expected, check_names=False)
    second = results.scores[results.scores["run"] == str(folders[1])]
    assert second["value"].tolist() == pd.read_parquet(folders[1] / "scores.parquet").value.tolist()


def test_runs_on_other_images_are_never_averaged(runs):
    evaluated(runs / "a", {"cam": {"inside": [0.25] * 8}})
    evaluated(runs / "b", {"cam": {"inside": [0.75] * 8}}, digest="d1")
    scored(runs / "c", 30)
    table = Results.load(runs).table
    assert table.index.names == ["table", "explainer"]
    assert table["inside"].dropna().to_dict() == {
        ("net on Toy (data_hash=d0)", "cam"): 0.25,
        ("net on Toy (data_hash=d1)", "cam"): 0.75,
    }
    assert table.loc[("Trained on Toy", "Custom"), "accuracy"] == 0.75


def test_a_metric_that_scored_nothing_keeps_its_column(runs):
    evaluated(runs, {"cam": {"inside": [np.nan] * 8, "deletion": [0.5] * 8}})
    assert Results.load(runs).table.loc["cam"].tolist() == pytest.approx([np.nan, 0.5], nan_ok=True)


def test_a_run_without_single_scores_has_an_empty_frame_of_them(runs):
    results = Results.load(trained(runs, {"test/accuracy": 0.5}))
    assert results.table.loc["Custom", "accuracy"] == 0.5
    assert results.scores.empty
    assert "value" in results.scores


@pytest.mark.parametrize("show", [repr, Results._repr_html_], ids=["terminal", "notebook"])
def test_results_show_their_intervals_and_every_warning(runs, written, show):
    shutil.copytree(evaluated(runs / "a", scores(), caveats={"zeta": "It failed."}), runs / "b")
    (evaluated(runs / "c", scores()) / "scores.parquet").unlink()
    shown, cell = show(Results.load(runs)), written().cell("alpha", "inside")
    assert f"[{cell.low:.3f}, {cell.high:.3f}]" in shown
    assert re.search(rf"{cell['mean']:.3f}(\*|</b>)", shown)
    for warning in ("It failed.", "repeats seed 0", "scores.parquet is missing", "rule out"):
        assert warning in shown


def test_a_notebook_gets_names_as_text_and_no_style_that_reaches_its_own_page(runs):
    html = Results.load(evaluated(runs, {"<img>": {"$x$": noisy(0.5)}}))._repr_html_()
    assert "&lt;img&gt;" in html
    assert "<img" not in html
    rules = html.partition("<style>")[2].partition("</style>")[0].strip().splitlines()
    assert {rule.split()[0] for rule in rules} == {".lightning-xai-results"}


def test_a_metric_is_described_as_its_protocol_says(runs, written):
    evaluated(runs, {"cam": {"deletion": noisy(0.3)}}, curves=True, described=OWN)
    html = written().html
    assert "Counts &lt;sheep&gt;." in html
    assert {"hours", "sheep"} <= set(chart_text(html))


def test_runs_that_store_no_description_get_that_of_the_built_in_metric(runs, written):
    evaluated(runs / "a", {"cam": {"deletion": noisy(0.3), "mine": noisy(0.3)}}, curves=True)
    trained(runs / "b", {"test/sparsity": 0.5, "test/loss": 1})
    html = written().html
    glossaries = "".join(re.findall(r"What the metrics measure(.*?)<dt>Controls", html, re.S))
    assert re.findall("<dd>(.+?)</dd>", glossaries) == [Deletion.description, Sparsity.description]
    assert set(Deletion.curve_axes) <= set(chart_text(html))


def test_the_report_of_an_evaluation_is_written_without_importing_the_metrics(runs):
    evaluated(runs, scores(), curves=True, examples=2, described=OWN)
    program = (
        "import sys; from lightning_xai.cli.main import main; "
        "main(['report', sys.argv[1], '--out', sys.argv[1]]); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program, runs], text=True).split()
    assert "pandas" in imported
    assert not {"torchmetrics", "lightning"} & set(imported)
    assert "Worst-scoring maps" in (runs / "report.html").read_text("utf-8")


def test_the_folder_of_an_evaluation_module_is_read_without_a_summary(runs):
    data = Synthetic(test_size=8, image_size=16)
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, data.num_classes))
    classifier = load_classifier(network, mean=[0.5] * 3, std=[0.5] * 3, image_size=16)
    evaluation = Evaluation(
        classifier, data, {"own": Saliency()}, {"in": RegionAttribution()}, runs
    )
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (logged,) = trainer.test(evaluation, verbose=False)
    assert not (runs / "summary.json").exists()
    results = Results.load(runs)
    assert results.table.loc["own", "in"] == pytest.approx(logged["test/own/in"])
    assert f"wrong on {round(8 * (1 - logged['test/accuracy']))} of 8" in results.verdicts[0]
