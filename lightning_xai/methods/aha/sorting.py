"""A differentiable sort, and the soft masks of its top ranks.

From "Learning Latent Permutations with Gumbel-Sinkhorn Networks", as AHA applies it.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.core import require_positive

# While the scalings' logarithms are below this, an entry that has underflowed stays negligible.
_LOG_LIMITS = {torch.float32: 24, torch.float64: 300}


def soft_permutation(
    scores: Tensor,
    temperature: float = 1.0,
    *,
    rounds: int = 30,
    noise: Tensor | None = None,
    warm_start: bool = True,
) -> Tensor:
    """Return (B, n, n) matrices whose entry (r, j) is the weight of cell j at rank r.

    Rank r has an anchor a_r, evenly spaced from 1 down to 0. Sinkhorn's iteration makes the kernel
    exp((−(s_j − a_r)² + noise) / τ) doubly stochastic. The sort is sharp when the scores' spread
    is large against the temperature and the noise.

    Args:
        scores: (B, n); the highest comes first.
        temperature: τ.
        rounds: Normalisations of the rows and then the columns.
        noise: (B, n, n), such as :func:`gumbel_noise`.
        warm_start: Start from the column scaling that balances the hard sort. The limit is the
            same, but the authors' start needs more rounds to reach it the sharper the sort is.

    Example:
        >>> soft_permutation(torch.tensor([[1.0, 3.0, 2.0]]), temperature=0.01).round()
        tensor([[[0., 1., 0.],
                 [0., 0., 1.],
                 [1., 0., 0.]]])
    """
    require_positive(temperature=temperature, rounds=rounds)
    anchors = torch.linspace(1, 0, scores.shape[1], dtype=scores.dtype, device=scores.device)
    if warm_start:
        scores = scores - scores.mean(1, keepdim=True)
        offsets = _hard_sort_potentials(scores, anchors)
    else:
        offsets = scores**2
    # The term in a_r² is constant along a row, so the first normalisation removes it.
    log_kernel = torch.addcmul(
        -offsets[:, None] / temperature, anchors[:, None], scores[:, None] * (2 / temperature)
    )
    if noise is not None:
        log_kernel = log_kernel.add(noise, alpha=1 / temperature)
    return sinkhorn(log_kernel, rounds)


def sinkhorn(log_kernel: Tensor, rounds: int) -> Tensor:
    """Normalise the rows and then the columns of exp(log_kernel), ``rounds`` times.

    Values and gradients are those of the log-domain iteration. Most rounds only update two
    scaling vectors; a round in the log domain absorbs them whenever they grow large.

    Args:
        log_kernel: (B, n, n), in float32 or float64.
        rounds: At least 1.
    """
    with torch.autocast(log_kernel.device.type, enabled=False):
        while rounds:
            log_kernel = log_kernel.log_softmax(2).log_softmax(1)
            rows, columns, done = _Scalings.apply(log_kernel, rounds - 1)
            log_kernel = log_kernel + rows.mT + columns
            rounds -= 1 + done
        return log_kernel.clamp(min=_floor(log_kernel)).exp()


def top_masks(permutation: Tensor, fractions: Tensor) -> Tensor:
    """Return (B, F, n) masks: the sum of the first f·n rows, interpolated between rows.

    Args:
        permutation: (B, n, n), rank by cell.
        fractions: (B, F) in [0, 1].

    Example:
        >>> top_masks(torch.eye(4)[None], torch.tensor([[0.375]]))
        tensor([[[1.0000, 0.5000, 0.0000, 0.0000]]])
    """
    count = permutation.shape[1]
    ranks = torch.arange(count, device=permutation.device)
    return (fractions[..., None] * count - ranks).clamp(0, 1).to(permutation) @ permutation


def gumbel_noise(uniform: Tensor) -> Tensor:
    """Return standard Gumbel noise from numbers that are uniform in [0, 1)."""
    return -(-uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log()).log()


def _hard_sort_potentials(scores: Tensor, anchors: Tensor) -> Tensor:
    """Return ψ such that, for each rank r, 2 s_j a_r − ψ_j is largest at the cell of that rank."""
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    steps = ordered.diff(dim=1) * (anchors[1:] + anchors[:-1])
    return torch.zeros_like(scores).scatter(1, order, F.pad(steps.cumsum(1), (1, 0)))


def _floor(log_kernel: Tensor) -> float:
    """Return the lowest exponent that is kept: processors are slow on subnormal numbers."""
    return math.log(torch.finfo(log_kernel.dtype).tiny) + 2


class _Scalings(torch.autograd.Function):
    """The (B, 1, n) logarithms of Sinkhorn's scalings, after as many rounds as are safe.

    Autograd would add up one n×n outer product for each half round. Here they are one product.
    """

    @staticmethod
    def forward(ctx: Any, log_kernel: Tensor, rounds: int) -> tuple[Tensor, Tensor, int]:
        dtype = log_kernel.dtype
        if not log_kernel.is_cpu:
            # To look at the scalings would make the host wait. A round multiplies one by at most
            # the number of cells, so float64 is sure to hold them for dozens of rounds.
            log_kernel = log_kernel if log_kernel.is_mps else log_kernel.double()
            growth = math.log(max(log_kernel.shape[1], 2))
            rounds = min(rounds, int(_LOG_LIMITS[log_kernel.dtype] / growth))
        limit = math.exp(_LOG_LIMITS[log_kernel.dtype])
        kernel = log_kernel.clamp(min=_floor(log_kernel)).exp_()
        ones = torch.ones_like(kernel[:, :1])
        rows, columns = [ones], [ones]
        for _ in range(rounds):
            if kernel.is_cpu and not torch.maximum(rows[-1], columns[-1]).max() < limit:
                break
            rows.append(1 / (columns[-1] @ kernel.mT))
            columns.append(1 / (rows[-1] @ kernel))
        ctx.save_for_backward(kernel, torch.stack(rows), torch.stack(columns))
        return rows[-1].log().to(dtype), columns[-1].log().to(dtype), len(rows) - 1

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None]:
        kernel, rows, columns = ctx.saved_tensors
        to_rows, to_columns, _ = gradients
        left, right = [], []
        with torch.autocast(kernel.device.type, enabled=False):
            for step in range(len(rows) - 1, 0, -1):
                by_column = -to_columns * columns[step]
                by_row = -(to_rows + rows[step] * (by_column @ kernel.mT)) * rows[step]
                to_columns = columns[step - 1] * (by_row @ kernel)
                to_rows = torch.zeros_like(to_rows)
                left += [rows[step], by_row]
                right += [by_column, columns[step - 1]]
            if not left:
                return None, None
            return (torch.cat(left, 1).mT @ torch.cat(right, 1)).mul_(kernel), None
