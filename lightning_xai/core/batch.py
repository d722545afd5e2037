"""What every data module yields."""

from typing import NamedTuple

from torch import Tensor


class Batch(NamedTuple):
    """Images with their truth.

    Attributes:
        images: (B, channels, H, W) floats in [0, 1], not normalised.
        labels: (B,) class indices. For multi-label data they are (B, C) floats that are 0 or 1, and
            for regression (B, C) floats.
        ids: A name for each image that is stable across runs and machines.
        objects: (B, K) class of each region, or -1 where an image has no such region.
        masks: (B, K, H, W) booleans, true inside each region. ``None``, as is ``objects``, when
            the split has no regions at all.
    """

    images: Tensor
    labels: Tensor
    ids: tuple[str, ...]
    objects: Tensor | None = None
    masks: Tensor | None = None
