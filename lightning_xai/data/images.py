"""Image and mask files, read as a viewer shows them."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError

from lightning_xai.core.errors import DataError

MAX_PIXELS = 500_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "JPEG2000")
# Pillow cannot read HEIC. It is listed so that such photos are refused by name, not passed over.
_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp"}
    | {".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"}
)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PILLOW_SETTINGS = threading.RLock()


class Frame(NamedTuple):
    """The full size of a file's stored pixels, and the EXIF orientation that shows them upright."""

    height: int
    width: int
    orientation: int = 1

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width that a viewer shows."""
        sideways = self.orientation in (5, 6, 7, 8)
        return (self.width, self.height) if sideways else (self.height, self.width)

    def upright(self, image: Image.Image) -> np.ndarray:
        """Turn stored pixels the way a viewer does."""
        turn = _TURNS.get(self.orientation)
        return np.array(image if turn is None else image.transpose(turn))


def is_clutter(name: str) -> bool:
    """Say whether a file or folder is hidden, or was left behind by an operating system."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image_name(name: str) -> bool:
    """Say whether a name ends in an image's extension, in either case."""
    return name[name.rfind(".") :].lower() in _SUFFIXES


def find_images(folder: str | Path) -> list[Path]:
    """Return the image files in and below a folder, sorted, leaving out hidden ones."""
    return list(_walk(Path(folder), frozenset()))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check the path.") from None
    for entry in entries:
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, above | {real})
        elif is_image_name(entry.name):
            yield folder / entry.name


def read_image(path: str | Path, min_side: int | None = None) -> np.ndarray:
    """Read an image upright, in sRGB, with anything transparent laid on white.

    Args:
        path: The file. Its content decides the format, whatever its extension.
        min_side: Allows a large image to be decoded smaller, which is much faster. The aspect
            ratio is kept, and the short side is not taken below this.

    Returns:
        (H, W, 3) uint8.

    Raises:
        DataError: The file is missing, damaged, not an image, or has over ``MAX_PIXELS`` pixels.
    """
    return decode_image(path, min_side)[0]


def decode_image(path: str | Path, min_side: int | None = None) -> tuple[np.ndarray, Frame]:
    """Return what :func:`read_image` does, and the full-size frame that annotations refer to."""
    with _opened(path) as file:
        width, height = file.size
        if min_side:
            file.draft(None, (min_side, min_side))
        file.load()
        frame = Frame(height, width, _orientation(file))
        image = _eight_bit(file)
        if min_side and (factor := min(image.size) // min_side) > 1:
            image = image.resize(
                (round(image.width / factor), round(image.height / factor)), Image.Resampling.BOX
            )
        return frame.upright(_srgb(image, file.info.get("icc_profile"))), frame


def stored_shape(path: str | Path) -> tuple[int, int]:
    """Return the height and width in a file's header."""
    with _opened(path) as file:
        return file.height, file.width


def read_levels(path: str | Path) -> np.ndarray:
    """Read an annotation's own numbers, upright, as (H, W): grey levels or palette indices."""
    with _opened(path) as file:
        file.load()
        return Frame(file.height, file.width, _orientation(file)).upright(
            file if len(file.getbands()) == 1 else file.getchannel(0)
        )


def read_mask(path: str | Path, soft: bool = False) -> np.ndarray:
    """Read a mask upright, as (H, W) booleans.

    The region is whatever is not black, or, in a file with transparent parts, whatever is opaque.
    JPEG and soft-edged masks are cut at half their highest level. ``soft`` asks for that cut in a
    mask with so few levels that they would otherwise be taken for labels.
    """
    with _opened(path) as file:
        file.load()
        frame = Frame(file.height, file.width, _orientation(file))
        lossy = file.format in ("JPEG", "MPO")
        if file.has_transparency_data:
            opaque = frame.upright(file.convert("RGBA").getchannel("A")) > 127
            if not opaque.all():
                return opaque
        if file.mode != "P" and len(file.getbands()) == 1:
            levels = frame.upright(file)
        else:
            levels = frame.upright(file.convert("RGB")).max(axis=2)
        if file.mode == "P" and np.ptp(indices := frame.upright(file)):
            # A palette need not show the background as black, nor the labels as anything else.
            return levels > 0 if levels.any() and not levels.all() else indices > 0
    return levels > levels.max() / 2 if soft else _region(levels, lossy, path)


def _region(levels: np.ndarray, lossy: bool, path: str | Path) -> np.ndarray:
    values = np.unique(levels)
    peak = values[-1]
    if lossy and 0 < peak < 32:
        raise DataError(
            f"The mask {path} is a JPEG whose highest level is {peak}, which compression has "
            "blurred. Save it as a PNG, or with the levels 0 and 255."
        )
    if lossy or (len(values) > 8 and (peak > 127 or levels.dtype.kind == "f")):
        return levels > peak / 2
    if len(values) > 1 and values[0] > 0:
        raise DataError(
            f"The mask {path} has the levels {values[:8].tolist()} and no 0, so its background "
            "is unknown. Save it with the background black."
        )
    return levels > 0


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    """Open a file under this module's limits, and turn any failure to decode into a DataError."""
    with _PILLOW_SETTINGS, warnings.catch_warnings():
        # Pillow warns of damaged metadata, which viewers ignore. Damaged pixels raise.
        warnings.simplefilter("ignore", UserWarning)
        settings = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
        try:
            with Image.open(path, formats=_FORMATS) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise DataError(
                        f"{path} is {file.width} × {file.height} pixels, above the limit of "
                        f"{MAX_PIXELS // 10**6} megapixels. Shrink it or cut it into tiles."
                    )
                yield file
        except DataError:
            raise
        except UnidentifiedImageError:
            raise DataError(
                f"{path} is damaged, or is not an image in a known format "
                f"({', '.join(_FORMATS)}). Convert, replace or remove it."
            ) from None
        except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DataError(f"Cannot read {path}: {cause}. Replace or remove it.") from None
        finally:
            Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = settings


def _orientation(file: Image.Image) -> int:
    """Return the turn still to be made after loading: Pillow turns a TIFF by itself."""
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError):
        return 1


def _eight_bit(image: Image.Image) -> Image.Image:
    """Return the image as L, LA, RGB, RGBA or CMYK."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
        # Values beyond the usual range of their type have no agreed white, so they set it.
        low = min(float(values.min()), 0)
        high = max(float(values.max()), 1 if image.mode == "F" else 65535)
        return Image.fromarray(np.rint((values - low) * (255 / (high - low))).astype(np.uint8))
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        return image.convert("LA" if grey else "RGBA")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if grey else "RGB")


def _srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    alpha = None
    if image.mode.endswith("A"):
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    if profile and (transform := _profile_transform(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


@lru_cache(maxsize=32)
def _profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the conversion to sRGB. Like a viewer, ignore a profile that does not fit."""
    try:
        return ImageCms.buildTransform(
            ImageCms.getOpenProfile(io.BytesIO(profile)),
            ImageCms.createProfile("sRGB"),
            mode,
            "RGB",
        )
    except ImageCms.PyCMSError:
        return None
