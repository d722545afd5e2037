"""From the user's folders to the runs that can be used, and the reasons against the rest."""

import json
from collections.abc import Sequence
from pathlib import Path

from lightning_xai.core import InputError
from lightning_xai.results.report.evaluated import Evaluated, read_evaluated
from lightning_xai.results.report.files import UnusableRunError, reading, require_known_format
from lightning_xai.results.report.finding import find_runs
from lightning_xai.results.report.trained import Trained, read_trained
from lightning_xai.results.run import Run

_REASONS_SHOWN = 6


def read_runs(folders: Sequence[Path]) -> tuple[list[Evaluated | Trained], list[str]]:
    """Return the usable runs in or below these folders, each once, and a line for each other."""
    found: dict[Path, Path] = {}
    left_out = []
    for folder in folders:
        if not folder.is_dir():
            problem = "is a file" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {problem}. Give a run's folder, or a folder of runs.")
        inside = find_runs(folder)
        if not inside:
            left_out.append(f"{folder}: it holds no runs.")
        for run in inside:
            found.setdefault(run.resolve(), run)
    runs = []
    for folder in found.values():
        try:
            runs.append(_read(folder))
        except UnusableRunError as reason:
            left_out.append(f"{folder}: {reason}.")
    if not runs:
        lines = left_out[:_REASONS_SHOWN]
        if len(left_out) > len(lines):
            lines.append(f"And {len(left_out) - len(lines)} more.")
        headline = "There is no run to report on. Give finished runs of evaluate, fit or test."
        raise InputError("\n  ".join([headline, *lines]))
    return runs, left_out


def _read(folder: Path) -> Evaluated | Trained:
    with reading(Run(folder).summary) as path:
        if not path.exists():
            raise UnusableRunError("it is unfinished (no summary.json); finish it with --resume")
        summary = json.loads(path.read_bytes())
        require_known_format(path, summary)
        reader = read_evaluated if summary["command"] == "evaluate" else read_trained
    return reader(folder, summary)
