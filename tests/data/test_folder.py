import unicodedata

import pytest

from lightning_xai.core import DataError
from lightning_xai.data import Folder
from tests.data.layouts import (
    check,
    everything,
    object_mask,
    photo,
    save,
    write_class_folders,
    write_lines,
    write_my_images,
)

CLASSES = {"ant": 0, "bee": 1}


def test_class_folders_are_split_three_ways(tmp_path):
    folder = write_my_images(tmp_path)
    (folder / "empty").mkdir()
    for clutter in (".DS_Store", "ant/._0_0.jpg", "__MACOSX/ant/0_0.jpg", "README.txt"):
        write_lines(folder / clutter, ["clutter"])
    data = Folder(root=folder)
    assert data.class_names == ["ant", "bee", "cow"]
    check(data, [28, 4, 4], masks=False)


@pytest.mark.parametrize(
    ("names", "sizes"),
    [(["Valid", "test"], [20, 6, 6]), (["val"], [18, 6, 2]), (["test"], [18, 2, 6])],
)
def test_given_splits_are_kept_and_the_others_held_out(tmp_path, names, sizes):
    write_class_folders(tmp_path / "train", CLASSES, 10)
    for name in names:
        write_class_folders(tmp_path / name, CLASSES, 3)
    check(Folder(root=tmp_path), sizes, masks=False)


def test_a_class_may_be_called_train_and_numbers_sort_by_value(tmp_path):
    words = write_class_folders(tmp_path / "words", {"bus": 0, "train": 1}, 5)
    check(Folder(root=words), [8, 1, 1], masks=False)
    numbers = write_class_folders(tmp_path / "numbers", {"2": 0, "10": 1}, 5)
    check(Folder(root=numbers), [8, 1, 1], masks=False)


@pytest.mark.parametrize("pattern", ["{0.parent.name}/{0.stem}.png", "{0.stem}_mask.PNG"])
def test_masks_are_found_by_name(tmp_path, pattern):
    for image in list(write_class_folders(tmp_path, CLASSES, 5).rglob("*.jpg")):
        save(tmp_path / "masks" / pattern.format(image), object_mask())
    check(Folder(root=tmp_path), [8, 1, 1], masks=True)


@pytest.mark.parametrize("given", ["folder", "file", "option"])
def test_a_csv_gives_labels_splits_and_masks(tmp_path, given):
    lines = ["path;label;split;mask"]
    for number, split in enumerate(["train"] * 4 + ["val", "test"]):
        name = f"été {number}"
        save(tmp_path / unicodedata.normalize("NFD", f"photos/{name}.jpg"), photo(number % 2, name))
        save(tmp_path / "outlines" / f"{name}.png", object_mask())
        lines.append(f"photos\\{name}.jpg;{number % 2}.0;{split};outlines/{name}.png")
    table = write_lines(tmp_path / ("labels.csv" if given == "folder" else "mine.csv"), lines)
    labels = table.name if given == "option" else None
    data = Folder(labels, root=table if given == "file" else tmp_path)
    assert data.class_names == ["0", "1"]
    check(data, [4, 1, 1], masks=True)
    assert everything(data)[0].id == "photos/été 0.jpg"

    (tmp_path / "outlines" / "été 5.png").unlink()
    with pytest.raises(DataError, match="1 of the 6 masks"):
        Folder(root=table).setup()
    check(Folder(root=table, allow_missing=True), [4, 1, 1], masks=False)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "no images"),
        (["ant/1.jpg"], "only the class 'ant'"),
        (["1.jpg", "ant/1.jpg", "bee/1.jpg"], r"1\.jpg is not in a class's folder"),
        (["ant/1.jpg", "bee/1.jpg"], "too few images"),
        (["ant/1.jpg", "ant/2.jpg", "bee/1.jpg"], "too few images"),
        (["train/ant/1.jpg", "val/ant/2.jpg", "test/Ant/3.jpg"], "class 'Ant'.*spelling"),
        (["ant/1.jpg", "bee/1.jpg", "masks/1.png"], "could belong to ant/1.jpg or to bee/1.jpg"),
        (["ant/1.jpg", "bee/1.jpg", "masks/2.png"], "No mask .* is named after an image"),
    ],
)
def test_an_unusable_folder_names_the_cause(tmp_path, files, cause):
    for name in files:
        save(tmp_path / name, photo(0, name))
    with pytest.raises(DataError, match=cause):
        Folder(root=tmp_path).setup()
