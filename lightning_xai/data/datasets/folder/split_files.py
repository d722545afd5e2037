"""Splits that are stated in files beside the labels: ``test_list.txt``, or ``splits.csv``."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_xai.core.errors import DataError
from lightning_xai.data.datasets.folder.image_lookup import ImageLookup
from lightning_xai.data.datasets.folder.inventory import (
    TABLE_SUFFIXES,
    Inventory,
    files_in,
)
from lightning_xai.data.datasets.folder.label_columns import (
    Columns,
    label_position,
    may_hold_labels,
)
from lightning_xai.data.datasets.folder.stated_splits import (
    OR_IGNORE,
    StatedSplits,
    from_column,
    from_columns,
    speaks_of_splits,
    split_in,
    split_named,
)
from lightning_xai.data.datasets.folder.table import (
    Table,
    as_path,
    as_value,
    is_note,
    is_path_heading,
    read_table,
    table_text,
)
from lightning_xai.data.image_files import is_image_name
from lightning_xai.data.splits import Split

_PLACES = ("", "meta", "splits")
_READ = (*TABLE_SUFFIXES, ".txt", ".lst")
_UNREAD = (".json", ".jsonl", ".xlsx", ".xls", ".ods", ".parquet", ".mat", ".pkl")


class SplitFiles:
    """What a folder's other files say of an inventory's images.

    Attributes:
        statements: The splits that they state.
        doubts: A message for each that seems to state a split, and is not understood.
        absent: For each file, an image that it lists and that is nowhere in the folder.
    """

    def __init__(self, inventory: Inventory, lookup: ImageLookup, columns: Columns) -> None:
        # An id in test.csv may mean an image outside the folder of the labelled ones.
        is_inside = inventory.folder in lookup.folder.parents
        self.lookup = ImageLookup(inventory.folder, lookup.masks) if is_inside else lookup
        self.inventory, self.columns = inventory, columns
        self.statements: list[StatedSplits] = []
        self.doubts: list[str] = []
        self.absent: dict[Path, str] = {}
        self._lists: dict[Path, list[int | None]] = {}
        used = {one.table.file.resolve() for one in inventory.tables}
        for place in _PLACES:
            for file in files_in(inventory.folder / place, _READ + _UNREAD):
                if file.resolve() not in used:
                    self._read(file)
        self.statements += _from_lists(self._lists, inventory)

    def _read(self, file: Path) -> None:
        table, cause = None, "it does not list images with their splits."
        if file.suffix.lower() in _READ:
            try:
                table = read_table(file, self.columns.path)
            except DataError as error:
                cause = str(error)
        split = split_named(file.stem) or (split_in(file.stem) if table else None)
        if self.columns.split:
            if table and (chosen := table.positions(self.columns.split)):
                self._add(table, [from_column(table, chosen[0], self.columns.folds)])
        elif split and file.suffix.lower() in _READ:
            self._read_list(file, table, split)
        elif not (table and self._read_columns(table)) and speaks_of_splits(file.stem):
            self.doubts.append(
                f"By its name, {file} states a split, but {cause} Make it a CSV with the columns "
                f"path and split, or move it away. {OR_IGNORE}"
            )

    def _read_list(self, file: Path, table: Table | None, split: Split) -> None:
        names = table.cells(table.paths) if table else list(_listed_names(file))
        if not names:
            self.doubts.append(f"{file} lists no images. Fill it in, or move it away. {OR_IGNORE}")
        self._lists[file] = self._positions(file, names, split)
        if table and file.suffix.lower() in TABLE_SUFFIXES and may_hold_labels(table):
            self._require_same_labels(table, self._lists[file])

    def _read_columns(self, table: Table) -> bool:
        """Take the splits from a table's columns, and say whether any speaks of them."""
        used = {table.paths, *table.positions("label", "class")}
        is_named = speaks_of_splits(table.file.stem)
        # Another table of labels is another version of the user's choice.
        if not is_named and self.inventory.tables and may_hold_labels(table):
            return False
        if is_named and table.header == ["path", "label"]:
            used = {table.paths}  # It may have no header, and the splits in its second column.
        statements, doubts = from_columns(table, used)
        self._add(table, statements)
        self.doubts += doubts
        return bool(statements or doubts)

    def _add(self, table: Table, statements: list[StatedSplits]) -> None:
        """Keep what is stated of a table's rows, for the images of the inventory."""
        names = table.cells(table.paths)
        positions = self._positions(table.file, names, None) if statements else []
        for statement in statements:
            stated: dict[int | None, Split | None] = {}
            for row, (at, split) in enumerate(zip(positions, statement.splits, strict=True)):
                if stated.setdefault(at, split) != split and at is not None:
                    raise DataError(
                        f"{table.where(row)} lists {names[row]} again, in another split. Keep one "
                        f"row for each image. {OR_IGNORE}"
                    )
            splits = [stated.get(at) for at in range(len(self.inventory.entries))]
            self.statements.append(statement._replace(splits=splits))

    def _positions(self, file: Path, names: Sequence[str], split: Split | None) -> list[int | None]:
        """Return the position in the inventory of each named image, if it is there."""
        places = {entry.image.absolute(): at for at, entry in enumerate(self.inventory.entries)}
        paths = [as_path(name) for name in names]
        images = self.lookup.locate(
            paths, [self.lookup.folder], split, lambda image: image.absolute() in places
        )
        positions = [places.get(image.absolute()) for image in images]
        for name, image, at in zip(names, images, positions, strict=True):
            if at is None and not os.path.isfile(image):  # noqa: PTH113 (a long name would raise)
                self.absent.setdefault(file, name)
        return positions

    def _require_same_labels(self, table: Table, positions: list[int | None]) -> None:
        """Refuse a split's table whose labels would be passed over."""
        own = self.inventory.tables
        if own and own[0].table.file.name == "labels.csv" and set(positions) == {None}:
            raise DataError(
                f"{table.file} labels images that labels.csv does not list. Move it away or, if "
                "labels.csv holds the training images, rename that to train.csv."
            )
        if own or (column := label_position(table)) is None:
            return
        # The table may give numbers where the folders have names.
        folders: dict[str, str] = {}
        labels: dict[str, str] = {}
        for row, at in enumerate(positions):
            if at is None:
                continue
            folder, label = str(self.inventory.entries[at].label), as_value(table.rows[row][column])
            if (
                folders.setdefault(label, folder) != folder
                or labels.setdefault(folder, label) != label
            ):
                raise DataError(
                    f"{table.where(row)} gives the label {label!r} to an image in the class folder "
                    f"{folder!r}, so the two group the images differently. For the table's labels, "
                    f"give --data.labels {table.file.name}. For the folders', move the table away."
                )


def _listed_names(file: Path) -> Iterator[str]:
    """Yield the name on each line of a list, without a label that follows it."""
    for line in table_text(file).splitlines():
        name = re.split(r"[,;\t]", line)[0].strip().strip('"')
        if name and not is_note([name]) and not is_path_heading(name):
            yield name if is_image_name(name) else re.sub(r"\s+-?\d+$", "", name)


def _from_lists(lists: dict[Path, list[int | None]], inventory: Inventory) -> list[StatedSplits]:
    owners: dict[int, Path] = {}
    # A list of training images often includes those for validation.
    for file in sorted(lists, key=lambda one: split_in(one.stem) != "train"):
        for at in (one for one in lists[file] if one is not None):
            first = owners.get(at, file)
            if {split_in(first.stem), split_in(file.stem)} > {"test"}:
                raise DataError(
                    f"{inventory.entries[at].id} is in both {first} and {file.name}. Keep it in "
                    f"one of them. {OR_IGNORE}"
                )
            owners[at] = file
    if not owners:
        return []
    files = " and ".join(sorted({file.name for file in owners.values()}))
    images = range(len(inventory.entries))
    return [
        StatedSplits(files, [split_in(owners[at].stem) if at in owners else None for at in images])
    ]
