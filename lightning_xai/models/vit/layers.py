"""The layers for which the propagation methods have a rule."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from timm import layers
from torch import Tensor, nn

from lightning_xai.core.freezing import frozen

_FORWARD_METHODS = ("forward", "forward_features", "forward_head", "pool", "_pos_embed")

NORMS = (nn.LayerNorm, nn.RMSNorm, layers.LayerNorm, layers.RmsNorm)
# Each is x times a gate that is one half at zero.
GATES = (nn.GELU, nn.SiLU, layers.GELU, layers.GELUTanh, layers.activations.QuickGELU)
GATED_MLPS = (layers.GluMlp, layers.SwiGLU)


class PartsError(Exception):
    """Why a network's parts cannot stand in for it, as a clause for the asking method's refusal."""


def runs_as(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Return whether a module is of one of these kinds, with that kind's own forward pass.

    Example:
        >>> class Doubled(nn.Linear):
        ...     def forward(self, x):
        ...         return 2 * super().forward(x)
        >>> runs_as(nn.Linear(1, 1), nn.Linear), runs_as(Doubled(1, 1), nn.Linear)
        (True, False)
    """
    return any(
        isinstance(module, kind)
        and all(
            getattr(getattr(module, name), "__func__", None) is getattr(kind, name)
            for name in _FORWARD_METHODS
            if hasattr(kind, name)
        )
        for kind in kinds
    )


class UnitLength(nn.Module):
    """Scales each embedding to length 1, as a zero-shot classifier does before its cosines."""

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return (B, D) unit vectors."""
        return embeddings / embeddings.norm(dim=-1, keepdim=True)


class InputRows(nn.Module):
    """Some of the queries (0), keys (1) and values (2) of torch's attention."""

    def __init__(self, attention: nn.MultiheadAttention, start: int, stop: int) -> None:
        super().__init__()
        self.attention, self.in_features = attention, attention.embed_dim
        self.rows = slice(start * self.in_features, stop * self.in_features)

    @property
    def weight(self) -> Tensor:
        """Those rows of the joint weight."""
        return self.attention.in_proj_weight[self.rows]

    @property
    def bias(self) -> Tensor | None:
        """Those rows of the joint bias."""
        bias = self.attention.in_proj_bias
        return None if bias is None else bias[self.rows]

    def forward(self, tokens: Tensor) -> Tensor:
        """Return them side by side."""
        return nn.functional.linear(tokens, self.weight, self.bias)


class Affine(nn.Module):
    """Linear layers side by side, as one. Its hooks see no other use of those layers.

    The weight and the bias are read from what the layers do, so an unmerged LoRA counts in them.

    Example:
        >>> first, second = nn.Linear(3, 1), nn.Linear(3, 2)
        >>> torch.equal(Affine(first, second).weight, torch.cat([first.weight, second.weight]))
        True
    """

    def __init__(self, *sources: nn.Module) -> None:
        super().__init__()
        # In a tuple they are not its children, so the rules do not look inside them.
        self.sources: tuple[Any, ...] = sources
        self.in_features = getattr(sources[0], "in_features", None)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the layers' outputs, joined along the last axis."""
        return _joined([source(tokens) for source in self.sources], -1)

    @cached_property
    def weight(self) -> Tensor:
        """The (outputs, inputs) weight."""

        def read(source: Any) -> Tensor:
            if _is_plain(source):
                return source.weight
            zeros = _zeros(source, source.in_features)
            return (source(zeros.clone().fill_diagonal_(1)) - source(zeros[:1])).T

        return _joined([read(source) for source in self.sources], 0)

    @cached_property
    def bias(self) -> Tensor:
        """The (outputs,) bias, with zeros for a layer that has none."""
        return self.forward(_zeros(self.sources[0], 1))[0]

    def nonlinear_source(self) -> nn.Module | None:
        """Return a layer that does not behave as a linear one, if there is any."""
        return next((one for one in self.sources if not (_is_plain(one) or _adds_up(one))), None)


LINEARS = (nn.Linear, Affine)


def without_bias(layer: Any) -> Callable[[Tensor], Tensor]:
    """Return a linear layer less its bias. A LoRA layer's ``weight`` lacks its adapter."""
    if runs_as(layer, *LINEARS):
        return lambda tokens: nn.functional.linear(tokens, layer.weight)
    return lambda tokens: layer(tokens) - layer(torch.zeros_like(tokens[:, :1]))


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _is_plain(layer: nn.Module) -> bool:
    hooked = layer._forward_hooks or layer._forward_pre_hooks
    return runs_as(layer, nn.Linear, InputRows) and not hooked


def _zeros(layer: Any, count: int) -> Tensor:
    weight = next(one for one in layer.parameters() if one.is_floating_point())
    return weight.new_zeros(count, layer.in_features)


@torch.no_grad()
def _adds_up(layer: Any) -> bool:
    """Return whether f(a) + f(b) = f(a + b) + f(0), for two vectors."""
    if not isinstance(getattr(layer, "in_features", None), int):
        return False
    zero = _zeros(layer, 1)
    pair = torch.randn(2, layer.in_features, generator=torch.Generator().manual_seed(0)).to(zero)
    with frozen(layer):
        first, second, both, neither = layer(torch.cat([pair, pair.sum(0, keepdim=True), zero]))
    rounding = max(1e-4, 8 * torch.finfo(zero.dtype).eps) * (first.abs() + second.abs()).max()
    return bool((first + second - both - neither).abs().max() <= rounding)
