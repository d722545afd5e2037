"""Several pictures on one sheet."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_xai.viz.overlays import as_picture, overlay

_GAP = 4
_TILE = 160


def contact_sheet(rows: Mapping[str, Sequence[Image.Image]]) -> Image.Image:
    """Lay out rows of equally sized pictures, each row with its name on the left."""
    font = ImageFont.load_default(15)
    margin = round(max(font.getlength(name) for name in rows)) + 4 * _GAP
    width, height = (side + _GAP for side in next(iter(rows.values()))[0].size)
    columns = max(len(pictures) for pictures in rows.values())
    sheet = Image.new("RGB", (margin + columns * width, len(rows) * height + _GAP), "white")
    for row, (name, pictures) in enumerate(rows.items()):
        top = _GAP + row * height
        ImageDraw.Draw(sheet).text((margin - 2 * _GAP, top + height / 2), name, "black", font, "rm")
        for column, picture in enumerate(pictures):
            sheet.paste(picture, (margin + column * width, top))
    return sheet


def importance_sheet(images: Tensor, importance: Tensor, masks: Tensor | None) -> Image.Image:
    """Show images above their importance, on a fixed scale from 0 to 1, and their true masks.

    Args:
        images: (B, 3, H, W) in [0, 1].
        importance: (B, h, w) in [0, 1].
        masks: (B, H, W), if known.
    """
    pictures = [as_picture(image).resize((_TILE, _TILE)) for image in images]
    rows = {"image": pictures}
    for name, maps in (("importance", importance), ("mask", masks)):
        if maps is not None:
            pairs = zip(pictures, maps.float(), strict=True)
            rows[name] = [overlay(picture, values, limit=1) for picture, values in pairs]
    return contact_sheet(rows)
