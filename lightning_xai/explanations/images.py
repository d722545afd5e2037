"""The images to explain: finding them, reading them, and what the model sees of each."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from lightning_xai.core import Classifier, DataError, InputError
from lightning_xai.core.history import History, SeenImages
from lightning_xai.data.bit_depth import Extent, Scaling, scaling_for
from lightning_xai.data.channels import as_floats, is_rgb, with_channels, with_pillow
from lightning_xai.data.image_files import find_images
from lightning_xai.data.images import array_pixels, as_pixels, decode_image, read_extent
from lightning_xai.viz.overlays import as_picture, overlay

OneInput: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor
Images: TypeAlias = OneInput | Iterable[OneInput]
Size: TypeAlias = tuple[int, int]
#: The left, top, right and bottom of a part of a picture, from 0 to 1.
Box: TypeAlias = tuple[float, float, float, float]

#: Overlays of larger pictures are shrunk to this long side.
MAX_SIDE = 2048


class InputImage(NamedTuple):
    """A file with its path as its id, or an image in memory as ``image-N``, with N from 0."""

    id: str
    content: Path | Image.Image | np.ndarray | Tensor

    @property
    def path(self) -> Path | None:
        """Its file, if it has one."""
        return self.content if isinstance(self.content, Path) else None

    def pixels(self, min_side: int, scaling: Scaling) -> np.ndarray:
        """Return (H, W, 3) values from 0 to 255. A large file is decoded at a smaller size."""
        if self.path is None:
            return array_pixels(as_pixels(self.content, self.id), self.id)
        return decode_image(self.path, min_side, scaling, None)[0]


def gather_images(
    given: Images, out: Path | None, overlays: Container[Path]
) -> tuple[list[InputImage], int]:
    """List the images, with each file once. Images in memory are checked now, and files later.

    Args:
        given: As ``lx.explain`` takes them.
        out: The folder of results, which may not be one of the given folders.
        overlays: Files that a search of a folder leaves out.

    Returns:
        The images, and how many overlays were left out.
    """
    items = list(_single_inputs(given))
    if not items:
        raise InputError("Got no images. Give files, folders, PIL images, arrays or tensors.")
    if all(isinstance(item, Path) and not item.exists() for item in items):
        raise DataError(f"{items[0]} does not exist. Give image files, or folders of them.")
    found: dict[str | int, InputImage] = {}
    left_out: set[Path] = set()
    for item in items:
        if not isinstance(item, Path):
            found[len(found)] = _in_memory(item, f"image-{len(found)}")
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


def _single_inputs(given: Any) -> Iterator[Any]:
    """Yield each path and each image, with a batch taken apart."""
    single = isinstance(given, str | bytes | dict | np.ndarray | Tensor)
    for item in [given] if single or not isinstance(given, Iterable) else given:
        if isinstance(item, str | os.PathLike):
            yield Path(item).expanduser()
        elif isinstance(item, np.ndarray | Tensor):
            item = item.detach().cpu() if isinstance(item, Tensor) else item
            yield from item if item.ndim == 4 else [item]
        elif isinstance(item, Image.Image):
            yield item
        else:
            raise InputError(
                f"Got a {type(item).__name__} as an image. Give a path, a PIL image, an array or a "
                "tensor, or a list of them. Leave out any labels."
            )


def _in_memory(image: Any, name: str) -> InputImage:
    shape = tuple(getattr(image, "shape", ()))
    if len(shape) == 3 and {shape[0], shape[-1]} <= {1, 3}:
        raise InputError(
            f"{name} has the shape {shape}, so its channels could be first or last. Give it as a "
            "PIL image."
        )
    as_pixels(image, name)
    return InputImage(name, image)


def _search(folder: Path, out: Path | None) -> list[Path]:
    if out is not None and folder.resolve() == out.resolve():
        raise InputError(
            f"The results would lie among the images in {out}. Give another folder for them, "
            f"such as {out / 'explanations'}."
        )
    return find_images(folder)


def common_size(images: list[InputImage]) -> Size | None:
    """Return the (H, W) of the images, if all are arrays or tensors of one size."""
    if not all(isinstance(image.content, np.ndarray | Tensor) for image in images):
        return None
    sizes = {as_pixels(image.content).shape[:2] for image in images}
    return sizes.pop() if len(sizes) == 1 else None


class Scans:
    """The files of more than 8 bits among a call's images.

    Args:
        images: All the files.
        history: The model's, whose own rule comes first.
        bit_depth: The user's choice, which replaces both.

    Attributes:
        scaling: With which they are read.
        notes: The rule, and what it clips or leaves dark. Empty without such files.
    """

    def __init__(self, images: list[Path], history: History, bit_depth: int | None) -> None:
        self._extents: dict[Path, Extent] = {}
        for path in images:
            with suppress(DataError):  # It is named and skipped when its turn comes.
                if extent := read_extent(path):
                    self._extents[path] = extent
        warnings: list[str] = []
        self.scaling = scaling_for(self._extents.values(), history, bit_depth, warnings.append)
        if bit_depth is not None and self.scaling.integers is None:
            raise InputError(
                "bit_depth would do nothing: no image has whole numbers of more than 8 bits. "
                "Leave it out."
            )
        self.notes = []
        kinds = {"integers": f"{self.scaling.bit_depth} bits", "floats": "Floating point"}
        for kind, name in kinds.items():
            if window := getattr(self.scaling, kind):
                reason = "to hold every scan of this call"
                if any(not isinstance(run, SeenImages) or run.scaling[kind] for run in history):
                    reason = "as in the model's run"
                if bit_depth is not None and kind == "integers":
                    reason = "as bit_depth says"
                black, white = window
                self.notes.append(f"{name}, from {black:.10g} (black) to {white:.10g}, {reason}.")
        if self.scaling.per_file:
            self.notes.append("A file with values beyond that widens it.")
        self.notes += warnings

    def describe(self, path: Path | None) -> dict[str, Any]:
        """Return a file's ``bit_depth``, and its ``window``: the values of black and of white."""
        if path is None or (extent := self._extents.get(path)) is None:
            return {"bit_depth": 8, "window": (0, 255)}
        black, white = self.scaling.of_file(extent)
        depth = 32 if extent.is_float else int(white - black).bit_length()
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
        pixels = with_channels(pixels, model.channels, "An image")
        picture = Image.fromarray(pixels) if is_rgb(pixels) else as_picture(_as_tensor(pixels))
        width = height = 1.0
        if crop and model.crop_mode == "center":
            scale = min(picture.height / size[0], picture.width / size[1])
            width, height = scale * size[1] / picture.width, scale * size[0] / picture.height
        if crop:
            width, height = (side * min(model.crop_fraction, 1) for side in (width, height))
        left, top = max(1 - width, 0) / 2, max(1 - height, 0) / 2
        box = (left, top, 1 - left, 1 - top)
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
    """A picture on the page or in a figure. A ``wide`` one takes a whole row of the page."""

    picture: Image.Image
    title: str
    caption: str
    defect: str | None = None
    unreliable: bool = False
    wide: bool = False


def _as_tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(as_floats(pixels)).permute(2, 0, 1)


def _in_pixels(box: Box, picture: Image.Image) -> Box:
    width, height = picture.size
    return box[0] * width, box[1] * height, box[2] * width, box[3] * height
