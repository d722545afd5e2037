"""A model is never scored on the images that it was trained on, whatever happens to the files."""

import hashlib
import shutil
from itertools import compress

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch import Callback, Trainer
from PIL import Image

from lightning_xai import load_classifier
from lightning_xai.core import CheckpointError, DataError
from lightning_xai.data import Folder, Grid
from lightning_xai.data.splits import SPLITS, stratified_split
from lightning_xai.evaluation import Evaluation
from lightning_xai.explainers import Saliency
from lightning_xai.methods import EA, IA, PA, Learned, Method
from lightning_xai.methods.checkpoints import HEADER
from lightning_xai.metrics import Passes
from lightning_xai.results import Run
from tests.data.test_copies import COPIES, ids, write_scenes

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*module\\(s\\) in eval mode"),
]

SIZES = {"num_classes": 4, "image_size": 32}


class Watch(Callback):
    def __init__(self):
        self.tested = []

    def on_test_batch_start(self, trainer, module, batch, *_):
        self.tested += batch.ids


def trainer(*callbacks):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    return Trainer(
        max_steps=1,
        limit_val_batches=0,
        accelerator="cpu",
        inference_mode=False,
        enable_model_summary=False,
        callbacks=list(callbacks),
        **quiet,
    )


def folder_of(root, **options):
    return Folder(root=root, image_size=32, batch_size=4, test_fraction=0.25, **options)


def scenes(names):
    """Each file's name ends in that of its scene."""
    return {name.rpartition("/")[2].rpartition("_")[2].partition(".")[0] for name in names}


def rename(folder, kind=None):
    rng = np.random.default_rng(0)
    for path in sorted(folder.rglob("*.png")):
        new = path.with_name(f"{rng.integers(10**6)}_{path.stem}.{kind or 'png'}")
        if kind:
            with Image.open(path) as image:
                COPIES[kind](image, new)
            path.unlink()
        else:
            path.rename(new)


def scenes_tested(model, data, **options):
    trainer(watch := Watch()).test(model, datamodule=data, verbose=False, **options)
    return scenes(watch.tested)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The images, a checkpoint, and the scenes in each of its splits."""
    folder = tmp_path_factory.mktemp("trained")
    data = folder_of(write_scenes(folder / "images", 8, classes="abcd"))
    (fitting := trainer()).fit(IA(**SIZES), datamodule=data)
    fitting.save_checkpoint(folder / "ia.ckpt")
    return folder / "images", folder / "ia.ckpt", {s: scenes(ids(data, s)) for s in SPLITS}


@pytest.fixture
def images(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "moved")


@pytest.mark.parametrize("kind", [None, "jpg", "small.jpg"])
def test_the_splits_outlast_renaming_and_re_encoding(trained, images, kind):
    _, checkpoint, splits = trained
    rename(images, kind)
    assert scenes(ids(folder_of(images), "test")) & splits["train"]
    data = folder_of(images)
    assert scenes_tested(Method.load_from_checkpoint(checkpoint), data) == splits["test"]
    assert scenes(ids(data, "val")) == splits["val"]
    assert scenes_tested(IA(**SIZES), folder_of(images), ckpt_path=checkpoint) == splits["test"]


def test_new_images_join_the_splits_and_old_ones_keep_theirs(trained, images):
    _, checkpoint, splits = trained
    data = folder_of(write_scenes(images, 8, 1, "abcd")).for_history(
        load_classifier(checkpoint).history
    )
    for split in SPLITS:
        assert splits[split] < scenes(ids(data, split))
    assert sum(len(ids(data, split)) for split in SPLITS) == 64


def test_training_images_are_taken_out_of_a_given_test_folder(trained, images, tmp_path):
    _, checkpoint, splits = trained
    history = load_classifier(checkpoint, speed="plain").history
    shutil.copytree(images, tmp_path / "other" / "test")
    data = Folder(root=tmp_path / "other").for_history(history)
    assert scenes(ids(data, "test")) == splits["test"]
    assert data.describe()["overlap"]["test"] == 24
    for name in ids(data, "test"):
        (tmp_path / "other" / name).unlink()
    with pytest.raises(DataError, match="all 24 are training or validation images of the model"):
        Folder(root=tmp_path / "other").for_history(history).setup("test")


@pytest.mark.parametrize("stage", [EA, PA])
def test_a_later_stage_keeps_the_splits_of_the_first(trained, images, tmp_path, stage):
    _, checkpoint, splits = trained
    rename(images)
    small = {"architecture": "test_resnet", "pretrained": False} if stage is PA else {}
    data = folder_of(images)
    (fitting := trainer()).fit(stage(checkpoint, **SIZES, **small), datamodule=data)
    assert {split: scenes(ids(data, split)) for split in SPLITS} == splits
    fitting.save_checkpoint(tmp_path / "later.ckpt")
    history = load_classifier(tmp_path / "later.ckpt").history
    assert (
        scenes(ids(folder_of(images, split_seed=5).for_history(history), "test")) == splits["test"]
    )


@pytest.mark.parametrize("way", ["path", "loaded", "grid", "explainer"])
def test_an_evaluation_leaves_out_what_was_trained_on(trained, images, tmp_path, way):
    _, checkpoint, splits = trained
    rename(images)
    model = load_classifier(checkpoint) if way in ("loaded", "explainer") else checkpoint
    data, explainer = folder_of(images), Saliency()
    if way == "explainer":
        model.history, explainer = (), Learned(checkpoint)
    given = Grid(data) if way == "grid" else data
    if way == "grid":
        model = load_classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12288, 4)))
        model.history = load_classifier(checkpoint).history
    evaluation = Evaluation(model, given, {"e": explainer}, {"p": Passes()}, tmp_path / "out")
    assert scenes("+".join(evaluation.selection.positions).split("+")) == splits["test"]
    assert scenes(ids(data, "test")) != splits["test"]


def test_a_damaged_record_is_refused(trained, tmp_path):
    checkpoint = torch.load(trained[1])
    record = checkpoint[HEADER]["history"][0]
    record["hashes"] = record["hashes"][:1].expand(10**12)
    torch.save(checkpoint, tmp_path / "bad.ckpt")
    with pytest.raises(CheckpointError, match="record of the training images"):
        load_classifier(tmp_path / "bad.ckpt")


@pytest.fixture
def released(trained, images, tmp_path):
    """A run without a record, which carved copies apart, and the ids in its splits."""
    for path in sorted(images.rglob("*-[012].png")):
        shutil.copy(path, path.with_name(f"copy_{path.name}"))

    def divide(samples, fraction):
        is_held = stratified_split(samples, fraction, 0)
        return list(compress(samples, ~is_held)), list(compress(samples, is_held))

    rest, test = divide(folder_of(images).list_samples()["train"], 0.25)
    train, val = divide(rest, 0.1 * 44 / len(rest))
    truths = "".join(ascii([(one.id, one.label) for one in part]) for part in (train, val, test))
    run, checkpoint = Run(tmp_path / "run"), torch.load(trained[1])
    del checkpoint[HEADER]["history"]
    run.checkpoints.mkdir(parents=True)
    torch.save(checkpoint, run.best)
    options = {"root": str(images), "test_fraction": 0.25}
    run.config.write_text(yaml.safe_dump({"data": {"class_path": "Folder", "init_args": options}}))
    run.write_start(None, hashlib.blake2b(truths.encode(), digest_size=8).hexdigest())
    used, test = (scenes(one.id for one in part) for part in (train + val, test))
    assert used & test
    return load_classifier(run.best).history, test - used


def test_a_released_run_is_tested_on_its_own_test_images_less_the_copies(released, images):
    history, clean = released
    assert scenes(ids(folder_of(images, split_seed=3).for_history(history), "test")) == clean


def test_a_released_run_needs_its_files_as_they_were_somewhere(released, images, tmp_path):
    history, clean = released
    rename(other := shutil.copytree(images, tmp_path / "other"))
    assert scenes(ids(folder_of(other).for_history(history), "test")) == clean
    rename(images)
    with pytest.raises(DataError, match=r"may have been trained on\. Restore the files"):
        folder_of(other).for_history(history).setup("test")
    write_scenes(tmp_path / "new" / "test", 2, 1, "abcd")
    assert len(ids(Folder(root=tmp_path / "new").for_history(history), "test")) == 8
