"""One optimiser for both sides of a constrained problem."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_xai.core import InputError, require_positive


class Lagrangian(torch.optim.Adam):
    """Descends f + Σ λ·g in the weights and ascends it in λ, to minimise f subject to g ≤ 0.

    Both sides use Adam under Lookahead ("Lookahead Optimizer: k steps forward, 1 step back"),
    and each λ is projected on to [0, ``max_multiplier``] after every step.

    One backward pass and one step serve both sides. Lightning's automatic optimisation therefore
    applies as it is: accumulation, gradient scaling and DDP treat λ as any other parameter, and
    ``global_step`` counts each step once. Warm-up and Lookahead count the steps that were taken,
    so one that a gradient scaler skips changes nothing. Clip inside :meth:`primal_only`.

    Args:
        primal: The weights, or groups of them with rates of their own.
        multipliers: The parameters that hold λ.
        lr: The weights' rate, where a group has none.
        multiplier_lr: The rate of λ.
        max_multiplier: The cap on λ.
        warmup_steps: The weights' rates rise in a line over this many steps. That of λ does not.
        lookahead_steps: k: how often the parameters are drawn back towards their slow copies.
        lookahead_factor: The share of those k steps' progress that stays. 1 is plain Adam.

    Example:
        The least x² with x ≥ 1 is at x = 1, where λ = 2.

        >>> x, multiplier = torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)
        >>> optimizer = Lagrangian([x], [multiplier], lr=0.1, multiplier_lr=0.05)
        >>> for _ in range(600):
        ...     optimizer.zero_grad()
        ...     (x**2 + multiplier * (1 - x)).backward()
        ...     optimizer.step()
        >>> round(x.item(), 2), round(multiplier.item(), 2)
        (1.0, 2.0)
    """

    def __init__(
        self,
        primal: Iterable[Tensor] | Iterable[dict[str, Any]],
        multipliers: Iterable[Tensor],
        lr: float = 1e-3,
        multiplier_lr: float = 0.3,
        max_multiplier: float = 200.0,
        warmup_steps: int = 0,
        lookahead_steps: int = 6,
        lookahead_factor: float = 0.5,
    ) -> None:
        require_positive(
            lr=lr,
            multiplier_lr=multiplier_lr,
            max_multiplier=max_multiplier,
            lookahead_steps=lookahead_steps,
        )
        if warmup_steps < 0:
            raise InputError(f"warmup_steps is {warmup_steps}. Give 0 or more.")
        if not 0 < lookahead_factor <= 1:
            raise InputError(
                f"lookahead_factor is {lookahead_factor}. Give a share above 0, up to 1."
            )
        super().__init__(primal, lr=lr)
        self.add_param_group({"params": list(multipliers), "lr": multiplier_lr, "maximize": True})
        self.max_multiplier = max_multiplier
        self.warmup_steps = warmup_steps
        self.lookahead_steps = lookahead_steps
        self.lookahead_factor = lookahead_factor

    def __getstate__(self) -> dict[str, Any]:
        names = ("max_multiplier", "warmup_steps", "lookahead_steps", "lookahead_factor")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    @property
    def multipliers(self) -> list[Tensor]:
        """The parameters that ascend."""
        return [p for group in self.param_groups if group["maximize"] for p in group["params"]]

    @contextmanager
    def primal_only(self) -> Iterator[None]:
        """Hide the gradient of λ, so that clipping neither counts nor changes it.

        That gradient is the violation. Clipping shrinks the rare large ones most, and λ would
        settle where the constraint is broken on average.
        """
        held = [(multiplier, multiplier.grad) for multiplier in self.multipliers]
        for multiplier, _ in held:
            multiplier.grad = None
        try:
            yield
        finally:
            for multiplier, gradient in held:
                multiplier.grad = gradient

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on both sides."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        parameters = [p for group in self.param_groups for p in group["params"]]
        # Adam sets up a parameter's state only if it finds it empty, so these are added after.
        slow = {
            p: p.detach().clone() for p in parameters if p.grad is not None and not self.state[p]
        }
        for group in self.param_groups:
            group["steps"] = group.get("steps", 0) + 1
        with self._warming_up():
            super().step()
        with torch.no_grad():
            for parameter, start in slow.items():
                self.state[parameter]["slow"] = start
            for multiplier in self.multipliers:
                multiplier.clamp_(0, self.max_multiplier)
            if self.param_groups[0]["steps"] % self.lookahead_steps == 0:
                for parameter in parameters:
                    if state := self.state[parameter]:
                        parameter.copy_(state["slow"].lerp_(parameter, self.lookahead_factor))
        return loss

    @contextmanager
    def _warming_up(self) -> Iterator[None]:
        """Lower the rates for one step only, so that a scheduler can still own them."""
        rates = [(group, group["lr"]) for group in self.param_groups if not group["maximize"]]
        for group, rate in rates:
            group["lr"] = rate * min(1, group["steps"] / max(1, self.warmup_steps))
        try:
            yield
        finally:
            for group, rate in rates:
                group["lr"] = rate
