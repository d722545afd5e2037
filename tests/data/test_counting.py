import pytest
import torch

from lightning_xai.core import InputError
from lightning_xai.data import Counting

RED = torch.tensor([1.0, 0, 0])[:, None, None]


def images(split="train", **options):
    return Counting(60, 60, 60, image_size=12, **options).dataset(split).batch(range(60))


def test_the_label_counts_the_red_cells_and_the_mask_covers_them():
    batch = images()
    red = (batch.images == RED).all(1)
    assert torch.equal(red, batch.masks[:, 0])
    assert torch.equal(red.sum((1, 2)), batch.labels * 4**2)
    assert batch.labels.bincount().tolist() == [6] * 10


def test_cells_are_flat_and_take_seven_colours_in_every_place():
    batch = images()
    cells = batch.images[:, :, ::4, ::4]
    assert torch.equal(cells.repeat_interleave(4, 2).repeat_interleave(4, 3), batch.images)
    assert len(cells.movedim(1, -1).reshape(-1, 3).unique(dim=0)) == 7
    assert batch.masks[batch.labels < 5].any(0).all()


def test_the_images_depend_on_their_own_seed_and_split_alone():
    first = images().images
    torch.manual_seed(1)
    assert torch.equal(images().images, first)
    assert not torch.equal(images(seed=1).images, first)
    assert not torch.equal(images("test").images, first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": 32}, "3×3 grid does not divide"),
        ({"crop_scale": 0.5}, "changes the count"),
        ({"crop_fraction": 0.9}, "changes the count"),
        ({"test_size": 0}, "test_size is 0"),
    ],
)
def test_settings_that_would_spoil_the_task_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Counting(**options)
