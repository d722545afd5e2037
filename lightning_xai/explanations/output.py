"""The folder of results: its files' names, which of them are ours, its page and its index."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo

from lightning_xai import methods
from lightning_xai.core import Explainer, InputError, Task
from lightning_xai.core.files import append_whole, atomic_write, lock_folder
from lightning_xai.evaluation.names import SPELLINGS
from lightning_xai.evaluation.options import spelling
from lightning_xai.evaluation.stored_maps import INDEX
from lightning_xai.methods.class_paths import descendants
from lightning_xai.results.escaping import html_templates, readable
from lightning_xai.results.gallery import Card, Gallery, is_page_picture

PAGE = "index.html"

_LOCK = ".explain.lock"
# A text chunk of this name marks an overlay as ours, wherever it is moved.
_MARK = "lightning_xai"
# What an overlay says of itself. It may be passed on, so the image's path stays out.
_SELF_DESCRIBED = ("target", "class", "caveat")
_RESULT_NAME = re.compile(r".+\.(?:var[:-])*([a-z_][\w+-]*?)(?:-\d+)?(?:\.\d+)?")
# Leaves room for the method and the target within the 255 bytes of a file name.
_MAX_STEM_BYTES = 180


class Output:
    """Writes results. Each index lists only what this call has finished, even after a kill.

    The page is written in parts, as the work goes on. Without its end, it says it is unfinished.

    Args:
        folder: Where they go.
        facts: What holds for all images, such as the model.
        assumed: What was assumed about the model.
        caveats: For a method's title, why its maps cannot be trusted.
        task: The model's.
    """

    def __init__(
        self,
        folder: Path,
        facts: dict[str, str],
        assumed: Sequence[str],
        caveats: dict[str, str],
        task: Task = "multiclass",
    ) -> None:
        self.folder = folder
        source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        macros: Any = html_templates().from_string(source).module
        self._end = macros.end
        self._gallery = Gallery(folder / PAGE)
        self._heading = macros.heading(facts, assumed, caveats, task, self._gallery)
        self._begun = False

    @contextmanager
    def writing(
        self, names: Iterable[str], images: list[Path], overwrite: bool, notes: Callable[[], Any]
    ) -> Iterator[None]:
        """Keep other calls out of the folder, and end the page however the block ends.

        Args:
            names: Of the files to be written. No file of the user's own is ever replaced.
            images: The files to be explained.
            overwrite: Whether earlier results may be replaced.
            notes: Returns the reasons why images are missing.
        """
        new = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        busy = f"Another explain is writing to {self.folder}. Wait for it, or give another folder."
        with lock_folder(self.folder / _LOCK, busy, new):
            for draft in self.folder.glob(f".{'[0-9a-f]' * 32}.partial"):  # Left by a kill.
                draft.unlink()
            self._require_free(names, images, overwrite)
            try:
                yield
            except BaseException:
                with suppress(OSError):  # On a full disk, the page says that it is unfinished.
                    self._append(self._end(notes(), self._gallery))
                raise
            self._append(self._end(notes(), self._gallery))

    def _require_free(self, names: Iterable[str], images: list[Path], overwrite: bool) -> None:
        self._gallery.require_free()
        paths = (self.folder / name for name in (PAGE, INDEX, *names))
        existing = [path for path in paths if path.exists() or path.is_symlink()]
        inputs = {image.resolve() for image in images} if existing else set()
        earlier = EarlierResults()
        for path in existing:
            if path.resolve() in inputs:
                raise InputError(
                    f"{path} is both an input and a result. Give another folder for the results."
                )
            if path not in earlier:
                raise InputError(
                    f"{path} has the name of a result, but explain did not write it, so it is not "
                    "replaced, even with overwrite. Move it, or give another folder for the "
                    "results."
                )
        if existing and not overwrite:
            raise InputError(
                f"{existing[0]} already exists. Give another folder for the results, or add "
                "--overwrite (in Python, overwrite=True)."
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
            if not self._begun:
                stream.flush()  # On a disk that is already full, the earlier indexes stay.
                self._begin()

    def add_card(self, card: Card) -> None:
        """Add an image to the page."""
        self._append(self._gallery.card(card))

    def _append(self, html: str) -> None:
        if self._begun:
            append_whole(self.folder / PAGE, readable(html).encode())

    def _begin(self) -> None:
        """Replace the earlier indexes, before any file that they describe is replaced."""
        for name, content in ((PAGE, readable(self._heading).encode()), (INDEX, b"")):
            with atomic_write(self.folder / name) as stream:
                stream.write(content)
        self._gallery.clear()
        self._begun = True


class EarlierResults:
    """Tells the files that ``explain`` has written, in any folder, from the user's own."""

    def __init__(self) -> None:
        self._indexes: dict[Path, dict[str, bool] | None] = {}

    def __contains__(self, path: object) -> bool:
        if not isinstance(path, Path) or path.is_symlink() or not path.is_file():
            return False
        if path.name == PAGE:
            return _is_gallery(path)
        if path.name == INDEX:
            return self._index(path.parent) is not None
        if path.suffix not in (".png", ".npy"):
            return is_page_picture(path)
        name = path.stem.removesuffix(".depths")
        listed = self._index(path.parent) or {}
        picture = path.with_suffix(".png")
        if path.suffix == ".npy" and name in listed:
            return True
        if found := _RESULT_NAME.fullmatch(name):
            # Overlays without the mark are known by the index, or else by their name and raw map.
            paired = picture.is_file() and path.with_name(f"{name}.npy").is_file()
            if paired and not listed.get(name) and spelling(found[1]) in self._method_names:
                return True
        return listed.get(name) is False or _is_marked(picture)

    @cached_property
    def _method_names(self) -> set[str]:
        classes = (*descendants(Explainer), *descendants(methods.SelfExplaining))
        return {*SPELLINGS, *(spelling(cls.__name__) for cls in classes)}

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


def _is_gallery(path: Path) -> bool:
    with path.open("rb") as stream:
        start = stream.read(1000)
    return b"<title>Explanations</title>" in start and b"default-src 'none'; img-src data:" in start


def distinct(names: Iterable[str]) -> list[str]:
    """Number repeated names, where case and the encoding of accents make no difference.

    Example:
        >>> distinct(["cat", "Cat", "cat-2"])
        ['cat', 'Cat-3', 'cat-2']
    """

    def key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    names = list(names)
    reserved = {key(name) for name in names}
    counts: dict[str, int] = {}
    result = []
    for name in names:
        number = counts[key(name)] = counts.get(key(name), 0) + 1
        if number > 1:
            while key(f"{name}-{number}") in reserved:
                number = counts[key(name)] = number + 1
            name = f"{name}-{number}"
            reserved.add(key(name))
        result.append(name)
    return result


def image_stems(ids: Iterable[str]) -> list[str]:
    """Return the ``<image name>`` of each image's results."""
    shortened = (os.fsencode(Path(name).stem)[:_MAX_STEM_BYTES] for name in ids)
    return distinct(stem.decode(errors="ignore") or "image" for stem in shortened)
