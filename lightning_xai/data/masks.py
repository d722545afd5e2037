"""The regions in mask files and in arrays."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lightning_xai.core.errors import DataError
from lightning_xai.data.image_files import open_image, orientation_of
from lightning_xai.data.images import Frame, as_array


def as_mask(mask: Any, name: str) -> np.ndarray:
    """Return a PIL image, an array or a tensor as (H, W) booleans, which are true inside."""
    if isinstance(mask, Image.Image):
        mask = ImageOps.exif_transpose(mask)
        mask = mask if len(mask.getbands()) == 1 else np.asarray(mask.convert("RGB")).max(axis=2)
    levels = as_array(mask, f"The mask {name}")
    if levels.ndim == 3 and 1 in (levels.shape[0], levels.shape[2]):
        levels = levels[0] if levels.shape[0] == 1 else levels[..., 0]
    if levels.ndim != 2:
        raise DataError(f"The mask {name} has the shape {levels.shape}. Give (H, W) or (1, H, W).")
    return _region(levels, False, name)


def read_levels(path: str | Path) -> np.ndarray:
    """Read an annotation's own numbers, upright, as (H, W): grey levels or palette indices."""
    with open_image(path) as file:
        file.load()
        return Frame(file.height, file.width, orientation_of(file)).upright(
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
        frame = Frame(file.height, file.width, orientation_of(file))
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
