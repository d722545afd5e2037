"""What masks do to a classifier, image by image and depth by depth."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric


class Effect(NamedTuple):
    """A (B,) value for each image, or their mean.

    Attributes:
        kl: KL(original ‖ masked) between the class distributions, in nats.
        kept: The share of the patches that is kept.
        agreement: Whether the predicted class is unchanged.
    """

    kl: Tensor
    kept: Tensor
    agreement: Tensor


def effect(original: Tensor, masked: Tensor, kept: Tensor) -> Effect:
    """Compare the (B, C) logits without and with a mask that keeps (B, h, w) of each patch."""
    before, after = (logits.float().log_softmax(1) for logits in (original, masked))
    kl = F.kl_div(after, before, reduction="none", log_target=True).sum(1)
    return Effect(kl, kept.float().mean((1, 2)), (before.argmax(1) == after.argmax(1)).float())


class DepthTally(Metric):
    """The mean :class:`Effect` at each depth, over images and processes."""

    is_differentiable = False
    full_state_update = False

    totals: Tensor
    counts: Tensor

    def __init__(self, depths: int) -> None:
        super().__init__()
        self.add_state("totals", torch.zeros(depths, len(Effect._fields)), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(depths, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, found: Effect, depths: Tensor) -> None:
        """Add images that were masked at these (B,) depths."""
        at_depth = F.one_hot(depths, len(self.counts))
        self.totals += (at_depth[..., None] * torch.stack(found, 1).detach()[:, None]).sum(0)
        self.counts += at_depth.sum(0)

    def compute(self) -> Tensor:
        """Return the (depths, 3) means, NaN at a depth that had no image."""
        return self.totals / self.counts[:, None]

    def take(self) -> dict[int, Effect]:
        """Return the means at each depth that had images, and start afresh."""
        if not self.update_called:
            return {}
        means = self.compute()
        self.reset()
        return {depth: Effect(*row) for depth, row in enumerate(means) if not row.isnan().any()}
