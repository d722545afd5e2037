"""Finding the copies of an image, also when they are re-encoded or resized.

A perceptual hash names a few candidates for each image, without comparing all pairs. Their pixels
then decide, because distinct scans, or plain pictures with a small mark, can have close hashes.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np
from numpy.linalg import norm
from PIL import Image

from lightning_xai.core.errors import DataError
from lightning_xai.core.history import PERCEPTUAL_BYTES
from lightning_xai.data.bit_depth import Scaling
from lightning_xai.data.channels import LUMA
from lightning_xai.data.images import Thumbnail, read_thumbnail

#: The side of the thumbnail that is hashed. Checkpoints store these hashes, so it cannot change.
HASH_SIDE = 64
#: Copies have perceptual hashes that are closer than this. The pattern in one has a length of 127.
_RADIUS = 45
#: Re-encoding alone moves a hash by about this much.
_TIGHT_RADIUS = 5
_CANDIDATES = 8
_COMPARED_SIDE = 256
_FREQUENCIES = np.hypot(*np.mgrid[:8, :8])
_WINDOW = np.ones((5, 5), np.uint8)
#: For each length, the integrals of eight cosines over each pixel, so that any two sizes agree.
_COSINES = [
    np.diff(edges * np.sinc(np.arange(8)[:, None] * edges), axis=1).astype(np.float32)
    for edges in (np.linspace(0, 1, length + 1) for length in range(HASH_SIDE + 1))
]

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def perceptual_hash(pixels: np.ndarray) -> np.ndarray:
    """Describe a thumbnail's pixels by 64 signed bytes, which change little in a copy.

    61 are the lowest cosine frequencies of the brightness, weighted so that each counts alike in a
    photograph, and scaled to one length. Three give the mean colour.
    """
    if pixels.shape[2] != 3:
        pixels = pixels.mean(axis=2, keepdims=True).repeat(3, axis=2)
    values = pixels.astype(np.float32)
    spectrum = _COSINES[len(values)] @ (values @ LUMA) @ _COSINES[values.shape[1]].T
    pattern = (spectrum * _FREQUENCIES).ravel()[1 : PERCEPTUAL_BYTES - 2]
    pattern *= 127 / (norm(pattern) + 0.02)
    red, green, blue = cv2.mean(pixels)[:3]
    colour = (red - green) / 2, (blue - green) / 2, spectrum[0, 0] / 8
    return np.rint(np.append(pattern, colour)).clip(-127, 127).astype(np.int8)


def candidates(known: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Return (asked, known) pairs of positions whose hashes are close, each one's closest first."""
    from scipy.spatial import KDTree  # Slow to import, and not needed when the cache is warm.

    pairs = [np.empty((0, 2), np.int64)]
    if not (len(known) and len(asked)):
        return pairs[0]
    tree = KDTree(known)
    for start in range(0, len(asked), 1 << 16):
        # A copy differs a little in every byte, so a search that passes over most cells finds it.
        distances, found = tree.query(
            asked[start : start + (1 << 16)],
            _CANDIDATES,
            eps=0 if len(known) <= 5000 else 3,
            distance_upper_bound=_RADIUS,
            workers=_threads(),
        )
        # Among many images that look alike, a copy stands out from the last of the candidates.
        close = distances <= np.maximum(3 * _TIGHT_RADIUS, 0.7 * distances[:, -1:])
        close[:, :2] = True
        rows, columns = np.nonzero(close & np.isfinite(distances))
        pairs.append(np.stack([rows + start, found[rows, columns]], 1))
    return np.concatenate(pairs)


def likely_copies(known: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """Return (asked, known) pairs of copies, where the known images are distinct and not at hand.

    A pair counts if its hashes all but agree, or if no other known hash is nearly as close.
    """
    pairs = candidates(known, asked)
    distances = norm(asked[pairs[:, 0]] - known[pairs[:, 1]].astype(np.float32), axis=1)
    closest = np.diff(pairs[:, 0], prepend=-1) != 0
    runner_up = np.where(np.roll(closest, -1), _RADIUS, np.roll(distances, -1))
    return pairs[closest & ((distances <= _TIGHT_RADIUS) | (distances < 0.6 * runner_up))]


def are_copies(
    pairs: Sequence[tuple[int, int]], image: Callable[[int], Path | np.ndarray], scaling: Scaling
) -> np.ndarray:
    """Compare the pixels of each pair of numbered images. A damaged image has no copies."""

    @lru_cache(maxsize=512)
    def thumbnail(number: int, scaling: Scaling | None) -> Thumbnail:
        return read_thumbnail(image(number), _COMPARED_SIDE, scaling)

    def compare(pair: tuple[int, int]) -> bool:
        try:
            both = [thumbnail(number, None) for number in pair]
            # Alone, a dark scan would be brightened as far as another, or beyond its 8-bit export.
            scans = [one.extent for one in both if one.extent]
            if len(scans) < 2 and same_picture(*both):
                return True
            shared = Scaling.holding(scans) if len(scans) == 2 else scaling
            return bool(scans) and same_picture(*(thumbnail(number, shared) for number in pair))
        except DataError:
            return False

    return np.fromiter(thread_map(compare, pairs), bool)


def same_picture(one: Thumbnail, other: Thumbnail) -> bool:
    """Say whether two images differ nowhere by more than compression and resizing explain."""
    if one.pixels.shape[2] != other.pixels.shape[2]:
        return False
    pairs = zip(_triples(one.pixels), _triples(other.pixels), strict=True)
    return all(_same_rgb(one._replace(pixels=a), other._replace(pixels=b)) for a, b in pairs)


def _triples(pixels: np.ndarray) -> list[np.ndarray]:
    """Return RGB as it is, and each band of any other image as a grey picture."""
    if pixels.shape[2] == 3:
        return [pixels]
    return [band[..., None].repeat(3, axis=2) for band in np.moveaxis(pixels, 2, 0)]


def _same_rgb(one: Thumbnail, other: Thumbnail) -> bool:
    height, width = map(min, one.pixels.shape[:2], other.pixels.shape[:2])
    first, second = (_resized(each.pixels, height, width) for each in (one, other))
    step = max(one.step, other.step)
    grey = [pixels @ LUMA for pixels in (first, second)]
    smooth = [cv2.GaussianBlur(pixels, (0, 0), 1) for pixels in grey]
    # Both kinds of error grow with the contrast nearby. A mark differs by all of that contrast.
    edges = np.maximum(*(cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, _WINDOW) for pixels in grey))
    rounding = min(4 + step / 2, 0.25 + step / 16 + 0.1 * float(np.ptp(grey)))
    difference = smooth[0] - smooth[1]
    if one.frame.shape != other.frame.shape:
        # Many programs resize without averaging, which makes and loses fine detail.
        difference, edges = cv2.GaussianBlur(difference, (0, 0), 1.5), cv2.dilate(edges, _WINDOW)
    if (np.abs(difference) > rounding + 0.3 * edges).any():
        return False
    if one.frame.shape == other.frame.shape:
        # Two handwritten strokes can be close everywhere, yet further apart in all than copies are.
        rest = np.abs(_without_shift_and_blur(difference, (smooth[0] + smooth[1]) / 2))
        if norm((rest - rounding / 2).clip(0)) > 0.04 * norm(edges):
            return False
    # Colour is stored more coarsely than brightness.
    tints = [pixels - shade[..., None] for pixels, shade in zip((first, second), grey, strict=True)]
    edges = np.maximum(*(cv2.morphologyEx(tint, cv2.MORPH_GRADIENT, _WINDOW) for tint in tints))
    shift = np.abs(cv2.GaussianBlur(tints[0] - tints[1], (0, 0), 2))
    if (shift > 2 * rounding + 0.5 * cv2.dilate(edges, _WINDOW)).any():
        return False
    # Two exposures of one scene agree in all that is coarse, and each has a grain of its own.
    grain = [sharp - soft for sharp, soft in zip(grey, smooth, strict=True)]
    grainy = np.minimum(*np.abs(grain)) > 0.5 + step / 24
    if grainy.sum() < max(64, 0.05 * grainy.size):
        return True
    return bool(((grain[0] > 0) == (grain[1] > 0))[grainy].mean() > 0.65)


def thread_map(work: Callable[[_Item], _Result], items: Sequence[_Item]) -> Iterator[_Result]:
    """Map in order, on all cores. Decoding and hashing run outside Python's lock."""
    with ThreadPoolExecutor(_threads()) as pool:
        for start in range(0, len(items), 1024):
            yield from pool.map(work, items[start : start + 1024])


def _threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)


def _without_shift_and_blur(difference: np.ndarray, picture: np.ndarray) -> np.ndarray:
    """Take out what two ways of resizing explain: multiples of the picture's derivatives."""
    orders = (1, 0), (0, 1), (2, 0), (0, 2)
    slopes = np.stack([cv2.Sobel(picture, -1, *order).ravel() for order in orders], axis=1)
    return difference.ravel() - slopes @ np.linalg.lstsq(slopes, difference.ravel())[0]


def _resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    image = Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image, np.float32)
