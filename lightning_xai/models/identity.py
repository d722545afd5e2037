"""Telling one set of weights from another."""

import hashlib

import torch
from torch import nn

from lightning_xai.core.borrowing import borrowed
from lightning_xai.core.classifier import Classifier
from lightning_xai.core.sharing import digest

_PROBED_CLASSES = 16
# Wide enough for another device's rounding.
_TOLERANCE = 0.01


def weights_digest(network: nn.Module) -> str:
    """Return a short name for a network's weights and buffers, the same on any device.

    Example:
        >>> first, second = nn.Linear(2, 2), nn.Linear(2, 2)
        >>> weights_digest(first) == weights_digest(first) != weights_digest(second)
        True
    """
    state = hashlib.blake2b(digest_size=8)
    for name, tensor in network.state_dict().items():
        state.update(f"{name}{tuple(tensor.shape)}".encode())
        # Position embeddings are resampled on loading, which each machine rounds in its own way.
        if not name.endswith("pos_embed"):
            state.update(digest(tensor.float() if tensor.is_floating_point() else tensor))
    return state.hexdigest()


def probe_logits(model: Classifier, size: tuple[int, int]) -> list[float]:
    """Return the first logits of a fixed pattern, which also show what a digest of weights cannot.

    Pooling, activations and the number of heads are not weights.
    """
    phases = torch.arange(3 * size[0] * size[1], dtype=torch.float64).view(1, 3, *size)
    with borrowed(model) as ready, torch.no_grad():
        image = ((phases**1.5 / 997).sin() / 2 + 0.5).to(ready.dtype).to(ready.device)
        return ready(image)[0, :_PROBED_CLASSES].tolist()


def same_logits(first: list[float], second: list[float]) -> bool:
    """Return whether two results of :func:`probe_logits` can be one classifier's."""
    limit = _TOLERANCE * max(map(abs, first))
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(abs(a - b) <= limit for a, b in pairs)
