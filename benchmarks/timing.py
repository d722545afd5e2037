"""Timing rivals in turns, so that a machine's changing speed affects them alike."""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, TypeVar

import torch

Work = Callable[[], Any]
Key = TypeVar("Key")


@dataclass
class Timing:
    """One rival's results.

    Attributes:
        output: What its first whole call returned.
        first: That call's seconds, set-up included.
        seconds: One time for each round.
    """

    output: Any = None
    first: float | None = None
    seconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        """The median of the rounds."""
        return median(self.seconds)

    def call(self, work: Work) -> float:
        """Time one whole call."""
        seconds, output = timed(work)
        if self.first is None:
            self.first, self.output = seconds, output
        return seconds


def clock() -> float:
    """Return the time, once a GPU has finished its work."""
    if torch.cuda.is_initialized():
        for index in range(torch.cuda.device_count()):
            torch.cuda.synchronize(index)
    return time.perf_counter()


def timed(work: Work) -> tuple[float, Any]:
    """Return the seconds that a call takes, and its result."""
    started = clock()
    output = work()
    return clock() - started, output


def race(
    rivals: Sequence[Work], rounds: int, warm_ups: Mapping[Work, Work] | None = None
) -> list[Timing]:
    """Warm each rival up, then time all in each round, reversing their order from one to the next.

    Args:
        rivals: The calls to be timed.
        rounds: How many times each is.
        warm_ups: For a slow rival, a shorter call that warms it up in place of a whole one.
    """
    entries = [(work, Timing()) for work in rivals]
    for work, timing in entries:
        if warm_ups and work in warm_ups:
            warm_ups[work]()
        else:
            timing.call(work)
    gc.collect()
    for turn in range(rounds):
        for work, timing in entries[:: -1 if turn % 2 else 1]:
            timing.seconds.append(timing.call(work))
    return [timing for _, timing in entries]


def quickest(trials: Mapping[Key, Work]) -> Key:
    """Return the key of the call that takes least time, in one try each."""
    return min(trials, key=lambda key: timed(trials[key])[0])
