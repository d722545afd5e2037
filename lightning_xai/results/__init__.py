"""The files of a run: writing and reading them."""

from lightning_xai.results.csv_log import CSVLog
from lightning_xai.results.run import Run

__all__ = ["CSVLog", "Run"]
