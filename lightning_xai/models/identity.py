"""Telling one network from another."""

import hashlib
import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from lightning_xai.core.classifier import Classifier
from lightning_xai.core.runner import frozen_eval
from lightning_xai.core.seeding import hash_tensors
from lightning_xai.core.source import INHERITED, is_own_code, source_hash, state_names, value_hash
from lightning_xai.models.loading.zero_shot import ZeroShot

_PROBED_CLASSES = 16
# Wide enough for another device's rounding.
_TOLERANCE = 0.01
# They change how a module works, and not what it gives.
_INCIDENTAL = {"fused_attn", "grad_checkpointing", "inplace", "training"}


def weights_hash(network: nn.Module) -> str:
    """Return a short name for a network's weights and buffers, the same on any device.

    Example:
        >>> first, second = nn.Linear(2, 2), nn.Linear(2, 2)
        >>> weights_hash(first) == weights_hash(first) != weights_hash(second)
        True
    """
    state = hashlib.blake2b(digest_size=8)
    # Position embeddings are resampled on loading, which each machine rounds in its own way.
    computed: tuple[str, ...] = ("pos_embed",)
    for place, module in network.named_modules():
        # So are the vectors of a zero-shot model's texts, which stand for them.
        if isinstance(module, ZeroShot) and module.has_own_head():
            state.update(ascii([module.class_names, module.prompts]).encode())
            computed += (f"{place}.head.linear.weight".removeprefix("."),)
    for name, tensor in network.state_dict().items():
        state.update(f"{name}{tuple(tensor.shape)}".encode())
        if not name.endswith(computed):
            state.update(hash_tensors(tensor.float() if tensor.is_floating_point() else tensor))
    return state.hexdigest()


def structure_hash(network: nn.Module) -> str:
    """Return a short name for all of a network but its weights: layers, settings and user's code.

    Our own modules count only by their places, so that a later release gives the same name.

    Example:
        >>> structure_hash(nn.LeakyReLU(0.1)) == structure_hash(nn.LeakyReLU(0.2))
        False
    """
    kinds = {type(module) for module in network.modules()}
    sources = {kind: source_hash(kind) for kind in kinds}
    state = hashlib.blake2b(digest_size=8)
    for place, module in network.named_modules(remove_duplicate=False):
        kind = type(module)
        if not kind.__module__.startswith("lightning_xai."):
            settings = _settings(module, every=sources[kind] is not None)
            state.update(ascii([place, kind.__name__, sources[kind], settings]).encode())
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            if is_own_code(hook):
                state.update(ascii([place, value_hash(hook)]).encode())
    return state.hexdigest()


def _settings(module: nn.Module, every: bool) -> list[tuple[str, Any]]:
    """Return a user's module's plain attributes, or those that a library's module was given."""
    arguments = inspect.signature(type(module).__init__).parameters
    written = state_names(type(module)) if every else set()
    found = []
    unsaved = {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    for name, value in sorted((vars(module) | unsaved).items()):
        if name in _INCIDENTAL | written or name in INHERITED:
            continue
        given = name in arguments and _plain(value) != _plain(arguments[name].default)
        if every or given or (callable(value) and is_own_code(value)):
            found.append((name, _plain(value, written)))
    return found


def _plain(value: Any, state: Collection[str] = ()) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return [_plain(item, state) for item in value]
        case dict():
            return [_plain(pair, state) for pair in value.items()]
        case torch.Tensor():
            return hash_tensors(value.detach().float()).hex()
    return value_hash(value, state)


def probe_logits(model: Classifier, size: tuple[int, int]) -> list[float]:
    """Return the first logits of a fixed pattern, which also show what a hash of weights cannot.

    Pooling, activations and the number of heads are not weights.
    """
    phases = torch.arange(model.channels * size[0] * size[1], dtype=torch.float64).view(
        1, -1, *size
    )
    with frozen_eval(model) as ready, torch.no_grad():
        image = ((phases**1.5 / 997).sin() / 2 + 0.5).to(ready.dtype).to(ready.device)
        return ready(image)[0, :_PROBED_CLASSES].tolist()


def same_logits(first: list[float], second: list[float]) -> bool:
    """Return whether two results of :func:`probe_logits` can be one classifier's."""
    limit = _TOLERANCE * max(map(abs, first))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(abs(a - b) <= limit for a, b in pairs)
