"""Hashing each image and mask once. The hashes of files are kept until a file changes."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_xai.core.errors import DataError
from lightning_xai.core.history import PERCEPTUAL_BYTES
from lightning_xai.data.bit_depth import Extent
from lightning_xai.data.cache import CachedTable, cached
from lightning_xai.data.channels import Bands
from lightning_xai.data.copies import HASH_SIDE, perceptual_hash, thread_map
from lightning_xai.data.image_files import TooLargeError, UnknownFormatError, unreadable
from lightning_xai.data.images import Thumbnail, read_thumbnail
from lightning_xai.data.mtimes import STAMP, are_settled, file_stamps, last_change
from lightning_xai.data.sample import pixels_of

logger = logging.getLogger(__name__)

#: What is known of an image. Only ``hash`` is filled for a mask, or where ``decoded`` is false.
HASHES = np.dtype(
    [
        ("hash", "<u8"),
        ("decoded", "?"),
        ("perceptual", "i1", PERCEPTUAL_BYTES),
        ("bands", "<u4"),
        ("is_picture", "?"),
        ("deep", "?"),
        ("low", "<f8"),
        ("high", "<f8"),
        ("is_float", "?"),
        ("black", "<f8"),
        ("white", "<f8"),
    ]
)
#: The fields that say which image it is. The others say how it is read.
IDENTIFYING = ["hash", "decoded", "perceptual"]
#: Change it whenever a file would get another row of ``HASHES``. Upgrades keep the cache otherwise.
VERSION = "hashes 2"
#: Work on fewer images than this is too short to be announced.
MANY = 2_000


def hash_of(*parts: bytes | np.ndarray) -> int:
    """Return 64 bits of the SHA-256 of some bytes and arrays."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            part = part.tobytes()
        digest.update(len(part).to_bytes(8, "little"))
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little")


def hash_files(
    paths: Sequence[bytes], images: bool, tolerant: bool = False
) -> tuple[np.ndarray, float | None]:
    """Return the ``HASHES`` of files with these absolute paths, and when one last changed.

    A file is read only if its size, its inode or its time of modification or change is new.
    With ``tolerant``, one that would be refused is hashed by its path, and tried again next time.
    """
    if not len(paths):
        return np.zeros(0, HASHES), None
    # Stamped first, so that a file that changes while it is read is read again next time.
    now, stamps = time.time_ns(), file_stamps(paths, tolerant)
    names, folder = pa.array(paths, pa.large_binary()), common_folder(paths)
    hashes = np.zeros(len(paths), HASHES)

    def unknown(stored: CachedTable | None) -> np.ndarray:
        """Fill in what the cache has, and return the positions of the rest."""
        if stored is None:
            return np.arange(len(paths))
        rows = _positions(names, stored.table["path"].combine_chunks())
        same = (rows >= 0) & (_records(stored.table["stamp"], STAMP)[rows] == stamps)
        hashes[:] = _records(stored.table["hashes"], HASHES)[rows]
        return np.flatnonzero(~same)

    def build(stored: CachedTable | None) -> CachedTable:
        new, trusted = unknown(stored), stamps.copy()

        def hashed(at: int) -> np.ndarray:
            try:
                return _hash_file(Path(os.fsdecode(paths[at])), images)
            except DataError:
                if not tolerant:
                    raise
                trusted["size"][at] = -1
                return _row(hash_of(paths[at][len(folder) :]), None)

        if len(new) >= MANY:
            logger.warning(f"Hashing {len(new):,} files in {os.fsdecode(folder)}.")
        for at, row in zip(new, thread_map(hashed, new.tolist()), strict=True):
            hashes[at] = row
        trusted["size"][~are_settled(stamps["modified"], stamps["changed"], now)] = -1
        table = pa.table({"path": names, "stamp": _column(trusted), "hashes": _column(hashes)})
        if stored is not None:
            # Another list of files in the same folder may need them.
            others = _positions(stored.table["path"].combine_chunks(), names) < 0
            table = pa.concat_tables([table, stored.table.filter(others)])
        return CachedTable(table, {})

    cached(("files", folder, images), build, lambda stored: not unknown(stored).size, VERSION)
    return hashes, last_change(stamps)


def hash_pixels(sources: Sequence[np.ndarray | Callable[[], np.ndarray]]) -> np.ndarray:
    """Return the ``HASHES`` of images that are in memory, or that a function returns."""
    exact = np.array([hash_of(pixels_of(source)) for source in sources], np.uint64)

    def build(_: CachedTable | None) -> CachedTable:
        hashes = np.array([hash_array(pixels_of(source)) for source in sources], HASHES)
        return CachedTable(pa.table({"hashes": _column(hashes)}), {})

    key = "pixels", hash_of(exact)
    stored = cached(key, build, bool, VERSION) if len(sources) >= MANY else build(None)
    return _records(stored.table["hashes"], HASHES)


def hash_array(pixels: np.ndarray) -> np.ndarray:
    """Return the ``HASHES`` of one image's (H, W, C) values."""
    return _row(hash_of(pixels), read_thumbnail(pixels, HASH_SIDE))


def extents_in(hashes: np.ndarray) -> list[Extent]:
    """Return the extents of the scans among some rows of ``HASHES``."""
    scans = hashes[hashes["deep"]][["low", "high", "is_float", "black", "white"]].tolist()
    return [
        Extent(low, high, is_float, (black, white) if black or white else None)
        for low, high, is_float, black, white in scans
    ]


def bands_in(hashes: np.ndarray) -> dict[Bands, np.ndarray]:
    """Return the positions of the decoded images among some rows of ``HASHES``, by their bands."""
    kinds = 2 * hashes["bands"] + hashes["is_picture"]
    return {
        Bands(kind // 2, bool(kind % 2)): np.flatnonzero(kinds == kind)
        for kind in np.unique(kinds).tolist()
        if kind
    }


def common_folder(paths: Sequence[bytes]) -> bytes:
    """Return the deepest folder that holds all these paths."""
    return os.path.commonpath([os.path.split(end)[0] for end in (min(paths), max(paths))])


def _column(rows: np.ndarray) -> pa.Array:
    """Return records as a column of their bytes."""
    buffer = pa.py_buffer(np.ascontiguousarray(rows).view(np.uint8))
    return pa.Array.from_buffers(pa.binary(rows.dtype.itemsize), len(rows), [None, buffer])


def _records(values: pa.ChunkedArray, dtype: np.dtype) -> np.ndarray:
    """Undo :func:`_column`."""
    array = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def _positions(names: pa.Array, among: pa.Array) -> np.ndarray:
    """Return where each name is among the others, or -1."""
    if names.equals(among[: len(names)]):
        return np.arange(len(names))
    return pc.index_in(names, among).fill_null(-1).to_numpy()


def _hash_file(path: Path, is_image: bool) -> np.ndarray:
    try:
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").digest()
    except OSError as error:
        raise unreadable(path, error) from None
    try:
        thumbnail = read_thumbnail(path, HASH_SIDE) if is_image else None
    except (TooLargeError, UnknownFormatError):
        raise
    except DataError:
        # A damaged image stops a run when it is read, and so does not stop one that never uses it.
        thumbnail = None
    return _row(int.from_bytes(digest[:8], "little"), thumbnail)


def _row(exact: int, thumbnail: Thumbnail | None) -> np.ndarray:
    row = np.zeros((), HASHES)
    row["hash"] = exact
    if thumbnail:
        row["decoded"], row["perceptual"] = True, perceptual_hash(thumbnail.pixels)
        row["bands"], row["is_picture"] = thumbnail.bands
        if extent := thumbnail.extent:
            row["deep"], (row["low"], row["high"], row["is_float"]) = True, extent[:3]
            row["black"], row["white"] = extent.window or (0, 0)
    return row
