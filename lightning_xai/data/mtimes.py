"""Telling whether a dataset's files have changed, without reading or listing them again."""

import os
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from stat import S_ISDIR

import numpy as np

from lightning_xai.data.image_files import is_clutter, is_image_name, unreadable

#: The coarsest clock of a file system. Two changes that are closer may leave the same times.
TICK_SECONDS = 2.0

#: For each path: its size, its times of modification and change, and a checksum of a folder's
#: names. Nothing if it is absent.
Stamps = dict[str, list[int]]
STAMP = np.dtype([("size", "<i8"), ("modified", "<i8"), ("changed", "<i8"), ("inode", "<u8")])


def file_stamps(paths: Sequence[bytes], tolerant: bool = False) -> np.ndarray:
    """Return what changes whenever a file does. No tool puts the time of change back.

    A file that is absent is refused, or with ``tolerant`` gets zeros.
    """

    def stamp(path: bytes) -> tuple[int, int, int, int]:
        try:
            status = os.stat(path)  # noqa: PTH116 (bytes)
        except OSError as error:
            if tolerant:
                return 0, 0, 0, 0
            raise unreadable(os.fsdecode(path), error) from None
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

    return np.fromiter(map(stamp, paths), STAMP, len(paths))


def last_change(stamps: np.ndarray) -> float | None:
    """Return the newest time in these stamps, in seconds."""
    if not len(stamps):
        return None
    return float(max(stamps["modified"].max(), stamps["changed"].max())) / 1e9


def are_settled(modified: np.ndarray, changed: np.ndarray, now: int) -> np.ndarray:
    """Say for each file whether a later change will show: its times are kept, and not recent."""
    age = np.minimum(abs(now - modified), abs(now - changed))
    return (changed > 0) & (age > TICK_SECONDS * 1e9)


def holds_at_least(sources: Iterable[Path], count: int) -> bool:
    """Say whether there are this many files and folders below the sources, listing no more."""
    return sum(1 for _ in islice(_entries(sources), count)) == count


def tree_stamps(sources: list[Path]) -> Stamps:
    """Stamp the sources, and all below them on which a list of their images could depend.

    Adding, removing or renaming an image changes its folder, so images are not stamped
    themselves. A link also depends on its target's folder.
    """
    paths = set(map(str, sources))
    for entry in _entries(sources):
        if not (is_image_name(entry.name) and _is_file(entry)):
            paths.add(entry.path)
        elif entry.is_symlink():
            link = Path(entry)
            paths.add(str((link.parent / link.readlink()).parent))
    return {path: _stamp(path) for path in paths}


def is_reliable(stamps: Stamps) -> bool:
    """Say whether a later change to any of these paths will show."""
    times = np.array([stamp[1:3] for stamp in stamps.values() if stamp]).reshape(-1, 2)
    return bool(are_settled(times[:, 0], times[:, 1], time.time_ns()).all())


def is_unchanged(stamps: Stamps) -> bool:
    """Say whether each path still has its stamp."""
    return all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> list[int]:
    try:
        status = Path(path).stat()
        # Mounts of object stores do not update a folder's times.
        names = sorted(os.listdir(os.fsencode(path))) if S_ISDIR(status.st_mode) else []  # noqa: PTH208
    except OSError:
        return []
    # tar and rsync put the time of modification back. Nothing puts back the time of change.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(b"/".join(names))]


def _is_file(entry: os.DirEntry[str]) -> bool:
    # The entry knows without a call to the system, but raises for a link that loops.
    return Path(entry).is_file() if entry.is_symlink() else entry.is_file()


def _entries(sources: Iterable[Path]) -> Iterator[os.DirEntry[str]]:
    folders, seen = list(map(str, sources)), set()
    while folders:
        folder = folders.pop()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not is_clutter(entry.name):
                        yield entry
                        if entry.is_dir():
                            folders.append(entry.path)
        except OSError:
            # A file, or nothing. If it is an unreadable folder, listing the images says so.
            continue
