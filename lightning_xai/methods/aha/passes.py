"""Differentiating a classifier under many masks, in the memory that a few take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import Classifier

# A chunk's own backward pass is outside a trainer's loss scaling, and would underflow in float16.
_GRADIENT_SCALE = 64.0


@dataclass(frozen=True)
class MaskedPasses:
    """Gives the probability of classes, where masks blend images with their references.

    Each chunk is differentiated at once, and only its masks' gradient is kept. So memory holds one
    chunk's activations, and whatever made the masks sees a single backward pass.

    Attributes:
        model: In eval mode. It gets no gradient.
        images: (B, 3, H, W) in [0, 1].
        references: The same shape.
        classes: (B, K). Their probabilities are averaged, and come from the same passes.
        chunk_size: The most blends in one pass.
        spread: Turns a chunk of masks into (N, H, W) pixels, if they are not that already.
    """

    model: Classifier
    images: Tensor
    references: Tensor
    classes: Tensor
    chunk_size: int
    spread: Callable[[Tensor], Tensor] | None = None

    def __call__(self, visible: Tensor) -> Tensor:
        """Return (B, M) probabilities for (B, M, ...) masks, which are 1 where the image shows."""
        owners = torch.arange(len(visible), device=visible.device)
        chunks = zip(
            visible.flatten(0, 1).split(self.chunk_size),
            owners.repeat_interleave(visible.shape[1]).split(self.chunk_size),
            strict=True,
        )
        run = _Eager.apply if visible.requires_grad else lambda compute, *chunk: compute(*chunk)
        found = [run(self._probabilities, *chunk) for chunk in chunks]
        return torch.cat(found).view(visible.shape[:2])

    def _probabilities(self, masks: Tensor, owners: Tensor) -> Tensor:
        with torch.autocast(masks.device.type, enabled=False):
            pixels = self.spread(masks) if self.spread else masks
        images, references = self.images[owners], self.references[owners]
        logits = self.model(references + pixels[:, None].to(images) * (images - references))
        return logits.to(masks.dtype).softmax(1).gather(1, self.classes[owners]).mean(1)


class _Eager(torch.autograd.Function):
    """Computes one value for each mask, and keeps its gradient in place of its graph."""

    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[Tensor, Tensor], Tensor], masks: Tensor, owners: Tensor
    ) -> Tensor:
        with torch.enable_grad():
            masks = masks.detach().requires_grad_()
            values = compute(masks, owners)
        with torch.autocast(masks.device.type, enabled=False):
            scale = torch.full_like(values, _GRADIENT_SCALE)
            ctx.save_for_backward(torch.autograd.grad(values, masks, scale)[0] / _GRADIENT_SCALE)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, None]:
        (kept,) = ctx.saved_tensors
        return None, kept * gradients[0].view(-1, *[1] * (kept.ndim - 1)), None
