"""Grouping training runs by all their settings but the seed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from lightning_xai.results.lineage import lineage
from lightning_xai.results.report.labels import canonical, listed
from lightning_xai.results.report.trained import Trained
from lightning_xai.results.run import Run


@dataclass
class Group:
    """Runs that differ only in their seeds.

    Attributes:
        settings: What they share, under short names.
        runs: One for each seed.
        stage_seeds: The seeds of each run's earlier stages.
    """

    settings: dict[str, Any]
    runs: list[Trained] = field(default_factory=list)
    stage_seeds: list[str] = field(default_factory=list)

    @property
    def method(self) -> str:
        """The class that was trained."""
        return self.runs[0].method

    @property
    def curves(self) -> list[pd.DataFrame]:
        """The threshold curves of each run that has them."""
        return [run.curves for run in self.runs if run.curves is not None]

    @property
    def grid(self) -> str:
        """The size of the maps, which the controls share."""
        maps = self.runs[0].maps
        return "" if maps is None else "{} × {}".format(*maps[1].shape[1:])


def seed_groups(
    runs: list[Trained], everything: Sequence[Trained]
) -> tuple[list[Group], list[str]]:
    """Return the groups, and notes on what was not pooled.

    Args:
        runs: Scored on the same images.
        everything: All the report's runs, among which to look for an earlier stage.
    """
    groups: dict[str, Group] = {}
    seen: dict[tuple[str, str], Trained] = {}
    notes, lost, folders = [], [], [run.folder for run in everything]
    for run in sorted(runs, key=lambda run: run.command != "fit"):
        found = lineage(Run(run.folder), run.command == "fit", folders)
        lost += found.lost
        precision = {"trainer.precision": run.precision}
        settings, seeds = found.settings | precision, found.seeds
        key = canonical(found.decisive | precision)
        unseeded = run.seed is None and run.command == "fit"
        first = run if unseeded else seen.setdefault((key, canonical(seeds)), run)
        if first is not run:
            notes.append(
                f"{run.folder} repeats seed {run.seed} of {first.folder}. A repeat is not a second "
                "seed, so only the first is used."
            )
            continue
        group = groups.setdefault(
            key, Group({k.replace("model.", ""): v for k, v in settings.items()})
        )
        group.runs.append(run)
        group.stage_seeds += [canonical(seeds[1:])] * (len(seeds) > 1)
    if lost:
        notes.append(
            f"The runs that wrote {listed(sorted(set(lost)))} were not found, so the runs that "
            "start from different ones are not pooled. To pool them, add those folders."
        )
    order = list(dict.fromkeys(run.method for run in runs))
    ranked = sorted(
        groups.values(), key=lambda g: (order.index(g.method), patch_size(g.settings) or 0)
    )
    return ranked, notes


def patch_size(settings: Mapping[str, Any]) -> int | None:
    """Return the patch size of a run, or else that of its earlier stage."""
    names = sorted((name for name in settings if name.rpartition(".")[2] == "patch_size"), key=len)
    return next((settings[name] for name in names if isinstance(settings[name], int)), None)
