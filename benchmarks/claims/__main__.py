"""Write the tables of docs/results.md from finished runs, each with the commands that make them.

    python -m benchmarks.claims runs

A table whose runs are missing is left as it is.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.claims import aha, diffmask, importance, var
from benchmarks.claims.evidence import Claim, NotMeasuredError, Runs
from benchmarks.markdown import markdown

CLAIMS = (*importance.CLAIMS, *var.CLAIMS, *diffmask.CLAIMS, *aha.CLAIMS)
PAGE = Path(__file__).parents[2] / "docs" / "results.md"
NOT_MEASURED = "This has not been measured yet."


def with_table(page: str, claim: Claim, runs: Runs) -> str:
    """Return the page with a claim's table and commands between its two markers."""
    start, end = f"<!-- {claim.key} -->\n", "<!-- end -->"
    before, _, rest = page.partition(start)
    if end not in rest:
        raise SystemExit(f"The page has no lines {start.strip()} and {end}. Add them.")
    old, _, after = rest.partition(end)
    try:
        table = markdown([*claim.table(runs)])
    except NotMeasuredError as missing:
        print(f"{claim.key} is left as it is. It needs {missing}.")
        table = "\n".join(re.findall(r"^\|.*", old, re.MULTILINE)) or NOT_MEASURED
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
