"""Write the tables of docs/results.md from finished runs, each with the commands that make them.

    python -m benchmarks.claims runs

A table whose runs are missing is left as it is, and so are the rows of one model.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.claims import aha, diffmask, importance, var
from benchmarks.claims.evidence import ByModel, Claim, NotMeasuredError, Row, Runs
from benchmarks.markdown import markdown

CLAIMS = (*importance.CLAIMS, *var.CLAIMS, *diffmask.CLAIMS, *aha.CLAIMS)
PAGE = Path(__file__).parents[2] / "docs" / "results.md"
NOT_MEASURED = "This has not been measured yet."


def _written(text: str) -> list[Row]:
    """Return the rows of the table in a text."""
    lines = [line.split(" | ") for line in re.findall(r"^\| (.*) \|$", text, re.MULTILINE)]
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]


def _rows(claim: Claim, runs: Runs, old: list[Row]) -> tuple[list[Row], list[str]]:
    """Return a claim's rows, with the old ones for missing runs, and the models without a row."""
    if not isinstance(claim.table, ByModel):
        try:
            return [*claim.table(runs)], []
        except NotMeasuredError as missing:
            print(f"{claim.key} is left as it is. It needs {missing}.")
            return old, []
    rows, absent = [], []
    for model, title in claim.table.models.items():
        try:
            own = [{"Model": title} | row for row in claim.table.rows(runs, model)]
        except NotMeasuredError as missing:
            print(f"{title} in {claim.key} is left as it is. It needs {missing}.")
            own = [row for row in old if row["Model"] == title]
        rows += own
        absent += [title] * (not own)
    return rows, absent


def with_table(page: str, claim: Claim, runs: Runs) -> str:
    """Return the page with a claim's table and commands between its two markers."""
    start, end = f"<!-- {claim.key} -->\n", "<!-- end -->"
    before, _, rest = page.partition(start)
    if end not in rest:
        raise SystemExit(f"The page has no lines {start.strip()} and {end}. Add them.")
    old, _, after = rest.partition(end)
    rows, absent = _rows(claim, runs, _written(old))
    notes = "".join(f"\n\n{title} has not been measured yet." for title in absent)
    table = markdown(rows) + notes if rows else NOT_MEASURED
    commands = "".join(f"lightning_xai {command}\n" for command in claim.commands)
    block = f"```sh\n# Needs: the data, and time\n{commands}```\n\n" * bool(commands)
    return f"{before}{start}\n{table}\n\n{block}{end}{after}"


def main(arguments: Sequence[str] | None = None) -> None:
    """Rewrite the page."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", type=Path, help="The folder that the commands wrote to.")
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args(arguments)
    page, runs = options.page.read_text("utf-8"), Runs(options.runs)
    for claim in CLAIMS:
        page = with_table(page, claim, runs)
    options.page.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
