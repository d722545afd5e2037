"""Optimisers and schedules for supervised training."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Muon(torch.optim.AdamW):
    """AdamW, except that groups marked ``orthogonal`` follow their orthogonalised momentum.

    This is Muon, with updates scaled to AdamW's size so that one rate serves both ("Muon is
    Scalable for LLM Training"). torch's and timm's versions compute in bfloat16, which most CPUs
    emulate very slowly; this one stays in float32.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step."""
        loss = None if closure is None else closure()
        held = []
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"] if group.get("orthogonal") else ():
                    if weight.grad is not None:
                        self._orthogonal_step(weight, weight.grad, group)
                        held.append((weight, weight.grad))
                        weight.grad = None  # AdamW passes over it.
        super().step()
        for weight, gradient in held:
            weight.grad = gradient
        return loss

    def _orthogonal_step(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, beta = self.state[weight], group["betas"][0]
        if not state:
            # AdamW expects a step in every state that it loads.
            state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].lerp_(gradient, 1 - beta)
        update = orthogonalized(gradient.lerp(momentum, beta).flatten(1))
        size = 0.2 * math.sqrt(max(update.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * size)


def orthogonalized(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular values moved near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(4):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix


def muon_groups(parameters: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
    """Group convolution kernels for Muon, other matrices for AdamW, and vectors without decay."""
    parameters = list(parameters)
    kernels = {p for p in parameters if p.ndim == 4 and len(p) > 1}
    return [
        {"params": [p for p in parameters if p in kernels], "orthogonal": True},
        {"params": [p for p in parameters if p not in kernels and p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]


def warm_cosine(step: int, steps: int) -> float:
    """Return the share of the full rate: up in a line for a tenth of the steps, then a cosine.

    Example:
        >>> [round(warm_cosine(step, 100), 2) for step in (0, 9, 55, 100)]
        [0.1, 1.0, 0.5, 0.0]
    """
    warm_up = steps / 10
    progress = min(max(step - warm_up, 0) / (steps - warm_up), 1)
    return min((step + 1) / warm_up, (1 + math.cos(math.pi * progress)) / 2)
