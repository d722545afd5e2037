"""Charts of training runs' scores as one setting varies: the threshold, or the patch size."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lightning_xai.results.report.labels import (
    Settings,
    canonical,
    distinct_names,
)
from lightning_xai.results.report.tables import Cell, Row, ScoreTable
from lightning_xai.results.report.training_runs import main_score
from lightning_xai.results.report.training_story import (
    SCORE_WORDS,
)
from lightning_xai.viz.charts import Chart, Line
from lightning_xai.viz.sheets import marked

# By name, the rows of a line at each value of the setting, in rising order.
Families = dict[str, dict[Any, Row]]
Cells = Mapping[Row, Cell]
# The class and the settings of each row that is not a control.
Methods = Mapping[Row, tuple[str, Settings]]

# The layers that give a patch size change with it.
_OF_PATCH_SIZE = ("patch_size", "_strides", "_widths")
_BY_PATCH_SIZE = {
    "segmentation_difference": (
        "Segmentation difference by patch size",
        "Lower is better. Each patch size is scored on its own grid.",
        "segmentation difference d",
    ),
    "reproducibility": (
        "Deviation across seeds by patch size",
        "Lower is better. Each point is computed from all its seeds, so it has no bar.",
        "standard deviation of importance r",
    ),
}


def capital(words: str) -> str:
    """Return the words with a capital first letter, and the others as they are."""
    return words[0].upper() + words[1:]


def patch_size(settings: Settings) -> int | None:
    """Return the patch size of a run, or else that of its earlier stage."""
    names = sorted((name for name in settings if name.rpartition(".")[2] == "patch_size"), key=len)
    return next((settings[name] for name in names if isinstance(settings[name], int)), None)


def trend_charts(table: ScoreTable, methods: Methods) -> Iterator[Chart]:
    """Yield a chart for each score that was measured at several thresholds or patch sizes."""
    scores: dict[str, Cells] = defaultdict(dict)
    scores |= {column.name: table.column_cells(column) for column in table.columns}
    thresholds = _families(methods, _threshold, lambda name: name == "threshold")
    sizes = _families(methods, patch_size, lambda name: name.endswith(_OF_PATCH_SIZE))
    main = main_score(scores)
    lines, word = _lines(thresholds, scores[main]), SCORE_WORDS[main]
    if any(len(line.x) > 1 for line in lines):
        advice = "The original PA blanks the patches with a < t, and the modified PA all others."
        yield Chart(f"{capital(word)} by threshold", advice, lines, ("threshold t", word))
    yield from _by_sparsity(sizes, scores[main], scores["sparsity"], word)
    for metric, texts in _BY_PATCH_SIZE.items():
        yield from _by_patch_size(sizes, scores[metric], *texts)


def _by_sparsity(families: Families, scores: Cells, sparsity: Cells, word: str) -> Iterator[Chart]:
    lines = _lines(families, {row: cell for row, cell in scores.items() if row in sparsity})
    for at, line in enumerate(lines):
        x = [sparsity[families[line.name][size]].estimate.mean for size in line.x]
        lines[at] = replace(line, x=x, labels=[f"p={size}" for size in line.x])
    if sum(len(line.labels) for line in lines) > 1:
        advice = "Up and to the left is better. p is the patch size."
        axes = "sparsity (mean importance)", word
        yield Chart(f"{capital(word)} against sparsity", advice, lines, axes)


def _by_patch_size(
    families: Families, scores: Cells, title: str, advice: str, ylabel: str
) -> Iterator[Chart]:
    lines = _lines(families, scores)
    sizes = sorted({size for line in lines for size in line.x})
    if len(sizes) < 2:
        return
    grids = {row.scope: size for rows in families.values() for size, row in rows.items()}
    controls: dict[str, dict[int, float]] = defaultdict(dict)
    for row, cell in scores.items():
        if row.control and row.scope in grids:
            controls[row.control][grids[row.scope]] = cell.estimate.mean
    lines += [
        Line(name, sorted(means), [means[size] for size in sorted(means)], style, control=True)
        for style, (name, means) in enumerate(controls.items())
    ]
    yield Chart(title, advice, lines, ("patch size", ylabel), xticks=sizes)


def _threshold(settings: Settings) -> float | None:
    value = settings.get("threshold")
    return value if isinstance(value, int | float) else None


def _families(
    methods: Methods, value_of: Callable[[Settings], float | None], varies: Callable[[str], bool]
) -> Families:
    """Join the rows that have a value, and differ only in the settings that vary with it."""
    rows: Families = defaultdict(dict)
    about: dict[str, tuple[str, Settings]] = {}
    for row, (method, settings) in methods.items():
        if (value := value_of(settings)) is not None:
            rest = {k: v for k, v in settings.items() if not varies(k)}
            if value in rows[canonical(rest)]:
                rest = dict(settings)
            rows[canonical(rest)][value] = row
            about[canonical(rest)] = method, rest
    names = distinct_names([name for name, _ in about.values()], [s for _, s in about.values()])
    return {
        marked(name, any(row.caveat for row in rows[key].values())): dict(sorted(rows[key].items()))
        for name, key in zip(names, about, strict=True)
    }


def _lines(families: Families, scores: Cells) -> list[Line]:
    """Return a line for each family that has scores. A family has one style in every chart."""
    lines = []
    for style, (name, rows) in enumerate(families.items()):
        if cells := {value: scores[row] for value, row in rows.items() if row in scores}:
            means = [cell.estimate.mean for cell in cells.values()]
            spreads = [cell.spread for cell in cells.values()]
            lines.append(Line(name, [*cells], means, style, spread=spreads))
    return lines
