import math

import pytest
import torch

from lightning_xai.core import InputError
from lightning_xai.data import KnownAnswer, OffCentre, Synthetic


def source():
    return Synthetic(4, 4, 24, image_size=40)


def shifts(data):
    """Return the one shift that turns each plain image and mask into the moved ones."""
    plain, moved = (one.preview(24, "test") for one in (data.source, data))
    assert (plain.ids, plain.labels.tolist()) == (moved.ids, moved.labels.tolist())
    found = []
    for before, after, mask, moved_mask in zip(
        plain.images, moved.images, plain.masks, moved.masks, strict=True
    ):
        product = torch.fft.fft2(after) * torch.fft.fft2(before).conj()
        shift = divmod(int(torch.fft.ifft2(product).real.sum(0).argmax()), 40)
        assert torch.equal(before.roll(shift, (1, 2)), after)
        assert torch.equal(mask.roll(shift, (1, 2)), moved_mask)
        found.append(tuple((step + 20) % 40 - 20 for step in shift))
    return found


def test_each_image_moves_with_its_mask_by_the_distance_in_any_direction():
    found = shifts(OffCentre(source(), distance=0.3))
    assert all(abs(math.hypot(*shift) - 12) < 0.8 for shift in found)
    assert len({(down > 0, right > 0) for down, right in found}) == 4
    assert shifts(OffCentre(source(), distance=0.3, seed=1)) != found


def test_training_images_stay_and_the_contents_tell_each_shift_apart():
    data = OffCentre(source())
    assert torch.equal(data.preview(4, "train").images, source().preview(4, "train").images)
    others = source(), data, OffCentre(source(), 0.2), OffCentre(source(), seed=1)
    assert len({one.describe()["contents"] for one in others}) == 4


def test_answers_that_were_confirmed_before_the_shift_are_refused():
    with pytest.raises(InputError, match="KnownAnswer checks its images with the model"):
        OffCentre(KnownAnswer(source()))


@pytest.mark.parametrize("distance", [0, 35, math.nan])
def test_a_distance_that_is_no_share_is_refused(distance):
    with pytest.raises(InputError, match=r"a share above 0, up to 0\.5"):
        OffCentre(source(), distance)
