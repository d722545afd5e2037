"""Splits that are stated in files beside the labels: ``test_list.txt``, or ``splits.csv``."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightning_xai.core.errors import DataError
from lightning_xai.data.image_lookup import ImageLookup
from lightning_xai.data.images import is_image_name
from lightning_xai.data.inventory import TABLE_SUFFIXES, Inventory, files_in
from lightning_xai.data.label_table import label_position, may_hold_labels
from lightning_xai.data.splits import Split
from lightning_xai.data.stated_splits import (
    OR_IGNORE,
    Rank,
    Statement,
    from_columns,
    split_in,
    split_named,
)
from lightning_xai.data.table import Table, as_path, as_value, read_table, table_text

_PLACES = ("", "meta", "splits")


def stated_beside(
    inventory: Inventory, known: Sequence[Statement], lookup: ImageLookup, path_column: str | None
) -> list[Statement]:
    """Return what the folder's other files say, unless the label tables state the splits."""
    if any(one.rank > Rank.PATHS and len(one.named) > 1 for one in known):
        return []
    used = {one.table.file.resolve() for one in inventory.tables}
    suffixes = (*TABLE_SUFFIXES, ".txt")
    files = [one for place in _PLACES for one in files_in(inventory.folder / place, suffixes)]
    reader = _Reader(inventory, lookup)
    statements: list[Statement] = []
    lists: dict[Path, list[int | None]] = {}
    for file in (one for one in files if one.resolve() not in used):
        table = _table(file, path_column)
        if split := split_named(file.stem) or (split_in(file.stem) if table else None):
            names = table.cells(table.paths) if table else list(_listed_names(file))
            lists[file] = reader.positions(names, split)
            if table and may_hold_labels(table, None):
                reader.require_same_labels(table, lists[file])
        # Another table of labels is another version of the user's choice.
        elif table and not (inventory.tables and may_hold_labels(table, None)):
            statements += reader.columns(table)
    return statements + _from_lists(lists, inventory)


class _Reader:
    """Matches the rows of other files to an inventory's images."""

    def __init__(self, inventory: Inventory, lookup: ImageLookup) -> None:
        # An id in test.csv may mean an image outside the folder of the labelled ones.
        is_inside = inventory.folder in lookup.folder.parents
        self.lookup = ImageLookup(inventory.folder, lookup.masks) if is_inside else lookup
        self.inventory = inventory

    def positions(self, names: Sequence[str], split: Split | None) -> list[int | None]:
        """Return the position in the inventory of each named image, if it is there."""
        places = {entry.image.absolute(): at for at, entry in enumerate(self.inventory.entries)}
        paths = [as_path(name) for name in names]
        images = self.lookup.locate(
            paths, [self.lookup.folder], split, lambda image: image.absolute() in places
        )
        return [places.get(image.absolute()) for image in images]

    def columns(self, table: Table) -> Iterator[Statement]:
        """Yield what a table's columns state, for the images of the inventory."""
        label = table.positions("label", "class")
        statements, _ = from_columns(table, {table.paths, *label})
        positions = self.positions(table.cells(table.paths), None) if statements else []
        for statement in statements:
            stated = dict(zip(positions, statement.splits, strict=True))
            splits = [stated.get(at) for at in range(len(self.inventory.entries))]
            if any(splits):
                yield statement._replace(splits=splits)

    def require_same_labels(self, table: Table, positions: list[int | None]) -> None:
        """Refuse a split's table whose labels would be passed over."""
        own = self.inventory.tables
        if own and own[0].table.file.name == "labels.csv" and set(positions) == {None}:
            raise DataError(
                f"{table.file} labels images that labels.csv does not list. Move it away or, if "
                "labels.csv holds the training images, rename that to train.csv."
            )
        if own or (column := label_position(table, None)) is None:
            return
        # The table may give numbers where the folders have names.
        folders: dict[str, str] = {}
        labels: dict[str, str] = {}
        for row, at in enumerate(positions):
            if at is None:
                continue
            folder, label = self.inventory.entries[at].label, as_value(table.rows[row][column])
            if (
                folders.setdefault(label, folder) != folder
                or labels.setdefault(folder, label) != label
            ):
                raise DataError(
                    f"{table.where(row)} gives the label {label!r} to an image in the class folder "
                    f"{folder!r}, so the two group the images differently. For the table's labels, "
                    f"give --data.labels {table.file.name}. For the folders', move the table away."
                )


def _table(file: Path, path_column: str | None) -> Table | None:
    """Return a file's table, or ``None`` if it is not one of images."""
    try:
        return read_table(file, path_column) if file.suffix.lower() in TABLE_SUFFIXES else None
    except DataError:
        return None


def _listed_names(file: Path) -> Iterator[str]:
    """Yield the name on each line of a list, without a label that follows it."""
    for line in table_text(file).splitlines():
        name = re.split(r"[,;\t]", line)[0].strip().strip('"')
        if name:
            yield name if is_image_name(name) else re.sub(r"\s+-?\d+$", "", name)


def _from_lists(lists: dict[Path, list[int | None]], inventory: Inventory) -> list[Statement]:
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
        Statement(files, [split_in(owners[at].stem) if at in owners else None for at in images])
    ]
