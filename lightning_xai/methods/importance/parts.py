"""ImportanceNet, ComponentNet and ContextNet.

Each has a base class that states its contract. A subclass of one's own replaces the built-in
network when its class path is given to IA or EA.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_xai.core import InputError, require_positive
from lightning_xai.methods.importance.residual import (
    check_layout,
    residual_blocks,
    residual_trunk,
    spatial_mean,
    strides_within,
)

_MOMENTUM = 0.1
_NORMAL = NormalDist()
# Each quantile is a mean over nearby ranks, or its whole gradient would fall on one patch.
_RANK_WIDTH = 0.05


class ImportanceNet(nn.Module):
    """Maps (B, channels, H, W) normalised images to (B, grid, grid) importance in [0, 1]."""

    def __init__(self, patch_size: int, grid: int, channels: int = 3) -> None:
        super().__init__()
        self.channels = channels
        self.patch_size = patch_size
        self.grid = grid


class ComponentNet(nn.Module):
    """Maps (N, channels, p, p) normalised patches, each alone, to (N, embedding_size)."""

    def __init__(self, patch_size: int, embedding_size: int, channels: int = 3) -> None:
        super().__init__()
        self.channels = channels
        self.patch_size = patch_size
        self.embedding_size = embedding_size


class ContextNet(nn.Module):
    """Maps (B, grid, grid, embedding_size) weighted embeddings to (B, num_classes) logits."""

    def __init__(self, embedding_size: int, grid: int, num_classes: int) -> None:
        super().__init__()
        self.embedding_size = embedding_size
        self.grid = grid
        self.num_classes = num_classes


class ResidualImportanceNet(ImportanceNet):
    """Residual blocks, a pooled or convolutional head, and a sigmoid. IA documents the settings."""

    def __init__(
        self,
        patch_size: int,
        grid: int,
        head: Literal["pooled", "conv"],
        widths: Sequence[int],
        strides: Sequence[int],
        important_share: float | None = None,
        contrast: float = 3.0,
        channels: int = 3,
    ) -> None:
        super().__init__(patch_size, grid, channels)
        check_layout("importance", widths, strides)
        self.head: nn.Module
        if head == "conv":
            self.trunk = residual_trunk(widths, strides_within(strides, patch_size), channels)
            self.head = nn.Conv2d(widths[-1], 1, 1)
        elif head == "pooled":
            stem = strides_within(strides[:1], patch_size * grid)
            self.trunk = residual_trunk(widths, [*stem, *strides[1:]], channels)
            self.head = nn.Linear(widths[-1], grid * grid)
        else:
            raise InputError(f"head is {head!r}. Give 'pooled' or 'conv'.")
        self.calibration = (
            nn.Identity() if important_share is None else Calibration(important_share, contrast)
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the importance, in float32 under mixed precision so that it has no ties."""
        features = self.trunk(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            features = features.to(inputs.dtype)
            if isinstance(self.head, nn.Linear):
                scores = self.head(spatial_mean(features)).view(-1, 1, self.grid, self.grid)
            else:
                scores = F.avg_pool2d(self.head(features), features.shape[-1] // self.grid)
            return self.calibration(scores)[:, 0].sigmoid()


class ResidualComponentNet(ComponentNet):
    """Residual blocks, average pooling and a linear layer."""

    def __init__(
        self,
        patch_size: int,
        embedding_size: int,
        widths: Sequence[int],
        strides: Sequence[int],
        channels: int = 3,
    ) -> None:
        super().__init__(patch_size, embedding_size, channels)
        check_layout("component", widths, strides)
        self.trunk = residual_trunk(widths, strides_within(strides, patch_size), channels)
        self.head = nn.Linear(widths[-1], embedding_size)

    def forward(self, patches: Tensor) -> Tensor:
        """Return the embeddings."""
        return self.head(spatial_mean(self.trunk(patches)))


class SumContextNet(ContextNet):
    """IA's head, which has no context: the sum over patches, then two linear layers.

    The sum is divided by √N, so that one learning rate suits every patch size.
    """

    def __init__(self, embedding_size: int, grid: int, num_classes: int) -> None:
        super().__init__(embedding_size, grid, num_classes)
        self.head = _two_layers(embedding_size, num_classes, dropout=0.0)

    def forward(self, weighted: Tensor) -> Tensor:
        """Return the logits."""
        return self.head(weighted.sum((1, 2)) / self.grid)


class ResidualContextNet(ContextNet):
    """Residual blocks on the grid of embeddings, max pooling and two linear layers."""

    def __init__(
        self,
        embedding_size: int,
        grid: int,
        num_classes: int,
        widths: Sequence[int],
        strides: Sequence[int],
        dropout: float = 0.0,
    ) -> None:
        super().__init__(embedding_size, grid, num_classes)
        check_layout("context", widths, strides)
        self.trunk = residual_blocks(embedding_size, widths, strides)
        self.head = _two_layers(widths[-1], num_classes, dropout)

    def forward(self, weighted: Tensor) -> Tensor:
        """Return the logits."""
        features = self.trunk(weighted.permute(0, 3, 1, 2))
        return self.head(features.permute(0, 2, 3, 1).amax((1, 2)))


class TransformerContextNet(ContextNet):
    """A small transformer on the embeddings, max pooling and two linear layers."""

    HEADS = 4

    def __init__(
        self,
        embedding_size: int,
        grid: int,
        num_classes: int,
        widths: Sequence[int],
        dropout: float = 0.0,
    ) -> None:
        super().__init__(embedding_size, grid, num_classes)
        if len(set(widths)) != 1 or widths[0] < 1 or widths[0] % self.HEADS:
            raise InputError(
                f"context_widths is {list(widths)}. A transformer has one width, a multiple of "
                f"{self.HEADS}, repeated for each block: [128, 128, 128], say."
            )
        width = widths[0]
        self.projection = nn.Linear(embedding_size, width)
        self.positions = nn.Parameter(0.02 * torch.randn(grid * grid, width))
        blocks = (
            nn.TransformerEncoderLayer(
                width, self.HEADS, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in widths
        )
        self.trunk = nn.Sequential(*blocks, nn.LayerNorm(width))
        self.head = _two_layers(width, num_classes, dropout)

    def forward(self, weighted: Tensor) -> Tensor:
        """Return the logits."""
        tokens = self.projection(weighted.flatten(1, 2)) + self.positions
        return self.head(self.trunk(tokens).amax(1))


def _two_layers(width: int, num_classes: int, dropout: float) -> nn.Sequential:
    if not 0 <= dropout < 1:
        raise InputError(f"dropout is {dropout}. Give a share from 0 up to, but not including, 1.")
    return nn.Sequential(
        nn.Dropout(dropout), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, num_classes)
    )


class Calibration(nn.Module):
    """Batch normalisation by quantiles: ``share`` of the scores come out positive.

    A mean and a variance would not do, because the network learns to move them with a few huge
    scores. Outside training, running values are used, so an image's map is its own.

    Args:
        share: The share of all patches whose importance is to be above 0.5.
        contrast: The spread of the result: its standard deviation, were the scores normal.
    """

    running: Tensor

    def __init__(self, share: float, contrast: float) -> None:
        super().__init__()
        require_positive(contrast=contrast)
        if not 0 < share < 1:
            raise InputError(f"important_share is {share}. Give a share between 0 and 1, or null.")
        # The spread is measured around the level, or the network would crowd its scores there.
        reach = min(share, 1 - share) / 2
        self.ranks = (1 - share - reach, 1 - share + reach, 1 - share)
        self.register_buffer("running", torch.tensor([_NORMAL.inv_cdf(r) for r in self.ranks]))
        self.spread = contrast * (_NORMAL.inv_cdf(self.ranks[1]) - _NORMAL.inv_cdf(self.ranks[0]))

    def forward(self, scores: Tensor) -> Tensor:
        """Return the scores, shifted and scaled."""
        quantiles = self.running
        if self.training:
            quantiles = self._quantiles(scores.flatten())
            self.running.lerp_(quantiles.detach(), _MOMENTUM)
        lower, upper, level = quantiles
        return (scores - level) * (self.spread / (upper - lower + 1e-3))

    def _quantiles(self, scores: Tensor) -> Tensor:
        ranks = (torch.arange(len(scores), device=scores.device) + 0.5) / len(scores)
        distances = torch.stack([ranks - wanted for wanted in self.ranks])
        weights = (-0.5 * (distances / _RANK_WIDTH) ** 2).softmax(1)
        return weights.to(scores.dtype) @ scores.sort().values
