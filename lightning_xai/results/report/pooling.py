"""Deciding which scores of ``evaluate`` share a table, a row, a column and a cell."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_xai.results.report.comparison import Measurement, compare
from lightning_xai.results.report.evaluated import Evaluated, Spec
from lightning_xai.results.report.labels import (
    canonical,
    counted,
    differing,
    distinct_names,
    flattened,
    listed,
    spelled,
    without_needless,
)
from lightning_xai.results.report.precision import metric_precision
from lightning_xai.results.report.tables import TIME, Cell, Column, Row, Table

_MUST_AGREE = {
    "data_digest": "images",
    "targets": "explained classes",
    "classifier_recipe": "classifier",
}
_TARGETS = {
    "predicted": "the predicted class",
    "label": "the true class",
    "objects": "the class of each object",
}

_DIGESTS = ("classifier_recipe", "data_digest")
_SEEDED = ("seed", "weights")


class Key(NamedTuple):
    """What scores must have in common to share a row or a column.

    Attributes:
        recipe: The explainer's or the metric's.
        repeat: How often its run named that recipe before.
        precision: A metric's.
        hardware: Where a time was measured.
        speed: By which path.
    """

    recipe: str
    repeat: int
    precision: str = ""
    hardware: str = ""
    speed: str = ""


class Source(NamedTuple):
    """One seed of one cell: a run, and its own names for the explainer and the metric."""

    run: Evaluated
    explainer: str
    metric: str

    @property
    def measurement(self) -> Measurement:
        """Its scores."""
        return Measurement.of(self.run.scores[self.explainer, self.metric])


@dataclass(frozen=True)
class Pool:
    """Runs that scored the same images, for the same targets and kind of classifier.

    Attributes:
        runs: In the order given.
        table: Their scores.
        specs: What each row and column is.
        sources: The seeds of each cell.
        notes: What was not pooled, and why.
    """

    runs: list[Evaluated]
    table: Table
    specs: dict[Row | Column, Spec]
    sources: dict[tuple[Row, Column], list[Source]]
    notes: list[str]

    def explained(self, row: Row) -> list[tuple[Evaluated, str]]:
        """Return, for each seed of a row, a run that made its maps and their name there."""
        seeds: dict[str, tuple[Evaluated, str]] = {}
        for column in self.table.columns:
            for run, name, _ in self.sources.get((row, column), ()):
                seeds.setdefault(_seed(run, run.explainers[name]), (run, name))
        return list(seeds.values())


def pool_runs(runs: Sequence[Evaluated]) -> list[Pool]:
    """Return a pool for each set of images, targets and classifier."""
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run.setting[name] for name in _MUST_AGREE)].append(run)
    settings = [group[0].setting for group in groups.values()]
    shortened = [setting | {name: setting[name][:8] for name in _DIGESTS} for setting in settings]
    titles = distinct_names(
        [f"{_classifier(group)} on {group[0].setting['data']}" for group in groups.values()],
        without_needless(shortened, _DIGESTS.__contains__),
    )
    reasons = [_MUST_AGREE[name] for name in differing(settings) if name in _MUST_AGREE]
    apart = f" The tables are kept apart because they differ in their {listed(reasons)}."
    return [
        _pool(group, title, _description(group[0].setting) + apart * bool(reasons))
        for group, title in zip(groups.values(), titles, strict=True)
    ]


def _classifier(runs: list[Evaluated]) -> str:
    """Name the classifier. Those of several seeds get the start that their names share."""
    names = list(dict.fromkeys(run.setting["classifier"] for run in runs))
    start = os.path.commonprefix(names)  # noqa: RUF071 (names, not paths)
    return f"{start}*" if len(names) > 1 and start else listed(names)


def _description(setting: Mapping[str, Any]) -> str:
    images = counted(setting["images"], f"{setting['split']} image")
    return f"{images}, explained for {_TARGETS.get(setting['targets'], setting['targets'])}."


def _pool(runs: list[Evaluated], title: str, description: str) -> Pool:
    explainers: dict[Key, tuple[str, Spec]] = {}
    metrics: dict[Key, tuple[str, Spec]] = {}
    seeds: dict[tuple[Key, Key], dict[str, Source]] = defaultdict(dict)
    repeats: dict[tuple[Evaluated, Evaluated], dict[str, None]] = defaultdict(dict)
    for run in runs:
        for row_key, explainer, spec in _keyed(run.explainers):
            explainers.setdefault(row_key, (explainer, spec))
            for column_key, metric, protocol in _keyed_metrics(run):
                metrics.setdefault(column_key, (metric, protocol))
                source = Source(run, explainer, metric)
                first = seeds[row_key, column_key].setdefault(_seed(run, spec, protocol), source)
                if first.run is not run and not spec.control:
                    repeats[run, first.run][explainer] = None

    rows = {
        key: Row(label, name if spec.control else None)
        for key, label, name, spec in sorted(_labelled(explainers), key=lambda it: it[3].control)
    }
    columns = {
        key: Column(label, spec.kind, spec.higher_is_better, key.precision)
        for key, label, _, spec in _labelled(metrics)
    }
    sources = {(rows[r], columns[c]): list(found.values()) for (r, c), found in seeds.items()}
    cells: dict[tuple[Row, Column], Cell] = {}
    for column in columns.values():
        measured = {
            row: [source.measurement for source in sources[row, column]]
            for row in rows.values()
            if (row, column) in sources
        }
        cells |= {(row, column): cell for row, cell in compare(column, measured).items()}
    images = runs[0].setting["images"]
    table = Table(title, description, images, [*rows.values()], [*columns.values()], cells)
    specs: dict[Row | Column, Spec] = {row: explainers[key][1] for key, row in rows.items()}
    specs |= {column: metrics[key][1] for key, column in columns.items()}
    notes = [
        f"{again.folder} repeats seed {again.seed} of {first.folder} for {listed([*names])}. A "
        "repeat is not a second seed: where both have a score, the first run's is used."
        for (again, first), names in repeats.items()
    ]
    return Pool(runs, table, specs, sources, notes)


def _keyed(specs: Mapping[str, Spec]) -> Iterator[tuple[Key, str, Spec]]:
    """Key by recipe. What one run names twice stays apart."""
    uses: Counter[str] = Counter()
    for name, spec in specs.items():
        yield Key(spec.recipe, uses[spec.recipe]), name, spec
        uses[spec.recipe] += 1


def _keyed_metrics(run: Evaluated) -> Iterator[tuple[Key, str, Spec]]:
    """Also keep apart other precisions, and times on other hardware or by another path."""
    for key, name, spec in _keyed(run.metrics):
        timing = (run.hardware, run.speed) if spec.kind == TIME else ()
        precision = metric_precision(run.precision, spec.settings)
        yield Key(key.recipe, key.repeat, precision, *timing), name, spec


def _labelled(specs: Mapping[Key, tuple[str, Spec]]) -> list[tuple[Key, str, str, Spec]]:
    """Give each a label, which says how it differs from others of its name."""
    settings = [
        {
            "class": spec.kind,
            "hardware": key.hardware,
            "speed": key.speed,
            "precision": key.precision,
        }
        | {k: v for k, v in flattened(spec.settings).items() if k.rpartition(".")[2] not in _SEEDED}
        for key, (_, spec) in specs.items()
    ]
    labels = distinct_names([name for name, _ in specs.values()], settings)
    return [(key, label, *specs[key]) for key, label in zip(specs, labels, strict=True)]


def _seed(run: Evaluated, *specs: Spec) -> str:
    """Return what makes a seed. Under one recipe, weights and settings differ only by theirs."""
    return canonical([run.seed, run.weights, *(spec.settings for spec in specs)])


def described(spec: Spec) -> str:
    """Return an explainer or metric as a call."""
    return f"{spec.kind}({spelled(spec.settings)})"
