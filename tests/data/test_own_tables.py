"""Folders and tables as users have them: which images, labels and splits come out."""

import random
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.data import Folder, Grid
from lightning_xai.data.datasets.folder.stated_splits import (
    Precedence,
    StatedSplits,
    from_paths,
    merge_stated_splits,
)
from tests.data.layouts import write_lines

COUNT = 12
NUMBERS = range(COUNT)
SPLIT = ["test"] * 4 + ["val"] * 2 + ["train"] * 6
TWO_WAY = ["test"] * 4 + ["train"] * 8
LABEL = ["ant", "bee"] * 6


def draw(root, pattern, splits=SPLIT, numbers=NUMBERS):
    """Write an image for each number, and return their paths from the root."""
    names = [pattern.format(n=n, label=LABEL[n], split=splits[n]) for n in numbers]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 256, (8, 8, 3))
        Image.fromarray(noise.astype(np.uint8)).save(root / name, "PNG")
    return names


def table(file, header, *columns):
    rows = [",".join(map(str, row)) for row in zip(*columns, strict=True)]
    return write_lines(file, [header, *rows] if header else rows)


def stated(root, **options):
    """Return each image's file, class and split, before anything is held out."""
    data = Folder(root=root, **options)
    return {
        sample.image.relative_to(data.folder).as_posix(): (data.class_names[sample.label], split)
        for split, samples in data.list_samples().items()
        for sample in samples
    }


def expected(names, splits=("train",) * COUNT, labels=LABEL):
    return dict(zip(names, zip(labels, splits, strict=True), strict=True))


def flags(*splits, words=("0", "1")):
    return [words[split in splits] for split in SPLIT]


@pytest.mark.parametrize(
    ("header", "columns", "splits"),
    [
        *[(name, [SPLIT], SPLIT) for name in ("partition", "dataset", "Data Set", "fold", "x7")],
        ("usage", [[f"{one.title()} set" for one in SPLIT]], SPLIT),
        ("is_train", [flags("train")], ["test"] * 6 + ["train"] * 6),
        ("use_for_training", [flags("train", "val")], TWO_WAY),
        ("isTest", [flags("test", words=("", "yes"))], TWO_WAY),
        ("is_valid", [flags("test", words=("False", "True"))], ["val"] * 4 + ["train"] * 8),
        ("is_val,is_test", [flags("val"), flags("test")], SPLIT),
        ("train,valid,test", [flags("train"), flags("val"), flags("test")], SPLIT),
        ("kfold,set", [[n % 3 for n in NUMBERS], SPLIT], SPLIT),
        # None of these is a split.
        ("dataset", [["vienna", "queensland"] * 6], ["train"] * COUNT),
        ("vehicle", [["bus", "train", "car"] * 4], ["train"] * COUNT),
        ("covid_test,stage", [flags("test"), [1, 2] * 6], ["train"] * COUNT),
        ("is_valid", [[1] * COUNT], ["train"] * COUNT),
    ],
)
def test_a_column_states_the_split_under_any_heading(tmp_path, header, columns, splits):
    names = draw(tmp_path, "{n}.png")
    table(tmp_path / "labels.csv", f"path,label,{header}", names, LABEL, *columns)
    assert stated(tmp_path) == expected(names, splits)
    assert stated(tmp_path, ignore_splits=True) == expected(names)


@pytest.mark.parametrize(
    ("header", "columns", "cause"),
    [
        ("fold", [[n % 3 for n in NUMBERS]], "'fold'.*'0', '1', '2'.*test_fold"),
        ("subset", [["a", "b"] * 6], "'subset'.*test_fold"),
        ("holdout", [[0, 1] * 6], "'holdout'.*test_fold"),
        ("held_out", [[False, True] * 6], "'held_out'.*test_fold"),
        ("external_test", [["no", "yes"] * 6], "'external_test'.*test_fold"),
        ("cohort", [["training", "external test"] * 6], "'cohort'.*test_fold"),
        ("cohort", [["development", "external validation"] * 6], "'cohort'.*test_fold"),
        ("group", [["train", "holdout"] * 6], "line 3 has the split 'holdout'"),
        ("phase", [["train", "test", "extra"] * 4], "line 4 has the split 'extra'"),
        ("partition", [["train", "test", ""] * 4], "line 4 has no split"),
        ("is_valid", [flags("train", "val")], "marks 8 of 12.*split_column"),
        (
            "is_train,is_test",
            [flags("train", "test"), flags("test")],
            "line 2 is in train and test",
        ),
        ("split,old", [SPLIT, SPLIT[::-1]], "0.png is in the test split by the column 'split'"),
    ],
)
def test_an_ambiguous_split_is_named(tmp_path, header, columns, cause):
    table(
        tmp_path / "labels.csv", f"path,label,{header}", draw(tmp_path, "{n}.png"), LABEL, *columns
    )
    with pytest.raises(DataError, match=cause):
        stated(tmp_path)


def test_options_name_the_columns_and_the_folds(tmp_path):
    names = draw(tmp_path, "{n}.png")
    masks = draw(tmp_path, "outlines/{n}.png")
    folds = [{"test": 2, "val": "1.0", "train": 0}[split] for split in SPLIT]
    columns = NUMBERS, LABEL, folds, masks, SPLIT[::-1], ["x", "y", "z"] * 4
    table(tmp_path / "labels.csv", "scan no,Kind,cv,outline,split,label", *columns)
    options = {"path_column": "Scan No", "label_column": "kind", "mask_column": "outline"}
    options |= {"split_column": "cv", "test_fold": 2, "val_fold": 1}
    assert stated(tmp_path, **options) == expected(names, SPLIT)
    samples = Folder(root=tmp_path, **options).list_samples()["val"]
    assert [one.mask for one in samples] == [tmp_path / name for name in masks[4:6]]
    for option in ("path_column", "label_column", "split_column", "mask_column"):
        with pytest.raises(DataError, match=f"{option} is 'kin'.*Did you mean 'Kind'"):
            stated(tmp_path, **options | {option: "kin"})
    with pytest.raises(DataError, match="No image has the fold '7'"):
        stated(tmp_path, **options | {"test_fold": 7})


@pytest.mark.parametrize(
    "options",
    [
        {"test_fold": 0},
        {"test_fold": 0, "val_fold": "0", "split_column": "cv"},
        {"split_column": "cv", "ignore_splits": True},
        {"label_column": "kind"},
        {"image_folder": "ant"},
    ],
)
def test_an_option_that_would_do_nothing_is_refused(tmp_path, options):
    draw(tmp_path, "{label}/{n}.png")
    with pytest.raises(InputError, match=next(iter(options))):
        stated(tmp_path, **options)


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{label}/{n}.png",
        "{label}/{split}/{n}.png",
        "{split}_set/{label}/{n}.png",
        "seg_{split}/seg_{split}/{label}/{n}.png",
        "Skin_2019_{split}_Input/{label}/{n}.png",
        "{label}/{split}_{n}.png",
    ],
)
def test_paths_state_the_split(tmp_path, pattern, listed):
    names = draw(tmp_path, pattern)
    if listed:
        table(tmp_path / "labels.csv", "path,label", names, LABEL)
    assert stated(tmp_path) == expected(names, SPLIT)


@pytest.mark.parametrize(
    "folders",
    [("bus", "train"), ("bullet_train", "test_tube"), ("blood_test", "blood_test"), ("dev", "dev")],
)
def test_a_folder_that_only_sounds_like_a_split_states_none(tmp_path, folders):
    names = draw(tmp_path, "{split}/{n}.png", folders * 6)
    table(tmp_path / "labels.csv", "path,label", names, LABEL)
    assert stated(tmp_path) == expected(names)


def test_a_column_may_refine_the_folders_but_not_contradict_them(tmp_path):
    names = draw(tmp_path, "{split}/{n}.png", TWO_WAY)
    table(tmp_path / "labels.csv", "path,label,split", names, LABEL, SPLIT)
    assert stated(tmp_path) == expected(names, SPLIT)
    table(tmp_path / "labels.csv", "path,label,split", names, LABEL, SPLIT[::-1])
    with pytest.raises(DataError, match=r"test/0.png is in the train split by.*images' folders"):
        stated(tmp_path)
    assert stated(tmp_path, split_column="split") == expected(names, SPLIT[::-1])
    assert stated(tmp_path, split_column="path") == expected(names, TWO_WAY)
    inside = draw(tmp_path, "train/{n}.png")
    table(tmp_path / "labels.csv", "path,label,split", inside, LABEL, SPLIT)
    assert stated(tmp_path) == expected(inside, SPLIT)


@pytest.mark.parametrize("root", ["", "train.csv", "test.csv"])
@pytest.mark.parametrize("pattern", ["{n}.png", "{split}_images/{n}.png", "{label}/{n}.png"])
def test_a_table_for_each_split(tmp_path, pattern, root):
    names = draw(tmp_path, pattern)
    for split in set(SPLIT):
        own = [n for n in NUMBERS if SPLIT[n] == split]
        table(tmp_path / f"{split}.csv", "image_id,target", own, [LABEL[n] for n in own])
    assert stated(tmp_path / root) == expected(names, SPLIT)


def test_ids_that_start_again_in_each_split_find_their_own_images(tmp_path):
    for split in ("train", "test"):
        draw(tmp_path, f"{split}/{{n}}.png")
    table(tmp_path / "train.csv", "id,label", NUMBERS, LABEL)
    table(tmp_path / "test.csv", "id,label", NUMBERS, LABEL[::-1])
    found = stated(tmp_path)
    assert (found["train/0.png"], found["test/0.png"]) == (("ant", "train"), ("bee", "test"))
    (tmp_path / "train/0.png").unlink()
    with pytest.raises(DataError, match="1 of the 24 images"):
        Folder(root=tmp_path).setup()


@pytest.mark.parametrize("header", ["id", "id,age"])
def test_a_competitions_test_images_have_no_labels_and_are_left_out(tmp_path, caplog, header):
    names = draw(tmp_path, "train/{n}.png")
    draw(tmp_path, "test/{n}.png")
    table(tmp_path / "train.csv", "id,age,label", NUMBERS, NUMBERS, LABEL)
    table(tmp_path / "test.csv", header, *[NUMBERS] * len(header.split(",")))
    table(tmp_path / "sample_submission.csv", "id,label", NUMBERS, ["ant"] * COUNT)
    assert stated(tmp_path) == expected(names)
    assert "test.csv has no labels" in caplog.text

    (tmp_path / "train.csv").rename(tmp_path / "labels.csv")
    with pytest.raises(DataError, match=r"0 could be .*test.0.png or .*train.0.png.*image_folder"):
        stated(tmp_path)
    assert stated(tmp_path, image_folder="train") == expected(names)


@pytest.mark.parametrize("labelled_by", ["table", "folders"])
@pytest.mark.parametrize("way", ["lists", "test list", "splits.csv"])
def test_files_beside_the_labels_state_the_split(tmp_path, way, labelled_by):
    names = draw(tmp_path, "{label}/{n}.png")
    write_lines(tmp_path / "train_log.txt", ["0", "1"])
    if labelled_by == "table":
        table(tmp_path / "labels.csv", "path,label", names, LABEL)
    if way == "splits.csv":
        table(tmp_path / way, "file,part", names, SPLIT)
    else:
        write_lines(tmp_path / "test_list.txt", [f"{n}.png" for n in range(4)])
    if way == "lists":
        write_lines(tmp_path / "meta/trainval.txt", [f"{name} 0" for name in names[4:]])
        write_lines(tmp_path / "meta/val.txt", ["ant/4", "bee/5"])
    assert stated(tmp_path) == expected(names, TWO_WAY if way == "test list" else SPLIT)
    if way == "lists":
        write_lines(tmp_path / "meta/trainval.txt", names[3:])
        with pytest.raises(DataError, match=r"bee/3.png is in both"):
            stated(tmp_path)
        write_lines(tmp_path / "meta/trainval.txt", names[8:])
        with pytest.raises(DataError, match=r"nothing gives the split of ant/6.png \(2 images"):
            stated(tmp_path)


@pytest.mark.parametrize(
    ("file", "lines", "cause"),
    [
        ("splits.csv", ["file,split", "0.png,test,x"], "splits.csv, line 2 has 3 cells"),
        ("splits.csv", ["file,split", "0.png,"], "splits.csv states a split"),
        ("splits.csv", ["file,split", "0.png,test", "0.png,train"], "line 3 lists 0.png again"),
        ("splits.csv", ["file,split", "0.jpg,test", "1.jpg,train"], "lists '0.jpg', which is no"),
        ("splits.json", ['{"test": ["0.png"]}'], "splits.json states a split"),
        ("meta/test.json", ['["0.png"]'], "test.json states a split"),
        ("train_test_split.txt", ["1 0", "2 1"], "train_test_split.txt states a split"),
        ("info.csv", ["id,partition", "0,0", "1,2"], "'partition'.*test_fold"),
        ("test.txt", [], "test.txt lists no images"),
        ("test.txt", ["0.png", "l.png"], "lists 'l.png', which is no image.*allow_missing"),
    ],
)
def test_a_file_that_seems_to_state_a_split_is_never_passed_over(tmp_path, file, lines, cause):
    names = draw(tmp_path, "{label}/{n}.png")
    write_lines(tmp_path / file, lines)
    with pytest.raises(DataError, match=cause):
        stated(tmp_path)
    assert stated(tmp_path, ignore_splits=True) == expected(names)


@pytest.mark.parametrize("labelled_by", ["table", "folders"])
def test_a_second_table_may_have_folds_or_labels_or_no_header(tmp_path, labelled_by):
    names = draw(tmp_path, "{label}/{n}.png")
    if labelled_by == "table":
        table(tmp_path / "labels.csv", "path,label", names, LABEL)
    folds = [{"test": 2, "val": 1, "train": 0}[split] for split in SPLIT]
    file = table(tmp_path / "list_eval_partition.csv", "image_id,partition", NUMBERS, folds)
    options = {"split_column": "partition", "test_fold": 2, "val_fold": 1}
    assert stated(tmp_path, **options) == expected(names, SPLIT)
    table(file, "path,label,split", names, LABEL, SPLIT)
    assert stated(tmp_path) == expected(names, SPLIT)
    table(file, "", names, SPLIT)
    assert stated(tmp_path) == expected(names, SPLIT)
    file.unlink()
    write_lines(tmp_path / "test.txt", ["# held out", "image", *names[:4], "gone.png"])
    assert stated(tmp_path, allow_missing=True) == expected(names, TWO_WAY)


def test_folders_that_are_not_classes_do_not_become_classes(tmp_path):
    draw(tmp_path / "flat", "{split}/{n}.png")
    with pytest.raises(DataError, match="are splits, and their images have no labels"):
        stated(tmp_path / "flat")
    draw(tmp_path / "other", "{split}/{label}/{n}.png", ["train", "train", "holdout"] * 4)
    with pytest.raises(DataError, match="holdout holds the same classes"):
        stated(tmp_path / "other")
    names = draw(tmp_path / "wards", "{split}/{n}.png", ["east"] * 6 + ["west"] * 6)
    table(tmp_path / "wards/train.csv", "path,label", names, LABEL)
    with pytest.raises(DataError, match=r"group the images differently.*labels train.csv"):
        stated(tmp_path / "wards")


def test_images_that_are_all_held_out_can_be_tested_but_not_trained_on(tmp_path):
    names = draw(tmp_path, "{n}.png")
    file = table(tmp_path / "valid.csv", "path,label", names, LABEL)
    assert len(Folder(root=file).dataset("test")) == COUNT
    with pytest.raises(DataError, match=r"valid.csv.*every image .* is held out"):
        Folder(root=file).setup("fit")


@given(st.permutations(list(NUMBERS)), st.integers(0, 99))
def test_the_order_of_rows_and_of_sources_changes_no_split(order, seed):
    ids = [f"{TWO_WAY[n]}/{n}.png" for n in order]
    sources = [
        *from_paths(ids, [LABEL[n] for n in order]),
        StatedSplits("column", [SPLIT[n] for n in order]),
        StatedSplits("table", ["train"] * COUNT, Precedence.TABLE_NAMES),
    ]
    random.Random(seed).shuffle(sources)
    assert merge_stated_splits(sources, ids) == [SPLIT[n] for n in order]


def one_hot(name):
    return [f"{label == name:.1f}" for label in LABEL]


PARTS = ["1"] * 6 + ["2"] * 6
STYLES = {
    "kaggle": ("train_images/a{n}.jpg", "train.csv", "id_code,diagnosis", "a{n}", [LABEL]),
    "ham10000": (
        "HAM10000_images_part_{split}/ISIC_{n}.jpg",
        "HAM10000_metadata.csv",
        "image_id,lesion_id,dx,dataset",
        "ISIC_{n}",
        [NUMBERS, LABEL, ["vidir_modern", "rosendahl"] * 6],
    ),
    "isic": (
        "ISIC_2019_Training_Input/ISIC_{n}.jpg",
        "ISIC_2019_Training_GroundTruth.csv",
        "image,bee,ant,UNK",
        "ISIC_{n}",
        [one_hot("bee"), one_hot("ant"), one_hot("UNK")],
    ),
    "nih": (
        "images_00{split}/images/{n}_000.png",
        "Data_Entry_2017.csv",
        "Image Index,Finding Labels,Patient ID",
        "{n}_000.png",
        [LABEL, NUMBERS],
    ),
    "dotted ids": ("scans/1.2.{n}.png", "labels.csv", "id,class", "1.2.{n}", [LABEL]),
    "another machine": ("a/{n}.png", "labels.csv", "path,label", "/mnt/mine/a/{n}.png", [LABEL]),
    "unknown heading": (
        "{n}.png",
        "labels.csv",
        "photo,label,id",
        "{n}.png",
        [LABEL, range(1, 13)],
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_usual_tables_load_from_their_folder_alone(tmp_path, style):
    pattern, file, header, cell, columns = STYLES[style]
    names = draw(tmp_path, pattern, PARTS)
    table(tmp_path / file, header, [cell.format(n=n) for n in NUMBERS], *columns)
    assert stated(tmp_path) == expected(names)


def test_one_finding_of_chexpert_can_be_chosen(tmp_path):
    names = draw(tmp_path, "{split}/patient{n}/view1.jpg", ["valid"] * 4 + ["train"] * 8)
    for file, own in (("valid", range(4)), ("train", range(4, COUNT))):
        rows = [
            f"CheXpert-v1.0/{names[n]},Male,{n % 2}.0,{['1.0', '', '-1.0'][n % 3]}" for n in own
        ]
        write_lines(tmp_path / f"{file}.csv", ["Path,Sex,Edema,Fracture", *rows])
    splits = ["val"] * 4 + ["train"] * 8
    assert stated(tmp_path, label_column="Edema") == expected(names, splits, ["0", "1"] * 6)


def model(names=None, outputs=3):
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs)
    return Classifier(nn.Sequential(*layers), class_names=names)


@pytest.mark.parametrize(
    "classes", [("1", "2", "10"), ("Bee", "ant", "cow"), ("stage10", "stage8", "stage9")]
)
def test_classes_in_an_ambiguous_order_need_the_models_names(tmp_path, classes):
    draw(tmp_path, "test/{split}/{n}.png", classes * 4)
    data = Folder(root=tmp_path, image_size=8)
    for source in (data, Grid(data)):
        with pytest.raises(InputError, match=r"order .* is ambiguous.*class_names"):
            source.pair_with(model())
    assert data.pair_with(model(classes[::-1])) == [(2,), (1,), (0,)]
    # What is trained here has the data's names or, if it was given none, their positions.
    for names in (classes, ("0", "1", "2")):
        assert data.pair_with(model(names)) == [(0,), (1,), (2,)]


def test_a_tables_labels_from_zero_are_positions_and_its_columns_are_an_order(tmp_path):
    names = draw(tmp_path, "{n}.png")
    table(tmp_path / "labels.csv", "path,label", names, NUMBERS)
    assert Folder(root=tmp_path).pair_with(model(outputs=COUNT)) == [(n,) for n in NUMBERS]
    table(tmp_path / "labels.csv", "path,ant,bee", names, one_hot("ant"), one_hot("bee"))
    assert Folder(root=tmp_path).pair_with(model(outputs=2)) == [(0,), (1,)]
    table(tmp_path / "labels.csv", "path,bee,ant", names, one_hot("bee"), one_hot("ant"))
    with pytest.raises(InputError, match="that of the table's columns"):
        Folder(root=tmp_path).pair_with(model(outputs=2))
