"""What the label cells of a dataset's tables say: a class, a set of labels, or numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightning_xai.core.errors import DataError, near_names
from lightning_xai.core.tasks import Task
from lightning_xai.data.datasets.folder.joined_labels import (
    as_vectors,
    find_joiner,
    is_still_joined,
    means_no_label,
    split_labels,
)
from lightning_xai.data.datasets.folder.label_columns import (
    Columns,
    as_mark,
    as_number,
    states_regression,
)
from lightning_xai.data.datasets.folder.table import Table, as_value, is_blank, quote_names
from lightning_xai.data.pairing import sorted_names

#: The name of a class, or a number for each label or target.
TableLabel = str | tuple[float, ...]

_OR_DROP = "To leave out all such rows, give --data.blank_labels drop."


@dataclass(frozen=True)
class Labels:
    """The labels of all rows.

    Attributes:
        task: What they are for.
        values: Each row's label, or ``None`` if the row is left out.
        names: Of the numbers in a label. A single-label table has them only as one-hot headings.
        is_ordered: Whether the table or an option gave the names their order.
    """

    task: Task
    values: Sequence[TableLabel | None]
    names: list[str] = field(default_factory=list)
    is_ordered: bool = True


class Column(NamedTuple):
    """A heading, and the cells below it in one table after another."""

    heading: str
    cells: list[str]


@dataclass(frozen=True)
class LabelReader:
    """Reads the tables of all splits together, so that a cell means the same in each."""

    tables: Sequence[Table]
    options: Columns

    def read(self, columns: Sequence[Column]) -> Labels:
        """Return the labels in these columns, for the given task or for the one that they state.

        Raises:
            DataError: Naming the line and the cause, for anything that would take a guess.
        """
        labels = self._of_cells(columns[0]) if len(columns) == 1 else self._of_columns(columns)
        return self._kept(labels) if self.options.keep else labels

    def _where(self, row: int) -> str:
        for table in self.tables:
            if row < len(table.rows):
                break
            row -= len(table.rows)
        return table.where(row)

    def _fault(self, rows: Sequence[int], found: str, remedy: str) -> DataError:
        """Describe the first of some rows, and name the next few."""
        places = [self._where(row) for row in rows[:6]]
        lines = [one.removeprefix(f"{places[0].rpartition(', ')[0]}, ") for one in places[1:]]
        rest = f" and {len(rows) - 6:,} more" if len(rows) > 6 else ""
        also = f" The same goes for {', '.join(lines)}{rest}." if lines else ""
        return DataError(f"{places[0]} {found}.{also} {remedy}")

    def _of_columns(self, columns: Sequence[Column]) -> Labels:
        self._refuse_unused(label_separator=self.options.separator)
        task = self.options.task
        if task is None and any(states_regression(_filled(column)) for column in columns):
            task = "regression"
        return self._of_numbers(columns) if task == "regression" else self._of_marks(columns, task)

    def _of_cells(self, column: Column) -> Labels:
        task, separator, values = self.options.task, self.options.separator, _filled(column)
        if broken := [at for at, cell in enumerate(column.cells) if "\n" in cell]:
            raise self._fault(
                broken, "ends a label of several lines", "Look for an unclosed quote."
            )
        asks_for_marks = self.options.uncertain or self.options.blank == "negative"
        are_marks = not separator and None not in map(as_mark, values)
        if are_marks and task != "regression" and (task == "multilabel" or asks_for_marks):
            return self._of_marks([column], task or "multiclass")
        if task != "multiclass" and (vectors := as_vectors(values, task == "regression")):
            gaps = [""] * len(vectors[values[0]])
            parts = zip(*(vectors.get(cell, gaps) for cell in column.cells), strict=True)
            return self._of_columns([Column(str(at), list(one)) for at, one in enumerate(parts)])
        if task == "regression":
            return self._of_columns([column])
        self._refuse_unused(uncertain_labels=self.options.uncertain)
        if task != "multiclass" and separator is None:
            separator = self._separator(column)
            if task is None and separator is None and states_regression(values):
                return self._of_numbers([column])
        implied = separator is not None or self.options.blank == "negative"
        if task == "multilabel" or (task is None and implied):
            return self._of_sets(column, separator)
        self._refuse_unused(label_separator=separator)
        self._refuse_gaps(column, "label")
        self._refuse_respellings(column, {cell: [as_value(cell)] for cell in values})
        names = {cell: as_value(cell) for cell in values}
        return Labels("multiclass", [names.get(cell) for cell in column.cells])

    def _separator(self, column: Column) -> str | None:
        """Return what joins labels in the column's cells, if anything does."""
        cells = {as_value(cell): cell for cell in reversed(_filled(column))}
        are_tags, is_multilabel = "tags" in column.heading.casefold(), bool(self.options.task)
        if not (joiner := find_joiner(list(reversed(cells)), are_tags, is_multilabel)):
            return None
        if not (joiner.is_sure or is_multilabel):
            is_number = as_number(joiner.example) is not None
            number = "if it is a decimal number, --data.task regression; " if is_number else ""
            raise self._fault(
                [column.cells.index(cells[joiner.example])],
                f"has {joiner.example!r}, which may or may not be several labels",
                f"If it is, give --data.task multilabel; {number}if it is the name of one class, "
                "--data.task multiclass.",
            )
        return joiner.separator

    def _of_sets(self, column: Column, separator: str | None) -> Labels:
        if self.options.blank != "negative":
            remedy = " If these images have none of the labels, give --data.blank_labels negative."
            self._refuse_gaps(column, "label", remedy)
        sets = {cell: split_labels(as_value(cell), separator) for cell in _filled(column)}
        for cell, parts in sets.items():
            sets[cell] = [part for part in parts if not means_no_label(part)]
            if 0 < len(sets[cell]) < len(parts):
                found = (
                    f"has {cell!r}, which says both that there are labels and that there is none"
                )
                raise self._fault([column.cells.index(cell)], found, "Keep one of the two.")
        self._refuse_respellings(column, sets)
        known = {part for parts in sets.values() for part in parts}
        names = sorted_names(known)
        for cell, parts in sets.items():
            if not self.options.separator and any(is_still_joined(one, known) for one in parts):
                found = f"has {cell!r}, which does not join its labels as the other lines do"
                raise self._fault([column.cells.index(cell)], found, "Write all lines alike.")
        if not names:
            raise DataError(
                f"No image in {self.tables[0].file} has a label in the column {column.heading!r}. "
                "Add images that have some."
            )
        rows = {cell: tuple(float(name in own) for name in names) for cell, own in sets.items()}
        gap = (0.0,) * len(names) if self.options.blank == "negative" else None
        return Labels("multilabel", [rows.get(cell, gap) for cell in column.cells], names, False)

    def _of_numbers(self, columns: Sequence[Column]) -> Labels:
        self._refuse_unused(uncertain_labels=self.options.uncertain)
        table = []
        for column in columns:
            self._refuse_gaps(column, "number")
            numbers = {cell: as_number(cell) for cell in _filled(column)}
            if bad := [at for at, cell in enumerate(column.cells) if numbers.get(cell, 0) is None]:
                raise self._fault(
                    bad,
                    f"has {column.cells[bad[0]]!r} in the column {column.heading!r}, where a "
                    "regression needs a finite number",
                    "Write only the number, or remove the row. If the column names classes, give "
                    "--data.task multiclass.",
                )
            self._refuse_thousands(column)
            table.append([numbers.get(cell) for cell in column.cells])
        rows = [None if None in row else row for row in zip(*table, strict=True)]
        return Labels("regression", rows, _names(columns))

    def _of_marks(self, columns: Sequence[Column], task: Task | None) -> Labels:
        marks = np.column_stack([self._marks(column) for column in columns])
        blank, uncertain = self.options.blank, self.options.uncertain
        gaps, doubts = np.isnan(marks), marks == -1
        if not (uncertain or gaps.any() or (marks == 0).any()):
            doubts[:] = False  # CelebA writes -1 for a no.
        is_one_hot = not doubts.any() and ((marks == 1).sum(1) == 1).all()
        # Gaps mean "no" beside a one-hot mark, and in a table that has no other way to say it.
        are_noes = (is_one_hot and task != "multilabel") or (marks[~gaps] == 1).all()
        self._require_choices(
            columns, gaps & (not (blank or are_noes)), doubts & (uncertain is None)
        )
        dropped = ((gaps & (blank == "drop")) | (doubts & (uncertain == "drop"))).any(1)
        ones, names = (marks == 1) | (doubts & (uncertain == "positive")), _names(columns)
        values: list[TableLabel]
        if task == "multilabel" or (task is None and not is_one_hot):
            # A column that only says that no other is marked is no label of its own.
            is_label = [
                len(names) == 1
                or bool(self.options.label or self.options.keep)
                or not (
                    means_no_label(name) and (ones[:, at] != np.delete(ones, at, 1).any(1)).all()
                )
                for at, name in enumerate(names)
            ]
            names = [name for name, kept in zip(names, is_label, strict=True) if kept]
            # All rows share two float objects. CelebA's would otherwise take 200 MB.
            shared = np.array([0.0, 1.0], object)[ones[:, is_label].astype(np.int8)]
            task, values = "multilabel", list(map(tuple, shared.tolist()))
        elif len(names) == 1:
            task, names, values = "multiclass", [], [str(int(one)) for one in ones[:, 0]]
        elif bad := np.flatnonzero((ones.sum(1) != 1) & ~dropped).tolist():
            marked = quote_names([names[at] for at in np.flatnonzero(ones[bad[0]])]) or "no class"
            raise self._fault(
                bad,
                f"marks {marked}, where a single-label model needs exactly one",
                "Choose one column with --data.label_column, or use the task multilabel.",
            )
        else:
            task, values = "multiclass", [names[at] for at in ones.argmax(1)]
        rows = zip(values, dropped, strict=True)
        return Labels(task, [None if is_dropped else one for one, is_dropped in rows], names)

    def _marks(self, column: Column) -> np.ndarray:
        marks = {cell: as_mark(cell) for cell in set(column.cells)}
        if bad := [at for at, cell in enumerate(column.cells) if marks[cell] is None]:
            raise self._fault(
                bad,
                f"has {column.cells[bad[0]]!r} in the column {column.heading!r}, where a 1 or a 0 "
                "should say whether the image has that label",
                "Correct it, or list the labels' columns in --data.label_column. If they hold "
                "quantities, give --data.task regression.",
            )
        return np.array([marks[cell] for cell in column.cells], float)

    def _require_choices(
        self, columns: Sequence[Column], gaps: np.ndarray, doubts: np.ndarray
    ) -> None:
        """Refuse to decide what CheXpert's empty and uncertain cells count as."""
        remedies = []
        if gaps.any():
            remedies.append("empty cells with --data.blank_labels (negative or drop)")
        if doubts.any():
            remedies.append("-1 with --data.uncertain_labels (negative, positive or drop)")
        if remedies:
            row, at = np.argwhere(gaps | doubts)[0]
            found = "no value" if gaps[row, at] else "-1"
            raise self._fault(
                np.flatnonzero((gaps | doubts).any(1)).tolist(),
                f"has {found} in the column {columns[at].heading!r}, which is neither a yes nor "
                "a no",
                f"Say how to count {', and '.join(remedies)}. With drop, the row is left out.",
            )

    def _kept(self, labels: Labels) -> Labels:
        keep = [as_value(name) for name in self.options.keep]
        if labels.task == "multiclass":
            raise DataError(
                f"keep_labels chooses among several labels, and {self.tables[0].file} is read as "
                "single-label. Give --data.task multilabel, or leave the option out."
            )
        if absent := [name for name in keep if name not in labels.names]:
            raise DataError(
                f"keep_labels has {absent[0]!r}, which is no label in {self.tables[0].file}."
                f"{near_names(absent[0], labels.names)} Give some of {quote_names(labels.names)}."
            )
        places = list(map(labels.names.index, keep))
        rows = [row and tuple(float(row[at]) for at in places) for row in labels.values]
        return Labels(labels.task, rows, keep)

    def _refuse_gaps(self, column: Column, kind: str, remedy: str = "") -> None:
        gaps = [at for at, cell in enumerate(column.cells) if is_blank(cell)]
        if gaps and self.options.blank != "drop":
            reads = f" (it reads {column.cells[gaps[0]]!r})" if column.cells[gaps[0]] else ""
            found = f"has no {kind}{reads} in the column {column.heading!r}"
            raise self._fault(gaps, found, f"Fill it in, or remove the row. {_OR_DROP}{remedy}")

    def _refuse_thousands(self, column: Column) -> None:
        """Refuse commas that may as well group digits, unless others can only be decimal."""
        values = _filled(column)
        commas = [cell for cell in values if "," in cell]
        may_group = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
        if commas and (may_group or any("." in cell for cell in values)):
            raise self._fault(
                [column.cells.index(commas[0])],
                f"has {commas[0]!r} in the column {column.heading!r}, whose comma may be a decimal "
                "one or may separate thousands",
                "Write all numbers with a decimal point, and without separators.",
            )

    def _refuse_respellings(self, column: Column, labels: dict[str, list[str]]) -> None:
        spellings: dict[str, str] = {}
        for cell, names in labels.items():
            for name in names:
                if (first := spellings.setdefault(name.casefold().rstrip("."), name)) != name:
                    found = f"has the label {name!r}, and an earlier line has {first!r}"
                    raise self._fault(
                        [column.cells.index(cell)], found, "Spell each class one way."
                    )

    def _refuse_unused(self, **options: object) -> None:
        for name, value in options.items():
            if value is not None:
                raise DataError(
                    f"{name} is {value!r}, and does not apply to the labels of "
                    f"{self.tables[0].file} as they are read. Leave it out, or check label_column "
                    "and task."
                )


def _filled(column: Column) -> list[str]:
    """Return the different cells that are not blank, in the order of the rows."""
    return [cell for cell in dict.fromkeys(column.cells) if not is_blank(cell)]


def _names(columns: Sequence[Column]) -> list[str]:
    return [as_value(column.heading) for column in columns]
