"""A folder in which one class bears a stamp, and a model whose every number is known."""

from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from torch import nn

import lightning_xai as lx

SIZE, SIDE = 48, 12
NAMES = ("ant", "bee", "cow")
STAMP = np.kron(np.random.default_rng(0).integers(0, 2, (SIDE // 2,) * 2), np.ones((2, 2)))


def write_images(folder, counts, shape=(SIZE, SIZE), stamped=("ant",)):
    """Write smooth pictures, and return the box in pixels of each stamp, by its image's id."""
    rng, boxes = np.random.default_rng(1), {}
    for name, count in counts.items():
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            coarse = rng.uniform(60, 200, (5, 5, 3))
            pixels = cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC).clip(0, 255)
            image = f"{name}/{number:02d}.png"
            if name in stamped:
                top, left = rng.integers(2, SIZE - SIDE - 2, 2) + (np.array(shape) - SIZE) // 2
                pixels[top : top + SIDE, left : left + SIDE] = 255 * STAMP[..., None]
                boxes[image] = left, top, left + SIDE, top + SIDE
            Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, image))
    return boxes


class StampFinder(nn.Module):
    """The first output is high if the stamp is anywhere. The others follow the mean colour."""

    def __init__(self, outputs, reliance):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, SIDE + 1, padding=SIDE // 2), nn.ReLU())
        self.head = nn.Linear(4, outputs)
        pattern = torch.tensor(STAMP - STAMP.mean())
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.zero_()
            filters = self.features[0]
            filters.weight[0, :, :SIDE, :SIDE] = pattern / pattern.square().sum() / 3
            filters.weight[1:] = torch.eye(3)[..., None, None] / (SIDE + 1) ** 2
            filters.bias[0] = -0.5
            colours = torch.randn(outputs, 3, generator=torch.Generator().manual_seed(2))
            self.head.weight[:, 1:] = 4 * (colours - colours.mean(1, keepdim=True))
            self.head.weight[0, 0], self.head.bias[0] = reliance, -4

    def forward(self, images):
        features = self.features(images)
        return self.head(torch.cat([features[:, :1].amax((2, 3)), features[:, 1:].mean((2, 3))], 1))


def stamp_model(names=NAMES, reliance=20.0, task=None):
    plain = {"mean": [0.0] * 3, "std": [1.0] * 3, "image_size": SIZE}
    network = StampFinder(len(names), reliance).eval()
    return lx.load_classifier(network, class_names=list(names), task=task, **plain)


def write_table(folder, task, count=8):
    """List unstamped images by their names alone, with two labels or targets and a patient."""
    write_images(folder, {"images": count})
    rng = np.random.default_rng(3)
    rows = rng.normal(size=(count, 2)) if task == "regression" else rng.integers(0, 2, (count, 2))
    lines = [f"{at:02d}.png,{a},{b},p{at // 2}" for at, (a, b) in enumerate(rows)]
    Path(folder, "labels.csv").write_text("\n".join(["file,cow,ant,patient_id", *lines, ""]))
    return rows
