"""What every explainer returns."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core.errors import InputError


@dataclass(frozen=True, eq=False)
class Attribution:
    """Raw maps at the method's own resolution. Each map covers its whole image.

    Attributes:
        values: (B, K, h, w), never rescaled.
        targets: (B, K) classes explained.
        signed: Whether negative values can occur.
        noise: Whether the values are independent random draws. A metric that pools to patches then
            takes one draw for each patch.

    Example:
        >>> attribution = Attribution(torch.ones(2, 1, 7, 7), torch.tensor([[3], [5]]))
        >>> attribution.resized((224, 224)).values.shape
        torch.Size([2, 1, 224, 224])
    """

    values: Tensor
    targets: Tensor
    signed: bool = False
    noise: bool = False

    def __post_init__(self) -> None:
        if self.values.ndim != 4 or self.values.shape[:2] != self.targets.shape:
            raise InputError(
                f"Got values of shape {tuple(self.values.shape)} for targets of shape "
                f"{tuple(self.targets.shape)}. An attribution needs (B, K, h, w) and (B, K)."
            )

    def resized(self, size: tuple[int, int]) -> Self:
        """Return the maps at (H, W): bilinear, and antialiased when they shrink."""
        height, width = self.values.shape[-2:]
        if (height, width) == tuple(size):
            return self
        shrinks = size[0] < height or size[1] < width
        values = F.interpolate(self.values, size, mode="bilinear", antialias=shrinks)
        return replace(self, values=values, noise=False)

    def to(self, device: torch.device | str) -> Self:
        """Return the maps on a device."""
        return replace(self, values=self.values.to(device), targets=self.targets.to(device))

    def __getitem__(self, images: slice | Tensor) -> Self:
        return replace(self, values=self.values[images], targets=self.targets[images])
