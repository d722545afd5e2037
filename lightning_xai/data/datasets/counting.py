"""The counting task, on which the right explanation is known."""

from functools import partial
from typing import Any

import numpy as np

from lightning_xai.core import InputError, derive_seed, require_positive
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.sample import LazyArray, Sample
from lightning_xai.data.splits import Split

_SIDE = 3
_CELLS = _SIDE**2
# Red, then green, blue, yellow, cyan, magenta and violet.
_COLORS = np.frombuffer(
    bytes.fromhex("ff0000 00ff00 0000ff ffff00 00ffff ff00ff 8000ff"), np.uint8
).reshape(-1, 3)


class Counting(ImageDataModule):
    """A 3×3 grid of colours. The label is the number of red cells, and the mask covers them.

    Section 3.2 of "Vision DiffMask: Faithful Interpretation of Vision Transformers with
    Differentiable Patch Masking". Each count from 0 to 9 is equally common. There are few grids
    with 7 to 9 red cells, so the splits share those.

    Args:
        train_size: Training images.
        val_size: Validation images.
        test_size: Test images.
        seed: Fixes the images. The training seed does not change them.
        image_size: The side of each image, in pixels: 48, or a trained model's own. It is three
            times the classifier's patch size.
        crop_scale: Must stay 1, because a crop changes the count.
        flip: Mirror half the training images from left to right.
        cache: Keep the images in memory once drawn.
        crop_fraction: Must stay 1, for the same reason.

    Example:
        >>> batch = Counting().dataset("test").batch([2, 7])
        >>> batch.labels, batch.masks.sum((1, 2, 3)) // 16**2
        (tensor([2, 7]), tensor([2, 7]))
    """

    default_image_size = 48

    def __init__(
        self,
        train_size: int = 4000,
        val_size: int = 500,
        test_size: int = 1000,
        seed: int = 0,
        image_size: int | None = None,
        crop_scale: float = 1.0,
        flip: bool = False,
        cache: bool = True,
        crop_fraction: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(
            image_size=image_size,
            crop_scale=crop_scale,
            flip=flip,
            cache=cache,
            crop_fraction=crop_fraction,
            **options,
        )
        require_positive(train_size=train_size, val_size=val_size, test_size=test_size)
        if crop_scale < 1 or self.crop_fraction < 1:
            raise InputError(
                "A crop of the counting task cuts off cells, and so changes the count. Set "
                "crop_scale and crop_fraction to 1."
            )
        self.sizes: dict[Split, int] = {"train": train_size, "val": val_size, "test": test_size}
        self.seed = seed

    @property
    def class_names(self) -> list[str]:
        """The number of red cells."""
        return [f"{count} red" for count in range(_CELLS + 1)]

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the grids. Each is drawn when it is first read."""
        return {
            split: [self._sample(split, index) for index in range(size)]
            for split, size in self.sizes.items()
        }

    def _check_view(self) -> None:
        if self.image_size % _SIDE:
            raise InputError(
                f"image_size is {self.image_size}, which the 3×3 grid does not divide. Give three "
                "times the classifier's patch size, such as 48."
            )

    def _sample(self, split: Split, index: int) -> Sample:
        count = index % self.num_classes
        grid = count, self.image_size // _SIDE, derive_seed(self.seed, "counting", split, index)
        name = f"counting{self.seed}/{split}/{index:06d}"
        image, mask = (LazyArray(partial(draw, *grid), (name, count)) for draw in (_image, _mask))
        return Sample(name, count, image, mask)


def _color_numbers(count: int, cell_size: int, seed: int) -> np.ndarray:
    generator = np.random.default_rng(seed)
    cells = generator.integers(1, len(_COLORS), _CELLS)
    cells[generator.permutation(_CELLS)[:count]] = 0
    return cells.reshape(_SIDE, _SIDE).repeat(cell_size, 0).repeat(cell_size, 1)


def _image(count: int, cell_size: int, seed: int) -> np.ndarray:
    return _COLORS.take(_color_numbers(count, cell_size, seed), axis=0)


def _mask(count: int, cell_size: int, seed: int) -> np.ndarray:
    return _color_numbers(count, cell_size, seed) == 0
