"""The tables of training runs: one for each set of images, with a row for each group of seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.results.lineage import TRAINED_WITH
from lightning_xai.results.report.causality import causality_table
from lightning_xai.results.report.comparison import UNIT, Measurement, compare
from lightning_xai.results.report.grouping import Group, seed_groups
from lightning_xai.results.report.labels import (
    canonical,
    counted,
    differing,
    distinct_names,
    listed,
    spelled,
    without_needless,
)
from lightning_xai.results.report.tables import Column, Row, Table, pooled_caveat
from lightning_xai.results.report.trained import CONTROLS, Trained

# In the order of the columns. Losses of different methods do not compare, so loss is not ranked.
_HIGHER_IS_BETTER = {
    "accuracy": True,
    "faithful": True,
    "agreement": True,
    "deletion": False,
    "insertion": True,
    "insertion_minus_deletion": True,
    "kl": False,
    "kept": False,
    "sparsity": False,
    "segmentation_difference": False,
    "macro_iou": True,
    "reproducibility": False,
}
_VIEW = ("data.image_size", "data.resize", "data.crop_fraction", "trainer.limit_test_batches")
_SPLITS = {"test": "test", "val": "validation"}


@dataclass(frozen=True)
class Study:
    """Training runs that were scored on the same images.

    Attributes:
        table: Their scores.
        groups: The runs of each row that is not a control.
        notes: What was not pooled, and why.
        causality: The threshold curves of each row that has them, as a table.
    """

    table: Table
    groups: dict[Row, Group]
    notes: list[str]
    causality: Sequence[Table] = ()

    def differences(self, row: Row) -> str:
        """Return all of a row's settings that differ among the rows of its method."""
        own = self.groups[row]
        kin = [g.settings for g in self.groups.values() if g.method == own.method]
        return spelled(own.settings, differing(kin))


def group_runs(runs: Sequence[Trained]) -> list[Study]:
    """Return a study for each set of images."""
    by_images = defaultdict(list)
    for run in runs:
        by_images[canonical([_images(run), run.digest])].append(run)
    firsts = [members[0] for members in by_images.values()]
    names = [
        f"Trained on {str(run.settings.get('data.class_path')).rpartition('.')[2]}"
        for run in firsts
    ]
    # An option that only some runs have is newer than the others, and tells nothing.
    data = [{k: v for k, v in run.settings.items() if k.startswith("data.")} for run in firsts]
    data = [{k: v for k, v in own.items() if all(k in other for other in data)} for own in data]
    titles = distinct_names(
        names, [_images(run) | own for run, own in zip(firsts, data, strict=True)]
    )
    apart = " The tables are kept apart because they differ in their images." * (len(firsts) > 1)
    if len({"data.contents" in run.settings for run in firsts}) > 1:
        apart = " Runs that did not record the contents of their images have tables of their own."
    return [
        _study(members, title, apart, runs)
        for members, title in zip(by_images.values(), titles, strict=True)
    ]


def _images(run: Trained) -> dict[str, Any]:
    return {"split": run.split} | {
        name: run.settings.get(name) for name in ("data.class_path", *_VIEW)
    }


def _study(runs: list[Trained], title: str, apart: str, everything: Sequence[Trained]) -> Study:
    groups, notes = seed_groups(runs, everything)
    shown = without_needless([g.settings for g in groups], lambda k: k.startswith(TRAINED_WITH))
    names = distinct_names([group.method for group in groups], shown)
    rows = {
        Row(
            name,
            scope=group.grid,
            precision=group.runs[0].precision,
            caveat=pooled_caveat([run.caveat for run in group.runs]),
        ): group
        for name, group in zip(names, groups, strict=True)
    }
    if len(precisions := sorted({row.precision for row in rows})) > 1:
        notes.append(
            f"{title} compares rows in {listed(precisions)}, so a difference between them may be "
            "one of precision."
        )
    measured: dict[str, dict[Row, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for row, group in rows.items():
        for run in group.runs:
            for metric, measurement in run.measured[None].items():
                measured[metric][row].append(measurement)
        if spread := _reproducibility(group.runs):
            measured["reproducibility"][row].append(spread)
        if len(set(group.stage_seeds)) < len(group.stage_seeds):
            notes.append(
                f"Some seeds of {row.name} share an earlier stage, so its spread and "
                "reproducibility leave out part of that stage's variation."
            )
    controls = _controls(rows)
    for row, measurements in controls.items():
        for metric, measurement in measurements.items():
            measured[metric][row].append(measurement)

    known = [metric for metric in _HIGHER_IS_BETTER if metric in measured]
    columns = [
        Column(name, name, _HIGHER_IS_BETTER.get(name))
        for name in dict.fromkeys([*known, *measured])
    ]
    cells = {
        (row, column): cell
        for column in columns
        for row, cell in compare(column, measured[column.name]).items()
    }
    images, split = max(run.images for run in runs), _SPLITS[runs[0].split]
    scored = counted(images, f"{split} image") if images else f"The {split} split"
    table = Table(title, f"{scored}.{apart}", images, [*rows, *controls], columns, cells)
    causality = [
        causality_table(f"{title}: causality of {row.name}", row, curves, images)
        for row, group in rows.items()
        if (curves := group.curves)
    ]
    return Study(table, rows, notes, causality)


def _controls(rows: Mapping[Row, Group]) -> dict[Row, dict[str, Measurement]]:
    """Return each control once for each grid: it depends on no model and on no seed."""
    found: dict[tuple[str, str], dict[str, Measurement]] = defaultdict(dict)
    for control in CONTROLS:
        for row, group in rows.items():
            for metric, measurement in group.runs[0].measured.get(control, {}).items():
                found[control, row.scope].setdefault(metric, measurement._replace(is_seed=False))
    several = len({grid for _, grid in found}) > 1
    return {
        Row(f"{control}, {grid} grid" if several and grid else control, control, grid): measurements
        for (control, grid), measurements in found.items()
    }


def _reproducibility(runs: Sequence[Trained]) -> Measurement | None:
    """Return what ``metrics.reproducibility`` does, if the runs have such maps."""
    maps = [run.maps for run in runs if run.maps is not None]
    if len(maps) < 2 or any(ids != maps[0][0] or m.shape != maps[0][1].shape for ids, m in maps):
        return None
    values = np.stack([values for _, values in maps])
    if not (values.min() >= 0 and values.max() <= 1):
        return None
    index = pd.MultiIndex.from_product([[""], maps[0][0], [0]], names=UNIT)
    spread = pd.Series(values.std(0, ddof=1).mean((1, 2)), index, dtype=float)
    return Measurement.of(spread)._replace(is_seed=False, across=len(maps))
