"""Finding runs, and reading files that may be missing, cut short or from another run."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from lightning_xai.core import InputError
from lightning_xai.results.escaping import as_written
from lightning_xai.results.lineage import stored_settings
from lightning_xai.results.run import FORMAT_VERSION, Run

_SURE_SIGNS = ("summary.json", "protocol.json", "start.json")
# A project's folder may hold these too, so they count only where no run lies below.
_SIGNS = ("config.yaml", "metrics.csv", "scores.parquet", "checkpoints/last.ckpt")
_NEVER_RUNS = ("wandb", "checkpoints", "figures")
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    zipfile.BadZipFile,
    zlib.error,
    pyarrow.ArrowException,
)


def find_runs(folder: Path) -> list[Path]:
    """Return the folder if it is a run, and otherwise every run at any depth below it."""
    return [folder] if _has(folder, _SURE_SIGNS) else list(_search(folder, set()))


def _search(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        children = [child for child in sorted(folder.iterdir()) if child.is_dir()]
    except OSError:
        yield folder  # Reading it fails too, and so it is named.
        return
    below = [
        run
        for child in children
        if child.name not in _NEVER_RUNS and not child.name.startswith(".")
        for run in _search(child, seen)
    ]
    if _has(folder, _SURE_SIGNS) or (not below and _has(folder, _SIGNS)):
        yield folder
    yield from below


def _has(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).exists() for name in names)


class UnusableRunError(Exception):
    """Why a run is left out of the report."""


@contextmanager
def checking(path: Path) -> Iterator[Path]:
    """Blame this file for what goes wrong while it is read and checked."""
    try:
        yield path
    except FileNotFoundError:
        raise UnusableRunError(f"{path.name} is missing") from None
    except _DAMAGE as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = cause.strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:120]
        raise UnusableRunError(f"{path.name} is damaged ({cause})") from error


def require(holds: Any, otherwise: str) -> None:
    """Call the file that is being read damaged, unless this holds."""
    if not holds:
        raise ValueError(otherwise)


def require_mean(name: str, found: float, stored: float) -> None:
    """Refuse scores that do not add up to the run's summary, as those of another run would not."""
    agrees = np.isclose(found, stored, rtol=1e-4, atol=1e-5, equal_nan=True)
    require(agrees, f"its {name} is not that in summary.json")


def read_json(path: Path) -> dict[str, Any]:
    """Return the content of a summary or a protocol, unless a later release wrote it."""
    content = json.loads(path.read_bytes())
    if (found := int(content["format_version"])) > FORMAT_VERSION:
        raise UnusableRunError(
            f"{path.name} has format {found}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade lightning_xai"
        )
    return content


def read_frame(path: Path, columns: Mapping[str, type]) -> pd.DataFrame:
    """Return these columns of a CSV or Parquet file. Text such as ``NA`` stays text."""
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
    else:
        content = path.read_bytes()
        require(content.endswith(b"\n"), "it is cut short")
        blanks = {name: [""] for name, kind in columns.items() if kind is float}
        frame = pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False, na_values=blanks)
        frame = frame.map(as_written)
    missing = [name for name in columns if name not in frame]
    require(not missing, f"it has no column {', '.join(missing)}")
    return frame[list(columns)].astype(columns)


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the settings in a run's config that bear on its scores."""
    run = Run(folder)
    try:
        return stored_settings(run)
    except InputError as error:
        problem = "damaged" if run.config.exists() else "missing"
        raise UnusableRunError(f"{run.config.name} is {problem}") from error
