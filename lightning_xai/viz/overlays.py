"""Maps, outlines and boxes drawn over an image."""

import io
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont
from torch import Tensor

# A few extreme pixels would otherwise leave the rest of a gradient map invisible.
_CLIP_QUANTILE = 0.995
_PAPER = (238, 238, 238)
_OUTLINE = (0, 255, 255)
_FOR, _AGAINST = (0.80, 0.05, 0.10), (0.05, 0.30, 0.80)
# The least and the most pixels along a side of a map that a page draws.
_LAYER_SIDES = (64, 256)


def as_rgb(images: Tensor) -> Tensor:
    """Return (..., C, H, W) floats as (..., 3, H, W), for display.

    Three channels are red, green and blue. Any other number is shown as its mean, in grey.
    """
    if images.shape[-3] == 3:
        return images
    return images.mean(-3, keepdim=True).repeat_interleave(3, -3)


def as_picture(image: Tensor) -> Image.Image:
    """Return (C, H, W) floats in [0, 1] as an RGB picture. See :func:`as_rgb`."""
    pixels = (as_rgb(image.detach().float().cpu()).clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


def map_defect(values: Any) -> str | None:
    """Return why an (h, w) tensor or array shows nothing, or ``None`` if it shows something."""
    if not (abs(values) < np.inf).all():
        return "map is not finite"
    if not values.any():
        return "map is empty"
    return "map is constant" if values.min() == values.max() else None


def overlay(
    picture: Image.Image,
    values: Tensor | np.ndarray,
    signed: bool = False,
    limit: float | None = None,
) -> Image.Image:
    """Draw an (h, w) map over the whole of a picture.

    A signed map is red where it is positive and blue where it is negative. Any other runs from
    dark to yellow. A map that shows nothing is drawn as a blank that says so.

    Args:
        picture: What the map covers.
        values: The raw map.
        signed: Whether negative values are evidence against the class.
        limit: The value that gets the full colour. With it, the cells are drawn sharp, on a fixed
            scale from 0; without, the map is interpolated and scaled to its own range.
    """
    if not isinstance(values, np.ndarray):
        values = values.detach().cpu().double().numpy()
    cells = values.astype(float)
    defect = map_defect(cells)
    if defect and (limit is None or not np.isfinite(cells).all()):
        return blank_picture(picture.size, defect)
    scaled = cells / limit if limit else _own_scale(cells, signed)
    resample = Image.Resampling.NEAREST if limit else Image.Resampling.BILINEAR
    level = np.asarray(Image.fromarray(scaled.astype(np.float32)).resize(picture.size, resample))
    grey = np.asarray(picture.convert("L"), np.float32)[..., None] / 255
    if signed:
        blend = _diverging(level, 0.6 + 0.4 * grey)
    else:
        blend = 0.4 * grey + 0.6 * _inferno(level) / 255
    return Image.fromarray((blend * 255).round().astype(np.uint8))


def map_layer(values: np.ndarray, signed: bool) -> Image.Image:
    """Colour an (h, w) map as :func:`overlay` does, but small and with no picture under it.

    A browser would blend colours and not values, so a coarse map is first enlarged.
    """
    scaled = Image.fromarray(_own_scale(values.astype(float), signed).astype(np.float32))
    width, height = np.clip(scaled.size, *_LAYER_SIDES).tolist()
    level = np.asarray(scaled.resize((width, height), Image.Resampling.BILINEAR))
    if not signed:
        return Image.fromarray(_inferno(level))
    return Image.fromarray((_diverging(level, 1.0) * 255).round().astype(np.uint8))


def _diverging(level: np.ndarray, ground: np.ndarray | float) -> np.ndarray:
    """Colour (H, W) levels from −1 to 1 as floats, with the ground's own grey at zero."""
    strength = np.abs(level).clip(0, 1)[..., None] ** 0.75
    return ground * (1 - strength) + np.where(level[..., None] > 0, _FOR, _AGAINST) * strength


def _inferno(level: np.ndarray) -> np.ndarray:
    """Colour (H, W) levels from 0 to 1 as uint8. OpenCV has this map, and is quicker to import."""
    steps = (level.clip(0, 1) * 0.95 * 256).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(steps, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)


def _own_scale(cells: np.ndarray, signed: bool) -> np.ndarray:
    """Scale to [−1, 1] around zero if signed, and otherwise to [0, 1] from the lowest value."""
    cells = cells if signed else cells - cells.min()
    sizes = np.abs(cells[cells != 0])
    return (cells / np.quantile(sizes, _CLIP_QUANTILE, method="higher")).clip(-1, 1)


def blank_picture(size: tuple[int, int], text: str) -> Image.Image:
    """Return a grey picture that says why there is no map."""
    blank = Image.new("RGB", size, _PAPER)
    font = ImageFont.load_default(max(8, min(size[0] // 12, size[1] // 3)))
    ImageDraw.Draw(blank).text((size[0] / 2, size[1] / 2), text, (70, 70, 70), font, "mm")
    return blank


def outlined(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return a copy of a picture with the edge of an (H, W) mask drawn on it."""
    edge = _edge(mask, picture.size, 1)
    return Image.composite(Image.new("RGB", picture.size, _OUTLINE), picture, edge)


def outline_layer(mask: np.ndarray, side: int) -> bytes:
    """Return a transparent square PNG of a mask's edge, to be stretched over its picture."""
    edge = _edge(mask, (side, side), 2).point(lambda level: level > 0)
    edge.putpalette((0, 0, 0, *_OUTLINE))
    stream = io.BytesIO()
    edge.save(stream, "png", transparency=0, bits=1)
    return stream.getvalue()


def _edge(mask: np.ndarray, size: tuple[int, int], width: int) -> Image.Image:
    inside = Image.fromarray(mask).convert("L").resize(size, Image.Resampling.NEAREST)
    return ImageChops.subtract(inside, inside.filter(ImageFilter.MinFilter(2 * width + 1)))


def share_picture(shares: np.ndarray, side: int) -> Image.Image:
    """Draw (h, w) shares as sharp cells, from dark at zero to yellow at their maximum.

    The scale reaches at least three times the mean, so that an even spread looks faint and even.
    """
    level = shares / (max(shares.max(), 3 * shares.mean()) or 1)
    colours = _inferno(level)
    return Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)
