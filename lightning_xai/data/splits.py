"""Fixed subsets of samples, chosen by id so that the order of a listing changes nothing."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from lightning_xai.core.seeding import derive_seed
from lightning_xai.data.sample import Label, Sample
from lightning_xai.data.strata import Strata, balanced, held_out, strata_of

Split = Literal["train", "val", "test"]
Splits = Mapping[Split, Sequence[Sample]]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


class Annotation(NamedTuple):
    """All that choosing needs to know of a sample."""

    id: str
    label: Label


def stratified_split(
    samples: Sequence[Sample | Annotation],
    fraction: float,
    seed: int,
    groups: Sequence[int] | None = None,
    are_mixed: bool = False,
) -> np.ndarray:
    """Hold out a fraction of the samples, rounded up, in proportion from each class.

    Each class keeps its last image, unless no class has more than one. Rows of labels are held
    out in proportion from each label, and a regression's from each tenth of its values.

    Args:
        samples: What is divided.
        fraction: The share to hold out. With groups, it is met as nearly as they allow.
        seed: Chooses which are held out.
        groups: A number for each sample. Those that share one stay together.
        are_mixed: Count every class in a group, as for a patient. Copies count as their first.

    Returns:
        For each sample, whether it is held out.
    """
    groups = range(len(samples)) if groups is None else groups
    sizes, first = Counter(groups), dict[int, Sample | Annotation]()
    for group, sample in zip(groups, samples, strict=True):
        if group not in first or sample.id < first[group].id:
            first[group] = sample
    names = list(first)
    room = math.ceil(round(fraction * len(samples), 6))
    # The words in derived seeds decide the splits of stored runs, and must never change.
    if _has_rows(samples) or (are_mixed and names):
        names.sort(key=lambda group: derive_seed(seed, "carve", first[group].id))
        turns = {group: turn for turn, group in enumerate(names)}
        numbers = [turns[group] for group in groups]
        return np.isin(numbers, list(held_out(_strata(samples), numbers, room)))
    classes = _shuffled_classes(list(first.values()), derive_seed(seed, "carve"))
    spare = 1 if len(classes) < len(names) else 0
    queue = [
        ((place + 0.5) / len(members), names[index])
        for members in classes
        for place, index in enumerate(members[: len(members) - spare])
    ]
    queue.sort(key=lambda entry: entry[0])
    held = set()
    for _, group in queue:
        if sizes[group] < 2 * room:
            held.add(group)
            room -= sizes[group]
    if room and queue and not held:
        held.add(min((group for _, group in queue), key=sizes.__getitem__))
    return np.array([group in held for group in groups], bool)


def balanced_order(samples: Sequence[Sample | Annotation], seed: int) -> list[int]:
    """Order the samples' indices so that every prefix is as class-balanced as it can be.

    For a regression, every prefix is spread over the range of each target.
    """
    if _has_rows(samples):
        keys = [derive_seed(seed, "spread", sample.id) for sample in samples]
        order = sorted(range(len(samples)), key=keys.__getitem__)
        return [order[at] for at in balanced(_strata([samples[at] for at in order]))]
    classes = _shuffled_classes(samples, derive_seed(seed, "spread"))
    queue = [entry for members in classes for entry in enumerate(members)]
    return [index for _, index in sorted(queue, key=lambda entry: entry[0])]


def mixed_groups(samples: Sequence[Sample], size: int, seed: int) -> list[list[int]]:
    """Deal the shuffled samples' indices into as many groups of ``size`` labels as there can be."""
    counts = np.array(list(Counter(sample.label for sample in samples).values()))
    total = len(samples) // size
    # A class gives each group one image at most.
    while (possible := int(np.minimum(counts, total).sum()) // size) < total:
        total = possible
    order = sorted(range(len(samples)), key=lambda at: derive_seed(seed, "deal", samples[at].id))
    places: dict[Label, list[int]] = defaultdict(list)
    wanted = total * size
    for place, index in enumerate(order):
        if wanted and len(queue := places[samples[index].label]) < total:
            queue.append(place)
            wanted -= 1
    queues = [queue[::-1] for queue in places.values()]
    lengths = np.array([len(queue) for queue in queues])
    heads = np.array([queue[-1] for queue in queues])
    groups = []
    for left in range(total, 0, -1):
        # A class with an image for every group that is left cannot wait for its turn.
        chosen = np.argpartition(np.where(lengths == left, -1, heads), size - 1)[:size]
        members = [order[queues[at].pop()] for at in chosen]
        lengths[chosen] -= 1
        heads[chosen] = [queues[at][-1] if queues[at] else len(order) for at in chosen]
        # Shuffled anew, or a frequent class would keep to the first place.
        groups.append(sorted(members, key=lambda at: derive_seed(seed, "place", samples[at].id)))
    return groups


def _has_rows(samples: Sequence[Sample | Annotation]) -> bool:
    return len(samples) > 0 and isinstance(samples[0].label, tuple)


def _strata(samples: Sequence[Sample | Annotation]) -> Strata:
    return strata_of(np.array([sample.label for sample in samples]))


def _shuffled_classes(samples: Sequence[Sample | Annotation], seed: int) -> list[list[int]]:
    """Group indices by class. The classes, and the members of each, come in a seeded order."""
    classes = defaultdict(list)
    for index in sorted(range(len(samples)), key=lambda at: derive_seed(seed, samples[at].id)):
        classes[samples[index].label].append(index)
    return [classes[label] for label in sorted(classes, key=lambda at: derive_seed(seed, str(at)))]
