"""Tables that one process builds and the others read, kept in the user's cache folder."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from filelock import FileLock

from lightning_xai.core import seeding
from lightning_xai.core.files import atomic_write

logger = logging.getLogger(__name__)

_VARIABLE = "LIGHTNING_XAI_CACHE"
_CHECKSUM_BYTES = 16
# All that lists, labels, splits or stores images. It is read now, since it may be edited later.
_MODULES = (*sorted(Path(__file__).parent.rglob("[a-z]*.py")), Path(seeding.__file__))
_CODE = hashlib.blake2b(b"".join(map(Path.read_bytes, _MODULES))).digest()


class Stored(NamedTuple):
    """A table, with plain values that describe it."""

    table: pa.Table
    facts: dict[str, Any]


_UNWRITTEN: dict[tuple[Path | str, bytes], Stored] = {}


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
    build: Callable[[Stored | None], Stored],
    is_current: Callable[[Stored], bool],
    version: bytes | None = None,
) -> Stored:
    """Read a table, or build and keep it if it is absent, damaged or out of date.

    If the cache is off, or cannot be written, the table is kept for this process only.

    Args:
        key: Plain values that name the table.
        build: Makes it, from one that is out of date or from nothing. Other processes wait.
        is_current: Judges one that was kept.
        version: Names how the table is made. By default, it is the source of this package.
    """
    folder, version = cache_folder(), version or _CODE
    name = f"{hashlib.blake2b(ascii(key).encode(), digest_size=8).hexdigest()}.index"
    path = folder and folder / name

    def kept() -> Stored | None:
        return _UNWRITTEN.get((path or name, version)) or (_read(path, version) if path else None)

    if (stored := kept()) and is_current(stored):
        return stored
    with ExitStack() as stack:
        # The lock only saves work. Without it each process builds, and writes a whole file.
        if path:
            with suppress(OSError, NotImplementedError):
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            if (stored := kept()) and is_current(stored):
                return stored
        stored = build(stored)
        _UNWRITTEN.pop((path or name, version), None)
        if not (path and _written(path, stored, version)):
            _UNWRITTEN[path or name, version] = stored
        return stored


def _written(path: Path, stored: Stored, version: bytes) -> bool:
    try:
        _write(path, stored, version)
    except OSError as error:
        _warn_of(path.parent, str(error.strerror or error))
        return False
    return True


@cache
def _warn_of(folder: Path, cause: str) -> None:
    logger.warning(
        f"Cannot keep {folder} up to date: {cause}. Each start will read the images again. "
        f"Set {_VARIABLE} to a folder that can be written, or to 'off'."
    )


def _read(path: Path, version: bytes) -> Stored | None:
    try:
        content = memoryview(path.read_bytes())
    except OSError:
        return None
    checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, body, version):
        return None
    table = pa.ipc.open_stream(body, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    return Stored(table.replace_schema_metadata(), json.loads(table.schema.metadata[b"facts"]))


def _write(path: Path, stored: Stored, version: bytes) -> None:
    table = stored.table.replace_schema_metadata({"facts": json.dumps(stored.facts)})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    body = memoryview(sink.getvalue())
    with atomic_write(path) as stream:
        stream.write(_checksum(path, body, version))
        stream.write(body)


def _checksum(path: Path, body: memoryview, version: bytes) -> bytes:
    """Cover the name and the version too, so that a table made for or by another is not used."""
    digest = hashlib.blake2b(version + path.name.encode(), digest_size=_CHECKSUM_BYTES)
    digest.update(body)
    return digest.digest()
