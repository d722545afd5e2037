"""An audit's folder: its results, and the steps from which a stopped audit goes on."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_xai.auditing.findings import ClassAudit
from lightning_xai.auditing.page import PICTURES
from lightning_xai.core import InputError
from lightning_xai.core.files import atomic_write
from lightning_xai.data.image_files import AUDIT_START
from lightning_xai.results.gallery import is_page_picture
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
        return self._numbered("classes")

    def screened(self) -> dict[int, float]:
        """Return the score of each class that has been screened."""
        scores = {}
        for label in self._numbered("screen"):
            with self._reading(f"screen/{label}") as stored:
                scores[label] = float(stored["score"])
        return scores

    def write_screened(self, label: int, score: float) -> None:
        """Store a class's score."""
        self.write_step(f"screen/{label}", {"score": score})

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

    def has_step(self, name: str) -> bool:
        """Say whether a step is stored."""
        return (self.steps / f"{name}.json").is_file()

    def read_step(self, name: str) -> dict[str, Any]:
        """Undo :meth:`write_step`."""
        with self._reading(name) as stored:
            return dict(stored)

    def require_confined(self) -> None:
        """Refuse a folder, perhaps someone else's, that would be written through a link."""
        outer = (self.steps, self.folder / PATCHES, self.folder / PICTURES, self.folder / "wandb")
        inner = (*outer, *self.steps.glob("*"), *self.folder.glob(f"{PATCHES}/*"))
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
            self._remove_pictures()
            files = (path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
            for file in sorted(files, key=lambda file: file.name == CONTENTS):
                (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                (draft / file).replace(self.folder / file)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def patch_files(self) -> list[Path]:
        """Return the crops that an audit has written, by finding and then the best first."""
        found = self.folder.glob(f"{PATCHES}/*/[0-9][0-9].png")
        own = (path for path in found if path.parent.name.isdecimal())
        return sorted(own, key=lambda path: (int(path.parent.name), path.name))

    def _numbered(self, kind: str) -> set[int]:
        names = (path.stem for path in self.steps.glob(f"{kind}/*.json"))
        return {int(name) for name in names if name.isdecimal()}

    def _remove_pictures(self) -> None:
        """Delete those of earlier results, and nothing that a user has put beside them."""
        paths = [*self.patch_files(), *filter(is_page_picture, self.folder.glob(f"{PICTURES}/*"))]
        for path in paths:
            path.unlink()
        for folder in [*{path.parent for path in paths}, self.folder / PATCHES]:
            with suppress(OSError):
                folder.rmdir()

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
