"""Finding, among a dataset's images, those that a model's earlier runs had in their splits."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict

import numpy as np

from lightning_xai.core.history import PERCEPTUAL_BYTES, History, SeenImages, UnrecordedRun
from lightning_xai.data.bit_depth import UNRECORDED, Scaling
from lightning_xai.data.catalogue import Catalogue, Rows
from lightning_xai.data.copies import likely_copies
from lightning_xai.data.partition import (
    UNSEEN,
    Partition,
    carve_absent,
    group_ranks,
    limit_rows,
    row_ranks,
)
from lightning_xai.data.splits import SPLITS, Split


def seen_ranks(catalogue: Catalogue, runs: Iterable[SeenImages]) -> np.ndarray:
    """Return, for each row, the rank of the earliest split in which a run had it or a copy."""
    images, ranks = catalogue.images, np.full(len(catalogue), UNSEEN, np.int8)
    for run in runs:
        found = np.full(len(catalogue), UNSEEN, np.int8)
        rows, places = _matches(images["hash"], run.hashes)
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
    return group_ranks(catalogue.groups, ranks)


def is_trained_on(history: History, seen: np.ndarray) -> bool:
    """Say whether a model may have been trained on a dataset, and not only on a few of its images.

    Args:
        history: The model's.
        seen: From :func:`seen_ranks`.
    """
    test = SPLITS.index("test")
    shared = np.count_nonzero(seen < test)
    return any(
        2 * shared > min(np.count_nonzero(run.ranks < test), len(seen))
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


def rebuilt(
    run: UnrecordedRun, catalogue: Catalogue, shares: Mapping[Split, float], variant: str
) -> SeenImages | None:
    """Split a listing as a run without a record did, if that gives its digest.

    Args:
        run: The run.
        catalogue: The images.
        shares: The splits that the dataset carves, with the shares that it takes by default.
        variant: What the dataset adds to a digest.
    """
    seed, limit = run.options.get("split_seed", 0), run.options.get("limit")
    shares = {split: run.options.get(f"{split}_fraction") or one for split, one in shares.items()}
    alone = np.arange(len(catalogue))  # It took no notice of copies.
    layouts = [catalogue.given]
    if "test" in shares and len(catalogue.given) > 1:
        # Nor of some ways to state a split: it then carved from all images, sorted by id.
        layouts.append({"train": catalogue.rows_by_id()})
    for given in layouts:
        rows = {**given, **carve_absent(catalogue, given, shares, seed, alone)}
        rows = dict(limit_rows(catalogue, rows, limit, seed))
        if catalogue.names_digest(rows, variant) == run.digest:
            return _record(catalogue, rows, UNRECORDED if catalogue.extents else Scaling())
    return None


def _record(catalogue: Catalogue, rows: Rows, scaling: Scaling) -> SeenImages:
    used = np.concatenate([rows[split] for split in SPLITS])
    ranks = group_ranks(catalogue.groups, row_ranks(rows, len(catalogue)))[used]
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


def _matches(hashes: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the hashes that are among some sorted ones, and where they are."""
    places = np.searchsorted(among, hashes)
    rows = np.flatnonzero(places < len(among))
    rows = rows[among[places[rows]] == hashes[rows]]
    return rows, places[rows]
