"""Whatever is given as data gives the same images, and never those that a model was trained on."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data as torch_data
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_xai.core import Classifier, InputError
from lightning_xai.core.history import UnrecordedRun
from lightning_xai.data import Folder, Grid, Synthetic, TorchDataset, as_datamodule
from tests.data.test_copies import COPIES, ids, scene, write_scenes


def classifier(names=None, count=2, history=(), **options):
    pooled = [torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()]
    network = torch.nn.Sequential(*pooled, torch.nn.Linear(3, len(names or range(count))))
    model = Classifier(network, class_names=names, **{"image_size": (16, 16), **options})
    model.history = history
    return model


def batch(data):
    return data.dataset("test").batch(range(len(data.dataset("test"))))


def noise(count=6, side=16):
    images = torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(0))
    return torch_data.TensorDataset(images, torch.arange(count) % 2)


@pytest.fixture
def folder(tmp_path):
    return write_scenes(tmp_path / "images", 10)


@pytest.fixture
def trained(folder):
    """A model that was trained on the folder, and the ids of its test images."""
    data = Folder(root=folder)
    return classifier(history=data.history_after_training()), set(ids(data, "test"))


def test_a_folder_or_a_table_without_splits_is_used_whole(folder, tmp_path):
    names = {path.relative_to(folder).as_posix() for path in folder.rglob("*.png")}
    data = as_datamodule(folder, classifier())
    assert set(ids(data, "test")) == names
    assert data.resolved_options["test_fraction"] is None
    with pytest.raises(InputError, match="give Folder a test_fraction"):
        data.dataset("val")
    (folder / "few.csv").write_text("path,label\na/a0-0.png,a\nb/b0-0.png,b")
    assert len(ids(as_datamodule(str(folder / "few.csv"), classifier()), "test")) == 2


def test_splits_that_files_or_options_ask_for_are_kept(folder, tmp_path):
    for options in ({"test_fraction": 0.1}, {"ignore_splits": True}):
        assert len(ids(Folder(root=folder, **options).for_evaluation(), "test")) == 2
        assert len(ids(as_datamodule(Folder(root=folder, **options), classifier()), "test")) == 2
    given = Folder(root=folder)
    assert len(ids(as_datamodule(given, classifier()), "test")) == 20
    assert len(ids(given, "test")) == 2, "the caller's own data is left as it was"
    assert ids(as_datamodule(folder, classifier(), "val"), "val") == ids(given, "val")
    write_scenes(tmp_path / "split" / "train", 4)
    write_scenes(tmp_path / "split" / "test", 3, 1)
    assert len(ids(as_datamodule(tmp_path / "split", classifier()), "test")) == 6


def test_a_model_from_elsewhere_is_tested_on_val_and_never_on_a_share_of_train(tmp_path, caplog):
    write_scenes(tmp_path / "train", 10)
    write_scenes(tmp_path / "val", 3, 1)
    held_out = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("val/*/*.png")}
    shutil.copy(next(tmp_path.glob("train/a/*.png")), tmp_path / "val" / "a" / "copy.png")
    data = as_datamodule(tmp_path, classifier())
    assert set(ids(data, "test")) == held_out
    assert data.partition().overlap["test"] == 1
    assert "their validation split is tested" in caplog.text

    own = Folder(root=tmp_path)
    trained = classifier(history=own.history_after_training())
    assert ids(as_datamodule(tmp_path, trained), "test") == ids(own, "test")
    assert not held_out & set(ids(own, "test")), "its validation chose its weights"
    asked = Folder(root=tmp_path, test_fraction=0.1).for_evaluation()
    assert ids(asked, "test") == ids(own, "test")


def test_grids_are_made_of_the_whole_folder(tmp_path):
    grids = Grid(Folder(root=write_scenes(tmp_path, 3, classes="abcd"))).for_evaluation()
    assert len(ids(grids, "test")) == 3


def test_a_model_that_was_trained_on_a_folder_keeps_its_test_split(folder, trained):
    model, tested = trained
    data = as_datamodule(folder, model)
    assert set(ids(data, "test")) == tested
    assert data.resolved_options["test_fraction"] == 0.1
    # As when a learned explainer, and not the classifier, was trained on it.
    assert (
        set(ids(as_datamodule(folder, classifier()).for_history(model.history), "test")) == tested
    )
    unknown = classifier(history=(UnrecordedRun("old.ckpt"),))
    assert set(ids(as_datamodule(folder, unknown), "test")) == tested


def test_another_folder_loses_only_the_copies_of_training_images(folder, trained, tmp_path):
    other = write_scenes(tmp_path / "other", 10, 1)
    with Image.open(folder / min(ids(Folder(root=folder), "train"))) as image:
        COPIES["small.jpg"](image, other / "a" / "copy.jpg")
    data = as_datamodule(other, trained[0])
    assert len(ids(data, "test")) == 20
    assert "a/copy.jpg" not in ids(data, "test")


def test_training_images_are_found_in_a_dataset(folder, trained):
    model, tested = trained
    cropped = ImageFolder(folder, transforms.CenterCrop(16))
    assert set(ids(as_datamodule(cropped, model), "test")) == tested
    files = ImageFolder(folder)
    in_memory = as_datamodule(list(files), model)
    found = {files.samples[int(name)][0] for name in ids(in_memory, "test")}
    assert found == {str(folder / name) for name in tested}


@pytest.mark.parametrize(
    "convert", [None, np.array, transforms.ToTensor(), transforms.PILToTensor()]
)
def test_an_image_folder_gives_what_its_folder_gives(folder, convert):
    model = classifier(["b", "c", "a"], image_size=(48, 48), crop_fraction=0.9)
    ours, theirs = (as_datamodule(one, model) for one in (folder, ImageFolder(folder, convert)))
    assert batch(ours).ids == batch(theirs).ids
    assert batch(ours).images.equal(batch(theirs).images)
    assert batch(ours).labels.equal(batch(theirs).labels)
    assert theirs.pair_with(model) == [(2,), (0,)]


def test_floats_of_the_models_size_reach_it_unchanged():
    dataset = noise()
    data = pickle.loads(pickle.dumps(as_datamodule(dataset, classifier(crop_fraction=0.5))))
    torch.testing.assert_close(batch(data).images, dataset.tensors[0], atol=2e-7, rtol=0)
    assert as_datamodule(dataset, classifier(image_size=None)).image_size == 16
    assert json.loads(json.dumps(data.resolved_options))["source"] == "TensorDataset of 6 images"


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_floats_are_not_rounded_when_they_are_resized(interpolation):
    items = [(np.full((40, 30), 0.001, np.float32), 0), (np.full((9, 9, 3), 51, np.uint8), 1)]
    images = batch(as_datamodule(items, classifier(interpolation=interpolation))).images
    torch.testing.assert_close(images[:, 0, 5, 5], torch.tensor([0.001, 0.2]))


def test_a_loader_gives_its_images_whatever_their_order():
    dataset, model, chosen = noise(), classifier(), [4, 1, 3]
    shuffled = torch_data.DataLoader(dataset, 4, shuffle=True, drop_last=True)
    assert as_datamodule(shuffled, model).describe() == as_datamodule(dataset, model).describe()
    for part in (
        torch_data.DataLoader(dataset, sampler=torch_data.SubsetRandomSampler(chosen)),
        torch_data.DataLoader(dataset, batch_sampler=[[4, 1], [3]]),
        torch_data.Subset(torch_data.Subset(dataset, [0, *chosen]), [3, 2, 1, 1]),
    ):
        found = batch(as_datamodule(part, model))
        assert found.ids == ("000001", "000003", "000004")
        torch.testing.assert_close(found.images, dataset.tensors[0][[1, 3, 4]])


def test_labels_are_outputs_unless_classes_name_them(folder):
    named = classifier(["b", "x", "a"])
    assert as_datamodule(noise(), named).class_names == ["b", "x", "a"]
    assert as_datamodule(noise(), named).pair_with(named) == [(0,), (1,), (2,)]
    subset = torch_data.Subset(ImageFolder(folder, target_transform=torch.tensor), [0, 19])
    assert as_datamodule(subset, named).pair_with(named) == [(2,), (0,)]
    relabelled = as_datamodule(ImageFolder(folder, target_transform=[2, 1].__getitem__), named)
    assert relabelled.class_names[batch(relabelled).labels[0]] == "a"
    # An unnamed model was trained with the dataset's own numbers, in which "10" comes before "2".
    numbered = noise()
    numbered.classes = sorted(map(str, range(11)))
    unnamed = classifier(count=11)
    assert as_datamodule(numbered, unnamed).pair_with(unnamed)[2] == (2,)


@pytest.mark.parametrize("convert", [Image.fromarray, np.asarray, transforms.ToTensor()])
def test_masks_follow_their_images(convert):
    mask = np.zeros((64, 80), np.uint8)
    mask[:32] = 255
    found = batch(as_datamodule([(scene(0), 1, convert(mask)), (scene(1), 0, None)], classifier()))
    assert found.objects.tolist() == [[1], [-1]]
    assert found.masks[0, 0].equal(torch.arange(16)[:, None].expand(16, 16) < 8)


def test_contents_follow_the_transform_and_not_the_place(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    datasets = ImageFolder(folder), ImageFolder(moved), ImageFolder(folder, transforms.Grayscale())
    first, second, grey = (TorchDataset(one).describe()["contents"] for one in datasets)
    assert first == second != grey


class Random(torch_data.TensorDataset):
    def __getitem__(self, index):
        return torch.rand(3, 4, 4), 0


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return iter(noise())


GREY = torch.full((3, 4, 4), 0.5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([(GREY - 1, 0)], "take Normalize out"),
        ([(GREY * torch.nan, 0)], "must lie in"),
        ([(GREY.long(), 0)], "white is not known"),
        ([(GREY[None], 0)], "channels first or last"),
        ([("a.png", 0)], "Give a PIL image"),
        ([(GREY, 2)], "the model's outputs, so give one from 0 to 1"),
        ([(GREY, 1), (GREY, -1)], "has the label -1"),
        ([(GREY, "cat")], "one whole number"),
        ([(GREY, torch.tensor([0, 1]))], "one whole number"),
        ([(GREY, 0, 7)], "The mask of item 0 is a int"),
        ([(GREY, 0, torch.ones(5, 5))], "Resize and crop both alike"),
        ([{"image": GREY}], r"Return \(image, label\)"),
        ([], "is empty"),
        (None, "Give a folder"),
        (Stream(), "read by index"),
        (Random(GREY), "random steps"),
        (torch_data.DataLoader(noise(), collate_fn=list), "collate_fn"),
        (
            torch_data.DataLoader(noise(), sampler=torch_data.RandomSampler(noise(), True)),
            "each time",
        ),
    ],
)
def test_bad_data_is_refused_with_a_remedy(source, message):
    with pytest.raises(InputError, match=message):
        as_datamodule(source, classifier())


def test_joined_datasets_need_the_same_classes(folder):
    twice = as_datamodule(ImageFolder(folder) + ImageFolder(folder), classifier())
    assert {"0/a/a0-0.png", "1/b/b0-9.png"} < set(ids(twice, "test"))
    with pytest.raises(InputError, match="different classes"):
        as_datamodule(ImageFolder(folder) + noise(), classifier())


def test_a_stored_description_is_not_taken_for_a_dataset():
    with pytest.raises(InputError, match="Pass that object"):
        TorchDataset(**TorchDataset(noise()).resolved_options)
    assert Synthetic().resolved_options.items() > Synthetic().view.items()


def test_slow_libraries_are_imported_only_by_the_work_that_needs_them(folder):
    script = """
import sys, torch
from lightning_xai import data
from lightning_xai.core import Classifier
model = Classifier(torch.nn.Flatten(), image_size=(8, 8))
model.trained_here = True
data.preprocess(model, sys.argv[1])
assert not {"albumentations", "pycocotools", "scipy", "lightning"} & sys.modules.keys()
[getattr(data, name) for name in data.__all__]
data.as_datamodule(sys.argv[1], model).preview(2, "test")
assert not {"albumentations", "pycocotools"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, folder], check=True)
