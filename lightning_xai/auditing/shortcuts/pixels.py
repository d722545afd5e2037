"""Operations on (B, channels, H, W) images and (B, H, W) masks, on the host."""

import torch
from torch import Tensor

from lightning_xai.data.transforms import Box

# The luma and the two chroma axes of JPEG, from R, G and B.
_OPPONENT = ((0.299, 0.587, 0.114), (-0.1687, -0.3313, 0.5), (0.5, -0.4187, -0.0813))


def blur(values: Tensor, sigma: float) -> Tensor:
    """Smooth the last two axes with a Gaussian. A constant stays the same, also at the edges."""

    def weights(length: int) -> Tensor:
        places = torch.arange(length, dtype=torch.float32)
        distances = (places[:, None] - places).abs() / sigma
        # Denormal numbers would slow the product down.
        return (-(distances**2) / 2).masked_fill(distances > 4, -torch.inf).softmax(1)

    return weights(values.shape[-2]) @ values.float() @ weights(values.shape[-1]).T


def grow(masks: Tensor, pixels: int) -> Tensor:
    """Widen masks by some pixels on every side."""

    def near(length: int) -> Tensor:
        places = torch.arange(length)
        return ((places[:, None] - places).abs() <= pixels).float()

    return near(masks.shape[-2]) @ masks.float() @ near(masks.shape[-1]) > 0


def closed(masks: Tensor, pixels: int) -> Tensor:
    """Fill the gaps in masks that are at most twice some pixels wide."""
    return ~grow(~grow(masks, pixels), pixels)


def paste(images: Tensor, donors: Tensor, masks: Tensor) -> Tensor:
    """Return the images with the donors' pixels in the masks. The seam fades out around them."""
    share = torch.maximum(blur(grow(masks, 1), 1.0), masks.float())[:, None]
    return torch.lerp(images, donors, share).clamp(0, 1)


def fill(images: Tensor, masks: Tensor) -> Tensor:
    """Replace what is in the masks by a smooth continuation of what is around them.

    Example:
        >>> images, masks = torch.full((1, 1, 9, 9), 0.5), torch.zeros(1, 9, 9, dtype=torch.bool)
        >>> images[..., 4, 4], masks[..., 4, 4] = 1.0, True
        >>> fill(images, masks)[0, 0, 4, 4]
        tensor(0.5000)
    """
    known = (~masks)[:, None].float()
    guess = (images * known).sum((2, 3), keepdim=True) / known.sum((2, 3), keepdim=True).clamp(1)
    # Each finer estimate takes over wherever it has known pixels nearby.
    for sigma in (images.shape[-1] / 8, images.shape[-1] / 24, 1.5):
        guess = (blur(images * known, sigma) + 0.02 * guess) / (blur(known, sigma) + 0.02)
    return torch.where(masks[:, None], guess, images)


def to_opponent(images: Tensor) -> Tensor:
    """Return the luma and the two chromas of RGB images. Other images stay as they are."""
    if images.shape[1] != 3:
        return images
    return torch.einsum("oc,bchw->bohw", torch.tensor(_OPPONENT), images)


def edges_of(mask: Tensor) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom of an (H, W) mask that is not empty, in pixels."""
    rows, columns = mask.any(1).nonzero()[:, 0], mask.any(0).nonzero()[:, 0]
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def box_of(mask: Tensor) -> Box:
    """Return :func:`edges_of` from 0 to 1."""
    (left, top, right, bottom), (height, width) = edges_of(mask), mask.shape
    return left / width, top / height, right / width, bottom / height


def area(masks: Tensor) -> Tensor:
    """Return the (B,) shares of the image that masks cover."""
    return masks.flatten(1).float().mean(1)


def corners(size: int) -> Tensor:
    """Return the (H, W) mask of what lies outside the circle that touches a square's sides."""
    places = (torch.arange(size) + 0.5) / size - 0.5
    return places[:, None] ** 2 + places**2 > 0.25
