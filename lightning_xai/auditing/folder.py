"""An audit's folder: its results, and the steps from which a stopped audit goes on."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lightning_xai.auditing.findings import ClassAudit
from lightning_xai.auditing.page import PICTURES
from lightning_xai.core import InputError
from lightning_xai.core.files import atomic_write
from lightning_xai.data.image_files import AUDIT_START
from lightning_xai.results.run import ImageStore, Run, printable

PAGE, CONTENTS, PATCHES = "audit.html", "audit.json", "patches"
PREDICTIONS, REGIONS = "predictions.csv", "regions.csv"


class AuditFolder(Run):
    """Names an audit's files. None has a name by which a report would take it for a run."""

    @property
    def start(self) -> Path:
        """The audit's spec, which a later call must match. It is written first."""
        return self.folder / AUDIT_START

    config = start

    @property
    def steps(self) -> Path:
        """The work so far, each piece in a file of its own. Only a later call needs it."""
        return self.folder / "steps"

    @property
    def predicted(self) -> ImageStore:
        """The record of each group of images, by its number."""
        return ImageStore(self.steps / "predictions")

    def maps(self, methods: str) -> ImageStore:
        """Return the mistakes' maps by the methods that have this hash."""
        return ImageStore(self.steps / f"maps-{methods}")

    def audited(self) -> set[int]:
        """Return the classes that are done."""
        names = (path.stem for path in self.steps.glob("classes/*.json"))
        return {int(name) for name in names if name.isdecimal()}

    def write_class(self, label: int, audit: ClassAudit) -> None:
        """Store all that was tried for a class."""
        self.write_step(f"classes/{label}", audit.stored())

    def read_class(self, label: int) -> ClassAudit:
        """Undo :meth:`write_class`."""
        with self._reading(f"classes/{label}") as stored:
            return ClassAudit.from_stored(stored)

    def write_step(self, name: str, content: dict[str, Any]) -> None:
        """Store plain values."""
        with atomic_write(self.steps / f"{name}.json") as stream:
            stream.write(json.dumps(content, default=np.generic.item).encode())

    def read_step(self, name: str) -> dict[str, Any]:
        """Undo :meth:`write_step`."""
        with self._reading(name) as stored:
            return dict(stored)

    def require_confined(self) -> None:
        """Refuse a folder, perhaps someone else's, that would be written through a link."""
        inner = (*self.steps.glob("*"), self.steps, self.folder / PATCHES, self.folder / PICTURES)
        if link := next(filter(Path.is_symlink, inner), None):
            raise InputError(f"{link} is a link, and an audit would write there. Remove the link.")

    @contextmanager
    def replacing(self) -> Iterator[Run]:
        """Yield a place for new results. A folder has an audit.json only while all of it agrees."""
        draft = self.steps / ".results"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield Run(draft)
            (self.folder / CONTENTS).unlink(missing_ok=True)
            for name in (PATCHES, PICTURES):
                if (self.folder / name).is_dir():
                    shutil.rmtree(self.folder / name)
            for path in sorted(draft.iterdir(), key=lambda path: path.name == CONTENTS):
                path.replace(self.folder / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        path = self.steps / f"{name}.json"
        try:
            yield json.loads(path.read_bytes())
        except FileNotFoundError:
            raise InputError(f"{path} is missing. All processes must share one folder.") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({error}). Delete it, and audit again.") from None


def strict(value: Any) -> Any:
    r"""Return values that every reader of JSON takes: valid text, and null for NaN and infinity.

    Example:
        >>> strict({"p": (np.float32(0.5), float("nan")), "name": "caf\udce9"})
        {'p': [0.5, None], 'name': 'caf\\xe9'}
    """
    match value:
        case dict():
            return {strict(key): strict(inner) for key, inner in value.items()}
        case list() | tuple():
            return list(map(strict, value))
        case np.generic():
            return strict(value.item())
        case str():
            return printable(value)
        case float() if not math.isfinite(value):
            return None
    return value
