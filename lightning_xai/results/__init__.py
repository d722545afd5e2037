"""The files of a run: writing them, and reading them back as ``Results``."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_xai.results.run import Run

if TYPE_CHECKING:
    from lightning_xai.results.csv_log import CSVLog
    from lightning_xai.results.report import Results

__all__ = ["CSVLog", "Results", "Run"]

_MODULES = {"CSVLog": "csv_log", "Results": "report"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that reading a run's files needs neither Lightning nor pandas."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
