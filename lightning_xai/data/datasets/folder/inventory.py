"""Which images a user's folder holds and what their labels are, by its folders or its tables."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from lightning_xai.core.errors import DataError, InputError
from lightning_xai.core.tasks import Task
from lightning_xai.data.datasets.folder.image_lookup import ImageLookup
from lightning_xai.data.datasets.folder.joined_labels import means_no_label
from lightning_xai.data.datasets.folder.label_columns import (
    Columns,
    as_number,
    label_positions,
    may_hold_labels,
    target_columns,
)
from lightning_xai.data.datasets.folder.label_table import LabelTable, read_labels
from lightning_xai.data.datasets.folder.label_values import TableLabel
from lightning_xai.data.datasets.folder.stated_splits import (
    Precedence,
    StatedSplits,
    beside_split,
    from_column,
    from_columns,
    split_in,
    split_named,
    words_of,
)
from lightning_xai.data.datasets.folder.table import Table, is_one_column, quote_names, read_table
from lightning_xai.data.disk import compose_accents, images_by_class, subfolders
from lightning_xai.data.image_files import dataset_images, is_clutter, is_image_name
from lightning_xai.data.pairing import sorted_names
from lightning_xai.data.splits import SPLIT_NAMES, Split

TABLE_SUFFIXES = (".csv", ".tsv")
# Folders called images_001 and images_002 are parts of a download.
_PART_WORDS = frozenset({"image", "images", "img", "imgs", "part", "batch", "shard", "fold"})


class LabelledImage(NamedTuple):
    """One labelled image."""

    id: str
    label: TableLabel
    image: Path
    mask: Path | None = None
    group: str | None = None


@dataclass(frozen=True)
class Inventory:
    """A folder's labelled images.

    Attributes:
        folder: Where their ids count from.
        entries: The images, in the order of the tables' rows.
        tables: The tables that list them, if any.
        unused: Folders that look like a split, but are not named after one.
        task: What the labels are for.
        names: Of the numbers in a label. Single labels have them only as one-hot headings.
        is_ordered: Whether a table or an option gave the names their order.
    """

    folder: Path
    entries: list[LabelledImage]
    tables: list[LabelTable] = field(default_factory=list)
    unused: list[Path] = field(default_factory=list)
    task: Task = "multiclass"
    names: list[str] = field(default_factory=list)
    is_ordered: bool = False

    def place(self, entry: LabelledImage) -> str:
        """Return where an image was found, which may say more than its id."""
        return _id(entry.image, self.folder) if self.tables else entry.id

    def has_column(self, heading: str) -> bool:
        """Say whether any of the tables has this column."""
        return any(one.table.positions(heading) for one in self.tables)

    def is_split_by_paths(self, columns: Columns) -> bool:
        """Say whether the column that was chosen for the splits is that of the paths."""
        return any(
            one.table.paths in one.table.positions(columns.split or "") for one in self.tables
        )

    def stated_splits(self, columns: Columns) -> tuple[list[StatedSplits], list[str]]:
        """Return what the tables say of the splits, and a message for each unclear column."""
        statements, doubts, before = [], [], 0
        names: list[Split | None] = []
        for one in self.tables:
            table, name = one.table, split_in(one.table.file.stem)
            own: list[StatedSplits] = []
            if columns.split is None:
                own, unclear = from_columns(table, one.used)
                doubts += unclear
            elif (chosen := table.positions(columns.split)) and chosen[0] != table.paths:
                own, name = [from_column(table, chosen[0], columns.folds)], None
            after = len(self.entries) - before - len(one.rows)
            for statement in own:
                splits = [*[None] * before, *statement.splits, *[None] * after]
                statements.append(statement._replace(splits=splits))
            # Alone, blood_test.csv is no test split.
            names += [name if len(self.tables) > 1 or split_named(table.file.stem) else None] * len(
                one.rows
            )
            before += len(one.rows)
        if any(names) and not self.is_split_by_paths(columns):
            files = quote_names([one.table.file.name for one in self.tables])
            statements.append(
                StatedSplits(f"the name of its table ({files})", names, Precedence.TABLE_NAMES)
            )
        return statements, doubts


@dataclass(frozen=True)
class FolderReader:
    """Lists a folder's images.

    Attributes:
        folder: Where ids count from.
        lookup: Finds the images that a table names.
        columns: How to read a table.
        warn: Tells the user what is left out.
    """

    folder: Path
    lookup: ImageLookup
    columns: Columns
    warn: Callable[[str], None]

    def of_folder(self) -> Inventory:
        """List by the class folders or, if the folders are not classes, by the folder's table."""
        options = self.columns.given()
        if self.lookup.folder != self.folder:
            options.append("image_folder")
        if (options or self.columns.task == "regression") and (table := self._only_table()):
            return self.of_table(table)
        # The splits of class folders may be in a table that has no labels.
        if options and not (self.columns.split and {*options} <= {"split_column", "path_column"}):
            raise InputError(
                f"{options[0]} is for a label table, and none was found in {self.folder}. Give "
                "the table with --data.labels, or leave the option out."
            )
        try:
            inventory, are_classes = self._of_class_folders()
        except DataError:
            if not (table := self._only_table()):
                raise
            return self.of_table(table)
        table = None if are_classes else self._only_table()
        return self.of_table(table) if table else self._for_task(inventory)

    def of_table(self, file: Path, with_siblings: bool = True) -> Inventory:
        """List by a table, and by those of the other splits if it is named after one."""
        read = [read_table(file, self.columns.path)]
        for sibling in _siblings(file) if with_siblings else ():
            if self._is_unlabelled(sibling, read[0]):
                self.warn(f"{sibling} has no labels, so its images are not used.")
            else:
                read.append(read_table(sibling, self.columns.path))
        tables, found = read_labels(read, self.columns, self.warn)
        entries = [entry for one in tables for entry in self._entries(one, len(tables) == 1)]
        labels: dict[str, TableLabel] = {}
        for entry in entries:
            if labels.setdefault(entry.id, entry.label) != entry.label:
                raise DataError(
                    f"{entry.id} has the labels {labels[entry.id]!r} and {entry.label!r} in "
                    f"{quote_names([one.table.file.name for one in tables])}. Correct one of them."
                )
        return Inventory(
            self.folder, entries, tables, [], found.task, found.names, found.is_ordered
        )

    def _for_task(self, inventory: Inventory) -> Inventory:
        """Take each class folder for one of several labels, or its name for a target's value."""
        classes = sorted_names({str(entry.label) for entry in inventory.entries})
        rows: dict[TableLabel, TableLabel] = {}
        if self.columns.task == "multilabel":
            names = [name for name in classes if not means_no_label(name)]
            rows = {own: tuple(float(name == own) for name in names) for own in classes}
        elif self.columns.task == "regression":
            names = ["target"]
            for name in classes:
                if (value := as_number(name)) is None:
                    raise DataError(
                        f"A regression needs a number for each image, and {self.folder} has the "
                        f"class folder {name!r}. Give a table of the numbers with --data.labels."
                    )
                rows[name] = (value,)
        else:
            return inventory
        entries = [entry._replace(label=rows[entry.label]) for entry in inventory.entries]
        return replace(inventory, entries=entries, task=self.columns.task, names=names)

    def _is_unlabelled(self, file: Path, labelled: Table) -> bool:
        """Say whether a table is the first one without its labels, as a competition's test is."""
        try:
            table = read_table(file, self.columns.path)
        except DataError:
            return is_one_column(file)
        if not all(map(labelled.positions, table.header)):
            return False
        headings = [labelled.header[at] for at in label_positions(labelled, self.columns)]
        return not (may_hold_labels(table, self.columns.label) or may_hold_labels(table, headings))

    def _entries(self, one: LabelTable, alone: bool) -> Iterator[LabelledImage]:
        file, starts = one.table.file, [self.lookup.folder]
        beside = [self.folder, file.parent]
        if self.lookup.folder == self.folder:
            starts = [*beside, self.folder / "images"]
        paths = [row.path for row in one.rows]
        named = [row.mask for row in one.rows if row.mask]
        within = self.lookup.masks or self.folder
        found = ImageLookup(within).locate(named, [*beside, within]) if named else []
        masks, taken = dict(zip(named, found, strict=True)), set(found)
        images = self.lookup.locate(paths, starts, split_in(file.stem), lambda p: p not in taken)
        for row, image in zip(one.rows, images, strict=True):
            as_written = alone and is_image_name(row.path) and not Path(row.path).is_absolute()
            name = row.path if as_written else _id(image, self.folder)
            if row.mask and masks[row.mask] == image:
                raise DataError(
                    f"The mask of {row.path} in {file} would be the image itself. Write the "
                    "mask's folder in the table."
                )
            mask = masks[row.mask] if row.mask else None
            yield LabelledImage(name, row.label, image, mask, row.group)

    def _only_table(self) -> Path | None:
        """Return the folder's one label table, or the first of a set with one for each split."""
        files, numeric = [], []
        for file in files_in(self.folder, TABLE_SUFFIXES):
            if "submission" in words_of(file.stem):
                continue
            if split_named(file.stem) == "train":
                files.append(file)
                continue
            with suppress(DataError):
                table = read_table(file, self.columns.path)
                if may_hold_labels(table, self.columns.label):
                    files.append(file)
                elif not self.columns.label and target_columns(table, self.columns):
                    numeric.append(file)
        # Beside a table of classes, one of numbers has boxes or sizes.
        if not files and self.columns.task in (None, "regression"):
            files = numeric
        files.sort(
            key=lambda file: (split_named(file.stem) != "train", split_in(file.stem) != "train")
        )
        if (
            files
            and split_named(files[0].stem) != "train"
            and set(files[1:]) - {*_siblings(files[0])}
        ):
            raise DataError(
                f"The labels in {self.folder} could be those of "
                f"{quote_names([file.name for file in files])}. Choose one with --data.labels."
            )
        return files[0] if files else None

    def _of_class_folders(self) -> tuple[Inventory, bool]:
        """Also say whether the folders look like classes, and not like patients or parts."""
        masks = self.lookup.masks and self.lookup.masks.resolve()
        inner = [one for one in subfolders(self.folder).values() if one.resolve() != masks]
        parts = _split_folders(inner)
        classes = [
            {
                name: images
                for name, images in images_by_class(part).items()
                if (part / name).resolve() != masks
            }
            for part in parts.values() or [self.folder]
        ]
        entries = [
            LabelledImage(_id(image, self.folder), name, image)
            for part in classes
            for name, images in part.items()
            for image in images
        ]
        names = {name for part in classes for name in part}
        if len(names) > 1 and all(map(split_named, names)):
            raise DataError(
                f"The folders {quote_names(sorted(names))} in {self.folder} are splits, and their "
                "images have no labels. Sort each into class folders, or give a table of labels "
                "with --data.labels."
            )
        others = [one for one in inner if parts and one not in parts and dataset_images(one)]
        for other in others:
            self.warn(f"{other} is not named train, val or test, so its images are not used.")
        unused = [one for one in others if names & subfolders(one).keys()]
        stems = {words_of(name) for name in names}
        are_parts = len(stems) == 1 and _PART_WORDS.intersection(*stems)
        shared = len(classes) == 1 or len(names) < sum(map(len, classes))
        are_classes = len(names) > 1 and shared and not are_parts
        return Inventory(self.folder, entries, unused=unused), are_classes


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the visible files in a folder that have one of these extensions, sorted."""
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    return [
        p for p in paths if p.suffix.lower() in suffixes and not is_clutter(p.name) and p.is_file()
    ]


def _split_folders(inner: list[Path]) -> dict[Path, Path]:
    """Return each folder that is a split, with the folder in it that holds its classes."""

    def unwrapped(folder: Path) -> Path:
        # Unpacking tools often wrap an archive's folder in another.
        within = list(subfolders(folder).values())
        wraps = len(within) == 1 and within[0].name in (folder.name, "images")
        return within[0] if wraps and subfolders(within[0]) else folder

    found = {one: unwrapped(one) for one in inner if split_in(one.name)}
    classes = {one: subfolders(part).keys() for one, part in found.items()}
    # Without class folders inside it, "train" is itself a class: railway trains.
    parts = {
        one: part
        for one, part in found.items()
        if (split_named(one.name) and classes[one])
        or any(
            classes[one] & classes[other]
            for other in found
            if split_in(other.name) != split_in(one.name)
        )
    }
    exact = {one: one for one in found if one.name.casefold() in SPLIT_NAMES}
    return parts and exact | parts


def _siblings(file: Path) -> list[Path]:
    """Return the tables whose names differ from this one's only in the split."""

    def rest(path: Path) -> tuple[object, ...]:
        words = () if split_named(path.stem) else beside_split(path.stem)
        return words, [char for char in path.stem if char.isdecimal()]

    if not (own := split_in(file.stem)):
        return []
    found: dict[Split, Path] = {}
    for other in files_in(file.parent, (file.suffix.lower(),)):
        split = split_in(other.stem)
        is_sibling = split != own and rest(other) == rest(file)
        if split and is_sibling and found.setdefault(split, other) != other:
            found[split] = _likelier(file, found[split], other)
    return list(found.values())


def _likelier(file: Path, *rivals: Path) -> Path:
    alike = [one for one in rivals if beside_split(one.stem) == beside_split(file.stem)]
    if len(alike) != 1:
        raise DataError(
            f"Both {rivals[0]} and {rivals[1].name} could be the {split_in(rivals[0].stem)} split "
            f"of {file.name}. Move one away."
        )
    return alike[0]


def _id(image: Path, folder: Path) -> str:
    image, folder = image.absolute(), folder.absolute()
    return compose_accents(
        (image.relative_to(folder) if folder in image.parents else image).as_posix()
    )
