"""A user's folder: images, masks, a file of weights, a class of their own, and configs."""

import importlib
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from PIL import Image

NETWORK = {"channels": [8, 8, 8, 8], "stem_width": 8}
CODE = '''
from lightning_xai import Explainer
from lightning_xai.methods import Classification

POWER = 1


class Mine(Classification):
    """A method of the user's own."""

    def forward(self, images):
        return super().forward(images) * POWER


class Brightness(Explainer):
    """An explainer of the user's own."""

    def attribute(self, model, images, targets):
        return images.mean(1, keepdim=True).expand(-1, targets.shape[1], -1, -1) ** POWER
'''


def picture(*seed):
    cells = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
    return Image.fromarray(cells.repeat(4, 0).repeat(4, 1))


def write_study(folder=Path()):
    for label, name in enumerate(("ant", "bee")):
        for kind in ("images", "masks"):
            (folder / kind / name).mkdir(parents=True)
        for index in range(10):
            picture(label, index).save(folder / f"images/{name}/{index}.png")
            mask = np.zeros((32, 32), np.uint8)
            mask[index : index + 12, 8:20] = 255
            Image.fromarray(mask).save(folder / f"masks/{name}/{index}.png")
    network = timm.create_model("test_resnet", num_classes=2)
    torch.save(network.state_dict(), folder / "weights.pth")
    (folder / "users_code.py").write_text(CODE)
    data = {"root": "images", "masks": "../masks", "image_size": 32, "batch_size": 8}
    shared = {
        "data": {"class_path": "Folder", "init_args": data | {"test_fraction": 0.2}},
        "trainer": {"max_epochs": 1, "accelerator": "cpu", "devices": 1},
    }
    options = {"architecture": "test_resnet", "architecture_options": NETWORK}
    aha = {"classifier": "net.yaml", "width": 8, "grid_sizes": [4, 8], "points": 1}
    aha["metric_points"] = 2
    plan = {
        "classifier": "weights.pth",
        "classifier_options": {"architecture": "test_resnet", "class_names": ["ant", "bee"]},
        "explainers": ["gradcam"],
        "metrics": ["region_attribution"],
    }
    for name, content in {
        "net": {"model": {"class_path": "Classification", "init_args": options}},
        "mine": {"model": {"class_path": "users_code.Mine", "init_args": options}},
        "later": {"model": {"class_path": "AHA", "init_args": aha}},
        "scores": {"evaluation": plan},
    }.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | content))


def edit(file, old, new):
    """Change a file, and forget the user's module, as a new process would."""
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    sys.modules.pop("users_code", None)
    importlib.invalidate_caches()
