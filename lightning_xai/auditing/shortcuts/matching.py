"""Finding a pattern of fine detail that recurs in images, and matching it at any pose.

Fine detail tells a mark from a natural part. Two dogs' eyes are alike in outline, but their fur
does not line up. Two copies of a logo line up in every edge.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import fft, ndimage
from torch import Tensor

from lightning_xai.auditing.shortcuts.pixels import blur, edges_of, grow, to_opponent

# Images are searched at their pictures' own resolution, within these sides. In an enlarged picture
# every edge has the same smooth profile, and would pass for a copy of the others.
_SIDES = 64, 256
# In cameras' pictures chroma is much smoother than luma, and in drawn marks it is not.
_CHROMA_GAIN = 2.0
# Detail that is fainter than about two grey levels is noise, and is not amplified.
_NOISE_FLOOR = 0.008
# The share of the aligned crops' energy that they must have in common, where the pattern is.
_COHERENCE = 0.2


class Pose(NamedTuple):
    """A template's size beside its own, and its angle in degrees."""

    scale: float = 1.0
    angle: float = 0.0


class Seed(NamedTuple):
    """A small patch of detail.

    Attributes:
        patch: (channels, h, w).
        image: Which one it is from.
        centre: Its row and column there.
        excess: How many times better it fits the class's images than others, less 1.
    """

    patch: Tensor
    image: int
    centre: tuple[int, int]
    excess: float


class Matches(NamedTuple):
    """Where a template fits best in each image.

    Attributes:
        scores: (B,) products of the image's detail with the template at unit length.
        poses: (B,) indices of the poses that were tried.
        centres: (B, 2) row and column of the template's middle.
    """

    scores: Tensor
    poses: Tensor
    centres: Tensor


@dataclass(frozen=True, eq=False)
class Detail:
    """The fine detail of images, at the same contrast everywhere.

    Attributes:
        values: (B, channels, S, S).
        colours: The images, at that size.
    """

    values: Tensor
    colours: Tensor

    @classmethod
    def of(cls, images: Tensor, resolution: int) -> "Detail":
        """Take a band of high frequencies, and divide it by its local strength.

        Args:
            images: The model's input.
            resolution: How many of a picture's pixels lie along its side.
        """
        side = min(max(resolution, _SIDES[0]), _SIDES[1])
        if images.shape[-1] > 1.2 * side:
            images = F.interpolate(images, (side, side), mode="bilinear", antialias=True)
        colours = to_opponent(images)
        band = blur(colours, 0.6) - blur(colours, 1.6)
        if band.shape[1] == 3:
            band[:, 1:] *= _CHROMA_GAIN
        strength = blur(band.square().sum(1, keepdim=True), 3.0)
        return cls(band / (strength + _NOISE_FLOOR**2).sqrt(), images)

    def of_some(self, places: Tensor | slice) -> "Detail":
        """Return that of some of the images."""
        return Detail(self.values[places], self.colours[places])

    @property
    def side(self) -> int:
        """S."""
        return self.values.shape[-1]

    @cached_property
    def _spectrum(self) -> Tensor:
        # With a margin, a template that hangs over one edge does not come in at the other.
        return torch.fft.rfft2(self.values, (fft.next_fast_len(round(1.12 * self.side), True),) * 2)

    def responses(self, template: Tensor, place: int | None = None) -> Tensor:
        """Return (B, S, S) scores of a (channels, h, w) template with its middle at each pixel."""
        spectrum = self._spectrum if place is None else self._spectrum[place, None]
        length, (height, width) = spectrum.shape[2], template.shape[1:]
        padded = F.pad(
            template / template.norm().clamp(min=1e-12), (0, length - width, 0, length - height)
        )
        kernel = torch.fft.rfft2(padded.roll((-(height // 2), -(width // 2)), (1, 2))).conj()
        product = spectrum[:, 0] * kernel[0]
        for channel in range(1, len(kernel)):
            product.addcmul_(spectrum[:, channel], kernel[channel])
        return torch.fft.irfft2(product, (length, length))[:, : self.side, : self.side]

    def match(self, template: Tensor, poses: list[Pose]) -> Matches:
        """Return the best of all places and poses in each image."""
        best = [
            self.responses(posed(template, pose, self.side)).flatten(1).max(1) for pose in poses
        ]
        scores, chosen = torch.stack([one.values for one in best]).max(0)
        places = torch.stack([one.indices for one in best]).gather(0, chosen[None])[0]
        return Matches(scores, chosen, torch.stack([places // self.side, places % self.side], 1))


def crops(images: Tensor, centres: Tensor, side: int, poses: list[Pose]) -> Tensor:
    """Return a square of an odd side around a row and column of each image, with a pose undone."""
    turns = torch.stack([_turn(pose) for pose in poses])
    grid = torch.einsum("hwj,bij->bhwi", _offsets(side, side), turns)
    grid = grid + centres.flip(1)[:, None, None]
    return F.grid_sample(images, 2 * grid / (images.shape[-1] - 1) - 1, align_corners=True)


def posed(template: Tensor, pose: Pose, most: int) -> Tensor:
    """Return a template that is scaled and turned about its middle, with odd sides up to most."""
    turn, sides = _turn(pose), torch.tensor(template.shape[:0:-1])
    width, height = (min(round(float(n)), most - 1) | 1 for n in turn.abs() @ sides.float())
    grid = _offsets(height, width) @ turn.inverse().T * 2 / sides
    return F.grid_sample(template[None], grid[None], align_corners=False)[0]


def placed(template: Tensor, centre: Tensor, side: int) -> Tensor:
    """Return a (channels, side, side) image of zeros, with a template's middle at a pixel."""
    height, width = template.shape[1:]
    top, left = int(centre[0]) - height // 2, int(centre[1]) - width // 2
    return F.pad(template, (left, side - left - width, top, side - top - height))


def common_part(aligned: Tensor, least: float = _COHERENCE) -> tuple[Tensor, Tensor]:
    """Return the mean of aligned crops, and (h, w) booleans where that mean is no accident."""
    count, mean = len(aligned), aligned.mean(0)
    energy = aligned.square().sum(1).mean(0)
    # The mean product of two different crops.
    shared = (count * mean.square().sum(0) - energy) / (count - 1)
    return mean, blur(shared, 2.0) > least + 0.6 / count


def central_template(aligned: Tensor) -> Tensor | None:
    """Return what aligned crops share around their middle, trimmed to odd sides, if anything."""
    mean, support = common_part(aligned)
    parts, count = ndimage.label(grow(support, 3))
    if not count:
        return None
    side, labels = len(support), torch.from_numpy(parts)
    nearness = (-_offsets(side, side).square().sum(2) / (side / 6) ** 2).exp()
    strengths = torch.bincount(labels.flatten(), (nearness * support).flatten())
    support &= labels == strengths[1:].argmax() + 1
    left, top, right, bottom = edges_of(support)
    trimmed = (mean * support)[:, top:bottom, left:right]
    return F.pad(trimmed, (0, 1 - (right - left) % 2, 0, 1 - (bottom - top) % 2))


def seed_templates(own: Detail, others: Detail, spots: Tensor, count: int) -> list[Seed]:
    """Return small patches near the spots that fit the class's other spots unusually well.

    Args:
        own: The class's images.
        others: Other classes' images, which say how well a patch fits by accident.
        spots: (B, K, 2) rows and columns that are worth a look, in the first B of ``own``.
        count: The most patches to return.
    """
    images, each = spots.shape[:2]
    side = min(max(own.side // 10, 6), 20) | 1
    places = torch.arange(images).repeat_interleave(each)
    upright, centres = [Pose()] * len(places), spots.flatten(0, 1).float()
    windows = crops(own.values[places], centres, 3 * side, upright)
    foreign = crops(others.values[places % len(others.values)], centres, 3 * side, upright)
    sources = windows[: 12 * each, :, side - side // 2 :, side - side // 2 :]
    patches = sources.unfold(2, side, side // 2).unfold(3, side, side // 2)[:, :, :3, :3]
    patches = patches.permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    kernels, origins = (
        F.normalize(patches.flatten(1)).view(patches.shape),
        torch.arange(len(patches)) // 9,
    )

    def best_fits(squares: Tensor) -> Tensor:
        fits = torch.cat([F.conv2d(part, kernels).amax((2, 3)) for part in squares.split(each)])
        return fits.view(images, each, -1).amax(1)

    fits, accidents = best_fits(windows), best_fits(foreign)
    fits[origins // each, torch.arange(len(patches))] = 0
    top = max(images // 4, 2)
    best = fits.topk(top, 0).values
    # A mark may be in a few of the other images too, so their very best fits are passed over.
    usual = accidents.quantile(0.75, 0)
    excess = best.mean(0) - usual
    chosen = []
    for _ in range(min(count, len(sources))):
        at = int(excess.argmax())
        step = torch.tensor(divmod(at % 9, 3)) - 1
        row, column = (centres[at // 9].long() + side // 2 * step).clamp(0, own.side - 1).tolist()
        ratio = float(excess[at] / usual[at].clamp(min=1))
        chosen.append(Seed(patches[at], at // 9 // each, (row, column), ratio))
        excess[origins == origins[at]] = -torch.inf
    return chosen


def _turn(pose: Pose) -> Tensor:
    cos, sin = (pose.scale * f(math.radians(pose.angle)) for f in (math.cos, math.sin))
    return torch.tensor([[cos, -sin], [sin, cos]])


def _offsets(height: int, width: int) -> Tensor:
    """Return the (h, w, 2) x and y of each pixel, from the middle."""
    down, across = (torch.arange(n) - (n - 1) / 2 for n in (height, width))
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), 2)
