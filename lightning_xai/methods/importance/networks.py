"""The paper's architectures as plain networks on normalised images, apart from their training."""

from typing import Literal

import torch
from torch import Tensor, nn

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.hardware import to_device
from lightning_xai.methods.channels_last import run_channels_last, safe_convolutions
from lightning_xai.methods.importance.parts import ComponentNet, ContextNet
from lightning_xai.methods.output_scale import ScaledNetwork
from lightning_xai.metrics import unimportant


def cut_patches(inputs: Tensor, patch_size: int) -> Tensor:
    """Cut (B, C, H, W) into (B·N, C, p, p), row by row, in channels-last memory."""
    pixels = inputs.permute(0, 2, 3, 1).unflatten(2, (-1, patch_size))
    patches = pixels.unflatten(1, (-1, patch_size)).transpose(2, 3)
    return patches.reshape(-1, patch_size, patch_size, inputs.shape[1]).permute(0, 3, 1, 2)


class EmbeddingNetwork(ScaledNetwork):
    """IA and EA: each patch is embedded alone, and reaches the head scaled by its importance."""

    def __init__(
        self, importance_net: nn.Module, component_net: ComponentNet, context_net: ContextNet
    ) -> None:
        super().__init__()
        self.importance_net = importance_net
        self.component_net = component_net
        self.context_net = context_net

    def forward(self, inputs: Tensor) -> Tensor:
        """Return (B, C) logits."""
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        return self.combine(self.importance(inputs), self.components(inputs))

    def importance(self, inputs: Tensor) -> Tensor:
        """Return a, as (B, h, w) in [0, 1]."""
        _check_size(inputs, self.context_net.grid * self.component_net.patch_size)
        return run_channels_last(self.importance_net, inputs)

    def components(self, inputs: Tensor) -> Tensor:
        """Return the embeddings E, as (B, h, w, k)."""
        grid = self.context_net.grid
        patches = cut_patches(inputs, self.component_net.patch_size)
        with safe_convolutions(inputs.device):
            return self.component_net(patches).unflatten(0, (len(inputs), grid, grid))

    def combine(self, importance: Tensor, embeddings: Tensor) -> Tensor:
        """Return the logits of the weighted embeddings."""
        with safe_convolutions(embeddings.device):
            return self.scaled(self.context_net(importance[..., None] * embeddings))


class PixelNetwork(ScaledNetwork):
    """PA: patches on one side of an importance threshold are blanked before a backbone.

    Args:
        importance_net: Frozen.
        importance_model: The classifier that it comes from, whose normalisation it expects.
        backbone: Its normalisation is that of this network's inputs.
        threshold: The paper's t.
        variant: ``original`` blanks a < t, and ``modified`` blanks the rest.
        blank_colour: A value in [0, 1] for each channel, or ``None`` for the backbone's mean.
    """

    scale: Tensor
    shift: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        importance_net: nn.Module,
        importance_model: Classifier,
        backbone: Classifier,
        threshold: float,
        variant: Literal["original", "modified"],
        blank_colour: tuple[float, ...] | None,
    ) -> None:
        super().__init__()
        self.importance_net = importance_net
        self.backbone = backbone.network
        self.threshold = threshold
        self.variant = variant
        self.image_size = importance_model.image_size
        self.blank_colour = blank_colour
        self.register_buffer("scale", backbone.std / importance_model.std)
        self.register_buffer("shift", importance_model.normalize(backbone.mean))
        self.register_buffer("mean", backbone.mean.clone())
        self.register_buffer("std", backbone.std.clone())

    def forward(self, inputs: Tensor) -> Tensor:
        """Return (B, C) logits."""
        return self.combine(self.importance(inputs), inputs)

    def importance(self, inputs: Tensor) -> Tensor:
        """Return a, as (B, h, w) in [0, 1]."""
        if self.image_size is not None:
            _check_size(inputs, self.image_size[0])
        inputs = inputs * self.scale + self.shift
        return run_channels_last(self.importance_net, inputs)

    def components(self, inputs: Tensor) -> Tensor:
        """Return the inputs: importance applies to the pixels themselves."""
        return inputs

    def blanked(self, importance: Tensor) -> Tensor:
        """Return which patches the backbone does not see, as (B, h, w)."""
        below = unimportant(importance, self.threshold)
        return below if self.variant == "original" else ~below

    def combine(self, importance: Tensor, inputs: Tensor) -> Tensor:
        """Return the backbone's logits for the inputs with their patches blanked."""
        size = inputs.shape[-1] // importance.shape[-1]
        pixels = self.blanked(importance).repeat_interleave(size, 1).repeat_interleave(size, 2)
        colour = self.mean
        if self.blank_colour is not None:
            colour = to_device(self.blank_colour, colour.device, colour.dtype).view_as(colour)
        inputs = torch.where(pixels[:, None], (colour - self.mean) / self.std, inputs)
        return self.scaled(run_channels_last(self.backbone, inputs))


def _check_size(inputs: Tensor, size: int) -> None:
    if inputs.shape[-2:] != (size, size):
        raise InputError(
            f"Got images of {inputs.shape[-2]}×{inputs.shape[-1]} pixels, and this network was "
            f"built for {size}×{size}. Resize them to that."
        )
