"""A quick trial of each class, which says where a whole study is worth its cost.

A model seldom errs on a class that has a shortcut, so mistakes alone would pass that class over.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.shortcuts.cells import Cells
from lightning_xai.auditing.shortcuts.cues import CUES
from lightning_xai.auditing.shortcuts.interventions import FEWEST_PAIRS, Picked
from lightning_xai.auditing.shortcuts.marks import relevant_spots
from lightning_xai.auditing.shortcuts.matching import seed_templates
from lightning_xai.auditing.shortcuts.pixels import blur, corners, paste
from lightning_xai.auditing.shortcuts.sampling import HALF, ImageSet
from lightning_xai.core import Classifier, derive_seed

_PAIRS = 12
# Of the image's side.
_PATCH = 0.35
# About the most that classes without a shortcut reach in each sign.
_CARRIED, _RECURRENCE, _DEVIATIONS = 0.55, 1.2, 3.0


class Screen:
    """Looks for three signs of a shortcut in a dozen images of a class.

    One patch, or the corners, carry much of the class's score into other images. The most relevant
    spots hold detail that recurs. Or the whole pictures differ from others in a cue.

    Args:
        model: As ``frozen_eval`` yields it, inside a ``ModelRunner``.
        images: All that are audited.
        seed: Draws the images.
    """

    def __init__(self, model: Classifier, images: AuditImages, seed: int) -> None:
        self._images, self._cells = images, Cells.of(model, images.transform.size)
        self._order = np.argsort([derive_seed(seed, "screen", image) for image in images.ids])
        self._pool = ImageSet(images, self._order[:HALF], self._cells)

    def score(self, label: int) -> float:
        """Return the strongest sign. It passes 1 in few classes that have no shortcut."""
        return max(self.signs(label), default=0.0)

    def signs(self, label: int) -> list[float]:
        """Return each sign, or none if the model gives too few images this class, or another."""
        images, cells, pool = self._images, self._cells, self._pool
        is_other = ~(images.members[pool.rows, label] | images.predicted[pool.rows, label])
        rows = self._order[images.predicted[self._order, label]]
        if (count := min(len(rows), int(is_other.sum()), _PAIRS)) < FEWEST_PAIRS:
            return []
        hosts = Picked(pool, torch.from_numpy(np.flatnonzero(is_other))).first(count)
        donors = ImageSet(images, rows[:count], cells)
        margin = partial(images.decisions.margin, label=label)
        relevance = cells.relevance(donors.images, margin, pool.features.mean((0, 2, 3)))[1]

        regions = _best_squares(relevance, cells.size), corners(cells.size).expand(count, -1, -1)
        changed = [paste(hosts.images, donors.images, masks) for masks in regions]
        margins = margin(cells.logits(torch.cat([donors.images, *changed]))).view(3, -1)
        rises = (margins - margin(pool.logits[hosts.places])).mean(1)
        carried = float(rises[1:].max() / rises[0].clamp(min=1e-6))

        spots = relevant_spots(relevance, cells, donors.detail.side)
        seed = seed_templates(donors.detail, pool.detail.of_some(hosts.places), spots, 1)[0]

        gaps = []
        for cue in (cue for cue in CUES if cue.fits(donors)):
            own, others = cue.measure(Picked.all(donors)), cue.measure(hosts)
            gap = (own.median(0).values - others.median(0).values) / (others.std(0) + 0.01)
            gaps.append(float(gap.norm()))
        return [carried / _CARRIED, seed.excess / _RECURRENCE, max(gaps) / _DEVIATIONS]


def _best_squares(relevance: Tensor, size: int) -> Tensor:
    """Return (B, H, W) masks of a square around the most relevant cells."""
    masks, side = torch.zeros(len(relevance), size, size, dtype=torch.bool), round(_PATCH * size)
    rows, columns = relevance.shape[1:]
    for mask, peak in zip(masks, blur(relevance, 0.7).flatten(1).argmax(1).tolist(), strict=True):
        centre = (np.array(divmod(peak, columns)) + 0.5) * size / (rows, columns)
        top, left = np.rint(centre - side / 2).clip(0, size - side).astype(int)
        mask[top : top + side, left : left + side] = True
    return masks
