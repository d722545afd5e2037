"""Stratifying images with several labels or targets, and patients with images of several classes.

Each is in several strata at once. So they are dealt one by one, each to the stratum that
is furthest behind, as in iterative stratification (Sechidis et al., 2011).
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

#: The tenths of a target's values, in an order of which every prefix is spread over the range.
_DECILES = (0, 9, 5, 2, 7, 4, 1, 8, 3, 6)


class Strata(NamedTuple):
    """The strata that each sample is in.

    Attributes:
        samples: The strata of each. The labels have the lowest numbers, from the rarest.
        labels: How many strata are labels. The rest are deciles, or hold the samples with no label.
    """

    samples: list[list[int]]
    labels: int


def strata_of(labels: np.ndarray) -> Strata:
    """Make a stratum of each class in (N,) labels, and of each label or decile in (N, C) rows."""
    if labels.ndim == 1:
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return Strata(counts.argsort(kind="stable").argsort()[classes, None].tolist(), len(counts))
    if np.isin(labels, (0, 1)).all():
        marks, count = labels[:, labels.sum(0).argsort(kind="stable")], labels.shape[1]
        return Strata([np.flatnonzero(row).tolist() or [count] for row in marks], count)
    below = np.column_stack([np.searchsorted(np.sort(column), column) for column in labels.T])
    turns = np.argsort(_DECILES)[10 * below // len(labels)]
    return Strata((turns * labels.shape[1] + np.arange(labels.shape[1])).tolist(), 0)


def balanced(strata: Strata) -> list[int]:
    """Order the samples so that every prefix has the strata as equally often as it can."""
    members = list(map(Counter, strata.samples))
    return list(_deal(members, lambda count, total: count, lambda member: True))


def held_out(strata: Strata, groups: Sequence[int], room: int) -> set[int]:
    """Choose groups of about ``room`` samples in all, in proportion from each stratum.

    Each label gets a group before any gets a second, and keeps its last one for training.

    Args:
        strata: Of the samples.
        groups: The group of each sample. They are numbered from 0, in the order of their turns.
        room: How many samples to hold out.
    """
    sizes = np.bincount(groups).tolist()
    members = [Counter[int]() for _ in sizes]
    for group, own in zip(groups, strata.samples, strict=True):
        members[group].update(own)
    labels = [[stratum for stratum in member if stratum < strata.labels] for member in members]
    totals = Counter(label for own in labels for label in own)
    taken, held = Counter[int](), set[int]()

    def can_go(group: int) -> bool:
        # A label that is held out already also leaves a group for the next split.
        spare = all(totals[at] - taken[at] > (2 if taken[at] else 1) for at in labels[group])
        return spare and sizes[group] < 2 * room and len(held) < len(sizes) - 1

    for group in _deal(members, lambda count, total: count and (count + 0.5) / total, can_go):
        held.add(group)
        taken.update(labels[group])
        room -= sizes[group]
        if room <= 0:
            break
    if not held and room and len(sizes) > 1:
        lost = [sum(totals[label] == 1 for label in own) for own in labels]
        held.add(min(range(len(sizes)), key=lambda group: (lost[group], sizes[group])))
    return held


def _deal(
    members: Sequence[Counter[int]],
    progress: Callable[[int, int], float],
    is_wanted: Callable[[int], bool],
) -> Iterator[int]:
    """Yield the first member that is left of the stratum with the least progress, until none is.

    Args:
        members: How many samples each has in each stratum.
        progress: From a stratum's count of dealt samples, and its total.
        is_wanted: Asked once of each member, at its turn.
    """
    queues: dict[int, list[int]] = {}
    totals, counts, asked = Counter[int](), Counter[int](), set[int]()
    for at in reversed(range(len(members))):
        totals.update(members[at])
        for stratum in members[at]:
            queues.setdefault(stratum, []).append(at)
    heap = sorted((0.0, stratum) for stratum in queues)
    while heap:
        known, stratum = heap[0]
        if not queues[stratum]:
            heapq.heappop(heap)
        elif (now := progress(counts[stratum], totals[stratum])) > known:
            heapq.heapreplace(heap, (now, stratum))
        elif (at := queues[stratum].pop()) not in asked:
            asked.add(at)
            if is_wanted(at):
                counts.update(members[at])
                yield at
