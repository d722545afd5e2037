"""Parquet files in the user's cache folder, which one process builds and the others read."""

import hashlib
import json
import logging
import os
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from lightning_xai.core import seeding
from lightning_xai.core.files import atomic_write

logger = logging.getLogger(__name__)

_VARIABLE = "LIGHTNING_XAI_CACHE"
# All that lists, labels, splits or stores images. It is read now, since it may be edited later.
_MODULES = (*sorted(Path(__file__).parent.rglob("[a-z]*.py")), Path(seeding.__file__))
_CODE = hashlib.blake2b(b"".join(map(Path.read_bytes, _MODULES))).hexdigest()


class CachedTable(NamedTuple):
    """A table, with plain values that describe it."""

    table: pa.Table
    metadata: dict[str, Any]


def cache_folder() -> Path | None:
    """Return where tables are kept, or nothing if the user has turned that off."""
    chosen = os.environ.get(_VARIABLE)
    if chosen == "off":
        return None
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning_xai")
    # Path.expanduser would raise for a user without a home, as in some containers.
    return Path(os.path.expanduser(chosen or usual))  # noqa: PTH111


def cached(
    key: object,
    build: Callable[[CachedTable | None], CachedTable],
    is_current: Callable[[CachedTable], bool],
    version: str | None = None,
) -> CachedTable:
    """Read a table, or build and keep it if it is absent, damaged or out of date.

    Args:
        key: Plain values that name the table.
        build: Makes it, from one that is out of date or from nothing. Other processes wait.
        is_current: Judges one that was kept.
        version: Names how the table is made. By default, it is the source of this package.
    """
    if (folder := cache_folder()) is None:
        return build(None)
    path = folder / f"{hashlib.blake2b(ascii(key).encode(), digest_size=8).hexdigest()}.parquet"
    identity = [path.name, version or _CODE]
    if (kept := _read(path, identity)) and is_current(kept):
        return kept
    with ExitStack() as stack:
        # The lock only saves work. Without it each process builds, and writes a whole file.
        with suppress(OSError, NotImplementedError):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if not ((kept := _read(path, identity)) and is_current(kept)):
            _write(path, identity, kept := build(kept))
        return kept


def _read(path: Path, identity: list[str]) -> CachedTable | None:
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read(use_threads=False).combine_chunks()
        *stored, rows, metadata = json.loads(zlib.decompress(table.schema.metadata[b"metadata"]))
    except (OSError, pa.ArrowException, zlib.error, LookupError, TypeError, ValueError):
        return None
    fits = stored == [identity, table.column_names] and rows == len(table)
    return CachedTable(table.replace_schema_metadata(), metadata) if fits else None


def _write(path: Path, identity: list[str], content: CachedTable) -> None:
    table, metadata = content
    # Parquet's checksums cover only the values, and zlib's covers the rest.
    described = json.dumps([identity, table.column_names, len(table), metadata]).encode()
    table = table.replace_schema_metadata({"metadata": zlib.compress(described)})
    try:
        with atomic_write(path) as stream:
            pq.write_table(table, stream, compression="zstd", write_page_checksum=True)
    except OSError as error:
        logger.warning(
            f"Cannot keep {path} up to date: {error.strerror or error}. Each start will read the "
            f"images again. Set {_VARIABLE} to a folder that can be written, or to 'off'."
        )
