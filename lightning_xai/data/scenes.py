"""Draws the scenes of the built-in dataset.

The object is a ring of three discs, each with a different one of four textures. Its class is the
texture that is missing, which single patches reveal, and whether the other three run clockwise,
which only their arrangement does. Lengths are shares of the image's side.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
