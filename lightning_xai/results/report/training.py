"""Pooling training runs: a table for each set of images, a row for each group of seeds, charts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.core.errors import counted
from lightning_xai.results.escaping import embedded
from lightning_xai.results.lineage import TRAINED_WITH, lineage
from lightning_xai.results.report.groups import RunGroup
from lightning_xai.results.report.labels import (
    canonical,
    differing,
    distinct_names,
    format_settings,
    listed,
    without_needless,
)
from lightning_xai.results.report.runs import CONTROLS, described
from lightning_xai.results.report.statistics import UNIT, SeedScores, seed_interval
from lightning_xai.results.report.tables import Column, Row, ScoreTable, pooled_caveat
from lightning_xai.results.report.training_runs import TrainingRun, main_score
from lightning_xai.results.report.training_story import (
    SCORE_WORDS,
    conclusion,
    missed_shares,
    priors,
    progress_charts,
)
from lightning_xai.results.report.trends import capital, patch_size, trend_charts
from lightning_xai.results.run import Run
from lightning_xai.viz.charts import Chart, Line

# In the order of the columns. Losses of different methods do not compare, so loss is not ranked.
_HIGHER_IS_BETTER = {
    "accuracy": True,
    "auroc": True,
    "average_precision": True,
    "mae": False,
    "rmse": False,
    "r2": True,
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
# The scores of training, which are not among the metrics.
_DESCRIPTIONS = {
    "masked_share": "The share of patches that PA blanks.",
    "cut": "The value above which DiffMask keeps a patch. It was chosen on validation.",
    "agreement": "The share of the predictions that stay the same under DiffMask’s mask.",
    "kept": "The share of patches that DiffMask keeps.",
    "kl": "How far DiffMask’s mask moves the probabilities, as a KL divergence.",
    "auroc": "The area under the ROC curve, averaged over the labels. Chance is 0.5.",
    "average_precision": "The area under the precision-recall curve, averaged over the labels.",
    "mae": "The mean absolute error, in the labels' units.",
    "rmse": "The root of the mean squared error, in the labels' units.",
    "r2": "The share of the labels' variance that is predicted. Predicting their mean gives 0.",
}
_CAUSALITY = (
    "{} with the embeddings of some patches zeroed, and the share of patches that those are: "
    "the unimportant ones (a < t), and then the important ones (a ≥ t)."
)


@dataclass
class SeedGroup:
    """Runs that differ only in their seeds.

    Attributes:
        method: The class that was trained.
        settings: What they share, under short names.
        runs: One for each seed.
        stage_seeds: The seeds of each run's earlier stages.
    """

    method: str
    settings: dict[str, Any]
    runs: list[TrainingRun] = field(default_factory=list)
    stage_seeds: list[str] = field(default_factory=list)


class TrainingGroup(RunGroup):
    """Training runs that were scored on the same images.

    Attributes:
        seeds: The runs of each row that is not a control.
        score: What sums up their predictions, in words: accuracy, AUROC or R².
        trends: Charts of the scores as one setting varies.
        priors: What the rows were told beyond the labels.
        progress: Charts of the validation scores over the training.
    """

    kind = "training"

    def __init__(
        self, runs: list[TrainingRun], title: str, apart: str, everything: Sequence[TrainingRun]
    ) -> None:
        groups, self.notes = _seed_groups(runs, everything)
        self.runs = [run for group in groups for run in group.runs]
        shown = without_needless([g.settings for g in groups], lambda k: k.startswith(TRAINED_WITH))
        self.seeds: dict[Row, SeedGroup] = {}
        measured: dict[str, dict[Row, list[SeedScores]]] = defaultdict(lambda: defaultdict(list))
        names = distinct_names([group.method for group in groups], shown)
        for name, group in zip(names, groups, strict=True):
            caveat = pooled_caveat([run.caveat for run in group.runs])
            first = group.runs[0]
            grid = "" if first.maps is None else "{} × {}".format(*first.maps[1].shape[1:])
            row = Row(name, scope=grid, precision=first.precision, caveat=caveat)
            self.seeds[row] = group
        if len(precisions := sorted({row.precision for row in self.seeds})) > 1:
            self.notes.append(
                f"{title} compares rows in {listed(precisions)}, so a difference between them may "
                "be one of precision."
            )
        for row, group in self.seeds.items():
            for run in group.runs:
                for metric, scores in run.measured[None].items():
                    measured[metric][row].append(scores)
            if spread := _reproducibility(group.runs):
                measured["reproducibility"][row].append(spread)
            if len(set(group.stage_seeds)) < len(group.stage_seeds):
                self.notes.append(
                    f"Some seeds of {row.name} share an earlier stage, so its spread and "
                    "reproducibility miss part of that stage's variation."
                )
        controls = _controls(self.seeds)
        for row, own in controls.items():
            for metric, scores in own.items():
                measured[metric][row].append(scores)

        known = [metric for metric in _HIGHER_IS_BETTER if metric in measured]
        columns = {_column(name): measured[name] for name in [*known, *measured]}
        images, split = max(run.images for run in runs), _SPLITS[runs[0].split]
        scored = counted(images, f"{split} image") if images else f"The {split} split"
        rows = [*self.seeds, *controls]
        self.table = ScoreTable(title, f"{scored}.{apart}", images, rows, columns)
        methods = {row: (group.method, group.settings) for row, group in self.seeds.items()}
        main = main_score(measured)
        self.score = SCORE_WORDS[main]
        self.conclusion = conclusion(self.table, self.runs[0], main)
        told = {row: group.settings | group.runs[0].priors for row, group in self.seeds.items()}
        of_rows = {row: group.runs for row, group in self.seeds.items()}
        self.priors = [*priors(told), *missed_shares(of_rows, told)]
        self.progress = [*progress_charts(of_rows)]
        self.trends = [*trend_charts(self.table, methods)]
        stored = {
            row: curves
            for row, group in self.seeds.items()
            if (curves := [run.curves for run in group.runs if run.curves is not None])
        }
        self.derived = [_causality(self.table, row, own, main) for row, own in stored.items()]
        self.charts = [*_threshold_charts(main, stored)] if stored else []

    def sheets(self) -> Iterator[tuple[Row, str, str | None]]:
        """Yield each row's pictures: of its first seed over time, and of all its seeds."""
        for row, group in self.seeds.items():
            if found := [run.previews for run in group.runs if run.previews]:
                seeds = found[0].across_seeds(found[1:]) if len(found) == len(group.runs) else None
                yield (
                    row,
                    embedded(found[0].over_time()),
                    None if seeds is None else embedded(seeds),
                )

    def differences(self, row: Row) -> str:
        """Return all of a row's settings that differ among the rows of its method."""
        own = self.seeds[row]
        kin = [g.settings for g in self.seeds.values() if g.method == own.method]
        return format_settings(own.settings, differing(kin))


def _threshold_charts(main: str, stored: Mapping[Row, list[pd.DataFrame]]) -> Iterator[Chart]:
    texts = {
        f"{main}_without_unimportant": ("Without unimportant patches (a < t)", SCORE_WORDS[main]),
        f"{main}_without_important": ("Without important patches (a ≥ t)", SCORE_WORDS[main]),
        "masked_unimportant": ("Unimportant patches", "share of patches with a < t"),
    }
    for name, (title, ylabel) in texts.items():
        lines = []
        for style, (row, curves) in enumerate(stored.items()):
            if name in curves[0]:
                curve = pd.concat(curves)[name].groupby(level=0).agg(["mean", "std"])
                lines.append(
                    Line(row.caption, curve.index, curve["mean"], style, spread=curve["std"])
                )
        if lines:
            yield Chart(title, "", lines, ("threshold t", ylabel), shares=not name.startswith("r2"))


def _causality(
    scores: ScoreTable, method: Row, curves: list[pd.DataFrame], main: str
) -> ScoreTable:
    """Return the threshold curves of a method's seeds as a table, with a row for each threshold.

    It sets Tables 4 and 5 of "What is Important? Internal Interpretability of Models Processing
    Data with Inherent Structure" side by side.
    """
    images, rows = scores.images, []
    measured: dict[Column, dict[Row, list[SeedScores]]] = defaultdict(dict)
    for t, seeds in pd.concat(curves).groupby(level=0):
        rows.append(replace(method, name=f"{method.name}, t={t:g}", short_name=f"{t:g}"))
        for name in seeds:
            own = measured[Column(name, name)][rows[-1]] = [*map(SeedScores, seeds[name])]
            if len(own) == 1 and name.startswith("accuracy") and images:
                # An accuracy says how many images were right, which is all that resampling needs.
                right = np.arange(images) < round(own[0].mean * images)
                own[0] = own[0]._replace(scores=pd.Series(right, dtype=float).rename_axis("id"))
    title = f"{scores.title}: causality of {method.name}"
    description = _CAUSALITY.format(capital(SCORE_WORDS[main]))
    table = ScoreTable(title, description, images, rows, measured, False, "Threshold t")
    for cell in table.cells.values():
        cell.estimate = cell.estimate._replace(images=images)
        if cell.seeds > 1:
            cell.seed_interval = seed_interval(cell.estimate.mean, cell.spread, cell.seeds)
    return table


def group_trainings(runs: Sequence[TrainingRun]) -> list[TrainingGroup]:
    """Return a group for each set of images."""
    by_images = defaultdict(list)
    for run in runs:
        by_images[canonical([_images(run), run.data_hash])].append(run)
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
    apart = " The tables are kept apart because they differ in their images." if firsts[1:] else ""
    if len({"data.contents" in run.settings for run in firsts}) > 1:
        apart = " Runs that did not record the contents of their images have tables of their own."
    return [
        TrainingGroup(members, title, apart, runs)
        for members, title in zip(by_images.values(), titles, strict=True)
    ]


def _images(run: TrainingRun) -> dict[str, Any]:
    return {"split": run.split} | {
        name: run.settings.get(name) for name in ("data.class_path", *_VIEW)
    }


def _column(name: str) -> Column:
    # A regression's score of one quantity is named as in mae_age.
    kind = first if (first := name.partition("_")[0]) in ("mae", "rmse", "r2") else name
    description = _DESCRIPTIONS.get(kind) or described({"class": name})["description"]
    return Column(name, name, _HIGHER_IS_BETTER.get(kind), description=description)


def _seed_groups(
    runs: list[TrainingRun], everything: Sequence[TrainingRun]
) -> tuple[list[SeedGroup], list[str]]:
    """Return the groups, and notes on what was not pooled.

    Args:
        runs: Scored on the same images.
        everything: All the report's runs, among which to look for an earlier stage.
    """
    groups: dict[str, SeedGroup] = {}
    seen: dict[tuple[str, str], TrainingRun] = {}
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
        short = {name.replace("model.", ""): value for name, value in settings.items()}
        group = groups.setdefault(key, SeedGroup(run.method, short))
        group.runs.append(run)
        if len(seeds) > 1:
            group.stage_seeds.append(canonical(seeds[1:]))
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


def _controls(rows: Mapping[Row, SeedGroup]) -> dict[Row, dict[str, SeedScores]]:
    """Return each control once for each grid: it depends on no model and on no seed."""
    found: dict[tuple[str, str], dict[str, SeedScores]] = defaultdict(dict)
    for control in CONTROLS:
        for row, group in rows.items():
            for metric, scores in group.runs[0].measured.get(control, {}).items():
                found[control, row.scope].setdefault(metric, scores._replace(seeds=0))
    several = len({grid for _, grid in found}) > 1
    return {
        Row(f"{control}, {grid} grid" if several and grid else control, control, grid): own
        for (control, grid), own in found.items()
    }


def _reproducibility(runs: Sequence[TrainingRun]) -> SeedScores | None:
    """Return what ``metrics.reproducibility`` does, if the runs have such maps."""
    maps = [run.maps for run in runs if run.maps is not None]
    if len(maps) < 2 or any(ids != maps[0][0] or m.shape != maps[0][1].shape for ids, m in maps):
        return None
    values = np.stack([values for _, values in maps])
    if not (values.min() >= 0 and values.max() <= 1):
        return None
    index = pd.MultiIndex.from_product([[""], maps[0][0], [0]], names=UNIT)
    spread = pd.Series(values.std(0, ddof=1).mean((1, 2)), index, dtype=float)
    return SeedScores.of(spread, len(maps))
