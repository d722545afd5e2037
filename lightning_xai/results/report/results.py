"""The scores of finished runs, and the four files of their report."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from lightning_xai.core import InputError
from lightning_xai.core.files import atomic_write
from lightning_xai.results.report import csv_table, latex_table, markdown_table, page
from lightning_xai.results.report.evaluated import Evaluated
from lightning_xai.results.report.pooling import pool_runs
from lightning_xai.results.report.reading import read_runs
from lightning_xai.results.report.trained import Trained
from lightning_xai.results.report.training import group_runs
from lightning_xai.results.report.wording import caveats

# The text near the top of each file by which a report knows its own.
_SIGNATURES = {
    "report.html": page.SIGNATURE,
    "table.csv": csv_table.SIGNATURE,
    "table.tex": latex_table.SIGNATURE,
    "table.md": markdown_table.SIGNATURE,
}
_TOP_BYTES = 512


@dataclass(frozen=True)
class Report:
    """What :func:`write_report` did.

    Attributes:
        files: Those written, the page first.
        runs: The folders that were read.
        left_out: Each folder that was not used, with the reason.
        notes: What was not pooled, such as a repeated seed.
        verdicts: For each classifier, how often it is wrong and where its attribution falls.
        caveats: For each method whose maps cannot be trusted, the reason.
    """

    files: list[Path]
    runs: list[Path]
    left_out: list[str]
    notes: list[str]
    verdicts: list[str]
    caveats: list[str]


def write_report(folders: Sequence[Path], out: Path) -> Report:
    """Write report.html, table.csv, table.tex and table.md, from run folders alone.

    Args:
        folders: Runs, or folders with runs at any depth.
        out: Where the files go. An earlier report there is replaced, and nothing else.

    Raises:
        InputError: If a folder does not exist, no run can be used, or another file is in the way.
    """
    return _write(Results.load(folders), out)


class Results:
    """The scores of finished runs, held in memory."""

    def __init__(self, runs: list[Evaluated | Trained], left_out: list[str]) -> None:
        self.runs, self.left_out = runs, left_out
        self.pools = pool_runs([run for run in runs if isinstance(run, Evaluated)])
        self.studies = group_runs([run for run in runs if isinstance(run, Trained)])
        files = (run.folder / "scores.parquet" for run in runs)
        self._scores = [file.read_bytes() for file in files if file.is_file()]

    @classmethod
    def load(cls, folders: str | Path | Sequence[str | Path]) -> Self:
        """Read one run, several, or all the runs below a folder."""
        given = [folders] if isinstance(folders, str | Path) else folders
        return cls(*read_runs([Path(folder).expanduser() for folder in given]))

    @property
    def table(self) -> pd.DataFrame:
        """The means, with a row for each explainer and a column for each metric."""
        table = [*self.pools, *self.studies][0].table
        means = {
            column.name: {r.name: c.estimate.mean for r, c in table.column_cells(column).items()}
            for column in table.columns
        }
        return pd.DataFrame(means, index=[row.name for row in table.rows])

    @property
    def scores(self) -> pd.DataFrame:
        """Every score, as in scores.parquet."""
        return pd.concat([pd.read_parquet(io.BytesIO(stored)) for stored in self._scores])

    def report(self, folder: str | Path) -> Path:
        """Write the four files of the report, and return the path of its page."""
        return _write(self, Path(folder).expanduser()).files[0]


def _write(results: Results, out: Path) -> Report:
    _require_free(out)
    runs, left_out, pools, studies = results.runs, results.left_out, results.pools, results.studies
    findings = [page.Findings.of(pool) for pool in pools]
    scores = [pool.table for pool in pools] + [study.table for study in studies]
    tables = scores + [found.gains for found in findings if found.gains]
    tables += [table for study in studies for table in study.causality]
    texts = {
        "report.html": page.as_page(findings, studies, left_out),
        "table.csv": csv_table.as_csv(tables),
        "table.tex": latex_table.as_latex(tables),
        "table.md": markdown_table.as_markdown(tables),
    }
    for name, text in texts.items():
        with atomic_write(out / name) as stream:
            stream.write(text.encode(errors="replace"))  # A folder's name need not be Unicode.
    notes = [note for pool in pools for note in pool.notes]
    notes += [note for study in studies for note in study.notes]
    return Report(
        files=[out / name for name in texts],
        runs=[run.folder for run in runs],
        left_out=left_out,
        notes=notes,
        verdicts=[f"{it.pool.table.title}: {it.summary}" for it in findings if it.summary],
        caveats=[f"{table.title}: {text}" for table in scores for text in caveats(table)],
    )


def _require_free(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the report.")
    for name, signature in _SIGNATURES.items():
        path = out / name
        if path.exists() and not (path.is_file() and signature.encode() in _top(path)):
            raise InputError(
                f"{path} was not written by a report, and would be overwritten. Move it, or put "
                "the report in another folder."
            )


def _top(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(_TOP_BYTES)
