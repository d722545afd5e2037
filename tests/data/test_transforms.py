"""The transforms give the pixels that the library's own pipeline gives for the same seed."""

import random

import cv2
import numpy as np
import pytest

from lightning_xai.data.transforms import TrainingTransform


@pytest.mark.parametrize("layers", [(), (1,), (3,), (6,)])
@pytest.mark.parametrize("shape", [(24, 24), (16, 16), (9, 70), (50, 31)])
@pytest.mark.parametrize("jitter", [0, 0.3])
def test_training_views_are_those_of_a_plain_pipeline(shape, layers, jitter, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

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
    plain, ours = albumentations.Compose(steps), TrainingTransform(16, 0.3, True, jitter)
    draw = np.random.default_rng(0)
    image = draw.integers(0, 256, (*shape, 3), np.uint8)
    mask = draw.integers(0, 2, (*shape, *layers), np.uint8)
    for seed in range(20):
        plain.set_random_state(np.random.default_rng(seed), random.Random(seed))
        wanted = plain(image=image, mask=mask)
        for found, name in zip(ours(image, mask, seed), ("image", "mask"), strict=True):
            np.testing.assert_array_equal(found, wanted[name], strict=True)
