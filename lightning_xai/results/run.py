"""One run's folder, with the records in which an evaluation keeps its work so far."""

import hashlib
import itertools
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import Any

import numpy as np
import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lightning_xai.core import Attribution, InputError
from lightning_xai.core.files import atomic_write
from lightning_xai.version import __version__

FORMAT_VERSION = 1
_LIBRARIES = ("torch", "torchvision", "lightning", "torchmetrics", "timm", "albumentations")
Record = dict[str, np.ndarray]


@dataclass(frozen=True)
class Run:
    """Names the files of a run, and reads and writes them. docs/runs.md gives their formats.

    Args:
        folder: The run's folder.
    """

    folder: Path

    @classmethod
    def of(cls, source: str | Path) -> "Run | None":
        """Return the run that has this folder or checkpoint, if there is one with a config."""
        path = Path(source).expanduser()
        run = cls(path if path.is_dir() else path.parent.parent)
        is_inside = path.is_dir() or path.parent == run.checkpoints
        return run if is_inside and run.config.is_file() else None

    @property
    def config(self) -> Path:
        """The resolved config, which runs again as it is."""
        return self.folder / "config.yaml"

    @property
    def start(self) -> Path:
        """The run's spec, which a resumed run must still match."""
        return self.folder / "start.json"

    @property
    def checkpoints(self) -> Path:
        """The folder of checkpoints."""
        return self.folder / "checkpoints"

    @property
    def best(self) -> Path:
        """The checkpoint that did best on validation."""
        return self.checkpoints / "best.ckpt"

    @property
    def last(self) -> Path:
        """The checkpoint of the latest epoch."""
        return self.checkpoints / "last.ckpt"

    @property
    def figures(self) -> Path:
        """The folder of pictures."""
        return self.folder / "figures"

    @property
    def summary(self) -> Path:
        """Written last, so a run that has it is finished."""
        return self.folder / "summary.json"

    @property
    def protocol(self) -> Path:
        """How an evaluation's scores were made."""
        return self.folder / "protocol.json"

    @contextmanager
    def replacing(self) -> Iterator["Run"]:
        """Yield a place for files that belong together. They move in once all are written."""
        draft = self.folder / ".tables"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            yield Run(draft)
            for file in [path for path in draft.rglob("*") if path.is_file()]:
                target = self.folder / file.relative_to(draft)
                target.parent.mkdir(exist_ok=True)
                file.replace(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def write_config(self, config: dict[str, Any]) -> None:
        """Store the resolved config."""
        with atomic_write(self.config) as stream:
            yaml.safe_dump(config, stream, encoding="utf-8", allow_unicode=True, sort_keys=False)

    def write_start(self, fingerprint: str | None, data_digest: str, **facts: Any) -> None:
        """Store the run's fingerprint, or ``None`` if no config stands for it, and its data's."""
        _write_json(self.start, {"fingerprint": fingerprint, "data_digest": data_digest, **facts})

    def read_start(self) -> dict[str, Any]:
        """Return what :meth:`write_start` stored."""
        try:
            start = json.loads(self.start.read_bytes())
            return start | {name: start[name] for name in ("fingerprint", "data_digest")}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self.folder} is not a run of fit: it has no readable start.json. Give another "
                "--run_dir."
            ) from error

    def write_summary(self, metrics: dict[str, float], **facts: Any) -> None:
        """Finish the run. A metric that is not finite is stored as null."""
        versions = {"lightning_xai": __version__, "python": python_version()}
        versions |= {library: version(library) for library in _LIBRARIES}
        finite = {k: v if math.isfinite(v) else None for k, v in sorted(metrics.items())}
        summary = facts | {"versions": versions, "metrics": finite}
        _write_json(self.summary, {"format_version": FORMAT_VERSION, **summary}, allow_nan=False)

    def read_summary(self) -> dict[str, Any]:
        """Return the summary of a finished run."""
        command = "evaluate" if self.protocol.exists() else "fit"
        return _read_versioned(
            self.summary,
            f"{self.folder} is not a finished run: it has no readable summary.json. If it was "
            f"interrupted, finish it with: lightning_xai {command} --run_dir {self.folder} "
            "--resume",
        )

    def write_protocol(self, protocol: dict[str, Any]) -> None:
        """Store an evaluation's protocol."""
        _write_json(self.protocol, {"format_version": FORMAT_VERSION, **protocol})

    def read_protocol(self) -> dict[str, Any]:
        """Return what :meth:`write_protocol` stored."""
        return _read_versioned(
            self.protocol,
            f"{self.folder} is not a whole run of evaluate: it has no readable protocol.json. "
            "Restore that file, or evaluate again in another folder.",
        )

    def scored_images(self) -> set[str]:
        """Return the ids in scores.parquet, or none if that file cannot be read."""
        import pandas as pd

        with suppress(OSError, ValueError):  # A resumed run writes it anew.
            return set(pd.read_parquet(self.folder / "scores.parquet", columns=["id"])["id"])
        return set()

    def write_table(self, name: str, columns: Any) -> None:
        """Store a DataFrame, or named columns, as ``name``, which ends in .csv or .parquet."""
        import pandas as pd  # Slow to import, and needed only when a run ends.

        with atomic_write(self.folder / name) as stream:
            if name.endswith(".parquet"):
                pd.DataFrame(columns).to_parquet(stream, index=False)
            else:
                pd.DataFrame(columns).to_csv(stream, index=False, float_format="%.6g")

    def write_pieces(self, name: str, pieces: Iterable[Any]) -> None:
        """Store one or more tables with the same columns as one Parquet file, a piece at a time."""
        import pandas as pd
        import pyarrow.parquet

        tables = (
            pyarrow.Table.from_pandas(pd.DataFrame(piece), preserve_index=False, nthreads=1)
            for piece in pieces
        )
        first = next(tables)
        with (
            atomic_write(self.folder / name) as stream,
            pyarrow.parquet.ParquetWriter(stream, first.schema) as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)

    def write_maps(self, ids: list[str], attribution: Attribution) -> None:
        """Store the maps that the model gave to the images with these ids."""
        with atomic_write(self.folder / "maps.npz") as stream:
            np.savez_compressed(
                stream,
                ids=np.array(ids),
                values=attribution.values.numpy(),
                targets=attribution.targets.numpy(),
                signed=attribution.signed,
            )

    def read_maps(self) -> tuple[list[str], Attribution]:
        """Return the ids of the images that the run explained, sorted, and their maps."""
        path = self.folder / "maps.npz"
        if not path.is_file():
            raise InputError(f"{path} does not exist. Give a finished run of IA, EA or PA.")
        with np.load(path) as stored:
            values, targets = (torch.from_numpy(stored[key]) for key in ("values", "targets"))
            return stored["ids"].tolist(), Attribution(values, targets, bool(stored["signed"]))


def printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, which no table can store."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _write_json(path: Path, content: dict[str, Any], allow_nan: bool = True) -> None:
    with atomic_write(path) as stream:
        stream.write(json.dumps(content, indent=2, allow_nan=allow_nan).encode() + b"\n")


def _read_versioned(path: Path, if_unreadable: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        found = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(if_unreadable) from error
    if found > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {found}, and this release reads up to {FORMAT_VERSION}. Upgrade "
            "lightning_xai."
        )
    return content


@dataclass(frozen=True)
class ImageStore:
    """Named arrays for each image id. Processes that hold different images need no lock.

    Args:
        folder: Where the files go.
    """

    folder: Path

    def read(self, image: str, maps: bool = True) -> Record:
        """Return what is stored for an image, if anything; without ``maps``, only what is small."""
        if not (path := self._path(image)).exists():
            return {}
        try:
            with safe_open(path, "numpy") as stored:
                names = [name for name in stored.keys() if maps or not name.endswith("/map")]  # noqa: SIM118
                return {name: stored.get_tensor(name) for name in names}
        except SafetensorError as error:
            raise InputError(
                f"{path} is damaged ({error}). Delete it and resume: its image will be scored "
                "again."
            ) from None

    def write(self, image: str, record: Mapping[str, np.ndarray]) -> None:
        """Replace what is stored for an image."""
        arrays = {name: np.ascontiguousarray(values) for name, values in record.items()}
        with atomic_write(self._path(image)) as stream:
            stream.write(save(arrays))

    def _path(self, image: str) -> Path:
        name = hashlib.blake2b(image.encode(errors="surrogateescape"), digest_size=12).hexdigest()
        return self.folder / f"{name}.safetensors"
