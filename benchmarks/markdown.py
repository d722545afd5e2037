"""The benchmarks' tables in Markdown."""

from collections.abc import Iterable, Mapping, Sequence


def table_line(cells: Iterable[str]) -> str:
    """Return one row."""
    return f"| {' | '.join(cells)} |"


def markdown(rows: Sequence[Mapping[str, str]], rule: str = "---") -> str:
    """Return rows that have the same headings. The rule aligns all columns but the first."""
    rules = ["---", *[rule] * (len(rows[0]) - 1)]
    return "\n".join(map(table_line, [rows[0], rules, *(row.values() for row in rows)]))
