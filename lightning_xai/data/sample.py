"""A labelled image before it is read, and a table that holds many in little memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from lightning_xai.core.errors import DataError
from lightning_xai.data.bit_depth import Scaling
from lightning_xai.data.images import ColourProfiles, Frame, array_pixels, decode_image
from lightning_xai.data.masks import read_mask
from lightning_xai.data.transforms import resize_mask

PixelSource = Path | np.ndarray | Callable[[], np.ndarray]
#: The index of a class, or a number for each label or regression target.
Label = int | tuple[float, ...]

_BOXES = pa.list_(pa.list_(pa.float64(), 4))
# Names are bytes, because a file's name need not be valid text.
_NAME = pa.large_binary()
_SCHEMA = pa.schema({"id": _NAME, "label": pa.int64(), "file": _NAME, "boxes": _BOXES})
_CHUNK_SIZE = 16_384


@dataclass(frozen=True, slots=True)
class LazyArray:
    """A callable source whose result is known by its inputs, and so is hashed without a call.

    Attributes:
        make: Returns the pixels. It may return an image and its mask as a pair. A sample that has
            it as both then makes the two in one go.
        settings: Plain values that, with the file, fix them.
        file: What it reads, if anything.
    """

    make: Callable[[], Any]
    settings: object
    file: Path | None = None

    def __call__(self) -> Any:
        """Return what ``make`` does."""
        return self.make()


@dataclass(frozen=True, slots=True)
class Boxes:
    """A region made of rectangles.

    Attributes:
        corners: Left, top, right and bottom edges of each, from 0, in the file's stored pixels.
    """

    corners: tuple[tuple[float, float, float, float], ...]

    def fit(self, height: int, width: int) -> bool:
        """Say whether the boxes lie in an image, give or take a hundredth and a pixel."""
        right, bottom = 1.01 * width + 1, 1.01 * height + 1
        return all(box[2] <= right and box[3] <= bottom for box in self.corners)

    def draw(self, frame: Frame) -> np.ndarray:
        """Return the boxes' union as an upright mask, cut off at the image's edges."""
        mask = np.zeros((frame.height, frame.width), np.uint8)
        for box in self.corners:
            left, top, right, bottom = (max(0, round(edge)) for edge in box)
            mask[top:bottom, left:right] = 1
        return frame.upright(Image.fromarray(mask))


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """An image with its annotations. A callable source takes no arguments and must be picklable.

    Attributes:
        id: A name that is unique in the dataset, and the same on every machine.
        label: The class index. For multi-label data, a 1 or a 0 for each class; for a regression,
            the value of each target. Such a row is kept as a tuple of floats.
        image: A file, an (H, W, C) array, or a callable that returns one. An array holds uint8,
            float32 in [0, 1], or a scan's values in any other type.
        mask: Where the object is, if known: a file, an (H, W) array that is not zero inside,
            a callable that returns one, or boxes.
        objects: For an image of several objects, their different classes. The mask is then
            (H, W, K), with a layer for each.
        group: Such as a patient. Splits that are drawn keep the images of one group together.
    """

    id: str
    label: Label
    image: PixelSource
    mask: PixelSource | Boxes | None = None
    objects: tuple[int, ...] = ()
    group: str | None = None

    def __post_init__(self) -> None:
        row: Any = self.label
        if isinstance(row, tuple | list) or getattr(row, "ndim", 0) == 1:
            object.__setattr__(self, "label", tuple(map(float, row)))

    def read(
        self,
        min_side: int | None = None,
        scaling: Scaling | None = None,
        profiles: ColourProfiles | None = None,
        channels: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the pixels, perhaps decoded smaller, and a 0/1 uint8 mask of the same size."""
        return self.read_with_frame(min_side, scaling, profiles, channels)[:2]

    def read_with_frame(
        self,
        min_side: int | None,
        scaling: Scaling | None,
        profiles: ColourProfiles | None,
        channels: int | None,
    ) -> tuple[np.ndarray, np.ndarray | None, Frame]:
        """As :meth:`read`, with the picture's full size too."""
        mask: Any = self.mask
        made: Any = None
        if isinstance(self.image, Path):
            image, frame = decode_image(self.image, min_side, scaling, profiles, channels)
        else:
            made = self.image() if callable(self.image) else self.image
            values = made[0] if isinstance(made, tuple) else made
            image = array_pixels(values, self.id, scaling, channels)
            frame = Frame(image.shape[0], image.shape[1])
        if mask is None:
            return image, None, frame
        if isinstance(mask, Boxes):
            mask = mask.draw(frame)
        elif isinstance(mask, Path):
            mask = read_mask(mask)
        elif callable(mask):
            made = made if mask is self.image else mask()
            mask = made[1] if isinstance(made, tuple) else made
        if (mask.shape[:2] if self.objects else mask.shape) != frame.shape:
            name = self.image if isinstance(self.image, Path) else self.id
            file = f" {self.mask}" if isinstance(self.mask, Path) else ""
            raise DataError(
                f"{name} is {frame.shape[1]} × {frame.shape[0]} pixels as a viewer shows it, but "
                f"its mask{file} is {mask.shape[1]} × {mask.shape[0]}. Save both at one size and "
                "the same way up."
            )
        mask = resize_mask((mask != 0).view(np.uint8), image.shape[0], image.shape[1])
        return image, mask, frame


def pixels_of(source: np.ndarray | Callable[[], np.ndarray]) -> np.ndarray:
    """Return the array, or call for it."""
    return np.asarray(source() if callable(source) else source)


def to_columns(samples: Sequence[Sample], folder: Path | None = None) -> pa.Table:
    """Tabulate ids, labels, files and boxes. Paths start from ``folder``, or are absolute."""
    start = len(bytes(folder.absolute() / "x")) - 1 if folder else 0
    images = [sample.image for sample in samples]
    labels = [one.label if isinstance(one.label, tuple) else int(one.label) for one in samples]
    schema = _SCHEMA
    if labels and isinstance(labels[0], tuple):
        schema = schema.set(1, pa.field("label", pa.list_(pa.float64(), len(labels[0]))))
    columns = {
        "id": [str(sample.id).encode(errors="surrogateescape") for sample in samples],
        "label": labels,
        "file": [bytes(i.absolute())[start:] if isinstance(i, Path) else None for i in images],
        "boxes": [one.mask.corners if isinstance(one.mask, Boxes) else None for one in samples],
    }
    return pa.table(columns, schema)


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
        for start in range(0, len(self), _CHUNK_SIZE):
            chunk = self.columns.take(self.rows[start : start + _CHUNK_SIZE])
            yield from map(self._sample, chunk.to_pylist())

    def to_columns(self) -> pa.Table:
        """Return the rows in use with absolute paths, without making their samples."""
        table = self.columns.select(_SCHEMA.names).take(self.rows)
        folder, slash = (pa.scalar(os.fsencode(s), _NAME) for s in (self.folder.resolve(), os.sep))
        files = pc.binary_join_element_wise(folder, table["file"], slash)
        return table.set_column(_SCHEMA.names.index("file"), "file", files).cast(_SCHEMA)

    def boxed(self) -> "SampleTable":
        """Return the samples that have boxes."""
        has_boxes = self.columns["boxes"].is_valid().to_numpy()
        return replace(self, rows=self.rows[has_boxes[self.rows]])

    def without_boxes(self) -> "SampleTable":
        """Return the same samples with no masks."""
        nothing = pa.nulls(len(self.columns), _BOXES)
        columns = self.columns.drop_columns("boxes").append_column("boxes", nothing)
        return replace(self, columns=columns)

    def _sample(self, row: dict[str, Any]) -> Sample:
        boxes = None if row["boxes"] is None else Boxes(tuple(map(tuple, row["boxes"])))
        name = row["id"].decode(errors="surrogateescape")
        return Sample(name, row["label"], self.folder / os.fsdecode(row["file"]), boxes)
