"""Reading a user's text file, and writing a file so that it is either whole or untouched."""

import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
from filelock import FileLock, Timeout

from lightning_xai.core.errors import InputError

CONFIG_SUFFIXES = (".yaml", ".yml")
UNICODE = ("utf_8", "utf_16", "utf_32")


def is_config(source: object) -> bool:
    """Return whether a source is the name or the path of a config."""
    return isinstance(source, str | Path) and str(source).lower().endswith(CONFIG_SUFFIXES)


def optional_folder(name: str, value: object) -> Path | None:
    """Return an argument that names a folder as a path, or ``None`` if it is that."""
    if not isinstance(value, str | os.PathLike | None):
        raise InputError(f"{name} is {value!r}. Give the path of a folder.")
    return None if value is None else Path(value).expanduser()


def read_text(
    path: Path, encodings: tuple[str, ...] = UNICODE, error: type[InputError] = InputError
) -> str:
    """Return a file's text without its byte order mark, which UTF-16 and UTF-32 must have.

    Args:
        path: The file.
        encodings: Those that it may have. A file that is valid UTF-8 is always read as that.
        error: What to raise if it cannot be read.
    """
    try:
        content = path.read_bytes()
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}. Check the path.") from None
    # With no limit on odd characters, and none sampled, validity decides and not likelihood.
    text = charset_normalizer.from_bytes(
        content,
        cp_isolation=list(encodings),
        threshold=math.inf,
        steps=1,
        chunk_size=1,
        preemptive_behaviour=False,
    ).best()
    if text is None or "\0" in str(text):
        raise error(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return str(text)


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


def append_whole(path: Path, content: bytes) -> None:
    """Add to the end of a file. If that fails, as on a full disk, the file stays as it was."""
    size = path.stat().st_size
    try:
        with path.open("ab") as stream:
            stream.write(content)
    except BaseException:
        os.truncate(path, size)
        raise


@contextmanager
def lock_folder(file: Path, refusal: str, removable: list[Path]) -> Iterator[None]:
    """Hold a folder's lock file, or refuse at once if another process has it.

    Args:
        file: It is deleted afterwards.
        refusal: The error's message.
        removable: Folders to remove afterwards if they are empty, the innermost first.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(refusal) from None
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
            for folder in removable:
                folder.rmdir()
        lock.release()
