"""``ExplanationLogger`` on modules and loaders that are not this package's."""

import io
import multiprocessing
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler
from torchvision.transforms import Normalize

import lightning_xai as lx
from lightning_xai.core import InputError
from lightning_xai.evaluation import ExplanationLogger
from lightning_xai.methods import IA
from lightning_xai.metrics import Deletion, RegionAttribution
from tests.cli.wandb_files import offline_runs
from tests.evaluation.logger.theirs import (
    MEAN,
    STD,
    Photos,
    Theirs,
    loader,
    network,
    pixels,
    touchy_run,
    trainer,
)
from tests.methods.blobs import NARROW, Blobs, shape

CHOSEN = [0, 4, 7, 11]
NORMALISE = Normalize(MEAN, STD)
DELETION = "deletion,points=4"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """Seeding, and an offline W&B logger, set variables."""
    monkeypatch.setattr(os, "environ", os.environ.copy())


def fitted(root, module, data, *args, options=None, **settings):
    callback = ExplanationLogger(*args or ["saliency"], **{"images": 4} | settings)
    trainer(root, callback, **options or {}).fit(module, data, data)
    return callback


def assert_saliency_of(callback, net, inputs):
    """The map must be the gradient at the very inputs that the network trains on."""
    maps, inputs = callback.maps["saliency"], inputs.clone().requires_grad_()
    net.eval()(inputs).gather(1, maps.targets).sum().backward()
    torch.testing.assert_close(maps.values[:, 0], inputs.grad.abs().sum(1), rtol=1e-3, atol=1e-6)


def assert_equal(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-mixed", "num_sanity_val_steps": 0}])
def test_training_is_the_same_bit_for_bit(tmp_path, options):
    class Backward(lx.Explainer):
        def attribute(self, model, images, targets):
            torch.rand(3)
            images.requires_grad_()
            model(images).gather(1, targets).sum().backward()
            return images.grad.sum(1, keepdim=True)

    callback = ExplanationLogger(["gradcam", "gradshap,samples=2", Backward()], DELETION, 2)
    assert_equal(touchy_run(tmp_path, **options), touchy_run(tmp_path, callback, **options))
    assert len(callback.scores) == 3
    assert callback.maps["gradcam"].values.dtype == torch.float32


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_two_processes_train_as_without_it_and_both_know_the_scores(tmp_path):
    command = [sys.executable, "-m", "tests.evaluation.logger.two_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=300)
    written = pd.read_csv(tmp_path / "explanations/scores.csv")
    assert written["epoch"].tolist() == [0, 1]
    for rank in range(2):
        (plain, _), (state, logged) = (
            torch.load(tmp_path / f"{name}{rank}.pt") for name in ("without", "with")
        )
        assert_equal(plain, state)
        assert logged["explanations/gradcam/deletion,points=3"] == pytest.approx(
            written["value"][1]
        )


def test_tensorboard_and_wandb_get_the_maps_and_scores_of_explain(tmp_path):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = TensorBoardLogger(tmp_path, "board")
    loggers = [board, WandbLogger(save_dir=tmp_path, offline=True)]
    module, options = Theirs(), {"logger": loggers, "max_epochs": 2}
    methods, metrics = ["gradcam", "ig,steps=4"], {"area": Deletion(points=4)}
    folder = tmp_path / "pictures"
    callback = fitted(
        tmp_path, module, loader(NORMALISE), methods, metrics, options=options, folder=folder
    )
    wandb.finish()

    model = lx.load_classifier(module.net, mean=MEAN, std=STD, image_size=16)
    images = pixels()[CHOSEN]
    explained = lx.explain(model, images, methods, progress=False)
    assert torch.equal(callback.images, images)
    events = EventAccumulator(board.log_dir, {"images": 0, "scalars": 0}).Reload()
    (run,) = offline_runs(tmp_path)
    for name in methods:
        torch.testing.assert_close(callback.maps[name].values, explained[name].values)
        area = float(Deletion(points=4)(model=model, images=images, attribution=explained[name]))
        key = f"explanations/{name}/area"
        for values in (
            [e.value for e in events.Scalars(key)],
            [r[key] for r in run.history if key in r],
        ):
            assert len(values) == 2
            assert values[0] != values[1] == pytest.approx(area, abs=1e-5)
    assert [event.step for event in events.Images("explanations")] == [3, 6]
    written = [np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))]
    shown = [io.BytesIO(event.encoded_image_string) for event in events.Images("explanations")]
    for files in (shown, sorted(run.pictures)):
        assert np.array_equal([np.asarray(Image.open(file)) for file in files], written)
    assert not np.array_equal(*written)


def test_other_loggers_get_a_folder_and_a_checkpoint_can_follow_a_score(tmp_path, caplog):
    logger, key = CSVLogger(tmp_path), f"explanations/saliency/{DELETION}"
    best = ModelCheckpoint(tmp_path / "best", "best", key, every_n_epochs=2)
    callback = ExplanationLogger("saliency", DELETION, 2, every_n_epochs=2)
    options = {"logger": logger, "max_epochs": 4, "enable_checkpointing": True}
    trainer(tmp_path, callback, best, **options).fit(Theirs(), loader(), loader())
    folder = Path(logger.log_dir, "explanations")
    assert sorted(p.name for p in folder.iterdir()) == [
        "epoch_001.png",
        "epoch_003.png",
        "scores.csv",
    ]
    values = pd.read_csv(folder / "scores.csv")["value"].tolist()
    assert pd.read_csv(folder.parent / "metrics.csv")[key].dropna().tolist() == pytest.approx(
        values
    )
    assert best.best_model_score == pytest.approx(min(values))
    assert caplog.text.count(str(folder)) == 1


class InHook(Theirs):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        images = batch[0] / 255
        return NORMALISE(images.flip(3) if self.trainer.training else images), batch[1]


class InStep(Theirs):
    def __init__(self):
        super().__init__()
        self.normalise = NORMALISE

    def loss(self, batch):
        return F.cross_entropy(self.net(self.normalise(batch[0])), batch[1])


def hidden(mean, std):
    return lambda image: Normalize(mean, std)(image)


@pytest.mark.parametrize(
    ("module", "steps", "settings", "truth", "said"),
    [
        (Theirs, [], {}, ((0,), (1,)), ""),
        (Theirs, [NORMALISE], {}, (MEAN, STD), ""),
        (Theirs, [hidden(MEAN, STD)], {"mean": MEAN, "std": STD}, (MEAN, STD), ""),
        (Theirs, [hidden(*IMAGENET)], {}, IMAGENET, "ImageNet's"),
        (Theirs, [lambda image: image * 255], {}, ((0,), (1 / 255,)), "0 to 255"),
        (InHook, [lambda image: (image * 255).round().byte()], {}, (MEAN, STD), ""),
        (InStep, [], {}, (MEAN, STD), ""),
    ],
)
def test_normalised_batches_are_undone(tmp_path, caplog, module, steps, settings, truth, said):
    module = module()
    callback = fitted(tmp_path, module, loader(*steps), folder=tmp_path, **settings)
    assert torch.equal(callback.images, pixels()[CHOSEN])
    assert_saliency_of(callback, module.net, Normalize(*truth)(callback.images))
    assert said in caplog.text if said else "ExplanationLogger" not in caplog.text


def test_an_unknown_normalisation_is_guessed_aloud_and_the_inputs_stay_exact(tmp_path, caplog):
    module = Theirs()
    callback = fitted(tmp_path, module, loader(hidden(MEAN, STD)))
    assert "Give mean and std" in caplog.text
    stretched = (pixels()[CHOSEN] * 255 - 20) / 209
    torch.testing.assert_close(callback.images, stretched)
    assert_saliency_of(callback, module.net, NORMALISE(pixels()[CHOSEN]))


def test_pixels_that_overshoot_are_not_clipped(tmp_path):
    module, images = Theirs(), pixels() * 1.2
    callback = fitted(tmp_path, module, loader(NORMALISE, images=images))
    assert_saliency_of(callback, module.net, NORMALISE(images[CHOSEN]))


class Encoder(Theirs):
    def __init__(self):
        super().__init__(outputs=2)
        self.head, self.lock = nn.Linear(2, 3), threading.Lock()

    def logits(self, images):
        self.log("seen", 1.0)
        return self.head(self(images))

    def loss(self, batch):
        return F.cross_entropy(self.logits(batch[0]), batch[1])


class NoForward(Theirs):
    forward = LightningModule.forward

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


@pytest.mark.parametrize("model", ["logits", lambda module, x: module.head(module.net(x))])
def test_a_method_or_a_function_can_be_the_classifier(tmp_path, model):
    module = Encoder()
    callback = fitted(tmp_path, module, loader(), model=model)
    assert_saliency_of(callback, nn.Sequential(module.net, module.head), pixels()[CHOSEN])


@pytest.mark.parametrize("kind", [Theirs, NoForward])
def test_a_vit_inside_a_module_is_found(tmp_path, kind):
    module, small = kind(), {"img_size": 16, "patch_size": 4, "embed_dim": 12, "depth": 1}
    module.net = timm.create_model("vit_tiny_patch16_224", num_classes=3, **small)
    assert fitted(tmp_path, module, loader(), "rollout").maps["rollout"].values.shape == (
        4,
        1,
        4,
        4,
    )


def test_a_compiled_module_is_explained_through_its_copy(tmp_path):
    module = Theirs()
    callback = fitted(tmp_path, torch.compile(module, backend="eager"), loader())
    assert_saliency_of(callback, module.net, pixels()[CHOSEN])


def test_dicts_samplers_several_loaders_and_masks(tmp_path):
    def as_dict(image, label):
        return {"pixel_values": image, "labels": label}

    part = DataLoader(Photos(form=as_dict), 2, sampler=SubsetRandomSampler([9, 3, 5]))
    callback = ExplanationLogger("saliency", targets="label")
    trainer(tmp_path, callback).fit(Theirs(), loader(), [part, loader()])
    assert torch.equal(callback.images, pixels()[[3, 5, 9]])
    assert callback.maps["saliency"].targets.tolist() == [[0], [2], [0]]

    module, data = Theirs(), loader(form=lambda x, y: [x, y, "name", x[0] > 0.5])
    callback = fitted(tmp_path, module, data, "saliency", {"inside": RegionAttribution(blur=False)})
    maps, masks = callback.maps["saliency"].values[:, 0], pixels()[CHOSEN, 0] > 0.5
    share = ((maps * masks).sum((1, 2)) / maps.sum((1, 2))).mean()
    assert callback.scores["saliency", "inside"] == pytest.approx(float(share), rel=1e-4)


@pytest.mark.parametrize(
    "images",
    [
        pixels()[:2],
        NORMALISE(pixels()[:2]),
        Subset(Photos(NORMALISE), [0, 1]),
        (NORMALISE(pixels()[:2]), torch.tensor([0, 1])),
    ],
)
def test_the_users_own_images(tmp_path, images):
    module = Theirs()
    callback = fitted(
        tmp_path, module, loader(NORMALISE), images=images, targets="b", class_names=["a", "b", "c"]
    )
    assert torch.equal(callback.images, pixels()[:2])
    assert callback.maps["saliency"].targets.tolist() == [[1], [1]]
    assert_saliency_of(callback, module.net, NORMALISE(pixels()[:2]))


@pytest.mark.parametrize(
    ("task", "labels"),
    [
        ("multilabel", (pixels(12, 1)[:, 0, 0, :2] > 0.4).float()),
        ("regression", torch.arange(12) + 40.5),
    ],
)
def test_the_labels_give_the_task_on_one_channel(tmp_path, task, labels):
    module, images = Theirs(1, labels[0].numel()), pixels(12, 1)
    data = loader(Normalize([0.5], [0.25]), images=images, labels=labels)
    callback = fitted(tmp_path, module, data, "saliency", DELETION)
    model = lx.load_classifier(module.net, mean=[0.5], std=[0.25], image_size=16, task=task)
    area = Deletion(points=4)(
        model=model, images=images[CHOSEN], attribution=callback.maps["saliency"]
    )
    assert callback.scores["saliency", DELETION] == pytest.approx(float(area), abs=1e-5)
    assert_saliency_of(callback, module.net, (images[CHOSEN] - 0.5) / 0.25)


def test_our_own_methods_work_too(tmp_path):
    data = Blobs(count=16)
    module, callback = IA(**NARROW, **shape(data)), ExplanationLogger("saliency", images=2)
    trainer(tmp_path, callback).fit(module, data)
    assert_saliency_of(callback, module.network, module.model.normalize(callback.images))


@pytest.mark.parametrize("loop", ["validate", "test"])
def test_validate_and_test_log_once_in_inference_mode(tmp_path, loop):
    module, callback = Theirs(), ExplanationLogger("saliency", DELETION, 4)
    run = getattr(trainer(tmp_path, callback, inference_mode=True), loop)
    (logged,) = run(module, loader(NORMALISE, shuffle=False), verbose=False)
    assert f"explanations_{loop}/saliency/{DELETION}" in logged
    assert (tmp_path / f"explanations/{loop}.png").is_file()
    assert_saliency_of(callback, module.net, NORMALISE(pixels()[CHOSEN]))


def test_a_fast_dev_run_writes_nothing_and_no_validation_loader_is_needed(tmp_path, caplog):
    callback = ExplanationLogger(images=2)
    trainer(tmp_path, callback, fast_dev_run=True).fit(Theirs(), loader(), loader())
    assert list(callback.maps) == ["fusedcam"]
    assert not list(tmp_path.iterdir())
    trainer(tmp_path, callback).fit(Theirs(), loader())
    assert "training images" in caplog.text
    assert (tmp_path / "explanations/epoch_000.png").is_file()


class Stream(IterableDataset):
    """Never gives the same images twice."""

    def __iter__(self):
        for _ in range(4):
            yield torch.from_numpy(np.random.default_rng().random((3, 16, 16), np.float32)), 0


@pytest.mark.parametrize("streamed", [False, True])
def test_a_resumed_run_shows_the_same_images(tmp_path, streamed, caplog):
    def run(epochs, seed, start=None):
        torch.manual_seed(seed)
        data = loader(lambda image: image * torch.rand(()))
        callback = ExplanationLogger("saliency", DELETION, 3)
        fitting = trainer(tmp_path, callback, max_epochs=epochs)
        fitting.fit(Theirs(), data, DataLoader(Stream(), 2) if streamed else data, ckpt_path=start)
        fitting.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        assert ("images" in callback.state_dict()) == streamed
        return callback.images

    first = run(1, 0)
    for seed in (1, 2):
        assert torch.equal(first, run(2, seed, tmp_path / "1.ckpt"))
    assert pd.read_csv(tmp_path / "explanations/scores.csv")["epoch"].tolist() == [0, 1]
    assert "not the ones" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": "gradcamm"}, "Did you mean"),
        ({"metrics": "deleton"}, "no metric called"),
        ({"images": 0}, "images is 0"),
        ({"images": ["cat.jpg"]}, "Subset"),
        ({"images": torch.rand(3, 8, 8)}, "channels, H, W"),
        ({"mean": MEAN}, "both mean and std"),
        ({"mean": "a", "std": "b"}, "a number for each channel"),
        ({"model": network()}, "an attribute's name"),
        ({"task": "binary"}, "multilabel"),
        ({"every_n_epochs": 0}, "every_n_epochs"),
    ],
)
def test_the_constructor_refuses(settings, message):
    with pytest.raises(InputError, match=message):
        ExplanationLogger(**settings)


OTHER = Theirs()


@pytest.mark.parametrize(
    ("module", "data", "settings", "message"),
    [
        (Theirs(), loader(), {"methods": "rollout"}, "rollout: "),
        (Theirs(), loader(), {"metrics": "region_attribution"}, "needs masks"),
        (Theirs(), loader(), {"model": "nett"}, "Its networks are: net"),
        (Theirs(), loader(), {"targets": 7}, "out of range"),
        (Theirs(), loader(), {"class_names": ["a", "b"]}, "2 class names"),
        (Theirs(), loader(), {"unpack": lambda batch: "x"}, "unpack returned"),
        (Theirs(), loader(NORMALISE), {"mean": [0.5], "std": [0.9]}, "not 0 to 1"),
        (Theirs(), loader(), {"mean": [0.5] * 2, "std": [0.5] * 2}, "3 channels"),
        (Theirs(), loader(labels=torch.eye(3).repeat(4, 1)), {}, "more than one task"),
        (Theirs(), loader(form=lambda x, y: {"a": x, "b": x}), {}, "the keys a, b"),
        (Encoder(), loader(), {}, "give model"),
        (InStep(), loader(), {"model": lambda module, x: module.net(x)}, "prepares the images"),
        (OTHER, loader(), {"model": lambda _, x: OTHER.net(x)}, "layers of the original"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_epoch(
    tmp_path, module, data, settings, message
):
    never = LambdaCallback(on_train_epoch_start=lambda *_: pytest.fail("Training began."))
    callback = ExplanationLogger(**{"methods": "saliency"} | settings)
    with pytest.raises(InputError, match=message):
        trainer(tmp_path, callback, never, num_sanity_val_steps=0).fit(module, data, data)
