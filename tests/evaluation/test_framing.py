import io
import json

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from PIL import Image
from torch import nn
from torchvision import transforms

from lightning_xai import Classifier, InputError, explain, load_classifier
from lightning_xai.cli.main import main
from lightning_xai.data import Folder, Grid, Synthetic
from lightning_xai.data.transforms import EvaluationTransform
from lightning_xai.evaluation import Evaluation
from lightning_xai.evaluation.pairing import match_preprocessing
from lightning_xai.explainers import Saliency
from lightning_xai.metrics import Deletion, Passes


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
        transforms.Resize(20, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(16),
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


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_evaluate_and_explain_show_a_model_the_pixels_of_its_own_loader(
    tmp_path, interpolation, crop_mode
):
    shapes = [(60, 80), (60, 82), (83, 60), (85, 60), (61, 87), (300, 400), (9, 12)]
    for index, shape in enumerate(shapes):
        (folder := tmp_path / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(index).integers(0, 256, (*shape, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")
    view = {"crop_fraction": 0.875, "interpolation": interpolation, "crop_mode": crop_mode}
    own = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), image_size=(16, 16), **view)
    scaled = 18 if crop_mode == "center" else (18, 18)
    resize = transforms.Resize(scaled, transforms.InterpolationMode(interpolation))
    loader = transforms.Compose([resize, transforms.CenterCrop(16), transforms.ToTensor()])

    data = Folder(root=str(tmp_path / "images")).for_evaluation()
    batch = match_preprocessing(own, data, None)[1].preview(len(shapes), "test")
    files = [tmp_path / "images" / name for name in batch.ids]
    expected = torch.stack([loader(Image.open(io.BytesIO(file.read_bytes()))) for file in files])
    assert len(expected) == len(shapes)
    assert torch.equal(batch.images, expected)
    found = explain(own, files, "centre", resize="crop", progress=False).probabilities
    torch.testing.assert_close(found, own(expected).softmax(1).detach())


@pytest.mark.parametrize("library", ["opencv", "torchvision", "transformers"])
def test_a_mask_and_a_box_stay_on_their_image(library):
    mask = np.zeros((90, 150), np.uint8)
    mask[20:50, 60:100] = 1
    transform = EvaluationTransform(30, "crop", 0.8, library=library)
    image, moved = transform(np.dstack([255 * mask] * 3), mask)
    assert ((image[..., 0] > 127) == moved).mean() > 0.98
    left, top, right, bottom = transform.box(mask.shape)
    rows, columns = (np.flatnonzero(moved.any(axis)) for axis in (1, 0))
    assert 90 * (top + rows[0] / 30 * (bottom - top)) == pytest.approx(20, abs=1.5)
    assert 150 * (left + columns[0] / 30 * (right - left)) == pytest.approx(60, abs=1.5)


def test_an_evaluation_that_opencv_resized_goes_on_with_the_same_pixels(images, tmp_path):
    own, out = model(2, image_size=(16, 16)), tmp_path / "run"

    def scored(metrics, data=None, **options):
        data = data or Folder(root=str(images))
        evaluation = Evaluation(own, data, {"s": Saliency()}, metrics, out, **options)
        Trainer(logger=False, accelerator="cpu").test(evaluation, verbose=False)
        return json.loads((out / "protocol.json").read_text())

    loaded, data = match_preprocessing(own, Folder(root=str(images)), None)
    protocol = scored({"p": Passes()}, data=data.resized_by("opencv"), loaded=loaded)
    assert protocol["data"].pop("library") == "opencv"
    (out / "protocol.json").write_text(json.dumps(protocol))
    again = scored({"p": Passes(), "d": Deletion(points=2)})
    assert again["data"]["digest"] == protocol["data"]["digest"]
