"""Checked downloads that appear whole or not at all."""

import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from lightning_xai.core.errors import DataError
from lightning_xai.data.image_files import is_clutter

TIMEOUT_SECONDS = 30.0
RETRIES = 4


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

    Each complete archive stays in a hidden folder beside it until the end, for a later call.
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
                files = {one: _fetch(one, staging, folder) for one in archives}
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


def _fetch(archive: Archive, staging: Path, folder: Path) -> Path:
    import pooch  # It and requests are slow to import, and most runs download nothing.
    import requests

    name = archive.url.partition("?")[0].rpartition("/")[2]
    files = pooch.Pooch(staging, "", {name: f"md5:{archive.md5}"}, {name: archive.url}, RETRIES)
    downloader = pooch.HTTPDownloader(
        progressbar=True,
        chunk_size=1 << 18,
        timeout=TIMEOUT_SECONDS,
        headers={"User-Agent": "lightning_xai", "Accept-Encoding": "identity"},
        # Some servers call a .tar.gz "gzip-encoded". The checksum is that of the packed file.
        hooks={"response": lambda response, **_: response.raw.headers.discard("Content-Encoding")},
    )
    by_hand = f"or fetch it by hand and unpack it so that the dataset is in {folder}"
    try:
        return Path(files.fetch(name, downloader=downloader))
    except requests.RequestException as error:
        raise DataError(
            f"Cannot download {archive.url}: {error}. Check the network and run again, {by_hand}."
        ) from None
    except ValueError:
        raise DataError(
            f"{archive.url} arrived cut short or changed: its MD5 is not {archive.md5}. It was "
            f"not kept. Run again, {by_hand}."
        ) from None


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
