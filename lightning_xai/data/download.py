"""Checked downloads that resume, and appear whole or not at all."""

import hashlib
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn
from urllib3 import Retry
from urllib3.exceptions import HTTPError

from lightning_xai.core.errors import DataError
from lightning_xai.data.image_files import is_clutter

TIMEOUT_SECONDS = 30.0
RETRY = Retry(4, backoff_factor=1, status_forcelist=(408, 429, 500, 502, 503, 504))

_CHUNK_BYTES = 1 << 18


class Archive(NamedTuple):
    """A published tar or zip file.

    Attributes:
        url: Where it is.
        md5: Its checksum.
        top: The folder in it whose content belongs in the dataset's folder. By default, its root.
    """

    url: str
    md5: str
    top: str = ""


def has_content(folder: Path) -> bool:
    """Say whether a folder exists and holds anything that is not hidden."""
    return folder.is_dir() and not all(is_clutter(path.name) for path in folder.iterdir())


def download(archives: Sequence[Archive], folder: Path) -> None:
    """Fetch, check and unpack archives into a new folder, unless another process just has.

    What has arrived stays in a hidden folder beside it until the end, for a later call to go on.
    """
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.partial")
    unpacked = staging / "unpacked"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if has_content(folder):
                return
            shutil.rmtree(unpacked, ignore_errors=True)
            unpacked.mkdir(parents=True)
            try:
                files = {one: _fetched(one, staging / one.md5, folder) for one in archives}
                _assemble(files, unpacked, folder)
                shutil.rmtree(staging, ignore_errors=True)
            finally:
                shutil.rmtree(unpacked, ignore_errors=True)
                with suppress(OSError):
                    staging.rmdir()
    except OSError as error:
        raise DataError(
            f"Cannot write the dataset to {folder}: {error.strerror or error}. "
            "Make room there, or give another --data.root."
        ) from None


def _fetched(archive: Archive, file: Path, folder: Path) -> Path:
    by_hand = f"or fetch it by hand and unpack it so that the dataset is in {folder}"
    if _md5(file) == archive.md5:
        return file
    try:
        _fetch(archive.url, file)
    except (requests.RequestException, HTTPError) as error:
        raise DataError(
            f"Cannot download {archive.url}: {error}. "
            f"Check the network and run again to go on from there, {by_hand}."
        ) from None
    if (found := _md5(file)) != archive.md5:
        file.unlink()
        raise DataError(
            f"{archive.url} arrived cut short or changed: its MD5 is {found}, "
            f"not {archive.md5}. It was not kept. Run again, {by_hand}."
        )
    return file


def _md5(file: Path) -> str | None:
    if not file.exists():
        return None
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _fetch(url: str, file: Path) -> None:
    """Complete a file. The adapter repeats a failed request, but not a body that breaks off."""
    console = Console(stderr=True)
    console.print(f"Downloading {url}", markup=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with requests.Session() as session, Progress(*columns, console=console) as progress:
        session.mount("https://", HTTPAdapter(max_retries=RETRY))
        session.mount("http://", HTTPAdapter(max_retries=RETRY))
        session.headers.update({"User-Agent": "lightning_xai", "Accept-Encoding": "identity"})
        progress.add_task("", total=None)
        retry, furthest = RETRY, 0
        while True:
            try:
                return _append(session, url, file, progress)
            except HTTPError as error:
                # Only breaks that bring nothing new count against the limit.
                if (size := file.stat().st_size) > furthest:
                    retry, furthest = RETRY, size
                retry = retry.increment("GET", url, error=error)
                retry.sleep()


def _append(session: requests.Session, url: str, file: Path, progress: Progress) -> None:
    start = file.stat().st_size if file.exists() else 0
    headers = {"Range": f"bytes={start}-"} if start else {}
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        # A server may ignore the range, and send the whole file.
        resumed = response.status_code == HTTPStatus.PARTIAL_CONTENT
        with file.open("ab" if resumed else "wb") as output:
            rest = response.raw.length_remaining
            total = None if rest is None else output.tell() + rest
            # Some servers call a .tar.gz "gzip-encoded". The checksum is that of the packed file.
            for chunk in response.raw.stream(_CHUNK_BYTES, decode_content=False):
                output.write(chunk)
                progress.update(progress.task_ids[0], completed=output.tell(), total=total)


def _assemble(files: dict[Archive, Path], unpacked: Path, folder: Path) -> None:
    whole = unpacked / "dataset"
    whole.mkdir()
    for number, (archive, file) in enumerate(files.items()):
        own = unpacked / str(number)
        try:
            if archive.url.endswith(".zip"):
                # zipfile makes no links, and keeps every path inside the folder.
                with zipfile.ZipFile(file) as zipped:
                    zipped.extractall(own)
            else:
                _untar(file, own)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            file.unlink()
            raise DataError(
                f"{archive.url} is damaged or unsafe to unpack: {error}. It was not kept. "
                f"Put a copy of the dataset in {folder} by hand."
            ) from None
        for path in (own / archive.top).iterdir():
            path.rename(whole / path.name)
    if folder.exists():
        for hidden in folder.iterdir():
            hidden.rename(whole / hidden.name)
        folder.rmdir()
    whole.rename(folder)


def _untar(file: Path, folder: Path) -> None:
    """Unpack only files and folders, with no owners or modes. tarfile's filters need 3.11.4."""
    with tarfile.open(file) as tar:
        for member in tar:
            path = folder / member.name
            link = (path.parent if member.issym() else folder) / member.linkname
            if not all(one.resolve().is_relative_to(folder) for one in (path, link)):
                raise tarfile.TarError(f"{member.name!r} points outside the archive's folder")
            if member.isdir():
                path.mkdir(parents=True, exist_ok=True)
            elif member.isfile() and (source := tar.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with source, path.open("wb") as output:
                    shutil.copyfileobj(source, output)
                os.utime(path, (member.mtime, member.mtime))
