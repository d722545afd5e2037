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
from lightning_xai.auditing.shortcuts.interventions import Picked
from lightning_xai.auditing.shortcuts.pixels import blur, fill, grow, paste, to_opponent
from lightning_xai.auditing.shortcuts.sampling import Half, ImageSet

# An image has a cue if it goes further than this share of other classes' images. The cue is
# tested if that is true of enough of the class's images.
_BEYOND, _SHARE = 0.9, 0.45
# A quantile that no small part of a picture can move.
_MOST = 0.8
_QUALITIES = (95, 85, 75, 60, 45, 30, 20, 14, 9, 5)


class Cue(ABC):
    """A property of a whole image.

    Attributes:
        kind: Its name in a finding.
        needs_colour: Whether only RGB images can have it.
    """

    kind: ClassVar[Kind]
    needs_colour: ClassVar[bool] = False

    def fits(self, images: ImageSet) -> bool:
        """Return whether such images can have it."""
        return images.images.shape[1] == 3 or not self.needs_colour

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
    """The colour of an image's black and of its white.

    A tint moves those. A blue sky or a ginger cat does not, since something else in the picture
    is still dark or bright in every channel.
    """

    kind = "tint"
    needs_colour = True

    def measure(self, images: Picked) -> Tensor:
        """Return the two chromas of black, and then those of white."""
        return to_opponent(_levels(images.images))[:, 1:, :, 0].mT.flatten(1)

    def give(self, hosts: Picked, donors: Picked) -> Tensor:
        """Stretch each channel from the donor's black to its white."""
        return _stretched(hosts.images, _levels(hosts.images), _levels(donors.images))

    def describe(self, gap: Tensor) -> str:
        """Name the hue."""
        blue, red = gap.view(2, 2).sum(0).tolist()
        hues = "blue", "purple", "red", "orange", "yellow", "green", "green", "cyan"
        return f"more {hues[round(np.arctan2(red, blue) / (np.pi / 4)) % 8]}"


class Brightness(Cue):
    """How bright an image's black and its white are."""

    kind = "brightness"

    def measure(self, images: Picked) -> Tensor:
        """Return the luma of both."""
        return _levels(_luma(images.images)).flatten(1)

    def give(self, hosts: Picked, donors: Picked) -> Tensor:
        """Stretch all channels alike."""
        return _stretched(hosts.images, *(_levels(_luma(one.images)) for one in (hosts, donors)))

    def describe(self, gap: Tensor) -> str:
        """Say whether the level or the contrast differs more."""
        black, white = gap.tolist()
        if abs(white - black) > 2 * abs(white + black):
            return "higher in contrast" if white > black else "lower in contrast"
        return "brighter" if black + white > 0 else "darker"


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


class Saturation(Graded):
    """How much an image's colours differ."""

    kind = "saturation"
    needs_colour = True

    def level(self, images: Tensor) -> Tensor:
        """Return the logarithm of a high quantile of the chroma's distance from its mean."""
        chroma = to_opponent(images)[:, 1:].flatten(2)
        distances = (chroma - chroma.mean(2, keepdim=True)).square().sum(1).sqrt()
        return (_quantile(distances, _MOST) + 2 / 255).log()

    def variants(self, images: Tensor) -> list[Tensor]:
        """Return the images from grey to vivid."""
        luma = _luma(images)
        return [luma + gain * (images - luma) for gain in (0, 0.15, 0.3, 0.5, 0.7, 1.4, 2, 3)]

    def describe(self, gap: Tensor) -> str:
        """Say which way."""
        return "more colourful" if gap > 0 else "greyer"


class Sharpness(Graded):
    """How strong the finest edges are beside coarser ones."""

    kind = "sharpness"

    def level(self, images: Tensor) -> Tensor:
        """Return the logarithm of the ratio of two bands' strengths."""
        luma = _luma(images)
        smooth = blur(luma, 1.0)
        fine, coarse = luma - smooth, smooth - blur(luma, 3.0)
        return torch.log(_strength(fine) / _strength(coarse))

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
        return (_quantile(blur(checker, 2.0).flatten(1), 0.1).sqrt() + 2 / 255).log()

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


CUES = Tint(), Saturation(), Brightness(), Sharpness(), Noise(), Compression()


@dataclass(frozen=True)
class Shift:
    """The way in which a class's images differ from the others in a cue.

    Attributes:
        cue: What differs.
        gap: (S,) the difference of the two means.
        direction: (S,) that over each number's variance, along which they part best.
        threshold: How far along it an image must be, to have the cue.
    """

    cue: Cue
    gap: Tensor
    direction: Tensor
    threshold: float

    @classmethod
    def find(cls, cue: Cue, half: Half) -> "Shift | None":
        """Return the difference in the discovery images, if it is large enough to test."""
        own, others = (cue.measure(Picked.all(images)) for images in half)
        gap = own.mean(0) - others.mean(0)
        direction = gap / (own.var(0) + others.var(0) + 1e-6)
        threshold = float((others @ direction).quantile(_BEYOND))
        is_large = (own @ direction > threshold).float().mean() >= _SHARE
        return cls(cue, gap, direction, threshold) if is_large else None

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) masks that are full where an image has the cue, and (B,) scores."""
        scores, size = self.cue.measure(Picked.all(images)) @ self.direction, images.cells.size
        return (scores > self.threshold)[:, None, None].expand(-1, size, size), scores


def give_background(hosts: Picked, donors: Picked) -> Tensor:
    """Put each host's object on its donor's background, from which the donor's object is gone."""
    return paste(fill(donors.images, grow(donors.objects, 3)), hosts.images, hosts.objects)


def _levels(images: Tensor) -> Tensor:
    """Return (B, channels, 2, 1): each channel's black and white, but for a few odd pixels."""
    ends = [_quantile(images.flatten(2), share) for share in (0.005, 0.995)]
    return torch.stack(ends, 2)[..., None]


def _stretched(images: Tensor, own: Tensor, wanted: Tensor) -> Tensor:
    gains = (wanted.diff(dim=2) / own.diff(dim=2).clamp(min=1e-3)).clamp(max=2)
    return ((images - own[:, :, :1]) * gains + wanted[:, :, :1]).clamp(0, 1)


def _quantile(values: Tensor, share: float) -> Tensor:
    return torch.from_numpy(np.quantile(values.numpy(), share, -1, method="nearest"))


def _luma(images: Tensor) -> Tensor:
    return to_opponent(images)[:, :1] if images.shape[1] == 3 else images.mean(1, keepdim=True)


def _strength(band: Tensor) -> Tensor:
    return _quantile(band.abs().flatten(1), _MOST) + 3e-4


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
