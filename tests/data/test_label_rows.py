"""Labels that are rows of numbers, from samples to splits and batches."""

import numpy as np
import pytest
import torch

from lightning_xai.core import DataError, InputError
from lightning_xai.data import ImageDataModule, Sample
from lightning_xai.data.splits import SPLITS, Annotation, balanced_order, stratified_split


class Rows(ImageDataModule):
    def __init__(self, rows, task, groups=None, **options):
        super().__init__(image_size=8, **options)
        self.rows, self.task, self.groups = rows, task, groups or [None] * len(rows)
        self.held_out = {"test": 0.2, **self.held_out}

    @property
    def class_names(self):
        return ["a", "b", "c"]

    def list_samples(self):
        pixels = np.random.default_rng(0).integers(0, 256, (len(self.rows), 8, 8, 3), np.uint8)
        return {
            "train": [
                Sample(str(at), row, pixels[at], group=self.groups[at])
                for at, row in enumerate(self.rows)
            ]
        }


def annotated(rows):
    return [Annotation(str(at), tuple(row)) for at, row in enumerate(rows.tolist())]


def tags(count=1000, seed=0):
    """Labels of very different frequencies. The last is on three images."""
    rows = np.random.default_rng(seed).random((count, 6)) < [0.5, 0.3, 0.1, 0.05, 0.02, 0]
    rows[[3, 20, 41], -1] = True
    return rows.astype(float)


def ids(data, split):
    return [int(sample.id) for sample in data.dataset(split).samples]


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_batches_hold_each_images_own_row(task):
    rows = tags(60)[:, :3].astype(int) if task == "multilabel" else np.arange(180).reshape(60, 3)
    data = Rows(rows, task)
    for batch in (next(iter(data.train_dataloader())), data.preview(4)):
        assert batch.labels.dtype == torch.float32
        assert batch.labels.tolist() == rows[list(map(int, batch.ids))].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_each_label_is_held_out_in_proportion_and_a_rare_one_reaches_every_split(seed):
    rows = tags(seed=seed)
    test = stratified_split(annotated(rows), 0.2, seed)
    val = stratified_split(annotated(rows[~test]), 0.125, seed)
    assert (test.sum(), val.sum()) == (200, 100)
    assert np.abs(rows[test].sum(0) - 0.2 * rows.sum(0)).max() <= 4
    assert [part[:, -1].sum() for part in (rows[test], rows[~test][val])] == [1, 1]


def test_a_regression_is_held_out_from_each_tenth_of_its_values():
    values = np.random.default_rng(0).lognormal(size=(200, 1))
    held = stratified_split(annotated(values), 0.1, 0)
    assert held[values[:, 0].argsort()].reshape(10, 20).sum(1).tolist() == [2] * 10


def test_a_short_prefix_has_every_label_and_every_tenth():
    rows = tags()
    order = balanced_order(annotated(rows), 0)
    assert sorted(order) == list(range(len(rows)))
    assert rows[order[:7]].any(0).all()
    assert not rows[order[:7]].any(1).all()
    values = np.random.default_rng(0).permutation(100)[:, None] + 0.5
    assert sorted(values[balanced_order(annotated(values), 0)[:10], 0] // 10) == list(range(10))


def test_the_order_of_the_listing_changes_nothing():
    samples = annotated(tags(100))
    held = stratified_split(samples, 0.2, 0)
    assert (stratified_split(samples[::-1], 0.2, 0)[::-1] == held).all()
    assert [99 - at for at in balanced_order(samples[::-1], 0)] == balanced_order(samples, 0)


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_a_group_stays_in_one_split(task):
    rows = {"multiclass": [0, 1, 2] * 40, "multilabel": tags(120)[:, :3]}
    rows["regression"] = np.random.default_rng(0).random((120, 3))
    data = Rows(rows[task], task, [f"p{at // 4}" for at in range(120)])
    patients = [{at // 4 for at in ids(data, split)} for split in SPLITS]
    assert list(map(len, patients)) == [21, 3, 6]


def test_new_images_join_the_split_in_which_a_model_saw_their_group():
    groups = [f"p{at % 30}" for at in range(120)]
    before = Rows(tags(120)[:60, :3], "multilabel", groups)
    after = Rows(tags(120)[:, :3], "multilabel", groups, split_seed=1)
    after = after.for_history(before.history_after_training())
    for split in SPLITS:
        assert {at % 30 for at in ids(after, split)} == {at % 30 for at in ids(before, split)}


def test_the_hashes_change_with_a_fraction_of_one_target():
    rows = np.arange(90.0).reshape(30, 3)
    first, same = (Rows(rows.copy(), "regression").describe() for _ in range(2))
    rows[4, 2] += 0.25
    other = Rows(rows, "regression").describe()
    for key in ("digest", "contents"):
        assert first[key] == same[key] != other[key]


@pytest.mark.parametrize(
    ("task", "label"),
    [
        ("multiclass", (0, 1, 0)),
        ("multilabel", 1),
        ("multilabel", (0, 1)),
        ("multilabel", (0, 2, 1)),
        ("regression", 0.5),
        ("regression", (0, 1, float("nan"))),
    ],
)
def test_a_label_of_the_wrong_kind_is_named(task, label):
    with pytest.raises(DataError, match=f"0 has the label .* is {task}. Give"):
        Rows([label] * 10, task).setup()


def test_a_model_of_another_task_is_refused():
    data = Rows(tags(60)[:, :3], "multilabel")
    assert data.for_task(None) is data.for_task("multilabel") is data
    with pytest.raises(InputError, match=r"is a regression one.*for a multi-label model"):
        data.for_task("regression")
