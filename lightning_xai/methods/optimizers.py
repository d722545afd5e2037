"""Optimisers and schedules for supervised training."""

import math
from collections import defaultdict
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
        for group in self.param_groups:
            alike: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for weight in group["params"] if group.get("orthogonal") else ():
                if weight.grad is not None:
                    alike[weight.shape].append(weight)
                    held.append((weight, weight.grad))
            for weights in alike.values():
                self._orthogonal_step(weights, group)
        for weight, _ in held:
            weight.grad = None  # AdamW passes over it.
        super().step()
        for weight, gradient in held:
            weight.grad = gradient
        return loss

    @torch.no_grad()
    def _orthogonal_step(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Update kernels of one shape together, since each alone is too small to fill a device."""
        beta, directions = group["betas"][0], []
        for weight in weights:
            if not (state := self.state[weight]):
                # AdamW expects a step in every state that it loads.
                state.update(step=torch.tensor(0.0), momentum=torch.zeros_like(weight))
            momentum = state["momentum"].lerp_(weight.grad, 1 - beta)
            directions.append(weight.grad.lerp(momentum, beta).flatten(1))
        updates = orthogonalized(torch.stack(directions))
        size = 0.2 * math.sqrt(max(updates.shape[1:]))
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * size)


def orthogonalized(matrices: Tensor) -> Tensor:
    """Return (N, m, n) matrices with singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(4):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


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
