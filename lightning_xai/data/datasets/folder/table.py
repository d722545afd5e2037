"""Tables that list images, as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lightning_xai.core.errors import DataError, near_names
from lightning_xai.core.files import UNICODE, read_text
from lightning_xai.data.image_files import is_image_name

# Where a table has several of these headings, the earliest here is taken.
PATH_HEADINGS = (
    *("path", "imagepath", "filepath", "filename", "file", "image", "imagename", "img"),
    *("paths", "filepaths", "filenames", "files", "images", "imgpath", "imgname", "imagefile"),
    *("fname", "imageindex", "imageid", "imgid", "isicid", "idcode", "id", "name"),
)
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")
# These name the label only in a table that has just one of them, and none of the above.
OTHER_LABEL_HEADINGS = (
    *("findinglabels", "finding", "dx", "diagnosis", "breed", "species", "level", "grade"),
    *("classes", "classid", "labelid", "labelname", "categoryid", "targets", "tags"),
)
_BLANKS = frozenset({"", "-", "na", "n/a", "#n/a", "nan", "null", "<na>", "\\n"})
_NOTHING_BUT = re.compile(r"[-=_*:| ]+")
_HEADER_SEARCH_ROWS = 50


@dataclass(frozen=True)
class Table:
    """The cells of a CSV, with composed accents.

    Attributes:
        file: Where it is.
        header: The headings, as they are written.
        rows: The cells of each row, as many as there are headings.
        lines: The line on which each row ends.
        paths: The position of the column that names the images.
    """

    file: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    paths: int

    def cells(self, column: int) -> list[str]:
        """Return a column's cells."""
        return [row[column] for row in self.rows]

    def where(self, row: int) -> str:
        """Name a row in a message."""
        return f"{self.file}, line {self.lines[row]}"

    def positions(self, *headings: str) -> list[int]:
        """Return the columns that have these headings, whatever their case and punctuation."""
        return _positions(self.header, *headings)

    def chosen(self, heading: str, option: str) -> int:
        """Return the column that an option names."""
        if self.header.count(heading) == 1:
            return self.header.index(heading)
        if not self.positions(heading):
            raise _no_such_column(self.file, self.header, heading, option)
        return self.only(self.positions(heading)[0], heading)

    def only(self, column: int, kind: str) -> int:
        """Return a column, unless another has the same heading."""
        if len(self.positions(self.header[column])) > 1:
            raise DataError(f"{self.file} has two {kind} columns. Remove or rename one.")
        return column

    def filled(self, column: int, kind: str) -> list[str]:
        """Return the cells of a column that may have no gaps."""
        for row, value in enumerate(self.cells(column)):
            if is_blank(value):
                found = f" (it reads {value!r})" if value else ""
                raise DataError(
                    f"{self.where(row)} has no {kind}{found} in the column "
                    f"{self.header[column]!r}. Fill it in, or remove the row."
                )
            if "\n" in value:
                raise DataError(
                    f"{self.where(row)} ends a {kind} of several lines. Look for an unclosed quote."
                )
        return self.cells(column)


def read_table(file: Path, path_column: str | None = None) -> Table:
    """Read a CSV in which one column names images.

    The delimiter and the header's line are worked out. A table of just paths and labels needs no
    header.

    Raises:
        DataError: Naming the line and the cause, for anything that would take a guess.
    """
    if file.suffix.lower() in (".xlsx", ".xls", ".ods", ".zip", ".gz", ".parquet"):
        raise DataError(f"{file} is a workbook or an archive, not text. Save the table as CSV.")
    text = table_text(file)
    delimiter, start, header = _find_header(text, file, path_column)
    rows, lines = [], []
    for line, cells in _records(text, delimiter, file):
        if line <= start or cells == header or is_note(cells):
            continue
        if len(cells) > len(header):
            raise DataError(
                f"{file}, line {line} has {len(cells)} cells, but the table has {len(header)} "
                f"columns. Put quotes round a value that contains {delimiter!r}."
            )
        rows.append(cells + [""] * (len(header) - len(cells)))
        lines.append(line)
    if not rows:
        raise DataError(f"{file} lists no images. Add a row for each, below the header.")
    table = Table(file, header, rows, lines, _path_column(file, header, rows, path_column))
    table.only(table.paths, "path")
    return table


def table_text(file: Path) -> str:
    """Return the text of a table or a list, with composed accents."""
    text = read_text(file, (*UNICODE, "cp1252"), DataError)
    # Joined files have byte-order marks inside them, and DOS ends a file with Ctrl-Z.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").rstrip("\x1a"))


def is_blank(cell: str) -> bool:
    """Say whether a cell is empty, or holds a program's word for a missing value."""
    return cell.casefold() in _BLANKS


def as_path(cell: str) -> str:
    """Write a path with forward slashes."""
    return str(PurePosixPath(cell.replace("\\", "/")))


def as_value(cell: str) -> str:
    """Give one spelling to a whole number, which programs also write as 1.0, 1,0 or 1e+00."""
    value = " ".join(unicodedata.normalize("NFKC", cell).split())
    # 1.000 may be one or a thousand, so it stays a name of its own.
    if re.fullmatch(r"-?\d+([.,](?!000$)0+|(\.\d+)?[eE][+-]\d\d)", value):
        number = float(value.replace(",", "."))
        return str(int(number)) if number.is_integer() else value
    return value


def as_flags(cells: list[str]) -> list[bool] | None:
    """Return a column's cells as booleans, or ``None`` if any is neither a yes nor a no."""
    meanings = dict.fromkeys(("1", "true", "yes", "y", "t"), True)
    meanings |= dict.fromkeys(("0", "false", "no", "n", "f"), False)
    flags = {cell: meanings.get(as_value(cell).casefold()) for cell in set(cells)}
    return None if None in flags.values() else [bool(flags[cell]) for cell in cells]


def quote_names(names: list[str]) -> str:
    """Quote some names for a message."""
    return ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")


def _records(text: str, delimiter: str, file: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with its line number."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise DataError(
            f"{file}, line {reader.line_num} is not valid CSV: {error}. Look for an unclosed quote."
        ) from None


def is_note(cells: list[str]) -> bool:
    """Say whether a row is a comment or a rule. ``#2.jpg`` and ``#12`` are images' names."""
    is_comment = re.match(r"#(?!\d)|```", cells[0]) and not any(map(is_image_name, cells))
    return bool(is_comment or _NOTHING_BUT.fullmatch("".join(cells)))


def _find_header(text: str, file: Path, path_column: str | None) -> tuple[str, int, list[str]]:
    """Return the delimiter, the header's line (0 if there is none) and its cells."""
    top = "".join(text.splitlines(keepends=True)[:_HEADER_SEARCH_ROWS])
    readings = {delimiter: list(_records(top, delimiter, file)) for delimiter in ",;\t|"}
    paths = (path_column,) if path_column else PATH_HEADINGS

    def headed(*kinds: tuple[str, ...]) -> Iterator[tuple[str, int, list[str]]]:
        for delimiter, records in readings.items():
            for line, cells in records:
                if any(map(is_image_name, cells)):
                    break
                if len(cells) > 1 and all(_positions(cells, *kind) for kind in kinds):
                    yield delimiter, line, cells

    def above(starts: Callable[[list[str]], bool]) -> Iterator[tuple[str, int, list[str]]]:
        """Take the row above the first one of data, if there is one, for the header."""
        for delimiter, records in readings.items():
            wide = [(line, cells) for line, cells in records if len(cells) > 1]
            first = next((at for at, (_, cells) in enumerate(wide) if starts(cells)), None)
            if first:
                yield delimiter, *wide[first - 1]
            elif first == 0 and not path_column and _is_bare(records):
                yield delimiter, 0, ["path", "label"]

    searches = (
        headed(paths, LABEL_HEADINGS + OTHER_LABEL_HEADINGS),
        headed(paths),
        above(lambda cells: any(map(is_image_name, cells))),
    )
    if found := next((one for search in searches for one in search), None):
        return found
    if path_column and (found := next(headed(), None)):
        raise _no_such_column(file, found[2], path_column, "path_column")
    raise DataError(
        f"{file} has no header that names a path column and a label column; it starts with "
        f"{top.strip()[:60]!r}. Name its columns with --data.path_column and --data.label_column, "
        "or give it the header path,label, separated by commas, semicolons or tabs."
    )


def _is_bare(records: list[tuple[int, list[str]]]) -> bool:
    """Say whether a table starts at once with a path and a label."""
    first = next(cells for _, cells in records if not is_note(cells))
    return len(first) == 2 and is_image_name(first[0])


def _path_column(file: Path, header: list[str], rows: list[list[str]], given: str | None) -> int:
    if given:
        if not (named := _positions(header, given)):
            raise _no_such_column(file, header, given, "path_column")
        return named[0]
    named = _positions(header, *PATH_HEADINGS)
    files = [
        at for at, cell in enumerate(rows[0]) if is_image_name(cell) and not is_mask(header[at])
    ]
    # A column of file names comes before an id, which may be only the number of a row.
    if found := [at for at in named if at in files] or (files if len(files) == 1 else named):
        return found[0]
    raise DataError(
        f"{file} has no column that clearly names the images. Its columns are "
        f"{quote_names(header)}. Choose one with --data.path_column."
    )


def is_path_heading(cell: str) -> bool:
    """Say whether a cell is a usual heading of paths. ``img1`` is not."""
    return bool(_positions([cell], *PATH_HEADINGS))


def is_mask(heading: str) -> bool:
    """Say whether a heading speaks of masks."""
    return any(word in heading.casefold() for word in ("mask", "segm"))


def _no_such_column(file: Path, header: list[str], heading: str, option: str) -> DataError:
    return DataError(
        f"{option} is {heading!r}, and {file} has no such column.{near_names(heading, header)} "
        f"Give one of {quote_names(header)}."
    )


def _positions(header: list[str], *headings: str) -> list[int]:
    plain = [_plain(cell) for cell in header]
    return [at for name in map(_plain, headings) for at, cell in enumerate(plain) if cell == name]


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading)).casefold()


def is_one_column(file: Path) -> bool:
    """Say whether a file is a bare list, with no delimiter in it."""
    return not re.search(r"[,;\t|]", table_text(file))
