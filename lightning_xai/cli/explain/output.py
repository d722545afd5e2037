"""The folder of results: which files in it are ours, and indexes that are true at every moment."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from lightning_xai.core import Explainer, InputError
from lightning_xai.core.files import append_whole, atomic_write, lock_folder
from lightning_xai.evaluation.options import spelling
from lightning_xai.evaluation.registry import SPELLINGS
from lightning_xai.methods import SelfExplaining
from lightning_xai.methods.class_paths import descendants
from lightning_xai.results.gallery import is_gallery

PAGE, INDEX = "index.html", "index.jsonl"

_LOCK = ".explain.lock"
# A text chunk of this name marks an overlay as ours, wherever it is moved.
_MARK = "lightning_xai"
# What an overlay says of itself. It may be passed on, so the image's path stays out.
_SELF_DESCRIBED = ("target", "class", "caveat")
_RESULT_NAME = re.compile(r".+\.(?:var[:-])*([a-z_][\w+-]*?)(?:-\d+)?(?:\.\d+)?")


class EarlierResults:
    """Tells the files that ``explain`` has written, in any folder, from the user's own."""

    def __init__(self) -> None:
        self._indexes: dict[Path, dict[str, bool] | None] = {}
        classes = (*descendants(Explainer), *descendants(SelfExplaining))
        self._methods = {*SPELLINGS, *(spelling(cls.__name__) for cls in classes)}

    def __contains__(self, path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if path.name == PAGE:
            return is_gallery(path)
        if path.name == INDEX:
            return self._index(path.parent) is not None
        if path.suffix not in (".png", ".npy"):
            return False
        name = path.stem.removesuffix(".depths")
        listed = self._index(path.parent) or {}
        picture = path.with_suffix(".png")
        if path.suffix == ".npy" and name in listed:
            return True
        if found := _RESULT_NAME.fullmatch(name):
            # Overlays without the mark are known by the index, or else by their name and raw map.
            named = spelling(found[1]) in self._methods and path.with_name(f"{name}.npy").is_file()
            if named and picture.is_file() and not listed.get(name):
                return True
        return listed.get(name) is False or _is_marked(picture)

    def _index(self, folder: Path) -> dict[str, bool] | None:
        """Return whether each listed overlay has the mark, or ``None`` if the index is not ours."""
        if folder not in self._indexes:
            self._indexes[folder] = None
            with (
                suppress(OSError, ValueError, LookupError, TypeError),
                (folder / INDEX).open("rb") as stream,
            ):
                lines = (json.loads(line) for line in stream)
                self._indexes[folder] = {_listed_name(line): "caveat" in line for line in lines}
        return self._indexes[folder]


def _listed_name(line: dict[str, Any]) -> str:
    *_, name = (line[key] for key in ("image", "method", "box", "name"))
    return str(name)


def _is_marked(path: Path) -> bool:
    try:
        with PngImageFile(path) as picture:
            return _MARK in picture.info
    except (OSError, SyntaxError, ValueError):
        return False


class Output:
    """Writes results. Each index lists only what this call has finished, even after a kill.

    Args:
        folder: Locked by the caller.
        heading: The start of the page.
    """

    def __init__(self, folder: Path, heading: bytes) -> None:
        self.folder = folder
        self.heading = heading
        self.begun = False

    def require_free(self, results: Iterable[Path], images: list[Path], overwrite: bool) -> None:
        """Refuse to replace the user's files at all, and earlier results without leave."""
        paths = (self.folder / PAGE, self.folder / INDEX, *results)
        existing = [path for path in paths if path.exists() or path.is_symlink()]
        inputs = {image.resolve() for image in images} if existing else set()
        earlier = EarlierResults()
        for path in existing:
            if path.resolve() in inputs:
                raise InputError(
                    f"{path} is both an input and a result. Give another folder as --out."
                )
            if path not in earlier:
                raise InputError(
                    f"{path} has the name of a result, but explain did not write it, so it is not "
                    "replaced, even with --overwrite. Move it, or give another folder as --out."
                )
        if existing and not overwrite:
            raise InputError(
                f"{existing[0]} already exists. Give another folder as --out, or add --overwrite."
            )

    def add_map(self, picture: Image.Image, values: np.ndarray, line: dict[str, Any]) -> None:
        """Write a map's two files, and then its line of the index."""
        self.add_picture(f"{line['name']}.png", picture, line)
        with atomic_write(self.folder / f"{line['name']}.npy") as stream:
            np.save(stream, values)
        append_whole(self.folder / INDEX, json.dumps(line).encode() + b"\n")

    def add_picture(self, name: str, picture: Image.Image, line: dict[str, Any]) -> None:
        """Write a picture, with the mark and what its line of the index says of it."""
        text = PngInfo()
        text.add_text(_MARK, json.dumps({key: line[key] for key in _SELF_DESCRIBED}))
        with atomic_write(self.folder / name) as stream:
            picture.save(stream, "png", compress_level=3, pnginfo=text)
            if not self.begun:
                stream.flush()  # On a disk that is already full, the earlier indexes stay.
                self._begin()

    def add_to_page(self, html: bytes) -> None:
        """Add a part to the end of the page."""
        append_whole(self.folder / PAGE, html)

    def _begin(self) -> None:
        """Replace the earlier indexes, before any file that they describe is replaced."""
        for name, content in ((PAGE, self.heading), (INDEX, b"")):
            with atomic_write(self.folder / name) as stream:
                stream.write(content)
        self.begun = True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other calls out of a folder. If it is new and stays empty, it is removed."""
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    busy = f"Another explain is writing to {folder}. Wait for it, or give another folder as --out."
    with lock_folder(folder / _LOCK, busy, new):
        for draft in folder.glob(f".{'[0-9a-f]' * 32}.partial"):  # Left by a kill.
            draft.unlink()
        yield
