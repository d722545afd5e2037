"""What nobody stated about a model is listed, and printed once."""

import json

import pytest
import timm
import torch
from torch import nn

from lightning_xai import load_classifier
from lightning_xai.cli.main import main
from lightning_xai.data import Synthetic
from lightning_xai.evaluation import Evaluation
from lightning_xai.experiments.experiment import Experiment
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import Passes
from tests.models.test_loading import NAME, trained

GIVEN = {
    "mean": (0.1, 0.2, 0.3),
    "std": (0.4, 0.5, 0.6),
    "image_size": 32,
    "class_names": [f"class {index}" for index in range(1000)],
}


def subjects(model):
    return [text.split(" assumed ")[0].split()[1] for text in model.assumptions]


def printed(caplog):
    return [record.getMessage() for record in caplog.records if "lightning_xai" in record.name]


@pytest.fixture
def weights(tmp_path):
    torch.save(trained(num_classes=1000).state_dict(), tmp_path / "weights.pt")
    return tmp_path / "weights.pt"


def test_own_weights_list_each_value_that_they_take_from_their_architecture(weights, caplog):
    model, config = load_classifier(weights, architecture=NAME), timm.get_pretrained_cfg(NAME)
    values = [str(config.mean), str(config.std), "160×160", "95%", "ImageNet's"]
    assert all(value in text for value, text in zip(values, model.assumptions, strict=True))
    assert printed(caplog) == list(model.assumptions)


@pytest.mark.parametrize("name", GIVEN)
def test_a_setting_that_is_given_at_once_or_later_is_not_assumed(weights, name):
    expected = {"mean", "std", "image", "crop", "class"} - {name.partition("_")[0]}
    given, first = {name: GIVEN[name]}, load_classifier(weights, architecture=NAME)
    assert set(subjects(load_classifier(weights, architecture=NAME, **given))) == expected
    assert set(subjects(load_classifier(first.network, **given))) == expected
    assert set(subjects(load_classifier(first, **given))) == expected
    assert len(first.assumptions) == 5


def test_a_folder_is_trusted_for_what_it_states(tmp_path):
    timm.models._hub.save_for_hf(trained(num_classes=1000), tmp_path, safe_serialization=True)
    assert subjects(load_classifier(tmp_path)) == ["class"]
    (tmp_path / "config.json").write_text(json.dumps({"architecture": NAME}))
    assert subjects(load_classifier(tmp_path)) == ["mean", "std", "image", "crop", "class"]


@pytest.mark.parametrize("loaded", [True, False])
def test_an_evaluation_prints_only_what_has_not_been_printed(tmp_path, caplog, loaded):
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    source = load_classifier(network) if loaded else network
    data = Synthetic(test_size=2, resize="crop" if not loaded else None)
    model = Evaluation(source, data, {"s": Saliency()}, {"p": Passes()}, tmp_path).model
    assert printed(caplog) == list(model.assumptions)
    assert "pixels in [0, 1]" in model.assumptions[0]
    assert ("crop" in subjects(model)) == loaded


def test_a_size_that_reaches_aha_through_the_data_is_still_assumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    torch.save(trained(num_classes=8).state_dict(), "weights.pt")
    options = ["--model=AHA", "--data=Synthetic", "--model.classifier=weights.pt"]
    command = Experiment("fit", [*options, f"--model.classifier_options={{architecture: {NAME}}}"])
    command.resolve_stage(train=False)
    assert subjects(command.new_model().model) == ["mean", "std", "image", "crop"]


def test_evaluate_prints_each_assumption_once_and_stores_it(tmp_path, monkeypatch, caplog, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    torch.save(trained(num_classes=8).state_dict(), "weights.pt")
    options = ["--evaluation.classifier=weights.pt", "--evaluation.metrics=[passes]"]
    options += [f"--evaluation.classifier_options={{architecture: {NAME}}}", "--run_dir=scores"]
    options += ["--evaluation.images=2", "--data=Synthetic", "--trainer.accelerator=cpu"]
    assert main(["evaluate", *options]) == 0
    stored = json.loads((tmp_path / "scores/protocol.json").read_text())["classifier"]
    output = "".join([*printed(caplog), *capsys.readouterr()])
    assert [output.count(text) for text in stored["assumptions"]] == [1] * 4
