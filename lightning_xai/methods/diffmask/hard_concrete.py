"""A relaxed coin that can land on exactly zero."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import InputError, require_positive

_NODES = 48
# Beyond this, the logistic density has less mass than float32 resolves.
_TAIL = 17.0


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
