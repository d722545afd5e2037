"""Checked downloads that appear whole or not at all."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from lightning_xai.core.errors import DataError
from lightning_xai.data.images import is_clutter

TIMEOUT_SECONDS = 30.0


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
    """Fetch, check and unpack archives into a new folder, unless another process just has."""
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if has_content(folder):
                return
            shutil.rmtree(staging, ignore_errors=True)
            try:
                _assemble(archives, staging, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise DataError(
            f"Cannot write the dataset to {folder}: {error.strerror or error}. "
            "Make room there, or give another --data.root."
        ) from None


def _assemble(archives: Sequence[Archive], staging: Path, folder: Path) -> None:
    whole = staging / "dataset"
    whole.mkdir(parents=True)
    for number, archive in enumerate(archives):
        file, unpacked = staging / "archive", staging / str(number)
        _fetch(archive, file, folder)
        try:
            if archive.url.endswith(".zip"):
                # zipfile makes no links, and keeps every path inside the folder.
                with zipfile.ZipFile(file) as zipped:
                    zipped.extractall(unpacked)
            else:
                with tarfile.open(file) as tar:
                    tar.extractall(unpacked, filter=_plain_member)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise DataError(
                f"{archive.url} is damaged or unsafe to unpack: {error}. Nothing was kept. "
                f"Put a copy of the dataset in {folder} by hand."
            ) from None
        for path in (unpacked / archive.top).iterdir():
            path.rename(whole / path.name)
    if folder.exists():
        for hidden in folder.iterdir():
            hidden.rename(whole / hidden.name)
        folder.rmdir()
    whole.rename(folder)


def _plain_member(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    """Refuse whatever points outside the folder, and create no links at all."""
    member = tarfile.data_filter(member, folder)
    return member if member.isfile() or member.isdir() else None


def _fetch(archive: Archive, file: Path, folder: Path) -> None:
    by_hand = f"or fetch it by hand and unpack it so that the dataset is in {folder}"
    digest = hashlib.md5(usedforsecurity=False)
    request = urllib.request.Request(archive.url, headers={"User-Agent": "lightning_xai"})
    console = Console(stderr=True)
    console.print(f"Downloading {archive.url}", markup=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    try:
        with (
            urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as response,
            file.open("wb") as output,
            Progress(*columns, console=console) as progress,
        ):
            task = progress.add_task("", total=response.length)
            while chunk := response.read(1 << 18):
                output.write(chunk)
                digest.update(chunk)
                progress.advance(task, len(chunk))
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.request.HTTPError):
            error.close()
        raise DataError(
            f"Cannot download {archive.url}: {error}. "
            f"Check the network and the free disk space and run again, {by_hand}."
        ) from None
    if digest.hexdigest() != archive.md5:
        raise DataError(
            f"{archive.url} arrived cut short or changed: its MD5 is {digest.hexdigest()}, "
            f"not {archive.md5}. Nothing was kept. Run again, {by_hand}."
        )
