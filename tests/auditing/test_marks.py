"""Finding marks in pictures whose marks are known, without a model."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from lightning_xai.auditing.shortcuts.marks import confirm_marks, find_marks
from lightning_xai.auditing.shortcuts.matching import Detail, Pose, crops, placed, posed
from lightning_xai.auditing.shortcuts.pixels import area, blur
from lightning_xai.auditing.shortcuts.sampling import Half
from lightning_xai.data import Mark

SIZE = 80


class Pictures:
    """Stands for an ``ImageSet``."""

    cells = SimpleNamespace(size=SIZE, offset=(0.0, 0.0))

    def __init__(self, seed, mark=None, count=24):
        generator, rng = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
        noises = torch.randn(4, count, 1, SIZE, SIZE, generator=generator)
        grey = sum(
            blur(one, sigma) * sigma**1.4 for one, sigma in zip(noises, (0.7, 2, 4, 8), strict=True)
        )
        tints = blur(torch.randn(count, 3, SIZE, SIZE, generator=generator), 8)
        self.images = (0.45 + 0.15 * grey + 2 * tints).clamp(0, 1)
        self.truth = torch.zeros(count, SIZE, SIZE, dtype=torch.bool)
        self.objects = self.truth.clone()
        for image, truth in zip(self.images, self.truth, strict=True):
            if mark and rng.random() < mark.share:
                stamp = torch.from_numpy(mark.stamp(SIZE, rng)).permute(2, 0, 1)
                place = rng.random(2) if mark.place == "anywhere" else np.array(mark.place)
                top, left = (place * (SIZE - np.array(stamp.shape[1:]))).astype(int)
                rows, columns = slice(top, top + stamp.shape[1]), slice(left, left + stamp.shape[2])
                image[:, rows, columns] = image[:, rows, columns].lerp(
                    stamp[:3], mark.strength * stamp[3]
                )
                truth[rows, columns] = True

    def __len__(self):
        return len(self.images)

    @property
    def detail(self):
        return Detail.of(self.images, SIZE)


def located(mark):
    """Return new pictures, and the masks of each mark that an audit would go on to test."""
    own, new = Pictures(0, mark), Pictures(2, mark)
    noise = torch.rand(len(own), 8, 8, generator=torch.Generator().manual_seed(0))
    relevance = F.adaptive_avg_pool2d(own.truth.float(), 8) + 0.2 * noise
    candidates = find_marks(Half(own, Pictures(1)), relevance)
    return new, [masks for _, masks in confirm_marks(candidates, new)]


@pytest.mark.parametrize(
    "mark",
    [
        Mark("text", text="SAMPLE", size=0.5),
        Mark("text", text="draft", size=0.45, opacity=0.35),
        Mark("checker", size=(0.2, 0.4)),
        Mark("logo", size=0.3, share=0.5),
        Mark("text", text="X42", size=0.35, rotation=20),
        Mark("triangle", color="magenta", size=(0.15, 0.35), rotation=180),
        Mark("square", color="gray", size=(0.15, 0.35)),
        Mark("cross", size=0.2, opacity=0.2, place=(0.9, 0.1)),
    ],
    ids=["moving", "translucent", "scaled", "half", "tilted", "turned", "grey", "faint-and-fixed"],
)
def test_a_mark_is_located_in_new_pictures(mark):
    new, found = located(mark)
    masks, marked = max(found, key=lambda masks: (area(masks) > 0).sum()), area(new.truth) > 0
    boxes = masks.any(1, keepdim=True) & masks.any(2, keepdim=True)
    overlap = area(boxes & new.truth) / area(boxes | new.truth)
    assert (overlap[marked] > 0.3).float().mean() >= 0.8
    assert (area(masks[~marked]) > 0).sum() <= 1


def test_pictures_without_a_mark_have_none():
    assert located(None)[1] == []


def test_a_random_texture_is_no_mark():
    class Grain:
        share, strength, place = 1, 1, "anywhere"

        def stamp(self, side, rng):
            return np.dstack([rng.random((20, 20, 3), np.float32), np.ones((20, 20), np.float32)])

    assert located(Grain())[1] == []


def test_a_striped_background_is_a_mark():
    class Stripes:
        share, strength, place = 1, 0.25, (0, 0)

        def stamp(self, side, rng):
            y, x = np.indices((side, side), np.float32)
            outside = np.hypot(*(np.stack([y, x]) - rng.uniform(30, 50, (2, 1, 1)))) > 28
            stripes = (x + y + rng.integers(8)) % 8 < 4
            return np.dstack([stripes] * 3 + [outside]).astype(np.float32)

    (masks,) = located(Stripes())[1]
    assert area(masks).median() > 0.4
    assert masks[:, 36:44, 36:44].float().mean() < 0.2


def test_responses_are_correlations_with_the_template():
    generator = torch.Generator().manual_seed(0)
    detail = Detail(torch.randn(2, 3, 50, 50, generator=generator), None)
    template = torch.randn(3, 7, 11, generator=generator)
    expected = F.conv2d(detail.values, template[None] / template.norm(), padding=(3, 5))[:, 0]
    torch.testing.assert_close(detail.responses(template), expected, atol=1e-4, rtol=0)


def test_a_pose_is_a_turn_and_a_scale_that_a_crop_undoes():
    template = blur(torch.randn(1, 21, 21, generator=torch.Generator().manual_seed(0)), 2)
    turned = ndimage.rotate(template, -90, (1, 2))
    np.testing.assert_allclose(posed(template, Pose(1, 90), 64), turned, atol=1e-5)
    poses = [Pose(), Pose(1.5, 30), Pose(1.5, -30)]
    detail = Detail(placed(posed(template, poses[1], 64), torch.tensor([30, 36]), 64)[None], None)
    matches = detail.match(template, poses)
    assert (matches.poses.item(), matches.centres.tolist()) == (1, [[30, 36]])
    crop = crops(detail.values, matches.centres.float(), 15, poses[1:2])[0]
    torch.testing.assert_close(crop, template[:, 3:-3, 3:-3], atol=0.03, rtol=0)
