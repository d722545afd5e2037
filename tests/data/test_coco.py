import numpy as np
import pytest
import torch
from pycocotools import mask as run_lengths

from lightning_xai.core import DataError, InputError
from lightning_xai.data import COCO
from lightning_xai.data.datasets.coco import IMAGENET_OUTPUTS
from lightning_xai.data.pairing import imagenet_classes
from tests.data import layouts
from tests.data.test_base import ids
from tests.data.test_pairing import named, spelled

# The first name of each class, for every category but the birds and the dogs.
COUNTERPARTS = """
bicycle: bicycle-built-for-two, mountain bike; motorcycle: moped, motor scooter
car: beach wagon, cab, convertible, jeep, limousine, minivan, Model T, racer, sports car
airplane: airliner, warplane; bus: minibus, school bus, trolleybus
train: bullet train, electric locomotive, freight car, passenger car, steam locomotive, streetcar
truck: fire engine, garbage truck, moving van, pickup, tow truck, trailer truck
boat: canoe, catamaran, container ship, fireboat, gondola, lifeboat, liner, pirate, schooner, \
speedboat, trimaran, yawl
traffic light: traffic light; parking meter: parking meter; bench: park bench
cat: tabby, tiger cat, Persian cat, Siamese cat, Egyptian cat; horse: sorrel; sheep: ram, bighorn
cow: ox; elephant: tusker, Indian elephant, African elephant; zebra: zebra
bear: brown bear, American black bear, ice bear, sloth bear
backpack: backpack; umbrella: umbrella; handbag: purse; tie: bow tie, Windsor tie; skis: ski
sports ball: baseball, basketball, croquet ball, golf ball, ping-pong ball, rugby ball, \
soccer ball, tennis ball, volleyball
tennis racket: racket; bottle: beer bottle, pill bottle, pop bottle, water bottle, wine bottle
wine glass: goblet; cup: coffee mug, cup; bowl: mixing bowl, soup bowl; banana: banana
apple: Granny Smith; sandwich: cheeseburger; orange: orange; broccoli: broccoli; hot dog: hotdog
pizza: pizza; chair: barber chair, folding chair, rocking chair, throne; couch: studio couch
potted plant: pot; bed: four-poster; dining table: dining table; toilet: toilet seat
tv: monitor, screen, television; laptop: laptop, notebook; mouse: mouse; remote: remote control
keyboard: computer keyboard; cell phone: cellular telephone; microwave: microwave; oven: stove
toaster: toaster; sink: washbasin; refrigerator: refrigerator; book: comic book, book jacket
clock: analog clock, digital clock, wall clock; vase: vase; teddy bear: teddy
hair drier: hand blower
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return layouts.write_coco(tmp_path_factory.mktemp("data"))


def coco(root, **options):
    return COCO(root=root, download=False, **options)


def numbers(data):
    return [int(name.removeprefix("val2017/").removesuffix(".jpg")) for name in ids(data, "test")]


def test_each_category_maps_to_the_classes_of_these_names():
    names = [name.split(",")[0] for name in imagenet_classes().values()]
    found = {key: [names[at] for at in outputs] for key, outputs in IMAGENET_OUTPUTS.items()}
    birds, dogs = found.pop("bird"), found.pop("dog")
    entries = (one.split(": ") for one in COUNTERPARTS.strip().replace("\n", "; ").split("; "))
    assert found == {key: listed.split(", ") for key, listed in entries}
    assert (len(dogs), dogs[0], dogs[-1]) == (118, "Chihuahua", "Mexican hairless")
    ends = ["cock", "great grey owl", "black grouse", "black swan", "white stork", "albatross"]
    assert (len(birds), [birds[at] for at in (0, 17, 18, 38, 39, 58)]) == (59, ends)
    every = [at for outputs in IMAGENET_OUTPUTS.values() for at in outputs]
    assert len(set(every)) == len(every)


def test_instances_are_merged_crowds_read_and_small_objects_dropped(folder):
    data = coco(folder, image_size=160)
    assert data.class_names == ["person", "dog", "kite", "cat"]
    assert numbers(data) == [1, 2, 3]
    batch = next(iter(data.test_dataloader()))
    assert batch.objects.tolist() == [[1, -1], [0, 1], [2, -1]]
    assert batch.labels.tolist() == [1, 0, 2]
    dog = torch.from_numpy(layouts.object_mask().repeat(5, 0).repeat(4, 1))
    assert torch.equal(batch.masks[0], torch.stack([dog, torch.zeros_like(dog)]))
    assert torch.equal(batch.masks[1], torch.stack([torch.arange(160).expand(160, -1) < 40, dog]))
    assert batch.images[0, 2][dog].mean() > 0.9
    assert batch.images[0, 2][~dog].mean() < 0.02
    counts = {"images": 3, "masks": 3, "missing": 0, "objects": 4, "without_objects": 2}
    assert data.describe()["test"] == counts
    assert coco(folder, min_area=0.003).dataset("test").samples[1].objects == (0, 1, 3)
    assert len(data.preview(9).ids) == 3


def test_an_object_that_the_crop_removes_is_padding(folder):
    batch = coco(folder, resize="crop", crop_fraction=0.5).dataset("test").batch([1])
    assert batch.objects.tolist() == [[-1, 1]]


def test_compressed_run_lengths(tmp_path):
    instances = layouts.coco_instances()
    encoded = run_lengths.encode(np.asfortranarray(layouts.object_mask(), np.uint8))
    instances["annotations"][0]["segmentation"] = encoded | {"counts": encoded["counts"].decode()}
    _, masks = coco(layouts.write_coco(tmp_path, instances)).dataset("test").samples[0].read()
    assert np.array_equal(masks[..., 0], layouts.object_mask())


@pytest.mark.parametrize("names", ["timm", "wnids", "numbers"])
def test_an_imagenet_model_has_dogs_but_no_people_and_its_kite_is_a_bird(folder, names):
    data = coco(folder)
    data.setup()
    model = named([str(at) for at in range(1000)] if names == "numbers" else spelled(names))
    assert data.pair_with(model) == [(), tuple(range(151, 269)), (), (281, 282, 283, 284, 285)]
    assert numbers(data) == [1, 2]
    batch = data.preview(2)
    assert (batch.objects.tolist(), batch.labels.tolist()) == ([[1], [1]], [1, 1])
    assert data.describe()["test"]["without_objects"] == 3


def test_a_model_of_cocos_own_categories(folder, caplog):
    data = coco(folder)
    assert data.pair_with(named(["cat", "N/A", "Dog", "person"])) == [(3,), (2,), (), (0,)]
    assert "1 of the model's classes, such as 'N/A'" in caplog.text
    assert data.pair_with(named(list("0123"))) == [(0,), (1,), (2,), (3,)]
    assert numbers(data) == [1, 2, 3]
    with pytest.raises(InputError, match="2 of the 3, such as 'eagle'"):
        data.pair_with(named(["eagle", "kite", "owl"]))
    with pytest.raises(InputError, match=r"4 classes.*3 outputs"):
        data.pair_with(named(list("012")))


@pytest.mark.parametrize(
    ("options", "stage", "message"),
    [
        ({}, "fit", "COCO is a benchmark, and has no train split"),
        ({}, "validate", "no val split"),
        ({"min_area": 1}, "test", "min_area is 1"),
        ({"min_area": 0.9}, "test", "Lower min_area"),
    ],
)
def test_what_coco_cannot_do_is_refused(folder, options, stage, message):
    with pytest.raises(InputError, match=message):
        coco(folder, **options).setup(stage)


def test_missing_images_stop_the_run_unless_allowed_and_resized_ones_always(tmp_path):
    images = layouts.write_coco(tmp_path) / "val2017"
    (images / "000000000002.jpg").unlink()
    with pytest.raises(DataError, match=r"1 of the 3 images.*allow_missing"):
        coco(tmp_path).setup()
    data = coco(tmp_path, allow_missing=True)
    assert (numbers(data), data.describe()["test"]["missing"]) == ([1, 3], 1)
    layouts.save(images / "000000000001.jpg", layouts.picture(1)[::2, ::2])
    with pytest.raises(DataError, match=r"1\.jpg is 20 × 16 pixels"):
        data.preview(2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 77}, "found no 77"),
        ({"category_id": 12}, "found no 12"),
        ({"segmentation": []}, "it has no outline"),
        ({"segmentation": [[0, 0, 9, 0, 9]]}, "cannot reshape"),
        ({"segmentation": [[0, 0, 9, 0, 9, 1e9]]}, "its outline lies far outside"),
        ({"segmentation": [[0, 0, 9, 0, 9, None]]}, "its outline has a point that is not"),
        ({"segmentation": {"size": [32, 40], "counts": [5, 5]}}, "its run lengths"),
        ({"segmentation": {"size": [32, 40], "counts": "55"}}, "its run lengths"),
        ({"segmentation": {"size": [40, 32], "counts": [0, 1280]}}, "its run lengths"),
    ],
)
def test_a_faulty_annotation_is_named(tmp_path, change, message):
    instances = layouts.coco_instances()
    instances["annotations"][0] |= change
    with pytest.raises(DataError, match=f"val2017.json is damaged.*annotation 100: {message}"):
        coco(layouts.write_coco(tmp_path, instances)).setup()
