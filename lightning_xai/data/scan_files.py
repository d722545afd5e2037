"""Opening a file with the library that keeps all its levels and bands.

Pillow reads ordinary pictures. It keeps only 8 bits of a colour, and at most four bands.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import TiffImagePlugin as Tags
from PIL.ImageFile import ImageFile

from lightning_xai.core.errors import DataError
from lightning_xai.data.bit_depth import Scan, strips
from lightning_xai.data.channels import Bands, channels_last
from lightning_xai.data.dicom import read_dicom
from lightning_xai.data.image_files import (
    DICOM_SUFFIXES,
    UnidentifiedError,
    UnknownFormatError,
    marked_format,
    open_image,
    orientation_of,
    reading,
    within_limits,
)

# TIFF's codes for the meaning of its first samples, and of an extra one.
_GREY, _RGB, _ALPHA = (0, 1), 2, (1, 2)
_WHITE_IS_ZERO = 0
_ORIENTATION = 274
# A codestream's SOC and SIZ markers, the place of its depth after them, and how far they may lie.
_JPEG2000_START, _JPEG2000_DEPTH, _JPEG2000_HEADER = b"\xff\x4f\xff\x51", 38, 1 << 20


@contextmanager
def open_pixels(path: str | Path, channels: int | None) -> Iterator[ImageFile | Scan]:
    """Yield an 8-bit picture as Pillow's file, not yet loaded, and any other image as a scan.

    Args:
        path: The file.
        channels: How many are wanted, if that is known. A picture of that many bands, such as
            RGBA for four, is a scan that has them as they are stored.
    """
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open_image(path))
        except UnidentifiedError:
            # An old DICOM file has no mark, so only its name tells.
            is_named = str(path).lower().endswith(DICOM_SUFFIXES)
            kind = marked_format(path) or ("DICOM" if is_named else None)
            if kind is None:
                raise
        else:
            if not (file.format == "TIFF" and marked_format(path) == "DICOM"):
                yield _scan_in(file, path, channels) or file
                return
            kind = "DICOM"
        with reading(path):
            yield {"DICOM": read_dicom, "NumPy": _read_numpy, "TIFF": _read_tiff}[kind](path)


def bands_of(file: ImageFile) -> Bands:
    """Return the bands of a picture, with those that Pillow leaves out."""
    tags = getattr(file, "tag_v2", {})
    return Bands(tags.get(Tags.SAMPLESPERPIXEL) or len(file.getbands()), True)


def _scan_in(file: ImageFile, path: str | Path, channels: int | None) -> Scan | None:
    if file.format == "TIFF" and _is_beyond_pillow(file, path):
        return _read_tiff(path)
    bands = bands_of(file)
    if file.mode.startswith(("I", "F")):
        file.load()
        values = np.empty((file.height, file.width), np.asarray(file.crop((0, 0, 1, 1))).dtype)
        for rows in strips(file.height, file.width):
            values[rows] = file.crop((0, rows.start, file.width, rows.stop))
        meaning = getattr(file, "tag_v2", {}).get(Tags.PHOTOMETRIC_INTERPRETATION)
        return Scan.of(values[..., None], inverted=meaning == _WHITE_IS_ZERO, **_facts(file))
    if file.mode in ("RGB", "RGBA") and _has_16_bits(file, path):
        # Pillow keeps only the high byte of 16-bit colour, but it finds damage and reads the EXIF.
        file.load()
        values = _deep_colours(path)[..., [2, 1, 0, 3][: bands.number]]
        return Scan.of(values, 3, file.mode == "RGBA", **_facts(file))
    if (channels or bands.channels) == bands.number not in (1, 3):
        if len(file.getbands()) < bands.number:
            return _read_tiff(path)
        file.load()
        return Scan.of(np.asarray(file), **_facts(file))
    return None


def _has_16_bits(file: ImageFile, path: str | Path) -> bool:
    """Say whether a colour file stores them, which Pillow's mode does not tell."""
    settings = str([tile.args for tile in file.tile])
    if file.format == "JPEG2000":
        with Path(path).open("rb") as stream:
            header = stream.read(_JPEG2000_HEADER).partition(_JPEG2000_START)[2]
        return header[_JPEG2000_DEPTH:].startswith(bytes([16 - 1]))
    if file.format == "PPM":
        return "65535" in settings
    return file.format in ("PNG", "TIFF") and ";16" in settings


def _facts(file: ImageFile) -> dict[str, Any]:
    return {"orientation": orientation_of(file), "profile": file.info.get("icc_profile")}


def _deep_colours(path: str | Path) -> np.ndarray:
    try:
        colours = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise (MemoryError if error.code == cv2.Error.StsNoMem else ValueError)(error.err) from None
    if colours is None or colours.ndim != 3:
        raise ValueError("its 16-bit colours cannot be decoded")
    return colours


def _is_beyond_pillow(file: Any, path: str | Path) -> bool:
    """Say whether Pillow, which has opened a TIFF, would read only a part of it or misread it."""
    tags, samples = file.tag_v2, bands_of(file).number
    if file.is_animated:
        with _tiff_series(path) as series:
            if _full_pages(series) > 1:
                return True
    if samples == 1:
        return False
    meaning = tags.get(Tags.PHOTOMETRIC_INTERPRETATION)
    if meaning in _GREY:
        return file.mode != "LA"
    is_deep = np.max(tags.get(Tags.BITSPERSAMPLE, 8)) > 8
    return meaning == _RGB and is_deep and (samples > 4 or tags.get(Tags.PLANAR_CONFIGURATION) == 2)


@contextmanager
def _tiff_series(path: str | Path) -> Iterator[Any]:
    import tifffile  # Few files need it.

    try:
        with tifffile.TiffFile(path) as file:
            yield file.series[0]
    except (DataError, MemoryError):
        raise
    # Its parsers and codecs share no narrower class of error.
    except Exception as error:
        if "imagecodecs" in str(error):
            raise UnknownFormatError(
                f"{path} is a TIFF whose compression needs another library. Run: pip install "
                "imagecodecs"
            ) from None
        raise ValueError(f"it is a damaged TIFF ({error})") from None


def _full_pages(series: Any) -> int:
    """Count the pages of a series' file that have its size, and are no preview or mask."""
    pages = (page.keyframe for page in series.parent.pages)
    return sum(page.shape == series.keyframe.shape and not page.is_mask for page in pages)


def _read_tiff(path: str | Path) -> Scan:
    with _tiff_series(path) as series:
        page, axes = series.keyframe, series.axes
        if "I" in axes or _full_pages(series) > len(series.pages):
            raise UnknownFormatError(
                f"{path} has {_full_pages(series):,} pages of one size, and does not say whether "
                "they are slices or bands. Save each slice as a file of its own. Save bands with "
                "tifffile.imwrite(path, bands, metadata={'axes': 'CYX'})."
            )
        if len(axes) > 3 or not set(axes) <= set("YXSCQ"):
            raise UnknownFormatError(
                f"{path} is a volume or a series, of the shape {series.shape} and the axes "
                f"{series.axes}. Save each slice as a file of its own, or move it away."
            )
        if page.photometric not in (*_GREY, _RGB):
            raise UnknownFormatError(
                f"{path} is a TIFF in a colour space that cannot be read. Save it as RGB."
            )
        with within_limits(path, page.imagelength, page.imagewidth):
            values = series.asarray()
        if named := set(axes) & set("SC"):
            values = np.moveaxis(values, axes.index(named.pop()), 2)
        else:
            values = channels_last(values, path)
        alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHA
        colours = 3 if page.photometric == _RGB else int(alpha)
        turn = int(page.tags.valueof(_ORIENTATION, 1))
        facts = {"orientation": turn, "inverted": page.photometric == _WHITE_IS_ZERO}
        return Scan.of(values, colours, alpha, profile=page.iccprofile, **facts)


def _read_numpy(path: str | Path) -> Scan:
    stored = channels_last(np.load(path, mmap_mode="r", allow_pickle=False), path)
    with within_limits(path, *stored.shape[:2]):
        return Scan.of(np.array(stored, order="C"))
