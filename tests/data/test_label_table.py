import unicodedata

import pytest

from lightning_xai.core import DataError
from lightning_xai.data.datasets.folder.label_columns import Columns
from lightning_xai.data.datasets.folder.label_table import read_labels
from lightning_xai.data.datasets.folder.stated_splits import from_columns
from lightning_xai.data.datasets.folder.table import read_table
from lightning_xai.data.pairing import imagenet_classes

CLEAN = "path,label,split,mask\na/café.jpg,1,train,m/1.png\nb.PNG,crème,val,\n"
ROWS = [("a/café.jpg", "1", "m/1.png", "train"), ("b.PNG", "crème", None, "val")]

SAVED = {
    **{name: CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";").replace(";1;", ";1,0;")).encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "title": f"Labels, second batch\n\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\n", ",,\n,,,\n\n").encode(),
    "backslashes": CLEAN.replace("a/", ".\\a\\").replace("m/", "m\\").encode(),
    "decomposed": unicodedata.normalize("NFD", CLEAN).encode(),
    "float label": CLEAN.replace(",1,", ",1.0,").encode(),
    "exponent": CLEAN.replace(",1,", ",1.000e+00,").encode(),
    "headings": CLEAN.replace("path,label", "File Name,CLASS").replace("val", "Valid").encode(),
    "index column": "".join(f"{at},{line}\n" for at, line in enumerate(CLEAN.split())).encode(),
    "comment": f"{CLEAN}# checked, twice\n".encode(),
}


def read_label_table(file, **options):
    (table,), _ = read_labels([read_table(file)], Columns(**options), print)
    statements, _ = from_columns(table.table, table.used)
    columns = list(zip(*table.rows, strict=True))[:3]
    return list(zip(*columns, *(one.splits for one in statements), strict=True))


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_result(tmp_path, way):
    (tmp_path / "a.csv").write_bytes(SAVED[way])
    assert read_label_table(tmp_path / "a.csv") == ROWS


def test_a_thousand_is_not_taken_for_one(tmp_path):
    (tmp_path / "a.csv").write_text("path;label\na.jpg;1\nb.jpg;1.000\n")
    assert [row[1] for row in read_label_table(tmp_path / "a.csv")] == ["1", "1.000"]


def test_two_columns_need_no_header(tmp_path):
    (tmp_path / "a.csv").write_text('"a, b.jpg";cat\n#2.jpg;dog\n')
    assert [row[:2] for row in read_label_table(tmp_path / "a.csv")] == [
        ("a, b.jpg", "cat"),
        ("#2.jpg", "dog"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("photo,kind\na.jpg,cat", "'photo', 'kind'.*label_column"),
        ("scan,kind\n1,cat", "no header.*scan,kind.*path_column"),
        ("id,dx,grade\n1,a,b", "'dx', 'grade'.*label_column"),
        ("id,f,m,ill\n1,0,1,a\n2,1,0,a\n3,0,1,b\n4,1,0,b", "clearly holds the labels"),
        ("path,label\n", "lists no images"),
        ("path,label,label\na.jpg,cat,dog", "two label columns"),
        ("path,label\na.jpg,", "line 2 has no label"),
        ("path,label\na.jpg,#N/A", "line 2 has no label"),
        ("path,label\na,b.jpg,cat", "line 2 has 3 cells"),
        ("path,label\na.jpg,cat\n./a.jpg,dog", "line 3 lists a.jpg again, after line 2"),
        ("path,label\na.jpg,cat\nb.jpg,Cat", "line 3 has the label 'Cat'"),
        ('path,label\na.jpg,"cat\nb.jpg,dog', "unclosed quote"),
        ("path,label\na.jpg,1\nTotal,1", "line 3 has 'Total'"),
        ("PK\x03\x04\0", "not UTF-8 text"),
    ],
)
def test_what_would_take_a_guess_is_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=cause):
        read_label_table(tmp_path / "a.csv")


def with_labels(folder, labels):
    rows = "".join(f'{at}.jpg,"{label}"\n' for at, label in enumerate(labels))
    (folder / "a.csv").write_text(f"path,label\n{rows}")
    return folder / "a.csv"


@pytest.mark.parametrize(
    "labels",
    [
        list(imagenet_classes().values()),
        list(dict.fromkeys(name.split(",")[0].lower() for name in imagenet_classes().values())),
        [f"{rank} of {suit}" for rank in "23456789" for suit in ("clubs", "spades")] + ["joker"],
        ["A+", "A", "B+", "3+4", "T-shirt/top", "salt & pepper"],
        ["melanoma", "melanoma in situ", "nevus"],
    ],
    ids=["synonyms", "two words", "cards", "signs", "longer name"],
)
def test_names_with_commas_and_spaces_are_single_labels(tmp_path, labels):
    assert [row[1] for row in read_label_table(with_labels(tmp_path, labels))] == labels
