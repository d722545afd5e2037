"""Many samples in little memory."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa

from lightning_xai.data.sample import Boxes, Sample

_CHUNK_SIZE = 16_384
BOXES = pa.list_(pa.list_(pa.float64(), 4))
# Names are bytes, because a file's name need not be valid text.
_SCHEMA = pa.schema(
    {
        "id": pa.binary(),
        "label": pa.int32(),
        "image": pa.binary(),
        "boxes": BOXES,
    }
)


def to_columns(samples: Sequence[Sample], folder: Path) -> pa.Table:
    """Tabulate samples whose images are files below a folder, and whose masks are boxes."""
    start = len(os.fsencode(folder / "x")) - 1
    columns = {
        "id": [os.fsencode(sample.id) for sample in samples],
        "label": [sample.label for sample in samples],
        "image": [os.fsencode(str(sample.image))[start:] for sample in samples],
        "boxes": [one.mask.corners if isinstance(one.mask, Boxes) else None for one in samples],
    }
    return pa.table(columns, _SCHEMA)


@dataclass(frozen=True, eq=False)
class SampleTable(Sequence[Sample]):
    """Some rows of a table, each made into a sample on request.

    Forked workers share its memory. They would each end by copying a list of Python objects.

    Attributes:
        folder: Where the images' paths start.
        columns: What :func:`to_columns` returned.
        rows: The rows in use, in order.
    """

    folder: Path
    columns: pa.Table
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, key: int) -> Sample: ...

    @overload
    def __getitem__(self, key: slice) -> list[Sample]: ...

    def __getitem__(self, key: int | slice) -> Sample | list[Sample]:
        if isinstance(key, slice):
            return list(replace(self, rows=self.rows[key]))
        return self._sample(self.columns.slice(self.rows[key], 1).to_pylist()[0])

    def __iter__(self) -> Iterator[Sample]:
        for chunk in self._chunks(self.columns):
            yield from map(self._sample, chunk.to_pylist())

    def truth(self) -> Iterator[tuple[str, int]]:
        """Yield each id and label, which is much faster than making the samples."""
        for chunk in self._chunks(self.columns.select(["id", "label"])):
            ids = map(os.fsdecode, chunk["id"].to_numpy().tolist())
            yield from zip(ids, chunk["label"].to_numpy().tolist(), strict=True)

    def column(self, name: str) -> pa.Array:
        """Return the ``id``, ``label``, ``image`` or ``boxes`` of the rows in use."""
        return self.columns[name].take(self.rows).combine_chunks()

    def boxed(self) -> "SampleTable":
        """Return the samples that have boxes."""
        has_boxes = self.columns["boxes"].is_valid().to_numpy()
        return replace(self, rows=self.rows[has_boxes[self.rows]])

    def without_boxes(self) -> "SampleTable":
        """Return the same samples with no masks."""
        nothing = pa.nulls(len(self.columns), BOXES)
        columns = self.columns.drop_columns("boxes").append_column("boxes", nothing)
        return replace(self, columns=columns)

    def _chunks(self, columns: pa.Table) -> Iterator[pa.Table]:
        for start in range(0, len(self), _CHUNK_SIZE):
            yield columns.take(self.rows[start : start + _CHUNK_SIZE])

    def _sample(self, row: dict[str, Any]) -> Sample:
        boxes = None if row["boxes"] is None else Boxes(tuple(map(tuple, row["boxes"])))
        image = self.folder / os.fsdecode(row["image"])
        return Sample(os.fsdecode(row["id"]), row["label"], image, boxes)


def count_masks(samples: Sequence[Sample]) -> int:
    """Return how many of the samples have a mask."""
    if isinstance(samples, SampleTable):
        return len(samples.boxed())
    return sum(sample.mask is not None for sample in samples)


def annotations(samples: Sequence[Sample]) -> Iterator[tuple[Any, ...]]:
    """Yield each sample's id, label and objects."""
    if isinstance(samples, SampleTable):
        return samples.truth()
    return ((sample.id, sample.label, *sample.objects) for sample in samples)
