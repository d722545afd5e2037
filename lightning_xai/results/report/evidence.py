"""How much attribution lies inside the object, against chance: by method and by class."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from lightning_xai.results.report.comparison import UNIT, image_sample, over_seeds
from lightning_xai.results.report.hotspots import Hotspot, find_hotspot
from lightning_xai.results.report.pooling import Pool
from lightning_xai.results.report.statistics import ALPHA, Estimate, estimates, holm, p_value
from lightning_xai.results.report.tables import Row

# The mean of fewer maps has peaks by accident.
FEWEST_IMAGES = 16
_HEADLINE = "RegionAttribution"


@dataclass(frozen=True)
class Inside:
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
    def above_chance(self) -> bool:
        """Whether the share is shown to exceed chance."""
        return self.p < ALPHA and self.share.mean > self.chance

    @property
    def below_chance(self) -> bool:
        """Whether it is shown to fall short of chance."""
        return self.p < ALPHA and self.share.mean < self.chance


@dataclass(frozen=True)
class Evidence:
    """Where a classifier's attribution lies.

    Attributes:
        images: How many were explained.
        witnesses: The methods that the verdict and the classes rest on.
        methods: Each row that was scored against masks.
        classes: The witnesses' mean for each class, furthest below chance first.
        by_class: Each method's mean, with classes as rows.
        mean_maps: Of each method, over images and seeds.
        mean_mask: All zero without masks.
        hotspots: Of the methods that have one.
    """

    images: int
    witnesses: list[Row]
    methods: dict[Row, Inside]
    classes: list[Inside]
    by_class: pd.DataFrame
    mean_maps: dict[Row, np.ndarray]
    mean_mask: np.ndarray
    hotspots: dict[Row, Hotspot]

    @property
    def agreeing(self) -> list[Row]:
        """The most witnesses whose hotspots overlap one of theirs, the strongest first."""
        spots = {row: self.hotspots[row] for row in self.witnesses if row in self.hotspots}
        rows = sorted(spots, key=lambda row: -spots[row].share)
        groups = ([row for row in rows if spots[row].overlaps(spot)] for spot in spots.values())
        return max(groups, key=len, default=[])


def weigh_evidence(pool: Pool) -> Evidence:
    """Compare every method's maps with the masks."""
    targets = pd.concat([run.targets for run in pool.runs]).groupby(level=UNIT).first()
    shares = _shares(pool, targets)
    chance = targets["chance"]
    samples = {row: image_sample(shares[row] - chance[shares[row].index]) for row in shares}
    corrected = holm([math.nan if row.control else p_value(samples[row]) for row in shares])
    means = estimates([image_sample(values) for values in shares.values()])
    methods = {
        row: Inside(row.name, mean, mean.mean - samples[row].mean, p)
        for row, mean, p in zip(shares, means, corrected, strict=True)
    }

    mean_mask = np.nan_to_num(pool.runs[0].examples.mean_mask)
    mean_maps = {}
    for row in pool.table.rows:
        seeds = [run.examples.mean_maps.get(name) for run, name in pool.explained(row)]
        whole = [m for m in seeds if m is not None and m.shape == mean_mask.shape and m.sum() > 0]
        if whole and not row.control:
            mean_maps[row] = np.mean(whole, axis=0)
    images = len(targets.index.unique("id"))
    spots = {row: find_hotspot(mean_map, mean_mask) for row, mean_map in mean_maps.items()}
    hotspots = {row: spot for row, spot in spots.items() if spot and images >= FEWEST_IMAGES}

    # A map that is the same for every class may show what is salient, and not what decides.
    trusted = [row for row in mean_maps if not row.caveat]
    witnesses = [row for row in trusted if pool.specs[row].class_specific] or trusted
    by_class, classes = _classes(shares, targets, witnesses)
    return Evidence(images, witnesses, methods, classes, by_class, mean_maps, mean_mask, hotspots)


def _shares(pool: Pool, targets: pd.DataFrame) -> dict[Row, pd.Series]:
    """Return each row's region attribution, where the object's size is known."""
    columns = [column for column in pool.table.columns if column.kind == _HEADLINE]
    shares = {}
    for row in pool.table.rows:
        if columns and (sources := pool.sources.get((row, columns[0]))):
            values = over_seeds([source.measurement for source in sources])
            values = values[targets["chance"].reindex(values.index).notna()]
            if len(values):
                shares[row] = values
    return shares


def _classes(
    shares: dict[Row, pd.Series], targets: pd.DataFrame, witnesses: list[Row]
) -> tuple[pd.DataFrame, list[Inside]]:
    names = [row.caption for row in witnesses if row in shares]
    if not names:
        return pd.DataFrame(), []
    methods = {row.caption: values for row, values in shares.items() if not row.control}
    frame = pd.concat(methods, axis=1, sort=False)
    share = frame[names].mean(axis=1).dropna()
    known = targets.loc[share.index].assign(share=share)
    groups = dict(list(known.groupby("label_name")))
    means = estimates([image_sample(group["share"]) for group in groups.values()])
    classes = [
        Inside(name, mean, float(group["chance"].mean()))
        for (name, group), mean in zip(groups.items(), means, strict=True)
    ]
    classes.sort(key=lambda one: one.share.mean - one.chance)
    return frame.loc[share.index].groupby(known["label_name"]).mean(), classes
