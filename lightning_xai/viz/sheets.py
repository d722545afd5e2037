"""Several pictures on one sheet, with their names and caveats."""

import textwrap
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_xai.viz.overlays import as_picture, overlay

#: Follows the name of a method that has a caveat.
UNRELIABLE = "unreliable"

_GAP = 4
_TILE, _DEPTH_TILE = 160, 112
_CAPTION = 18
_FONT_SIZE, _LINE = 15, 22
_ALERT = "#a3261a"


def marked(name: str, caveat: object) -> str:
    """Return a method's name, with the mark of a caveat if it has one."""
    return f"{name} ({UNRELIABLE})" if caveat else name


def contact_sheet(
    rows: Mapping[str, Sequence[Image.Image]], headings: Sequence[str] = ()
) -> Image.Image:
    """Lay out rows of equally sized pictures, with names on the left and any headings on top."""
    font = ImageFont.load_default(_FONT_SIZE)
    margin = round(max(font.getlength(name) for name in rows)) + 4 * _GAP
    width, height = (side + _GAP for side in next(iter(rows.values()))[0].size)
    columns, start = max(len(pictures) for pictures in rows.values()), _GAP + _LINE * bool(headings)
    sheet = Image.new("RGB", (margin + columns * width, start + len(rows) * height), "white")
    draw = ImageDraw.Draw(sheet)
    for column, heading in enumerate(headings):
        draw.text((margin + (column + 0.5) * width, start / 2), heading, "black", font, "mm")
    for row, (name, pictures) in enumerate(rows.items()):
        top = start + row * height
        draw.text((margin - 2 * _GAP, top + height / 2), name, "black", font, "rm")
        for column, picture in enumerate(pictures):
            sheet.paste(picture, (margin + column * width, top))
    return sheet


def with_caveats(sheet: Image.Image, caveats: Sequence[str]) -> Image.Image:
    """Return the sheet with these sentences written below it, so that they travel together."""
    letters = max(1, round(sheet.width / (0.55 * _FONT_SIZE)))
    lines = [line for caveat in caveats for line in textwrap.wrap(caveat, letters)]
    taller = Image.new("RGB", (sheet.width, sheet.height + _LINE * len(lines)), "white")
    taller.paste(sheet)
    draw, font = ImageDraw.Draw(taller), ImageFont.load_default(_FONT_SIZE)
    for at, line in enumerate(lines):
        draw.text((_GAP, sheet.height + at * _LINE), line, _ALERT, font)
    return taller


def importance_sheet(images: Tensor, importance: Tensor, masks: Tensor | None) -> Image.Image:
    """Show images above their importance, on a fixed scale from 0 to 1, and their true masks.

    Args:
        images: (B, C, H, W) in [0, 1].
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


def depth_sheet(images: Tensor, maps: Tensor, cut: float = 0.5) -> Image.Image:
    """Show each image in a row with its mask at every depth, on a fixed scale from 0 to 1.

    A caption names the last state that the mask has seen, and the share of patches that it keeps.

    Args:
        images: (B, C, H, W) in [0, 1].
        maps: (B, L + 2, h, w) in [0, 1], as ``DiffMask.depth_maps`` returns them.
        cut: The value above which a patch is kept, as in ``DiffMask.cut``.
    """
    names = ["patch", "position", *(f"block {block}" for block in range(1, maps.shape[1] - 1))]
    size = (_DEPTH_TILE, max(1, round(_DEPTH_TILE * images.shape[2] / images.shape[3])))
    rows = {}
    for number, (image, masks) in enumerate(zip(images, maps.float(), strict=True), 1):
        picture = as_picture(image).resize(size)
        rows[str(number)] = [_captioned(picture, "image")] + [
            _captioned(
                overlay(picture, mask, limit=1), f"{name}: {(mask > cut).float().mean():.0%}"
            )
            for name, mask in zip(names, masks, strict=True)
        ]
    return contact_sheet(rows)


def _captioned(picture: Image.Image, caption: str) -> Image.Image:
    tile = Image.new("RGB", (picture.width, picture.height + _CAPTION), "white")
    tile.paste(picture, (0, _CAPTION))
    centre = (picture.width / 2, _CAPTION / 2)
    ImageDraw.Draw(tile).text(centre, caption, "black", ImageFont.load_default(13), "mm")
    return tile
