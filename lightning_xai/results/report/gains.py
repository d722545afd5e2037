"""What VAR changes, as a table: each refined method minus its base, on the same images."""

from collections import defaultdict

from lightning_xai.results.report.comparison import Measurement, compare
from lightning_xai.results.report.pooling import Pool, Source
from lightning_xai.results.report.tables import Column, Row, Table

_DESCRIPTION = (
    "Each refined method minus its base, on the images that both scored. The intervals are not "
    "corrected for the number of rows."
)


def gain_table(pool: Pool) -> Table | None:
    """Return the paired differences, if any run scored a method both alone and with VAR."""
    measured: dict[Column, dict[Row, list[Measurement]]] = defaultdict(dict)
    rows: dict[Row, Row] = {}
    for (row, column), sources in pool.sources.items():
        for source in sources:
            if (base := _base(source)) is not None:
                scores = source.run.scores
                gain = scores[source.explainer, source.metric] - scores[base, source.metric]
                own = rows.setdefault(row, Row(f"{row.name} minus {base}", caveat=row.caveat))
                measured[column].setdefault(own, []).append(Measurement.of(gain))
    if not rows:
        return None
    cells = {
        # Without a direction no row is the best: a large gain may only mean a poor base.
        (row, column): cell
        for column, gains in measured.items()
        for row, cell in compare(Column(column.name, column.kind), gains).items()
    }
    title, images = f"{pool.table.title}: what VAR changes", pool.table.images
    return Table(title, _DESCRIPTION, images, [*rows.values()], [*measured], cells)


def _base(source: Source) -> str | None:
    """Return the name of the explainer in the same run that this one refines."""
    specs = source.run.explainers
    inner = specs[source.explainer].settings.get("explainer")
    if specs[source.explainer].kind != "VAR" or not isinstance(inner, dict):
        return None
    settings = {name: value for name, value in inner.items() if name != "class"}
    wanted = str(inner.get("class")).rpartition(".")[2], settings
    return next((name for name, one in specs.items() if (one.kind, one.settings) == wanted), None)
