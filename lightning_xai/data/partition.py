"""Dividing a catalogue into splits, so that no image is tested on after it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightning_xai.data.bit_depth import Scaling
from lightning_xai.data.catalogue import Catalogue, Rows
from lightning_xai.data.hashing import hash_of
from lightning_xai.data.splits import SPLITS, Split, carve, limited

#: A split's rank is its place in ``SPLITS``. This one is of an image that is in none.
UNSEEN = len(SPLITS)


@dataclass(frozen=True, eq=False)
class History:
    """What earlier runs have settled about a dataset.

    Attributes:
        runs: Their names, for messages.
        hashes: Of the images that they had.
        ranks: For each hash, the rank of the earliest split that had the image.
        rows: The splits as they are to be, for a run that is resumed.
        scaling: With which they read scans.
    """

    runs: tuple[str, ...] = ()
    hashes: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))
    ranks: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))
    rows: Rows | None = None
    scaling: Scaling | None = None


@dataclass(frozen=True, eq=False)
class Partition:
    """A dataset's splits.

    Attributes:
        catalogue: All the listed images.
        rows: Those in use in each split.
        overlap: How many were taken out of ``val`` and ``test``, since they had been trained on.
        scaling: With which scans are read.
    """

    catalogue: Catalogue
    rows: Rows
    overlap: dict[Split, int]
    scaling: Scaling

    def contents(self, class_names: Sequence[str]) -> str:
        """Hash all that a model is given, whatever the files are called and wherever they are."""
        splits = [self.catalogue.contents(self.rows[split]) for split in SPLITS]
        windows = [self.scaling.integers, self.scaling.floats]
        numbers = [window and [float(end) for end in window] for window in windows]
        return f"{hash_of(ascii([splits, list(map(str, class_names)), numbers]).encode()):016x}"


class _Row(NamedTuple):
    id: str
    label: int
    number: int


def divide(
    catalogue: Catalogue, shares: Mapping[Split, float], seed: int, history: History
) -> tuple[Rows, dict[Split, int]]:
    """Return the splits before any limit, and how many images ``val`` and ``test`` have lost."""
    groups, given = catalogue.groups, catalogue.given
    if history.rows is not None:
        return history.rows, dict.fromkeys(SPLITS[1:], 0)
    rows = without_overlap(given, groups)
    overlap = {split: len(given.get(split, ())) - len(rows.get(split, ())) for split in SPLITS[1:]}
    rows |= catalogue.remembered(
        ("carved", shares, seed), lambda: carve_absent(catalogue, shares, seed, groups)
    )
    natural = {split: rows.get(split, np.arange(0)) for split in SPLITS}
    seen = group_ranks(groups, ranks_by_hash(catalogue, history.hashes, history.ranks))
    if not has_leak(natural, seen):
        return natural, overlap
    rows = _as_seen(natural, seen, [split for split in shares if split not in given])
    lost = {split: max(0, len(natural[split]) - len(rows[split])) for split in overlap}
    return rows, {split: count + lost[split] for split, count in overlap.items()}


def without_overlap(rows: Rows, groups: np.ndarray) -> dict[Split, np.ndarray]:
    """Take out of each split the copies of images in an earlier one."""
    first = group_ranks(groups, row_ranks(rows, len(groups)))
    return {split: own[first[own] == SPLITS.index(split)] for split, own in rows.items()}


def carve_absent(
    catalogue: Catalogue, shares: Mapping[Split, float], seed: int, groups: np.ndarray
) -> Rows:
    """Return ``train``, and each split that is not listed, as a share of its listed length."""
    listed = catalogue.given.get("train", np.arange(0))
    splits: dict[Split, list[_Row]] = {"train": _labelled(catalogue, listed)}
    for split, share in shares.items():
        if split not in catalogue.given:
            rest = splits["train"]
            fraction = share * len(listed) / max(1, len(rest))
            splits["train"], splits[split] = carve(
                rest, fraction, seed, groups[_numbers(rest)].tolist()
            )
    return {split: _numbers(members) for split, members in splits.items()}


def limit_rows(catalogue: Catalogue, rows: Rows, limit: int | None, seed: int) -> Rows:
    """Keep a class-balanced subset of each split."""
    if limit is None:
        return rows
    return catalogue.remembered(
        ("limited", hash_of(*rows.values()), limit, seed),
        lambda: {s: _numbers(limited(_labelled(catalogue, rows[s]), limit, seed)) for s in SPLITS},
    )


def row_ranks(rows: Rows, count: int) -> np.ndarray:
    """Return the rank of the split that each row of a catalogue is in."""
    ranks = np.full(count, UNSEEN, np.int8)
    for split, own in rows.items():
        ranks[own] = SPLITS.index(split)
    return ranks


def ranks_by_hash(catalogue: Catalogue, hashes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return, for each row, the least of the ranks that its image's hash has."""
    found = np.full(len(catalogue), UNSEEN, np.int8)
    for rank in np.unique(ranks)[::-1]:
        found[np.isin(catalogue.images["hash"], hashes[ranks == rank])] = rank
    return found


def group_ranks(groups: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Give each row the least rank among its copies."""
    least = np.full(len(groups), UNSEEN, np.int8)
    np.minimum.at(least, groups, ranks)
    return least[groups]


def has_leak(rows: Rows, seen: np.ndarray) -> bool:
    """Say whether a split holds an image that was seen in an earlier one."""
    return any((seen[own] < SPLITS.index(split)).any() for split, own in rows.items())


def _as_seen(rows: Rows, seen: np.ndarray, carved: list[Split]) -> dict[Split, np.ndarray]:
    """Carve as earlier runs did, where they had the image, and clear given splits of leaks."""
    ranks = row_ranks(rows, len(seen))
    free = [0, *map(SPLITS.index, carved)]
    movable = np.isin(ranks, free)
    ranks = np.where(movable & np.isin(seen, free), seen, ranks)
    ranks = np.where(seen < ranks, np.where(movable, 0, UNSEEN), ranks)
    return {split: np.flatnonzero(ranks == rank) for rank, split in enumerate(SPLITS)}


def _labelled(catalogue: Catalogue, rows: np.ndarray) -> list[_Row]:
    ids = (one.decode(errors="surrogateescape") for one in catalogue.ids.take(rows).to_pylist())
    return list(map(_Row, ids, catalogue.labels[rows].tolist(), rows.tolist()))


def _numbers(members: Sequence[_Row]) -> np.ndarray:
    return np.array([member.number for member in members], np.int64)
