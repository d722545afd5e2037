"""Multi-label and regression training, on any number of channels."""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from sklearn import metrics as oracle
from torch import nn
from torch.utils.data import DataLoader

import lightning_xai as lx
from lightning_xai.cli.main import main
from lightning_xai.core import Batch, CheckpointError, Classifier, DataError, InputError
from lightning_xai.evaluation import CurveLog, ImageRecords, ImportancePictures
from lightning_xai.explainers import IntegratedGradients, Rollout
from lightning_xai.methods import AHA, EA, IA, PA, BCos, Classification, Learned, Method
from lightning_xai.methods.aha.loss import MaskedPasses
from lightning_xai.methods.checkpoints import HEADER
from lightning_xai.methods.importance.parts import ImportanceNet
from lightning_xai.methods.output_scale import output_scales
from lightning_xai.metrics import ThresholdCurves
from lightning_xai.metrics.task_scores import TaskScores
from lightning_xai.results import Run
from tests.methods.blobs import NARROW, Blobs, shape, trainer

TASKS = ["multilabel", "regression"]
QUICK = {"lr": 0.01, "schedule": "cosine"}
RESNET = {"architecture": "test_resnet", "architecture_options": {"layers": [1, 1, 1, 1]}}
VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2, "patch_size": 4}
BCOS = {"depths": [1], "widths": [16], "stem_width": 16, "stem_size": 3}


def trained(module, data, epochs):
    fitting = trainer(max_epochs=epochs, limit_val_batches=0)
    fitting.fit(module, data)
    return fitting


def whole(data, split):
    return data.dataset(split).batch(range(len(data.dataset(split))))


def expected(task, outputs, labels):
    outputs, labels = outputs.double().numpy(), labels.double().numpy()
    if task == "multilabel":
        pair = labels[:, :2], outputs[:, :2]
        return {
            "auroc": oracle.roc_auc_score(*pair),
            "average_precision": oracle.average_precision_score(*pair),
        }
    return {
        "mae": oracle.mean_absolute_error(labels, outputs),
        "rmse": oracle.root_mean_squared_error(labels, outputs),
        "r2": oracle.r2_score(labels, outputs),
        "mae_age": oracle.mean_absolute_error(labels[:, 0], outputs[:, 0]),
        "r2_price": oracle.r2_score(labels[:, 1], outputs[:, 1]),
    }


@pytest.fixture(scope="module", params=TASKS)
def first(request):
    # From some seeds, so small an ImportanceNet settles on one of the two kinds of cell.
    torch.manual_seed(1)
    data = Blobs(request.param, channels=1 if request.param == "multilabel" else 2)
    module = IA(**NARROW, important_share=0.15, **QUICK, **shape(data))
    return data, module, trained(module, data, 12)


@pytest.mark.parametrize("method", ["IA", "EA", "PA", "Classification", "BCos"])
def test_each_method_learns_and_its_checkpoint_answers_alike(first, method, tmp_path):
    data, module, fitting = first
    options = QUICK | shape(data)
    if method != "IA":
        module = {
            "EA": lambda: EA(module, context_widths=[16], context_strides=[1], **options),
            "PA": lambda: PA(module, threshold=0.3, **RESNET, **options),
            "Classification": lambda: Classification(**RESNET, **options),
            "BCos": lambda: BCos(**BCOS, **options | {"lr": 0.02}),
        }[method]()
        fitting = trained(module, data, 12)
    fitting.save_checkpoint(tmp_path / "own.ckpt")
    (logged,) = trainer().test(module, data, verbose=False)
    model, test = lx.load_classifier(tmp_path / "own.ckpt"), whole(data, "test")
    assert (model.stated_task, model.channels) == (data.task, data.channels)
    with torch.no_grad():
        scores = expected(data.task, model(test.images), test.labels)
    assert {name: logged[f"test/{name}"] for name in scores} == pytest.approx(scores, rel=1e-3)
    score, least = ("auroc", 0.95) if data.task == "multilabel" else ("r2", 0.6)
    assert scores[score] > least
    assert not any("accuracy" in name for name in logged)
    assert module.monitor[0].replace("val", "test") in logged


def test_a_runs_files_hold_every_column_and_curves_of_the_tasks_score(first, tmp_path):
    data, module, _ = first
    run, test = Run(tmp_path), whole(data, "test")
    pictures = ImportancePictures(run, data.preview(4))
    callbacks = [ImageRecords(run, data.class_names), CurveLog(run), pictures]
    (logged,) = trainer(callbacks=callbacks).test(module, data, verbose=False)
    rows = pd.read_csv(tmp_path / "predictions.csv", index_col="id").loc[list(test.ids)]
    kind, score = ("probability", "auroc") if data.task == "multilabel" else ("prediction", "r2")
    with torch.no_grad():
        outputs = module.eval()(test.images)
    outputs = outputs.sigmoid() if data.task == "multilabel" else outputs
    for prefix, values in (("label", test.labels), (kind, outputs)):
        found = rows[[f"{prefix}_{name}" for name in data.class_names]].to_numpy()
        torch.testing.assert_close(torch.tensor(found).float(), values, rtol=1e-4, atol=1e-5)
    curves = pd.read_csv(tmp_path / "curves.csv", index_col="threshold")
    assert curves[f"{score}_without_unimportant"][0] == pytest.approx(logged[f"test/{score}"])
    # With every patch removed, all images get one output.
    assert curves[f"{score}_without_important"][0] <= (0.6 if score == "auroc" else 0)
    assert logged["test/macro_iou"] > logged["test/centre/macro_iou"] + 0.2
    with pytest.raises(InputError, match="task='multilabel'"):
        ThresholdCurves().update(module, test.images, test.labels)


@pytest.mark.parametrize(
    ("task", "monitored", "word"),
    [("multilabel", "val/auroc", "AUROC"), ("regression", "val/loss", "R²")],
)
def test_the_command_takes_both_from_the_data_and_reports_no_accuracy(
    task, monitored, word, tmp_path, capsys
):
    config = {
        "model": {"class_path": "IA", "init_args": NARROW},
        "data": {
            "class_path": "tests.methods.blobs.Blobs",
            "init_args": {"task": task, "count": 16},
        },
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
    }
    (tmp_path / "ia.yaml").write_text(json.dumps(config))
    run, report = tmp_path / "run", tmp_path / "report"
    assert main(["fit", "--config", str(tmp_path / "ia.yaml"), "--run_dir", str(run)]) == 0
    assert main(["report", str(run), "--out", str(report)]) == 0
    logged = pd.read_csv(run / "metrics.csv")[monitored]
    best = logged.max() if task == "multilabel" else logged.min()
    assert Run(run).read_summary()["metrics"][monitored] == pytest.approx(best, rel=1e-5)
    page = (report / "report.html").read_text()
    assert f"keeps its {word} without" in page
    assert "accuracy" not in (page + capsys.readouterr().out).lower().replace(str(tmp_path), "")


def test_scores_are_scikit_learns_with_ties_and_logits_that_saturate(caplog):
    logits = (torch.randn(200, 4) * 2).round() * 30
    labels = (torch.rand(200, 4) < (logits / 60).sigmoid()).float()
    labels[:, 2], labels[:, 3] = 0, 1
    metric = TaskScores("multilabel", ["a", "b", "absent", "always"], warn=True)
    for rows in torch.arange(200).split(64):
        metric.update(logits[rows], labels[rows])
    assert metric.compute() == pytest.approx(expected("multilabel", logits, labels))
    metric.compute()
    assert caplog.text.count("absent, always") == 1


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_two_processes_with_uneven_shares_score_exactly(tmp_path):
    command = [sys.executable, "-m", "tests.methods.tasks_two_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=300)
    for task in TASKS:
        logged = json.loads((tmp_path / f"{task}.json").read_text())
        module, val = (
            Method.load_from_checkpoint(tmp_path / f"{task}.ckpt"),
            whole(Blobs(task, count=32), "val"),
        )
        with torch.no_grad():
            scores = expected(task, module(val.images), val.labels)
        assert {name: logged[f"val/{name}"] for name in scores} == pytest.approx(scores, rel=1e-4)


def test_the_losses_are_the_stated_ones():
    data = Blobs("regression")
    module = Classification(**RESNET, **shape(data))
    trained(module, data, 1)
    labels = whole(data, "train").labels
    std, mean = torch.std_mean(labels, 0, correction=0)
    assert module.losses(mean.expand_as(labels), labels).mean() == pytest.approx(1)
    assert module.losses(labels + 2 * std, labels).tolist() == pytest.approx([4] * 96, rel=1e-4)
    tags = Classification(**RESNET, **shape(Blobs()))
    logits, wanted = torch.randn(5, 3), torch.rand(5, 3).round()
    loss = oracle.log_loss(wanted.flatten(), logits.sigmoid().flatten().double())
    assert tags.losses(logits, wanted).mean() == pytest.approx(loss, rel=1e-5)


def test_the_scale_comes_from_any_loader_once_and_bfloat16_does_not_round_it():
    images, years = torch.rand(8, 3, 16, 16), 2000 + torch.arange(8.0)[:, None]

    def loader(labels):
        def collate(rows):
            return Batch(images[rows], labels[rows], ())

        return DataLoader(range(8), 4, collate_fn=collate)

    module = Classification(**RESNET, num_classes=1, image_size=16, task="regression")
    assert module.monitor == ("val/rmse", "min")
    for labels in (years, years + 50):
        trainer(max_epochs=1, precision="bf16-mixed").fit(module, loader(labels))
        assert output_scales(module.model)[0].mean == 2003.5
    with torch.autocast("cpu"):
        assert len(module.train()(images).unique()) > 4
    with pytest.raises(InputError, match="would round"):
        trainer(precision="bf16-true").fit(module, loader(years))


def test_a_scaled_vit_is_still_a_vit_and_its_maps_are_in_the_labels_units():
    data = Blobs("regression")
    options = {"architecture_options": VIT, "finetune": "head"}
    module = Classification("vit_tiny_patch16_224", **options, **shape(data))
    trained(module, data, 1)
    model, images = module.model.eval(), data.preview(2).images
    assert Rollout()(model, images).values.shape == (2, 1, 4, 4)
    maps = IntegratedGradients(steps=128)(model, images, 1).values
    with torch.no_grad():
        gain = (model(images) - model(model.mean.expand_as(images)))[:, 1]
    assert gain.abs().min() > 5
    torch.testing.assert_close(maps.sum((1, 2, 3)), gain, rtol=0.1, atol=0)


def test_bcos_contributions_add_up_to_the_prediction_less_the_mean():
    data = Blobs("regression")
    module = BCos(**BCOS, **shape(data))
    trained(module, data, 1)
    images, targets = data.preview(2).images, torch.tensor([[0, 1]] * 2)
    total = module.eval().attribute(images, targets).sum((2, 3))
    torch.testing.assert_close(total + whole(data, "train").labels.mean(0), module(images))
    assert module.colour_explanation(images, targets).shape == (2, 2, 4, 16, 16)


class Plain(ImportanceNet):
    def __init__(self, patch_size, grid):
        super().__init__(patch_size, grid)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "multiclass"}, "single-label model, and Blobs is multi-label data"),
        ({"task": "regression"}, "task='multilabel'"),
        ({"channels": 3}, "3 channels, and those of Blobs have 1"),
        ({"num_classes": 2, "class_names": None}, "num_classes=3"),
    ],
)
def test_data_of_another_kind_is_refused_before_the_first_step(change, message):
    data, fitting = Blobs(), trainer(max_epochs=1)
    module = IA(**NARROW, **shape(data) | change)
    with pytest.raises(InputError, match=message):
        fitting.fit(module, data)
    if change != {"task": "regression"}:  # Labels of 0 and 1 are also quantities.
        with pytest.raises(InputError, match="shape"):
            trainer().fit(module, Blobs().train_dataloader())
    assert fitting.global_step == module.global_step == 0


def test_settings_that_cannot_work_are_refused():
    tags, ages = shape(Blobs()), shape(Blobs("regression"))
    grey = IA(**NARROW, **tags)
    for message, build in {
        "label_smoothing would do nothing": lambda: IA(**NARROW, **ages, label_smoothing=0.1),
        "channels is 0": lambda: IA(**NARROW, **tags | {"channels": 0}),
        "trained on images of 1 channel": lambda: EA(grey, **tags | {"channels": 3}),
        "each channel: 1": lambda: PA(grey, blank_colour=(0, 0, 0), **RESNET, **tags),
        "does not take channels": lambda: IA(4, importance_net=f"{__name__}.Plain", **tags),
    }.items():
        with pytest.raises(InputError, match=message):
            build()
    with pytest.raises(InputError, match="task='regression'"):
        trainer().fit(
            IA(**NARROW, **ages | {"task": "multilabel"}), Blobs("regression").train_dataloader()
        )
    with pytest.raises(DataError, match="No label is both present and absent"):
        trainer().fit(grey, OneValidationImage())


class OneValidationImage(Blobs):
    def list_samples(self):
        splits = super().list_samples()
        return splits | {"val": splits["val"][:1]}


def test_a_checkpoint_without_a_task_is_multiclass_and_continues_no_other(tmp_path):
    module = IA(**NARROW, num_classes=3, image_size=16)
    checkpoint = {"state_dict": module.state_dict()}
    module.on_save_checkpoint(checkpoint)
    for name in ("task", "channels"):
        del checkpoint[HEADER]["settings"][name]
    torch.save(checkpoint, tmp_path / "old.ckpt")
    assert lx.load_classifier(tmp_path / "old.ckpt").stated_task == "multiclass"
    with pytest.raises(CheckpointError, match="task='multiclass'"):
        IA(**NARROW, num_classes=3, image_size=16, task="multilabel").check_continues(
            checkpoint, ""
        )
    with pytest.raises(InputError, match="3 channels, and this model takes 1"):
        Learned(tmp_path / "old.ckpt").check(grey_classifier("multiclass"))


def grey_classifier(task):
    layers = [nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 3, 2), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    return Classifier(network, [0.5], [0.1], (16, 16), task=task)


def test_aha_learns_from_a_multi_label_models_sigmoids_and_refuses_the_rest():
    data, model, small = (
        Blobs(count=16),
        grey_classifier("multilabel"),
        {"width": 4, "grid_sizes": (2, 4)},
    )
    module = AHA(model, **small)
    trainer(max_epochs=1, limit_val_batches=1).fit(module, data)
    batch = data.preview(2)
    with torch.no_grad():
        sigmoids = model(batch.images).sigmoid()
    torch.testing.assert_close(module.predict_step(batch, 0).probabilities, sigmoids)
    passes = MaskedPasses(model, batch.images, batch.images, torch.tensor([[1]] * 2), 4)
    torch.testing.assert_close(passes(torch.ones(2, 1, 16, 16))[:, 0], sigmoids[:, 1])
    with pytest.raises(InputError, match="no meaning for a regression"):
        AHA(grey_classifier("regression"), **small)
    with pytest.raises(InputError, match="no meaning for a multi-label"):
        AHA(model, target="label", **small)
    with pytest.raises(InputError, match="does not state its task"):
        trainer(max_epochs=1).fit(AHA(grey_classifier(None), **small), data)
