"""Where attribution falls: its share inside the object, and the verdict on that."""

import math
from collections.abc import Collection, Mapping
from statistics import median
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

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

_FEWEST_IMAGES = 16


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

    level: Literal["measured", "unclear"]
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

        scored = [self.methods[row] for row in self.trusted if row in self.methods]
        self.verdict = self._of_the_object(scored) if scored else None

    def _of_the_object(self, scored: list[LocalisationScore]) -> Verdict:
        grounds = [_share_sentence(scored)]
        if max(one.share.images for one in scored) < _FEWEST_IMAGES:
            headline = "Too few images have masks to say where the attribution falls."
            advice = f"Score at least {_FEWEST_IMAGES} images that have masks."
            return Verdict("unclear", headline, [*grounds, advice])
        above = sum(one.side > 0 for one in scored)
        grounds.append(f"Significantly above that: {above} of {counted(len(scored), 'method')}.")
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
