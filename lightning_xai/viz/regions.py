"""Pictures of where things lie: outlines on an image, and a grid of shares."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageChops, ImageDraw, ImageFilter

_OUTLINE = (0, 255, 255)
_FRAME = (230, 30, 30)


def outlined(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return a copy of a picture with the edge of an (H, W) mask drawn on it."""
    inside = Image.fromarray(mask).convert("L").resize(picture.size, Image.Resampling.NEAREST)
    edge = ImageChops.subtract(inside, inside.filter(ImageFilter.MinFilter(3)))
    return Image.composite(Image.new("RGB", picture.size, _OUTLINE), picture, edge)


def boxed(picture: Image.Image, box: tuple[int, int, int], grid: tuple[int, ...]) -> Image.Image:
    """Return a copy with a frame around a square of an (h, w) grid: its top, left and side."""
    top, left, side = box
    height, width = picture.height / grid[0], picture.width / grid[1]
    corners = (left * width, top * height, (left + side) * width + 2, (top + side) * height + 2)
    framed = picture.copy()
    ImageDraw.Draw(framed).rectangle(corners, outline=_FRAME, width=4)
    ImageDraw.Draw(framed).rectangle(corners, outline="white", width=1)
    return framed


def share_picture(shares: np.ndarray, side: int) -> Image.Image:
    """Draw (h, w) shares as sharp cells, from dark at zero to yellow at their maximum.

    The scale reaches at least three times the mean, so that an even spread looks faint and even.
    """
    level = shares / (max(shares.max(), 3 * shares.mean()) or 1)
    colours = colormaps["inferno"](level * 0.95, bytes=True)[..., :3]
    return Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)
