"""table.md: the tables for a README or a pull request."""

import re
from collections.abc import Iterable, Sequence

from lightning_xai.results.report.tables import Table
from lightning_xai.results.report.wording import Printed, caveats, legend, printed

SIGNATURE = "<!-- Written by lightning_xai report, which replaces this file. -->"

# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def as_markdown(tables: Sequence[Table]) -> str:
    """Return each table under its heading, with its legend."""
    lines = [SIGNATURE]
    for table in tables:
        names = [f"{_text(column.name)} {column.arrow}".strip() for column in table.columns]
        lines += ["", f"## {_text(table.title)}", "", _text(table.description), ""]
        lines += [_line([table.heading, "Seeds", *names]), "|---|" + "--:|" * (len(names) + 1)]
        for row in table.rows:
            cells = (_cell(printed(table, row, column)) for column in table.columns)
            name = _text(row.label) + f" ({row.tag})" * bool(row.tag)
            lines.append(_line([name, str(table.seeds_in(row) or ""), *cells]))
        counts = (f"{n:,}" if (n := table.images_in(column)) else "" for column in table.columns)
        lines += [_line(["n", "", *counts]), "", _text(" ".join(legend(table)))]
        for caveat in caveats(table):
            lines += ["", f"Caveat: {_text(caveat)}"]
    return "\n".join(lines) + "\n"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(cell: Printed) -> str:
    mean = f"**{cell.mean}**" if cell.best else cell.mean
    parts = (mean + cell.marks, cell.spread and f"± {cell.spread}", cell.interval, cell.counts)
    return " ".join(filter(None, parts))


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split())).translate(_ENTITIES)
