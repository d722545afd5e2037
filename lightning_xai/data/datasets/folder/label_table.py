"""The path, the label, the mask and the patient in each row of a dataset's tables."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, islice
from typing import NamedTuple

from lightning_xai.core.errors import DataError
from lightning_xai.data.datasets.folder.label_columns import (
    Columns,
    group_position,
    label_position,
    label_positions,
    mask_position,
)
from lightning_xai.data.datasets.folder.label_values import Column, LabelReader, Labels, TableLabel
from lightning_xai.data.datasets.folder.table import Table, as_path, as_value, is_blank, quote_names
from lightning_xai.data.image_files import is_image_name

# CheXpert and BIDS have no column of patients, but a folder for each.
_PATIENT_FOLDER = re.compile(r"(?:^|/)((?:patient[-_ ]?|sub-)\d+)/", re.IGNORECASE)


class LabelRow(NamedTuple):
    """One image of a table. Paths have forward slashes."""

    path: str
    label: TableLabel
    mask: str | None
    group: str | None


@dataclass(frozen=True)
class LabelTable:
    """A table whose columns are understood.

    Attributes:
        table: The cells of the rows that are in use.
        rows: What each of them says.
        used: The positions of the columns of paths, labels and masks.
    """

    table: Table
    rows: list[LabelRow]
    used: set[int]


def read_labels(
    tables: Sequence[Table], options: Columns, warn: Callable[[str], None]
) -> tuple[list[LabelTable], Labels]:
    """Read each image's label from the tables of one dataset.

    Raises:
        DataError: Naming the line and the cause, for anything that would take a guess.
    """
    paths = [_paths(table) for table in tables]
    chosen = [label_positions(table, options) for table in tables]
    if len({len(own) == 1 for own in chosen}) == 1:
        labels = LabelReader(tables, options).read(list(_columns(tables, chosen)))
    else:
        labels = _of_unlike_tables(tables, chosen, options)
    is_guessed = not (options.label or options.keep) and label_position(tables[0]) is None
    if labels.task == "regression" and is_guessed:
        warn(
            f"Taking {quote_names(labels.names)} in {tables[0].file} for the targets of a "
            "regression. To choose others, give --data.label_column."
        )
    values, found = iter(labels.values), []
    for table, own_paths, positions in zip(tables, paths, chosen, strict=True):
        own = list(islice(values, len(table.rows)))
        mask = mask_position(table, options)
        masks = [cell and as_path(cell) for cell in _optional(table, mask)]
        groups = _groups(table, own_paths, options, positions)
        rows = [
            LabelRow(path, label, *rest)
            for path, label, *rest in zip(own_paths, own, masks, groups, strict=True)
            if label is not None
        ]
        used = {table.paths, *positions} | (set() if mask is None else {mask})
        found.append(LabelTable(_without_unlabelled(table, own, warn), rows, used))
    return found, labels


def _columns(tables: Sequence[Table], chosen: list[list[int]]) -> Iterator[Column]:
    """Join the label columns of several tables, by their headings if there are several."""
    pairs = list(zip(tables, chosen, strict=True))
    if len(chosen[0]) == 1:
        cells = [cell for table, own in pairs for cell in table.cells(own[0])]
        yield Column(tables[0].header[chosen[0][0]], cells)
        return
    headings = [list(map(as_value, table.header)) for table in tables]
    wanted = (names[at] for names, own in zip(headings, chosen, strict=True) for at in own)
    for heading in dict.fromkeys(wanted):
        cells = []
        for table, names in zip(tables, headings, strict=True):
            if names.count(heading) > 1:
                raise DataError(f"{table.file} has two {heading!r} columns. Remove or rename one.")
            cells += (
                table.cells(names.index(heading)) if heading in names else [""] * len(table.rows)
            )
        yield Column(heading, cells)


def _of_unlike_tables(tables: Sequence[Table], chosen: list[list[int]], options: Columns) -> Labels:
    """Read tables of which some have a column for each class, and others have one for all."""
    each = [
        LabelReader([table], options).read(list(_columns([table], [own])))
        for table, own in zip(tables, chosen, strict=True)
    ]
    if any(one.task != "multiclass" for one in each):
        raise DataError(
            f"{quote_names([table.file.name for table in tables])} in {tables[0].file.parent} "
            "have their labels in different numbers of columns. Give them the same columns."
        )
    return replace(each[0], values=[label for one in each for label in one.values])


def _without_unlabelled(
    table: Table, labels: Sequence[TableLabel | None], warn: Callable[[str], None]
) -> Table:
    kept = [label is not None for label in labels]
    if all(kept):
        return table
    count = f"{kept.count(False):,} of the {len(kept):,} rows of {table.file}"
    if not any(kept):
        raise DataError(
            f"{count} have an empty or uncertain label, so drop leaves none. Count such cells as "
            "negative, or choose fewer columns with --data.label_column."
        )
    warn(f"Leaving out {count}, which have an empty or uncertain label.")
    rows, lines = list(compress(table.rows, kept)), list(compress(table.lines, kept))
    return replace(table, rows=rows, lines=lines)


def _optional(table: Table, column: int | None) -> list[str | None]:
    if column is None:
        return [None] * len(table.rows)
    return [None if is_blank(cell) else cell for cell in table.cells(column)]


def _groups(
    table: Table, paths: list[str], options: Columns, labels: list[int]
) -> list[str | None]:
    column = group_position(table, options, labels)
    if column is None and options.group is None:
        return [found[1] if (found := _PATIENT_FOLDER.search(path)) else None for path in paths]
    return [cell and as_value(cell) for cell in _optional(table, column)]


def _paths(table: Table) -> list[str]:
    """Return the images' paths, and refuse a row of totals or an image that is listed twice."""
    paths = [as_path(cell) for cell in table.filled(table.paths, "path")]
    bare = [at for at, path in enumerate(paths) if not re.search(r"\.\w+$", path)]
    if bare and any(map(is_image_name, paths)):
        raise DataError(
            f"{table.where(bare[0])} has {paths[bare[0]]!r} where other lines have a file name "
            "with an extension. Complete it, or remove the row."
        )
    firsts: dict[str, int] = {}
    for at, path in enumerate(paths):
        if (first := firsts.setdefault(path, at)) != at:
            raise DataError(
                f"{table.where(at)} lists {path} again, after line {table.lines[first]}. Keep one "
                "row for each image, and give its folder if names repeat. Several labels go in "
                "one cell, as in cat|dog."
            )
    return paths
