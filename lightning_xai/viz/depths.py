"""A mask as it shrinks from one depth of a ViT to the next."""

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lightning_xai.viz.overlays import as_picture, overlay
from lightning_xai.viz.sheets import contact_sheet

_TILE = 112
_CAPTION = 18


def depth_sheet(images: Tensor, maps: Tensor) -> Image.Image:
    """Show each image in a row with its mask at every depth, on a fixed scale from 0 to 1.

    A caption names the last state that the mask has seen, and the share of patches above 0.5.

    Args:
        images: (B, 3, H, W) in [0, 1].
        maps: (B, L + 2, h, w) in [0, 1], as ``DiffMask.depth_maps`` returns them.
    """
    names = ["patch", "position", *(f"block {block}" for block in range(1, maps.shape[1] - 1))]
    size = (_TILE, max(1, round(_TILE * images.shape[2] / images.shape[3])))
    rows = {}
    for number, (image, masks) in enumerate(zip(images, maps.float(), strict=True), 1):
        picture = as_picture(image).resize(size)
        rows[str(number)] = [_captioned(picture, "image")] + [
            _captioned(
                overlay(picture, mask, limit=1), f"{name}: {(mask > 0.5).float().mean():.0%}"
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
