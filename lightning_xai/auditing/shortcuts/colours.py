"""Marks that are known by one exact colour, whatever their shape, size and angle."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from lightning_xai.auditing.shortcuts.interventions import LARGE
from lightning_xai.auditing.shortcuts.pixels import area, blur, closed, grow
from lightning_xai.auditing.shortcuts.sampling import ImageSet

# In a histogram of red, green and blue, a colour is a cube of 3 bins within one of 9.
_BINS, _NEAR, _AROUND = 32, 3, 9
# It must cover this much of an image, and be in this share of a class's images.
_AREA, _SHARE = 0.0015, 0.4
_PURITY = 0.5
# A plateau varies by less than the first, and its surroundings differ by more than the second.
_FLAT, _STEP = 8 / 255, 20 / 255


@dataclass(frozen=True)
class Colour:
    """A colour that was drawn, and not photographed.

    Natural colours shade into their neighbours. A drawn one is a spike in the image's histogram.
    Greys are too common for that, so they must form a plateau: a flat patch with a sharp edge.

    Attributes:
        bins: (3,) its place in the histogram.
        flat: Whether it is looked for as a plateau.
    """

    bins: Tensor
    flat: bool

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) where each image has it, and (B,) how pure it is there."""
        distances = (_binned(images.images) - self.bins[:, None, None]).abs().amax(1)
        near, around = distances <= _NEAR // 2, distances <= _AROUND // 2
        if self.flat:
            near &= plateaus(images.images)
        purity = area(near) / area(around).clamp(min=1e-9)
        found = (area(near) >= _AREA) & (purity >= (0 if self.flat else _PURITY))
        # Single pixels of that colour elsewhere are left out.
        dense = blur(near, 1.5)
        cores = near & (dense >= 0.5 * dense.amax((1, 2), keepdim=True)) & found[:, None, None]
        return closed(grow(cores, 2) & around, 2), purity

    def sign(self, purities: Tensor) -> str:
        """Say why it is an artefact."""
        red, green, blue = ((self.bins + 0.5) * 256 / _BINS).long().tolist()
        return f"It has the same colour wherever it is found, near #{red:02x}{green:02x}{blue:02x}."


def find_colours(own: Tensor, others: Tensor) -> list[Colour]:
    """Return the spike and the plateau that most of a class's RGB images have, and few others."""
    found = []
    for flat in (False, True):
        ours, theirs = _shares(own, flat), _shares(others, flat)
        gaps = (ours - theirs) * (ours >= _SHARE) * (theirs <= ours / 3)
        if not flat:
            # Any photo's highlights and shadows pile up at white and black.
            gaps[:_NEAR, :_NEAR, :_NEAR] = gaps[-_NEAR:, -_NEAR:, -_NEAR:] = 0
        if gaps.max() > 0:
            # Of the cubes that hold the colour, the middle one.
            best = (gaps == gaps.max()).nonzero()
            found.append(
                Colour(best[torch.cdist(best.float(), best.float()).sum(1).argmin()], flat)
            )
    return found


def plateaus(images: Tensor) -> Tensor:
    """Return (B, H, W) the small patches of one colour that have a sharp edge nearly all round."""
    pixels, masks = images.numpy(), np.zeros_like(images[:, 0], bool)
    steps = F.pad(images.diff(dim=2).abs(), (0, 0, 0, 1)).maximum(
        F.pad(images.diff().abs(), (0, 1))
    )
    for image, mask, smooth in zip(pixels, masks, (steps.amax(1) <= _FLAT).numpy(), strict=True):
        labels = ndimage.label(ndimage.binary_erosion(smooth))[0]
        shares = np.bincount(labels.ravel()) / labels.size
        for label, box in enumerate(ndimage.find_objects(labels), 1):
            if not _AREA / 2 <= shares[label] <= LARGE:
                continue
            around = tuple(slice(max(side.start - 4, 0), side.stop + 4) for side in box)
            part, colours = labels[around] == label, image[:, *around]
            gaps = np.abs(colours - np.median(colours[:, part], 1)[:, None, None]).max(0)
            reach = ndimage.distance_transform_cdt(~part)
            if gaps[part].mean() <= _FLAT / 2 and (gaps[reach == 4] > _STEP).mean() >= 0.7:
                mask[around] |= (reach <= 2) & (gaps <= _STEP)
    return torch.from_numpy(masks)


def _shares(images: Tensor, flat: bool) -> Tensor:
    """Return, for each bin, the share of the images that have the colour around it."""
    red, green, blue = _binned(images).flatten(2).unbind(1)
    weights = plateaus(images).flatten(1).float() if flat else torch.ones(red.shape)
    counts = torch.zeros(len(images), _BINS**3)
    counts.scatter_add_(1, (red * _BINS + green) * _BINS + blue, weights / red.shape[1])
    has = (near := _cube_sums(counts, _NEAR)) >= _AREA
    return (has if flat else has & (near >= _PURITY * _cube_sums(counts, _AROUND))).float().mean(0)


def _binned(images: Tensor) -> Tensor:
    return (images * _BINS).long().clamp(max=_BINS - 1)


def _cube_sums(counts: Tensor, side: int) -> Tensor:
    bins = torch.arange(_BINS)
    window = ((bins[:, None] - bins).abs() <= side // 2).float()
    sums = counts.view(-1, _BINS, _BINS, _BINS)
    for _ in range(3):
        sums = (sums @ window).movedim(-1, 1)
    return sums
