"""The report across runs. docs/report.md says what it pools, and how it tests."""

from lightning_xai.results.report.writing import Report, write_report

__all__ = ["Report", "write_report"]
