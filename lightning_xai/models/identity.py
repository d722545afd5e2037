"""Telling one set of weights from another."""

import hashlib

from torch import nn

from lightning_xai.core.sharing import digest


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
