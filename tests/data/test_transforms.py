"""The transforms give the pixels that the library's own pipeline gives for the same seed."""

import cv2
import numpy as np
import pytest

from lightning_xai.data.transforms import Transform, albumentations, training_transform


@pytest.mark.parametrize("layers", [(), (1,), (3,), (6,)])
@pytest.mark.parametrize("shape", [(24, 24), (16, 16), (9, 70), (50, 31)])
@pytest.mark.parametrize("jitter", [0, 0.3])
def test_training_views_are_those_of_a_plain_pipeline(shape, layers, jitter):
    steps = [
        albumentations.RandomResizedCrop(
            (16, 16),
            scale=(0.3, 1),
            mask_interpolation=cv2.INTER_NEAREST_EXACT,
            area_for_downscale="image",
        ),
        albumentations.HorizontalFlip(),
    ]
    if jitter:
        steps.append(albumentations.ColorJitter(jitter, jitter, jitter, hue=0, p=1))
    plain = Transform(albumentations.Compose(steps), 16, 16, is_random=True)
    ours = training_transform(16, 0.3, True, jitter)
    random = np.random.default_rng(0)
    image = random.integers(0, 256, (*shape, 3), np.uint8)
    mask = random.integers(0, 2, (*shape, *layers), np.uint8)
    for seed in range(20):
        for found, wanted in zip(ours(image, mask, seed), plain(image, mask, seed), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
