"""Checking that rivals did the same work."""

import torch
from torch import Tensor


class DisagreementError(Exception):
    """Two outputs differ, so that comparing their times would mean nothing."""


def agree(ours: Tensor, theirs: Tensor, limit: float) -> float:
    """Return the largest absolute difference, refusing one above the limit."""
    if ours.shape != theirs.shape:
        raise DisagreementError(
            f"the outputs have shapes {tuple(ours.shape)} and {tuple(theirs.shape)}"
        )
    difference = float((ours.detach().cpu() - theirs.detach().cpu()).abs().max())
    if not difference <= limit:
        raise DisagreementError(f"the outputs differ by {difference:.2g}, and may by {limit:g}")
    return difference


def maps_agree(ours: Tensor, theirs: Tensor, limit: float) -> float:
    """As :func:`agree`, in units of the peer's largest magnitude for each image."""
    peaks = theirs.detach().abs().amax(tuple(range(1, theirs.ndim)), keepdim=True)
    if not peaks.any():
        raise DisagreementError("the peer's maps are all empty, so they show nothing")
    peaks = torch.where(peaks > 0, peaks, 1)
    return agree(ours / peaks.to(ours), theirs / peaks, limit)
