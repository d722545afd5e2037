"""``preprocess`` gives a model what its own library, or its own run, would."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from lightning_xai import Classifier, InputError, load_classifier
from lightning_xai.data import Folder, preprocess
from lightning_xai.methods import Classification
from tests.models.test_huggingface import DINO, MEAN, STD, VIT, save
from tests.models.test_loading import trained

SHAPES = [(50, 75), (91, 56), (20, 20)]


@pytest.fixture
def pictures():
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8)) for shape in SHAPES]


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(3, 32, 32), (3, 24, 40)])
def test_timm(tmp_path, pictures, mode, size):
    network = trained(pretrained_cfg_overlay={"crop_mode": mode, "input_size": size})
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    for index, picture in enumerate(pictures):
        picture.save(tmp_path / f"{index}.png")
    model, expected = load_classifier(network), torch.stack([theirs(one) for one in pictures])
    for images in (tmp_path, pictures, map(np.array, pictures)):
        torch.testing.assert_close(model.normalize(preprocess(model, images)), expected)


@pytest.mark.parametrize(
    ("kind", "processor", "settings"),
    [
        (VIT, "ViT", {"size": {"height": 32, "width": 32}}),
        (DINO, "Bit", {"size": {"shortest_edge": 28}, "crop_size": 24}),
        (DINO, "ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
    ],
)
def test_transformers(tmp_path, pictures, kind, processor, settings):
    cls = type(save(tmp_path, kind))
    build = getattr(transformers, f"{processor}ImageProcessor")
    theirs = build(image_mean=MEAN, image_std=STD, **settings)
    theirs.save_pretrained(tmp_path)
    expected = theirs(pictures, return_tensors="pt")["pixel_values"]
    for model in load_classifier(tmp_path), load_classifier(cls.from_pretrained(tmp_path)):
        # torchvision and Pillow round a resized pixel differently.
        found = model.normalize(preprocess(model, pictures))
        torch.testing.assert_close(found, expected, rtol=0, atol=2.1 / 255 / min(STD))


def test_a_model_that_was_trained_here(tmp_path, pictures):
    for name, picture in zip("abc", pictures, strict=True):
        (tmp_path / "test" / name).mkdir(parents=True)
        picture.resize((5 * picture.width, 5 * picture.height)).save(
            tmp_path / f"test/{name}/0.jpg"
        )
    view = {"image_size": 32, "crop_fraction": 0.8}
    method = Classification(num_classes=3, architecture="test_resnet", pretrained=False, **view)
    batch = Folder(root=str(tmp_path), **view).preview(3, "test")
    model = load_classifier(method, class_names=list("abc"))
    assert not model.assumptions
    files = [tmp_path / name for name in batch.ids]
    torch.testing.assert_close(preprocess(model, files), batch.images)


def test_scans_share_one_scale(tmp_path):
    for name, level in ("a", 819), ("b", 4095):
        Image.fromarray(np.full((8, 8), level, np.uint16)).save(tmp_path / f"{name}.png")
    images = preprocess(Classifier(torch.nn.Flatten(), image_size=(8, 8)), tmp_path)
    assert images.mean((1, 2, 3)).tolist() == pytest.approx([0.2, 1])


@pytest.mark.parametrize(
    ("size", "images", "message"),
    [
        (None, Image.new("RGB", (8, 8)), "Give load_classifier an image_size"),
        ((8, 8), [], "no images"),
        ((8, 8), "absent.png", "absent.png"),
        ((8, 8), np.zeros((8, 8, 3), np.int64), "int64, so its white is not known"),
        ((8, 8), np.full((8, 8, 3), 2.0), "floats must lie in"),
        ((8, 8), torch.zeros(3, 8, 3), "could be first or last"),
        ((8, 8), [(torch.zeros(3, 8, 8), 1)], "Got a tuple"),
    ],
)
def test_bad_input_names_its_cause(size, images, message):
    with pytest.raises(InputError, match=message):
        preprocess(Classifier(torch.nn.Flatten(), image_size=size), images)
