"""Dividing a catalogue into splits, so that no image is tested on after it was trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightning_xai.data.bit_depth import Scaling
from lightning_xai.data.catalogue import Catalogue, Rows
from lightning_xai.data.hashing import hash_of
from lightning_xai.data.splits import SPLITS, Split, limited, stratified_split

#: A split's rank is its place in ``SPLITS``. This one is of an image that is in none.
UNSEEN = len(SPLITS)


@dataclass(frozen=True, eq=False)
class Partition:
    """A dataset's splits.

    Attributes:
        catalogue: All the listed images.
        rows: Those in use in each split.
        overlap: How many were taken out of ``val`` and ``test``, since they had been trained on.
        scaling: With which scans are read.
        variant: Names the dataset's choice of regions.
        is_whole: Whether data without splits was not divided, but is all used for testing.
    """

    catalogue: Catalogue
    rows: Rows
    overlap: dict[Split, int]
    scaling: Scaling
    variant: str
    is_whole: bool = False

    @cached_property
    def digest(self) -> str:
        """A hash of each split's ids, labels and objects. It takes seconds for ImageNet."""
        return self.catalogue.names_digest(self.rows, self.variant)

    def has_same_images(self, other: "Partition") -> bool:
        """Say whether another division of the catalogue gives the same splits, read alike."""
        same_rows = all(np.array_equal(self.rows[split], other.rows[split]) for split in SPLITS)
        return same_rows and self.scaling == other.scaling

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
    catalogue: Catalogue, shares: Mapping[Split, float], seed: int
) -> tuple[Rows, dict[Split, int]]:
    """Return the splits before any limit, and how many images ``val`` and ``test`` have lost."""
    groups, given = catalogue.groups, catalogue.given
    rows = without_overlap(given, groups)
    overlap = {split: len(given.get(split, ())) - len(rows.get(split, ())) for split in SPLITS[1:]}
    rows |= catalogue.remembered(
        ("carved", shares, seed), lambda: carve_absent(catalogue, given, shares, seed, groups)
    )
    return {split: rows.get(split, np.arange(0)) for split in SPLITS}, overlap


def count_leaks(rows: Rows, seen: np.ndarray) -> dict[Split, int]:
    """Count the images in ``val`` and ``test`` that were seen in an earlier split."""
    return {split: int((seen[rows[split]] < SPLITS.index(split)).sum()) for split in SPLITS[1:]}


def as_seen(rows: Rows, seen: np.ndarray, carved: list[Split]) -> Rows:
    """Carve as earlier runs did, where they had the image, and clear given splits of leaks."""
    ranks = row_ranks(rows, len(seen))
    free = [0, *map(SPLITS.index, carved)]
    movable = np.isin(ranks, free)
    ranks = np.where(movable & np.isin(seen, free), seen, ranks)
    ranks = np.where(seen < ranks, np.where(movable, 0, UNSEEN), ranks)
    return {split: np.flatnonzero(ranks == rank) for rank, split in enumerate(SPLITS)}


def without_overlap(rows: Rows, groups: np.ndarray) -> dict[Split, np.ndarray]:
    """Take out of each split the copies of images in an earlier one."""
    first = group_ranks(groups, row_ranks(rows, len(groups)))
    return {split: own[first[own] == SPLITS.index(split)] for split, own in rows.items()}


def carve_absent(
    catalogue: Catalogue, given: Rows, shares: Mapping[Split, float], seed: int, groups: np.ndarray
) -> Rows:
    """Return ``train``, and each split that is not listed, as a share of its listed length."""
    listed = given.get("train", np.arange(0))
    splits: dict[Split, list[_Row]] = {"train": _labelled(catalogue, listed)}
    for split, share in shares.items():
        if split not in given:
            rest = splits["train"]
            fraction = share * len(listed) / max(1, len(rest))
            splits["train"], splits[split] = stratified_split(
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


def group_ranks(groups: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Give each row the least rank among its copies."""
    least = np.full(len(groups), UNSEEN, np.int8)
    np.minimum.at(least, groups, ranks)
    return least[groups]


def _labelled(catalogue: Catalogue, rows: np.ndarray) -> list[_Row]:
    ids = (one.decode(errors="surrogateescape") for one in catalogue.ids.take(rows).to_pylist())
    return list(map(_Row, ids, catalogue.labels[rows].tolist(), rows.tolist()))


def _numbers(members: Sequence[_Row]) -> np.ndarray:
    return np.array([member.number for member in members], np.int64)
