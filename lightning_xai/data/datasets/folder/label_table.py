"""The path, the label and the mask in each row of a table."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from lightning_xai.core.errors import DataError
from lightning_xai.data.datasets.folder.stated_splits import speaks_of_splits, split_named
from lightning_xai.data.datasets.folder.table import (
    LABEL_HEADINGS,
    OTHER_LABEL_HEADINGS,
    Table,
    as_flags,
    as_path,
    as_value,
    is_blank,
    quote_names,
)
from lightning_xai.data.image_files import is_image_name

_MASK_HEADINGS = ("mask", "maskpath", "maskfile", "maskfilename", "maskname", "masks")
_ONE_LABEL = "Only one label for each image is supported."


class LabelRow(NamedTuple):
    """One image of a table. Paths have forward slashes."""

    path: str
    label: str
    mask: str | None


@dataclass(frozen=True)
class LabelTable:
    """A table whose columns are understood.

    Attributes:
        table: Its cells.
        rows: What each row says.
        used: The positions of the columns of paths, labels and masks.
        one_hot: The headings in their order, if each class has a column of its own.
    """

    table: Table
    rows: list[LabelRow]
    used: set[int]
    one_hot: list[str]


def read_labels(
    table: Table,
    label_column: str | None = None,
    mask_column: str | None = None,
    combined_labels: bool = False,
) -> LabelTable:
    """Read one label for each image, from one column or from a column for each class.

    Raises:
        DataError: Naming the line and the cause, for anything that would take a guess.
    """
    paths = [as_path(cell) for cell in table.filled(table.paths, "path")]
    _refuse_stray_rows(table, paths)
    column, one_hot = label_position(table, label_column), []
    if column is None:
        one_hot = _indicators(table)
        labels, used = _one_hot_labels(table, one_hot), set(one_hot)
    else:
        labels, used = [as_value(cell) for cell in table.filled(column, "label")], {column}
        _refuse_respelt_labels(table, labels)
        if not combined_labels:
            _refuse_joined_labels(table, labels)
    _refuse_repeats(table, paths, labels)
    masks: list[str | None] = [None] * len(paths)
    found = table.positions(*_MASK_HEADINGS)
    if mask_column or found:
        at = table.chosen(mask_column, "mask_column") if mask_column else found[0]
        masks = [None if is_blank(c) else as_path(c) for c in table.cells(table.only(at, "mask"))]
        used.add(at)
    rows = list(map(LabelRow, paths, labels, masks))
    return LabelTable(table, rows, used | {table.paths}, [table.header[at] for at in one_hot])


def label_position(table: Table, given: str | None) -> int | None:
    """Return the column of labels, if a heading or an option names one."""
    if given:
        return table.chosen(given, "label_column")
    if usual := table.positions(*LABEL_HEADINGS):
        return table.only(usual[0], "label")
    others = table.positions(*OTHER_LABEL_HEADINGS)
    if len(others) > 1:
        raise DataError(
            f"The labels of {table.file} could be in any of the columns "
            f"{quote_names([table.header[at] for at in others])}. Choose one with "
            "--data.label_column."
        )
    return others[0] if others else None


def may_hold_labels(table: Table, given: str | None) -> bool:
    """Say whether a table has anything to read labels from, rightly or not."""
    named = table.positions(*([given] if given else LABEL_HEADINGS + OTHER_LABEL_HEADINGS))
    if named or given:
        return any(not is_blank(cell) for at in named for cell in table.cells(at))
    return len(_indicators(table)) > 1


def _indicators(table: Table) -> list[int]:
    """Return the columns of ones and zeros. CheXpert's also have gaps, and -1 for uncertain."""
    columns = []
    for at, heading in enumerate(table.header):
        cells = [cell for cell in set(table.cells(at)) if not is_blank(cell)]
        certain = [cell for cell in cells if as_value(cell) != "-1"]
        if heading and at != table.paths and cells and as_flags(certain) is not None:
            columns.append(at)
    classes = [at for at in columns if not speaks_of_splits(table.header[at])]
    # Among vehicles, "train" is a class: it is marked where no other is.
    for at in set(columns) - set(classes):
        if (
            classes
            and all(
                not _is_marked(row[at]) or not any(_is_marked(row[other]) for other in classes)
                for row in table.rows
            )
            and any(map(_is_marked, table.cells(at)))
        ):
            classes.append(at)
    return sorted(classes)


def _is_marked(cell: str) -> bool:
    return not is_blank(cell) and as_flags([cell]) != [False]


def _one_hot_labels(table: Table, columns: list[int]) -> list[str]:
    unclear = DataError(
        f"{table.file} has no column that clearly holds the labels. Its columns are "
        f"{quote_names(table.header)}. Choose one with --data.label_column or, if each class has a "
        "column of ones and zeros, keep only those and the paths."
    )
    if len(columns) < 2:
        raise unclear
    spellings = {row[at] for row in table.rows for at in columns}
    marks = {cell for cell in spellings if _is_marked(cell)}
    labels = []
    for number, row in enumerate(table.rows):
        marked = [at for at in columns if row[at] in marks]
        if len(marked) != 1 or as_value(row[marked[0]]) == "-1":
            names = [table.header[at] for at in marked]
            found = f"marks {quote_names(names)}" if len(marked) > 1 else "marks none for certain"
            raise DataError(
                f"{table.file} has a column for each label, and line {table.lines[number]} "
                f"{found}: it is a multi-label table. {_ONE_LABEL} Choose one column with "
                f"--data.label_column, such as {(names or [table.header[columns[0]]])[0]!r}, or "
                "keep only the rows that have exactly one label."
            )
        labels.append(as_value(table.header[marked[0]]))
    # The ones and zeros may be "male" and "female", beside a column of diagnoses.
    for at in set(range(len(table.header))) - {table.paths, *columns}:
        values = set(table.cells(at))
        is_split = speaks_of_splits(table.header[at]) or all(map(split_named, values))
        if 1 < len(values) <= len(labels) / 2 and not is_split:
            raise unclear
    return labels


def _refuse_stray_rows(table: Table, paths: list[str]) -> None:
    bare = [at for at, path in enumerate(paths) if not re.search(r"\.\w+$", path)]
    if bare and any(map(is_image_name, paths)):
        raise DataError(
            f"{table.where(bare[0])} has {paths[bare[0]]!r} where other lines have a file name "
            "with an extension. Complete it, or remove the row."
        )


def _refuse_repeats(table: Table, paths: list[str], labels: list[str]) -> None:
    firsts: dict[str, int] = {}
    for at, path in enumerate(paths):
        if (first := firsts.setdefault(path, at)) != at:
            other = f", with another label. {_ONE_LABEL}" if labels[first] != labels[at] else "."
            raise DataError(
                f"{table.where(at)} lists {path} again, after line {table.lines[first]}{other} "
                "Keep one row for each image, and give its folder if names repeat."
            )


def _refuse_respelt_labels(table: Table, labels: list[str]) -> None:
    spellings: dict[str, str] = {}
    for at, label in enumerate(labels):
        if (first := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            raise DataError(
                f"{table.where(at)} has the label {label!r}, and an earlier line has {first!r}. "
                "Spell each class one way."
            )


def _refuse_joined_labels(table: Table, labels: list[str]) -> None:
    if joined := _joined(list(dict.fromkeys(labels))):
        raise DataError(
            f"{table.where(labels.index(joined[0]))} has {joined[0]!r}, which joins several "
            f"labels: it is a multi-label table. {_ONE_LABEL} Keep only the rows that have one, "
            "or make a column for the one that you want and choose it with --data.label_column. "
            "If each combination is a class of its own, give --data.combined_labels true."
        )


def _joined(labels: list[str]) -> list[str]:
    """Return the labels that join others.

    Bars and lists always do. Commas and spaces also occur within names, as in "tiger cat", so
    they count only where many labels are made of other labels.
    """
    if sure := [
        one for one in labels if re.search(r"[^|]\|[^|]|^[\[({].+(,|['\"\d] ).+[])}]$", one)
    ]:
        return sure
    alone = set(labels)
    for separator, test, share in ((r"\s*[,;+/&]\s*", any, 0.1), (" ", all, 0.25)):
        parts = {one: [part for part in re.split(separator, one) if part] for one in labels}
        several = [one for one in labels if len(parts[one]) > 1]
        made = [one for one in several if test(part in alone for part in parts[one])]
        if len(made) >= share * len(labels):
            return made
        # Tags that never occur alone: few words make many labels, and some extend others.
        words = {part for each in parts.values() for part in each}
        if len(words) < len(labels):
            sets = {frozenset(each) for each in parts.values() if len(set(each)) == len(each)}
            longer = [
                one
                for one in several
                if any(frozenset(parts[one]) - {p} in sets for p in parts[one])
            ]
            if len(longer) >= share * len(labels):
                return longer
    return []
