"""Image and mask files, read as a viewer shows them."""

import io
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.ImageFile import ImageFile
from torch import Tensor

from lightning_xai.core.errors import DataError
from lightning_xai.data.bit_depth import Extent, Scaling, deep_values, extent_of
from lightning_xai.data.image_files import open_image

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


class Thumbnail(NamedTuple):
    """A small picture of an image's stored colours, by which its copies are told.

    Attributes:
        pixels: Upright, in RGB, with the aspect ratio given up.
        frame: Of the whole image.
        step: The step to which JPEG has rounded its coarse detail, or 0 for a lossless format.
        extent: Of its values, if they have more than 8 bits.
    """

    pixels: np.ndarray
    frame: Frame
    step: float = 0.0
    extent: Extent | None = None


class ColourProfiles:
    """The conversions to sRGB that a reader of many files has built. Each takes milliseconds."""

    def __init__(self) -> None:
        self.transform = lru_cache(maxsize=32)(_profile_transform)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A worker process builds its own.


def read_image(
    path: str | Path, min_side: int | None = None, scaling: Scaling | None = None
) -> np.ndarray:
    """Read an image upright, in sRGB, with anything transparent laid on white.

    Args:
        path: The file. Its content decides the format, whatever its extension.
        min_side: Allows a large image to be decoded smaller, which is much faster. The aspect
            ratio is kept, and the short side is not taken below this.
        scaling: Black and white for a file of more than 8 bits. By default the file is a dataset
            of its own, and has the least depth that holds its values.

    Returns:
        (H, W, 3) uint8.

    Raises:
        DataError: The file is missing, damaged, not an image, or has over ``MAX_PIXELS`` pixels.
    """
    return decode_image(path, min_side, scaling, None)[0]


def decode_image(
    path: str | Path, min_side: int | None, scaling: Scaling | None, profiles: ColourProfiles | None
) -> tuple[np.ndarray, Frame]:
    """Return what :func:`read_image` does, and the full-size frame that annotations refer to."""
    with open_image(path) as file:
        width, height = file.size
        if min_side:
            file.draft(None, (min_side, min_side))
        image, _ = _eight_bit(file, path, scaling)
        frame = Frame(height, width, _orientation(file))
        if min_side and (factor := min(image.size) // min_side) > 1:
            image = image.resize(
                (round(image.width / factor), round(image.height / factor)), Image.Resampling.BOX
            )
        return frame.upright(_srgb(image, file.info.get("icc_profile"), profiles)), frame


def as_pixels(image: Any, name: str = "The image") -> np.ndarray:
    """Return a PIL image, an array or a tensor as (H, W, 3) pixels from 0 to 255.

    They are uint8, unless rounding would lose detail. Then they are float32.

    Args:
        image: Grey or RGB, with its channels first or last, as uint8 or as floats in [0, 1].
        name: For messages.
    """
    if isinstance(image, Image.Image):
        image = ImageOps.exif_transpose(image)
        if not image.mode.startswith(("I", "F")):
            return np.array(_srgb(_plain_mode(image), image.info.get("icc_profile")))
    pixels = _as_array(image, name)
    first, last = (pixels.ndim == 3 and pixels.shape[axis] in (1, 3) for axis in (0, -1))
    if not pixels.size or not (first or last or pixels.ndim == 2):
        raise DataError(
            f"{name} has the shape {pixels.shape}. Give (H, W), or 1 or 3 channels first or last."
        )
    if first and (isinstance(image, Tensor) or not last):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        pixels = _scaled_floats(pixels, name)
    return np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)).copy()


def as_mask(mask: Any, name: str) -> np.ndarray:
    """Return a PIL image, an array or a tensor as (H, W) booleans, which are true inside."""
    if isinstance(mask, Image.Image):
        mask = ImageOps.exif_transpose(mask)
        mask = mask if len(mask.getbands()) == 1 else np.asarray(mask.convert("RGB")).max(axis=2)
    levels = _as_array(mask, f"The mask {name}")
    if levels.ndim == 3 and 1 in (levels.shape[0], levels.shape[2]):
        levels = levels[0] if levels.shape[0] == 1 else levels[..., 0]
    if levels.ndim != 2:
        raise DataError(f"The mask {name} has the shape {levels.shape}. Give (H, W) or (1, H, W).")
    return _region(levels, False, name)


def read_thumbnail(
    source: str | Path | np.ndarray, side: int, scaling: Scaling | None = None
) -> Thumbnail:
    """Shrink a file, or (H, W, 3) pixels, so that neither side is above ``side``.

    A colour profile is not applied, since most programs that save a copy keep the stored colours.
    """
    if isinstance(source, np.ndarray):
        image = Image.fromarray(source if source.dtype.kind != "f" else source.round().astype("u1"))
        return Thumbnail(np.array(_shrunk(image, side)), Frame(image.height, image.width))
    with open_image(source) as file:
        width, height = file.size
        drafted = file.draft(None, (side, side))
        image, extent = _eight_bit(file, source, scaling)
        frame = Frame(height, width, _orientation(file))
        small = _srgb(_shrunk(image, side, drafted[1] if drafted else None), None)
        table = next(iter(getattr(file, "quantization", {}).values()), None)
        step = float(np.reshape(table, (8, 8))[:3, :3].mean()) if table else 0.0
        # These formats do not say how much they have lost. It is about that of a JPEG of this step.
        step = 12.0 if file.format in ("WEBP", "AVIF", "GIF", "JPEG2000") else step
        return Thumbnail(frame.upright(small), frame, step, extent)


def read_extent(path: str | Path) -> Extent | None:
    """Return the range of a file's values. Of an 8-bit file, only the header is read."""
    with open_image(path) as file:
        values = deep_values(file, path)
        return None if values is None else extent_of(values)


def stored_shape(path: str | Path) -> tuple[int, int]:
    """Return the height and width in a file's header."""
    with open_image(path) as file:
        return file.height, file.width


def read_levels(path: str | Path) -> np.ndarray:
    """Read an annotation's own numbers, upright, as (H, W): grey levels or palette indices."""
    with open_image(path) as file:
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
    with open_image(path) as file:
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


def _as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    if not isinstance(value, np.ndarray | Image.Image):
        raise DataError(
            f"{name} is a {type(value).__name__}. Give a PIL image, an array or a tensor."
        )
    return np.asarray(value)


def _scaled_floats(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind not in "fb":
        raise DataError(
            f"{name} holds {values.dtype}, so its white is not known. Give uint8, or divide by "
            "the value of white to get floats in [0, 1]."
        )
    low, high = float(values.min()), float(values.max())
    if not -_ROUNDING <= low <= high <= 1 + _ROUNDING:
        raise DataError(
            f"{name} has values from {low:.3g} to {high:.3g}, and floats must lie in [0, 1]. The "
            "model normalises its images itself: take Normalize out of the transform, and give "
            "its mean and std to load_classifier. Divide values that reach 255 by 255, and clamp "
            "any that resizing has pushed outside."
        )
    pixels = values.astype(np.float32).clip(0, 1) * 255
    rounded = np.rint(pixels)
    return rounded.astype(np.uint8) if np.abs(pixels - rounded).max() < _ROUNDING else pixels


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


def _orientation(file: Image.Image) -> int:
    """Return the turn still to be made after loading: Pillow turns a TIFF by itself."""
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError):
        return 1


def _eight_bit(
    file: ImageFile, path: str | Path, scaling: Scaling | None
) -> tuple[Image.Image, Extent | None]:
    """Load a file as L, LA, RGB, RGBA or CMYK. Also return the extent of deeper values."""
    if (values := deep_values(file, path)) is not None:
        extent = extent_of(values)
        return Image.fromarray((scaling or Scaling()).eight_bit(values, extent)), extent
    file.load()
    return _plain_mode(file), None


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
