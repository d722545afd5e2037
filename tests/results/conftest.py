import io

import pandas as pd
import pytest

from lightning_xai.results.report import write_report

FILES = ("report.html", "table.csv", "table.tex", "table.md")


class Written:
    def __init__(self, report, out):
        self.report = report
        self.html, self.csv, self.tex, self.md = ((out / f).read_text("utf-8") for f in FILES)
        self.rows = pd.read_csv(io.StringIO(self.csv))

    def cell(self, method, metric):
        found = self.rows[(self.rows.method == method) & (self.rows.metric == metric)]
        assert len(found) == 1
        return found.iloc[0]


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def written(runs, tmp_path):
    """Report on the runs, and return the four files."""
    out = tmp_path / "out"
    return lambda *folders: Written(write_report(folders or [runs], out), out)
