"""Separating a mark from what surrounds it in its crops.

A layer is (h, w, C + 1) floats: the colours times the opacity, and the opacity.
"""

from functools import reduce

import cv2
import numpy as np

from lightning_xai.data.channels import as_floats
from lightning_xai.data.transforms import resize_image

_FEWEST_CROPS = 8
#: Colours are the same if no channel differs by this much.
_SAME_COLOUR = 0.1
#: A mark's own colour covers this share of a crop, in all but the second share of the crops.
_LEAST_COVER, _EXCEPTIONS = 0.04, 0.15
_SAMPLED_PIXELS = 1000


def cut_outs(crops: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Return a layer for each crop, in each of the ways that finds a mark in them."""
    if len(crops) < _FEWEST_CROPS:
        return []
    pixels = [as_floats(crop) for crop in crops]
    return [layers for layers in (_by_place(pixels), _by_colour(pixels)) if layers]


def _by_place(crops: list[np.ndarray]) -> list[np.ndarray]:
    """Keep what aligned crops share, which may be translucent.

    A pixel is αF + (1 − α)B, where only B differs between crops. So it varies 1 − α times as much
    as the crops' border does. If little varies less than that, there is nothing to return.
    """
    height, width = map(int, np.median([crop.shape[:2] for crop in crops], 0))
    stack = np.stack([resize_image(crop, height, width) for crop in crops])
    usual = np.median(stack, 0)
    spread = np.median(abs(stack - usual).mean(3), 0)
    border = np.ones((height, width), bool)
    border[1:-1, 1:-1] = False
    if (scale := np.median(spread[border])) < 0.02:
        return []
    alpha = (1 - spread / scale).clip(0, 1)
    shown = cv2.dilate((alpha > 0.35).view(np.uint8), np.ones((3, 3), np.uint8))
    if shown.mean() < 0.1:
        return []
    colours = usual - (1 - alpha[..., None]) * np.median(usual[border], 0)
    return [np.dstack([colours, alpha]).clip(0, 1) * shown[..., None]] * len(crops)


def _by_colour(crops: list[np.ndarray]) -> list[np.ndarray]:
    """Keep the colours that nearly all crops have. This follows a shape that varies, as a date."""
    rng = np.random.default_rng(0)
    samples = np.stack([rng.choice(np.vstack([*crop]), _SAMPLED_PIXELS) for crop in crops])
    tried = np.unique(np.rint(np.vstack([*samples[:_FEWEST_CROPS]]) * 16) / 16, axis=0)
    covers = np.array([(_distance(samples, one) < _SAME_COLOUR).mean(1) for one in tried])
    if not len(own := tried[np.quantile(covers, _EXCEPTIONS, axis=1) >= _LEAST_COVER]):
        return []
    layers = []
    for crop in crops:
        nearest = reduce(np.minimum, (_distance(crop, colour) for colour in own))
        # A stroke's edge is mixed with what is behind it, so the opacity falls off slowly.
        alpha = (2 - nearest / (2 * _SAME_COLOUR)).clip(0, 1)[..., None]
        layers.append(np.dstack([crop * alpha, alpha]))
    return layers


def _distance(pixels: np.ndarray, colour: np.ndarray) -> np.ndarray:
    return abs(pixels - colour).max(-1)
