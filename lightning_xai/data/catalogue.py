"""A dataset's listed images as numbered rows, with their hashes and their groups of copies."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.data.bit_depth import Scaling
from lightning_xai.data.cache import CachedTable, cached
from lightning_xai.data.copies import are_copies, candidates
from lightning_xai.data.hashing import (
    HASHES,
    MANY,
    common_folder,
    extents_in,
    hash_files,
    hash_of,
    hash_pixels,
)
from lightning_xai.data.sample import Boxes, LazyArray, Sample, SampleTable, pixels_of, to_columns
from lightning_xai.data.splits import SPLITS, Annotation, Split, Splits

logger = logging.getLogger(__name__)

#: For each split, the numbers of its rows in a catalogue.
Rows = Mapping[Split, np.ndarray]

_PIECE = 512


class Catalogue:
    """The splits that a dataset lists, laid end to end. Each file is hashed on construction.

    Args:
        listed: The samples of each split.
        hashes: Their images' ``HASHES``, if these are known already.
        tolerant: Whether to list the files that are absent or cannot be read too.

    Attributes:
        given: The rows of each split that is listed.
        ids: Each row's id, as bytes.
        labels: Each row's label: (N,) class indices, or (N, C) floats.
        files: The absolute path of each row's image, as bytes. It is null if that is no file.
        images: Each image's ``HASHES``.
        extents: Of the images that have more than 8 bits.
        last_modified: When an image or a mask file last changed, if there are any.
    """

    def __init__(
        self, listed: Splits, hashes: np.ndarray | None = None, tolerant: bool = False
    ) -> None:
        self._listed = {split: listed[split] for split in SPLITS if split in listed}
        parts = list(self._listed.values())
        starts = accumulate(map(len, parts), initial=0)
        self._starts = dict(zip(self._listed, starts, strict=False))
        self.given = {
            split: start + np.arange(len(listed[split])) for split, start in self._starts.items()
        }
        # An empty split does not know the type of the labels.
        columns = pa.concat_tables(
            part.to_columns() if isinstance(part, SampleTable) else to_columns(part)
            for part in list(filter(len, parts)) or parts
        )
        self.ids, self.files, self._boxes = (
            columns[name].combine_chunks() for name in ("id", "file", "boxes")
        )
        labels = columns["label"]
        if pa.types.is_fixed_size_list(labels.type):
            self.labels = pc.list_flatten(labels).to_numpy().reshape(len(labels), -1)
        else:
            self.labels = labels.to_numpy()
        loose = {
            start + at: sample
            for start, part in zip(self._starts.values(), parts, strict=True)
            if not isinstance(part, SampleTable)
            for at, sample in enumerate(part)
        }
        paths = self.files.drop_null().to_numpy(zero_copy_only=False).tolist()
        self._place = common_folder(paths) if paths else len(self)
        self.images, images_changed = (
            self._hash_images(paths, loose, tolerant) if hashes is None else (hashes, None)
        )
        self._masks, masks_changed = _hash_masks(loose, len(self), tolerant)
        self.last_modified = max(filter(None, (images_changed, masks_changed)), default=None)
        self._objects = {row: sample.objects for row, sample in loose.items() if sample.objects}
        self._named_groups = {row: one.group for row, one in loose.items() if one.group is not None}
        self.extents = extents_in(self.images)

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, row: int) -> Sample:
        """Return the sample in a row."""
        split = next(name for name in reversed(self._starts) if self._starts[name] <= row)
        return self._listed[split][row - self._starts[split]]

    def take(self, rows: np.ndarray) -> Sequence[Sample]:
        """Return the samples in these rows."""
        for split, part in self._listed.items():
            places = rows - self._starts[split]
            if isinstance(part, SampleTable) and ((places >= 0) & (places < len(part))).all():
                return replace(part, rows=part.rows[places])
        return [self.sample(row) for row in rows.tolist()]

    def annotations(self, rows: np.ndarray) -> list[Annotation]:
        """Return the ids and labels of these rows, which is much faster than making samples."""
        ids = self.ids.take(rows).to_numpy(zero_copy_only=False)
        names = (one.decode(errors="surrogateescape") for one in ids)
        labels = self.labels[rows].tolist()
        return list(map(Annotation, names, map(tuple, labels) if self.labels.ndim > 1 else labels))

    @cached_property
    def groups(self) -> np.ndarray:
        """A number for each row, which is the same for an image and all its copies."""
        return self.memoize("groups", lambda: {"all": self._find_groups()})["all"]

    @cached_property
    def split_groups(self) -> np.ndarray:
        """A number for each row, which its copies share, and so do the samples of its ``group``."""
        if not self._named_groups:
            return self.groups
        firsts: dict[str, int] = {}
        pairs = [(row, firsts.setdefault(name, row)) for row, name in self._named_groups.items()]
        return _components(self.groups[np.array(pairs)], len(self))[self.groups]

    def shared_groups(self, rows: Rows) -> list[str]:
        """Return the samples' groups that have images in more than one of these splits."""
        if not self._named_groups:
            return []
        splits = (set(map(self._named_groups.get, own.tolist())) for own in rows.values())
        counts = Counter(name for names in splits for name in names)
        return sorted(name for name, count in counts.items() if name is not None and count > 1)

    def overlapping_pair(self, split: Split) -> tuple[str, str] | None:
        """Return the ids of an image in a listed split, and of its copy in an earlier one."""
        rows = self.given.get(split, np.arange(0))
        earlier = self.groups[: self._starts.get(split, 0)]
        for row in rows[np.isin(self.groups[rows], earlier)][:1]:
            return self.sample(row).id, self.sample(int((earlier == self.groups[row]).argmax())).id
        return None

    def memoize(
        self, key: object, compute: Callable[[], Mapping[Any, np.ndarray]]
    ) -> dict[Any, np.ndarray]:
        """Return named whole numbers, from the cache if they were computed for these images."""
        if len(self) < MANY or not self.images["decoded"].any():
            return dict(compute())

        def build(_: CachedTable | None) -> CachedTable:
            found = compute()
            lengths = {name: len(values) for name, values in found.items()}
            table = pa.table({"values": np.concatenate(list(found.values()), dtype=np.int64)})
            return CachedTable(table, {"listing": self._listing, "lengths": lengths})

        stored = cached((self._place, key), build, lambda s: s.metadata["listing"] == self._listing)
        lengths = stored.metadata["lengths"]
        pieces = np.split(stored.table["values"].to_numpy(), np.cumsum(list(lengths.values()))[:-1])
        return dict(zip(lengths, pieces, strict=True))

    def contents(self, rows: np.ndarray) -> int:
        """Hash the images, labels and regions of these rows, in order, but not their names."""
        boxes = self._boxes.take(rows)
        counts = pc.list_value_length(boxes).fill_null(-1).to_numpy()
        corners = boxes.flatten().flatten().to_numpy()
        hashes = self.images["hash"][rows], self._masks[rows]
        return hash_of(*hashes, self.labels[rows], counts, corners)

    def hash_ids(self, rows: Rows, variant: str) -> str:
        """Hash the ids, labels and objects of three splits."""
        digest = hashlib.blake2b(variant.encode(), digest_size=8)
        for split in SPLITS:
            # Stored runs hashed the text of a list of tuples. It is made in pieces, to save memory.
            digest.update(b"[")
            for start in range(0, len(rows[split]), _PIECE):
                piece = rows[split][start : start + _PIECE]
                pairs = zip(self.annotations(piece), piece.tolist(), strict=True)
                text = ascii([one + self._objects.get(row, ()) for one, row in pairs])[1:-1]
                digest.update((f", {text}" if start else text).encode())
            digest.update(b"]")
        return digest.hexdigest()

    @cached_property
    def _listing(self) -> int:
        ids = b"\0".join(self.ids.to_numpy(zero_copy_only=False))
        places = ascii([self._starts, self._named_groups]).encode()
        return hash_of(ids, places, self.labels, self.images["hash"])

    def _hash_images(
        self, paths: list[bytes], loose: dict[int, Sample], tolerant: bool
    ) -> tuple[np.ndarray, float | None]:
        hashes = np.zeros(len(self), HASHES)
        is_file = self.files.is_valid().to_numpy(zero_copy_only=False)
        hashes[is_file], changed = hash_files(paths, images=True, tolerant=tolerant)
        in_memory = {}
        for row, sample in loose.items():
            if isinstance(sample.image, LazyArray):
                hashes["hash"][row] = hash_of(ascii(sample.image.settings).encode())
            elif not isinstance(sample.image, Path):
                in_memory[row] = sample.image
        if in_memory:
            hashes[list(in_memory)] = hash_pixels(list(in_memory.values()))
        return hashes, changed

    def _picture(self, row: int) -> Path | np.ndarray:
        sample = self.sample(row)
        return sample.image if isinstance(sample.image, Path) else sample.read()[0]

    def _find_groups(self) -> np.ndarray:
        # In the order of their hashes, so that no name decides which pairs are compared.
        _, firsts, groups = np.unique(self.images["hash"], return_index=True, return_inverse=True)
        known = asked = np.flatnonzero(self.images["decoded"][firsts])
        perceptual, scaling = self.images["perceptual"][firsts], Scaling.holding(self.extents)
        joined = np.arange(len(firsts))
        # Many copies of one kind are each other's only candidates, so each new group asks again.
        while len(asked):
            found = candidates(perceptual[known], perceptual[asked])
            pairs = np.stack([asked[found[:, 0]], known[found[:, 1]]], axis=1)
            pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0)
            if len(pairs) >= MANY:
                logger.warning(f"Comparing {len(pairs):,} pairs of images that look alike.")
            same = pairs[are_copies(firsts[pairs].tolist(), self._picture, scaling)]
            if not len(same):
                break
            joined = _components(joined[same], joined.max() + 1)[joined]
            known = known[np.unique(joined[known], return_index=True)[1]]
            asked = known[np.isin(joined[known], joined[same])]
        return joined[groups]


def _components(pairs: np.ndarray, count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # Slow to import, and seldom needed.

    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    return csgraph.connected_components(graph, directed=False)[1]


def _hash_masks(
    samples: dict[int, Sample], count: int, tolerant: bool
) -> tuple[np.ndarray, float | None]:
    """Hash each mask but boxes, with its objects. A row without one has 0."""
    masks = {row: one.mask for row, one in samples.items() if one.mask is not None}
    sources = {
        row: mask.file if isinstance(mask, LazyArray) else mask for row, mask in masks.items()
    }
    files = {row: bytes(one.absolute()) for row, one in sources.items() if isinstance(one, Path)}
    hashed, changed = hash_files(list(files.values()), images=False, tolerant=tolerant)
    of_file = dict(zip(files, hashed["hash"].tolist(), strict=True))
    hashes = np.zeros(count, np.uint64)
    for row, mask in masks.items():
        if not isinstance(mask, Boxes):
            settings = mask.settings if isinstance(mask, LazyArray) else None
            pixels = [] if isinstance(mask, LazyArray | Path) else [pixels_of(mask) != 0]
            facts = of_file.get(row), settings, [int(label) for label in samples[row].objects]
            hashes[row] = hash_of(ascii(facts).encode(), *pixels)
    return hashes, changed
