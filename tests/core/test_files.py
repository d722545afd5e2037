import random

import pytest

from lightning_xai.core import DataError, InputError
from lightning_xai.core.files import UNICODE, read_text

WESTERN = ["café", "Müller", "Ærø", "ß", "€", "œuf", "cat", "µm", "±5°", "½", "–", "“x”", "×"]
WORLD = [*WESTERN, "猫", "кошка", "سلام", "😀", "한국"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_read_as_it_was_written_however_unlikely_it_looks(encoding, tmp_path):
    draw, path = random.Random(0), tmp_path / "names.txt"
    for _ in range(100):
        words = draw.sample(WESTERN if encoding == "cp1252" else WORLD, draw.randint(1, 3))
        text = "".join(f"{word}\r\n" for word in words) * draw.choice([1, 300])
        path.write_bytes(text.encode(encoding))
        assert read_text(path, (*UNICODE, "cp1252")) == text


@pytest.mark.parametrize("content", ["猫\n".encode("shift_jis"), "cat".encode("utf-16-le")])
def test_another_encoding_is_refused_and_not_guessed(content, tmp_path):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_text(tmp_path / "names.txt")


def test_a_missing_file_raises_the_callers_error(tmp_path):
    with pytest.raises(DataError, match="Cannot read"):
        read_text(tmp_path / "none.txt", error=DataError)
