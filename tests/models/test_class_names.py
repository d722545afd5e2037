import pytest
from torch import nn

from lightning_xai.core import Classifier
from lightning_xai.core.errors import InputError
from lightning_xai.models.loading.class_names import read_class_names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "tabby, cat\nBär",
        "\r\ntabby, cat \r\n\r\nBär\r\n",
        '["tabby, cat", "Bär"]',
        '{"1": "Bär", "0": "tabby, cat"}',
        '{"Bär": 1, "tabby, cat": 0}',
        '{"0": ["n01", "tabby, cat"], "1": ["n02", "Bär"]}',
        "{0: 'tabby, cat',\n 1: 'Bär'}",
        "n02123045 tabby, cat\nn02132136 Bär",
        'n02123045,"tabby, cat"\nn02132136,Bär',
        '"tabby, cat"\nBär',
        '"0","tabby, cat"\n"1","Bär"',
        "0 tabby, cat\n1 Bär",
        "2\tBär\n1\ttabby, cat",
    ],
)
def test_every_form_of_file_gives_the_same_names(tmp_path, text, encoding):
    (tmp_path / "names").write_bytes(text.encode(encoding))
    assert read_class_names(tmp_path / "names") == ["tabby, cat", "Bär"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n\n", "does not hold class names"),
        (b'[["cat"]]', "does not hold class names"),
        (b'{"1": "cat", "2": "dog"}', "no name for class 0"),
        (b'["cat", dog]', "not valid JSON"),
        ("Bär".encode("latin-1"), "Save it as UTF-8"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "names").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_class_names(str(tmp_path / "names"))


@pytest.mark.parametrize("source", [{"cat", "dog"}, [], 3, "cat,dog"])
def test_anything_without_an_order_or_a_file_is_refused(source):
    with pytest.raises(InputError, match="class names"):
        read_class_names(source)


@pytest.mark.parametrize(
    "names", [["1 star", "2 stars"], ["0 mm", "1 mm"], ["10:30", "11:30"], ["1", "0"], ["0 a", "b"]]
)
def test_names_that_start_with_a_number_stay_whole(tmp_path, names):
    (tmp_path / "names").write_text("\n".join(names))
    assert read_class_names(tmp_path / "names") == names


@pytest.mark.parametrize(
    "names", [["n01440764 tench, Tinca tinca", "n01443537 goldfish"], ["n01440764", "n01443537"]]
)
def test_a_synset_is_found_by_any_of_its_names_or_by_its_id(names):
    model = Classifier(nn.Flatten(), class_names=read_class_names(names))
    asked = ["tench", "tinca_tinca", "n01440764", "Goldfish", "n01443537"]
    assert [model.class_index(name) for name in asked] == [0, 0, 0, 1, 1]


def test_a_spreadsheets_padding_and_the_spelling_of_an_accent_do_not_matter(tmp_path):
    (tmp_path / "names.csv").write_text("0;polar\xa0cat;\n1;Ba\u0308r;\n;;\n", encoding="utf-8")
    model = Classifier(nn.Flatten(), class_names=read_class_names(tmp_path / "names.csv"))
    assert [model.class_index(name) for name in ("polar cat", "B\xe4r")] == [0, 1]
    assert len(model.class_names) == 2
