"""How a metric reads a raw map: its negative values, its size, and the masks beside it."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import Attribution, InputError
from lightning_xai.core.cells import Upsampling, cell_means, grid_shape
from lightning_xai.core.errors import check_choice, check_int

#: What becomes of negative values before anything else: they stay, become 0, or lose their sign.
Negatives: TypeAlias = Literal["keep", "clip", "abs"]


def check_negatives(negatives: Negatives) -> None:
    """Refuse an unknown way of reading negative values."""
    check_choice("negatives", negatives, get_args(Negatives))


@dataclass(frozen=True)
class Ranking:
    """How the pixels of a map are put in order.

    Attributes:
        negatives: What becomes of negative values first.
        seed: Orders equal values.
        grid: If given, the cells of such a grid are ranked by their means, in place of the pixels.
        upsampling: How a coarser map is enlarged.
    """

    negatives: Negatives = "keep"
    seed: int = 0
    grid: int | None = None
    upsampling: Upsampling = "bilinear"

    def __post_init__(self) -> None:
        check_negatives(self.negatives)
        check_choice("upsampling", self.upsampling, get_args(Upsampling))
        if self.grid is not None:
            check_int("grid", self.grid, 2)

    def shape(self, images: Tensor) -> tuple[int, int]:
        """Return the rows and columns of what is ranked in these images."""
        return grid_shape(self.grid or max(images.shape[-2:]), images)

    def count(self, images: Tensor) -> int:
        """Return how many pixels or cells are ranked."""
        return math.prod(self.shape(images))

    def values(self, maps: Tensor, images: Tensor) -> Tensor:
        """Return (..., h, w) maps as the values that are ranked."""
        if self.grid is None:
            return rectify_and_resize(maps, self.negatives, images.shape[-2:], self.upsampling)
        rectified = rectify_and_resize(maps, self.negatives)
        return cell_means(rectified, self.shape(images), self.upsampling)


def raw_maps(attribution: Attribution, images: Tensor | None = None) -> Tensor:
    """Return the (B, K, h, w) values, detached and in float32 or float64."""
    if not isinstance(attribution, Attribution):
        raise InputError(
            f"Got a {type(attribution).__name__} as the attribution. Give an explainer's result, "
            "or Attribution(values, targets) with shapes (B, K, h, w) and (B, K)."
        )
    values = attribution.values
    values = values.detach() if values.requires_grad else values
    if images is not None and len(images) != len(values):
        raise InputError(
            f"Got maps of {len(values)} images for {len(images)} images. Give the attribution of "
            "these very images."
        )
    return values.to(torch.promote_types(values.dtype, torch.float32))


def maps_to_pool(attribution: Attribution, grid: tuple[int, int]) -> Tensor:
    """Return the raw maps, to be averaged over a grid. Noise has one draw for each of its cells.

    The mean of many draws is nearly the same in every cell, and would score as a constant map.

    Example:
        >>> draws = torch.tensor([0.9, 0.1, 0.4, 0.6]).view(1, 1, 1, 4)
        >>> maps_to_pool(Attribution(draws, torch.tensor([[0]]), noise=True), (1, 2))
        tensor([[[[0.9000, 0.1000]]]])
    """
    maps, cells = raw_maps(attribution), grid[0] * grid[1]
    if attribution.noise and maps.shape[2:].numel() >= cells:
        return maps.flatten(2)[..., :cells].unflatten(2, grid)
    return maps


def rectify_and_resize(
    maps: Tensor,
    negatives: Negatives,
    size: tuple[int, ...] | None = None,
    upsampling: Upsampling = "bilinear",
) -> Tensor:
    """Return (..., h, w) maps with their negative values treated, then resized to (H, W).

    Bilinear resizing is that of ``Attribution.resized``, but in float64. In float32 its rounding
    would put the pixels of a flat region in an order that depends on their position.

    Example:
        >>> rectify_and_resize(torch.tensor([[-1.0, 0.3]]), "clip", (1, 4))
        tensor([[0.0000, 0.0750, 0.2250, 0.3000]])
    """
    if negatives != "keep":
        maps = maps.abs() if negatives == "abs" else maps.clamp(min=0)
    height, width = maps.shape[-2:]
    if size is None or (height, width) == tuple(size):
        return maps
    if upsampling == "nearest":
        return cell_means(maps, (size[0], size[1]), upsampling)
    wide = (maps.cpu() if maps.is_mps else maps).double().reshape(-1, 1, height, width)
    wide = F.interpolate(wide, size, mode="bilinear", antialias=size[0] < height or size[1] < width)
    return wide.float().reshape(*maps.shape[:-2], *size).to(maps)


def unit_peak(maps: Tensor) -> Tensor:
    """Divide each (..., h, w) map by its largest magnitude. An empty map stays as it is."""
    peak = maps.abs().amax((-2, -1), keepdim=True)
    return maps / peak.where(peak > 0, 1)


def are_finite(maps: Tensor) -> Tensor:
    """Return, for (B, K, h, w) maps, whether each is free of NaN and infinity."""
    return maps.isfinite().flatten(2).all(2)


def finite_or_zero(maps: Tensor) -> Tensor:
    """Return (B, K, h, w) maps, with zeros in place of each that is not finite."""
    return maps.where(are_finite(maps)[..., None, None], 0)


def if_finite(scores: Tensor, maps: Tensor) -> Tensor:
    """Return the (B, K) scores, with NaN for each map that holds a NaN or an infinity."""
    return scores.where(are_finite(maps), torch.nan)


def regions(masks: Tensor, maps: Tensor) -> Tensor:
    """Return (B, K, H, W) or (B, 1, H, W) booleans on the maps' device, refusing other masks."""
    count, targets = maps.shape[:2]
    if not isinstance(masks, Tensor):
        raise InputError(
            f"Got {type(masks).__name__} as masks. This metric needs data with masks or boxes, as "
            f"a tensor of shape ({count}, {targets}, H, W)."
        )
    if masks.ndim != 4 or len(masks) != count or masks.shape[1] not in (1, targets):
        raise InputError(
            f"Got masks of shape {tuple(masks.shape)} for maps of shape {tuple(maps.shape)}. "
            f"Give ({count}, {targets}, H, W) or ({count}, 1, H, W)."
        )
    if masks.dtype != torch.bool and not ((masks == 0) | (masks == 1)).all():
        raise InputError("The masks hold values other than 0 and 1. Pass a boolean tensor.")
    return masks.to(maps.device, torch.bool)
