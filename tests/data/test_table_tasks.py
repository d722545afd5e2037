"""Tables and datasets with several labels or with numbers, and the outputs that they pair with."""

import csv

import numpy as np
import pytest
import torch
from jsonargparse import ArgumentParser
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.core.history import UnrecordedRun
from lightning_xai.data import Folder, as_datamodule
from lightning_xai.data.pairing import imagenet_classes
from lightning_xai.data.splits import SPLITS

FINDINGS = [
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia"),
    *("Pneumothorax", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural Thickening"),
    "Hernia",
]


def draw(root, names):
    pixels = np.random.default_rng(0).integers(0, 256, (len(names), 8, 8), np.uint8)
    for name, image in zip(names, pixels, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / name)


def write(root, header, rows, name="labels.csv", start=0):
    """Write a table with these columns after the paths. A row of one cell may be that cell."""
    with (root / name).open("w", newline="") as stream:
        cells = ([row] if isinstance(row, str | int) else row for row in rows)
        lines = ([f"{at:03d}.png", *row] for at, row in enumerate(cells, start))
        csv.writer(stream).writerows([["path", *header.split(",")], *lines])
    return root


def samples(data):
    return sorted(
        (one for part in data.list_samples().values() for one in part), key=lambda s: s.id
    )


def label_sets(data):
    assert data.task == "multilabel"
    names = np.array(data.class_names)
    return [set(names[np.array(one.label) == 1]) for one in samples(data)]


def labels(data):
    return [one.label for one in samples(data)]


def model(names=None, outputs=None, task=None):
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs or len(names))
    return Classifier(nn.Sequential(*layers), image_size=(8, 8), class_names=names, task=task)


SETS = [["cat"], ["dog"], ["owl"], ["cat", "dog"], ["owl", "cat", "dog"]]


@pytest.mark.parametrize(
    "join",
    [
        *(separator.join for separator in ("|", " | ", ";", "; ", ",", ", ", " ")),
        *(str, lambda own: str(tuple(own)), lambda own: str(np.array(own))),
        lambda own: str(own).replace("'", '"'),
        lambda own: str(own).replace("'", ""),
    ],
)
def test_joined_labels_are_sets_and_no_finding_is_the_empty_one(tmp_path, join):
    cells = [*map(join, SETS), "No Finding"]
    write(tmp_path, "label", cells)
    assert label_sets(Folder(root=tmp_path)) == [*map(set, SETS), set()]
    assert Folder(root=tmp_path, task="multiclass").class_names == sorted(cells)


@pytest.mark.parametrize(
    ("heading", "cells", "expected"),
    [
        ("Target", ["16 0", "7", "25 7 0"], [{"16", "0"}, {"7"}, {"25", "7", "0"}]),
        ("label", ["[3, 12]", "[]", "[3]"], [{"3", "12"}, set(), {"3"}]),
        ("label", ["[0, 1, 1]", "[0, 0, 0]"], [{"1", "2"}, set()]),
        ("tags", ["haze road", "haze road sea"], [{"haze", "road"}, {"haze", "road", "sea"}]),
        ("label", ["sea, calm|blue sky", "blue sky"], [{"sea, calm", "blue sky"}, {"blue sky"}]),
        ("label", ["['sea, calm', \"cat's\"]", "[]"], [{"sea, calm", "cat's"}, set()]),
    ],
)
def test_usual_ways_to_join_labels(tmp_path, heading, cells, expected):
    assert label_sets(Folder(root=write(tmp_path, heading, cells))) == list(map(set, expected))


@pytest.mark.parametrize(
    "cells",
    [
        ["tiger", "cat", "tiger cat"],
        ["apple", "pear", "plum", "rotten apple", "rotten pear", "rotten plum"],
        ["cyst", "mass", "node", "cyst, benign", "mass, benign", "node, benign"],
        ["a b", "a c", "a b c", "a b d", "a c d"],
        ["melanoma", "nevus", "melanoma, in situ"],
        ["cat", "dog", "cat+dog"],
        ["animal;bird;owl", "animal;mammal;cat"],
        ["1", "5", "1,5"],
    ],
)
def test_what_may_be_one_name_is_split_only_for_a_stated_task(tmp_path, cells):
    data = Folder(root=write(tmp_path, "label", cells))
    with pytest.raises(DataError, match=r"line \d has .* may or may not be several.*task"):
        data.setup()
    assert data.for_task("multiclass").class_names == sorted(cells)
    assert len(label_sets(data.for_task("multilabel"))[-1]) > 1


def test_a_given_separator_is_the_only_one(tmp_path):
    write(tmp_path, "label", ["a;b/c", "c"])
    assert label_sets(Folder(root=tmp_path, label_separator="/")) == [{"a;b", "c"}, {"c"}]


def test_the_tables_of_all_splits_are_read_alike(tmp_path):
    write(tmp_path, "label", ["cat", "dog"], "train.csv")
    write(tmp_path, "label", ["cat|owl"], "test.csv", start=2)
    assert label_sets(Folder(root=tmp_path)) == [{"cat"}, {"dog"}, {"cat", "owl"}]
    write(tmp_path, "cat,dog", [(1, 0), (0, 1)], "train.csv")
    write(tmp_path, "dog,cat", [(1, 1), (1, 0)], "test.csv", start=2)
    assert label_sets(Folder(root=tmp_path)) == [{"cat"}, {"dog"}, {"cat", "dog"}, {"dog"}]


@pytest.mark.parametrize(("no", "yes"), [(0, 1), (-1, 1), ("0.0", "1.0"), (False, True), ("", 1)])
def test_a_column_for_each_label(tmp_path, no, yes):
    rows = [(yes, no, "F", 0, no), (yes, yes, "F", 1, no), (no, no, "F", 1, yes)]
    data = Folder(root=write(tmp_path, "Smiling,Bald,Sex,patient_id,No Finding", rows))
    assert (data.task, data.class_names) == ("multilabel", ["Smiling", "Bald"])
    assert labels(data) == [(1, 0), (1, 1), (0, 0)]


CHEXPERT = "Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Support Devices"
MARKS = [("1.0", "", "1.0"), ("", "-1.0", "0.0"), ("0.0", "1.0", "0.0"), ("0.0", "-1.0", "1.0")]


@pytest.mark.parametrize(
    ("blank", "uncertain", "expected"),
    [
        ("negative", "negative", [(1, 0, 1), (0, 0, 0), (0, 1, 0), (0, 0, 1)]),
        ("negative", "positive", [(1, 0, 1), (0, 1, 0), (0, 1, 0), (0, 1, 1)]),
        ("negative", "drop", [(1, 0, 1), (0, 1, 0)]),
    ],
)
def test_chexperts_gaps_and_doubts_need_a_choice(tmp_path, blank, uncertain, expected):
    write(tmp_path, CHEXPERT, [("Male", 60, "Frontal", "AP", *row) for row in MARKS])
    with pytest.raises(DataError, match=r"line 2 .*'Edema'.*line 3, line 5.*blank_l.*uncertain_l"):
        Folder(root=tmp_path).setup()
    data = Folder(root=tmp_path, blank_labels=blank, uncertain_labels=uncertain)
    assert labels(data) == expected
    assert data.pair_with(model(["support_devices", "edema"])) == [(), (1,), (0,)]
    assert data.pair_with(model(outputs=3)) == [(0,), (1,), (2,)]
    edema = Folder(
        root=tmp_path, label_column="Edema", blank_labels=blank, uncertain_labels=uncertain
    )
    assert labels(edema) == [row[1] for row in expected]


def test_dropped_rows_take_their_splits_with_them(tmp_path, caplog):
    rows = [("", "test"), (1.5, "train"), ("NaN", "train"), (2.5, "test")]
    listed = Folder(root=write(tmp_path, "label,split", rows), blank_labels="drop").list_samples()
    assert [listed[split][0].label for split in ("train", "test")] == [(1.5,), (2.5,)]
    assert "2 of the 4 rows" in caplog.text


@pytest.mark.parametrize(
    ("header", "rows", "options", "names", "expected"),
    [
        ("label", ["1.5", "-2", "3e-2"], {}, ["label"], [(1.5,), (-2,), (0.03,)]),
        ("price", ["1.5", "2"], {}, ["price"], [(1.5,), (2,)]),
        ("y,x", [(0.5, 1), (2, 3.5)], {}, ["y", "x"], [(0.5, 1), (2, 3.5)]),
        ("label", ["[0.5, 1]", "[2, 3]"], {}, ["0", "1"], [(0.5, 1), (2, 3)]),
        ("label", ["1,5", "2"], {"task": "regression"}, ["label"], [(1.5,), (2,)]),
        ("age,male", [(9, True), (7, False)], {"task": "regression"}, ["age"], [(9,), (7,)]),
        ("a,b,c", [(1, 2, 0.5)] * 2, {"label_column": ["c", "a"]}, ["c", "a"], [(0.5, 1)] * 2),
    ],
)
def test_numbers_are_a_regressions_targets(tmp_path, header, rows, options, names, expected):
    data = Folder(root=write(tmp_path, header, rows, "measured.csv"), **options)
    assert (data.task, data.class_names, labels(data)) == ("regression", names, expected)


@pytest.mark.parametrize(
    ("header", "rows", "options", "cause"),
    [
        ("label", ["1.5", "", "2.5", "nan"], {}, "line 3 has no number.*line 5.*blank_labels"),
        ("label", ["1.5", "inf", "2.5", "3.5"], {}, "line 3 has 'inf'.*finite"),
        ("label", ["1.5", "1e999", "2.5", "3 kg", "4"], {}, "line 3 has '1e999'.*line 5"),
        ("label", ["1,200", "950"], {"task": "regression"}, "line 2 has '1,200'.*thousands"),
        ("a,b", [(3, 4), (5, 6)], {"label_column": ["a", "b"]}, "line 2 has '3'.*task regression"),
        ("kind,weight", [("a", 1.5), ("b", 2.5)], {}, "clearly holds the labels"),
        ("label", ["a|b", ""], {}, "line 3 has no label.*blank_labels negative"),
        ("label", ["a|b", "a|No Finding"], {}, "line 3 .* both"),
        ("label", ["a|b", "a; b"], {}, "line 3 has 'a; b'.*as the other lines do"),
        ("label", ["['a', 'b']", "['a', 'c"], {}, "line 3 .*as the other lines do"),
        ("a,b,c", [(1, 1, 0), (0, 0, 1), (0, 0, "#REF!")], {}, "line 4 has '#REF!'"),
        ("label", ["a|b", "B"], {}, "line 3 has the label 'B'"),
        ("a,b,c", [(1, 1, 0)] * 7 + [(0, 0, "l")], {}, "line 9 has 'l' in the column 'c'"),
        ("a,b", [(1, 0), (1, 1)], {"task": "multiclass"}, "line 3 marks 'a', 'b'"),
        ("a,b,kind", [(1, 1, "x"), (0, 1, "y")] * 2, {}, "clearly holds the labels"),
        ("label", ["cat|dog"], {"keep_labels": ["cats"]}, "Did you mean 'cat'"),
        ("label", ["cat", "dog"], {"uncertain_labels": "drop"}, "does not apply"),
    ],
)
def test_a_bad_cell_is_named_with_its_lines(tmp_path, header, rows, options, cause):
    with pytest.raises(DataError, match=cause):
        Folder(root=write(tmp_path, header, rows), **options).list_samples()


def test_the_models_task_settles_what_a_table_leaves_open(tmp_path):
    data = Folder(root=write(tmp_path, "grade", [3, 10, 3]))
    assert labels(data.for_task("regression")) == [(3,), (10,), (3,)]
    assert data.for_task("regression").resolved_options["task"] == "regression"
    assert labels(data.for_task("multilabel")) == [(1, 0), (0, 1), (1, 0)]
    assert data.for_task("multiclass") is data
    assert labels(data) == [0, 1, 0]
    with pytest.raises(InputError, match="The model is a regression one"):
        Folder(root=tmp_path, task="multiclass").for_task("regression")
    data = Folder(root=write(tmp_path, "label", ["1.0", "0.0"])).for_task("multilabel")
    assert labels(data) == [(1,), (0,)]
    assert data.pair_with(model(["ill"], task="multilabel")) == [(0,)]


@pytest.mark.parametrize(("splits", "count"), [((), 4), (("train", "test"), 2)])
def test_a_table_that_only_the_models_task_explains_can_be_evaluated(tmp_path, splits, count):
    draw(tmp_path, [f"{at:03d}.png" for at in range(4)])
    rows = [(30 + at, *splits[at % 2 :][:1]) for at in range(4)]
    write(tmp_path, "age,split" if splits else "age", rows)
    data = as_datamodule(tmp_path, model(outputs=1, task="regression"))
    with pytest.raises(DataError, match="clearly holds the labels"):
        data.dataset("test")
    assert len(data.for_task("regression").dataset("test")) == count


def test_class_folders_follow_the_models_task(tmp_path):
    draw(tmp_path, ["23/a.png", "7/b.png", "7/c.png"])
    assert labels(Folder(root=tmp_path).for_task("regression")) == [(23,), (7,), (7,)]
    assert label_sets(Folder(root=tmp_path).for_task("multilabel")) == [{"23"}, {"7"}, {"7"}]
    (tmp_path / "23/b.png").write_bytes((tmp_path / "7/b.png").read_bytes())
    with pytest.raises(DataError, match=r"7/b.png is a copy of 23/b.png"):
        Folder(root=tmp_path, task="multilabel").setup()


@pytest.fixture(scope="module")
def nih(tmp_path_factory):
    root = tmp_path_factory.mktemp("nih")
    names = [f"{at // 3:08d}_{at % 3:03d}.png" for at in range(90)]
    draw(root, [f"images_00{1 + at // 45}/images/{name}" for at, name in enumerate(names)])
    cells = ["No Finding", "Mass|Nodule", "Edema", "Mass", "Edema|Pleural_Thickening"] * 18
    header = (
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,"
        "View Position,OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
    )
    rows = [
        f"{name},{cells[at]},{at % 3},{at // 3},58,M,PA,2682,2749,0.143,0.143,"
        for at, name in enumerate(names)
    ]
    files = {
        "Data_Entry_2017.csv": [header, *rows],
        "BBox_List_2017.csv": [
            "Image Index,Finding Label,Bbox [x,y,w,h],,,",
            f"{names[3]},Mass,225.1,547.0,86.8,79.2,,,",
        ],
        "train_val_list.txt": names[:72],
        "test_list.txt": names[72:],
    }
    for name, lines in files.items():
        (root / name).write_text("\n".join(lines))
    return root


def patients(data):
    return [{int(one.id[:8]) for one in data.dataset(split).samples} for split in SPLITS]


def test_nih_loads_without_options_and_keeps_its_patients_apart(nih):
    data = Folder(root=nih)
    assert data.class_names == ["Edema", "Mass", "Nodule", "Pleural_Thickening"]
    assert label_sets(data)[:3] == [set(), {"Mass", "Nodule"}, {"Edema"}]
    assert patients(data)[2] == set(range(24, 30))
    for options in ({}, {"ignore_splits": True}, {"task": "multiclass", "ignore_splits": True}):
        assert sum(map(len, patients(Folder(root=nih, **options)))) == 30
    assert sum(map(len, patients(Folder(root=nih, group_column=False)))) > 30
    with pytest.raises(DataError, match="too few patients or groups"):
        Folder(root=nih, group_column="View Position").setup()


def test_folders_of_patients_are_groups_and_given_splits_that_share_one_are_named(tmp_path, caplog):
    names = [f"patient{at // 2}/view{at % 2}.png" for at in range(20)]
    draw(tmp_path, names)
    rows = [f"{name},{at}.5,{'test' if at < 3 else 'train'}" for at, name in enumerate(names)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,split", *rows]))
    assert len(Folder(root=tmp_path).dataset("test")) == 3
    assert "such as 'patient1', have images in more than one split" in caplog.text


@pytest.mark.parametrize("limit", [None, 7])
def test_a_run_from_before_groups_and_joined_labels_keeps_its_splits(nih, limit):
    options = {"root": str(nih), "limit": limit}
    then = Folder(task="multiclass", group_column=False, **options).describe()["digest"]
    history = (UnrecordedRun("old", "Folder", options, then),)
    data = Folder(**options).for_task("multiclass")
    assert data.describe()["digest"] != then
    assert data.for_history(history).describe()["digest"] == then
    assert Folder(**options).rebuild(history[0]) is not None


def test_such_a_run_on_other_images_does_not_divide_these_patients(nih, tmp_path):
    for at in range(12):
        (tmp_path / "ab"[at % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(at + 1).integers(0, 256, (8, 8), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "ab"[at % 2] / f"{at}.png")
    then = Folder(root=tmp_path).describe()["digest"]
    history = (UnrecordedRun("old", "Folder", {"root": str(tmp_path)}, then),)
    assert patients(Folder(root=nih).for_history(history)) == patients(Folder(root=nih))


def test_labels_find_their_outputs_by_name(nih):
    data = Folder(root=nih)
    assert data.pair_with(model(FINDINGS)) == [(9,), (4,), (5,), (12,)]
    assert data.pair_with(model(["No Finding", *FINDINGS])) == [(10,), (5,), (6,), (13,)]
    fewer = model(["Nodule", "Mass"])
    with pytest.raises(InputError, match=r"""'Edema', 'Pl.*keep_labels '\["Mass", "Nodule"\]'"""):
        data.pair_with(fewer)
    kept = Folder(root=nih, keep_labels=["Nodule", "Mass"])
    assert labels(kept)[:4] == [(0, 0), (1, 1), (0, 0), (0, 1)]
    assert kept.pair_with(fewer) == kept.pair_with(model(outputs=2)) == [(0,), (1,)]


def test_a_model_without_names_is_paired_by_position_only_in_a_given_order(nih, tmp_path):
    for nameless in (model(outputs=4), model(list("0123"))):
        with pytest.raises(InputError, match=r"no order.*class_names.*keep_labels"):
            Folder(root=nih).pair_with(nameless)
    with pytest.raises(InputError, match=r"4 labels .* 14 outputs with no names.*class_names"):
        Folder(root=nih).pair_with(model(outputs=14))
    data = Folder(root=write(tmp_path, "label", ["2|0", "1"]))
    assert data.pair_with(model(outputs=3)) == [(0,), (1,), (2,)]
    data = Folder(root=write(tmp_path, "y,x", [(0.5, 1.5)]))
    assert data.pair_with(model(outputs=2)) == [(0,), (1,)]
    assert data.pair_with(model(["x", "y"])) == [(1,), (0,)]
    assert Folder(root=tmp_path, label_column="x").pair_with(model(outputs=1)) == [(0,)]


@pytest.mark.parametrize("numbers", [[207, 281], [208, 282, 950], range(10), range(1000)])
def test_a_tables_numbers_are_outputs_only_if_the_user_says_so(tmp_path, numbers):
    write(tmp_path, "label", list(numbers))
    # Models from TensorFlow have a background class first.
    for one in (model(list(imagenet_classes().values())), model(outputs=1001)):
        with pytest.raises(InputError, match=r"may be the dataset's own.*labels_are_outputs true"):
            Folder(root=tmp_path).pair_with(one)
        found = Folder(root=tmp_path, labels_are_outputs=True).pair_with(one)
        assert found == [(number,) for number in numbers]


@pytest.mark.parametrize("cells", [[1, 3], [-1, 1], ["cat", "dog"]])
def test_labels_that_cannot_be_outputs_are_refused(tmp_path, cells):
    with pytest.raises(InputError, match="have the numbers 0 to 2"):
        Folder(root=write(tmp_path, "label", cells), labels_are_outputs=True).pair_with(
            model(outputs=3)
        )


def test_the_command_line_can_give_lists_and_turn_groups_off():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(Folder)
    given = parser.parse_args(["--label_column=[a, b]", "--group_column=false"])
    assert (given.label_column, given.group_column) == (["a", "b"], False)
    given = parser.parse_args(["--label_column=2020", "--group_column=Patient ID"])
    assert (given.label_column, given.group_column) == ("2020", "Patient ID")


def dataset(targets):
    images = torch.rand(len(targets), 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return TensorDataset(images, torch.tensor(targets))


@pytest.mark.parametrize(
    ("targets", "stated", "task"),
    [
        ([[1, 1, 0], [0, 0, 0]], None, "multilabel"),
        ([[True, False], [False, True]], "multilabel", "multilabel"),
        ([1.0, 0.0], "multilabel", "multilabel"),
        ([[1], [0]], "multilabel", "multilabel"),
        ([0.5, -2.0], None, "regression"),
        ([[0.5, 1.0], [2.0, 3.0]], None, "regression"),
        ([31, 64], "regression", "regression"),
        ([[1, 1], [0, 1]], "regression", "regression"),
    ],
)
def test_a_datasets_rows_reach_the_batch(targets, stated, task):
    expected = torch.tensor(targets).float().reshape(2, -1)
    network = model(outputs=expected.shape[1], task=stated)
    data = as_datamodule(DataLoader(dataset(targets), batch_size=2), network).for_task(stated)
    assert data.task == task
    torch.testing.assert_close(next(iter(data.test_dataloader())).labels, expected)
    assert data.pair_with(network) == [(at,) for at in range(expected.shape[1])]


def test_a_datasets_classes_name_its_rows_and_indices_stay_indices():
    rows, named = dataset([[1, 1], [0, 1]]), model(["c", "b", "a"], task="multilabel")
    rows.classes = ["a", "b"]
    assert as_datamodule(rows, named).pair_with(named) == [(2,), (1,)]
    assert labels(as_datamodule(dataset([1, 0]), named)) == [1, 0]


@pytest.mark.parametrize(
    ("targets", "task", "cause"),
    [
        ([[0, 1], [1, 0]], None, "one whole number.*task='multilabel'"),
        ([[0, 1], [1, 0]], "multiclass", "one whole number"),
        ([[0.1, 0.9], [0.9, 0.1]], None, "one whole number"),
        ([[0, 1], [1, 0.5]], "multilabel", r"000001 .* \[1, 0.5\].*a 1 or a 0"),
        ([[1, 1, 0], [0, 1, 0]], None, "3 numbers each, and the model has 2 outputs"),
        ([0.5, float("nan"), float("inf")], None, "000001 .* nan.*1 more, from 000002"),
    ],
)
def test_a_datasets_labels_must_fit_the_task(targets, task, cause):
    with pytest.raises(DataError, match=cause):
        as_datamodule(dataset(targets), model(outputs=2, task=task))
