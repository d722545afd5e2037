"""What a model has been trained on. It travels with the weights, in checkpoints too."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from lightning_xai.core.errors import CheckpointError

#: The bytes in an image's perceptual hash.
PERCEPTUAL_BYTES = 64

_ARRAYS = {"hashes": np.uint64, "ranks": np.int8, "perceptual": np.int8}


@dataclass(frozen=True, eq=False)
class SeenImages:
    """The images in a run's splits, by their contents.

    Attributes:
        hashes: (N,) uint64, of their bytes.
        ranks: (N,) int8: 0 for a training image, 1 for validation and 2 for test.
        perceptual: (N, 64) int8. Of an image and its copies, all but one have zeros.
        scaling: The fields of the ``Scaling`` with which scans were read.
    """

    hashes: np.ndarray
    ranks: np.ndarray
    perceptual: np.ndarray
    scaling: dict[str, Any]

    def __deepcopy__(self, _: object) -> Self:
        return self


@dataclass(frozen=True)
class UnrecordedRun:
    """A run that stored no hashes, so that its splits must be made again from its settings.

    Attributes:
        name: For messages.
        dataset: The name of its data's class. It is empty if nothing but the weights is known.
        options: That class's arguments.
        digest: A hash of its splits' ids and labels.
    """

    name: str
    dataset: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    digest: str = ""


#: The runs that a model's weights come from, the earliest first.
History = tuple[SeenImages | UnrecordedRun, ...]


def stored_history(history: History) -> list[dict[str, Any]]:
    """Return it as tensors and plain values."""
    return [
        {
            name: torch.from_numpy(value.view(np.uint8)) if name in _ARRAYS else value
            for name, value in vars(run).items()
        }
        for run in history
    ]


def read_history(stored: Any, source: str | Path) -> History:
    """Undo :func:`stored_history`, for values that come from a file."""
    try:
        return tuple(map(_read_run, stored))
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(
            f"The record of the training images in {source} is damaged. Copy the file again."
        ) from None


def _read_run(run: dict[str, Any]) -> SeenImages | UnrecordedRun:
    if "hashes" not in run:
        name, dataset, digest = (str(run[key]) for key in ("name", "dataset", "digest"))
        return UnrecordedRun(name, dataset, dict(run["options"]), digest)
    # A view is refused unless it is contiguous, so no array is larger than the file.
    hashes, ranks, perceptual = (
        np.frombuffer(run[name].cpu().numpy(), kind) for name, kind in _ARRAYS.items()
    )
    integers, floats = (run["scaling"][name] for name in ("integers", "floats"))
    scaling = {"integers": _window(integers), "floats": _window(floats)}
    scaling["window"] = _window(run["scaling"].get("window"))
    return SeenImages(
        hashes,
        ranks.reshape(len(hashes)).clip(0, 2),
        perceptual.reshape(len(hashes), PERCEPTUAL_BYTES),
        scaling | {"per_file": bool(run["scaling"]["per_file"])},
    )


def _window(ends: Any) -> tuple[float, float] | None:
    if ends is None:
        return None
    black, white = map(float, ends)
    if not 0 < white - black < float("inf"):
        raise ValueError(ends)
    return black, white
