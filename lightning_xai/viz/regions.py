"""Pictures of where things lie: an outline on an image, and a grid of shares."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageChops, ImageDraw, ImageFilter

_OUTLINE = (0, 255, 255)


def outlined(picture: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return a copy of a picture with the edge of an (H, W) mask drawn on it."""
    inside = Image.fromarray(mask).convert("L").resize(picture.size, Image.Resampling.NEAREST)
    edge = ImageChops.subtract(inside, inside.filter(ImageFilter.MinFilter(3)))
    return Image.composite(Image.new("RGB", picture.size, _OUTLINE), picture, edge)


def share_picture(
    shares: np.ndarray, side: int, box: tuple[int, int, int] | None = None
) -> Image.Image:
    """Draw (h, w) shares as sharp cells, from dark at zero to yellow at their maximum.

    The scale reaches at least three times the mean, so that an even spread looks faint and even.

    Args:
        shares: At least 0.
        side: Of the picture, in pixels.
        box: The top row, left column and side of a square of cells to outline.
    """
    level = shares / (max(shares.max(), 3 * shares.mean()) or 1)
    colours = colormaps["inferno"](level * 0.95, bytes=True)[..., :3]
    picture = Image.fromarray(colours).resize((side, side), Image.Resampling.NEAREST)
    if box is not None:
        top, left, cells = box
        height, width = (side / count for count in shares.shape)
        corners = (
            left * width,
            top * height,
            (left + cells) * width - 1,
            (top + cells) * height - 1,
        )
        ImageDraw.Draw(picture).rectangle(corners, outline=_OUTLINE, width=2)
    return picture
