"""The splits that a user's columns, folders and lists state, and whether they agree."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from enum import IntEnum
from functools import cache
from itertools import pairwise, takewhile
from pathlib import PurePosixPath
from typing import NamedTuple

from lightning_xai.core.errors import DataError
from lightning_xai.data.datasets.folder.table import (
    Table,
    as_flags,
    as_value,
    is_blank,
    quote_names,
)
from lightning_xai.data.splits import SPLIT_NAMES, SPLITS, Split

#: The end of a message about a split that cannot be honoured.
OR_IGNORE = "To draw new splits from all the images instead, give --data.ignore_splits true."

_WORDS: dict[str, Split] = {**SPLIT_NAMES, "trainval": "train", "validate": "val"}
_WORDS |= {f"{word}{end}": _WORDS[word] for word in _WORDS for end in ("set", "data", "list")}
# Words that can stand beside a split's name without changing what it means.
_FILLERS = frozenset(
    {"is", "in", "for", "set", "split", "data", "dataset", "image", "images", "img", "imgs"}
    | {"seg", "list", "ids", "label", "labels", "files", "flag", "use", "used", "official"}
)
_SPLIT_HEADINGS = frozenset({"split", "splits", "subset", "partition", "fold", "folds", "kfold"})
# These hold images out, but do not say whether for validation or for the test.
_UNCLEAR_WORDS = frozenset({"holdout", "heldout", "eval", "evaluation"})
# "train", "valid" and "dev" have other meanings too.
_HINTS = {*_WORDS, *_UNCLEAR_WORDS, "externaltest", "internaltest"} - {"train", "valid", "dev"}
_MOST_SPLITS = 6


class Precedence(IntEnum):
    """How finely a source divides the images. A finer one may take validation from training."""

    PATHS = 0
    TABLE_NAMES = 1
    ROWS = 2


class StatedSplits(NamedTuple):
    """What one source says of each image.

    Attributes:
        source: Its name in a message.
        splits: For each image, its split, or ``None`` where the source does not say.
        precedence: The kind of source.
    """

    source: str
    splits: Sequence[Split | None]
    precedence: Precedence = Precedence.ROWS

    @property
    def named(self) -> set[Split]:
        """The splits that it names."""
        return {split for split in self.splits if split}


def words_of(name: str) -> tuple[str, ...]:
    """Return the words of a name in lower case, without its digits and punctuation."""
    return tuple(re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def split_in(name: str) -> Split | None:
    """Return the split that a name mentions, if it mentions one.

    Example:
        >>> [split_in(name) for name in ("ISIC_2019_Test_Input", "train_val", "latest")]
        ['test', 'train', None]
    """
    found = {_WORDS[word] for word in words_of(name) if word in _WORDS}
    if found == {"train", "val"}:
        return "train"
    return found.pop() if len(found) == 1 else None


def split_named(name: str) -> Split | None:
    """Return the split that a name stands for: ``test_images`` does, and ``test_tube`` does not."""
    return split_in(name) if set(beside_split(name)) <= _FILLERS else None


def beside_split(name: str) -> tuple[str, ...]:
    """Return the words of a name that are not a split's."""
    return tuple(word for word in words_of(name) if word not in _WORDS)


def speaks_of_splits(heading: str) -> bool:
    """Say whether a heading is one such as ``partition``, ``cv_fold`` or ``is_train``."""
    words = set(words_of(heading))
    both = {"train", "test"} <= words
    return bool(words == {"set"} or both or words & _SPLIT_HEADINGS or split_named(heading))


def shared_folders(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """Return the parts with which all these paths start."""
    levels = zip(*paths, strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


def from_paths(ids: Sequence[str], labels: Sequence[str]) -> list[StatedSplits]:
    """Read the splits from the images' folders, or else from their names."""
    paths = [PurePosixPath(one) for one in ids]
    folders = [path.parent.parts for path in paths]
    sorted_by_class = all(label in parts for parts, label in zip(folders, labels, strict=True))
    if sorted_by_class:
        folders = list(map(_without, folders, labels))
    shared = shared_folders(folders)
    # A name that only mentions a split counts if every image has one.
    named, mentioned = cache(split_named), cache(split_in)
    for read, enough in ((named, all), (mentioned, all), (named, any)):
        names = [next(filter(read, parts[len(shared) :]), "") for parts in folders]
        is_sure = sorted_by_class and (read, enough) == (named, all)
        if enough(names) and (is_sure or not _are_classes(names, labels)):
            return [StatedSplits("the images' folders", list(map(read, names)), Precedence.PATHS)]
    found = [split_in(path.stem) for path in paths]
    if all(found) and len(set(found)) > 1:
        return [StatedSplits("the images' names", found, Precedence.PATHS)]
    # The folders above the root, and a developer's "dev", say nothing of these images.
    above = [] if paths[0].is_absolute() else [name for name in shared if name != "dev"]
    if whole := next(filter(None, map(split_named, reversed(above))), None):
        return [StatedSplits("the images' folder", [whole] * len(ids), Precedence.PATHS)]
    return []


def from_columns(table: Table, used: Collection[int]) -> tuple[list[StatedSplits], list[str]]:
    """Read the splits from every column that states them.

    Returns:
        What the columns say, and a message for each that divides the images in an unknown way.
    """
    statements, unclear = [], []
    flags: dict[int, list[bool]] = {}
    for at, heading in enumerate(table.header):
        if at in used:
            continue
        values = sorted({cell for cell in table.cells(at) if not is_blank(cell)})
        named = {split for value in values if (split := split_named(value))}
        headed = speaks_of_splits(heading)
        held_out = any("".join(words_of(value)) in _UNCLEAR_WORDS for value in values)
        divides = headed and (held_out or len(values) > 1)
        is_flag = split_named(heading) and as_flags(values) is not None
        if values and is_flag:
            flags[at] = _flags(table, at)
        elif named and (headed or held_out or len(named) > 1 or all(map(split_named, values))):
            statements.append(from_column(table, at))
        elif (divides and not split_named(heading)) or _hints(heading, values):
            unclear.append(_folds_message(table, at, values))
    # Most rows are for training. "is_valid" may also mean "sound", and "train" a vehicle.
    if len(flags) == 1 and _is_doubtful(table.header[at := next(iter(flags))], flags[at]):
        marks = flags.pop(at)
        if len(set(marks)) > 1:
            unclear.append(
                f"The column {table.header[at]!r} of {table.file} marks {sum(marks)} of "
                f"{len(marks)} images, and may or may not be a split. If it is, give "
                f"--data.split_column {table.header[at]!r}. {OR_IGNORE}"
            )
    return statements + ([_from_flags(table, flags)] if flags else []), unclear


def from_column(table: Table, at: int, folds: dict[str, Split] | None = None) -> StatedSplits:
    """Read one column: of splits' names, of flags, or of folds of which some are held out."""
    heading = table.header[table.only(at, "split")]
    source = f"the column {heading!r} of {table.file.name}"
    if not folds and split_named(heading) and not any(map(split_named, set(table.cells(at)))):
        return _from_flags(table, {at: _flags(table, at)})
    cells, named = table.filled(at, "split"), cache(split_named)
    if folds:
        values = [as_value(cell) for cell in cells]
        if absent := [fold for fold in folds if fold not in values]:
            raise DataError(
                f"No image has the fold {absent[0]!r} in {source}. "
                f"Give one of {quote_names(sorted(set(values)))}."
            )
        return StatedSplits(source, [folds.get(one) or named(one) or "train" for one in values])
    splits = list(map(named, cells))
    if not any(splits):
        raise DataError(_folds_message(table, at, sorted(set(cells))))
    if None in splits:
        row = splits.index(None)
        raise DataError(
            f"{table.where(row)} has the split {cells[row]!r} in the column {heading!r}. Write "
            f"train, val or test, or give --data.split_column {heading!r} and say what it is with "
            f"--data.test_fold or --data.val_fold. {OR_IGNORE}"
        )
    return StatedSplits(source, splits)


def merge_stated_splits(statements: Sequence[StatedSplits], ids: Sequence[str]) -> list[Split]:
    """Return each image's split, or ``train`` for all if nothing is stated.

    Raises:
        DataError: Two sources disagree, or an image is left without a split.
    """
    ranked = sorted(statements, key=lambda one: -one.precedence)
    # One folder or one table that holds everything is only where the images are kept.
    ranked[1:] = [
        one for one in ranked[1:] if one.precedence == Precedence.ROWS or len(set(one.splits)) > 1
    ]
    splits: list[Split | None] = [None] * len(ids)
    sources: dict[int, StatedSplits] = {}
    for statement in ranked:
        named = statement.named
        for at, split in enumerate(statement.splits):
            if split is None or split == (first := splits[at]):
                continue
            if first is None:
                splits[at], sources[at] = split, statement
            elif not (
                sources[at].precedence > statement.precedence
                and (split, first) in (("train", "val"), ("val", "test"))
                and first not in named
            ):
                raise DataError(
                    f"{ids[at]} is in the {first} split by {sources[at].source}, and in the "
                    f"{split} split by {statement.source}. Correct one of them, or choose a "
                    f"table's column with --data.split_column. {OR_IGNORE}"
                )
    if None in splits and "train" in splits:
        known = splits.index("train")
        raise DataError(
            f"{ids[known]} is in the train split by {sources[known].source}, but nothing gives "
            f"the split of {ids[splits.index(None)]} ({splits.count(None):,} images in all). "
            f"Give each image a split. {OR_IGNORE}"
        )
    return [split or "train" for split in splits]


def _hints(heading: str, values: list[str]) -> bool:
    """Say whether a column of a few values speaks of held-out images, as "external test" does."""

    def mentions(text: str, wanted: set[str]) -> bool:
        words = words_of(text)
        return not wanted.isdisjoint({*words, *map("".join, pairwise(words))})

    if not 1 < len(values) <= _MOST_SPLITS:
        return False
    if as_flags(values) is not None:
        return mentions(heading, _HINTS - {"test", "testing"})  # As in "covid_test".
    return any(mentions(value, _HINTS) for value in values)


def _without(parts: tuple[str, ...], label: str) -> tuple[str, ...]:
    """Leave out the folder that is named after the image's class, which may be "train"."""
    at = len(parts) - 1 - parts[::-1].index(label)
    return parts[:at] + parts[at + 1 :]


def _are_classes(folders: Sequence[str], labels: Sequence[str]) -> bool:
    """Say whether folders such as "test_tube" or "train" name what their images show.

    Each then holds one class: all of it or, if it is the only one, the trains among vehicles.
    """
    pairs = set(zip(folders, labels, strict=True))
    per_folder, per_label = map(Counter, zip(*pairs, strict=True))
    named = [(name, label) for name, label in pairs if name]
    if len(named) == 1 and split_in(named[0][0]) == "train":
        return True
    return all(per_folder[name] == per_label[label] == 1 for name, label in named)


def _flags(table: Table, at: int) -> list[bool]:
    cells = table.cells(at)
    if (flags := as_flags(["0" if is_blank(cell) else cell for cell in cells])) is None:
        raise DataError(_folds_message(table, at, sorted(set(cells))))
    if not all(flags[row] for row, cell in enumerate(cells) if not is_blank(cell)):
        # Gaps mean "no" only in a column that never writes it.
        table.filled(at, "split")
    return flags


def _is_doubtful(heading: str, marks: list[bool]) -> bool:
    most = 2 * sum(marks) > len(marks)
    words = words_of(heading)
    return ("valid" in words and most) or (words == ("train",) and 2 * sum(marks) < len(marks))


def _from_flags(table: Table, flags: dict[int, list[bool]]) -> StatedSplits:
    """Read columns such as ``is_train`` and ``is_valid``. Unmarked rows are in the other split."""
    headings = quote_names([table.header[at] for at in flags])
    named = {at: split_named(table.header[at]) for at in flags}
    rest = [split for split in ("train", "test", "val") if split not in named.values()]
    splits: list[Split | None] = []
    for row in range(len(table.rows)):
        marked = [
            split for split in SPLITS if any(flags[at][row] for at in flags if named[at] == split)
        ]
        if len(marked) > 1 or not (marked or rest):
            raise DataError(
                f"{table.where(row)} is in {' and '.join(marked) or 'no split'} by the columns "
                f"{headings}. Mark exactly one, or choose a column with --data.split_column."
            )
        splits.append((marked or rest)[0])  # type: ignore[arg-type]
    return StatedSplits(f"the column {headings} of {table.file.name}", splits)


def _folds_message(table: Table, at: int, values: list[str]) -> str:
    heading = table.header[at]
    return (
        f"The column {heading!r} of {table.file} divides the images into {quote_names(values)}, "
        f"and does not say which are held out. Give --data.split_column {heading!r} with "
        f"--data.test_fold VALUE, and perhaps --data.val_fold VALUE. {OR_IGNORE}"
    )
