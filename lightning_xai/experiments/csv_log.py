"""The logger behind metrics.csv."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from lightning_xai.core.files import atomic_write


class CSVLog(Logger):
    """Writes a row each time that metrics are logged.

    Lightning's own CSV logger deletes the log of a resumed run and rewrites its file in place.

    Args:
        folder: The run's folder.
        resumed_step: Rows of an earlier attempt are kept if they come before this step.
    """

    def __init__(self, folder: Path, resumed_step: int = 0) -> None:
        super().__init__()
        self._path = folder / "metrics.csv"
        self._rows: list[dict[str, Any]] = []
        if resumed_step and self._path.is_file():
            with self._path.open(newline="", encoding="utf-8") as stream:
                rows = csv.DictReader(stream)
                self._rows = [row for row in rows if int(row["step"]) < resumed_step]
        self._saved = len(self._rows)

    @property
    def name(self) -> str:
        """Empty, so that Lightning adds no folder of its own."""
        return ""

    @property
    def version(self) -> str:
        """Empty, so that Lightning adds no folder of its own."""
        return ""

    @property
    def save_dir(self) -> str:
        """The run's folder."""
        return str(self._path.parent)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: the settings are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Add a row."""
        self._rows.append({"step": step or 0, **metrics})

    @rank_zero_only
    def save(self) -> None:
        """Write the file, unless only a few rows of a long log are new."""
        if len(self._rows) > self._saved * 1.02:
            self.finalize("running")

    @rank_zero_only
    def finalize(self, status: str) -> None:
        """Write the file."""
        if len(self._rows) == self._saved:
            return
        names = {name for row in self._rows for name in row}
        text = io.StringIO()
        writer = csv.DictWriter(text, ["epoch", "step", *sorted(names - {"epoch", "step"})])
        writer.writeheader()
        writer.writerows(self._rows)
        with atomic_write(self._path) as stream:
            stream.write(text.getvalue().encode())
        self._saved = len(self._rows)
