"""Which columns of a table hold its labels, and which names its patients."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from lightning_xai.core.errors import DataError
from lightning_xai.core.tasks import Task
from lightning_xai.data.datasets.folder.stated_splits import speaks_of_splits, split_named
from lightning_xai.data.datasets.folder.table import (
    LABEL_HEADINGS,
    OTHER_LABEL_HEADINGS,
    PATH_HEADINGS,
    Table,
    as_flags,
    as_value,
    is_blank,
    quote_names,
)
from lightning_xai.data.splits import Split

BlankLabels = Literal["negative", "drop"]
UncertainLabels = Literal["negative", "positive", "drop"]

_MASK_HEADINGS = ("mask", "maskpath", "maskfile", "maskfilename", "maskname", "masks")
# Where a table has several of these headings, the earliest here is taken: it has the widest groups.
_GROUP_HEADINGS = (
    *("patientid", "patientno", "patientnumber", "patient", "subjectid", "participantid"),
    *("participant", "personid", "caseid", "lesionid", "studyid", "studyinstanceuid", "slideid"),
)
# Facts about a picture or its subject, which stand beside the labels in many medical tables.
_FACT_HEADINGS = (
    *("sex", "gender", "age", "patientsex", "patientgender", "patientage", "followup", "view"),
    *("viewposition", "frontallateral", "appa", "laterality", *_GROUP_HEADINGS),
)
_INDEX_HEADINGS = ("", "index", "unnamed0", *PATH_HEADINGS)


class Columns(NamedTuple):
    """The options that say how to read a table. :class:`Folder` describes them."""

    path: str | None = None
    label: tuple[str, ...] = ()
    split: str | None = None
    mask: str | None = None
    folds: dict[str, Split] | None = None
    group: str | Literal[False] | None = None
    task: Task | None = None
    separator: str | None = None
    keep: tuple[str, ...] = ()
    blank: BlankLabels | None = None
    uncertain: UncertainLabels | None = None

    def given(self) -> list[str]:
        """Return the names of those that are set, and that only a table can follow."""
        options = {
            "path_column": self.path,
            "label_column": self.label,
            "split_column": self.split,
            "mask_column": self.mask,
            "group_column": self.group,
            "label_separator": self.separator,
            "keep_labels": self.keep,
            "blank_labels": self.blank,
            "uncertain_labels": self.uncertain,
        }
        return [name for name, value in options.items() if value]


def label_positions(table: Table, options: Columns) -> list[int]:
    """Return the one column of labels, or the column of each class or target.

    Raises:
        DataError: It would take a guess.
    """
    if options.label:
        return [table.chosen(heading, "label_column") for heading in options.label]
    if (named := label_position(table)) is not None:
        return [named]
    others = _other_columns(table, options)
    if options.task != "regression" and (found := _class_columns(table, others, options.task)):
        return found
    if options.task in (None, "regression") and (found := target_columns(table, options)):
        return found
    raise DataError(
        f"{table.file} has no column that clearly holds the labels. Its columns are "
        f"{quote_names(table.header)}. Choose one with --data.label_column or, if each class or "
        "target has a column, list those: --data.label_column '[first, second]'."
    )


def label_position(table: Table) -> int | None:
    """Return the column of labels, if a heading names one."""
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


def may_hold_labels(table: Table, given: Sequence[str] = ()) -> bool:
    """Say whether a table has these columns, or any that look like classes, rightly or not."""
    named = table.positions(*(given or LABEL_HEADINGS + OTHER_LABEL_HEADINGS))
    if named or given:
        return any(not is_blank(cell) for at in named for cell in table.cells(at))
    return len(_indicators(table)) > 1


def target_columns(table: Table, options: Columns) -> list[int]:
    """Return the columns of a regression that no heading names, if nothing else could be meant."""
    others = _other_columns(table, options)
    values = {at: _values(table, at) for at in others}
    if options.task is None:
        return others if all(states_regression(values[at]) for at in others) else []
    numeric = [at for at in others if _mostly([as_number(one) is not None for one in values[at]])]
    # Beside any other numbers, the age and the sex describe the patient.
    facts = table.positions(*_FACT_HEADINGS)
    numeric = [at for at in numeric if at not in facts] or numeric
    return numeric if len(numeric) == 1 or numeric == others else []


def mask_position(table: Table, options: Columns) -> int | None:
    """Return the column of masks, if there is one."""
    if options.mask:
        return table.chosen(options.mask, "mask_column")
    found = table.positions(*_MASK_HEADINGS)
    return table.only(found[0], "mask") if found else None


def group_position(table: Table, options: Columns, labels: Collection[int] = ()) -> int | None:
    """Return the column of patients, or of other groups, if there is one beside the labels."""
    if options.group is not None:
        return table.chosen(options.group, "group_column") if options.group else None
    for at in table.positions(*_GROUP_HEADINGS):
        # A yes or a no under "patient" tells patients from controls.
        if at not in labels and as_flags(list(_values(table, at))) is None:
            return at
    return None


def as_number(cell: str) -> float | None:
    """Return a cell's finite number, which may have a decimal comma."""
    text = as_value(cell).replace("\N{MINUS SIGN}", "-").replace(",", ".")
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return None
    return float(text) if math.isfinite(float(text)) else None


def as_mark(cell: str) -> float | None:
    """Return 1 for a yes, 0 for a no, -1 for that number, and NaN for a gap."""
    if is_blank(cell):
        return math.nan
    if (number := as_number(cell)) in (-1, 0, 1):
        return number
    flags = as_flags([cell])
    return None if flags is None else float(flags[0])


def states_regression(values: Collection[str]) -> bool:
    """Say whether a column's different values are mostly numbers, of which some are not whole."""
    numbers = list(map(as_number, values))
    has_fractions = any(number is not None and not number.is_integer() for number in numbers)
    return has_fractions and _mostly([number is not None for number in numbers])


def _mostly(marks: list[bool]) -> bool:
    return 2 * sum(marks) > len(marks)


def _values(table: Table, at: int) -> set[str]:
    return {cell for cell in set(table.cells(at)) if not is_blank(cell)}


def _other_columns(table: Table, options: Columns) -> list[int]:
    """Return the columns that are not of paths, masks, groups, splits or the rows' numbers."""
    known = {table.paths, mask_position(table, options), group_position(table, options)}
    known |= {*table.positions(*_INDEX_HEADINGS), *table.positions(options.split or "")}
    return [
        at
        for at, heading in enumerate(table.header)
        if at not in known
        and not speaks_of_splits(heading)
        and not all(map(split_named, _values(table, at)))
    ]


def _class_columns(table: Table, others: list[int], task: Task | None) -> list[int]:
    """Return the columns of ones and zeros, unless the labels may be in another."""
    columns, facts = _indicators(table), table.positions(*_FACT_HEADINGS)
    marks = {cell for at in columns for cell in _values(table, at) if as_mark(cell) == 1}
    if any(sum(row[at] in marks for at in columns) != 1 for row in table.rows):
        columns = [at for at in columns if at not in facts]
    if len(columns) < (1 if task == "multilabel" else 2):
        return []
    for at in set(others) - {*columns, *facts}:
        counts = Counter(table.cells(at))
        filled = {cell: count for cell, count in counts.items() if not is_blank(cell)}
        strays = sum(count for cell, count in filled.items() if as_mark(cell) is None)
        if 2 * strays < sum(filled.values()):
            columns.append(at)  # It has a slip, which is named when it is read.
        elif 1 < len(counts) <= len(table.rows) / 2 and task != "multilabel":
            return []  # The ones and zeros may be "male" and "female", beside a diagnosis.
    return sorted(columns)


def _indicators(table: Table) -> list[int]:
    """Return the columns of ones and zeros. CheXpert's also have gaps, and -1 for uncertain."""
    columns = []
    for at, heading in enumerate(table.header):
        marks = set(map(as_mark, _values(table, at)))
        if heading and at != table.paths and marks and None not in marks:
            columns.append(at)
    classes = [at for at in columns if not speaks_of_splits(table.header[at])]
    # Among vehicles, "train" is a class: it is marked where no other is. Among objects, it is rare.
    for at in sorted(set(columns) - set(classes)):
        marked = [row for row in table.rows if as_mark(row[at]) == 1]
        is_alone = all(as_mark(row[other]) != 1 for row in marked for other in classes)
        is_vehicle = table.header[at].casefold() == "train" and len(columns) == len(classes) + 1
        is_rare = len(marked) < len(table.rows) / 4
        if classes and ((marked and is_alone) or (is_vehicle and is_rare)):
            classes.append(at)
    return sorted(classes)
