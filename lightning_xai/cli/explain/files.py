"""The images to explain, and the names of their results."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from lightning_xai.cli.explain.output import EarlierResults
from lightning_xai.core import DataError, InputError
from lightning_xai.data import find_images

# Leaves room for the method and the target within the 255 bytes of a file name.
_MAX_STEM_BYTES = 180


def gather_images(paths: list[Path], out: Path) -> tuple[list[Path], int]:
    """List each image once. A search leaves out the overlays of earlier calls, and counts them."""
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder as --out.")
    if not any(path.exists() for path in paths):
        raise DataError(f"{paths[0]} does not exist. Give image files, or folders of them.")
    found: dict[str, Path] = {}
    earlier, overlays = EarlierResults(), set()
    for path in paths:
        images = [path]
        if path.is_dir():
            if path.resolve() == out.resolve():
                raise InputError(
                    f"The results would lie among the images in {out}. Give another folder as "
                    f"--out, such as {out / 'explanations'}."
                )
            listed = find_images(path)
            overlays |= {image for image in listed if image in earlier}
            images = [image for image in listed if image not in overlays]
            if not images:
                held = "only overlays that explain wrote" if listed else "no images"
                raise DataError(f"{path} holds {held}. Give a folder of images, or image files.")
        for image in images:
            found.setdefault(os.path.abspath(image), image)  # noqa: PTH100 (links stay apart)
    return list(found.values()), len(overlays)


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


def image_stems(images: list[Path]) -> list[str]:
    """Return the ``<image name>`` of each file's results."""
    shortened = (os.fsencode(image.stem)[:_MAX_STEM_BYTES] for image in images)
    return distinct(stem.decode(errors="ignore") or "image" for stem in shortened)


def result_stem(image: str, method: str, target: int | None) -> str:
    """Return a result's file name without its suffix. Only one of several targets is named."""
    if os.name == "nt":
        method = method.replace(":", "-")
    return f"{image}.{method}" if target is None else f"{image}.{method}.{target}"
