"""The gallery of images and maps that the pages of ``explain``, ``evaluate`` and ``audit`` share.

Each card is plain HTML inside a ``noscript`` element. Without scripts, a browser shows them all.
With scripts it keeps them as text, and gallery.js makes elements of one page of them at a time.
A card needs nothing that follows it, so a page can be written in parts, and read when cut off.
"""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from markupsafe import Markup
from PIL import Image

from lightning_xai.core import InputError
from lightning_xai.data.transforms import Box
from lightning_xai.results.escaping import as_jpeg, data_url, html_templates, readable
from lightning_xai.viz.overlays import map_defect, map_layer, outline_layer

#: A page holds so many megabytes of its gallery's pictures, and so still fits into an e-mail.
INSIDE_MEGABYTES = 16

_OWN_PICTURE = re.compile(r"[0-9a-f]{24}\.jpg")
_FOLDER_SUFFIX = "-pictures"


class Layer(NamedTuple):
    """A map, which the page draws over its picture.

    Attributes:
        method: Its name in the switch.
        caption: Its target or its score.
        values: The raw (h, w) map, or ``None`` if none was made.
        signed: Whether negative values are evidence against the class.
        unreliable: Whether the method has a caveat, which the page must state.
    """

    method: str
    caption: str
    values: np.ndarray | None
    signed: bool = False
    unreliable: bool = False


@dataclass
class Card:
    """One image. The filters offer whatever tells the cards of a gallery apart.

    Attributes:
        name: The image's.
        picture: All of it, in RGB.
        layers: Its maps.
        box: The part of the picture that they cover.
        rows: Names and values to list under the picture.
        alert: A warning above those.
        labels: Its true classes.
        predicted: The classes that the model says.
        tags: The sets that it belongs to, such as "Mistakes".
        confidence: The probability of the prediction.
        regions: Where in the picture each concept is, by its number.
        mask: The object, to be outlined in the whole picture.
        sheets: Wide pictures of further maps, each under its method.
    """

    name: str
    picture: Image.Image
    layers: list[Layer] = field(default_factory=list)
    box: Box = (0.0, 0.0, 1.0, 1.0)
    rows: Sequence[tuple[str, str]] = ()
    alert: str = ""
    labels: Sequence[str] = ()
    predicted: Sequence[str] = ()
    tags: Sequence[str] = ()
    confidence: float | None = None
    regions: Mapping[int, Box] = field(default_factory=dict)
    mask: np.ndarray | None = None
    sheets: list[tuple[Layer, Image.Image]] = field(default_factory=list)


class Gallery:
    """Makes a gallery's HTML in parts, and keeps none of them.

    Args:
        page: Its file. Pictures past ``INSIDE_MEGABYTES`` go into a folder beside it. Without a
            file, all stay inside.
        side: The most pixels that a picture's long side keeps.
    """

    def __init__(self, page: Path | None = None, side: int = 440) -> None:
        self._folder = page and page.with_name(page.stem + _FOLDER_SUFFIX)
        self._side, self._inside, self._is_beside = side, 0, False
        self._macros: Any = html_templates().get_template("gallery/gallery.html").module

    def head(self) -> Markup:
        """Return the content security policy, and the one script that it allows."""
        script = Path(__file__).with_name("gallery.js").read_text(encoding="utf-8")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        return self._macros.head(Markup(script), digest, self._folder is not None)

    def start(self, method: str | None = None, concepts: Mapping[int, str] | None = None) -> Markup:
        """Return the controls, given the one method to show at first, and the concepts' names."""
        return self._macros.start(method, concepts or {})

    def card(self, card: Card) -> Markup:
        """Return a card, having written those of its pictures that do not fit into the page."""
        was_beside, sure = self._is_beside, card.confidence
        filters = {
            "name": readable(card.name),
            "label": [readable(name) for name in card.labels],
            "predicted": [readable(name) for name in card.predicted],
            "tag": card.tags,
            "methods": [readable(layer.method) for layer in card.layers],
            "confidence": round(100 * sure, 4) if sure is not None and 0 <= sure <= 1 else None,
            "regions": {at: [round(x, 4) for x in box] for at, box in card.regions.items()},
        }
        picture = self._stored(as_jpeg(card.picture, (self._side,) * 2, sharp_colours=False))
        layers = [(layer, *self._drawn(layer)) for layer in card.layers]
        sheets = [(layer, self._stored(as_jpeg(sheet))) for layer, sheet in card.sheets]
        outline = ""
        if card.mask is not None and card.mask.any():
            outline = data_url(outline_layer(card.mask, self._side), "png")
        filters = {name: value for name, value in filters.items() if value or value == 0}
        html = self._macros.card(card, filters, picture, layers, sheets, outline)
        if self._folder and self._is_beside and not was_beside:
            return self._macros.beside(self._folder.name, INSIDE_MEGABYTES) + html
        return html

    def end(self) -> Markup:
        """Return what follows the last card."""
        return self._macros.end()

    def require_free(self) -> None:
        """Refuse a page whose folder of pictures cannot be made."""
        folder = self._folder
        if folder and (folder.is_symlink() or (folder.exists() and not folder.is_dir())):
            raise InputError(
                f"{folder} has the name of the folder for a large page's pictures, but is a file "
                "or a link. Move it, or give another folder for the results."
            )

    def clear(self) -> None:
        """Delete the pictures of an earlier page of this name, and no other file."""
        self.require_free()
        if self._folder and self._folder.is_dir():
            for path in filter(is_page_picture, self._folder.iterdir()):
                path.unlink()
            if not any(self._folder.iterdir()):
                self._folder.rmdir()

    def _drawn(self, layer: Layer) -> tuple[str, str | None]:
        """Return the address of a map's picture, or else why the map shows nothing."""
        if layer.values is None:
            return "", None
        if defect := map_defect(layer.values):
            return "", defect
        return self._stored(as_jpeg(map_layer(layer.values, layer.signed))), None

    def _stored(self, jpeg: bytes) -> str:
        self._inside += 4 * len(jpeg) // 3
        if self._folder is None or self._inside <= INSIDE_MEGABYTES * 1e6:
            return data_url(jpeg)
        # With a name from its content, no browser's cache can show an earlier page's picture.
        name = f"{hashlib.sha256(jpeg).hexdigest()[:24]}.jpg"
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / name).write_bytes(jpeg)
        self._is_beside = True
        return f"{quote(self._folder.name)}/{name}"


def is_page_picture(path: Path) -> bool:
    """Return whether a gallery keeps this file beside its page."""
    return path.parent.name.endswith(_FOLDER_SUFFIX) and bool(_OWN_PICTURE.fullmatch(path.name))
