"""What a planted cue looks like, and how it is drawn."""

import io
import json
import math
from dataclasses import dataclass, fields
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, Literal, get_args

import cv2
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from lightning_xai.core import derive_seed
from lightning_xai.core.errors import DataError, InputError, check_choice, check_int, require_valid
from lightning_xai.data.channels import as_bytes, as_floats, with_channels, with_pillow
from lightning_xai.data.image_files import find_images, open_image
from lightning_xai.data.images import read_image
from lightning_xai.data.transforms import resize_image

Shape = Literal["ring", "disc", "square", "cross", "triangle", "star", "checker", "stripes", "logo"]
Look = Literal[Shape, "text", "picture", "background", "tint", "blur", "jpeg"]
Texture = Literal["plain", "stripes", "checker", "dots", "clouds"]

_PLACED = ("opacity", "size", "rotation", "place")
#: The options that each look has, beside those that say which images bear it.
_OPTIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(get_args(Shape), (*_PLACED, "color")),
    "logo": (*_PLACED, "variant"),
    "text": (*_PLACED, "color", "text"),
    "picture": (*_PLACED, "file"),
    "background": ("opacity", "color", "texture", "file"),
    "tint": ("opacity", "color"),
    "blur": ("size",),
    "jpeg": ("quality",),
}
#: Shapes are drawn this large, and then shrunk.
_SIDE = 192


@dataclass(frozen=True)
class Mark:
    """A cue, and the images that bear it. An option that its look does not have is refused.

    Sizes and places refer to the part of a picture that evaluation keeps.

    Args:
        look: A shape (``ring``, ``disc``, ``square``, ``cross``, ``triangle``, ``star``,
            ``checker``, ``stripes``), a random ``logo``, ``text`` or your own ``picture``. Or a
            cue with no place: a ``background`` behind the object, a ``tint``, ``blur`` or ``jpeg``.
        classes: The classes that bear it, by name or index. By default all, which makes a decoy.
        share: The chance that an image of these classes bears it.
        other_share: That of any other image.
        color: A CSS name, or ``#rrggbb``.
        opacity: By default 1, and 0.2 for a tint.
        size: Its longer side as a share of the image's shorter one, or a range to draw from. By
            default 0.2. For blur, the Gaussian's deviation, by default 0.01.
        rotation: It is turned by up to this many degrees either way.
        place: ``anywhere``, on the ``object``, or fixed: from (0, 0), the top left corner, to
            (1, 1). In an image without a mask, the object is a random oval near the centre.
        text: What a ``text`` says, in ASCII.
        file: A ``picture``, which may have transparent parts. For a ``background``, a picture or
            a folder of them, in place of a colour and a texture.
        texture: Of a ``background``: ``plain``, ``stripes``, ``checker``, ``dots`` or ``clouds``.
        quality: Of ``jpeg``, from 1 to 100.
        variant: Each number is another ``logo``.
    """

    look: Look = "ring"
    classes: list[int | str] | None = None
    share: float = 1.0
    other_share: float = 0.0
    color: str = "white"
    opacity: float | None = None
    size: float | tuple[float, float] | None = None
    rotation: float = 0.0
    place: Literal["anywhere", "object"] | tuple[float, float] = "anywhere"
    text: str | None = None
    file: str | None = None
    texture: Texture = "plain"
    quality: int = 15
    variant: int = 0

    def __post_init__(self) -> None:
        check_choice("A mark's look", self.look, get_args(Look))
        check_choice("A mark's texture", self.texture, get_args(Texture))
        check_int("A mark's variant", self.variant, 0)
        self._refuse_unused()
        for name in ("share", "other_share", "opacity", "size", "rotation", "place"):
            value = getattr(self, name)
            is_pair = name in ("size", "place") and isinstance(value, list | tuple)
            is_free = name == "place" or (value is None and name in ("opacity", "size"))
            are_numbers = all(isinstance(one, Real) for one in (value if is_pair else [value]))
            if not are_numbers and (is_pair or not is_free):
                raise InputError(f"A mark's {name} is {value!r}. Give numbers, such as 0.5.")
        sizes, place, text = self.sizes, self.place, self.text
        is_range = len(sizes) == 2 and 0 < sizes[0] <= sizes[1] <= 1
        is_point = (
            isinstance(place, list | tuple) and [0 <= one <= 1 for one in place] == [True] * 2
        )
        is_list = isinstance(self.classes, list | tuple) and len(self.classes) > 0
        # Pillow's own font has no other letters, and would draw a box for each.
        is_text = isinstance(text, str) and text.isascii() and text.isprintable() and text.strip()
        rules = (
            ("classes", self.classes is None or is_list, "a list of classes, or null for all"),
            ("share", 0 <= self.share <= 1, "a share from 0 to 1"),
            ("other_share", 0 <= self.other_share <= 1, "a share from 0 to 1"),
            ("other_share", is_list or not self.other_share, "0, or name the mark's classes"),
            ("opacity", 0 < self.strength <= 1, "a share above 0, up to 1"),
            ("size", is_range, "a share above 0, up to 1, or the least and the greatest"),
            ("rotation", 0 <= self.rotation <= 180, "0 to 180 degrees"),
            ("place", is_point or place in ("anywhere", "object"), "anywhere, object or [x, y]"),
            ("text", self.look != "text" or bool(is_text), "ASCII text, or use a picture"),
            ("file", self.look != "picture" or self.file is not None, "the path of a picture"),
            ("quality", self.quality in range(1, 101), "a whole number from 1 to 100"),
        )
        require_valid(*((f"A mark's {n}", getattr(self, n), ok, hint) for n, ok, hint in rules))
        _ = self._rgb

    def _refuse_unused(self) -> None:
        used = {"look", "classes", "share", "other_share", *_OPTIONS[self.look]}
        if self.file is not None and self.look == "background":
            used -= {"color", "texture"}
        for option in fields(self):
            if option.name not in used and getattr(self, option.name) != option.default:
                kind = f"{self.look} from a file" if "file" in used and self.file else self.look
                raise InputError(f"A mark's {option.name} does nothing for a {kind}. Leave it out.")

    def stored(self) -> dict[str, Any]:
        """Return the options that are not at their defaults, as a config holds them."""
        values = {one.name: (getattr(self, one.name), one.default) for one in fields(self)}
        given = {name: value for name, (value, default) in values.items() if value != default}
        return json.loads(json.dumps(given, default=_plain))

    @property
    def has_place(self) -> bool:
        """Whether it is stamped on a small part of the image."""
        return "place" in _OPTIONS[self.look]

    @property
    def strength(self) -> float:
        """The opacity in force."""
        return (0.2 if self.look == "tint" else 1.0) if self.opacity is None else self.opacity

    @property
    def sizes(self) -> tuple[float, float]:
        """The least and the greatest size."""
        size = (0.01 if self.look == "blur" else 0.2) if self.size is None else self.size
        return size if isinstance(size, list | tuple) else (size, size)

    @cached_property
    def files(self) -> list[Path]:
        """The pictures that it is made of."""
        if self.file is None:
            return []
        path = Path(str(self.file)).expanduser().absolute()
        if self.look == "background" and path.is_dir():
            if not (files := find_images(path)):
                raise DataError(f"{path} holds no pictures. Give a folder of backgrounds.")
            return files
        if not path.is_file():
            raise DataError(f"A mark's file, {path}, is no file. Give the path of a picture.")
        return [path]

    @cached_property
    def artwork(self) -> Image.Image:
        """The RGBA picture of a mark that has a place, cut to its visible part."""
        if self.look == "picture":
            with open_image(self.files[0]) as file:
                art = ImageOps.exif_transpose(file).convert("RGBA")
        elif self.look == "logo":
            art = _logo(self.variant)
        else:
            alpha = _text(self.text) if self.text else _shape(self.look)
            art = Image.new("RGBA", alpha.size, self._rgb)
            art.putalpha(alpha)
            if self.look in ("checker", "stripes"):
                art = Image.alpha_composite(Image.new("RGBA", art.size, "black"), art)
        if (box := art.getbbox()) is None:
            raise DataError(f"{self.file} is wholly transparent. Give a picture that shows.")
        return art.crop(box)

    def stamp(self, side: int, rng: np.random.Generator) -> np.ndarray:
        """Return (h, w, 4) floats, at a random size and angle, for an image with this side."""
        length, angle = rng.uniform(*self.sizes) * side, rng.uniform(-1, 1) * self.rotation
        # With its colours multiplied by alpha, transparent pixels cannot bleed into the edges.
        art = self.artwork.convert("RGBa")
        scale = length / max(art.size)
        if angle:
            art = art.rotate(angle, Image.Resampling.BICUBIC, expand=True)
            art = art.crop(art.getchannel(3).getbbox())
        scale = min(scale, side / max(art.size))
        width, height = (max(1, round(scale * one)) for one in art.size)
        art = art.resize((width, height), Image.Resampling.BILINEAR).convert("RGBA")
        return as_floats(np.asarray(art))

    def spread(
        self, pixels: np.ndarray, where: np.ndarray, side: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return float pixels with a cue that has no place, inside an (H, W) mask."""
        height, width, channels = pixels.shape
        if self.look == "blur":
            sigma = rng.uniform(*self.sizes) * side
            return np.atleast_3d(cv2.GaussianBlur(pixels, (0, 0), sigma))
        if self.look == "jpeg":
            return as_floats(with_jpeg(as_bytes(pixels), self.quality))
        if self.files:
            picture = read_image(self.files[rng.integers(len(self.files))], side, channels=3)
            cover = as_floats(resize_image(picture, height, width))
        else:
            shades = _texture(self.texture, height, width, side, rng)
            cover = shades[..., None] * as_floats(np.array(self._rgb, np.uint8))
        alpha = self.strength * where[..., None].astype(np.float32)
        return pixels + alpha * (with_channels(cover, channels, self.look) - pixels)

    @cached_property
    def _rgb(self) -> tuple[int, ...]:
        try:
            return ImageColor.getrgb(str(self.color))[:3]
        except ValueError:
            raise InputError(
                f"A mark's color is {self.color!r}. Give a CSS name, or '#rrggbb' in quotes."
            ) from None


def with_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    """Return uint8 pixels as a JPEG file of this quality would give them back."""

    def saved(part: Image.Image) -> Image.Image:
        part.save(stream := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(stream)

    return with_pillow(pixels, saved)


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def _text(text: str) -> Image.Image:
    font = ImageFont.load_default(_SIDE // 3)
    alpha = Image.new("L", (math.ceil(font.getlength(text)) + _SIDE, _SIDE))
    ImageDraw.Draw(alpha).text((_SIDE // 4, _SIDE // 4), text, 255, font, stroke_width=2)
    return alpha


def _shape(look: str) -> Image.Image:
    y, x = (np.mgrid[:_SIDE, :_SIDE] + 0.5) * 2 / _SIDE - 1
    radius = np.hypot(x, y)
    point = abs(np.arctan2(x, -y) * 5 / np.pi % 2 - 1)
    inside = {
        "ring": (radius > 0.6) & (radius <= 1),
        "disc": radius <= 1,
        "square": radius < 2,
        "cross": np.minimum(abs(x), abs(y)) < 0.25,
        "triangle": 2 * abs(x) <= y + 1,
        "star": radius * (2.5 - 1.5 * point) <= 1,
        "checker": (np.floor(2 * x) + np.floor(2 * y)) % 2 == 0,
        "stripes": np.floor(3.5 * (y + 1)) % 2 == 0,
    }[look]
    return Image.fromarray(inside).convert("L")


def _logo(variant: int) -> Image.Image:
    """Return a few overlapping shapes in random colours."""
    rng = np.random.default_rng(derive_seed("logo", variant))
    art = Image.new("RGBA", (_SIDE, _SIDE))
    for share in (1.0, 0.7, 0.55, 0.4):
        side = round(share * _SIDE)
        alpha = _shape(rng.choice(get_args(Shape)[:6])).resize((side, side))
        color = ImageColor.getrgb(f"hsl({rng.integers(360)}, 100%, {rng.integers(20, 80)}%)")
        left, top = rng.integers(_SIDE - side + 1, size=2).tolist()
        art.paste((*color, 255), (left, top), alpha)
    return art


def _texture(name: str, height: int, width: int, side: int, rng: np.random.Generator) -> np.ndarray:
    """Return (H, W) shades from 0.35 to 1, with a period of a tenth of the side."""
    if name == "plain":
        return np.ones((height, width), np.float32)
    if name == "clouds":
        coarse = rng.random((10 * height // side + 2, 10 * width // side + 2), np.float32)
        light = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC).clip(0, 1)
    else:
        y, x = (np.mgrid[:height, :width] * 10 / side + rng.random((2, 1, 1))) % 1 - 0.5
        patterns = {"stripes": (x + y) % 1 < 0.5, "checker": x * y > 0, "dots": x**2 + y**2 > 0.09}
        light = patterns[name]
    return (0.35 + 0.65 * light).astype(np.float32)
