import json

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import nn
from torchvision import transforms

from lightning_xai import Classifier, InputError, load_classifier
from lightning_xai.cli.main import main
from lightning_xai.data import Folder, Grid, Synthetic
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.pairing import match_preprocessing
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import Passes


def model(classes=8, **view):
    network = nn.Sequential(nn.Conv2d(3, classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return Classifier(network, **view)


@pytest.fixture
def images(tmp_path):
    for label in range(2):
        (folder := tmp_path / "images" / "ab"[label]).mkdir(parents=True)
        for index in range(12):
            pixels = np.random.default_rng([label, index]).integers(0, 256, (40, 60, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    return tmp_path / "images"


def test_a_model_gets_its_own_size_crop_and_filter(images):
    own = model(2, image_size=(16, 16), crop_fraction=0.8, interpolation="bicubic")
    data = Folder(root=str(images))
    batch = match_preprocessing(own, data, None)[1].preview(1, "test")
    steps = [
        transforms.CenterCrop(32),
        transforms.Resize(16, transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
    ]
    with Image.open(images / batch.ids[0]) as picture:
        torch.testing.assert_close(batch.images[0], transforms.Compose(steps)(picture))
    assert data.image_size == 224


def test_what_the_data_is_given_holds():
    own = model(image_size=(24, 24), crop_fraction=0.8, interpolation="bicubic")
    sized = match_preprocessing(own, Synthetic(image_size=32), None)[1]
    assert (sized.image_size, sized.crop_fraction) == (32, 0.8)
    whole = match_preprocessing(own, Synthetic(resize="squash"), None)[1]
    assert list(whole.view.values()) == [24, "squash", 1, "bilinear"]


def test_each_cell_of_a_grid_has_the_models_size():
    grids = match_preprocessing(model(image_size=(24, 24)), Grid(Synthetic(test_size=8)), None)[1]
    assert grids.preview(1, "test").images.shape == (1, 3, 48, 48)


def test_a_model_of_oblong_images_is_not_given_squares_unasked():
    with pytest.raises(InputError, match=r"24×32.*image_size"):
        match_preprocessing(model(image_size=(24, 32)), Synthetic(), None)


def test_a_model_of_padded_images_is_not_given_squashed_ones_unasked():
    padded = model(image_size=(24, 24), crop_mode="border")
    with pytest.raises(InputError, match=r"padded.*resize"):
        match_preprocessing(padded, Synthetic(), None)
    assert match_preprocessing(padded, Synthetic(resize="squash"), None)[1].image_size == 24


def test_an_unknown_size_is_stored_as_an_assumption(tmp_path):
    data = Synthetic(test_size=2)
    evaluation = Evaluation(model(), data, {"s": Saliency()}, {"p": Passes()}, tmp_path)
    Trainer(logger=False, accelerator="cpu").test(evaluation, verbose=False)
    assumed = json.loads((tmp_path / "protocol.json").read_text())["classifier"]["assumptions"]
    assert any("size" in text and "64" in text for text in assumed)


def test_a_run_is_tested_and_evaluated_as_it_was_trained(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    data = ["--config=data/folder.yaml", "--data.root=images", "--trainer.accelerator=cpu"]
    view = ["--data.image_size=32", "--data.resize=squash", "--data.crop_fraction=0.7"]
    fit = ["fit", "--config=classifier.yaml", *data, *view, "--trainer.max_epochs=1"]
    assert main([*fit, "--run_dir=run"]) == 0
    assert load_classifier("run").crop_mode == "squash"
    scoring = ["--evaluation.classifier=run", "--evaluation.metrics=[passes]", "--run_dir=scores"]
    assert main(["evaluate", *data, *scoring]) == 0
    assert main(["test", "--config=classifier.yaml", *data, "--ckpt_path=run", "--run_dir=t"]) == 0

    def chances(folder):
        return np.genfromtxt(f"{folder}/predictions.csv", delimiter=",", names=True)["probability"]

    for folder in ("scores", "t"):
        np.testing.assert_allclose(chances(folder), chances("run"), atol=1e-4)
