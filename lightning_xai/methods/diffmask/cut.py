"""Choosing the value above which a map keeps its patch, so that the margin holds on new images."""

import math
from collections.abc import Callable

from torch import Tensor

_HALVINGS = 8
_STANDARD_ERRORS = 2.0


def highest_safe_cut(maps: Tensor, divergences: Callable[[float], Tensor], margin: float) -> float:
    """Bisect the share of masked patches, for the cut whose KL is just safely within the margin.

    Safely means by two standard errors. The cut whose mean just meets the margin would miss it on
    every second set of new images. If no cut is safe, the one that masks least is returned.

    Args:
        maps: Those of N images.
        divergences: Returns their (N,) KL where only the patches above a cut are kept.
        margin: The most mean KL.

    Example:
        >>> import torch
        >>> maps = torch.linspace(0, 1, 1001)
        >>> round(highest_safe_cut(maps, lambda cut: torch.full((5,), cut), margin=0.3), 2)
        0.3
    """
    ordered, safe, unsafe = maps.flatten().sort().values, 0.0, 1.0
    for _ in range(_HALVINGS):
        share = (safe + unsafe) / 2
        found = divergences(float(ordered[int(share * len(ordered))]))
        error = found.std() / math.sqrt(len(found)) if len(found) > 1 else 0
        if found.mean() + _STANDARD_ERRORS * error <= margin:
            safe = share
        else:
            unsafe = share
    return float(ordered[int(safe * len(ordered))]) if safe else 0.0
