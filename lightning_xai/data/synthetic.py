"""The built-in dataset, generated from a seed."""

from typing import Any

from lightning_xai.core import InputError, derive_seed, require_positive
from lightning_xai.data.base import ImageDataModule
from lightning_xai.data.sample import Recipe, Sample
from lightning_xai.data.scenes import CLASS_NAMES, Scene
from lightning_xai.data.splits import Split

_SMALLEST_IMAGE = 16


class Synthetic(ImageDataModule):
    """Rings of three textured discs among clutter and distractors, with exact masks.

    Each of the eight classes is a set of textures and the direction in which they run. Patches
    alone therefore give about half the answer, and their arrangement the rest.

    Args:
        train_size: Training images.
        val_size: Validation images.
        test_size: Test images.
        shortcut: Add a corner mark whose colour gives away the class in training, and is random in
            validation and test.
        seed: Fixes the images. The training seed does not change them.
        image_size: The side of each image, in pixels: 64, or a trained model's own.
        crop_scale: The least share of an image's area in a random training crop; 1 crops nothing.
        flip: Must stay off, because a mirror image belongs to another class.
        cache: Keep the images in memory once drawn.
    """

    default_image_size = 64

    def __init__(
        self,
        train_size: int = 4096,
        val_size: int = 256,
        test_size: int = 512,
        shortcut: bool = False,
        seed: int = 0,
        image_size: int | None = None,
        crop_scale: float = 1.0,
        flip: bool = False,
        cache: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(
            image_size=image_size, crop_scale=crop_scale, flip=flip, cache=cache, **options
        )
        require_positive(train_size=train_size, val_size=val_size, test_size=test_size)
        if flip:
            raise InputError(
                "A mirror image of the built-in data belongs to another class. Set flip to false."
            )
        self.sizes: dict[Split, int] = {"train": train_size, "val": val_size, "test": test_size}
        self.shortcut = shortcut
        self.seed = seed

    @property
    def class_names(self) -> list[str]:
        """The texture that is missing, and the direction of the other three."""
        return list(CLASS_NAMES)

    def list_samples(self) -> dict[Split, list[Sample]]:
        """List the scenes. Each is drawn when it is first read."""
        return {
            split: [self._sample(split, index) for index in range(size)]
            for split, size in self.sizes.items()
        }

    def _check_view(self) -> None:
        if self.image_size < _SMALLEST_IMAGE:
            raise InputError(f"image_size is {self.image_size}. Give at least {_SMALLEST_IMAGE}.")

    def _sample(self, split: Split, index: int) -> Sample:
        label = index % len(CLASS_NAMES)
        mark = None
        if self.shortcut:
            chance = derive_seed(self.seed, split, index, "mark") % len(CLASS_NAMES)
            mark = label if split == "train" else chance
        scene = Scene(label, self.image_size, derive_seed(self.seed, split, index), mark)
        name = f"seed{self.seed}{'-marked' * self.shortcut}/{split}/{index:06d}"
        settings = "scene", label, scene.seed, mark
        return Sample(name, label, Recipe(scene.image, settings), Recipe(scene.mask, settings))
