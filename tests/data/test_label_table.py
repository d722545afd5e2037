import unicodedata

import pytest

from lightning_xai.core import DataError
from lightning_xai.data.label_table import Row, read_label_table

CLEAN = "path,label,split,mask\na/café.jpg,1,train,m/1.png\nb.PNG,crème,val,\n"
ROWS = [Row("a/café.jpg", "1", "train", "m/1.png"), Row("b.PNG", "crème", "val", None)]

SAVED = {
    **{
        name: CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")
    },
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


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_clean_result(tmp_path, way):
    (tmp_path / "a.csv").write_bytes(SAVED[way])
    assert read_label_table(tmp_path / "a.csv") == ROWS


def test_a_thousand_is_not_taken_for_one(tmp_path):
    (tmp_path / "a.csv").write_text("path;label\na.jpg;1\nb.jpg;1.000\n")
    assert [row.label for row in read_label_table(tmp_path / "a.csv")] == ["1", "1.000"]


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
        ("photo,kind\na.jpg,cat", "no header.*photo,kind"),
        ("path,label\n", "lists no images"),
        ("path,label,label\na.jpg,cat,dog", "two label columns"),
        ("path,label\na.jpg,", "line 2 has no label"),
        ("path,label\na.jpg,#N/A", "line 2 has no label"),
        ("path,label\na,b.jpg,cat", "line 2 has 3 cells"),
        ("path,label\na.jpg,cat\n./a.jpg,dog", "line 3 lists a.jpg again, after line 2"),
        ("path,label\na.jpg,cat\nb.jpg,Cat", "line 3 has the label 'Cat'"),
        ("path,label,split\na.jpg,cat,holdout", "line 2 has the split 'holdout'"),
        ('path,label\na.jpg,"cat\nb.jpg,dog', "unclosed quote"),
        ("path,label\na.jpg,1\nTotal,1", "line 3 has 'Total'"),
        ("PK\x03\x04", "Save the table as CSV"),
    ],
)
def test_what_would_take_a_guess_is_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(DataError, match=cause):
        read_label_table(tmp_path / "a.csv")
