"""Maps that never look at the model. A method is only as good as its lead over these."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.attribution import Attribution
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.errors import InputError, require_positive
from lightning_xai.core.explainer import Explainer, Targets
from lightning_xai.core.hardware import to_device
from lightning_xai.core.seeding import image_generators


def random_maps(images: Tensor, grid: tuple[int, int] | None, seed: int = 0) -> Tensor:
    """Return (B, 1, h, w) float32 noise, uniform in [0, 1) and seeded by each image's pixels.

    Example:
        >>> images = torch.rand(3, 3, 8, 8)
        >>> torch.equal(random_maps(images, (2, 2))[1:], random_maps(images[1:], (2, 2)))
        True
    """
    size = (1, *(grid or images.shape[-2:]))
    maps = [torch.rand(size, generator=one) for one in image_generators(images, seed)]
    return to_device(torch.stack(maps), images.device)


def centre_maps(
    images: Tensor, grid: tuple[int, int] | None, sigma: float = 0.35, sharpness: float = 1.0
) -> Tensor:
    """Return (B, 1, h, w) float32 copies of a Gaussian with peak 1, taken at the cells' centres.

    Example:
        >>> centre_maps(torch.rand(1, 3, 8, 8), (1, 3), sigma=1 / 3)
        tensor([[[[0.6065, 1.0000, 0.6065]]]])
    """
    rows, columns = (
        (torch.arange(side, device=images.device) - (side - 1) / 2) / (side * sigma)
        for side in grid or images.shape[-2:]
    )
    blob = torch.exp(-(((rows[:, None] ** 2 + columns**2) / 2) ** sharpness))
    return blob.repeat(len(images), 1, 1, 1)


@dataclass(kw_only=True)
class Random(Explainer):
    """Noise, uniform in [0, 1). An image gets the same map in any batch.

    Args:
        seed: Combined with each image's pixels.
        grid: The map's (h, w), or ``None`` for a value for each pixel. ``"metric"`` also gives
            that, but a metric that pools to patches gets one draw for each patch, and not their
            mean, which is nearly flat.
    """

    seed: int = 0
    grid: tuple[int, int] | Literal["metric"] | None = "metric"

    class_specific = False
    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grid != "metric":
            _check_grid(self.grid)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, 1, h, w) noise."""
        return random_maps(images, None if self.grid == "metric" else self.grid, self.seed)

    def __call__(self, model: Classifier, images: Tensor, targets: Targets = None) -> Attribution:
        """Return the maps, marked as noise if a metric may draw them on its own grid."""
        return replace(super().__call__(model, images, targets), noise=self.grid == "metric")


@dataclass(kw_only=True)
class Centre(Explainer):
    """A Gaussian blob with peak 1 in the middle, where photographers put their subjects.

    Args:
        sigma: The standard deviation, as a share of each side.
        grid: The map's (h, w). By default it has a value for each pixel.
        sharpness: The power to which the Gaussian's exponent is raised. A higher one gives a
            flatter top and a steeper edge, like a mask's.
    """

    sigma: float = 0.35
    grid: tuple[int, int] | None = None
    sharpness: float = 1.0

    class_specific = False
    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(sigma=self.sigma, sharpness=self.sharpness)
        _check_grid(self.grid)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, 1, h, w) copies of the blob."""
        return centre_maps(images, self.grid, self.sigma, self.sharpness)


@dataclass(kw_only=True)
class Edges(Explainer):
    """The length of the Sobel gradient of the channels' mean, in intensity per pixel.

    "Sanity Checks for Saliency Maps" shows that an edge detector can pass for an explanation.

    Args:
        grid: The map's (h, w), each cell the mean of its pixels. By default, the pixels.
    """

    grid: tuple[int, int] | None = None

    class_specific = False
    signed = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_grid(self.grid)

    def attribute(self, model: Classifier, images: Tensor, targets: Tensor) -> Tensor:
        """Return (B, 1, h, w) edge strengths."""
        grey = F.pad(images.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
        # Differences come first, so that a flat region gives exactly zero.
        across = grey[..., 2:] - grey[..., :-2]
        down = grey[..., 2:, :] - grey[..., :-2, :]
        edges = torch.hypot(
            across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :],
            down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:],
        )
        return F.adaptive_avg_pool2d(edges / 8, self.grid or (None, None))


def _check_grid(grid: tuple[int, int] | None) -> None:
    if grid is not None and (isinstance(grid, int | str) or len(grid) != 2 or min(grid) < 1):
        raise InputError(f"grid is {grid!r}. Give (rows, columns), each at least 1, or None.")
