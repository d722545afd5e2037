"""A forward pass whose gradient treats a vision transformer as an affine map of its tokens."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from timm import layers
from torch import Tensor, nn

from lightning_xai.models.vit.adapter import ViT, override
from lightning_xai.models.vit.layers import GATED_MLPS, GATES, NORMS, UnitLength


class LibraTrace:
    """Runs a frozen ViT once with attention, norm denominators and activation gates held constant.

    The logits are unchanged, and the model is as it was when this returns. Each block input x
    becomes x + p·x and each bias b becomes b + p·b, where the probe p is a zero for each token. So
    the probes' gradients are the sums over channels of x and b times their gradients, and no
    activation or gradient has to be kept for them.

    Args:
        vit: A network that passes ``require_known_layers``.
        inputs: (B, channels, H, W), normalised.
        start: The first block that gets probes. Earlier ones run fused and without a graph.

    Attributes:
        logits: (B, C).
        grid: The patches' (h, w).
    """

    def __init__(self, vit: ViT, inputs: Tensor, start: int = 0) -> None:
        self._input_probes: list[Tensor] = []
        vit.fit(inputs.shape[2:])
        with vit.opened(start) as stack:
            _hold_constant(vit, stack)
            for block in vit.blocks[start:]:
                stack.enter_context(block.register_forward_pre_hook(self._probe_input))
                # BEiT and EVA hold this bias apart, and call the layer only under this flag.
                override(stack, block.attn, "qkv_bias_separate", True)
            for module, bias in _token_biases(vit, start):
                stack.enter_context(module.register_forward_hook(partial(self._probe_bias, bias)))
            self.logits, self.grid = vit.run(inputs)

    def terms(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's terms for (B,) targets.

        Returns:
            (blocks, B, N) input times gradient, and (B, N) bias times gradient summed over all
            biases that are added to tokens. The first block's input terms, the bias terms and the
            terms of biases added after pooling sum to the logit.
        """
        return self.terms_of(self.logits.gather(1, targets[:, None]))

    def terms_of(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """As :meth:`terms`, for each image's score that is linear in its :attr:`logits`."""
        probes = [self._bias_probe, *self._input_probes]
        biases, *inputs = torch.autograd.grad(
            scores.sum(), probes, retain_graph=True, materialize_grads=True
        )
        return torch.stack(inputs)[..., 0], biases[..., 0]

    def _probe_input(self, _block: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        tokens, *others = args
        probe = torch.zeros_like(tokens[..., :1], requires_grad=True)
        if not self._input_probes:
            self._bias_probe = torch.zeros_like(probe, requires_grad=True)
        self._input_probes.append(probe)
        return (tokens.addcmul(probe, tokens.detach()), *others)

    def _probe_bias(self, bias: Tensor, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        # Attention pooling may see the patches alone, and they come last.
        return output.addcmul(self._bias_probe[:, -output.shape[1] :], bias)


def _hold_constant(vit: ViT, stack: ExitStack) -> None:
    constants = [block.attn.attn_drop for block in vit.blocks]
    for _, module in vit.layers():
        override(stack, module, "inplace", False)
        if isinstance(module, NORMS):
            stack.enter_context(module.register_forward_hook(_constant_denominator))
        elif isinstance(module, UnitLength):
            stack.enter_context(module.register_forward_hook(_constant_length))
        elif isinstance(module, GATES):
            stack.enter_context(module.register_forward_hook(_constant_gate))
        elif isinstance(module, GATED_MLPS):
            stack.enter_context(module.drop1.register_forward_hook(_half_gradient))
        elif isinstance(module, layers.AttentionPoolLatent):
            constants += [module.q_norm, module.k_norm]
    for module in constants:
        stack.enter_context(module.register_forward_hook(lambda _, _args, out: out.detach()))


def _token_biases(vit: ViT, start: int) -> list[tuple[nn.Module, Tensor]]:
    """Return each bias that is added to tokens, with the module whose output it joins."""
    found, skipped = [], tuple(f"blocks.{index}." for index in range(start))
    for name, module in vit.layers():
        on_tokens = name.startswith("blocks.") or name in ("norm", "attn_pool.kv")
        # Queries and keys reach the logits only through the attention, which is constant.
        if not on_tokens or name.startswith(skipped) or name.endswith(("q_norm", "k_norm")):
            continue
        if getattr(module, "bias", None) is not None:
            found.append((module, module.bias))
        if getattr(module, "v_bias", None) is not None:
            found.append((module.qkv, torch.cat([module.q_bias, module.k_bias, module.v_bias])))
    return found


def _constant_denominator(norm: Any, args: tuple[Tensor], _output: Tensor) -> Tensor:
    (tokens,) = args
    if isinstance(norm, nn.LayerNorm):
        tokens = tokens - tokens.mean(-1, keepdim=True)
    eps = torch.finfo(tokens.dtype).eps if norm.eps is None else norm.eps
    tokens = tokens * (tokens.detach().square().mean(-1, keepdim=True) + eps).rsqrt()
    if norm.weight is not None:
        tokens = tokens * norm.weight
    return tokens if getattr(norm, "bias", None) is None else tokens + norm.bias


def _constant_length(_module: nn.Module, args: tuple[Tensor], _output: Tensor) -> Tensor:
    # A cosine ignores length, so with its true gradient the terms would sum to zero.
    return args[0] / args[0].detach().norm(dim=-1, keepdim=True)


def _constant_gate(_module: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    inputs = args[0].detach()
    return args[0] * torch.where(inputs == 0, 0.5, output.detach() / inputs)


def _half_gradient(_module: nn.Module, _args: tuple[Tensor], product: Tensor) -> Tensor:
    return (product + product.detach()) / 2
