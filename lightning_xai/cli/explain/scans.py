"""The one rule by which a call reads its files of more than 8 bits, and how to say it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_xai.core import DataError, InputError
from lightning_xai.core.history import History, SeenImages
from lightning_xai.data.bit_depth import Extent, scaling_for
from lightning_xai.data.images import read_extent


class Scans:
    """The files of more than 8 bits among a call's images.

    Args:
        images: All the files.
        history: The model's, whose own rule comes first.
        bit_depth: The user's choice, which replaces both.

    Attributes:
        scaling: With which they are read.
        notes: The rule, and what it clips or leaves dark. Empty without such files.
    """

    def __init__(self, images: list[Path], history: History, bit_depth: int | None) -> None:
        self._extents: dict[Path, Extent] = {}
        for path in images:
            with suppress(DataError):  # It is named and skipped when its turn comes.
                if extent := read_extent(path):
                    self._extents[path] = extent
        warnings: list[str] = []
        self.scaling = scaling_for(self._extents.values(), history, bit_depth, warnings.append)
        if bit_depth is not None and self.scaling.integers is None:
            raise InputError(
                "--bit_depth would do nothing: no image has whole numbers of more than 8 bits. "
                "Leave it out."
            )
        self.notes = []
        kinds = {"integers": f"{self.scaling.bit_depth} bits", "floats": "Floating point"}
        for kind, name in kinds.items():
            if window := getattr(self.scaling, kind):
                reason = "to hold every scan of this call"
                if any(not isinstance(run, SeenImages) or run.scaling[kind] for run in history):
                    reason = "as in the model's run"
                if bit_depth is not None and kind == "integers":
                    reason = "as --bit_depth says"
                black, white = window
                self.notes.append(f"{name}, from {black:.10g} (black) to {white:.10g}, {reason}.")
        self.notes += ["A file with values beyond that widens it."] * self.scaling.per_file
        self.notes += warnings

    def describe(self, path: Path) -> dict[str, Any]:
        """Return a file's ``bit_depth``, and its ``window``: the values of black and of white."""
        if (extent := self._extents.get(path)) is None:
            return {"bit_depth": 8, "window": (0, 255)}
        window = self.scaling.floats if extent.is_float else self.scaling.integers
        assert window is not None
        black, white = window
        if self.scaling.per_file:
            black, white = min(black, extent.low), max(white, extent.high)
        depth = 32 if extent.is_float else int(white - black).bit_length()
        return {"bit_depth": depth, "window": (black, white)}
