"""Tables that one process builds and the others read, kept in the user's cache folder."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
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
_MODULES = (*sorted(Path(__file__).parent.glob("[a-z]*.py")), Path(seeding.__file__))
_CODE = hashlib.blake2b(b"".join(map(Path.read_bytes, _MODULES))).digest()


class Stored(NamedTuple):
    """A table, with plain values that describe it."""

    table: pa.Table
    facts: dict[str, Any]


def cache_folder() -> Path | None:
    """Return where tables are kept, or nothing if the user has turned that off."""
    chosen = os.environ.get(_VARIABLE)
    if chosen == "off":
        return None
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning_xai")
    # Path.expanduser would raise for a user without a home, as in some containers.
    return Path(os.path.expanduser(chosen or usual))  # noqa: PTH111


def cached(
    folder: Path, key: object, build: Callable[[], Stored], is_current: Callable[[Stored], bool]
) -> Stored:
    """Read a table, or build and keep it if it is absent, damaged or out of date.

    Args:
        folder: The cache. If it cannot be written, the table is built with a warning.
        key: Plain values that name the table.
        build: Makes it, while other processes that want it wait.
        is_current: Judges one that was kept.
    """
    path = folder / f"{hashlib.blake2b(ascii(key).encode(), digest_size=8).hexdigest()}.index"
    if (stored := _read(path)) and is_current(stored):
        return stored
    with ExitStack() as stack:
        # The lock only saves work. Without it each process builds, and writes a whole file.
        with suppress(OSError, NotImplementedError):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if (stored := _read(path)) and is_current(stored):
            return stored
        stored = build()
        try:
            _write(path, stored)
        except OSError as error:
            logger.warning(
                f"Cannot keep {path}: {error.strerror or error}. Each start will make it again. "
                f"Set {_VARIABLE} to a folder that can be written, or to 'off'."
            )
        return stored


def _read(path: Path) -> Stored | None:
    try:
        content = memoryview(path.read_bytes())
    except OSError:
        return None
    checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, body):
        return None
    table = pa.ipc.open_stream(body, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
    return Stored(table.replace_schema_metadata(), json.loads(table.schema.metadata[b"facts"]))


def _write(path: Path, stored: Stored) -> None:
    table = stored.table.replace_schema_metadata({"facts": json.dumps(stored.facts)})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    body = memoryview(sink.getvalue())
    with atomic_write(path) as stream:
        stream.write(_checksum(path, body))
        stream.write(body)


def _checksum(path: Path, body: memoryview) -> bytes:
    """Cover the name and the code too, so that a table made for or by another is not used."""
    digest = hashlib.blake2b(_CODE + path.name.encode(), digest_size=_CHECKSUM_BYTES)
    digest.update(body)
    return digest.digest()
