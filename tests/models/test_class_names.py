import pytest

from lightning_xai.core.errors import InputError
from lightning_xai.models.class_names import read_class_names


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
