"""The built-in dataset, generated from a seed.

The object is a ring of three discs, each with a different one of four textures. Its class is the
texture that is missing, which single patches reveal, and whether the other three run clockwise,
which only their arrangement does. Lengths are shares of the image's side.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_xai.core import InputError, derive_seed, require_positive
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split

_SMALLEST_IMAGE = 16

TEXTURES = ("stripes", "checks", "dots", "rings")
CLASS_NAMES = tuple(
    f"no {texture}, {turn}" for texture in TEXTURES for turn in ("clockwise", "anticlockwise")
)
MARK_SIDE = 0.125

_COLOURS = np.array([[0.9, 0.2, 0.2], [0.2, 0.8, 0.3], [0.25, 0.4, 1.0], [0.95, 0.85, 0.2]])
_DISC_RADIUS = 0.135
_RING_RADIUS = 0.19
_DISTRACTOR_RADIUS = 0.05
_DISTRACTORS = 4
_BARS = 5
_PERIOD = 0.075

Pixels = NDArray[np.float32]


class Synthetic(ImageDataModule):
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
        require_positive(train_size=train_size, val_size=val_size, test_size=test_size)
        if flip:
            raise InputError(
                "A mirror image of the built-in data belongs to another class. Set flip to false."
            )
        self.sizes: dict[Split, int] = {"train": train_size, "val": val_size, "test": test_size}
        self.shortcut = shortcut
        self.seed = seed

    @property
    def class_names(self) -> list[str]:
        """The texture that is missing, and the direction of the other three."""
        return list(CLASS_NAMES)

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the scenes. Each is drawn when it is first read."""
        return {
            split: [self._sample(split, index) for index in range(size)]
            for split, size in self.sizes.items()
        }

    def _check_view(self) -> None:
        if self.image_size < _SMALLEST_IMAGE:
            raise InputError(f"image_size is {self.image_size}. Give at least {_SMALLEST_IMAGE}.")

    def _sample(self, split: Split, index: int) -> Sample:
        label = index % len(CLASS_NAMES)
        mark = None
        if self.shortcut:
            chance = derive_seed(self.seed, split, index, "mark") % len(CLASS_NAMES)
            mark = label if split == "train" else chance
        scene = Scene(label, self.image_size, derive_seed(self.seed, split, index), mark)
        name = f"seed{self.seed}{'-marked' * self.shortcut}/{split}/{index:06d}"
        settings = "scene", label, scene.seed, mark
        return Sample(
            name, label, LazyArray(scene.image, settings), LazyArray(scene.mask, settings)
        )


@dataclass(frozen=True)
class Scene:
    """One image, fixed by its seed.

    Attributes:
        label: The object's class.
        size: The side, in pixels.
        seed: Fixes everything else.
        mark: The class that the mark in the top left corner stands for, or ``None`` for no mark.
    """

    label: int
    size: int
    seed: int
    mark: int | None = None

    def image(self) -> NDArray[np.uint8]:
        """Return the (H, W, 3) picture."""
        discs, random = self._discs()
        x, y = self._coordinates()
        canvas = _clutter(x, y, random)
        for spot in _distractor_spots(discs, random):
            _paint(
                canvas,
                x - spot[0],
                y - spot[1],
                _DISTRACTOR_RADIUS,
                int(random.integers(4)),
                random,
            )
        missing, anticlockwise = divmod(self.label, 2)
        textures = [texture for texture in range(len(TEXTURES)) if texture != missing]
        for disc, texture in zip(discs, textures[:: -1 if anticlockwise else 1], strict=True):
            _paint(canvas, x - disc[0], y - disc[1], _DISC_RADIUS, texture, random)
        canvas += 0.03 * random.standard_normal(canvas.shape, dtype=np.float32)
        if self.mark is not None:
            # The eight classes take the eight corners of the colour cube.
            canvas[(x < MARK_SIDE) & (y < MARK_SIDE)] = [self.mark >> bit & 1 for bit in range(3)]
        return (canvas.clip(0, 1) * 255).round().astype(np.uint8)

    def mask(self) -> NDArray[np.bool_]:
        """Return the (H, W) pixels of the object."""
        x, y = self._coordinates()
        discs, _ = self._discs()
        return np.any([_inside(x - disc[0], y - disc[1], _DISC_RADIUS) for disc in discs], axis=0)

    def _coordinates(self) -> tuple[Pixels, Pixels]:
        centres = (np.arange(self.size, dtype=np.float32) + 0.5) / self.size
        return centres[None, :], centres[:, None]

    def _discs(self) -> tuple[Pixels, np.random.Generator]:
        """Return three (x, y) centres in clockwise order, and the stream that drew them."""
        random = np.random.default_rng(self.seed)
        while True:
            angles = random.uniform(0, 2 * np.pi) + np.arange(3) * 2 * np.pi / 3
            ring = _RING_RADIUS * np.stack([np.cos(angles), np.sin(angles)], axis=1)
            centre = random.uniform(_DISC_RADIUS - ring.min(0), 1 - _DISC_RADIUS - ring.max(0))
            discs = (centre + ring).astype(np.float32)
            if (np.hypot(*(discs - MARK_SIDE).T) > _DISC_RADIUS).all():
                return discs, random


def _inside(x: Pixels, y: Pixels, radius: float) -> NDArray[np.bool_]:
    return x * x + y * y < radius * radius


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
    canvas: Pixels, x: Pixels, y: Pixels, radius: float, texture: int, random: np.random.Generator
) -> None:
    """Paint a textured disc around the origin of ``x`` and ``y``."""
    inside = _inside(x, y, radius)
    u, v = (2 * np.pi / _PERIOD * axis[inside] for axis in _turned(x, y, random.uniform(0, np.pi)))
    dark = {
        "stripes": np.cos(u) > 0,
        "checks": np.cos(u) * np.cos(v) > 0,
        "dots": np.cos(u) + np.cos(v) > 0.8,
        "rings": np.cos(np.hypot(u, v)) > 0,
    }[TEXTURES[texture]]
    colour = _COLOURS[texture] + random.uniform(-0.08, 0.08, 3)
    canvas[inside] = np.where(dark[:, None], 0.45 * colour, colour)
