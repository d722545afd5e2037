"""The images to explain: finding them, reading them, and what the model sees of each."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.core.history import SeenImages
from lightning_xai.data.bit_depth import Window
from lightning_xai.data.channels import as_floats, channels_last, is_rgb, with_pillow
from lightning_xai.data.image_files import find_images
from lightning_xai.data.inputs import Images, InputImage, InputReader, single_inputs
from lightning_xai.data.transforms import Box, EvaluationTransform
from lightning_xai.viz.overlays import as_picture, overlay

Size: TypeAlias = tuple[int, int]


#: Overlays of larger pictures are shrunk to this long side.
MAX_SIDE = 2048


def gather_images(
    given: Images, out: Path | None, overlays: Container[Path]
) -> tuple[list[InputImage], int]:
    """List the images, with each file once.

    Args:
        given: As ``lx.explain`` takes them.
        out: The folder of results, which may not be one of the given folders.
        overlays: Files that a search of a folder leaves out.

    Returns:
        The images, and how many overlays were left out.
    """
    items = list(single_inputs(given))
    if not items:
        raise InputError("Got no images. Give files, folders, PIL images, arrays or tensors.")
    if all(isinstance(item, Path) and not item.exists() for item in items):
        raise DataError(f"{items[0]} does not exist. Give image files, or folders of them.")
    found: dict[str | int, InputImage] = {}
    left_out: set[Path] = set()
    for item in items:
        if not isinstance(item, Path):
            found[len(found)] = InputImage(f"image-{len(found)}", item)
            continue
        files = _search(item, out) if item.is_dir() else [item]
        earlier = {file for file in files if file != item and file in overlays}
        if len(earlier) == len(files):
            held = "only overlays that explain wrote" if files else "no images"
            raise DataError(f"{item} holds {held}. Give a folder of images, or image files.")
        left_out |= earlier
        for file in (file for file in files if file not in earlier):
            # Not resolve(), since two links to one file are two images.
            found.setdefault(os.path.abspath(file), InputImage(str(file), file))  # noqa: PTH100
    return list(found.values()), len(left_out)


def _search(folder: Path, out: Path | None) -> list[Path]:
    if out is not None and folder.resolve() == out.resolve():
        raise InputError(
            f"The results would lie among the images in {out}. Give another folder for them, "
            f"such as {out / 'explanations'}."
        )
    return find_images(folder)


def common_size(images: list[InputImage]) -> Size | None:
    """Return the (H, W) of the images, if all are arrays or tensors of one size."""
    sizes = set()
    for name, content in images:
        if not isinstance(content, np.ndarray | Tensor):
            return None
        layout = np.broadcast_to(False, content.shape)
        sizes.add(channels_last(layout, name, first=isinstance(content, Tensor)).shape[:2])
    return sizes.pop() if len(sizes) == 1 else None


class Scans(InputReader):
    """Reads a call's images as :class:`InputReader` does, and says how it reads their scans.

    Attributes:
        notes: The rule, and what it clips or leaves dark. Empty without scans.
    """

    def __init__(
        self,
        images: list[InputImage],
        model: Classifier,
        bit_depth: int | None,
        window: Window | None,
    ) -> None:
        warnings: list[str] = []
        super().__init__(images, model, bit_depth, window, warnings.append)
        self.notes = []
        kinds = {
            "window": ("One window", window is not None and "as window says"),
            "integers": (f"{self.scaling.bit_depth} bits", bit_depth and "as bit_depth says"),
            "floats": ("Floating point", None),
        }
        for kind, (name, asked) in kinds.items():
            if ends := getattr(self.scaling, kind):
                reason = "to hold every scan of this call"
                if any(not isinstance(r, SeenImages) or r.scaling[kind] for r in model.history):
                    reason = "as in the model's run"
                black, white = ends
                self.notes.append(
                    f"{name}, from {black:.10g} (black) to {white:.10g}, {asked or reason}."
                )
        if self.scaling.per_file:
            self.notes.append("A file with values beyond that widens it.")
        if self.scaling.window is None and any(one.window for one in self.extents.values()):
            self.notes.append("A DICOM file that states a window is read with that.")
        self.notes += warnings

    def describe(self, image: InputImage) -> dict[str, Any]:
        """Return an image's ``bit_depth``, and its ``window``: the values of black and of white."""
        if (extent := self.extents.get(image.id)) is None:
            return {"bit_depth": 8, "window": (0, 255)}
        black, white = self.scaling.of_file(extent)
        has_no_depth = extent.is_float or extent.window or self.scaling.window
        depth = 32 if has_no_depth else int(white - black).bit_length()
        return {"bit_depth": depth, "window": (black, white)}


class View(NamedTuple):
    """A picture and the model's input.

    Attributes:
        position: Among all the images of a call.
        picture: In RGB, as a viewer shows the model's channels.
        box: The part that the model sees.
        image: That part, as (C, H, W) in [0, 1].
    """

    position: int
    picture: Image.Image
    box: Box
    image: Tensor

    @classmethod
    def of(
        cls, position: int, pixels: np.ndarray, model: Classifier, size: Size, crop: bool
    ) -> Self:
        """Squash all of an image's pixels to (H, W), or take the model's centre crop."""
        picture = Image.fromarray(pixels) if is_rgb(pixels) else as_picture(_as_tensor(pixels))
        if size[0] == size[1]:
            transform = EvaluationTransform.of(model, size[0], crop)
            seen, box = transform(pixels, None)[0], transform.box(pixels.shape)
        else:
            box = _oblong_crop(picture, model, size) if crop else (0.0, 0.0, 1.0, 1.0)
            resample = Image.Resampling[model.interpolation.upper()]
            corners = _in_pixels(box, picture)
            seen = with_pillow(pixels, lambda part: part.resize(size[::-1], resample, corners))
        picture.thumbnail((MAX_SIDE, MAX_SIDE))
        return cls(position, picture, box, _as_tensor(seen))

    def overlay(self, values: Tensor, signed: bool) -> Image.Image:
        """Draw an (h, w) map on the part of the picture that the model saw. The rest is faded."""
        left, top, right, bottom = (round(edge) for edge in _in_pixels(self.box, self.picture))
        seen = self.picture.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
        drawn = overlay(seen, values, signed)
        if drawn.size == self.picture.size:
            return drawn
        canvas = ImageEnhance.Contrast(self.picture).enhance(0.4)
        canvas.paste(drawn, (left, top))
        return canvas


class Panel(NamedTuple):
    """A picture in a figure."""

    picture: Image.Image
    title: str
    caption: str
    defect: str | None = None
    unreliable: bool = False


def _as_tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(as_floats(pixels)).permute(2, 0, 1)


def _oblong_crop(picture: Image.Image, model: Classifier, size: Size) -> Box:
    width = height = min(model.crop_fraction, 1)
    if model.crop_mode == "center":
        scale = min(picture.height / size[0], picture.width / size[1])
        width *= scale * size[1] / picture.width
        height *= scale * size[0] / picture.height
    left, top = max(1 - width, 0) / 2, max(1 - height, 0) / 2
    return left, top, 1 - left, 1 - top


def _in_pixels(box: Box, picture: Image.Image) -> Box:
    width, height = picture.size
    return box[0] * width, box[1] * height, box[2] * width, box[3] * height
