"""Tiny fake datasets, laid out like the real ones.

Each image's colour gives away its class (see ``shade``), and its object is a white rectangle at
``BOX``, so a test can check labels and masks against the pixels that a loader returns.
"""

import hashlib
import json
import pickle

import numpy as np
from PIL import Image
from scipy.io import savemat

from lightning_xai.core import derive_seed
from lightning_xai.data import Cars

HEIGHT, WIDTH = 32, 40
BOX = LEFT, TOP, RIGHT, BOTTOM = 8, 16, 24, 28

PETS = ("Abyssinian", "american_bulldog", "Bengal")
BIRDS = ("001.Black_footed_Albatross", "002.Laysan_Albatross", "003.Sooty_Albatross")
CAR_LABELS = (0, 1, 6, 173)
# WordNet id: index of a 1000-class model's output, and id in the devkit.
SYNSETS = {"n01440764": (0, 449), "n01751748": (65, 490), "n02119789": (278, 1)}
IMAGENETTE = {
    "n01440764": 0,
    "n02102040": 217,
    "n02979186": 482,
    "n03000684": 491,
    "n03028079": 497,
    "n03394916": 566,
    "n03417042": 569,
    "n03425413": 571,
    "n03445777": 574,
    "n03888257": 701,
}
CIFAR = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def shade(label):
    return label % 10 * 20, label // 10 % 10 * 20, label // 100 * 20


def object_mask():
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[TOP:BOTTOM, LEFT:RIGHT] = True
    return mask


def picture(label):
    pixels = np.full((HEIGHT, WIDTH, 3), shade(label), np.uint8)
    pixels[object_mask()] = 255
    return pixels


def photo(label, *seed):
    """The picture with a strip of noise, so that it is no copy of another of its class."""
    pixels = picture(label)
    noise = np.random.default_rng(derive_seed(label, *seed)).integers(200, size=(5, 20, 3))
    pixels[4:14] = noise.repeat(2, 0).repeat(2, 1)
    return pixels


def everything(data):
    return [one for split in ("train", "val", "test") for one in data.dataset(split).samples]


def check(data, sizes, masks):
    """Compare each label with its image's colour, and each mask with its white rectangle."""
    description = data.describe()
    assert [description[split]["images"] for split in ("train", "val", "test")] == sizes
    assert description["test"]["masks"] == (sizes[2] if masks else 0)
    assert len({sample.id for sample in everything(data)}) == sum(sizes)
    for sample in everything(data):
        image, mask = sample.read()
        assert tuple(image[0, 0]) == shade(sample.label)
        assert mask is None or np.array_equal(mask, object_mask())


def save(path, pixels):
    """Write pixels without loss, whatever the extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")
    return path


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_structs(path, name, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    array = np.array([tuple(row.values()) for row in rows], [(key, object) for key in rows[0]])
    savemat(path, {name: array})


def write_class_folders(folder, labels, count, prefix=""):
    for name, label in labels.items():
        for number in range(count):
            save(
                folder / name / f"{prefix}{label}_{number}.jpg",
                photo(label, folder.name, prefix, number),
            )
    return folder


def write_pets(root):
    folder = root / "oxford-iiit-pet"
    trimap = np.where(object_mask(), 3, 2).astype(np.uint8)
    trimap[TOP + 2 : BOTTOM - 2, LEFT + 2 : RIGHT - 2] = 1
    for file, numbers in (("trainval", range(1, 11)), ("test", range(11, 14))):
        lines = ["#Image CLASS-ID SPECIES BREED ID"]
        for label, breed in enumerate(PETS):
            for name in (f"{breed}_{number}" for number in numbers):
                save(folder / "images" / f"{name}.jpg", photo(label, name))
                save(folder / "annotations" / "trimaps" / f"{name}.png", trimap)
                lines.append(f"{name} {label + 1} 1 1")
        write_lines(folder / "annotations" / f"{file}.txt", lines)
    save(folder / "images" / "Bengal_99.jpg", picture(9))
    (folder / "images" / "Abyssinian_1.mat").write_bytes(b"MATLAB")
    (folder / "annotations" / "trimaps" / "._Abyssinian_1.png").write_bytes(b"\0\5\26\7")
    return folder


def write_cub(root, segmentations="inside"):
    """``segmentations`` is ``"inside"`` the folder, ``"beside"`` it, or ``None``."""
    folder = root / "CUB_200_2011"
    rows = [(label, number) for label in range(len(BIRDS)) for number in range(11)]
    names = [f"{BIRDS[label]}/Bird_{number:04}.jpg" for label, number in rows]
    votes = np.where(object_mask(), 204, 0).astype(np.uint8)
    votes[0, :4], votes[TOP, LEFT] = 51, 255
    for name, (label, _) in zip(names, rows, strict=True):
        save(folder / "images" / name, photo(label, name))
        if segmentations:
            parent = folder if segmentations == "inside" else root
            save((parent / "segmentations" / name).with_suffix(".png"), votes)
    box = "0 0 5 5" if segmentations else f"{LEFT}.0 {TOP}.0 {RIGHT - LEFT}.0 {BOTTOM - TOP}.0"
    for file, values in {
        "classes": BIRDS,
        "images": names,
        "image_class_labels": [label + 1 for label, _ in rows],
        "train_test_split": [int(number < 8) for _, number in rows],
        "bounding_boxes": [box] * len(rows),
    }.items():
        write_lines(folder / f"{file}.txt", [f"{at} {one}" for at, one in enumerate(values, 1)])
    return folder


def write_cars(root, layout="torchvision", box_scale=1):
    """``layout`` is ``"torchvision"``, ``"kaggle"``, ``"car_ims"`` or ``"folders"``."""
    folder = root / "stanford_cars"
    edges = {"bbox_x1": LEFT + 1, "bbox_y1": TOP + 1, "bbox_x2": RIGHT, "bbox_y2": BOTTOM}
    box = {name: edge * box_scale for name, edge in edges.items()}
    names, everything = Cars().class_names, []
    for split, count in (("train", 6), ("test", 2)):
        rows = []
        for number, label in enumerate(CAR_LABELS * count, 1):
            file, joint = f"{number:05}.jpg", f"car_ims/{len(everything) + 1:06}.jpg"
            path = {
                "torchvision": f"cars_{split}/{file}",
                "kaggle": f"cars_{split}/cars_{split}/{file}",
                "car_ims": joint,
                "folders": f"{split}/{names[label].replace('/', '-')}/{file}",
            }[layout]
            save(folder / path, photo(label, split, number))
            row = {**box, "class": label + 1}
            rows.append({**row, "fname": file})
            everything.append({"relative_im_path": joint, **row, "test": int(split == "test")})
        if layout in ("torchvision", "kaggle"):
            file = "devkit/cars_train_annos" if split == "train" else "cars_test_annos_withlabels"
            write_structs(folder / f"{file}.mat", "annotations", rows)
    if layout != "folders":
        write_structs(folder / "cars_annos.mat", "annotations", everything)
    return folder


def write_imagenet(root, layout="kaggle"):
    """``layout`` is ``"kaggle"``, ``"devkit"`` or ``"folders"``."""
    folder = root / "imagenet"
    images = folder / "ILSVRC/Data/CLS-LOC" if layout == "kaggle" else folder
    write_class_folders(images / "train", {wnid: ids[0] for wnid, ids in SYNSETS.items()}, 6)
    val = {f"ILSVRC2012_val_{at:08}": wnid for at, wnid in enumerate([*SYNSETS] * 3, 1)}
    for name, wnid in val.items():
        parent = images / "val" / (wnid if layout == "folders" else "")
        save(parent / f"{name}.JPEG", photo(SYNSETS[wnid][0], name))
    halves = (LEFT, TOP, RIGHT - 1, TOP + 3), (LEFT, TOP + 4, RIGHT - 1, BOTTOM - 1)
    if layout == "kaggle":
        lines = [
            f"{name}," + "".join("{} {} {} {} {} ".format(wnid, *box) for box in halves)
            for name, wnid in reversed(val.items())
        ]
        write_lines(folder / "LOC_val_solution.csv", ["ImageId,PredictionString", *lines])
    if layout == "devkit":
        devkit = folder / "ILSVRC2012_devkit_t12" / "data"
        synsets = [{"ILSVRC2012_ID": ids[1], "WNID": wnid} for wnid, ids in SYNSETS.items()]
        write_structs(devkit / "meta.mat", "synsets", synsets)
        truth = [SYNSETS[wnid][1] for wnid in val.values()]
        write_lines(devkit / "ILSVRC2012_validation_ground_truth.txt", truth)
        edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
        objects = [f"<object><bndbox>{edges.format(*box)}</bndbox></object>" for box in halves]
        for name in val:
            write_lines(folder / "val" / f"{name}.xml", ["<annotation>", *objects, "</annotation>"])
    return folder


def write_imagenette(root):
    folder = root / "imagenette2"
    labels = {wnid: label for label, wnid in enumerate(IMAGENETTE)}
    write_class_folders(folder / "train", labels, 3)
    write_class_folders(folder / "val", labels, 1)
    paths = [path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*.jpg"))]
    write_lines(folder / "noisy_imagenette.csv", ["path,is_valid", *(f"{one}," for one in paths)])
    return folder


def write_cifar10(root):
    folder = root / "cifar10"
    labels = {name: label for label, name in enumerate(CIFAR)}
    write_class_folders(folder / "train", labels, 3)
    write_class_folders(folder / "test", labels, 1)
    return folder


def write_cifar10_batches(root):
    """Return the folder, and the checksums that must stand in for the official ones."""
    folder = root / "cifar-10-batches-py"
    folder.mkdir(parents=True)
    names = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
    checksums = {"train": {}, "test": {}}
    for split, files in names.items():
        for name in files:
            images = [photo(label, name)[:, :32].transpose(2, 0, 1).ravel() for label in range(10)]
            content = pickle.dumps({"data": np.stack(images), "labels": list(range(10))})
            (folder / name).write_bytes(content)
            checksums[split][name] = hashlib.md5(content).hexdigest()
    return folder, checksums


def rectangle(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def coco_instances():
    """Five images. Person, dog, kite and cat have the labels 0 to 3, and are listed out of order.

    1: a dog at ``BOX``. 2: a crowd of people in the first ten columns, a dog in two parts at
    ``BOX``, and a cat of four pixels. 3: only a kite. 4: nothing. 5: only that cat.
    """
    crowd = {"size": [HEIGHT, WIDTH], "counts": [0, 10 * HEIGHT, 30 * HEIGHT]}
    rows = [
        (1, 18, [rectangle(*BOX)]),
        (2, 18, [rectangle(LEFT, TOP, LEFT + 10, BOTTOM)]),
        (2, 18, [[1, 1, 9, 9], rectangle(LEFT + 6, TOP, RIGHT, BOTTOM)]),
        (2, 90, [rectangle(30, 2, 32, 4)]),
        (2, 1, crowd),
        (3, 38, [rectangle(*BOX)]),
        (5, 90, [rectangle(30, 2, 32, 4)]),
    ]
    names = {90: "cat", 1: "person", 38: "kite", 18: "dog"}
    return {
        "images": [
            {"id": at, "file_name": f"{at:012}.jpg", "height": HEIGHT, "width": WIDTH}
            for at in range(5, 0, -1)
        ],
        "categories": [{"id": number, "name": name} for number, name in names.items()],
        "annotations": [
            {"id": at, "image_id": image, "category_id": category, "segmentation": outline}
            for at, (image, category, outline) in enumerate(rows, 100)
        ],
    }


def write_coco(root, instances=None):
    folder = root / "coco"
    for number in range(1, 6):
        save(folder / "val2017" / f"{number:012}.jpg", picture(number))
    text = json.dumps(instances or coco_instances())
    write_lines(folder / "annotations" / "instances_val2017.json", [text])
    return folder


def write_my_images(root, count=12):
    return write_class_folders(root / "my-images", {"ant": 0, "bee": 1, "cow": 2}, count)


def write_all(root):
    """Write every dataset under one parent. ``Folder``'s own root is ``root / "my-images"``."""
    write_pets(root)
    write_cars(root)
    write_cub(root)
    write_imagenette(root)
    write_imagenet(root)
    write_cifar10(root)
    write_coco(root)
    write_my_images(root)
    return root
