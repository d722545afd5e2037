"""Collecting a value from every process."""

from datetime import timedelta
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# Under 2**31 milliseconds, which some systems' timers cannot exceed.
_LONGEST_WAIT = timedelta(days=24)


def patient_group(processes: int) -> Any:
    """Return a process group in which one process can wait days for another.

    The default group gives up after DDP's timeout, 30 minutes. All must call this at one point.
    """
    if processes == 1:
        return None
    group = torch.distributed.new_group(timeout=_LONGEST_WAIT)
    # NCCL connects at the first collective, under another time limit.
    gathered(None, processes, group)
    return group


def gathered(own: T, processes: int, group: Any = None) -> list[T]:
    """Return each process's value, in order of rank. All must call it at the same point."""
    shares = [own] * processes
    if processes > 1:
        torch.distributed.all_gather_object(shares, own, group)
    return shares
