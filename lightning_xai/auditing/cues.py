"""Cues with no place: how to measure each in an image, and how to give it to another."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_xai.auditing.findings import Kind
from lightning_xai.auditing.interventions import Picked
from lightning_xai.auditing.pixels import (
    area,
    blur,
    fill,
    from_opponent,
    grow,
    middle,
    paste,
    to_opponent,
)
from lightning_xai.auditing.sampling import Half, ImageSet

# An image has a cue if it goes further than this share of other classes' images. The cue is
# tested if that is true of enough of the class's images.
_BEYOND, _SHARE = 0.9, 0.45
_QUALITIES = (95, 85, 75, 60, 45, 30, 20, 14, 9, 5)


class Cue(ABC):
    """A property of a whole image.

    Attributes:
        kind: Its name in a finding.
    """

    kind: ClassVar[Kind]

    def fits(self, images: ImageSet) -> bool:
        """Return whether such images can have it."""
        return True

    @abstractmethod
    def measure(self, images: Picked) -> Tensor:
        """Return (B, S) numbers that describe it."""

    @abstractmethod
    def give(self, hosts: Picked, donors: Picked) -> Tensor:
        """Return the hosts' images, each changed to measure as its donor does."""

    @abstractmethod
    def describe(self, gap: Tensor) -> str:
        """Finish "Its images are", from by how much they exceed the others in each number."""


class Tint(Cue):
    """The mean and the spread of chroma away from the object, whose own colour is no artefact."""

    kind = "tint"

    def fits(self, images: ImageSet) -> bool:
        """Return whether the images are in colour."""
        return images.images.shape[1] == 3

    def measure(self, images: Picked) -> Tensor:
        """Return the mean of the blue and of the red chroma, and their spread."""
        return _moments(to_opponent(images.images)[:, 1:], _surroundings(images))

    def give(self, hosts: Picked, donors: Picked) -> Tensor:
        """Shift and scale the chroma, and keep the luma."""
        values = to_opponent(hosts.images)
        values[:, 1:] = _rescaled(values[:, 1:], self.measure(hosts), self.measure(donors))
        return from_opponent(values)

    def describe(self, gap: Tensor) -> str:
        """Name the hue."""
        blue, red, spread = gap.tolist()
        if abs(spread) > np.hypot(blue, red):
            return "more colourful" if spread > 0 else "greyer"
        hues = "blue", "purple", "red", "orange", "yellow", "green", "green", "cyan"
        return f"more {hues[round(np.arctan2(red, blue) / (np.pi / 4)) % 8]}"


class Brightness(Cue):
    """The mean and the spread of luma away from the object."""

    kind = "brightness"

    def measure(self, images: Picked) -> Tensor:
        """Return the mean and the spread."""
        return _moments(_luma(images.images), _surroundings(images))

    def give(self, hosts: Picked, donors: Picked) -> Tensor:
        """Shift and scale the luma, and keep the chroma."""
        luma = _luma(hosts.images)
        wanted = _rescaled(luma, self.measure(hosts), self.measure(donors))
        return (hosts.images + wanted - luma).clamp(0, 1)

    def describe(self, gap: Tensor) -> str:
        """Say whether the mean or the contrast differs."""
        mean, spread = gap.tolist()
        if abs(spread) > abs(mean):
            return "higher in contrast" if spread > 0 else "lower in contrast"
        return "brighter" if mean > 0 else "darker"


class Graded(Cue):
    """A cue of one number, which is given by trying a filter at several strengths."""

    @abstractmethod
    def level(self, images: Tensor) -> Tensor:
        """Return the (B,) numbers."""

    @abstractmethod
    def variants(self, images: Tensor) -> list[Tensor]:
        """Return the images at each strength of the filter."""

    def measure(self, images: Picked) -> Tensor:
        """Return the level, as (B, 1)."""
        return self.level(images.images)[:, None]

    def give(self, hosts: Picked, donors: Picked) -> Tensor:
        """Return the variant of each host whose level is nearest to its donor's."""
        best, wanted = hosts.images, self.level(donors.images)
        for variant in self.variants(hosts.images):
            variant = variant.clamp(0, 1)
            is_nearer = (self.level(variant) - wanted).abs() < (self.level(best) - wanted).abs()
            best = torch.where(is_nearer[:, None, None, None], variant, best)
        return best


class Sharpness(Graded):
    """How strong the finest edges are beside coarser ones."""

    kind = "sharpness"

    def level(self, images: Tensor) -> Tensor:
        """Return the logarithm of the ratio of two bands' energies."""
        luma = _luma(images)
        smooth = blur(luma, 1.0)
        fine, coarse = luma - smooth, smooth - blur(luma, 3.0)
        return torch.log((_energy(fine) + 1e-7) / (_energy(coarse) + 1e-7))

    def variants(self, images: Tensor) -> list[Tensor]:
        """Return Gaussian blurs and unsharp masks."""
        detail = images - blur(images, 1.0)
        blurred = [blur(images, sigma) for sigma in (0.45, 0.6, 0.8, 1.1, 1.5, 2.2, 3.0)]
        return blurred + [images + amount * detail for amount in (0.5, 1.0, 2.0, 4.0)]

    def describe(self, gap: Tensor) -> str:
        """Say which way."""
        return "sharper" if gap > 0 else "more blurred"


class Noise(Graded):
    """How much neighbouring pixels differ in the smoothest parts of an image."""

    kind = "noise"

    def level(self, images: Tensor) -> Tensor:
        """Return the logarithm of a low quantile of the finest detail's local strength."""
        checker = images.diff(dim=2).diff(dim=3).square().mean(1)
        return (blur(checker, 2.0).flatten(1).quantile(0.1, 1).sqrt() + 2 / 255).log()

    def variants(self, images: Tensor) -> list[Tensor]:
        """Return the images with Gaussian noise, and smoothed."""
        noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
        noisy = [images + 0.005 * 1.6**step * noise for step in range(8)]
        return noisy + [blur(images, sigma) for sigma in (0.45, 0.6, 0.8)]

    def describe(self, gap: Tensor) -> str:
        """Say which way."""
        return "noisier" if gap > 0 else "less noisy"


class Compression(Cue):
    """JPEG's blocks, in the picture before it is resized. They can be added, but not taken out."""

    kind = "compression"

    def fits(self, images: ImageSet) -> bool:
        """Return whether JPEG can hold such pictures."""
        pixels = images.audited.source(images.rows[0])
        return pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3) and min(pixels.shape[:2]) > 16

    def measure(self, images: Picked) -> Tensor:
        """Return by how much the steps between 8 × 8 blocks exceed those within them."""
        return torch.tensor([[_blockiness(pixels)] for pixels in _sources(images)])

    def give(self, hosts: Picked, donors: Picked) -> Tensor:
        """Save each host at the quality that makes it as blocky as its donor, and resize it."""
        given = []
        for pixels, wanted in zip(_sources(hosts), self.measure(donors).tolist(), strict=True):
            variants = [pixels, *(_as_jpeg(pixels, quality) for quality in _QUALITIES)]
            gaps = [abs(_blockiness(variant) - wanted[0]) for variant in variants]
            resized = hosts.among.audited.transform(variants[np.argmin(gaps)], None)[0]
            given.append(
                torch.tensor(resized).permute(2, 0, 1) / (255 if resized.dtype == np.uint8 else 1)
            )
        return torch.stack(given)

    def describe(self, gap: Tensor) -> str:
        """Say which way."""
        return "more compressed" if gap > 0 else "less compressed"


CUES = Tint(), Brightness(), Sharpness(), Noise(), Compression()


@dataclass(frozen=True)
class Shift:
    """The way in which a class's images differ from the others in a cue.

    Attributes:
        cue: What differs.
        direction: (S,) the difference of the two medians.
        threshold: How far along it an image must be, to have the cue.
    """

    cue: Cue
    direction: Tensor
    threshold: float

    @classmethod
    def find(cls, cue: Cue, half: Half) -> "Shift | None":
        """Return the difference in the discovery images, if it is large enough to test."""
        own, others = (cue.measure(Picked.all(images)) for images in half)
        direction = own.mean(0) - others.mean(0)
        threshold = float((others @ direction).quantile(_BEYOND))
        is_large = (own @ direction > threshold).float().mean() >= _SHARE
        return cls(cue, direction, threshold) if is_large else None

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) masks that are full where an image has the cue, and (B,) scores."""
        scores, size = self.cue.measure(Picked.all(images)) @ self.direction, images.cells.size
        return (scores > self.threshold)[:, None, None].expand(-1, size, size), scores


def give_background(hosts: Picked, donors: Picked) -> Tensor:
    """Put each host's object on its donor's background, from which the donor's object is gone."""
    return paste(fill(donors.images, grow(donors.objects, 3)), hosts.images, hosts.objects)


def give_corners(hosts: Picked, donors: Picked) -> Tensor:
    """Give each host the corners of its donor, which stand for the background without masks."""
    images = hosts.images
    return paste(images, donors.images, ~middle(images.shape[-1]).expand(len(images), -1, -1))


def _surroundings(images: Picked) -> Tensor:
    objects = images.objects
    is_known = (area(objects) > 0) & (area(objects) < 0.9)
    return ~torch.where(is_known[:, None, None], objects, middle(objects.shape[-1]))


def _moments(planes: Tensor, masks: Tensor) -> Tensor:
    """Return each plane's mean in the masks, and then the spread of them all."""
    weights = masks[:, None] / masks.sum((1, 2)).clamp(min=1)[:, None, None, None]
    means = (planes * weights).sum((2, 3))
    variances = ((planes - means[..., None, None]).square() * weights).sum((1, 2, 3))
    return torch.cat([means, variances.sqrt()[:, None]], 1)


def _rescaled(planes: Tensor, own: Tensor, wanted: Tensor) -> Tensor:
    gains = ((wanted[:, -1:] + 1e-3) / (own[:, -1:] + 1e-3)).clamp(max=2)[..., None, None]
    return (planes - own[:, :-1, None, None]) * gains + wanted[:, :-1, None, None]


def _luma(images: Tensor) -> Tensor:
    return to_opponent(images)[:, :1] if images.shape[1] == 3 else images.mean(1, keepdim=True)


def _energy(values: Tensor) -> Tensor:
    return values.square().mean((1, 2, 3))


def _sources(images: Picked) -> list[np.ndarray]:
    return [images.among.audited.source(row) for row in images.among.rows[images.places.numpy()]]


def _blockiness(pixels: np.ndarray) -> float:
    grey = pixels.mean(2, dtype=np.float32) * (1 if pixels.dtype == np.uint8 else 255)
    ratios = []
    for plane in (grey, grey.T):
        # A real edge must not outweigh the faint steps between blocks.
        steps = np.abs(np.diff(plane, axis=0)).clip(max=12).mean(1) + 0.1
        ratios.append(steps[7::8].mean() / steps.mean() if len(steps) > 7 else 1.0)
    return float(np.log(ratios).mean())


def _as_jpeg(pixels: np.ndarray, quality: int) -> np.ndarray:
    if pixels.dtype != np.uint8:
        return pixels
    Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels).save(
        stream := io.BytesIO(), "JPEG", quality=quality
    )
    return np.asarray(Image.open(stream)).reshape(pixels.shape)
