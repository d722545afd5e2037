"""Hard masks, and the cut above which a map keeps its patch so that the margin holds."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_xai.core import Batch, Classifier
from lightning_xai.methods.diffmask.convergence import MaskEffect, mask_effect
from lightning_xai.models.vit.adapter import ViT
from lightning_xai.models.vit.trace import masked_logits, patch_states

_HALVINGS = 8
_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class HardMasks:
    """Keeps each patch of a ViT whole, or puts the (D,) ``baseline`` in its place."""

    model: Classifier
    vit: ViT
    baseline: Tensor

    def effect(self, images: Tensor, logits: Tensor, kept: Tensor) -> MaskEffect:
        """Compare the images' own logits with those where only (B, h, w) patches are kept."""
        kept = kept.to(self.baseline.dtype)
        masked = masked_logits(self.vit, images, kept, self.baseline)
        return mask_effect(self.model, logits, masked, kept)

    @torch.no_grad()
    def choose_cut(
        self, batches: Iterable[Batch], explain: Callable[[list[Tensor]], Tensor], margin: float
    ) -> float:
        """Return the :func:`highest_safe_cut` for the maps that ``explain`` makes of states.

        The batches are read again for each pass, since their pixels could take gigabytes.
        """

        def images() -> Iterator[Tensor]:
            return (batch.images.to(self.model.mean) for batch in batches)

        def divergences(cut: float) -> Tensor:
            parts = zip(images(), logits, maps, strict=True)
            return torch.cat([self.effect(x, own, kept > cut).kl for x, own, kept in parts])

        passes = (patch_states(self.vit, one) for one in images())
        logits, maps = zip(*((one.logits, explain(one.states)) for one in passes), strict=True)
        return highest_safe_cut(torch.cat(maps), divergences, margin)


def highest_safe_cut(maps: Tensor, divergences: Callable[[float], Tensor], margin: float) -> float:
    """Bisect the share of masked patches, for the cut whose KL is just safely within the margin.

    Safely means by two standard errors. The cut whose mean just meets the margin would miss it on
    every second set of new images. If no cut is safe, the one that masks least is returned.

    Args:
        maps: Those of N images.
        divergences: Returns their (N,) KL where only the patches above a cut are kept.
        margin: The most mean KL.

    Example:
        >>> import torch
        >>> maps = torch.linspace(0, 1, 1001)
        >>> round(highest_safe_cut(maps, lambda cut: torch.full((5,), cut), margin=0.3), 2)
        0.3
    """
    ordered, safe, unsafe = maps.flatten().sort().values, 0.0, 1.0
    for _ in range(_HALVINGS):
        share = (safe + unsafe) / 2
        found = divergences(float(ordered[int(share * len(ordered))]))
        error = found.std() / math.sqrt(len(found)) if len(found) > 1 else 0
        if found.mean() + _STANDARD_ERRORS * error <= margin:
            safe = share
        else:
            unsafe = share
    return float(ordered[int(safe * len(ordered))]) if safe else 0.0
