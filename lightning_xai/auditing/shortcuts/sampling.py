"""The images on which one class is studied: its own and others, each in two halves."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.shortcuts.cells import Cells
from lightning_xai.auditing.shortcuts.matching import Detail
from lightning_xai.auditing.shortcuts.pixels import fill
from lightning_xai.core import derive_seed

#: The most images in each half, of the class and of the others.
HALF = 48


@dataclass(eq=False)
class ImageSet:
    """Some of an audit's images. Each thing about them is computed when it is first needed.

    Attributes:
        audited: All the images.
        rows: Those in this set.
        cells: Reads the model.
        erased: (B, H, W) regions that are filled in, if any.
    """

    audited: AuditImages
    rows: np.ndarray
    cells: Cells
    erased: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def images(self) -> Tensor:
        """(B, channels, H, W), as the model gets them."""
        return self._read[0]

    @property
    def objects(self) -> Tensor:
        """(B, H, W) masks, which are empty where the object is unknown."""
        return self._read[1]

    @property
    def features(self) -> Tensor:
        """(B, D, h, w)."""
        return self._seen[0]

    @property
    def logits(self) -> Tensor:
        """(B, C)."""
        return self._seen[1]

    @cached_property
    def detail(self) -> Detail:
        """The fine detail, in which marks are looked for."""
        return Detail.of(self.images, self.audited.resolution)

    @cached_property
    def _read(self) -> tuple[Tensor, Tensor]:
        images, objects = self.audited.read(self.rows)
        return images if self.erased is None else fill(images, self.erased), objects

    @cached_property
    def _seen(self) -> tuple[Tensor, Tensor]:
        return self.cells.read(self.images)


class Half(NamedTuple):
    """The images that discover candidates, or those that test them.

    Attributes:
        own: Images that are labelled or predicted as the class.
        others: Images that are neither, with their classes in turn.
    """

    own: ImageSet
    others: ImageSet


def draw_halves(images: AuditImages, label: int, cells: Cells, seed: int) -> tuple[Half, Half]:
    """Return the discovery half and the confirmation half.

    They take one image of each group, so the tests' pairs are independent, and no copy or patient
    is in both. The draw depends on the images' ids, and not on their order.
    """
    name = images.class_names[label]
    order = np.argsort([derive_seed(seed, name, image) for image in images.ids])
    is_member, is_predicted = images.members[order, label], images.predicted[order, label]
    # What the model wrongly calls this class shows a shortcut best, even if the class lacks it.
    wrong = order[is_predicted & ~is_member][:HALF]
    own = _one_of_each_group(images, [*order[is_member], *wrong], set())
    rest = order[~is_member & ~is_predicted]
    # A patient who has images on both sides serves one of them. The side with fewer gets more.
    shared = np.flatnonzero(np.isin(images.groups[own], images.groups[rest]))
    unshared = len(np.unique(images.groups[rest])) - len(shared)
    lacking = min(2 * HALF - unshared, (len(own) - unshared) // 2)
    own = np.delete(own, shared[: max(lacking, 0)])
    is_wrong = ~images.members[own, label]
    own = np.concatenate([own[~is_wrong][: 2 * HALF - is_wrong.sum()], own[is_wrong]])
    own = own[np.random.default_rng(derive_seed(seed, name)).permutation(len(own))]

    by_class = defaultdict(list)
    for row in _one_of_each_group(images, list(rest), set(images.groups[own])):
        by_class[images.members[row].argmax()].append(row)
    # Two of a class at a time, so that both halves get every class.
    pairs = [[rows[at : at + 2] for at in range(0, len(rows), 2)] for rows in by_class.values()]
    dealt = chain.from_iterable(chain.from_iterable(zip_longest(*pairs, fillvalue=[])))
    others = np.fromiter(dealt, int)[: 2 * HALF]
    discovery, confirmation = (
        Half(ImageSet(images, own[start::2], cells), ImageSet(images, others[start::2], cells))
        for start in (1, 0)
    )
    return discovery, confirmation


def _one_of_each_group(images: AuditImages, rows: list[int], taken: set[int]) -> np.ndarray:
    first: dict[int, int] = {}
    for row in rows:
        if images.groups[row] not in taken:
            first.setdefault(images.groups[row], row)
    return np.fromiter(first.values(), int)
