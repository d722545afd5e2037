"""Reading all the usable runs below some folders, and naming the others."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from lightning_xai.core import InputError
from lightning_xai.results.report.files import (
    UnusableRunError,
    checking,
    find_runs,
    read_json,
    read_settings,
)
from lightning_xai.results.report.runs import EvaluationRun, FinishedRun
from lightning_xai.results.report.training_runs import TrainingRun
from lightning_xai.results.run import Run

_REASONS_SHOWN = 6


def read_runs(folders: Sequence[Path]) -> tuple[list[FinishedRun], list[str]]:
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


def _read(folder: Path) -> FinishedRun:
    with checking(Run(folder).summary) as path:
        if not path.exists():
            return EvaluationRun(folder, _summary_of_module(Run(folder)), {})
        summary = read_json(path)
        kind = EvaluationRun if summary["command"] == "evaluate" else TrainingRun
    return kind(folder, summary, read_settings(folder))


def _summary_of_module(run: Run) -> dict[str, Any]:
    """Return a summary for the folder of a bare ``Evaluation``, which writes none."""
    if run.config.exists() or run.start.exists() or not run.protocol.exists():
        raise UnusableRunError(
            "it is unfinished (no summary.json); finish it with --resume, or repeat the Python call"
        )
    with checking(run.protocol) as path:
        if read_json(path)["data"]["digest"] is None:
            raise UnusableRunError("it is unfinished; run Trainer.test on its Evaluation again")
    with checking(run.folder / "predictions.csv") as path:
        correct = pd.read_csv(path).get("correct")
        judged = correct is not None and correct.notna().all()
        means = {"test/accuracy": correct.mean()} if judged else {}
    return {"hardware": "unrecorded hardware", "metrics": means}
