"""Finding image files, and opening them within limits."""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from lightning_xai.core.errors import DataError, InputError

MAX_PIXELS = 500_000_000

_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "AVIF", "JPEG2000")
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_READABLE = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".gif", ".bmp"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", *DICOM_SUFFIXES}
)
#: Images that cannot be read. They are listed so that they are refused by name, not passed over.
_UNREADABLE = {
    suffix: name
    for name, suffixes in {
        "HEIC": ".heic .heif",
        "JPEG XL": ".jxl",
        "OpenEXR": ".exr",
        "FITS": ".fits",
        "Photoshop": ".psd",
        "volume": ".nii .nii.gz .nrrd .mha .mhd",
        "microscope": ".svs .ndpi .mrxs .czi .nd2 .lif",
        "raw camera": ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2",
    }.items()
    for suffix in suffixes.split()
}
_SUFFIXES = (*sorted(_READABLE), *_UNREADABLE)
#: A folder with these files is one of our runs, whose pictures are figures.
_RUN_FILES = frozenset({"config.yaml", "start.json"})
#: The first file of an audit's folder, whose pictures are crops.
AUDIT_START = "audit-start.json"
#: Where some formats have their marks. DICOM comes first, since it may begin as a TIFF does.
_MARKS = {
    "DICOM": (128, (b"DICM",)),
    "NumPy": (0, (b"\x93NUMPY",)),
    "TIFF": (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
}
#: Threads take turns with images of more pixels than this, which bounds their memory.
_LARGE_PIXELS = 50_000_000
_LARGE_TURN = threading.RLock()
_LOGGERS = tuple(map(logging.getLogger, ("PIL.TiffImagePlugin", "tifffile", "pydicom")))


class UnknownFormatError(DataError):
    """A file is an image of a kind that is not read."""


class UnidentifiedError(DataError):
    """Pillow does not know a file's format."""


class TooLargeError(DataError):
    """An image does not fit in the memory that is free at the moment."""


def is_clutter(name: str) -> bool:
    """Say whether a file or folder is hidden, or was left behind by an operating system."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image_name(name: str) -> bool:
    """Say whether a name ends in an image's extension, in either case."""
    return name.lower().endswith(_SUFFIXES)


def is_readable_name(name: str) -> bool:
    """Say whether a name ends in the extension of a format that can be read."""
    return Path(name).suffix.lower() in _READABLE


def find_images(folder: str | Path) -> list[Path]:
    """Return the image files in and below a folder, sorted, leaving out hidden ones and runs."""
    return list(_walk(Path(folder), frozenset()))


def dataset_images(folder: str | Path) -> list[Path]:
    """As :func:`find_images`, but without the overlays that ``explain`` has written there."""
    paths = find_images(folder)
    indexed = {one for one in {path.parent for path in paths} if (one / "index.jsonl").is_file()}

    def is_overlay(path: Path) -> bool:
        # Its name has the method after the image's, and its raw map lies beside it.
        raw = path.with_name(f"{path.stem.removesuffix('.depths')}.npy")
        return path.suffix == ".png" and "." in path.stem and raw.is_file()

    return [path for path in paths if path.parent not in indexed or not is_overlay(path)]


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}. Check the path.") from None
    if (names := {entry.name for entry in entries}) >= _RUN_FILES or AUDIT_START in names:
        return
    for entry in entries:
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, above | {real})
        elif is_image_name(entry.name) or _is_unnamed_dicom(folder / entry.name):
            yield folder / entry.name


def marked_format(path: str | Path) -> str | None:
    """Return ``DICOM``, ``NumPy`` or ``TIFF`` if a file begins as one of those does."""
    try:
        with Path(path).open("rb") as stream:
            start = stream.read(132)
    except (OSError, ValueError):  # Whoever reads it says why that fails.
        return None
    return next((name for name, (at, marks) in _MARKS.items() if start.startswith(marks, at)), None)


@contextmanager
def open_image(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """Open a file with Pillow, under this module's limits and with its errors."""
    with (
        reading(path),
        Image.open(path, formats=_FORMATS) as file,
        within_limits(path, file.height, file.width),
    ):
        yield file


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Turn any failure to decode a file into a DataError."""
    with _READER_SETTINGS:
        try:
            yield
        except InputError:
            raise
        except UnidentifiedImageError:
            raise _unidentified(Path(path)) from None
        except MemoryError:
            raise TooLargeError(
                f"{path} is too large for the memory that is free. Shrink it or cut it into tiles."
            ) from None
        except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
            raise unreadable(path, error) from None


def within_limits(path: str | Path, height: int, width: int) -> AbstractContextManager[object]:
    """Refuse an image of too many pixels, and let threads take turns with large ones."""
    if height * width > MAX_PIXELS:
        raise DataError(
            f"{path} is {width} × {height} pixels, above the limit of {MAX_PIXELS // 10**6} "
            "megapixels. Shrink it or cut it into tiles."
        )
    return _LARGE_TURN if height * width > _LARGE_PIXELS else nullcontext()


def orientation_of(file: Image.Image) -> int:
    """Return the turn still to be made after loading: Pillow turns a TIFF by itself."""
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError):
        return 1


def unreadable(path: str | Path, error: Exception) -> DataError:
    """Return the error for a file that cannot be read."""
    cause = getattr(error, "strerror", None) or error
    return DataError(f"Cannot read {path}: {cause}. Replace or remove it.")


def _unidentified(path: Path) -> DataError:
    kinds = (kind for suffix, kind in _UNREADABLE.items() if path.name.lower().endswith(suffix))
    if kind := next(kinds, None):
        return UnknownFormatError(
            f"{path} is a {kind} file, which cannot be read. Convert such files to PNG or TIFF, "
            "which keep 16 bits, or move them away."
        )
    if (kind := marked_format(path)) in ("DICOM", "NumPy"):
        return UnidentifiedError(
            f"{path} is a {kind} file, which is read as an image but not as a mask. Save it as a "
            "PNG."
        )
    return UnidentifiedError(
        f"{path} is damaged, or is not an image in a known format ({', '.join(_FORMATS)}, DICOM). "
        "Convert, replace or remove it."
    )


def _is_unnamed_dicom(path: Path) -> bool:
    """Scanners name their files IM000001, or by an id that ends in a number."""
    unnamed = not path.suffix or path.suffix[1:].isdigit()
    if not unnamed or path.name.upper() == "DICOMDIR":
        return False
    return path.is_file() and marked_format(path) == "DICOM"


class _ReaderSettings:
    """The libraries' global settings, which are ours for as long as any thread is reading."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._readers += 1
            if self._readers == 1:
                self._undo.enter_context(warnings.catch_warnings())
                # They warn of damaged metadata, which viewers ignore, and which can name a
                # patient. Damaged pixels raise.
                warnings.simplefilter("ignore", UserWarning)
                for owner, name, value in (
                    (Image, "MAX_IMAGE_PIXELS", None),
                    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
                    *((logger, "disabled", True) for logger in _LOGGERS),
                ):
                    self._undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                self._undo.close()


_READER_SETTINGS = _ReaderSettings()
