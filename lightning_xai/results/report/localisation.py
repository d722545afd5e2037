"""Where attribution falls: inside the object or at a fixed place, and the verdict on that."""

import math
from collections.abc import Collection, Mapping
from statistics import median
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from lightning_xai.core.errors import counted
from lightning_xai.results.report.statistics import (
    ALPHA,
    Estimate,
    ImageTotals,
    estimates,
    holm,
    p_value,
)
from lightning_xai.results.report.tables import Row

# The mean of fewer maps has peaks by accident.
_FEWEST_IMAGES = 16
# A square counts if it holds this many times its share of the area, and this much more than it.
_LEAST_RATIO = 3.0
_LEAST_EXCESS = 0.10
_SIDES = (2, 3, 4)
_ROWS, _COLUMNS = ("top", "", "bottom"), ("left", "", "right")


class Hotspot(NamedTuple):
    """A square of cells in a mean map.

    Attributes:
        box: Its top row, left column and side.
        share: Of all positive attribution.
        area: Its share of the image.
        place: Where it is, in words.
    """

    box: tuple[int, int, int]
    share: float
    area: float
    place: str

    def overlaps(self, other: "Hotspot") -> bool:
        """Return whether the two squares have a cell in common."""
        *ours, side = self.box
        *theirs, other_side = other.box
        return all(-side < a - b < other_side for a, b in zip(ours, theirs, strict=True))


def find_hotspot(mean_map: np.ndarray, mean_mask: np.ndarray) -> Hotspot | None:
    """Return the square whose attribution most exceeds its area, if by enough to matter.

    Only cells where the object is rarer than on average count, so attribution that gathers on
    part of the object is no hotspot. Without masks, that is taken to be away from the middle.

    Example:
        >>> mean_map = np.ones((16, 16))
        >>> mean_map[:2, :2] = 100
        >>> find_hotspot(mean_map, np.zeros((16, 16))).place
        'the top left corner'
    """
    if not mean_map.sum() > 0:
        return None
    height, width = mean_map.shape
    if not mean_mask.any():
        mean_mask = np.outer(np.hanning(height), np.hanning(width))
    off_object = mean_map / mean_map.sum() * (mean_mask < mean_mask.mean() * (1 - 1e-6))
    found = []
    for side in (side for side in _SIDES if side < min(height, width)):
        area = side**2 / mean_map.size
        shares = sliding_window_view(off_object, (side, side)).sum((2, 3))
        top, left = map(int, np.unravel_index(shares.argmax(), shares.shape))
        share = float(shares[top, left])
        if share >= max(_LEAST_RATIO * area, area + _LEAST_EXCESS):
            place = _place((top + side / 2) / height, (left + side / 2) / width)
            found.append(Hotspot((top, left, side), share, area, place))
    return max(found, key=lambda spot: spot.share - _LEAST_RATIO * spot.area, default=None)


def _place(down: float, across: float) -> str:
    row, column = _ROWS[int(3 * down)], _COLUMNS[int(3 * across)]
    if row and column:
        return f"the {row} {column} corner"
    return f"the {row or column} of the image" if row or column else "the middle of the image"


class LocalisationScore(NamedTuple):
    """The share of attribution inside the object, for one method or one class.

    Attributes:
        name: The method's or the class's.
        share: Its mean, with an interval.
        chance: The object's share of the same images.
        p: Of the paired test against chance, corrected; NaN if there was none.
    """

    name: str
    share: Estimate
    chance: float
    p: float = math.nan

    @property
    def side(self) -> int:
        """1 if the share is significantly above chance, −1 if significantly below, and else 0."""
        return int(np.sign(self.share.mean - self.chance)) if self.p < ALPHA else 0


class Verdict(NamedTuple):
    """A sentence, how much it should worry the reader, and the figures behind it.

    No level clears a model: ``measured`` only says that these heatmaps raise no doubt.
    """

    level: Literal["measured", "unclear", "alert"]
    headline: str
    grounds: list[str]


class Localisation:
    """Where a classifier's attribution falls.

    Args:
        shares: Each row's share of attribution inside the object, for each target.
        targets: The ``chance`` and the ``label_name`` of each target.
        mean_maps: Of each method, over images and seeds.
        mean_mask: On the grid of those maps. It is all zero without masks.
        class_specific: The rows whose maps depend on the class.

    Attributes:
        trusted: The methods that the verdict and the classes rest on.
        methods: The score of each row that was compared with masks.
        classes: The mean of the trusted methods for each class, furthest below chance first.
        by_class: Each method's mean, with classes as rows.
        hotspots: Of the methods that have one.
        agreeing: The largest set of the trusted methods' hotspots that overlap, strongest first.
        verdict: What most of the methods show, or ``None`` if they can show nothing.
    """

    def __init__(
        self,
        shares: Mapping[Row, pd.Series],
        targets: pd.DataFrame,
        mean_maps: dict[Row, np.ndarray],
        mean_mask: np.ndarray,
        class_specific: Collection[Row],
    ) -> None:
        self.mean_maps, self.mean_mask = mean_maps, mean_mask
        # A map that is the same for every class may show what is salient, and not what decides.
        sound = [row for row in mean_maps if not row.caveat]
        self.trusted = [row for row in sound if row in class_specific] or sound

        chance = targets["chance"]
        shares = {row: one[chance.reindex(one.index).notna()] for row, one in shares.items()}
        shares = {row: one for row, one in shares.items() if len(one)}
        self.methods = _against_chance(shares, chance)
        self.by_class, self.classes = _classes(shares, targets, self.trusted)

        enough = len(targets.index.unique("id")) >= _FEWEST_IMAGES
        found = {row: find_hotspot(mean_map, mean_mask) for row, mean_map in mean_maps.items()}
        self.hotspots = {row: spot for row, spot in found.items() if spot and enough}
        spots = [self.hotspots[row] for row in self.trusted if row in self.hotspots]
        ranked = sorted(spots, key=lambda spot: -spot.share)
        groups = ([other for other in ranked if other.overlaps(spot)] for spot in spots)
        self.agreeing = max(groups, key=len, default=[])

        scored = [self.methods[row] for row in self.trusted if row in self.methods]
        self.verdict = self._of_the_object(scored) if scored else None
        if self.agreeing and 2 * len(self.agreeing) >= len(self.trusted):
            self.verdict = self._of_a_hotspot(scored)

    def _of_a_hotspot(self, scored: list[LocalisationScore]) -> Verdict:
        headline = f"The attribution gathers in {self.agreeing[0].place}"
        if not self.mean_mask.any():
            advice = "The data has no masks: check in the examples whether the object is there."
            return Verdict("unclear", f"{headline}.", [self._hotspot_sentence(), advice])
        advice = "Look there for a mark, a logo or a border that gives the class away."
        grounds = [self._hotspot_sentence(), advice, *([_share_sentence(scored)] if scored else [])]
        return Verdict("alert", f"{headline}, away from the object.", grounds)

    def _of_the_object(self, scored: list[LocalisationScore]) -> Verdict:
        grounds = [_share_sentence(scored)]
        if max(one.share.images for one in scored) < _FEWEST_IMAGES:
            headline = "Too few images have masks to say where the attribution falls."
            advice = f"Score at least {_FEWEST_IMAGES} images that have masks."
            return Verdict("unclear", headline, [*grounds, advice])
        above = sum(one.side > 0 for one in scored)
        grounds.append(f"Significantly above that: {above} of {counted(len(scored), 'method')}.")
        grounds.append(self._hotspot_sentence())
        if 2 * above <= len(scored):
            headline = "The attribution does not significantly favour the object."
            return Verdict("unclear", headline, grounds)
        share = median(one.share.mean for one in scored)
        for row, centre in self.methods.items():
            if row.control == "centre" and (inside := centre.share.mean) >= share:
                headline = "The attribution favours the object no more than a centred blob does."
                blob = f"A centred blob that ignores the image puts {inside:.0%} inside."
                return Verdict("unclear", headline, [*grounds, blob])
        if share < 0.5:
            headline = "The attribution favours the object, but most of it falls outside."
        else:
            headline = "Most of the attribution falls on the object."
        return Verdict("measured", f"{headline} That does not rule out a shortcut.", grounds)

    def _hotspot_sentence(self) -> str:
        if not self.agreeing:
            return "No fixed place off the object stands out in the mean maps."
        spot, at_most = self.agreeing[0], "up to " if len(self.agreeing) > 1 else ""
        return (
            f"For {len(self.agreeing)} of {counted(len(self.trusted), 'method')}, {spot.place} "
            f"stands out: {at_most}{spot.share:.0%} of the attribution falls on {spot.area:.1%} of "
            "the image."
        )


def _against_chance(
    shares: Mapping[Row, pd.Series], chance: pd.Series
) -> dict[Row, LocalisationScore]:
    gaps = {row: ImageTotals.of_scores(one - chance[one.index]) for row, one in shares.items()}
    corrected = holm([math.nan if row.control else p_value(gaps[row]) for row in shares])
    means = estimates([ImageTotals.of_scores(values) for values in shares.values()])
    return {
        row: LocalisationScore(row.name, mean, mean.mean - gaps[row].mean, p)
        for row, mean, p in zip(shares, means, corrected, strict=True)
    }


def _classes(
    shares: Mapping[Row, pd.Series], targets: pd.DataFrame, trusted: list[Row]
) -> tuple[pd.DataFrame, list[LocalisationScore]]:
    names = [row.caption for row in trusted if row in shares]
    if not names:
        return pd.DataFrame(), []
    methods = {row.caption: values for row, values in shares.items() if not row.control}
    frame = pd.concat(methods, axis=1, sort=False)
    share = frame[names].mean(axis=1).dropna()
    known = targets.loc[share.index].assign(share=share)
    groups = dict(list(known.groupby("label_name")))
    means = estimates([ImageTotals.of_scores(group["share"]) for group in groups.values()])
    classes = [
        LocalisationScore(name, mean, float(group["chance"].mean()))
        for (name, group), mean in zip(groups.items(), means, strict=True)
    ]
    classes.sort(key=lambda one: one.share.mean - one.chance)
    return frame.loc[share.index].groupby(known["label_name"]).mean(), classes


def _share_sentence(scored: list[LocalisationScore]) -> str:
    share = median(inside.share.mean for inside in scored)
    chance = median(inside.chance for inside in scored)
    return (
        f"{'The median method' if len(scored) > 1 else scored[0].name} puts {share:.0%} of its "
        f"positive attribution inside the object. A uniform map would put {chance:.0%} there."
    )
