"""Telling whether a dataset's files have changed, without listing its images again."""

import os
import time
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from stat import S_ISDIR

from lightning_xai.data.image_files import is_clutter, is_image_name

#: The coarsest clock of a file system. Two changes that are closer may leave the same times.
TICK_SECONDS = 2.0

#: For each path: its size, its times of modification and change, and a checksum of a folder's
#: names. Nothing if it is absent.
Stamps = dict[str, list[int]]


def holds_at_least(sources: Iterable[Path], count: int) -> bool:
    """Say whether there are this many files and folders below the sources, listing no more."""
    return sum(1 for _ in islice(_entries(sources), count)) == count


def survey(sources: list[Path]) -> Stamps:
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
    """Say whether a later change will show: the times are not recent, and are kept at all."""
    now = time.time_ns()
    return all(
        changed > 0 and min(abs(now - modified), abs(now - changed)) > TICK_SECONDS * 1e9
        for _, modified, changed, *_ in filter(None, stamps.values())
    )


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
