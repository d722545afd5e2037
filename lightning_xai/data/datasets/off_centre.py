"""Photos whose subjects are moved out of the middle, where a fixed blob would find them."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lightning_xai.core import derive_seed
from lightning_xai.core.errors import InputError, require_valid
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.datasets.planted.base import PaintedDataModule, PaintedSamples
from lightning_xai.data.loading import ImageDataset
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split


class OffCentre(PaintedDataModule):
    """Another dataset's held-out images and masks, each shifted in a direction of its own.

    What leaves the picture on one side comes back on the other. So no pixel is lost or made up, and
    each object keeps its size, but a seam runs through the picture. Training images do not move.

    Args:
        source: Gives the images, the splits, the view and the batch size.
        distance: How far each image moves, as a share of its side.
        seed: With an image's id, decides its direction. The training seed does not.

    Example:
        >>> from lightning_xai.data import Synthetic
        >>> source = Synthetic(test_size=4)
        >>> plain, moved = (data.preview(2, "test").masks for data in (source, OffCentre(source)))
        >>> plain.equal(moved), plain.sum().equal(moved.sum())
        (False, True)
    """

    draws_marks = False

    def __init__(self, source: ImageDataModule, distance: float = 0.35, seed: int = 0) -> None:
        require_valid(("distance", distance, 0 < distance <= 0.5, "a share above 0, up to 0.5"))
        self.distance, self.seed = distance, seed
        super().__init__(source)
        if source.runs_model:
            raise InputError(
                f"{type(source).__name__} checks its images with the model, and that would not "
                "hold for the shifted ones. Leave out off_centre, or shift its source."
            )

    def describe(self) -> dict[str, Any]:
        """Return the source's facts, with this data's ``contents``."""
        return self._with_own_contents(self.source.describe(), repr(self._options()))

    def _options(self) -> dict[str, Any]:
        return {"distance": self.distance, "seed": self.seed}

    def _painted(self, split: Split, plain: ImageDataset) -> ImageDataset:
        if split == "train":
            return plain
        return self._already_framed(_Shifted(plain.uncached(), self.distance, self.seed), plain)


@dataclass(frozen=True, eq=False)
class _Shifted(PaintedSamples):
    """The images of a split as the model would see them, each shifted on request."""

    plain: ImageDataset
    distance: float
    seed: int

    def __len__(self) -> int:
        return len(self.plain)

    def _sample(self, at: int) -> Sample:
        sample = self.plain.samples[at]
        pair = LazyArray(partial(self._pair, at), sample.id)
        return replace(sample, image=pair, mask=None if sample.mask is None else pair)

    def _pair(self, at: int) -> tuple[np.ndarray, np.ndarray | None]:
        item = self.plain[at]
        angle = 2 * math.pi * derive_seed(self.seed, "off centre", item.id) / 2**63
        length = self.distance * len(item.image)
        shift = round(length * math.sin(angle)), round(length * math.cos(angle))
        mask = None if item.mask is None else np.roll(item.mask, shift, (0, 1))
        return np.roll(item.image, shift, (0, 1)), mask
