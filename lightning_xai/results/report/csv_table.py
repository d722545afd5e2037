"""table.csv: a line for each method and metric, to eight digits."""

import csv
import io
import math
from collections.abc import Sequence
from typing import Any

from lightning_xai.results.report.tables import BEST, Column, Row, Table
from lightning_xai.results.report.trained import CONTROLS
from lightning_xai.results.spreadsheets import as_text

_FIELDS = (
    *("table", "method", "control", "metric", "higher_is_better", "mean", "low", "high"),
    *("images", "unscored", "seeds", "seed_sd", "best"),
)
_CONTRAST_FIELDS = ("name", "difference", "low", "high", "images", "p")
# After the contrasts, so that the columns of earlier releases keep their places.
_LAST_FIELDS = ("seed_low", "seed_high", "precision", "caveat")
SIGNATURE = ",".join(_FIELDS)


def as_csv(tables: Sequence[Table]) -> str:
    """Return all tables as one."""
    kinds = [kind for table in tables for cell in table.cells.values() for kind in cell.contrasts]
    kinds = list(dict.fromkeys([BEST, *CONTROLS, *kinds]))
    text = io.StringIO()
    writer = csv.writer(text)
    contrasts = (f"vs_{kind}_{name}" for kind in kinds for name in _CONTRAST_FIELDS)
    writer.writerow([*_FIELDS, *contrasts, *_LAST_FIELDS])
    for table in tables:
        for row in table.rows:
            for column in table.columns:
                if (row, column) in table.cells:
                    writer.writerow(map(_field, _values(table, row, column, kinds)))
    return text.getvalue()


def _values(table: Table, row: Row, column: Column, kinds: list[str]) -> list[Any]:
    cell = table.cells[row, column]
    mean, low, high, images = cell.estimate
    known = images or math.isnan(mean)  # A mean without images comes from a run's summary.
    values: list[Any] = [
        table.title,
        row.name,
        bool(row.control),
        column.name,
        column.higher_is_better,
    ]
    values += [mean, low, high, *([images, table.images - images] if known else [None, None])]
    values += [cell.seeds or None, cell.spread, cell.best]
    for kind in kinds:
        if contrast := cell.contrasts.get(kind):
            values += [contrast.reference, *contrast.difference, contrast.p]
        else:
            values += [None] * len(_CONTRAST_FIELDS)
    return [*values, *cell.seed_interval, row.precision or column.precision, row.caveat]


def _field(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    return as_text(value)
