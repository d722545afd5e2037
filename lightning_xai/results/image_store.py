"""An evaluation's work so far: one file for each image, replaced whole as it grows."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lightning_xai.core import InputError
from lightning_xai.core.files import atomic_write

Record = dict[str, np.ndarray]


@dataclass(frozen=True)
class ImageStore:
    """Named arrays for each image id. Processes that hold different images need no lock.

    Args:
        folder: Where the files go.
    """

    folder: Path

    def read(self, image: str, maps: bool = True) -> Record:
        """Return what is stored for an image, if anything; without ``maps``, only what is small."""
        if not self._path(image).exists():
            return {}
        with self._opened(image) as stored:
            names = [name for name in stored.keys() if maps or not name.endswith("/map")]  # noqa: SIM118
            return {name: stored.get_tensor(name) for name in names}

    def write(self, image: str, record: Mapping[str, np.ndarray]) -> None:
        """Replace what is stored for an image."""
        arrays = {name: np.ascontiguousarray(values) for name, values in record.items()}
        with atomic_write(self._path(image)) as stream:
            stream.write(save(arrays))

    def _path(self, image: str) -> Path:
        name = hashlib.blake2b(image.encode(errors="surrogateescape"), digest_size=12).hexdigest()
        return self.folder / f"{name}.safetensors"

    @contextmanager
    def _opened(self, image: str) -> Iterator[Any]:
        try:
            with safe_open(self._path(image), "numpy") as stored:
                yield stored
        except SafetensorError as error:
            raise InputError(
                f"{self._path(image)} is damaged ({error}). Delete it and resume: its image will "
                "be scored again."
            ) from None
