"""Copies of an image stay in one split, and distinct images are not taken for copies."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from lightning_xai.core import DataError
from lightning_xai.data import (
    CUB,
    Cars,
    Folder,
    Grid,
    ImageNet,
    Imagenette,
    Pets,
    hashing,
    mtimes,
)
from lightning_xai.data.splits import SPLITS
from tests.data import layouts


def scene(*seed):
    """Smooth shapes with a fine grain, as a photograph has."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(256, size=(5, 6, 3), dtype=np.uint8))
    pixels = np.asarray(coarse.resize((80, 64), Image.Resampling.BICUBIC))
    return Image.fromarray((pixels + rng.normal(0, 3, (64, 80, 1))).clip(0, 255).astype(np.uint8))


COPIES = {
    "png": lambda image, path: image.save(path),
    "bmp": lambda image, path: image.save(path),
    "jpg": lambda image, path: image.save(path, quality=60),
    "webp": lambda image, path: image.save(path, quality=80),
    "small.jpg": lambda image, path: image.resize((48, 38)).save(path, quality=85),
    "square.png": lambda image, path: image.resize((112, 112)).save(path),
}


def write_scenes(folder, count=20, seed=0, classes="ab"):
    for name in classes:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for at in range(count):
            scene(seed, ord(name), at).save(folder / name / f"{name}{seed}-{at}.png")
    return folder


def ids(data, split):
    return [sample.id for sample in data.dataset(split).samples]


@pytest.mark.parametrize("seed", range(4))
def test_no_held_out_split_separates_copies_under_any_renaming(tmp_path, seed):
    rng, originals = np.random.default_rng(seed), {}
    for number in range(30):
        for kind in rng.choice(list(COPIES), rng.integers(1, 5)):
            # Now and then, a copy is even filed under another class.
            name = f"{'abc'[(number + (rng.random() < 0.1)) % 3]}/{rng.integers(10**9)}.{kind}"
            (tmp_path / name).parent.mkdir(exist_ok=True)
            COPIES[kind](scene(seed, number), tmp_path / name)
            originals[name] = number
    for split_seed in range(3):
        data = Folder(root=tmp_path, test_fraction=0.3, val_fraction=0.2, split_seed=split_seed)
        found = [{originals[name] for name in ids(data, split)} for split in SPLITS]
        assert sum(map(len, found)) == 30
        assert sorted(name for split in SPLITS for name in ids(data, split)) == sorted(originals)
        assert len(ids(data, "test")) == pytest.approx(0.3 * len(originals), abs=3)
    assert len(set(data.catalogue().groups)) == 30


def marked(at):
    pixels = np.full((64, 64, 3), 200, np.uint8)
    pixels[8 + 4 * (at // 6) :][:4, 8 + 4 * (at % 6) :][:, :4] = 0
    return pixels


def exposure(at):
    grain = np.random.default_rng(at).normal(0, 6, (64, 80, 1))
    return (np.asarray(scene(0)) + grain).clip(0, 255).astype(np.uint8)


def dark_scan(at):
    return (np.asarray(scene(0))[..., 0] * (1 + at / 4)).astype(np.uint16)


@pytest.mark.parametrize("draw", [marked, exposure, lambda at: dark_scan(4 * 2**at % 999)])
def test_images_that_look_alike_are_not_copies(tmp_path, draw):
    for at in range(6):
        layouts.save(tmp_path / "ab"[at % 2] / f"{at}.png", draw(at))
    assert len(set(Folder(root=tmp_path).catalogue().groups)) == 6


def test_overlap_is_taken_out_of_the_later_split_counted_and_printed(tmp_path, caplog):
    for seed, split in enumerate(SPLITS):
        write_scenes(tmp_path / split, 4, seed, "abcd")
    for source, target in ("train", "val"), ("train", "test"), ("val", "test"):
        with Image.open(min((tmp_path / source / "a").glob("a*"))) as image:
            COPIES["small.jpg"](image, tmp_path / target / "a" / f"of-{source}.jpg")
    data = Folder(root=tmp_path)
    assert data.describe()["overlap"] == {"val": 1, "test": 2}
    assert [len(ids(data, split)) for split in SPLITS] == [16, 16, 16]
    assert "Leaving out 2 of Folder's test images" in caplog.text
    assert "test/a/of-train.jpg is a copy of train/a/a0-0.png" in caplog.text
    assert Grid(data).describe()["overlap"] == {"val": 1, "test": 2}
    assert "of-" not in "".join(ids(Grid(data), "test"))


def test_a_test_folder_that_repeats_the_training_folder_is_refused(tmp_path):
    shutil.copytree(write_scenes(tmp_path / "train", 6), tmp_path / "test")
    with pytest.raises(DataError, match="no test images left: all 12 are training"):
        Folder(root=tmp_path).setup("fit")


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        (Pets, layouts.write_pets),
        (CUB, layouts.write_cub),
        (Cars, layouts.write_cars),
        (Imagenette, layouts.write_imagenette),
        (ImageNet, layouts.write_imagenet),
    ],
)
def test_an_official_test_split_loses_its_copies_of_training_images(tmp_path, kind, write):
    write(tmp_path)
    before = kind(root=tmp_path)
    trained, tested = (before.dataset(split).samples[0] for split in ("train", "test"))
    shutil.copy(trained.image, tested.image)
    after = kind(root=tmp_path)
    assert ids(after, "test") == ids(before, "test")[1:]
    assert after.describe()["overlap"]["test"] == 1


def test_contents_change_with_all_that_a_model_is_given_but_not_with_the_place(tmp_path):
    folder = write_scenes(tmp_path / "here", 6)
    mask = layouts.save(folder / "masks" / "a0-0.png", np.eye(64, 80, dtype=bool))
    seen = [Folder(root=folder).describe()]
    assert Folder(root=shutil.copytree(folder, tmp_path / "there")).describe() == seen[0]
    seen.append(Folder(root=folder, split_seed=1).describe())
    for change in (
        lambda: scene(99).save(folder / "a" / "a0-1.png"),
        lambda: layouts.save(mask, ~np.eye(64, 80, dtype=bool)),
        lambda: (folder / "b" / "b0-0.png").rename(folder / "a" / "b0-0.png"),
        lambda: (folder / "b").rename(folder / "c"),
    ):
        change()
        seen.append(Folder(root=folder).describe())
    assert len({one["contents"] for one in seen}) == len(seen)
    assert seen[0]["digest"] == seen[2]["digest"] == seen[3]["digest"]


def test_a_file_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_XAI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(mtimes, "TICK_SECONDS", -1)
    folder, read, hash_file = write_scenes(tmp_path / "images", 4), [], hashing._hash_file
    Folder(root=folder).describe()
    monkeypatch.setattr(hashing, "_hash_file", lambda *a: read.append(a[0].name) or hash_file(*a))
    scene(99).save(folder / "a" / "a0-1.png")
    Folder(root=folder).describe()
    assert read == ["a0-1.png"]


@pytest.mark.parametrize("seed", range(3))
def test_many_copies_of_one_size_do_not_hide_those_of_another(tmp_path, seed):
    for number, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        whole = scene(seed, number)
        for image in whole, whole.resize((40, 32), Image.Resampling.NEAREST):
            for quality in range(84, 96):
                image.save(tmp_path / name / f"{image.width}-{quality}.jpg", quality=quality)
    assert len(set(Folder(root=tmp_path).catalogue().groups)) == 2


def test_strokes_that_differ_a_little_all_along_are_not_copies(tmp_path):
    """As with two people's handwritten 1, no single place tells them apart."""
    for at in range(6):
        canvas = Image.new("L", (280, 280))
        ImageDraw.Draw(canvas).line((140 - 7 * at, 40, 140 + 7 * at, 240), 255, 26)
        (folder := tmp_path / "ab"[at % 2]).mkdir(exist_ok=True)
        for suffix in "png", "jpg":
            canvas.reduce(10).save(folder / f"{at}.{suffix}")
    assert np.bincount(Folder(root=tmp_path).catalogue().groups).tolist() == [2] * 6


def test_a_picture_that_was_shrunk_and_enlarged_again_is_a_copy(tmp_path):
    for number, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        sharp = scene(number).resize((8, 8)).resize((32, 32), Image.Resampling.NEAREST)
        sharp.save(tmp_path / name / "sharp.png")
        soft = sharp.resize((16, 16)).resize((32, 32), Image.Resampling.BILINEAR)
        soft.save(tmp_path / name / "soft.png")
    assert len(set(Folder(root=tmp_path).catalogue().groups)) == 2
