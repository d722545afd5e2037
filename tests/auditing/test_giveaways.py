"""Giveaways that are planted in files must be found and named, and chance must not be."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

from lightning_xai.auditing.file_properties import Measure, jpeg_quality, read_header
from lightning_xai.auditing.giveaways import check_data, find_giveaways
from lightning_xai.auditing.predictions import predict
from lightning_xai.core import Classifier
from lightning_xai.evaluation.pairing import load_pair

NAMES = ["beagle", "boxer", "pug"]


def checked(source):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
    model, data = load_pair(Classifier(network, image_size=(8, 8), class_names=NAMES), source)
    checks = check_data(data, *predict(model, data))
    json.dumps(checks.stored(), allow_nan=False)
    return checks


def write(folder, count=20, seed=0, size=None, mode="RGB", tint=0, suffix="jpg", **options):
    """Write noise of random sizes. The options change only the pugs."""
    random = np.random.default_rng(seed)
    for name in NAMES:
        (folder / name).mkdir(parents=True)
        for at in range(count):
            is_pug = name == "pug"
            shape = size[::-1] if is_pug and size else random.integers(24, 48, 2)
            pixels = random.integers(0, 180, (*shape, 3), np.uint8)
            pixels[..., 0] += tint if is_pug else 0
            picture = Image.fromarray(pixels).convert(mode if is_pug else "RGB")
            path = folder / name / f"{at}.{suffix if is_pug else 'jpg'}"
            picture.save(path, **options if is_pug else {})
    return folder


def exif(**tags):
    values = Image.Exif()
    values.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return values


@pytest.mark.parametrize(
    ("options", "name", "words"),
    [
        ({"size": (36, 30)}, "size", "is 36 × 30 pixels, and none of the others are."),
        ({"size": (90, 20)}, "aspect ratio", "is at least 4.50 times as wide as high, and none"),
        ({"suffix": "png"}, "format", "is stored as PNG, and none of the others are."),
        ({"mode": "L"}, "colour mode", "is stored in grey, and none of the others are."),
        (
            {"quality": 40},
            "JPEG quality",
            "has a quality of at most 40, and none of the others do.",
        ),
        ({"comment": b"x" * 9000}, "file size per pixel", "takes at least"),
        ({"exif": exif(Make="Nikon", Model="D70\0")}, "camera", "has 'Nikon D70' as the camera"),
        ({"exif": exif(Software="GIMP")}, "software", "has 'GIMP' as the software"),
        ({"tint": 60}, "mean colour", "has a mean"),
    ],
)
def test_a_planted_giveaway_is_found_and_described(tmp_path, options, name, words):
    found = {one.name: one for one in checked(write(tmp_path, **options)).giveaways if one.found}
    assert found[name].class_name == "pug"
    assert found[name].accuracy > 0.9
    assert f"image of 'pug' {words}" in found[name].sentence
    assert found[name].sentence.startswith("Every ")


def test_clean_files_give_nothing_away(tmp_path):
    checks = checked(write(tmp_path))
    assert len(checks.giveaways) == 4
    assert not any(one.found for one in checks.giveaways)
    assert checks.across_splits == checks.different_labels == checks.not_tested == []


def test_too_few_images_are_said_to_be_untested(tmp_path):
    checks = checked(write(tmp_path, 4, suffix="png"))
    assert not checks.giveaways
    assert "not looked for in 'beagle', 'boxer' and 'pug'" in checks.not_tested[0]


def test_images_in_memory_are_checked_by_their_pixels():
    labels, images = torch.arange(60) % 3, torch.rand(60, 3, 8, 8) / 2
    images[labels == 1] += 0.4
    checks = checked(torch.utils.data.TensorDataset(images, labels))
    (colour,) = checks.giveaways
    assert (colour.found, colour.class_name) == (True, "boxer")
    assert "brightness of at least 16" in colour.sentence
    assert "no header was checked" in checks.not_tested[0]


def test_copies_are_listed_in_pairs(tmp_path):
    for seed, split in enumerate(("train", "val", "test")):
        write(tmp_path / split, 3, seed)
    Image.open(tmp_path / "train/pug/0.jpg").save(tmp_path / "test/pug/again.png")
    shutil.copy(tmp_path / "test/boxer/1.jpg", tmp_path / "test/pug/twin.jpg")
    for name in NAMES:
        (tmp_path / "test" / name / "empty.jpg").touch()
    checks = checked(tmp_path)
    ((across,), (different,)) = checks.across_splits, checks.different_labels
    assert across.ids == ("train/pug/0.jpg", "test/pug/again.png")
    assert (across.splits, checks.left_out) == (("train", "test"), {"test": 1})
    assert different.ids == ("test/boxer/1.jpg", "test/pug/twin.jpg")
    assert different.labels == ("boxer", "pug")


@pytest.mark.parametrize("quality", [25, 50, 75, 90, 95])
def test_the_quality_is_the_one_that_the_file_was_saved_with(quality):
    stream = io.BytesIO()
    Image.new("RGB", (8, 8)).save(stream, "JPEG", quality=quality)
    assert jpeg_quality(Image.open(stream).quantization[0]) == quality


def test_damaged_metadata_and_other_formats_stop_nothing(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")
    np.save(tmp_path / "b.npy", np.zeros((4, 4), np.uint8))
    assert read_header(tmp_path / "a.jpg").camera == "none"
    assert read_header(tmp_path / "b.npy").format == "NumPy"
    assert read_header(tmp_path / "gone.png").format is None


def least_p(values, labels, groups, seed):
    measures = [Measure("a", one, "is {}".format) for one in values]
    members = labels[:, None] == np.arange(3)
    return min(one.p for one in find_giveaways(measures, members, groups, NAMES, seed)[0])


def test_chance_is_rarely_significant_even_when_a_patients_images_share_a_camera():
    random, groups, alarms = np.random.default_rng(0), np.arange(45).repeat(10), np.zeros(2)
    for seed in range(150):
        labels = random.permutation(np.arange(45) % 3)[groups]
        cameras = random.choice(list("abcd"), 45).astype(object)
        values = [random.random(45)[groups], cameras[groups]]
        alarms += [least_p(values, labels, one, seed) <= 0.05 for one in (groups, np.arange(450))]
    assert alarms[0] <= 0.05 * 150
    assert alarms[1] > 0.5 * 150


def test_the_p_value_of_a_perfect_rule_is_that_of_drawing_the_class_by_chance():
    labels = np.arange(36) % 3
    p = least_p([(labels == 0).astype(float)], labels, np.arange(36), 0)
    # Each half has 18 images, 6 of them of the class. There are 2 tries for each of 3 classes.
    assert p == pytest.approx(6 / 18_564)


def test_a_class_that_lacks_what_all_others_share_is_described_by_that():
    labels = np.arange(120) % 3
    values = np.array([f"w{at}" if at % 3 == 2 else "usual" for at in range(120)], object)
    members, measure = labels[:, None] == np.arange(3), Measure("size", values, "is {}".format)
    (found,), _ = find_giveaways([measure], members, np.arange(120), NAMES, 0)
    assert found.sentence == "No image of 'pug' is usual, and all of the others are."
