"""The report across runs. docs/report.md says what it pools, and how it tests."""

from lightning_xai.results.report.results import Results, write_report

__all__ = ["Results", "write_report"]
