"""Pooling evaluations: which scores share a table, a row, a column and a cell."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_xai.core.errors import counted
from lightning_xai.results.report.groups import RunGroup
from lightning_xai.results.report.labels import (
    canonical,
    differing,
    distinct_names,
    flattened,
    listed,
    without_needless,
)
from lightning_xai.results.report.localisation import Localisation
from lightning_xai.results.report.mistakes import judged_classifiers, mean_accuracy, verdict_on
from lightning_xai.results.report.reliability import Reliability, conclusion, cost_charts
from lightning_xai.results.report.runs import EvaluationRun, ProtocolEntry
from lightning_xai.results.report.statistics import UNIT, SeedScores, over_seeds
from lightning_xai.results.report.tables import TIME, Column, Row, ScoreTable, pooled_caveat
from lightning_xai.viz.charts import Chart, Line

_MUST_AGREE = {
    "data_hash": "images",
    "targets": "explained classes",
    "classifier_hash": "classifier",
}
_TARGETS = {
    "multiclass": {
        "predicted": "the predicted class",
        "label": "the true class",
        "objects": "the class of each object",
    },
    "multilabel": {
        "predicted": "each predicted label, or else the likeliest",
        "label": "each true label",
    },
    "regression": dict.fromkeys(("predicted", "label"), "each predicted value"),
}
_AREA = {True: "A higher curve is better.", False: "A lower curve is better.", None: ""}
_GAINS = (
    "Each refined method minus its base, on the images that both scored. The intervals are not "
    "corrected for the number of rows."
)
_HASHES = ("classifier_hash", "data_hash")
# Two runs of one seed may differ by this share of a score through rounding on other hardware.
_ROUNDING = 0.01


class _PoolingKey(NamedTuple):
    """What scores must have in common to share a row or a column.

    Attributes:
        recorded: All that is recorded of the explainer or the metric, but its seeds.
        repeat: How often its run named the same thing before.
        precision: A metric's.
        hardware: Where a time was measured.
        speed: By which path.
    """

    recorded: str
    repeat: int
    precision: str = ""
    hardware: str = ""
    speed: str = ""


_Entries = dict[_PoolingKey, ProtocolEntry]


class CellSeed(NamedTuple):
    """One seed of one cell: a run, its own names for the explainer and metric, and the scores."""

    run: EvaluationRun
    explainer: str
    metric: str
    scores: SeedScores


class EvaluationGroup(RunGroup):
    """Evaluations that scored the same images, for the same targets and kind of classifier.

    Attributes:
        explainers: What each row is.
        metrics: What each column is.
        seeds: By column and row, the seeds of each cell.
        reliability: How far its ranking can be believed.
        cost_charts: Each metric against the methods' cost, if that was measured.
        classifiers: A run for each set of weights, if its predictions can be judged.
        accuracy: Their mean, if each image has one right class.
        mistakes: A sentence on how well they predict.
        localisation: Where the attribution falls.
        summary: The mistakes and the verdict on that, in one line.
    """

    kind = "evaluation"
    runs: list[EvaluationRun]

    def __init__(self, runs: list[EvaluationRun], title: str, apart: str) -> None:
        self.runs = runs
        rows = self._pool()
        measured = {
            column: {row: [one.scores for one in own] for row, own in cells.items()}
            for column, cells in self.seeds.items()
        }
        images, split, rule = (runs[0].settings[name] for name in ("images", "split", "targets"))
        explained = _TARGETS.get(runs[0].task, {}).get(rule, rule)
        about = f"{counted(images, f'{split} image')}, explained for {explained}."
        self.table = ScoreTable(title, about + apart, images, rows, measured)
        self.reliability = Reliability(self.table, measured)
        self.conclusion, self.cost_charts = conclusion(self.table), cost_charts(self.table)
        self.derived, self.charts = self._gains(), [*self._charts()]
        self.classifiers = judged_classifiers(runs)
        self.accuracy, self.mistakes = mean_accuracy(self.classifiers), verdict_on(self.classifiers)
        self.localisation = self._localise()
        verdict = self.localisation.verdict
        self.summary = f"{self.mistakes} {verdict.headline if verdict else ''}".strip()

    def _pool(self) -> list[Row]:
        """Sort every run's scores into cells, and return the rows with the controls last."""
        explainers: _Entries = {}
        metrics: _Entries = {}
        found: dict[tuple[_PoolingKey, _PoolingKey], dict[str, CellSeed]] = defaultdict(dict)
        caveats: dict[_PoolingKey, dict[str, str | None]] = defaultdict(dict)
        repeats: list[tuple[CellSeed, CellSeed]] = []
        for run in self.runs:
            keyed_metrics = _keyed_metrics(run)
            for row_key, explainer in _keyed(run.explainers.values()).items():
                explainers.setdefault(row_key, explainer)
                known, seed = caveats[row_key], _seed(run, explainer)
                if known.get(seed) is None or explainer.caveat:
                    known[seed] = explainer.caveat
                for column_key, metric in keyed_metrics.items():
                    metrics.setdefault(column_key, metric)
                    names = explainer.name, metric.name
                    own = CellSeed(run, *names, SeedScores.of(run.scores[names]))
                    seeds = found[row_key, column_key]
                    if (first := seeds.setdefault(_seed(run, explainer, metric), own)) is not own:
                        repeats.append((own, first))

        rows, columns = {}, {}
        for key, label, entry in _labelled(explainers):
            caveat = pooled_caveat([text or "" for text in caveats[key].values()])
            control = entry.name if entry.control else None
            rows[key] = Row(label, control, caveat=caveat, kinds=_kinds(entry, "explainer"))
        for key, label, entry in _labelled(metrics):
            direction = entry.higher_is_better
            details = key.precision, entry.description, *_kinds(entry, "metric")[1:2]
            columns[key] = Column(label, entry.kind, direction, *details)
        self.explainers = {row: explainers[key] for key, row in rows.items()}
        self.metrics = {column: metrics[key] for key, column in columns.items()}
        rows = dict(sorted(rows.items(), key=lambda item: item[1].control is not None))
        self.seeds = {
            column: {row: [*found[r, c].values()] for r, row in rows.items() if (r, c) in found}
            for c, column in columns.items()
        }
        self.notes = [*_repeat_notes(repeats)]
        self.notes += [
            f"It is not known whether the training of {row.name} converged: its evaluation does "
            "not record that, and its own run was not found. Put that run beside the evaluation."
            for key, row in rows.items()
            if None in caveats[key].values()
        ]
        return [*rows.values()]

    def _localise(self) -> Localisation:
        targets = pd.concat([run.targets for run in self.runs]).groupby(level=UNIT).first()
        inside = next((c for c in self.table.columns if c.kind == "RegionAttribution"), None)
        seeds = self.seeds[inside] if inside else {}
        shares = {row: over_seeds([one.scores for one in own]) for row, own in seeds.items()}
        mean_mask = np.nan_to_num(self.runs[0].examples.mean_mask)
        mean_maps, grid = {}, mean_mask.shape
        for row in self.table.rows:
            stored = [run.examples.mean_maps.get(name) for run, name in self.explained(row)]
            maps = [m for m in stored if m is not None and m.shape == grid and m.sum() > 0]
            if maps and not row.control:
                mean_maps[row] = np.mean(maps, axis=0)
        specific = [row for row, entry in self.explainers.items() if entry.class_specific]
        return Localisation(shares, targets, mean_maps, mean_mask, specific)

    def explained(self, row: Row) -> list[tuple[EvaluationRun, str]]:
        """Return, for each seed of a row, a run that made its maps and their name there."""
        seeds: dict[str, tuple[EvaluationRun, str]] = {}
        for rows in self.seeds.values():
            for run, name, *_ in rows.get(row, ()):
                seeds.setdefault(_seed(run, run.explainers[name]), (run, name))
        return list(seeds.values())

    def defects(self, row: Row) -> tuple[int, Counter[str]]:
        """Return how many maps a method made over all seeds, and how many have each defect."""
        maps, defects = 0, Counter[str]()
        for run, name in self.explained(row):
            maps += len(run.targets)
            defects.update(run.defects["defect"][run.defects["explainer"] == name])
        return maps, defects

    def unscored(self, row: Row) -> dict[str, int]:
        """Return how many images a method has no score on, for each metric that lacks some."""
        cells = {c.name: self.table.cells.get((row, c)) for c in self.table.columns}
        lacking = {k: self.table.images - cell.estimate.images for k, cell in cells.items() if cell}
        return {name: count for name, count in lacking.items() if count > 0}

    def _charts(self) -> Iterator[Chart]:
        for column, entry in self.metrics.items():
            lines, thinned = [], []
            for style, row in enumerate(self.table.rows):
                seeds = self.seeds[column].get(row, ())
                stored = [one.run.curves.get((one.explainer, one.metric)) for one in seeds]
                if any(curve is not None and curve["value"].notna().any() for curve in stored):
                    points = pd.concat(stored).groupby("point")
                    means, counts = points["value"].mean(), points["count"].sum()
                    lines.append(Line(row.caption, means.index, means, style, bool(row.control)))
                    if lost := (counts.max() - counts).sum():
                        thinned.append(f"{row.name}: {lost / counts.max() / len(counts):.0%}")
            advice = _AREA[column.higher_is_better]
            if thinned:
                advice += f" Points left out, where a map was constant: {', '.join(thinned)}."
            if lines:
                yield Chart(column.heading, advice, lines, entry.curve_axes)

    def _gains(self) -> list[ScoreTable]:
        """Return a table of paired differences, if any run scored a method alone and with VAR."""
        measured: dict[Column, dict[Row, list[SeedScores]]] = defaultdict(dict)
        rows: dict[Row, Row] = {}
        for row, column in itertools.product(self.table.rows, self.table.columns):
            for run, explainer, metric, _ in self.seeds[column].get(row, ()):
                if (base := _base(run, explainer)) is not None:
                    gain = run.scores[explainer, metric] - run.scores[base, metric]
                    own = rows.setdefault(row, Row(f"{row.name} minus {base}", caveat=row.caveat))
                    measured[column].setdefault(own, []).append(SeedScores.of(gain))
        if not rows:
            return []
        title, images = f"{self.table.title}: what VAR changes", self.table.images
        # No row is the best: a large gain may only mean a poor base.
        return [ScoreTable(title, _GAINS, images, [*rows.values()], measured, ranked=False)]


def group_evaluations(runs: Sequence[EvaluationRun]) -> list[EvaluationGroup]:
    """Return a group for each set of images, targets and classifier."""
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.settings[name] for name in _MUST_AGREE)].append(run)
    settings = [group[0].settings for group in groups.values()]
    shortened = [own | {name: own[name][:8] for name in _HASHES} for own in settings]
    titles = distinct_names(
        [f"{_classifier(group)} on {group[0].settings['data']}" for group in groups.values()],
        without_needless(shortened, _HASHES.__contains__),
    )
    reasons = listed([_MUST_AGREE[name] for name in differing(settings) if name in _MUST_AGREE])
    apart = f" The tables are kept apart because they differ in their {reasons}." if reasons else ""
    return [
        EvaluationGroup(own, title, apart)
        for own, title in zip(groups.values(), titles, strict=True)
    ]


def _classifier(runs: list[EvaluationRun]) -> str:
    """Name the classifier. Those of several seeds get the start that their names share."""
    names = list(dict.fromkeys(run.settings["classifier"] for run in runs))
    start = os.path.commonprefix(names)  # noqa: RUF071 (names, not paths)
    return f"{start}*" if len(names) > 1 and start else listed(names)


def _repeat_notes(repeats: Sequence[tuple[CellSeed, CellSeed]]) -> Iterator[str]:
    """Say which runs repeat a seed, and where the two do not agree."""
    names: dict[tuple[EvaluationRun, EvaluationRun], dict[str, None]] = defaultdict(dict)
    gaps: dict[tuple[EvaluationRun, EvaluationRun], dict[str, str]] = defaultdict(dict)
    for again, first in repeats:
        pair, new, old = (again.run, first.run), again.scores.mean, first.scores.mean
        timed = again.run.metrics[again.metric].kind == TIME
        if not timed and abs(new - old) > _ROUNDING * max(abs(new), abs(old), 0.1):
            gap = f"{again.explainer} has {again.metric} {new:.3g} against {old:.3g}"
            gaps[pair].setdefault(again.explainer, gap)
        if again.explainer in gaps[pair] or not again.run.explainers[again.explainer].control:
            names[pair][again.explainer] = None
    for (run, earlier), repeated in names.items():
        note = (
            f"{run.folder} repeats seed {run.seed} of {earlier.folder} for {listed([*repeated])}. "
            "A repeat is not a second seed: where both have a score, the first run's is used."
        )
        if found := gaps[run, earlier]:
            note += (
                f" The two disagree: {listed([*found.values()])}. Something that they do not "
                f"record has changed, so report on {run.folder} by itself too."
            )
        yield note


def _keyed(entries: Iterable[ProtocolEntry]) -> _Entries:
    """Key by all that is recorded. What one run names twice stays apart."""
    keyed: _Entries = {}
    for entry in entries:
        recorded = canonical(_recorded(entry))
        keyed[_PoolingKey(recorded, sum(key.recorded == recorded for key in keyed))] = entry
    return keyed


def _recorded(entry: ProtocolEntry) -> dict[str, Any]:
    """Return what tells an explainer or a metric from others, and not from its other seeds."""
    flat = flattened(entry.settings)
    # A trained method's weights differ between seeds, and its "training" stands for them.
    seeded = {k.removesuffix("training") + "weights" for k in flat if f".{k}".endswith(".training")}
    settings = {k: v for k, v in flat.items() if not (k in seeded or f".{k}".endswith(".seed"))}
    facts = {"signed": entry.signed, "higher_is_better": entry.higher_is_better}
    return settings | {"class": entry.kind, "config_hash": entry.config_hash} | facts


def _keyed_metrics(run: EvaluationRun) -> _Entries:
    """Also keep apart other precisions, and times on other hardware or by another path."""
    keyed = {}
    for key, entry in _keyed(run.metrics.values()).items():
        precision = run.precision
        # The run's bfloat16 holds only for the metrics that record it.
        if precision == "bfloat16" and entry.settings.get("precision") != "bfloat16":
            precision = "float32"
        precision += "+tf32" if run.tf32 and precision != "float64" else ""
        timing = (run.hardware, run.speed) if entry.kind == TIME else ()
        keyed[_PoolingKey(key.recorded, key.repeat, precision, *timing)] = entry
    return keyed


def _labelled(entries: _Entries) -> Iterator[tuple[_PoolingKey, str, ProtocolEntry]]:
    """Give each a label, which says how it differs from others of its name."""
    settings = [
        {"class": entry.kind, "hardware": key.hardware, "speed": key.speed}
        | {"precision": key.precision}
        | {name: value for name, value in _recorded(entry).items() if name != "config_hash"}
        for key, entry in entries.items()
    ]
    options: dict[str, dict[str, str]] = defaultdict(dict)
    for own in settings:
        options[own["class"]] |= dict.fromkeys(own, "unrecorded")
    settings = [options[own["class"]] | own for own in settings]
    labels = distinct_names([entry.name for entry in entries.values()], settings)
    return zip(entries, labels, entries.values(), strict=True)


def _kinds(entry: ProtocolEntry, holder: str) -> tuple[str, ...]:
    """Return an entry's class, and those of what it holds under this name, from the outside in."""
    kinds, inner = [entry.kind], entry.settings.get(holder)
    while isinstance(inner, dict):
        kinds.append(str(inner.get("class")).rpartition(".")[2])
        inner = inner.get(holder)
    return tuple(kinds)


def _seed(run: EvaluationRun, *entries: ProtocolEntry) -> str:
    """Return what makes a seed. In one cell, weights and settings differ only by their seeds."""
    return canonical([run.seed, run.weights, *(entry.settings for entry in entries)])


def _base(run: EvaluationRun, explainer: str) -> str | None:
    """Return the name of the explainer in the same run that this one refines."""
    entries = run.explainers
    inner = entries[explainer].settings.get("explainer")
    if entries[explainer].kind != "VAR" or not isinstance(inner, dict):
        return None
    settings = {name: value for name, value in inner.items() if name != "class"}
    wanted = str(inner.get("class")).rpartition(".")[2], settings
    return next((name for name, one in entries.items() if (one.kind, one.settings) == wanted), None)
