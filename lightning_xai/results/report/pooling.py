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
from lightning_xai.results.report.tables import TIME, Cell, Column, Row, Table, pooled_caveat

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
_UNRECORDED = "unrecorded"
# Two runs of one seed may differ by this share of a score through rounding on other hardware.
_ROUNDING = 0.01


class Key(NamedTuple):
    """What scores must have in common to share a row or a column.

    Attributes:
        recipe: All that is recorded of the explainer or the metric, but its seeds.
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
    caveats: dict[Key, dict[str, str | None]] = defaultdict(dict)
    repeats: list[tuple[Source, Source]] = []
    for run in runs:
        for row_key, explainer, spec in _keyed(run.explainers):
            explainers.setdefault(row_key, (explainer, spec))
            known, seed = caveats[row_key], _seed(run, spec)
            if known.get(seed) is None or spec.caveat:
                known[seed] = spec.caveat
            for column_key, metric, protocol in _keyed_metrics(run):
                metrics.setdefault(column_key, (metric, protocol))
                source = Source(run, explainer, metric)
                first = seeds[row_key, column_key].setdefault(_seed(run, spec, protocol), source)
                if first.run is not run:
                    repeats.append((source, first))

    rows = {
        key: Row(
            label,
            name if spec.control else None,
            caveat=pooled_caveat([caveat or "" for caveat in caveats[key].values()]),
        )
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
    notes = [*_repeat_notes(repeats)]
    notes += [
        f"It is not known whether the training of {row.name} converged: its evaluation does not "
        "record that, and its own run was not found. Put that run beside the evaluation."
        for key, row in rows.items()
        if None in caveats[key].values()
    ]
    return Pool(runs, table, specs, sources, notes)


def _repeat_notes(repeats: Sequence[tuple[Source, Source]]) -> Iterator[str]:
    """Say which runs repeat a seed, and where the two do not agree."""
    names: dict[tuple[Evaluated, Evaluated], dict[str, None]] = defaultdict(dict)
    gaps: dict[tuple[Evaluated, Evaluated], dict[str, str]] = defaultdict(dict)
    for again, first in repeats:
        pair, new, old = (again.run, first.run), again.measurement.mean, first.measurement.mean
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


def _keyed(specs: Mapping[str, Spec]) -> Iterator[tuple[Key, str, Spec]]:
    """Key by all that is recorded. What one run names twice stays apart."""
    uses: Counter[str] = Counter()
    for name, spec in specs.items():
        recipe = canonical(_recorded(spec))
        yield Key(recipe, uses[recipe]), name, spec
        uses[recipe] += 1


def _recorded(spec: Spec) -> dict[str, Any]:
    """Return what tells an explainer or a metric from others, and not from its other seeds."""
    flat = flattened(spec.settings)
    # A trained method's weights differ between seeds, and its "training" stands for them.
    seeded = {
        name.removesuffix("training") + "weights" for name in flat if _last(name) == "training"
    }
    settings = {k: v for k, v in flat.items() if _last(k) != "seed" and k not in seeded}
    facts = {"signed": spec.signed, "higher_is_better": spec.higher_is_better}
    return settings | {"class": spec.kind, "recipe": spec.recipe} | facts


def _last(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _keyed_metrics(run: Evaluated) -> Iterator[tuple[Key, str, Spec]]:
    """Also keep apart other precisions, and times on other hardware or by another path."""
    for key, name, spec in _keyed(run.metrics):
        timing = (run.hardware, run.speed) if spec.kind == TIME else ()
        precision = metric_precision(run.precision, spec.settings, run.tf32)
        yield Key(key.recipe, key.repeat, precision, *timing), name, spec


def _labelled(specs: Mapping[Key, tuple[str, Spec]]) -> list[tuple[Key, str, str, Spec]]:
    """Give each a label, which says how it differs from others of its name."""
    settings = [
        {"class": spec.kind, "hardware": key.hardware, "speed": key.speed}
        | {"precision": key.precision}
        | {name: value for name, value in _recorded(spec).items() if name != "recipe"}
        for key, (_, spec) in specs.items()
    ]
    options: dict[str, dict[str, str]] = defaultdict(dict)
    for own in settings:
        options[own["class"]] |= dict.fromkeys(own, _UNRECORDED)
    settings = [options[own["class"]] | own for own in settings]
    labels = distinct_names([name for name, _ in specs.values()], settings)
    return [(key, label, *specs[key]) for key, label in zip(specs, labels, strict=True)]


def _seed(run: Evaluated, *specs: Spec) -> str:
    """Return what makes a seed. Under one recipe, weights and settings differ only by theirs."""
    return canonical([run.seed, run.weights, *(spec.settings for spec in specs)])


def described(spec: Spec) -> str:
    """Return an explainer or metric as a call."""
    return f"{spec.kind}({spelled(spec.settings)})"
