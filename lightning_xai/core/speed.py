"""The option that chooses the fast path, and what the hardware makes of it."""

from typing import Literal, TypeAlias

import torch

#: ``plain`` runs the network as it is. ``exact`` runs a rearranged copy, which changes results by
#: rounding alone. ``fastest`` also scores perturbed images in bfloat16, if the hardware has it.
Speed: TypeAlias = Literal["plain", "exact", "fastest"]

_AMPERE = 8


def has_bfloat16(device: torch.device | str) -> bool:
    """Return whether a device has instructions for bfloat16. Emulating it is slower than float32.

    Example:
        >>> has_bfloat16("meta")
        False
    """
    device = torch.device(device)
    if device.type == "cpu":
        # torch has no public test that leaves out emulation.
        return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return _has_tensor_cores(device)


def prefers_channels_last(device: torch.device) -> bool:
    """Return whether a device's convolutions have kernels for channels-last memory."""
    if device.type == "cpu":
        return torch.backends.mkldnn.is_available()
    return _has_tensor_cores(device)


def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= _AMPERE
