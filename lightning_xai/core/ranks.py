"""Collecting a value from every process."""

from typing import TypeVar

import torch

T = TypeVar("T")


def gathered(own: T, processes: int) -> list[T]:
    """Return each process's value, in order of rank. All must call it at the same point."""
    shares = [own] * processes
    if processes > 1:
        torch.distributed.all_gather_object(shares, own)
    return shares
