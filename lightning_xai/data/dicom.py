"""DICOM images, through the steps by which a viewer shows them (DICOM PS3.3, C.11).

Only the pixels and their description are read, so nothing about a patient leaves this module.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lightning_xai.core.errors import DataError
from lightning_xai.core.extras import import_extra
from lightning_xai.data.bit_depth import Extent, Scan, Window, extent_of
from lightning_xai.data.image_files import UnknownFormatError, within_limits

_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_DECODERS = "pip install pylibjpeg pylibjpeg-libjpeg pylibjpeg-openjpeg"


def read_dicom(path: str | Path) -> Scan:
    """Read a file of one frame. Grey values are in the modality's units, such as Hounsfield's."""
    pydicom = import_extra("pydicom", "dicom", f"The DICOM file {path}")
    try:
        file = pydicom.dcmread(path, force=True)
        _require_one_image(file, path)
        with within_limits(path, file.Rows, file.Columns):
            values = _decoded(pydicom, file, path)
            if file.PhotometricInterpretation in ("MONOCHROME1", "MONOCHROME2"):
                return _grey(pydicom, file, values)
            return _colour(pydicom, file, values)
    except (DataError, MemoryError):
        raise
    # pydicom's errors share no narrower class, and their texts can quote the header.
    except Exception as error:
        raise DataError(
            f"{path} is a DICOM file that is damaged or cut short: its pixels do not fit their "
            f"description ({type(error).__name__}). Export it again, or remove it."
        ) from None


def _require_one_image(file: Any, path: str | Path) -> None:
    if not any(name in file for name in _PIXEL_DATA):
        kind = file.file_meta.get("MediaStorageSOPClassUID")
        known = f" ({kind.name})" if kind and kind.keyword else ""
        raise UnknownFormatError(
            f"{path} is a DICOM file that holds no image{known}. Move it away."
        )
    if (frames := int(file.get("NumberOfFrames") or 1)) > 1:
        raise UnknownFormatError(
            f"{path} is a DICOM volume or video of {frames:,} frames, and a model here takes one "
            "image. Save each frame as a file of its own, or give frames as arrays: "
            "pydicom.pixels.pixel_array(path, index=0)."
        )


def _decoded(pydicom: Any, file: Any, path: str | Path) -> np.ndarray:
    """Return the stored values, without the bits beyond BitsStored, and with YBR as RGB."""
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit, is_little = file.original_encoding
        order = "Little" if is_little else "Big"
        name = f"{'Implicit' if is_implicit else 'Explicit'}VR{order}Endian"
        file.file_meta.TransferSyntaxUID = getattr(pydicom.uid, name)
    syntax = file.file_meta.TransferSyntaxUID
    try:
        pydicom.pixels.get_decoder(syntax)
    except NotImplementedError:
        raise UnknownFormatError(
            f"{path} is a DICOM file in an encoding that pydicom cannot decode ({syntax.name}). "
            "Export it without compression."
        ) from None
    try:
        values: np.ndarray = pydicom.pixels.pixel_array(file)
    except RuntimeError:
        if not syntax.is_compressed or syntax == pydicom.uid.RLELossless:
            raise
        raise UnknownFormatError(
            f"{path} is a DICOM file compressed as {syntax.name}, which no installed decoder can "
            f"read. Run: {_DECODERS}. If they are installed, the file is damaged."
        ) from None
    if values.shape[:2] != (file.Rows, file.Columns) or values.ndim > 2 + (
        file.SamplesPerPixel > 1
    ):
        raise ValueError("It holds frames that it does not declare.")
    return values


def _colour(pydicom: Any, file: Any, values: np.ndarray) -> Scan:
    """Return colours, which have no window, on the scale of their own bits."""
    bits = file.BitsStored
    if file.PhotometricInterpretation == "PALETTE COLOR":
        apply = partial(pydicom.pixels.apply_color_lut, ds=file)
        values, palette = apply(values)[..., :3], apply(np.arange(2**bits))
        # Some files declare entries of 8 bits, and fill 16.
        bits = 16 if palette.max() > 255 else file.RedPaletteColorLookupTableDescriptor[2]
    if values.shape[2:] != (3,):
        raise ValueError("It is neither grey nor RGB.")
    pixels = values.astype(np.uint8) if bits == 8 else (values / (2**bits - 1)).astype(np.float32)
    return Scan(pixels, None, 3)


def _grey(pydicom: Any, file: Any, stored: np.ndarray) -> Scan:
    is_float = stored.dtype.kind == "f"
    modality = _group(file, "PixelValueTransformationSequence")
    is_table = bool(modality.get("ModalityLUTSequence"))
    if is_table:
        # In the stored type, the distance from the table's first entry could overflow.
        rescale, stored = _tables_of(pydicom, file), stored.astype(np.int64)
        rescale.ModalityLUTSequence = modality.ModalityLUTSequence
    else:
        rescale = pydicom.Dataset()
        rescale.RescaleSlope = modality.get("RescaleSlope") or 1
        rescale.RescaleIntercept = modality.get("RescaleIntercept") or 0
    values = pydicom.pixels.apply_modality_lut(stored, rescale)[..., None]
    voi, window = _voi(pydicom, file)
    (low, high), has_depth = extent_of(values)[:2], False
    if not (is_float or is_table or window):
        bits, signed = file.BitsStored, file.PixelRepresentation
        least = -(2 ** (bits - 1)) if signed else 0
        ends = np.array([least, least + 2**bits - 1])
        possible = sorted(pydicom.pixels.apply_modality_lut(ends, rescale).tolist())
        if bits <= 8 and possible == [0, 2**bits - 1]:
            window = 0.0, 2.0**bits - 1  # An ordinary picture.
        elif bits < 16:
            # Files declare 16 bits whatever they use, but fewer only if that is their depth.
            (low, high), has_depth = possible, True
    if not is_float:
        low, high = float(math.floor(low)), float(math.ceil(high))
    inverted = file.PhotometricInterpretation == "MONOCHROME1"
    inverted |= file.get("PresentationLUTShape") == "INVERSE"
    extent = Extent(low, high, is_float, window)
    return Scan(values, extent, 1, voi=voi, inverted=inverted, has_depth=has_depth)


def _voi(
    pydicom: Any, file: Any
) -> tuple[Callable[[np.ndarray], np.ndarray] | None, Window | None]:
    """Return the file's first lookup table, or else its first window, and the values it spans."""
    stated = _group(file, "FrameVOILUTSequence")
    tables = stated.get("VOILUTSequence")
    if tables and tables[0].get("LUTDescriptor") and tables[0].get("LUTData") is not None:
        return _voi_table(pydicom, file, tables[0])
    centre, width = (_first(stated.get(name)) for name in ("WindowCenter", "WindowWidth"))
    if centre is None or width is None or width <= 0:
        return None, None
    function = str(stated.get("VOILUTFunction") or "LINEAR").upper()
    if function == "LINEAR" and width < 1:  # The standard forbids it, and it has one meaning.
        function = "LINEAR_EXACT"
    # pydicom spreads a window over the range of the stored values. That of one bit is 0 to 1.
    unit = pydicom.Dataset()
    unit.PhotometricInterpretation, unit.BitsStored, unit.PixelRepresentation = "MONOCHROME2", 1, 0
    unit.WindowCenter, unit.WindowWidth, unit.VOILUTFunction = centre, width, function

    def apply(values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # A sigmoid's exponent, far from its centre.
            return np.asarray(pydicom.pixels.apply_windowing(values, unit))

    # For the same ends, LINEAR states a width that is greater by one.
    top = centre + width / 2 - (1 if function == "LINEAR" and width > 1 else 0)
    return apply, (centre - width / 2, top)


def _voi_table(
    pydicom: Any, file: Any, table: Any
) -> tuple[Callable[[np.ndarray], np.ndarray], Window]:
    entries, first, bits = table.LUTDescriptor
    last = first + (entries or 2**16) - 1
    if isinstance(table.LUTData, bytes) and len(table.LUTData) < 2 * (last - first + 1):
        table.add_new("LUTData", "US", list(table.LUTData))  # Entries of one byte each.
    # pydicom counts the entries of an 8-bit table in 8 bits too.
    table.LUTDescriptor = [entries, first, 16]
    holder = _tables_of(pydicom, file)
    holder.VOILUTSequence = [table]
    shades = pydicom.pixels.apply_voi(np.arange(first, last + 1), holder) / (2**bits - 1)

    def apply(values: np.ndarray) -> np.ndarray:
        return np.asarray(shades[np.rint(values).clip(first, last).astype(np.intp) - first])

    return apply, (float(first), float(last))


def _tables_of(pydicom: Any, file: Any) -> Any:
    """Return an empty dataset in which lookup tables are read in the file's byte order."""
    holder = pydicom.Dataset()
    holder.file_meta = file.file_meta
    return holder


def _group(file: Any, name: str) -> Any:
    """Return the functional group in which an enhanced file keeps a setting, or else the file."""
    for sequence in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if (groups := file.get(sequence)) and (items := groups[0].get(name)):
            return items[0]
    return file


def _first(value: Any) -> float | None:
    """Return the first number of an element that may have several, or none."""
    return None if value is None or value == "" else float(np.ravel(value)[0])
