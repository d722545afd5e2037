"""The networks that vote on each patch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


class Gates(nn.Module):
    """One gate for each state of a patch: u = α·tanh(MLP([bare embedding; state])) + β.

    Equation 1 of the paper, with the tanh on the output and the learned β of the authors' code.

    Args:
        count: The number of states, L + 2.
        width: D, the size of a state.
        hidden_width: The size of each MLP's hidden layer.
        scale: α.
        offset: The first value of each gate's β.
        blank: Start each last layer at zero, so that u is β for every patch.
        standardize: Give each input zero mean and unit variance over its features. Otherwise the
            layers are weight-normalised, as the authors' are.

    Example:
        >>> gates = Gates(3, width=8, hidden_width=2, scale=15, offset=4)
        >>> gates([torch.randn(1, 2, 2, 8)] * 3).detach()[0, :, 0, 0]
        tensor([4., 4., 4.])
    """

    def __init__(
        self,
        count: int,
        width: int,
        hidden_width: int,
        scale: float,
        offset: float,
        blank: bool = True,
        standardize: bool = True,
    ) -> None:
        super().__init__()
        self.scale = scale
        self.standardize = standardize
        self.offsets = nn.Parameter(torch.full((count,), float(offset)))
        self.mlps = nn.ModuleList(
            _mlp(2 * width, hidden_width, blank, not standardize) for _ in range(count)
        )

    def forward(self, states: Sequence[Tensor]) -> Tensor:
        """Return (B, L + 2, h, w) locations u for L + 2 states of (B, h, w, D)."""
        # α would magnify the rounding of half precision, and the gates cost little beside the ViT.
        with torch.autocast(self.offsets.device.type, enabled=False):
            states = [state.to(self.offsets.dtype) for state in states]
            if self.standardize:
                states = [F.layer_norm(state, state.shape[-1:]) for state in states]
            pairs = zip(self.mlps, states, strict=True)
            votes = [mlp(torch.cat([states[0], state], -1))[..., 0] for mlp, state in pairs]
            return self.scale * torch.stack(votes, 1).tanh() + self.offsets[:, None, None]


def _mlp(width: int, hidden_width: int, blank: bool, normalized: bool) -> nn.Module:
    first: nn.Module = nn.Linear(width, hidden_width)
    last: nn.Module = nn.Linear(hidden_width, 1, bias=False)
    if normalized:
        first, last = weight_norm(first), weight_norm(last)
    if blank:
        # Under weight normalisation the first parameter is the length; a zero direction is NaN.
        nn.init.zeros_(next(last.parameters()))
    return nn.Sequential(first, nn.Tanh(), last)
