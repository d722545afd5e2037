"""The built-in datasets, which are generated from a seed.

In ``Synthetic``, the object is a ring of three discs, each with a different one of four textures.
Its class is the texture that is missing, which single patches reveal, and whether the other three
run clockwise, which only their arrangement does. Lengths are shares of the image's side.
"""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_xai.core import InputError, derive_seed, require_positive
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split

_SMALLEST_IMAGE = 16

#: Where each texture is dark, in coordinates that have a period of 2π.
_IS_DARK = {
    "stripes": lambda u, v: np.cos(u) > 0,
    "checks": lambda u, v: np.cos(u) * np.cos(v) > 0,
    "dots": lambda u, v: np.cos(u) + np.cos(v) > 0.8,
    "rings": lambda u, v: np.cos(np.hypot(u, v)) > 0,
}
TEXTURES = tuple(_IS_DARK)
CLASS_NAMES = tuple(
    f"no {texture}, {turn}" for texture in TEXTURES for turn in ("clockwise", "anticlockwise")
)
MARK_SIDE = 0.125

_COLOURS = np.array([[0.9, 0.2, 0.2], [0.2, 0.8, 0.3], [0.25, 0.4, 1.0], [0.95, 0.85, 0.2]])
_DISC_RADIUS = 0.135
_RING_RADIUS = 0.19
_DISTRACTOR_RADIUS = 0.05
_DISTRACTORS = 4
_GREY, _GREY_DISCS = np.full(3, 0.85), 3
_BARS = 5
_PERIOD = 0.075

_GRID_SIDE = 3
# Red, then green, blue, yellow, cyan, magenta and violet.
_CELL_COLOURS = np.frombuffer(
    bytes.fromhex("ff0000 00ff00 0000ff ffff00 00ffff ff00ff 8000ff"), np.uint8
).reshape(-1, 3)

Pixels = NDArray[np.float32]


class _Generated(ImageDataModule):
    """Images of which each is drawn when it is first read."""

    channels = 3
    sizes: dict[Split, int]

    def _set_sizes(self, train_size: int, val_size: int, test_size: int) -> None:
        require_positive(train_size=train_size, val_size=val_size, test_size=test_size)
        self.sizes = {"train": train_size, "val": val_size, "test": test_size}

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the images, with each class in turn."""
        count = self.num_classes
        return {
            split: [self._sample(split, index, index % count) for index in range(size)]
            for split, size in self.sizes.items()
        }

    @abstractmethod
    def _sample(self, split: Split, index: int, label: int) -> Sample: ...


class Synthetic(_Generated):
    """Rings of three textured discs among clutter and distractors, with exact masks.

    Each of the eight classes is a set of textures and the direction in which they run. Patches
    alone therefore give about half the answer, and their arrangement the rest.

    Args:
        train_size: Training images.
        val_size: Validation images.
        test_size: Test images.
        shortcut: Add a corner mark whose colour gives away the class in training, and is random in
            validation and test.
        seed: Fixes the images. The training seed does not change them.
        image_size: The side of each image, in pixels: 64, or a trained model's own.
        crop_scale: The least share of an image's area in a random training crop; 1 crops nothing.
        flip: Must stay off, because a mirror image belongs to another class.
        cache: Keep the images in memory once drawn.
    """

    default_image_size = 64

    def __init__(
        self,
        train_size: int = 4096,
        val_size: int = 256,
        test_size: int = 512,
        shortcut: bool = False,
        seed: int = 0,
        image_size: int | None = None,
        crop_scale: float = 1.0,
        flip: bool = False,
        cache: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            image_size=image_size, crop_scale=crop_scale, flip=flip, cache=cache, **options
        )
        self._set_sizes(train_size, val_size, test_size)
        if flip:
            raise InputError(
                "A mirror image of the built-in data belongs to another class. Set flip to false."
            )
        self.shortcut = shortcut
        self.seed = seed

    @property
    def class_names(self) -> list[str]:
        """The texture that is missing, and the direction of the other three."""
        return list(CLASS_NAMES)

    def _check_view(self) -> None:
        _require_room(self.image_size)

    def _sample(self, split: Split, index: int, label: int) -> Sample:
        mark = None
        if self.shortcut:
            chance = derive_seed(self.seed, split, index, "mark") % len(CLASS_NAMES)
            mark = label if split == "train" else chance
        seed = derive_seed(self.seed, split, index)
        draw = partial(draw_scene, label, self.image_size, seed, mark)
        scene = LazyArray(draw, ("scene", label, seed, mark))
        family = f"seed{self.seed}-marked" if self.shortcut else f"seed{self.seed}"
        return Sample(f"{family}/{split}/{index:06d}", label, scene, scene)


class Scattered(_Generated):
    """One coloured disc anywhere among grey ones, with its exact mask. Its texture is the class.

    The object is small, and has no usual place or colour. The grey discs have the same textures.
    So neither a centred blob nor an edge detector can find it.

    Args:
        train_size: As for ``Synthetic``, and so are the other options.

    Example:
        >>> batch = Scattered().dataset("test").batch([0, 1])
        >>> batch.labels, batch.masks.shape
        (tensor([0, 1]), torch.Size([2, 1, 64, 64]))
    """

    default_image_size = 64

    def __init__(
        self,
        train_size: int = 2048,
        val_size: int = 128,
        test_size: int = 400,
        seed: int = 0,
        image_size: int | None = None,
        crop_scale: float = 1.0,
        cache: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(image_size=image_size, crop_scale=crop_scale, cache=cache, **options)
        self._set_sizes(train_size, val_size, test_size)
        self.seed = seed

    @property
    def class_names(self) -> list[str]:
        """The coloured disc's texture."""
        return list(TEXTURES)

    def _check_view(self) -> None:
        _require_room(self.image_size)

    def _sample(self, split: Split, index: int, label: int) -> Sample:
        name = f"scattered{self.seed}/{split}/{index:06d}"
        draw = partial(_draw_scattered, label, self.image_size, derive_seed(name))
        scene = LazyArray(draw, (name, label))
        return Sample(name, label, scene, scene)


class Counting(_Generated):
    """A 3×3 grid of colours. The label is the number of red cells, and the mask covers them.

    Section 3.2 of "Vision DiffMask: Faithful Interpretation of Vision Transformers with
    Differentiable Patch Masking". Each count from 0 to 9 is equally common. There are few grids
    with 7 to 9 red cells, so the splits share those.

    Args:
        train_size: Training images.
        val_size: Validation images.
        test_size: Test images.
        seed: Fixes the images. The training seed does not change them.
        image_size: The side of each image, in pixels: 48, or a trained model's own. It is three
            times the classifier's patch size.
        crop_scale: Must stay 1, because a crop changes the count.
        flip: Mirror half the training images from left to right.
        cache: Keep the images in memory once drawn.
        crop_fraction: Must stay 1, for the same reason.

    Example:
        >>> batch = Counting().dataset("test").batch([2, 7])
        >>> batch.labels, batch.masks.sum((1, 2, 3)) // 16**2
        (tensor([2, 7]), tensor([2, 7]))
    """

    default_image_size = 48

    def __init__(
        self,
        train_size: int = 4000,
        val_size: int = 500,
        test_size: int = 1000,
        seed: int = 0,
        image_size: int | None = None,
        crop_scale: float = 1.0,
        flip: bool = False,
        cache: bool = True,
        crop_fraction: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(
            image_size=image_size,
            crop_scale=crop_scale,
            flip=flip,
            cache=cache,
            crop_fraction=crop_fraction,
            **options,
        )
        self._set_sizes(train_size, val_size, test_size)
        if crop_scale < 1 or self.crop_fraction < 1:
            raise InputError(
                "A crop of the counting task cuts off cells, and so changes the count. Set "
                "crop_scale and crop_fraction to 1."
            )
        self.seed = seed

    @property
    def class_names(self) -> list[str]:
        """The number of red cells."""
        return [f"{count} red" for count in range(_GRID_SIDE**2 + 1)]

    def _check_view(self) -> None:
        if self.image_size % _GRID_SIDE:
            raise InputError(
                f"image_size is {self.image_size}, which the 3×3 grid does not divide. Give three "
                "times the classifier's patch size, such as 48."
            )

    def _sample(self, split: Split, index: int, label: int) -> Sample:
        name = f"counting{self.seed}/{split}/{index:06d}"
        seed = derive_seed(self.seed, "counting", split, index)
        cells = LazyArray(partial(_draw_cells, label, self.image_size, seed), (name, label))
        return Sample(name, label, cells, cells)


def _require_room(size: int) -> None:
    if size < _SMALLEST_IMAGE:
        raise InputError(f"image_size is {size}. Give at least {_SMALLEST_IMAGE}.")


def _draw_scattered(label: int, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    x, y = _pixel_centres(size)
    canvas, discs = _clutter(x, y, random), np.empty((0, 2))
    for spot in random.uniform(_DISC_RADIUS, 1 - _DISC_RADIUS, (64, 2)):
        if len(discs) <= _GREY_DISCS and (np.hypot(*(discs - spot).T) > 2 * _DISC_RADIUS).all():
            discs = np.vstack([discs, spot])
    others = [(TEXTURES[random.integers(4)], _GREY) for _ in discs[1:]]
    looks = [(TEXTURES[label], _COLOURS[random.integers(4)]), *others]
    mask, *_ = (
        _paint(canvas, x - left, y - top, _DISC_RADIUS, texture, random, colour)
        for (left, top), (texture, colour) in zip(discs, looks, strict=True)
    )
    canvas += 0.03 * random.standard_normal(canvas.shape, dtype=np.float32)
    return (canvas.clip(0, 1) * 255).round().astype(np.uint8), mask


def _draw_cells(count: int, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random, cell_size = np.random.default_rng(seed), size // _GRID_SIDE
    cells = random.integers(1, len(_CELL_COLOURS), _GRID_SIDE**2)
    cells[random.permutation(len(cells))[:count]] = 0
    numbers = cells.reshape(_GRID_SIDE, _GRID_SIDE).repeat(cell_size, 0).repeat(cell_size, 1)
    return _CELL_COLOURS.take(numbers, axis=0), numbers == 0


def draw_scene(
    label: int, size: int, seed: int, mark: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W, 3) uint8 picture of a class, and the (H, W) mask of its object.

    Args:
        label: The object's class.
        size: The side, in pixels.
        seed: Fixes everything else.
        mark: The class that the mark in the top left corner stands for, or ``None`` for no mark.
    """
    random = np.random.default_rng(seed)
    discs = _discs(random)
    x, y = _pixel_centres(size)
    canvas, mask = _clutter(x, y, random), np.zeros((size, size), bool)
    for left, top in _distractor_spots(discs, random):
        _paint(canvas, x - left, y - top, _DISTRACTOR_RADIUS, TEXTURES[random.integers(4)], random)
    missing, anticlockwise = divmod(label, 2)
    textures = [texture for texture in TEXTURES if texture != TEXTURES[missing]]
    for (left, top), texture in zip(discs, textures[:: -1 if anticlockwise else 1], strict=True):
        mask |= _paint(canvas, x - left, y - top, _DISC_RADIUS, texture, random)
    canvas += 0.03 * random.standard_normal(canvas.shape, dtype=np.float32)
    if mark is not None:
        # The eight classes take the eight corners of the colour cube.
        canvas[(x < MARK_SIDE) & (y < MARK_SIDE)] = [mark >> bit & 1 for bit in range(3)]
    return (canvas.clip(0, 1) * 255).round().astype(np.uint8), mask


def _pixel_centres(size: int) -> tuple[Pixels, Pixels]:
    """Return x as a row and y as a column."""
    centres = (np.arange(size, dtype=np.float32) + 0.5) / size
    return centres[None, :], centres[:, None]


def _discs(random: np.random.Generator) -> Pixels:
    """Return three (x, y) centres in clockwise order."""
    while True:
        angles = random.uniform(0, 2 * np.pi) + np.arange(3) * 2 * np.pi / 3
        ring = _RING_RADIUS * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        centre = random.uniform(_DISC_RADIUS - ring.min(0), 1 - _DISC_RADIUS - ring.max(0))
        discs = (centre + ring).astype(np.float32)
        if (np.hypot(*(discs - MARK_SIDE).T) > _DISC_RADIUS).all():
            return discs


def _clutter(x: Pixels, y: Pixels, random: np.random.Generator) -> Pixels:
    """Return a shaded background crossed by plain bars."""
    shade = random.uniform(-0.15, 0.15) * x + random.uniform(-0.15, 0.15) * y
    canvas = shade[..., None] + random.uniform(0.35, 0.6, 3).astype(np.float32)
    for left, top, angle, length, width in random.random((_BARS, 5)).tolist():
        along, across = _turned(x - left, y - top, angle * np.pi)
        bar = (abs(along) < 0.1 + 0.25 * length) & (abs(across) < 0.015 + 0.03 * width)
        canvas[bar] = random.uniform(0.15, 0.85, 3)
    return canvas


def _distractor_spots(discs: Pixels, random: np.random.Generator) -> Pixels:
    spots = random.uniform(_DISTRACTOR_RADIUS, 1 - _DISTRACTOR_RADIUS, (64, 2)).astype(np.float32)
    distances = np.linalg.norm(spots[:, None] - discs, axis=2).min(1)
    return spots[distances > _DISC_RADIUS + 2 * _DISTRACTOR_RADIUS][:_DISTRACTORS]


def _turned(x: Pixels, y: Pixels, angle: float) -> tuple[Pixels, Pixels]:
    cos, sin = np.float32(np.cos(angle)), np.float32(np.sin(angle))
    return x * cos + y * sin, y * cos - x * sin


def _paint(
    canvas: Pixels,
    x: Pixels,
    y: Pixels,
    radius: float,
    texture: str,
    random: np.random.Generator,
    colour: np.ndarray | None = None,
) -> np.ndarray:
    """Paint a textured disc around the origin of ``x`` and ``y``, and return where it is.

    By default, it has its texture's own colour.
    """
    inside = x * x + y * y < radius * radius
    u, v = (2 * np.pi / _PERIOD * axis[inside] for axis in _turned(x, y, random.uniform(0, np.pi)))
    light = _COLOURS[TEXTURES.index(texture)] if colour is None else colour
    light = light + random.uniform(-0.08, 0.08, 3)
    canvas[inside] = np.where(_IS_DARK[texture](u, v)[:, None], 0.45 * light, light)
    return inside
