"""One labelled image, before it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from lightning_xai.core.errors import DataError
from lightning_xai.data.bit_depth import Scaling
from lightning_xai.data.images import Frame, decode_image, read_mask
from lightning_xai.data.transforms import resize_mask

Source = Path | np.ndarray | Callable[[], np.ndarray]


@dataclass(frozen=True, slots=True)
class Recipe:
    """A callable source whose result is known by its inputs, and so is hashed without a call.

    Attributes:
        make: Returns the pixels.
        settings: Plain values that, with the file, fix them.
        file: What it reads, if anything.
    """

    make: Callable[[], np.ndarray]
    settings: object
    file: Path | None = None

    def __call__(self) -> np.ndarray:
        """Return the pixels."""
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
    """An image with its truth. A callable source takes no arguments and must be picklable.

    Attributes:
        id: A name that is unique in the dataset, and the same on every machine.
        label: The class index.
        image: A file, (H, W, 3) uint8 pixels, or a callable that returns them.
        mask: Where the object is, if known: a file, an (H, W) array that is not zero inside,
            a callable that returns one, or boxes.
        objects: For an image of several objects, their different classes. The mask is then
            (H, W, K), with a layer for each.
    """

    id: str
    label: int
    image: Source
    mask: Source | Boxes | None = None
    objects: tuple[int, ...] = ()

    def read(
        self, min_side: int | None = None, scaling: Scaling | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the pixels, perhaps decoded smaller, and a 0/1 uint8 mask of the same size."""
        if isinstance(self.image, Path):
            image, frame = decode_image(self.image, min_side, scaling)
        else:
            image = self.image() if callable(self.image) else self.image
            frame = Frame(image.shape[0], image.shape[1])
        if self.mask is None:
            return image, None
        if isinstance(self.mask, Boxes):
            mask = self.mask.draw(frame)
        elif isinstance(self.mask, Path):
            mask = read_mask(self.mask)
        else:
            mask = self.mask() if callable(self.mask) else self.mask
        if (mask.shape[:2] if self.objects else mask.shape) != frame.shape:
            name = self.image if isinstance(self.image, Path) else self.id
            file = f" {self.mask}" if isinstance(self.mask, Path) else ""
            raise DataError(
                f"{name} is {frame.shape[1]} × {frame.shape[0]} pixels as a viewer shows it, but "
                f"its mask{file} is {mask.shape[1]} × {mask.shape[0]}. Save both at one size and "
                "the same way up."
            )
        return image, resize_mask((mask != 0).view(np.uint8), image.shape[0], image.shape[1])
