"""Telling a config by its name, and writing a file so that it is either whole or untouched."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

CONFIG_SUFFIXES = (".yaml", ".yml")


def is_config(source: object) -> bool:
    """Return whether a source is the name or the path of a config."""
    return isinstance(source, str | Path) and str(source).lower().endswith(CONFIG_SUFFIXES)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces ``path`` only if the block ends without an error.

    The draft lies beside the target, because a move across file systems is not atomic.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
