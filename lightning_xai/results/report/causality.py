"""Accuracy and the masked share at each threshold, as a table.

Tables 4 and 5 of "What is Important? Internal Interpretability of Models Processing Data with
Inherent Structure", side by side.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from lightning_xai.results.report.statistics import ALPHA, Estimate, Sample, estimates
from lightning_xai.results.report.tables import Cell, Column, Row, Table
from lightning_xai.results.report.trained import CURVES

_DESCRIPTION = (
    "Accuracy with the embeddings of some patches zeroed, and the share of patches that those are: "
    "the unimportant ones (a < t), and then the important ones (a ≥ t)."
)


def causality_table(title: str, method: Row, seeds: Sequence[pd.DataFrame], images: int) -> Table:
    """Return a row for each threshold.

    Args:
        title: The table's.
        method: Its row in the table of scores.
        seeds: Each run's curves, indexed by threshold.
        images: How many images each was tested on.
    """
    columns = [Column(name, name) for name in CURVES]
    rows = []
    cells: dict[tuple[Row, Column], Cell] = {}
    for threshold, runs in pd.concat(seeds).groupby(level=0):
        row = replace(method, name=f"{method.name}, t={threshold:g}", short_name=f"{threshold:g}")
        rows.append(row)
        cells |= {(row, column): _cell(runs[column.name], images) for column in columns}

    # One seed's accuracy says how many images were right, which is all that resampling needs.
    alone = [
        cell
        for (_, column), cell in cells.items()
        if cell.seeds == 1 and column.name.startswith("accuracy")
    ]
    ids = np.arange(images)
    right = [Sample.of(ids < round(cell.estimate.mean * images), ids) for cell in alone]
    for cell, estimate in zip(alone, estimates(right), strict=True):
        cell.estimate = estimate._replace(mean=cell.estimate.mean)
    return Table(title, _DESCRIPTION, images, rows, columns, cells, heading="Threshold t")


def _cell(shares: pd.Series, images: int) -> Cell:
    """Return the mean of the seeds' shares, with Student's interval cut off at 0 and 1."""
    seeds, mean, spread = len(shares), float(shares.mean()), float(shares.std())
    cell = Cell(Estimate(mean, images=images), seeds, spread)
    if seeds > 1:
        reach = float(special.stdtrit(seeds - 1, 1 - ALPHA / 2)) * spread / math.sqrt(seeds)
        cell.seed_interval = max(mean - reach, 0.0), min(mean + reach, 1.0)
    return cell
