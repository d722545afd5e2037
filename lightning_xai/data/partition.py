"""Dividing a catalogue into splits, so that no image is tested on after it was trained on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from lightning_xai.core.history import PERCEPTUAL_BYTES, History, SeenImages, UnrecordedRun
from lightning_xai.data.bit_depth import UNRECORDED, Scaling
from lightning_xai.data.catalogue import Catalogue, Rows
from lightning_xai.data.copies import likely_copies
from lightning_xai.data.hashing import hash_of
from lightning_xai.data.splits import SPLITS, Split, balanced_order, stratified_split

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
        is_whole: Whether it is only tested, as :func:`undivided` gives it.
    """

    catalogue: Catalogue
    rows: Rows
    overlap: dict[Split, int]
    scaling: Scaling
    variant: str
    is_whole: bool = False

    @cached_property
    def ids_hash(self) -> str:
        """A hash of each split's ids, labels and objects. It takes seconds for ImageNet."""
        return self.catalogue.hash_ids(self.rows, self.variant)

    def has_same_images(self, other: "Partition") -> bool:
        """Say whether another division of the catalogue gives the same splits, read alike."""
        same_rows = all(np.array_equal(self.rows[split], other.rows[split]) for split in SPLITS)
        return same_rows and self.scaling == other.scaling

    def contents(self, class_names: Sequence[str]) -> str:
        """Hash all that a model is given, whatever the files are called and wherever they are."""
        splits = [self.catalogue.contents(self.rows[split]) for split in SPLITS]
        numbers = self.scaling.identity
        return f"{hash_of(ascii([splits, list(map(str, class_names)), numbers]).encode()):016x}"


def make_splits(
    catalogue: Catalogue, shares: Mapping[Split, float], seed: int, by_group: bool = True
) -> tuple[Rows, dict[Split, int]]:
    """Return the splits before any limit, and how many images ``val`` and ``test`` have lost.

    Copies always stay together, and with ``by_group`` so do the samples of one ``group``.
    """
    groups, given = catalogue.groups, catalogue.given
    # An image stays only in the first split that has it, or a copy of it.
    first = _group_ranks(groups, _row_ranks(given, len(groups)))
    rows = {split: own[first[own] == SPLITS.index(split)] for split, own in given.items()}
    overlap = {split: len(given.get(split, ())) - len(rows.get(split, ())) for split in SPLITS[1:]}
    together = catalogue.split_groups if by_group else groups
    are_mixed = len(np.unique(together)) < len(np.unique(groups))
    rows |= catalogue.memoize(
        ("held out", shares, seed, by_group),
        lambda: hold_out_missing(catalogue, given, shares, seed, together, are_mixed),
    )
    return {split: rows.get(split, np.arange(0)) for split in SPLITS}, overlap


def undivided(catalogue: Catalogue) -> tuple[Rows, dict[Split, int]]:
    """As :func:`make_splits`, with the listed ``val`` as the test split, or else all images."""
    none, rows, lost = np.arange(0), np.arange(len(catalogue)), 0
    if "val" in catalogue.given:
        splits, overlap = make_splits(catalogue, {}, 0)
        rows, lost = splits["val"], overlap["val"]
    return {"train": none, "val": none, "test": rows}, {"val": 0, "test": lost}


def follow_seen_splits(rows: Rows, seen: np.ndarray, held_out: list[Split]) -> Rows:
    """Hold out the images that earlier runs held out, and clear given splits of leaks."""
    ranks = _row_ranks(rows, len(seen))
    free = [0, *map(SPLITS.index, held_out)]
    movable = np.isin(ranks, free)
    ranks = np.where(movable & np.isin(seen, free), seen, ranks)
    ranks = np.where(seen < ranks, np.where(movable, 0, UNSEEN), ranks)
    return {split: np.flatnonzero(ranks == rank) for rank, split in enumerate(SPLITS)}


def with_groups(catalogue: Catalogue, seen: np.ndarray, drawn: Iterable[np.ndarray]) -> np.ndarray:
    """Let the new images in drawn splits count as seen where the rest of their group was."""
    least, seen = _group_ranks(catalogue.split_groups, seen), seen.copy()
    for rows in drawn:
        seen[rows] = np.where(seen[rows] == UNSEEN, least[rows], seen[rows])
    return seen


def hold_out_missing(
    catalogue: Catalogue,
    given: Rows,
    shares: Mapping[Split, float],
    seed: int,
    groups: np.ndarray,
    are_mixed: bool = False,
) -> Rows:
    """Return ``train``, and each split that is not listed, as a share of its listed length."""
    listed = given.get("train", np.arange(0))
    rows: dict[Split, np.ndarray] = {"train": listed}
    for split, share in shares.items():
        if split not in given:
            rest = rows["train"]
            fraction = share * len(listed) / max(1, len(rest))
            samples = catalogue.annotations(rest)
            is_held = stratified_split(samples, fraction, seed, groups[rest].tolist(), are_mixed)
            rows["train"], rows[split] = rest[~is_held], rest[is_held]
    return rows


def limit_rows(catalogue: Catalogue, rows: Rows, limit: int | None, seed: int) -> Rows:
    """Keep a class-balanced subset of each split."""
    if limit is None:
        return rows

    def subset(own: np.ndarray) -> np.ndarray:
        return own[sorted(balanced_order(catalogue.annotations(own), seed)[:limit])]

    key = "limited", hash_of(*rows.values()), limit, seed
    return catalogue.memoize(key, lambda: {split: subset(rows[split]) for split in SPLITS})


def seen_ranks(catalogue: Catalogue, runs: Iterable[SeenImages]) -> np.ndarray:
    """Return, for each row, the rank of the earliest split in which a run had it or a copy."""
    images, ranks = catalogue.images, np.full(len(catalogue), UNSEEN, np.int8)
    for run in runs:
        found = np.full(len(catalogue), UNSEEN, np.int8)
        places = np.searchsorted(run.hashes, images["hash"])
        rows = np.flatnonzero(places < len(run.hashes))
        rows = rows[run.hashes[places[rows]] == images["hash"][rows]]
        places = places[rows]
        found[rows] = run.ranks[places]
        # A file that is still there has had its pixels compared. The rest have only their hashes.
        described = np.count_nonzero(run.perceptual, axis=1) > 0
        gone = described.copy()
        gone[places] = False
        new = np.flatnonzero(images["decoded"] & (found == UNSEEN))
        if gone.any() and len(new):
            pairs = likely_copies(run.perceptual[described], images["perceptual"][new])
            rows, places = new[pairs[:, 0]], np.flatnonzero(described)[pairs[:, 1]]
            np.minimum.at(found, rows[gone[places]], run.ranks[places[gone[places]]])
        ranks = np.minimum(ranks, found)
    return _group_ranks(catalogue.groups, ranks)


def is_trained_on(history: History, seen: np.ndarray) -> bool:
    """Say whether a model may have been trained on a dataset, and not only on a few of its images.

    Args:
        history: The model's.
        seen: From :func:`seen_ranks`.
    """
    test = SPLITS.index("test")
    shared = np.count_nonzero(seen < test)
    return any(
        2 * shared > min(int((run.ranks < test).sum()), len(seen))
        if isinstance(run, SeenImages)
        else not run.dataset or "root" in run.options
        for run in history
    )


def with_run(history: History, partition: Partition) -> History:
    """Return the history of a model that has also been trained on these splits."""
    own = _record(partition.catalogue, partition.rows, partition.scaling)
    runs = [own, *(run for run in history if isinstance(run, SeenImages))]
    hashes, ranks, perceptual = (
        np.concatenate([getattr(run, name) for run in runs])
        for name in ("hashes", "ranks", "perceptual")
    )
    kept = _least_ranked(hashes, ranks)
    merged = SeenImages(hashes[kept], ranks[kept], perceptual[kept], own.scaling)
    return (*(run for run in history if isinstance(run, UnrecordedRun)), merged)


def rebuild_splits(
    run: UnrecordedRun, catalogue: Catalogue, shares: Mapping[Split, float], variant: str
) -> SeenImages | None:
    """Split a listing as a run without a record did, if that gives its hash of the ids.

    Args:
        run: The run.
        catalogue: The images.
        shares: The splits that the dataset holds out, with the shares that it takes by default.
        variant: What the dataset adds to that hash.
    """
    seed, limit = run.options.get("split_seed", 0), run.options.get("limit")
    shares = {split: run.options.get(f"{split}_fraction") or one for split, one in shares.items()}
    alone = np.arange(len(catalogue))  # It took no notice of copies.
    layouts = [catalogue.given]
    if "test" in shares and len(catalogue.given) > 1:
        # Nor of some ways to state a split: it then held out from all images, sorted by id.
        layouts.append({"train": pc.sort_indices(catalogue.ids).to_numpy().astype(np.int64)})
    for given in layouts:
        rows: Rows = {**given, **hold_out_missing(catalogue, given, shares, seed, alone)}
        rows = limit_rows(catalogue, rows, limit, seed)
        if catalogue.hash_ids(rows, variant) == run.digest:
            return _record(catalogue, rows, UNRECORDED if catalogue.extents else Scaling())
    return None


def _record(catalogue: Catalogue, rows: Rows, scaling: Scaling) -> SeenImages:
    used = np.concatenate([rows[split] for split in SPLITS])
    ranks = _group_ranks(catalogue.groups, _row_ranks(rows, len(catalogue)))[used]
    kept = _least_ranked(catalogue.images["hash"][used], ranks)
    used, ranks = used[kept], ranks[kept]
    perceptual = np.zeros((len(used), PERCEPTUAL_BYTES), np.int8)
    firsts = np.unique(catalogue.groups[used], return_index=True)[1]
    perceptual[firsts] = catalogue.images["perceptual"][used[firsts]]
    return SeenImages(catalogue.images["hash"][used], ranks, perceptual, asdict(scaling))


def _least_ranked(hashes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return one position for each hash, in the order of the hashes."""
    order = np.argsort(ranks, kind="stable")
    return order[np.unique(hashes[order], return_index=True)[1]]


def _row_ranks(rows: Rows, count: int) -> np.ndarray:
    """Return the rank of the split that each row of a catalogue is in."""
    ranks = np.full(count, UNSEEN, np.int8)
    for split, own in rows.items():
        ranks[own] = SPLITS.index(split)
    return ranks


def _group_ranks(groups: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Give each row the least rank among its copies."""
    least = np.full(len(groups), UNSEEN, np.int8)
    np.minimum.at(least, groups, ranks)
    return least[groups]
