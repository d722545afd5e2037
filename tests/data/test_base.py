from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_xai.core import DataError, InputError
from lightning_xai.data import CIFAR10, CUB, Cars, ImageDataModule, Imagenette, Pets, Sample
from lightning_xai.data.sample import LazyArray, pixels_of
from lightning_xai.data.splits import stratified_split
from tests.data.layouts import object_mask, picture

pytestmark = [
    # Advice on the number of workers, which depends on the machine.
    pytest.mark.filterwarnings("ignore:.*(many workers|worker processes in total)"),
    # Python 3.12 warns of every fork in a process that has threads.
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    # Lightning uses a class that torch has deprecated.
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]

NOISE = np.random.default_rng(0).integers(256, size=(32, 40, 3), dtype=np.uint8)


def alike(image, number):
    """Show the same pixels under a hash of their own, so that they do not count as copies."""
    return LazyArray(partial(pixels_of, image), number)


class Listed(ImageDataModule):
    class_names = ("a", "b", "c", "d")

    def __init__(self, image=NOISE, mask=lambda number: None, count=20, **options):
        super().__init__(**{"image_size": 16, "batch_size": 4, **options})
        self.samples = [
            Sample(str(at), at % 4, alike(image, at), mask(at)) for at in range(count + 7)
        ]

    def list_samples(self):
        return {"train": self.samples[7:], "test": self.samples[:7]}


def epoch(loader, number):
    loader.sampler.set_epoch(number)
    batches = list(loader)
    return [name for one in batches for name in one.ids], torch.cat([one.images for one in batches])


def ids(data, split):
    return [sample.id for sample in data.dataset(split).samples]


def on_rank(data, rank, world_size):
    strategy = SimpleNamespace(root_device=torch.device("cpu"))
    data.trainer = SimpleNamespace(global_rank=rank, world_size=world_size, strategy=strategy)
    return data


def test_augmentations_differ_across_workers_and_epochs_and_repeat_with_the_seed(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")
    loader = Listed(num_workers=2).train_dataloader()
    (first_ids, first), (second_ids, second) = epoch(loader, 0), epoch(loader, 1)
    # Every sample holds the same pixels, so only augmentation can tell two results apart.
    assert len(torch.cat([first, second]).unique(dim=0)) == 32
    assert first_ids != second_ids

    again_ids, again = epoch(Listed().train_dataloader(), 1)
    assert again_ids == second_ids
    assert torch.equal(again, second)

    monkeypatch.setenv("PL_GLOBAL_SEED", "4")
    other_ids, other = epoch(Listed().train_dataloader(), 1)
    assert other_ids != second_ids
    assert len(torch.cat([other, second]).unique(dim=0)) == 32


def test_loading_leaves_torchs_random_stream_alone():
    state = torch.get_rng_state()
    epoch(Listed().train_dataloader(), 0)
    assert torch.equal(torch.get_rng_state(), state)


class Recorder(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch.ids, batch.images.sum().item()))
        return self.weight * batch.images.mean()

    def validation_step(self, batch):
        pass

    def predict_step(self, batch):
        return batch.ids

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", **quiet, **options)


# The resumed run writes into the first one's folder, as a real one does.
@pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty")
@pytest.mark.parametrize("after_validation", [False, True])
def test_a_resumed_run_sees_what_an_unbroken_one_does(tmp_path, after_validation):
    whole, resumed = Recorder(), Recorder()
    saver = ModelCheckpoint(
        tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=not after_validation
    )
    trainer(max_epochs=4, callbacks=saver).fit(whole, Listed())
    trainer(max_epochs=4, callbacks=saver).fit(
        resumed, Listed(num_workers=1), ckpt_path=tmp_path / "epoch=1.ckpt"
    )
    assert resumed.seen == whole.seen[8:]


def test_predict_covers_the_test_split():
    batches = trainer(enable_checkpointing=False).predict(Recorder(), Listed())
    assert [name for batch in batches for name in batch] == list("0123456")


@pytest.mark.parametrize("num_workers", [0, 1])
def test_an_unreadable_image_gives_one_short_message(tmp_path, num_workers):
    (tmp_path / "bad.jpg").write_text("<html>")
    data = Listed(num_workers=num_workers)
    data.samples[0] = Sample("bad", 0, tmp_path / "bad.jpg")
    with pytest.raises(DataError) as raised:
        list(data.test_dataloader())
    assert str(raised.value).startswith(f"{tmp_path / 'bad.jpg'} is damaged")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "options",
    [{}, {"cache": True}, {"crop_scale": 1.0, "resize": "squash"}, {"crop_fraction": 0.7}],
)
def test_masks_move_with_their_images(options):
    image, mask = (np.repeat(np.repeat(one, 4, 0), 4, 1) for one in (picture(0), object_mask()))
    data = Listed(image, lambda number: mask, image_size=32, **options)
    for batch in [*data.train_dataloader(), *data.test_dataloader()]:
        brightness = batch.images[:, :1]
        assert batch.masks[brightness > 0.8].all()
        assert not batch.masks[brightness < 0.2].any()
        assert torch.equal(batch.objects[:, 0] == batch.labels, batch.masks.flatten(1).any(1))


def test_images_without_a_region_get_no_object():
    data = Listed(mask=lambda number: [object_mask(), None, np.zeros((32, 40))][number % 3])
    batch = next(iter(data.test_dataloader()))
    assert batch.objects.tolist() == [[0], [-1], [-1], [3]]
    assert batch.masks.flatten(1).any(1).tolist() == [True, False, False, True]
    assert next(iter(Listed().test_dataloader())).masks is None


def test_evaluation_takes_the_centre_in_unit_range():
    batch = Listed(image_size=16, crop_fraction=0.5).preview(1)
    assert torch.equal(batch.images[0].permute(1, 2, 0), torch.tensor(NOISE[8:24, 12:28]) / 255)


@pytest.mark.parametrize(
    ("height", "options"),
    [
        (200, {"crop_scale": 0.5}),
        (200, {"cache": True}),
        (8, {"crop_scale": 1, "resize": "squash"}),
    ],
)
def test_downscaling_is_antialiased(height, options):
    stripes = np.zeros((height, 211, 3), np.uint8)
    stripes[:, ::2] = 255
    data = Listed(stripes, **options)
    for loader in (data.train_dataloader(), data.test_dataloader()):
        assert (next(iter(loader)).images - 0.5).abs().max() < 0.15


def test_flip_and_jitter_act_only_when_asked():
    plain = {"crop_scale": 1.0, "flip": False, "resize": "squash"}
    view = Listed(**plain).preview(1).images
    assert (epoch(Listed(**plain).train_dataloader(), 0)[1] == view).all()
    flipped = epoch(Listed(**plain | {"flip": True}).train_dataloader(), 0)[1]
    assert torch.equal(flipped.unique(dim=0), torch.cat([view, view.flip(3)]).unique(dim=0))
    assert (
        len(epoch(Listed(**plain, color_jitter=0.4).train_dataloader(), 0)[1].unique(dim=0)) == 16
    )


def test_the_cache_reads_each_image_once():
    reads = []
    loader = Listed(lambda: reads.append(1) or NOISE, cache=True, batch_size=6).train_dataloader()
    first, second = epoch(loader, 0)[1], epoch(loader, 1)[1]
    assert len(reads) == 18
    assert torch.equal(first, epoch(Listed(batch_size=6).train_dataloader(), 0)[1])
    assert not torch.equal(first, second)


@pytest.mark.parametrize(("batch_size", "sizes"), [(17, [17]), (6, [6, 6, 6]), (64, [18])])
def test_training_drops_a_short_batch_unless_it_is_alone(batch_size, sizes):
    assert [len(batch.ids) for batch in Listed(batch_size=batch_size).train_dataloader()] == sizes


def test_shards_are_equal_in_training_and_exact_in_evaluation():
    ranks = [on_rank(Listed(batch_size=8), rank, 4) for rank in range(4)]
    train = [epoch(data.train_dataloader(), 0)[0] for data in ranks]
    assert [len(shard) for shard in train] == [4] * 4
    assert len({name for shard in train for name in shard}) == 16
    test = [name for data in ranks for name in epoch(data.test_dataloader(), 0)[0]]
    assert sorted(test) == list("0123456")
    with pytest.raises(DataError, match="val split holds 2 and needs at least 4 on 4 devices"):
        ranks[0].setup("fit")


@pytest.mark.parametrize(
    ("module", "classes", "held"),
    [
        (Pets, 37, 736),
        (Cars, 196, 815),
        (CUB, 200, 1199),
        (Imagenette, 10, 969),
        (CIFAR10, 10, 5000),
    ],
)
def test_validation_has_the_published_size_and_every_class_in_proportion(module, classes, held):
    total = module.published_sizes[0]
    samples = [Sample(str(at), int(classes * (at / total) ** 1.2), NOISE) for at in range(total)]
    is_held = stratified_split(samples, module.default_val_fraction, seed=0)
    val = [samples[at] for at in np.flatnonzero(is_held)]
    assert (len(is_held), len(val)) == (total, held)
    taken = Counter(sample.label for sample in val)
    for label, count in Counter(sample.label for sample in samples).items():
        assert abs(taken[label] - count * held / total) < 1


def test_splits_follow_the_split_seed_and_not_the_training_seed_or_the_listing(monkeypatch):
    val = ids(Listed(count=100), "val")
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    backwards = Listed(count=100)
    backwards.samples[7:] = backwards.samples[:6:-1]
    assert set(ids(backwards, "val")) == set(val)
    assert not set(ids(backwards, "train")) & set(val)
    assert set(ids(Listed(count=100, split_seed=1), "val")) != set(val)


@pytest.mark.parametrize(("limit", "counts"), [(3, [1, 1, 1]), (10, [2, 2, 3, 3])])
def test_limit_is_balanced_and_nested(limit, counts):
    data = Listed(count=100, limit=limit)
    assert sorted(Counter(one.label for one in data.dataset("train").samples).values()) == counts
    assert set(ids(data, "train")) < set(ids(Listed(count=100, limit=limit + 1), "train"))


def test_preview_is_fixed_spread_and_prefers_masks():
    data = Listed(mask=lambda at: object_mask() if at % 4 < 2 else None, val_fraction=0.4)
    batch = data.preview(6)
    assert batch.ids == data.preview(6).ids
    assert set(batch.ids) <= set(ids(data, "val"))
    assert (batch.objects[:, 0] >= 0).tolist() == [True] * 4 + [False] * 2
    assert set(batch.labels[:2].tolist()) == {0, 1}
    assert set(batch.labels[4:].tolist()) == {2, 3}


def test_the_digest_notices_an_id_or_a_label():
    description = Listed().describe()
    assert description == Listed(image_size=8).describe()
    assert description["train"] == {"images": 18, "masks": 0, "missing": 0}
    for changed in (Sample("other", 0, NOISE), Sample("0", 1, NOISE)):
        data = Listed()
        data.samples[0] = changed
        assert data.describe()["digest"] != description["digest"]


@pytest.mark.parametrize(
    "option",
    [
        {"image_size": 0},
        {"batch_size": 1},
        {"num_workers": -1},
        {"limit": 0},
        {"limit": 1},
        {"val_fraction": 1.0},
        {"crop_scale": 0},
        {"crop_fraction": 1.5},
        {"color_jitter": -0.1},
        {"resize": "pad"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(InputError, match=next(iter(option))):
        Listed(**option).train_dataloader()
