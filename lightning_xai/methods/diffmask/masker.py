"""DiffMask's network, apart from its training."""

from typing import Literal

import torch
from torch import Tensor, nn

from lightning_xai.methods.diffmask.gates import Gates
from lightning_xai.methods.diffmask.hard_concrete import HardConcrete

Inference = Literal["expected", "nonzero"]


class Masker(nn.Module):
    """Turns the gates' locations into masks: at each depth, the product of the votes so far.

    Depth 0 knows only the bare patch, depth 1 also its position, and depth l + 1 what block l
    made of it.

    Args:
        gates: Map a ViT's states to (B, L + 2, h, w) locations.
        votes: The distribution of a gate's vote.
        baseline: The first value of b, the (D,) embedding that stands in for a masked patch.
    """

    def __init__(self, gates: Gates, votes: HardConcrete, baseline: Tensor) -> None:
        super().__init__()
        self.gates = gates
        self.votes = votes
        self.baseline = nn.Parameter(baseline)

    def sample(self, locations: Tensor, depths: Tensor) -> tuple[Tensor, Tensor]:
        """Return a (B, h, w) random mask z and log P(z ≠ 0), with each image at its own depth.

        Deeper gates stay in the graph with a gradient of zero, so DDP finds none of them unused.
        """
        gates = torch.arange(locations.shape[1], device=locations.device)
        voting = (gates <= depths[:, None])[..., None, None]
        masks = self.votes.sample(locations).where(voting, 1).prod(1)
        return masks, self.votes.log_nonzero(locations).where(voting, 0).sum(1)

    def maps(self, locations: Tensor, inference: Inference) -> Tensor:
        """Return E[z] or P(z ≠ 0) at every depth, as (B, L + 2, h, w). Votes are independent."""
        if inference == "expected":
            return self.votes.mean(locations).cumprod(1)
        return self.votes.log_nonzero(locations).cumsum(1).exp()
