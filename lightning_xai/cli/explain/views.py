"""What the model sees of a picture, and where its maps belong on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from lightning_xai.core import Classifier
from lightning_xai.data import read_image
from lightning_xai.data.bit_depth import Scaling
from lightning_xai.viz import overlay

#: Overlays of larger pictures are shrunk to this long side.
MAX_SIDE = 2048


@dataclass(frozen=True)
class View:
    """A picture and the model's input.

    Attributes:
        picture: As a viewer shows it.
        box: The left, top, right and bottom of the part that the model sees, from 0 to 1.
        image: That part, as (3, H, W) in [0, 1].
    """

    picture: Image.Image
    box: tuple[float, float, float, float]
    image: Tensor

    @classmethod
    def read(
        cls, path: Path, model: Classifier, size: tuple[int, int], crop: bool, scaling: Scaling
    ) -> Self:
        """Read a file, and squash all of it to (H, W) or take the model's centre crop."""
        picture = Image.fromarray(read_image(path, max(MAX_SIDE, *size), scaling))
        width = height = 1.0
        if crop and model.crop_mode == "center":
            scale = min(picture.height / size[0], picture.width / size[1])
            width, height = scale * size[1] / picture.width, scale * size[0] / picture.height
        if crop:
            width, height = (side * min(model.crop_fraction, 1) for side in (width, height))
        left, top = max(1 - width, 0) / 2, max(1 - height, 0) / 2
        box = (left, top, 1 - left, 1 - top)
        resample = Image.Resampling[model.interpolation.upper()]
        pixels = np.array(picture.resize(size[::-1], resample, _in_pixels(box, picture)))
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        return cls(picture, box, torch.from_numpy(pixels).permute(2, 0, 1) / 255)

    def draw(self, values: Tensor, signed: bool) -> Image.Image:
        """Draw an (h, w) map where it belongs. What the model did not see stays in faded colour."""
        left, top, right, bottom = (round(edge) for edge in _in_pixels(self.box, self.picture))
        seen = self.picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        drawn = overlay(seen, values, signed)
        if drawn.size == self.picture.size:
            return drawn
        canvas = ImageEnhance.Contrast(self.picture).enhance(0.4)
        canvas.paste(drawn, (left, top))
        return canvas


def _in_pixels(
    box: tuple[float, float, float, float], picture: Image.Image
) -> tuple[float, float, float, float]:
    width, height = picture.size
    return box[0] * width, box[1] * height, box[2] * width, box[3] * height
