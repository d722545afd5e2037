"""Image files and arrays, read as a viewer shows them."""

import io
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from lightning_xai.core.errors import DataError, check_choice, check_int
from lightning_xai.data.bit_depth import Extent, Scaling, Scan, Window, check_scale, scaling_for
from lightning_xai.data.channels import (
    Bands,
    as_bytes,
    as_floats,
    channels_last,
    with_channels,
    with_pillow,
)
from lightning_xai.data.image_files import open_image, orientation_of
from lightning_xai.data.scan_files import bands_of, open_pixels

#: The error that arithmetic in float32 may leave in a pixel.
_ROUNDING = 1e-4
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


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

    def upright_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Do so for (H, W, C) pixels."""
        return with_pillow(pixels, self.upright) if self.orientation in _TURNS else pixels


class Thumbnail(NamedTuple):
    """A small picture of an image's stored colours, by which its copies are told.

    Attributes:
        pixels: Upright uint8, with the aspect ratio given up. A picture is RGB.
        frame: Of the whole image.
        bands: Those that it stores.
        step: The step to which JPEG has rounded its coarse detail, or 0 for a lossless format.
        extent: Of its values, if it is a scan.
    """

    pixels: np.ndarray
    frame: Frame
    bands: Bands
    step: float = 0.0
    extent: Extent | None = None


class ColourProfiles:
    """The conversions to sRGB that a reader of many files has built. Each takes milliseconds."""

    def __init__(self) -> None:
        self.transform = lru_cache(maxsize=32)(_profile_transform)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A worker process builds its own.


def read_image(
    path: str | Path,
    min_side: int | None = None,
    *,
    channels: int | None = None,
    dtype: DTypeLike = np.uint8,
    bit_depth: int | None = None,
    window: Window | None = None,
) -> np.ndarray:
    """Read an image upright, in sRGB, with anything transparent laid on white.

    A scan is scaled as a dataset of its own would be. To read several by one rule, give
    ``bit_depth`` or ``window``, or use :func:`preprocess`.

    Args:
        path: The file. Its content decides the format, whatever its extension.
        min_side: Allows a large image to be decoded smaller, which is much faster. The aspect
            ratio is kept, and the short side is not taken below this.
        channels: How many to return. By default 3, or all the bands of a multi-band file.
        dtype: ``uint8`` for levels from 0 to 255, or ``float32`` for values from 0 to 1. Only
            the second keeps all the levels of a scan.
        bit_depth: The bits in use in a 16-bit file. By default the least that hold its values.
        window: The values of black and of white in a scan. It replaces a DICOM file's own.

    Returns:
        (H, W, channels) pixels.

    Raises:
        DataError: The file is missing, damaged, not an image, or has over ``MAX_PIXELS`` pixels.
    """
    check_choice("dtype", np.dtype(dtype).name, ("uint8", "float32"))
    if channels is not None:
        check_int("channels", channels)
    window, scaling = check_scale(bit_depth, window), None
    if bit_depth or window:
        scaling = scaling_for([read_extent(path)], bit_depth=bit_depth, window=window)
    pixels, _ = decode_image(path, min_side, scaling, None, channels)
    return as_bytes(pixels) if np.dtype(dtype) == np.uint8 else as_floats(pixels)


def decode_image(
    path: str | Path,
    min_side: int | None,
    scaling: Scaling | None,
    profiles: ColourProfiles | None,
    channels: int | None = None,
) -> tuple[np.ndarray, Frame]:
    """Return a file's pixels, as floats for a scan, and the frame that annotations refer to."""
    scaling = scaling or Scaling()
    with open_pixels(path, channels) as source:
        bands = source.bands if isinstance(source, Scan) else bands_of(source)
        bands.require(channels := channels or bands.channels, path)
        if isinstance(source, Scan):
            frame = Frame(source.values.shape[0], source.values.shape[1], source.orientation)
            if not (scaling.per_file and channels in (1, 3)):
                pixels = _scan_pixels(source, scaling, channels, min_side, profiles)
                return with_channels(frame.upright_pixels(pixels), channels, path), frame
            image, profile = _picture(source.eight_bit(scaling)), source.profile
        else:
            width, height = source.size
            if min_side:
                source.draft(None, (min_side, min_side))
            source.load()
            image, profile = _plain_mode(source), source.info.get("icc_profile")
            frame = Frame(height, width, orientation_of(source))
        if (size := _reduced(image.size, min_side)) != image.size:
            image = image.resize(size, Image.Resampling.BOX)
        pixels = frame.upright(_srgb(image, profile, profiles))
        return with_channels(pixels, channels, path), frame


def as_pixels(
    image: Any, name: str = "The image", channels: int | None = None, any_floats: bool = False
) -> np.ndarray:
    """Return a PIL image, an array or a tensor as (H, W, C), for :func:`array_pixels`.

    The result is uint8 or float32 if it is pixels. In any other type, it is a scan's values.

    Args:
        image: With its channels first or last. An array or a tensor holds uint8, floats in
            [0, 1], or a scan's whole numbers.
        name: For messages.
        channels: The model's, if they are known.
        any_floats: Take floats for a scan's values too, as those of a PIL image always are.
    """
    if isinstance(image, Image.Image):
        image, any_floats = ImageOps.exif_transpose(image), True
        if image.mode.startswith(("I", "F")) or len(image.getbands()) == channels in (2, 4):
            image = np.atleast_3d(np.array(image))
        else:
            return np.array(_srgb(_plain_mode(image), image.info.get("icc_profile")))
    else:
        image = channels_last(as_array(image, name), name, channels, isinstance(image, Tensor))
    kind, size = image.dtype.kind, image.dtype.itemsize
    if kind == "f" and any_floats:
        return image.astype(np.float64, order="C")
    if kind in "fb":
        return _checked_floats(image, name)
    if kind not in "iu" or size > 4:
        raise DataError(
            f"{name} holds {image.dtype}, so its white is not known. Give uint8, a scan's own "
            "type such as uint16, or floats in [0, 1]."
        )
    return image.copy()


def array_pixels(
    values: np.ndarray, name: str, scaling: Scaling | None = None, channels: int | None = None
) -> np.ndarray:
    """Return the pixels of an (H, W) or (H, W, C) image in memory, as a file's are decoded."""
    scan = scan_of_array(values, name)
    scan.bands.require(channels := channels or scan.bands.channels, name)
    pixels = _scan_pixels(scan, scaling or Scaling(), channels) if scan.extent else scan.values
    return with_channels(pixels, channels, name)


def scan_of_array(values: np.ndarray, name: str) -> Scan:
    """Describe an image in memory. It has an extent, unless it is uint8 or float32 pixels."""
    values = np.atleast_3d(values)
    if values.dtype != np.float32:
        return Scan.of(values)
    _require_unit_range(values, name)
    return Scan(values, None, values.shape[2] if values.shape[2] in (1, 3) else 0)


def read_thumbnail(
    source: str | Path | np.ndarray, side: int, scaling: Scaling | None = None
) -> Thumbnail:
    """Shrink a file, or (H, W, C) values, so that neither side is above ``side``.

    A colour profile is not applied, since most programs that save a copy keep the stored colours.
    """
    if isinstance(source, np.ndarray):
        return _scan_thumbnail(scan_of_array(source, "An image in memory"), side, scaling)
    with open_pixels(source, 3) as file:
        if isinstance(file, Scan):
            return _scan_thumbnail(file, side, scaling)
        width, height = file.size
        drafted = file.draft(None, (side, side))
        file.load()
        frame = Frame(height, width, orientation_of(file))
        small = _srgb(_shrunk(_plain_mode(file), side, drafted[1] if drafted else None), None)
        table = next(iter(getattr(file, "quantization", {}).values()), None)
        step = float(np.reshape(table, (8, 8))[:3, :3].mean()) if table else 0.0
        # These formats do not say how much they have lost. It is about that of a JPEG of this step.
        step = 12.0 if file.format in ("WEBP", "AVIF", "GIF", "JPEG2000") else step
        return Thumbnail(frame.upright(small), frame, bands_of(file), step)


def read_extent(path: str | Path) -> Extent | None:
    """Return the range of a scan's values. Of an 8-bit picture, only the header is read."""
    with open_pixels(path, 3) as file:
        return file.extent if isinstance(file, Scan) else None


def stored_shape(path: str | Path) -> tuple[int, int]:
    """Return the height and width in a file's header."""
    with open_image(path) as file:
        return file.height, file.width


def as_array(value: Any, name: str) -> np.ndarray:
    """Return the values of a PIL image, an array or a tensor."""
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    if not isinstance(value, np.ndarray | Image.Image):
        raise DataError(
            f"{name} is a {type(value).__name__}. Give a PIL image, an array or a tensor."
        )
    return np.asarray(value)


def _checked_floats(values: np.ndarray, name: str) -> np.ndarray:
    """Return floats as pixels: uint8 if they came from that type, and otherwise float32."""
    _require_unit_range(values, name)
    pixels = values.astype(np.float32, order="C").clip(0, 1)
    rounded = as_bytes(pixels)
    return rounded if np.abs(pixels * 255 - rounded).max() < _ROUNDING else pixels


def _require_unit_range(values: np.ndarray, name: str) -> None:
    low, high = float(values.min()), float(values.max())
    if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise DataError(
            f"{name} has values from {low:.3g} to {high:.3g}, and floats must lie in [0, 1]. The "
            "model normalises its images itself: take Normalize out of the transform, and give "
            "its mean and std to load_classifier. Divide values that reach 255 by 255, and clamp "
            "any that resizing has pushed outside."
        )


def _scan_pixels(
    scan: Scan,
    scaling: Scaling,
    channels: int,
    min_side: int | None = None,
    profiles: ColourProfiles | None = None,
) -> np.ndarray:
    """Return a scan as grey or RGB if one or three channels are wanted, and else all its bands."""
    as_picture = channels in (1, 3)
    parts: Iterable[np.ndarray] = scan.strips(scaling, as_picture)
    if as_picture and scan.profile and scan.colours == 3:
        transform = (profiles.transform if profiles else _profile_transform)(scan.profile, "RGB")
        parts = (_with_profile(part, transform) for part in parts) if transform else parts
    if as_picture and scan.has_alpha:
        parts = (1 - (1 - part[..., :-1]) * part[..., -1:] for part in map(as_floats, parts))
    full = scan.values.shape[1], scan.values.shape[0]
    width, height = _reduced(full, min_side)
    if (width, height) == full:
        return np.concatenate(list(parts))
    narrow = np.concatenate([_averaged(part, width, len(part)) for part in parts])
    return _averaged(narrow, width, height)


def _with_profile(pixels: np.ndarray, transform: ImageCms.ImageCmsTransform) -> np.ndarray:
    """Move colours as far as a profile moves their nearest 8-bit ones, which are all it takes."""
    pixels = as_floats(pixels).copy()
    rounded = as_bytes(pixels[..., :3])
    moved = np.asarray(transform.apply(Image.fromarray(rounded)))
    pixels[..., :3] += as_floats(moved) - as_floats(rounded)
    return pixels.clip(0, 1)


def _averaged(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    return with_pillow(pixels, lambda part: part.resize((width, height), Image.Resampling.BOX))


def _reduced(size: tuple[int, int], min_side: int | None) -> tuple[int, int]:
    """Divide a size by the largest whole number that leaves the short side at ``min_side``."""
    factor = max(1, min(size) // min_side) if min_side else 1
    return round(size[0] / factor), round(size[1] / factor)


def _scan_thumbnail(scan: Scan, side: int, scaling: Scaling | None) -> Thumbnail:
    pixels = scan.eight_bit(scaling or Scaling())
    frame = Frame(pixels.shape[0], pixels.shape[1], scan.orientation)
    if scan.colours:
        small = frame.upright(_srgb(_shrunk(_picture(pixels), side), None))
    else:
        small = with_pillow(pixels, lambda band: frame.upright(_shrunk(band, side)))
    return Thumbnail(small, frame, scan.bands, 0.0, scan.extent)


def _picture(pixels: np.ndarray) -> Image.Image:
    """Return uint8 pixels as L, LA, RGB or RGBA."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _plain_mode(image: Image.Image) -> Image.Image:
    grey = image.mode in ("1", "L", "LA")
    if image.has_transparency_data:
        return image.convert("LA" if grey else "RGBA")
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if grey else "RGB")


def _shrunk(
    image: Image.Image, side: int, box: tuple[float, float, float, float] | None = None
) -> Image.Image:
    size = min(image.width, side), min(image.height, side)
    return image.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=4)


def _srgb(
    image: Image.Image, profile: bytes | None, profiles: ColourProfiles | None = None
) -> Image.Image:
    alpha, build = None, profiles.transform if profiles else _profile_transform
    if image.mode.endswith("A"):
        alpha, image = image.getchannel("A"), image.convert(image.mode[:-1])
    if profile and (transform := build(profile, image.mode)):
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return image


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
