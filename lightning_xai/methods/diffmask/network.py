"""DiffMask's network, apart from its training: gates that vote on each patch, and their masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from lightning_xai.core import InputError, require_positive

_NODES = 48
# Beyond this, the logistic density has less mass than float32 resolves.
_TAIL = 17.0
Inference = Literal["expected", "nonzero"]


@dataclass(frozen=True)
class HardConcrete:
    """z = clip(l + (r − l)·sigmoid((u + ε) / T), 0, 1), where ε is logistic noise.

    From "Learning Sparse Neural Networks through L0 Regularization". Each method takes the
    locations u, of any shape, and returns that shape.

    Args:
        temperature: T. The lower it is, the more samples lie near 0 or 1.
        low: l, below 0.
        high: r, at least 1.

    Example:
        >>> coin, location = HardConcrete(), torch.tensor([-8.0, 0.0, 8.0])
        >>> coin.log_nonzero(location).exp().round(decimals=2)
        tensor([0.0000, 0.5800, 1.0000])
        >>> coin.mean(location).round(decimals=2)
        tensor([0.0000, 0.4700, 1.0000])
    """

    temperature: float = 0.2
    low: float = -0.2
    high: float = 1.0

    def __post_init__(self) -> None:
        require_positive(temperature=self.temperature)
        if not (-math.inf < self.low < 0 and 1 <= self.high < math.inf):
            raise InputError(
                f"The stretch limits are ({self.low}, {self.high}), so a patch could not be both "
                "wholly masked and wholly kept. Give a lower limit below 0 and an upper one of 1 "
                "or more, such as (-0.2, 1.0)."
            )

    def sample(self, locations: Tensor) -> Tensor:
        """Draw z, differentiably, from torch's global generator."""
        noise = torch.rand_like(locations).logit(torch.finfo(locations.dtype).eps)
        relaxed = torch.sigmoid((locations + noise) / self.temperature)
        return (self.low + (self.high - self.low) * relaxed).clamp(0, 1)

    def log_nonzero(self, locations: Tensor) -> Tensor:
        """Return log P(z ≠ 0)."""
        return F.logsigmoid(locations - self.location(0.5))

    def location(self, nonzero: float) -> float:
        """Return the u at which P(z ≠ 0) has this value."""
        odds = nonzero / (1 - nonzero)
        return math.log(odds) + self.temperature * math.log(-self.low / self.high)

    def mean(self, locations: Tensor) -> Tensor:
        """Return E[z], which has no closed form, to about six decimals."""
        nodes, weights = (locations.new_tensor(part) for part in self._quadrature)
        above = torch.sigmoid(locations[..., None] - self.temperature * nodes)
        return (above * weights).sum(-1).clamp(max=1)

    @cached_property
    def _quadrature(self) -> tuple[list[float], list[float]]:
        """Gauss-Legendre for E[z] = ∫ P(z > t) dt over [0, 1], with t = l + (r − l)·sigmoid(x).

        In x the integrand is sigmoid(u − T·x) times the logistic density, which is smooth.
        """
        start = max(math.log(-self.low / self.high), -_TAIL)
        end = math.log((1 - self.low) / max(self.high - 1, math.exp(-_TAIL)))
        points, weights = np.polynomial.legendre.leggauss(_NODES)
        nodes = start + (end - start) * (points + 1) / 2
        weights = weights / np.cosh(nodes / 2) ** 2
        return nodes.tolist(), (weights / weights.sum()).tolist()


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
        # The gradient of Tensor.prod looks for zeros, which makes the host wait for the device.
        masks = reduce(torch.mul, self.votes.sample(locations).where(voting, 1).unbind(1))
        return masks, self.votes.log_nonzero(locations).where(voting, 0).sum(1)

    def maps(self, locations: Tensor, inference: Inference) -> Tensor:
        """Return E[z] or P(z ≠ 0) at every depth, as (B, L + 2, h, w). Votes are independent."""
        if inference == "expected":
            return self.votes.mean(locations).cumprod(1)
        return self.votes.log_nonzero(locations).cumsum(1).exp()
