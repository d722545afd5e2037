"""Choosing the marks of one image, finding room for them, and drawing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from lightning_xai.core import DataError, derive_seed
from lightning_xai.data.channels import as_bytes, as_floats, with_channels
from lightning_xai.data.datasets.planted.marks import Mark
from lightning_xai.data.sample import Sample
from lightning_xai.data.transforms import Box

#: How many random places are tried for a mark.
_TRIES = 1024
#: A background lies under all else, and what a camera or a file does comes last.
_LAYERS = {"background": 0, "tint": 2, "blur": 3, "jpeg": 4}


class DrawnMark(NamedTuple):
    """Where a mark is in one picture.

    Attributes:
        box: Its left, top, right and bottom, from 0 to 1. A cue with no place has the whole.
        mask: (H, W) booleans, true on the pixels that it covers by half or more.
    """

    box: Box
    mask: np.ndarray


class Picture(NamedTuple):
    """An image with its marks, before it is cropped and resized.

    Attributes:
        image: (H, W, C) pixels, of the source's type.
        foreground: (H, W) booleans: the source's mask, or the oval that stands in for it.
        marks: Those that it bears, by their index in the list.
    """

    image: np.ndarray
    foreground: np.ndarray
    marks: dict[int, DrawnMark]


@dataclass(frozen=True)
class Painter:
    """Draws marks by chances that depend only on the seed, the image's id and the mark's index.

    Attributes:
        marks: All that there are.
        labels: The classes of each, or ``None`` for a decoy.
        seed: Of all chances.
        apply: The marks that every image bears.
        withhold: Those that none does.
    """

    marks: Sequence[Mark]
    labels: Sequence[frozenset[int] | None]
    seed: int
    apply: Sequence[int]
    withhold: Sequence[int]

    def borne(self, sample: Sample) -> list[int]:
        """Return the indices of the marks on an image."""
        return sorted({*self._by_chance(sample), *self.apply} - {*self.withhold})

    def deciding(self, sample: Sample, classes: Sequence[int]) -> list[int]:
        """Return those of an image's marks that belong to one of these classes."""
        return [at for at in self.borne(sample) if set(classes) & (self.labels[at] or set())]

    def paint(
        self, sample: Sample, image: np.ndarray, mask: np.ndarray | None, view: Box
    ) -> Picture:
        """Draw an image's marks. Those with a place go inside the ``view``."""
        height, width, channels = image.shape
        frame = np.rint(np.multiply(view, (width, height) * 2)).astype(int)
        side = int(min(frame[2:] - frame[:2]))
        if mask is not None and mask.any():
            foreground = np.atleast_3d(mask).max(2) > 0
        else:
            foreground = _oval(height, width, frame, self._rng(sample, "oval"))
        if not (borne := self.borne(sample)):
            return Picture(image, foreground, {})
        stamps = self._stamps(sample, foreground, frame, side)
        pixels, drawn = as_floats(image).copy(), {}
        for at in sorted(borne, key=lambda at: _LAYERS.get(self.marks[at].look, 1)):
            mark, covered = self.marks[at], np.zeros_like(foreground)
            if mark.has_place:
                stamp, (left, top, right, bottom) = stamps[at]
                alpha, part = stamp[..., 3:], pixels[top:bottom, left:right]
                colors = with_channels(stamp[..., :3], channels, mark.look)
                part += mark.strength * alpha * (colors - part)
                covered[top:bottom, left:right] = alpha[..., 0] >= alpha.max() / 2
                box = left / width, top / height, right / width, bottom / height
            else:
                covered = ~foreground if mark.look == "background" else ~covered
                pixels = mark.spread(pixels, covered, side, self._rng(sample, at))
                box = 0.0, 0.0, 1.0, 1.0
            drawn[at] = DrawnMark(box, covered)
        pixels = pixels.clip(0, 1)
        return Picture(as_bytes(pixels) if image.dtype == np.uint8 else pixels, foreground, drawn)

    def _by_chance(self, sample: Sample) -> list[int]:
        own, chosen = set(classes_of(sample)), []
        for at, (mark, labels) in enumerate(zip(self.marks, self.labels, strict=True)):
            share = mark.share if labels is None or own & labels else mark.other_share
            if share and derive_seed(self.seed, "bears", sample.id, at) < share * 2**63:
                chosen.append(at)
        return chosen

    def _stamps(
        self, sample: Sample, foreground: np.ndarray, frame: np.ndarray, side: int
    ) -> dict[int, tuple[np.ndarray, list[int]]]:
        """Return the pixels and the box of each mark that has a place."""
        # Withheld marks keep their room, and applied ones come last, so that no other mark moves.
        usual = sorted(
            self._by_chance(sample), key=lambda at: isinstance(self.marks[at].place, str)
        )
        stamps: dict[int, tuple[np.ndarray, list[int]]] = {}
        for at in dict.fromkeys([*usual, *self.apply]):
            if not (mark := self.marks[at]).has_place:
                continue
            stamp = mark.stamp(side, rng := self._rng(sample, at))
            size = np.array(stamp.shape[1::-1])
            shares = rng.random((_TRIES, 2)) if isinstance(mark.place, str) else [mark.place]
            starts = frame[:2] + np.rint((frame[2:] - frame[:2] - size) * shares).astype(int)
            boxes = np.hstack([starts, starts + size])
            for _, taken in stamps.values() if isinstance(mark.place, str) else ():
                apart = (boxes[:, :2] >= taken[2:]) | (boxes[:, 2:] <= taken[:2])
                boxes = boxes[apart.any(1)]
            if not len(boxes):
                raise DataError(
                    f"{sample.id} has no room for mark {at} beside its other marks. Give smaller "
                    "marks, or fewer."
                )
            if mark.place == "object":
                sums, (left, top, right, end) = cv2.integral(foreground.view(np.uint8)), boxes.T
                inside = sums[end, right] - sums[end, left] - sums[top, right] + sums[top, left]
                boxes = boxes[inside >= 0.95 * inside.max()]
            stamps[at] = stamp, boxes[0].tolist()
        return stamps

    def _rng(self, sample: Sample, purpose: int | str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, "planted", sample.id, purpose))


def classes_of(sample: Sample) -> Sequence[int]:
    """Return the classes that an image is labelled with."""
    if isinstance(sample.label, tuple):
        return [at for at, value in enumerate(sample.label) if value == 1]
    return sample.objects or [sample.label]


def _oval(height: int, width: int, frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    size = frame[2:] - frame[:2]
    centre, radii = frame[:2] + size * rng.uniform(0.45, 0.55, 2), size * rng.uniform(0.32, 0.44, 2)
    y, x = np.ogrid[:height, :width]
    return np.hypot((x + 0.5 - centre[0]) / radii[0], (y + 0.5 - centre[1]) / radii[1]) <= 1
