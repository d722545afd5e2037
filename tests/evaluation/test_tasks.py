"""Multi-label and regression models, from their labels to the report."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn import metrics as oracle
from torch import nn
from torch.utils.data import TensorDataset

import lightning_xai as lx
from lightning_xai.metrics.task_scores import decision_scores, ranking_scores

NAMES = ["Edema", "<b>Mass</b>", "Nodule"]


def network(outputs=3):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, outputs)).eval()
    net[1].weight.data *= 6
    return net


def classifier(net, **options):
    return lx.load_classifier(net, mean=[0.5], std=[0.25], image_size=8, **options)


@pytest.fixture
def images():
    return torch.rand(20, 1, 8, 8, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def labels():
    return (torch.rand(20, 3, generator=torch.Generator().manual_seed(2)) < 0.4).float()


def evaluate(model, images, labels, out=None, metrics=("deletion",), **options):
    data = TensorDataset(images, labels)
    return lx.evaluate(model, data, ["ixg"], list(metrics), out=out, progress=False, **options)


def in_order(path):
    table = pd.read_csv(path, dtype={"id": str}, keep_default_na=False)
    return table.set_index(table["id"].str.extract(r"(\d+)$")[0].astype(int)).sort_index()


def test_a_multi_label_report_has_the_networks_own_sigmoids(images, labels, tmp_path):
    net = network().append(nn.Sigmoid())
    own = net((images - 0.5) / 0.25).detach().numpy()
    results = evaluate(classifier(net, class_names=NAMES), images, labels, tmp_path)

    rows = in_order(tmp_path / "predictions.csv")
    np.testing.assert_allclose(rows.filter(like="probability:"), own, rtol=1e-4, atol=1e-7)
    wrong = ((own >= 0.5) != labels.numpy()).any(1)
    assert (rows["correct"] == ~wrong).all()
    explained = pd.read_parquet(tmp_path / "targets.parquet")
    assert len(explained) == (own >= 0.5).sum(1).clip(min=1).sum() > len(images)

    area = oracle.roc_auc_score(labels, own)
    assert f"on {wrong.sum()} of 20 images. The mean AUROC of 3 labels is {area:.3f}" in repr(
        results
    )
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Sensitivity" in page
    assert "accuracy" not in page
    assert NAMES[1] not in page


def test_true_labels_can_be_explained_and_a_run_keeps_its_task(images, labels, tmp_path):
    evaluate(classifier(network()), images, labels, tmp_path, targets="label")
    explained = pd.read_parquet(tmp_path / "targets.parquet")
    assert explained["target"].value_counts().sort_index().tolist() == labels.sum(0).tolist()
    with pytest.raises(lx.InputError, match="start a new run"):
        evaluate(
            classifier(network(), task="regression"), images, labels, tmp_path, targets="label"
        )


def test_a_regression_is_reported_in_its_own_unit(images, tmp_path):
    net = network(1)
    net[1].bias.data += 50
    own = net((images - 0.5) / 0.25).detach()
    ages = own + torch.linspace(-3, 4, 20)[:, None]
    results = evaluate(classifier(net, task="regression"), images, ages, tmp_path)

    found = pd.read_csv(tmp_path / "performance.csv").iloc[0]
    assert found["mae"] == pytest.approx(oracle.mean_absolute_error(ages, own), rel=1e-4)
    assert found["rmse"] == pytest.approx(oracle.root_mean_squared_error(ages, own), rel=1e-4)
    assert found["r2"] == pytest.approx(oracle.r2_score(ages, own), rel=1e-4)
    deletion = results.table["deletion"]
    assert 30 < deletion["ixg"] < deletion["random"] - 3
    page = (tmp_path / "report.html").read_text("utf-8")
    assert " errors, the largest first." in page
    assert "mean predicted value" in page


def test_what_has_no_meaning_is_refused_before_any_work(images, tmp_path):
    model, out = classifier(network(1), task="regression"), tmp_path / "run"
    with pytest.raises(lx.InputError, match=r"(?s)average_drop: .*regression.*aic: "):
        evaluate(model, images, torch.rand(20, 1), out, ["deletion", "average_drop", "aic"])
    assert not list(out.glob("images/*"))


def test_label_scores_count_ties_and_leave_out_labels_that_never_occur():
    labels = np.array([[1, 0], [0, 0], [1, 0], [0, 0], [0, 0]])
    probabilities = np.array([[0.5, 0.1], [0.5, 0.9], [0.2, 0.1], [0.1, 0.2], [0.3, 0.3]])
    pair = torch.tensor(probabilities), torch.tensor(labels).double()
    scores = pd.DataFrame(ranking_scores(*pair) | decision_scores(*pair))
    assert scores["auroc"][0] == pytest.approx(
        oracle.roc_auc_score(labels[:, 0], probabilities[:, 0])
    )
    assert scores["specificity"].tolist() == pytest.approx([2 / 3, 4 / 5])
    assert scores[["auroc", "sensitivity"]].iloc[1].isna().all()


def test_a_final_sigmoid_decides_how_one_label_for_each_image_is_read(images, tmp_path):
    names = ["Edema", "Mass", "Nodule"]
    for at, image in enumerate((images[:, 0] * 255).byte().numpy()):
        (folder := tmp_path / "data" / names[at % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{at}.png")
    found = []
    for task in (None, "multilabel"):
        model = classifier(network().append(nn.Sigmoid()), class_names=names, task=task)
        out = tmp_path / str(task)
        lx.evaluate(model, tmp_path / "data", ["ixg"], ["deletion"], out=out, progress=False)
        found.append([pd.read_csv(out / f"{name}.csv") for name in ("predictions", "performance")])
    for unstated, stated in zip(*found, strict=True):
        pd.testing.assert_frame_equal(unstated, stated)


def test_auroc_ranks_sigmoids_that_all_round_to_one(images, labels, tmp_path):
    net = network()
    net[1].bias.data += 60
    logits = net((images - 0.5) / 0.25).detach()
    assert (logits.sigmoid() == 1).all()
    evaluate(classifier(net, task="multilabel"), images, labels, tmp_path)
    found = pd.read_csv(tmp_path / "performance.csv")["auroc"]
    np.testing.assert_allclose(found, oracle.roc_auc_score(labels, logits, average=None), atol=1e-6)
