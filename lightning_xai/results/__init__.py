"""The files of a run: writing them, and reading them back as ``Results``."""

from typing import TYPE_CHECKING

from lightning_xai.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_xai.results.report import Results
    from lightning_xai.results.run import Run
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = ["Results", "Run"]
