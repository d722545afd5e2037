import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.data import Grid, ImageDataModule, Sample
from lightning_xai.data.splits import mixed_groups
from tests.data.layouts import object_mask, picture, shade
from tests.data.test_base import alike, ids, on_rank


class Shades(ImageDataModule):
    """Ten classes, told by colour. The last pixel's blue gives the image's number."""

    class_names = tuple("abcdefghij")

    def __init__(self, count=40, classes=10, masked=lambda number: True, **options):
        super().__init__(**{"image_size": 16, "batch_size": 3, **options})
        self.samples = []
        for at in range(count):
            image = picture(at % classes)
            image[-8:, -12:, 2] = at
            mask = object_mask() if masked(at) else None
            self.samples.append(Sample(str(at), at % classes, alike(image, at), mask))

    def list_samples(self):
        val = [replace(one, image=alike(one.image, one.id)) for one in self.samples[:5]]
        return {"train": [], "val": val, "test": self.samples}


class Reader(nn.Module):
    """Sure and right on images 0 to 19, sure and wrong up to 29, right but unsure after that."""

    def forward(self, images):
        assert not self.training
        number = (images[:, 2, -1, -1] * 255).round().long()
        answer = (number + ((number >= 20) & (number < 30))) % 10
        return nn.functional.one_hot(9 - answer, 10) * torch.where(number < 30, 9.0, 3.0)[:, None]


def members(grid, split="test"):
    return [[int(name) for name in one.split("+")] for one in ids(grid, split)]


@pytest.mark.parametrize("regions", ["cells", "masks"])
@pytest.mark.parametrize("side", [2, 3])
def test_each_cell_holds_its_members_evaluation_view_and_region(side, regions):
    source = Shades(crop_fraction=0.9)
    grid = pickle.loads(pickle.dumps(Grid(source, side, regions)))
    batch = next(iter(grid.test_dataloader()))
    assert batch.masks.shape == (3, side**2, 16 * side, 16 * side)
    assert torch.equal(batch.labels, batch.objects[:, 0])
    for row, numbers in enumerate(members(grid)[:3]):
        alone = source.dataset("test").batch(numbers)
        assert torch.equal(batch.objects[row], alone.labels)
        for cell in range(side**2):
            top, left = (16 * at for at in divmod(cell, side))
            inside = ..., slice(top, top + 16), slice(left, left + 16)
            assert torch.equal(batch.images[row][inside], alone.images[cell])
            colour = (batch.images[row, :, top, left] * 255).round().tolist()
            assert colour == list(shade(int(batch.objects[row, cell])))
            expected = torch.zeros_like(batch.masks[row, cell])
            expected[inside] = True if regions == "cells" else alone.masks[cell, 0]
            assert torch.equal(batch.masks[row, cell], expected)


@given(st.lists(st.integers(0, 30), max_size=12), st.sampled_from([4, 9]), st.integers(0, 9))
def test_groups_are_as_many_as_can_be_and_repeat_nothing(counts, size, seed):
    labels = np.repeat(range(len(counts)), counts)
    samples = [Sample(str(at), label, None) for at, label in enumerate(labels)]
    groups = mixed_groups(samples, size, seed)
    assert all(len(set(labels[group])) == len(group) == size for group in groups)
    assert len({at for group in groups for at in group}) == size * len(groups)
    # Always drawing on the largest classes is known to be best.
    left, most = Counter(labels), 0
    while len(left) >= size:
        left, most = left - Counter(dict(left.most_common(size)).keys()), most + 1
    assert len(groups) == most
    turned = mixed_groups(samples[::-1], size, seed)
    assert [[len(labels) - 1 - at for at in group] for group in turned] == groups


def test_a_frequent_class_takes_every_place():
    samples = [Sample(str(at), at * (at % 2), None) for at in range(1200)]
    groups = mixed_groups(samples, 4, 0)
    places = Counter([samples[at].label for at in group].index(0) for group in groups)
    assert all(30 < places[place] < 70 for place in range(4))


def test_the_seed_fixes_the_grids_and_fewer_are_the_start_of_more():
    grid = Grid(Shades(42))
    assert members(Grid(Shades(42), count=3)) == members(grid)[:3]
    assert members(Grid(Shades(42), seed=1)) != members(grid)
    assert set(members(grid, "val")[0]) < set(range(5))
    assert grid.describe()["test"] == {"images": 10, "masks": 10, "missing": 0, "unused": 2}
    assert grid.describe()["digest"] != Grid(Shades(42), regions="masks").describe()["digest"]


def test_masks_as_regions_leave_out_images_without_one():
    grid = Grid(Shades(masked=lambda number: number < 12), regions="masks")
    assert sorted(np.ravel(members(grid))) == list(range(12))


def test_confidence_keeps_what_the_model_gets_surely_right():
    model = Classifier(Reader(), class_names=Shades.class_names[::-1])
    grid = Grid(Shades(), confidence=0.99)
    with pytest.raises(InputError, match="pair_with"):
        grid.setup("test")
    assert grid.pair_with(model) == [(9 - label,) for label in range(10)]
    assert sorted(np.ravel(members(grid))) == list(range(20))
    assert model.training
    grid.pair_with(Classifier(Reader(), class_names=tuple("gfedcbajih")))
    with pytest.raises(DataError, match=r"in 0 images that the model.*Lower the grid's confid"):
        grid.setup("test")


def test_the_confidence_pass_is_made_once_for_a_model_and_its_images(tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_XAI_CACHE", str(tmp_path))
    passes, recognised = [], Grid._confident_in
    monkeypatch.setattr(Grid, "_confident_in", lambda *args: passes.append(1) or recognised(*args))

    def kept(*later, confidence=0.99, **options):
        grid = Grid(Shades(**options), confidence=confidence)
        network = nn.Sequential(Reader(), *later)
        grid.pair_with(Classifier(network, class_names=Shades.class_names[::-1]))
        return grid._usable("test")

    assert kept() == kept() == list(range(20))
    assert len(passes) == len(Grid.splits)
    assert kept(confidence=0.5) == [*range(20), *range(30, 40)]
    assert kept(count=12) == list(range(12))
    assert kept(nn.Tanh()) == []


def test_a_model_without_names_is_tried_at_the_grids_size():
    model = Classifier(nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 10)))
    assert len(Grid(Shades()).pair_with(model)) == 10


def test_processes_share_the_grids_exactly():
    loaders = [on_rank(Grid(Shades()), rank, 3).test_dataloader() for rank in range(3)]
    seen = [name for loader in loaders for batch in loader for name in batch.ids]
    assert sorted(seen) == sorted(ids(Grid(Shades()), "test"))


@pytest.mark.parametrize(
    ("build", "stage", "message"),
    [
        (lambda: Grid(Shades()), "fit", "no train split"),
        (lambda: Grid(Shades(classes=3)), "test", "needs 4 different classes.* has 3, in 40"),
        (lambda: Grid(Shades(limit=3)), "test", "Raise the data's limit"),
        (lambda: Grid(Shades(), side=3), "validate", "val split has 5.*Lower the grid's side"),
        (lambda: Grid(Shades(masked=lambda _: False), regions="masks"), "test", "has no masks"),
        (lambda: Grid(Grid(Shades())), "test", "images hold several"),
        (lambda: Grid(Shades(), side=1), "test", "side is 1"),
        (lambda: Grid(Shades(), count=0), "test", "count is 0"),
        (lambda: Grid(Shades(), confidence=99), "test", "confidence is 99"),
        (lambda: Grid(Shades(), regions="boxes"), "test", "regions is 'boxes'"),
    ],
)
def test_what_cannot_make_a_grid_is_refused(build, stage, message):
    with pytest.raises(InputError, match=message):
        build().setup(stage)
