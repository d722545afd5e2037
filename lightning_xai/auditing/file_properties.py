"""What is known of each image without a model: its size, its header and its mean colour."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from lightning_xai.auditing.images import AuditImages
from lightning_xai.core import DataError
from lightning_xai.data.catalogue import Catalogue
from lightning_xai.data.hashing import hash_array
from lightning_xai.data.image_files import marked_format, open_image
from lightning_xai.results.run import printable

# The sum of the JPEG standard's example table for brightness, which libjpeg scales by the quality.
_STANDARD_TABLE = 3_688
_LONGEST_TEXT = 60
_MODES = {"1": "black and white", "L": "grey", "LA": "grey with alpha", "P": "palette colours"}


class Header(NamedTuple):
    """What a file says of itself. ``None`` and NaN stand for what does not apply."""

    format: str | None = None
    mode: str | None = None
    size: float = np.nan
    quality: float = np.nan
    table: str | None = None
    camera: str | None = None
    software: str | None = None


@dataclass(frozen=True, eq=False)
class Measure:
    """One way to tell images apart.

    Attributes:
        name: The property that it belongs to.
        values: (N,) floats for a quantity, or else objects that name each image's category. NaN
            and ``None`` mark the images to which it does not apply.
        phrase: Says of an image that it passes a rule, such as "at most 3" or "PNG or GIF".
        follows_content: Whether it differs between classes by their nature, as colour and
            proportions do.
        digits: How a quantity is written.
        noun: The images to which it applies.
    """

    name: str
    values: np.ndarray
    phrase: Callable[[str], str]
    follows_content: bool = False
    digits: str = ",.0f"
    noun: str = "image"


def read_header(path: Path) -> Header:
    """Read a file's header, and none of its pixels."""
    size = np.nan
    try:
        with suppress(OSError):  # Opening it says why.
            size = path.stat().st_size
        with open_image(path) as file:
            # Asking a PNG for its EXIF would decode it, in case that follows the pixels.
            has_exif = file.format != "PNG" or "exif" in file.info
            tags, tables = _tags(file) if has_exif else {}, getattr(file, "quantization", None)
            kind = "JPEG" if file.format == "MPO" else file.format
            header = Header(kind, _MODES.get(file.mode, file.mode), size)
            software = tags.get(ExifTags.Base.Software) or file.info.get("Software")
    except DataError:
        return Header(marked_format(path), size=size)
    camera = _text(tags.get(ExifTags.Base.Make), tags.get(ExifTags.Base.Model))
    header = header._replace(camera=camera, software=_text(software))
    if not tables:
        return header
    # Only that for brightness, since a grey file has no other.
    table = list(tables[min(tables)])
    quality, mark = jpeg_quality(table), zlib.crc32(repr(table).encode())
    return header._replace(quality=quality, table=f"{mark:08x} (quality about {quality})")


def jpeg_quality(table: Sequence[int]) -> int:
    """Return the setting at which libjpeg's table for brightness is as coarse as this one.

    Example:
        >>> jpeg_quality([1] * 64), jpeg_quality([58] * 64)
        (99, 50)
    """
    percent = 100 * sum(table) / _STANDARD_TABLE
    return round(100 - percent / 2 if percent <= 100 else 5000 / percent)


def _tags(file: Image.Image) -> dict[int, Any]:
    wanted = ExifTags.Base.Make, ExifTags.Base.Model, ExifTags.Base.Software
    try:
        exif = file.getexif()
        return {tag: exif.get(tag) for tag in wanted}
    except (SyntaxError, ValueError, TypeError, OSError):  # Viewers ignore damaged metadata.
        return {}


def _text(*parts: object) -> str:
    words = " ".join(str(part) for part in parts if part).replace("\0", " ").split()
    return repr(printable(" ".join(words)[:_LONGEST_TEXT])) if words else "none"


def measure_images(images: AuditImages, catalogue: Catalogue, rows: np.ndarray) -> list[Measure]:
    """Return every measure of the images, which are in these rows of the catalogue."""
    samples = (images.dataset.samples[at] for at in images.positions.tolist())
    headers = [read_header(s.image) if isinstance(s.image, Path) else Header() for s in samples]
    formats, modes, sizes, qualities, tables, cameras, software = (
        np.array(column, float if name in ("size", "quality") else object)
        for name, column in zip(Header._fields, zip(*headers, strict=True), strict=True)
    )
    height, width = images.shapes.T.astype(float)
    shapes = np.array([f"{w} × {h}" for h, w in images.shapes.tolist()], object)
    red, blue, brightness = _mean_colours(images, catalogue, rows).T
    colour = {"a mean brightness": brightness, "a mean of red less green": red}
    colour["a mean of blue less green"] = blue
    density = 8 * sizes / (width * height)
    return [
        Measure("size", shapes, "is {} pixels".format),
        Measure("size", width, "is {} pixels wide".format, True),
        Measure("size", height, "is {} pixels high".format, True),
        Measure("aspect ratio", width / height, "is {} times as wide as high".format, True, ".2f"),
        Measure("file size per pixel", density, "takes {} bits a pixel".format, True, ".2f"),
        Measure("format", formats, "is stored as {}".format),
        Measure("colour mode", modes, "is stored in {}".format),
        Measure("JPEG quality", qualities, "has a quality of {}".format, noun="JPEG image"),
        Measure("JPEG quality", tables, "has the quantisation table {}".format, noun="JPEG image"),
        Measure("camera", cameras, "has {} as the camera in its header".format),
        Measure("software", software, "has {} as the software in its header".format),
        *(
            Measure("mean colour", values, f"has {what} of {{}} (white is 255)".format, True)
            for what, values in colour.items()
        ),
    ]


def _mean_colours(images: AuditImages, catalogue: Catalogue, rows: np.ndarray) -> np.ndarray:
    """Return (N, 3) means of red less green, blue less green and brightness, from the hashes."""
    hashes = catalogue.images[rows]
    means = hashes["perceptual"][:, -3:].astype(float)
    # An image that is made on request has not been hashed by its pixels.
    for row in np.flatnonzero(~hashes["decoded"]).tolist():
        means[row] = hash_array(images.source(row))["perceptual"][-3:]
    return means * (2, 2, 8)
