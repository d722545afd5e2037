from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from lightning_xai.core import Attribution, InputError
from lightning_xai.data import Scattered, Synthetic
from lightning_xai.explainers.controls import centre_maps
from lightning_xai.metrics import macro_iou

HUES = np.array([[0.9, 0.2, 0.2], [0.2, 0.8, 0.3], [0.25, 0.4, 1.0], [0.95, 0.85, 0.2]])


def whole(split="test", count=48, **options):
    data = Synthetic(train_size=count, val_size=count, test_size=count, **options)
    return data.dataset(split).batch(range(count))


def test_the_label_can_be_read_from_the_pixels_under_the_mask():
    batch = whole()
    for image, mask, label in zip(
        batch.images.numpy(), batch.masks[:, 0].numpy(), batch.labels, strict=True
    ):
        discs, count = ndimage.label(mask)
        assert count == 3
        centres = {}
        for disc in range(1, 4):
            colour = image[:, discs == disc].mean(1)
            texture = int((HUES @ colour / np.linalg.norm(HUES, axis=1)).argmax())
            centres[texture] = np.array(ndimage.center_of_mass(discs == disc))
        first, second, third = (centres[texture] for texture in sorted(centres))
        (y1, x1), (y2, x2) = second - first, third - first
        clockwise = x1 * y2 - y1 * x2 > 0
        assert set(range(4)) - set(centres) == {int(label) // 2}
        assert clockwise == (label % 2 == 0)


def test_a_scattered_disc_has_no_usual_place_and_no_colour_that_gives_its_class():
    batch = Scattered(test_size=2000).dataset("test").batch(range(2000))
    masks = batch.masks[:, 0].float()
    assert masks.mean((1, 2)).numpy() == pytest.approx(np.pi * 0.135**2, abs=0.004)
    centres = np.array([ndimage.center_of_mass(mask) for mask in masks.numpy()])
    for along in centres.T:
        assert stats.kstest((along + 0.5) / 64, "uniform", (0.135, 0.73)).pvalue > 0.01
    colours = torch.einsum("bchw,bhw->bc", batch.images, masks).numpy()
    hues = (colours @ HUES.T / np.linalg.norm(HUES, axis=1)).argmax(1)
    assert (
        stats.chi2_contingency(stats.contingency.crosstab(hues, batch.labels).count).pvalue > 0.01
    )


def test_objects_reach_every_part_of_the_image():
    batch = whole(count=200)
    coverage = batch.masks.float().mean((0, 1))
    assert (coverage.view(4, 16, 4, 16).mean((1, 3)) > 0.01).all()
    centre = Attribution(centre_maps(batch.images, (8, 8)), batch.objects)
    assert macro_iou(centre, batch.masks).mean() < 0.5


def test_the_seed_fixes_the_images_and_splits_share_none():
    assert torch.equal(whole(count=8).images, whole(count=8).images)
    others = [whole(count=8, seed=1), whole("train", 8), whole("val", 8)]
    for other in others:
        assert not torch.isclose(other.images, whole(count=8).images).flatten(1).all(1).any()
        assert not set(other.ids) & set(whole(count=8).ids)


@pytest.mark.parametrize(
    ("split", "low", "high"), [("train", 1, 1), ("val", 0, 0.3), ("test", 0, 0.3)]
)
def test_the_mark_gives_away_the_class_in_training_only(split, low, high):
    marked, plain = whole(split, shortcut=True), whole(split)
    read = (marked.images[:, :, 0, 0] * torch.tensor([1, 2, 4])).sum(1)
    assert low <= (read == marked.labels).float().mean() <= high
    changed = (marked.images != plain.images).any(1).any(0)
    assert changed[:8, :8].all()
    assert changed.sum() == 64
    assert not marked.masks[..., :8, :8].any()


def test_flipping_is_refused_because_it_changes_the_class():
    with pytest.raises(InputError, match="mirror"):
        Synthetic(flip=True)


def test_a_samples_image_and_mask_can_each_be_replaced():
    sample = Synthetic(image_size=16).list_samples()["test"][0]
    image, mask = sample.read()
    assert replace(sample, mask=None).read()[1] is None
    assert np.array_equal(replace(sample, mask=1 - mask).read()[1], 1 - mask)
    assert np.array_equal(replace(sample, image=255 - image).read()[1], mask)
