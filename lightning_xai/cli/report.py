"""The ``report`` command."""

import sys
from pathlib import Path

from lightning_xai.cli import COMMANDS
from lightning_xai.cli.plain_parser import PlainParser
from lightning_xai.core.errors import counted
from lightning_xai.results.report import write_report
from lightning_xai.viz.paper import check_format


def report(args: list[str]) -> int:
    """Run the command. A run that is left out is named, and is no failure."""
    parser = PlainParser(
        prog="lightning_xai report", description=COMMANDS["report"], allow_abbrev=False
    )
    parser.add_argument(
        "folders",
        nargs="+",
        type=Path,
        metavar="RUN_OR_PARENT_FOLDER",
        help="Runs of evaluate, fit or test, or folders to search for them.",
    )
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="Where report.html, table.csv, table.tex and table.md go.",
    )
    parser.add_argument("--caption", metavar="TEXT", help="The caption of table.tex.")
    parser.add_argument("--label", metavar="NAME", help="Its LaTeX label.")
    parser.add_argument(
        "--figure", metavar="FILE", help="Also draw the typical examples, as .pdf, .png or .svg."
    )
    options = parser.parse_intermixed_args(args)
    if options.figure is not None:
        check_format(options.figure)
    written = write_report(options.folders, options.out, options.caption, options.label)
    if options.figure is not None:
        written.figure(options.figure)

    for reason in written.left_out:
        print(f"lightning_xai: left out: {reason}", file=sys.stderr)
    for line in (*written.conclusions, *written.notes, *written.caveats, *written.verdicts):
        print(line)
    names, page = "table.csv, table.tex, table.md", options.out.expanduser() / "report.html"
    print(f"Reported on {counted(len(written.runs), 'run')}, with {names}. Open {page}")
    return 0
