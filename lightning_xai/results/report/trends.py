"""Charts of training runs' scores as one setting varies."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from lightning_xai.results.report.figures import Chart
from lightning_xai.results.report.grouping import patch_size
from lightning_xai.results.report.labels import Settings, canonical, distinct_names
from lightning_xai.results.report.tables import Cell, Row
from lightning_xai.results.report.training import Study
from lightning_xai.viz.charts import Line, line_chart
from lightning_xai.viz.sheets import marked

# By name, the rows of a line at each value of the setting, in rising order.
Families = dict[str, dict[Any, Row]]
Scores = Mapping[Row, Cell]

# The layers that give a patch size change with it.
_OF_PATCH_SIZE = ("patch_size", "_strides", "_widths")


def trend_charts(study: Study) -> Iterator[Chart]:
    """Yield a chart for each score that was measured at several thresholds or patch sizes."""
    scores: dict[str, Scores] = defaultdict(dict)
    scores |= {column.name: study.table.column_cells(column) for column in study.table.columns}
    thresholds = _families(study, _threshold, lambda name: name == "threshold")
    sizes = _families(study, patch_size, lambda name: name.endswith(_OF_PATCH_SIZE))
    yield from _by_threshold(thresholds, scores["accuracy"])
    yield from _by_sparsity(sizes, scores["accuracy"], scores["sparsity"])
    yield from _by_patch_size(
        sizes,
        scores["segmentation_difference"],
        "segmentation difference d",
        "Segmentation difference by patch size",
        "Lower is better. Each patch size is scored on its own grid.",
    )
    yield from _by_patch_size(
        sizes,
        scores["reproducibility"],
        "standard deviation of importance r",
        "Reproducibility by patch size",
        "Lower is better. Each point is taken across its seeds, so it has no bar.",
    )


def _by_threshold(families: Families, accuracy: Scores) -> Iterator[Chart]:
    points = _points(families, accuracy)
    if any(len(cells) > 1 for cells in points.values()):
        advice = (
            "The original PA blanks the patches with a < t, and the modified PA all the others."
        )
        drawn = line_chart(_lines(points), "threshold t", "accuracy")
        yield Chart("Accuracy by threshold", advice, drawn)


def _by_sparsity(families: Families, accuracy: Scores, sparsity: Scores) -> Iterator[Chart]:
    lines = []
    for style, (name, rows) in enumerate(families.items()):
        if both := {size: row for size, row in rows.items() if row in accuracy and row in sparsity}:
            x = [sparsity[row].estimate.mean for row in both.values()]
            labels = [f"p={size}" for size in both]
            lines.append(_line(name, x, [accuracy[row] for row in both.values()], style, labels))
    if sum(len(line.labels) for line in lines) > 1:
        advice = "Up and to the left is better. p is the patch size."
        drawn = line_chart(lines, "sparsity (mean importance)", "accuracy")
        yield Chart("Accuracy against sparsity", advice, drawn)


def _by_patch_size(
    families: Families, scores: Scores, ylabel: str, title: str, advice: str
) -> Iterator[Chart]:
    points = _points(families, scores)
    sizes = sorted({size for cells in points.values() for size in cells})
    if len(sizes) < 2:
        return
    grids = {row.scope: size for rows in families.values() for size, row in rows.items()}
    controls: dict[str, dict[int, float]] = defaultdict(dict)
    for row, cell in scores.items():
        if row.control and row.scope in grids:
            controls[row.control][grids[row.scope]] = cell.estimate.mean
    lines = _lines(points) + [
        Line(name, sorted(means), [means[size] for size in sorted(means)], style, control=True)
        for style, (name, means) in enumerate(controls.items())
    ]
    yield Chart(title, advice, line_chart(lines, "patch size", ylabel, xticks=sizes))


def _threshold(settings: Settings) -> float | None:
    value = settings.get("threshold")
    return value if isinstance(value, int | float) else None


def _families(
    study: Study, value_of: Callable[[Settings], float | None], varies: Callable[[str], bool]
) -> Families:
    """Join the rows that have a value, and differ only in the settings that vary with it."""
    rows: Families = defaultdict(dict)
    about: dict[str, tuple[str, Settings]] = {}
    for row, group in study.groups.items():
        if (value := value_of(group.settings)) is not None:
            rest = {k: v for k, v in group.settings.items() if not varies(k)}
            if value in rows[canonical(rest)]:
                rest = group.settings
            rows[canonical(rest)][value] = row
            about[canonical(rest)] = group.method, rest
    names = distinct_names([name for name, _ in about.values()], [s for _, s in about.values()])
    return {
        marked(name, any(row.caveat for row in rows[key].values())): dict(sorted(rows[key].items()))
        for name, key in zip(names, about, strict=True)
    }


def _points(families: Families, scores: Scores) -> dict[str, dict[Any, Cell]]:
    """Return each family's cells. One without any stays, so that the others keep their colours."""
    return {
        name: {value: scores[row] for value, row in rows.items() if row in scores}
        for name, rows in families.items()
    }


def _lines(points: Mapping[str, Mapping[Any, Cell]]) -> list[Line]:
    return [
        _line(name, [*cells], [*cells.values()], style)
        for style, (name, cells) in enumerate(points.items())
        if cells
    ]


def _line(
    name: str, x: list[Any], cells: list[Cell], style: int, labels: Sequence[str] = ()
) -> Line:
    means, spreads = [cell.estimate.mean for cell in cells], [cell.spread for cell in cells]
    return Line(name, x, means, style, spread=spreads, labels=labels)
