"""Tables of image paths and labels, as people and spreadsheets save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from lightning_xai.core.errors import DataError
from lightning_xai.data.images import is_image_name
from lightning_xai.data.splits import SPLIT_NAMES, Split

# Where a table has several headings for one column, the earliest here is taken.
_HEADINGS = {
    "path": ("path", "imagepath", "filepath", "filename", "file", "image", "imagename", "img"),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set"),
    "mask": ("mask", "maskpath", "maskfile"),
}
_BLANKS = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"})
_HEADER_SEARCH_ROWS = 50


class Row(NamedTuple):
    """One image of a table. Paths have forward slashes, and all text has composed accents."""

    path: str
    label: str
    split: Split | None
    mask: str | None


def read_label_table(file: Path) -> list[Row]:
    """Read a CSV with ``path`` and ``label`` columns, and optionally ``split`` and ``mask``.

    The encoding, the delimiter and the header's line are worked out. A table with just the first
    two columns needs no header.

    Raises:
        DataError: Naming the line and the cause, for anything that would take a guess.
    """
    text = _decode(file)
    delimiter, start, header = _find_header(text, file)
    columns = _columns(header)
    for name, index in columns.items():
        if [_heading(cell) for cell in header].count(_heading(header[index])) > 1:
            raise DataError(f"{file} has two {name} columns. Remove or rename one.")
    rows: dict[str, tuple[int, Row]] = {}
    for line, cells in _records(text, delimiter, file):
        if line <= start or cells == header:
            continue
        where = f"{file}, line {line}"
        if len(cells) > len(header):
            raise DataError(
                f"{where} has {len(cells)} cells, but the table has {len(header)} columns. "
                f"Put quotes round a value that contains {delimiter!r}."
            )
        cells += [""] * (len(header) - len(cells))
        row = _row({name: cells[index] for name, index in columns.items()}, where)
        if row.path in rows:
            raise DataError(
                f"{where} lists {row.path} again, after line {rows[row.path][0]}. "
                "Keep one row for each image."
            )
        rows[row.path] = line, row
    if not rows:
        raise DataError(f"{file} lists no images. Add a row for each, below the header.")
    bare = [(line, row) for line, row in rows.values() if not PurePosixPath(row.path).suffix]
    if 0 < len(bare) < len(rows):
        raise DataError(
            f"{file}, line {bare[0][0]} has {bare[0][1].path!r} where the other lines have a file "
            "name with an extension. Complete it, or remove the row."
        )
    _refuse_respelt_labels(list(rows.values()), file)
    return [row for _, row in rows.values()]


def _decode(file: Path) -> str:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}. Check the path.") from None
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{file} is a workbook or an archive, not text. Save the table as CSV.")
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in content[:2]:
        encodings = ["utf-16-le" if content[0] else "utf-16-be"]
    else:
        encodings = ["utf-8", "cp1252"]
    for encoding in encodings:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        # Joined files have byte-order marks inside them, and DOS ends a file with Ctrl-Z.
        return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a\0"))
    raise DataError(f"The text encoding of {file} is not recognised. Save it as CSV UTF-8.")


def _records(text: str, delimiter: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is neither empty nor a comment, with its line number."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            is_note = cells and cells[0].startswith(("#", "```")) and not _columns(cells)
            if cells and (not is_note or any(map(is_image_name, cells))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(
            f"{file}, line {reader.line_num} is not valid CSV: {error}. Look for an unclosed quote."
        ) from None


def _find_header(text: str, file: Path) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line (0 if there is none) and its cells."""
    top = "".join(text.splitlines(keepends=True)[:_HEADER_SEARCH_ROWS])
    readings = {delimiter: list(_records(top, delimiter, file)) for delimiter in ",;\t|"}
    for delimiter, records in readings.items():
        for line, cells in records:
            if _columns(cells):
                return delimiter, line, cells
    for delimiter, records in readings.items():
        if records and len(first := records[0][1]) == 2 and is_image_name(first[0]):
            return delimiter, 0, ["path", "label"]
    raise DataError(
        f"{file} has no header that names a path column and a label column; it starts with "
        f"{top.strip()[:60]!r}. Give it the header path,label (and split and mask if it has them), "
        "separated by commas, semicolons or tabs."
    )


def _heading(cell: str) -> str:
    return "".join(filter(str.isalnum, cell)).casefold()


def _columns(cells: list[str]) -> dict[str, int]:
    """Return the position of each known column, or nothing if these cells are not a header."""
    headings = [_heading(cell) for cell in cells]
    columns = {
        name: headings.index(known[0])
        for name, spellings in _HEADINGS.items()
        if (known := [spelling for spelling in spellings if spelling in headings])
    }
    return columns if {"path", "label"} <= columns.keys() else {}


def _row(cells: dict[str, str], where: str) -> Row:
    for name, value in cells.items():
        if "\n" in value:
            raise DataError(f"{where} ends a {name} of several lines. Look for an unclosed quote.")
        if name != "mask" and value.casefold() in _BLANKS:
            found = f" (it reads {value!r})" if value else ""
            raise DataError(f"{where} has no {name}{found}. Fill it in, or remove the row.")
    split = SPLIT_NAMES.get(cells.get("split", "").casefold())
    if "split" in cells and split is None:
        raise DataError(f"{where} has the split {cells['split']!r}. Give train, val or test.")
    label = _label(cells["label"])
    mask = cells.get("mask", "")
    return Row(
        _path(cells["path"]), label, split, None if mask.casefold() in _BLANKS else _path(mask)
    )


def _label(cell: str) -> str:
    """Give one spelling to a whole number, which programs also write as 1.0, 1,0 or 1e+00."""
    label = " ".join(unicodedata.normalize("NFKC", cell).replace("\0", "").split())
    # 1.000 may be one or a thousand, so it stays a name of its own.
    if re.fullmatch(r"-?\d+([.,](?!000$)0+|(\.\d+)?[eE][+-]\d\d)", label):
        number = float(label.replace(",", "."))
        return str(int(number)) if number.is_integer() else label
    return label


def _path(cell: str) -> str:
    return str(PurePosixPath(cell.replace("\\", "/")))


def _refuse_respelt_labels(rows: list[tuple[int, Row]], file: Path) -> None:
    spellings: dict[str, str] = {}
    for line, row in rows:
        if (
            first := spellings.setdefault(row.label.casefold().rstrip("."), row.label)
        ) != row.label:
            raise DataError(
                f"{file}, line {line} has the label {row.label!r}, and an earlier line has "
                f"{first!r}. Spell each class one way."
            )
