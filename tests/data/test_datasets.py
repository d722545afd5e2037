import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from jsonargparse import ArgumentError, ArgumentParser

from lightning_xai import data as modules
from lightning_xai.core import DataError
from lightning_xai.data import CIFAR10, COCO, CUB, Cars, ImageNet, Imagenette, Pets
from lightning_xai.data.datasets import cifar10
from lightning_xai.data.sample import Boxes
from tests.data import layouts
from tests.data.layouts import check, everything

CONFIGS = sorted((Path(__file__).parents[2] / "configs" / "data").glob("*.yaml"))


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return layouts.write_all(tmp_path_factory.mktemp("data"))


# That of Planted has no files of its own. tests/cli trains with it.
@pytest.mark.parametrize(
    "config", [path for path in CONFIGS if path.stem != "planted"], ids=lambda path: path.stem
)
def test_each_overlay_parses_checks_its_options_and_loads(parent, config):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_subclass_arguments(modules.ImageDataModule, "data")
    name = yaml.safe_load(config.read_text())["data"]["class_path"]
    root = parent / "my-images" if name == "Folder" else parent
    arguments = [f"--config={config}", f"--data.root={root}", "--data.download=false"]
    settings = parser.parse_args([*arguments, "--data.limit=8", "--data.image_size=16"])
    data = getattr(modules, name)(**settings.data.init_args)
    batch = next(iter(data.test_dataloader() if name == "COCO" else data.train_dataloader()))
    assert batch.images.shape == (3 if name == "COCO" else 8, 3, 16, 16)
    assert batch.labels.max() < data.num_classes
    with pytest.raises(ArgumentError, match="image_sise"):
        parser.parse_args([*arguments, "--data.image_sise=16"])


@pytest.mark.parametrize("module", [Pets, Cars, CUB, Imagenette, ImageNet, CIFAR10, COCO])
def test_root_is_the_folder_or_its_parent_and_the_module_pickles(parent, tmp_path, module):
    data = module(root=parent, download=False)
    moved = shutil.copytree(data.folder, tmp_path / "renamed")
    description = data.describe()
    assert module(root=moved, download=False).describe() == description
    assert pickle.loads(pickle.dumps(data)).describe() == description


@pytest.mark.parametrize("module", [Pets, Cars, CUB, Imagenette, ImageNet, CIFAR10, COCO])
def test_an_absent_dataset_says_where_to_put_it(tmp_path, module):
    with pytest.raises(DataError, match=f"{module.__name__} is not in {tmp_path}.*--data.root"):
        module(root=tmp_path, download=False).setup()


def test_pets(parent):
    data = Pets(root=parent, download=False)
    assert data.class_names == ["Abyssinian", "american bulldog", "Bengal"]
    check(data, [24, 6, 9], masks=True)
    inner = everything(Pets(include_border=False, root=parent, download=False))[0].read()[1]
    assert inner.sum() == 12 * 8


def test_missing_images_stop_the_run_unless_allowed(tmp_path, caplog):
    folder = layouts.write_pets(tmp_path)
    for name in ("Bengal_1", "Bengal_2", "Bengal_11"):
        (folder / "images" / f"{name}.jpg").unlink()
    with pytest.raises(DataError, match=r"3 of the 39 images .*Bengal_1\.jpg.*allow_missing"):
        Pets(root=tmp_path, download=False).setup()
    data = Pets(root=tmp_path, download=False, allow_missing=True)
    check(data, [22, 6, 8], masks=True)
    assert [data.describe()[split]["missing"] for split in ("train", "test")] == [2, 1]
    assert "3 of the 39" in caplog.text


@pytest.mark.parametrize(
    ("module", "write", "file"),
    [
        (Pets, layouts.write_pets, "annotations/test.txt"),
        (CUB, layouts.write_cub, "train_test_split.txt"),
        (CUB, layouts.write_cub, "image_class_labels.txt"),
        (Cars, layouts.write_cars, "cars_test_annos_withlabels.mat"),
        (ImageNet, layouts.write_imagenet, "LOC_val_solution.csv"),
        (COCO, layouts.write_coco, "annotations/instances_val2017.json"),
    ],
)
def test_a_damaged_or_missing_annotation_file_is_named(tmp_path, module, write, file):
    path = write(tmp_path) / file
    path.write_text("<html>\n404 Not Found\n")
    with pytest.raises(DataError, match=f"{path.name} is damaged"):
        module(root=tmp_path, download=False).setup()
    path.unlink()
    with pytest.raises(DataError, match=path.name):
        module(root=tmp_path, download=False).setup()


@pytest.mark.parametrize("segmentations", ["inside", "beside", None])
def test_cub(tmp_path, segmentations):
    data = CUB(root=layouts.write_cub(tmp_path, segmentations), download=False)
    assert data.class_names[0] == "Black footed Albatross"
    check(data, [19, 5, 9], masks=True)


def test_cubs_regions_can_be_chosen_and_are_never_swapped_for_the_other(parent, tmp_path):
    kinds = (None, "segmentations", "boxes")
    usual, outlined, boxed = (CUB(parent, False, regions=kind) for kind in kinds)
    check(outlined, [19, 5, 9], masks=True)
    assert np.argwhere(everything(boxed)[0].read()[1])[[0, -1]].tolist() == [[0, 0], [4, 4]]
    assert usual.describe() == outlined.describe() != boxed.describe()
    (layouts.write_cub(tmp_path, None) / "bounding_boxes.txt").unlink()
    for kind, message in (("segmentations", "no segmentations"), ("boxes", "boxes.txt is missing")):
        with pytest.raises(DataError, match=message):
            CUB(tmp_path, False, regions=kind).setup()


@pytest.mark.parametrize("layout", ["torchvision", "kaggle", "car_ims", "folders"])
def test_cars(parent, tmp_path, layout):
    data = Cars(root=layouts.write_cars(tmp_path, layout))
    assert data.num_classes == 196
    assert data.class_names[173] == "Ram C/V Cargo Van Minivan 2012"
    check(data, [21, 3, 8], masks=layout != "folders")
    if layout != "car_ims":
        assert data.describe()["digest"] == Cars(root=parent).describe()["digest"]


def test_the_slash_in_a_cars_name_may_make_a_subfolder(tmp_path):
    folder = layouts.write_cars(tmp_path, "folders")
    ram = folder / "train" / "Ram C"
    ram.mkdir()
    ram.with_name("Ram C-V Cargo Van Minivan 2012").rename(ram / "V Cargo Van Minivan 2012")
    check(Cars(root=folder), [21, 3, 8], masks=False)


def test_a_box_fits_unless_its_image_was_shrunk_by_more_than_a_hundredth():
    box = Boxes(((0, 0, 500, 300),))
    assert [box.fit(375, width) for width in (500, 496, 490)] == [True, True, False]


def test_boxes_of_resized_images_are_dropped_with_a_warning(tmp_path, caplog):
    check(Cars(root=layouts.write_cars(tmp_path, box_scale=2)), [21, 3, 8], masks=False)
    assert "test boxes" in caplog.text


@pytest.mark.parametrize("layout", ["kaggle", "devkit", "folders"])
def test_imagenet(parent, tmp_path, layout):
    data = ImageNet(root=layouts.write_imagenet(tmp_path, layout))
    assert (data.num_classes, data.class_names[65]) == (1000, "sea snake")
    check(data, [17, 1, 9], masks=layout != "folders")
    assert data.describe()["digest"] == ImageNet(root=parent).describe()["digest"]


def test_imagenets_val_alone_serves_for_testing(tmp_path):
    shutil.rmtree(layouts.write_imagenet(tmp_path, "folders") / "train")
    data = ImageNet(root=tmp_path)
    data.setup("test")
    with pytest.raises(DataError, match="train split holds 0"):
        data.setup("fit")


def test_imagenette(parent):
    data = Imagenette(root=parent, download=False)
    check(data, [26, 4, 10], masks=False)
    wide = Imagenette(imagenet_labels=True, root=parent, download=False)
    labels = [sample.label for sample in wide.dataset("test").samples]
    assert labels == list(layouts.IMAGENETTE.values())
    assert [wide.class_names[label].split(",")[0] for label in labels] == data.class_names


def test_a_partial_imagenette_is_noticed(tmp_path):
    folder = layouts.write_imagenette(tmp_path)
    (folder / "train/n01440764/0_0.jpg").unlink()
    with pytest.raises(DataError, match="1 of the 40 images"):
        Imagenette(root=folder, download=False).setup()
    shutil.rmtree(folder / "val/n03888257")
    with pytest.raises(DataError, match="no images for 1 of the 10 classes"):
        Imagenette(root=folder, download=False).setup()


def test_cifar10_from_folders_says_that_it_is_a_subset(parent, caplog):
    data = CIFAR10(root=parent, download=False)
    assert data.image_size == 32
    check(data, [27, 3, 10], masks=False)
    assert "30 training and 10 test images, where the original has 50,000" in caplog.text


def test_cifar10_unpickles_only_files_with_the_right_checksum(tmp_path, monkeypatch):
    _, checksums = layouts.write_cifar10_batches(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(pickle, "loads")
        with pytest.raises(DataError, match="data_batch_1 is not the official file"):
            CIFAR10(root=tmp_path, download=False).setup()
    monkeypatch.setattr(cifar10, "BATCH_CHECKSUMS", checksums)
    data = CIFAR10(root=tmp_path, download=False)
    check(data, [45, 5, 10], masks=False)
    assert np.array_equal(data.dataset("test")[3].image, layouts.photo(3, "test_batch")[:, :32])
