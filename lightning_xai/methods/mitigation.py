"""Giving an audit's flagged cues to images of every class, so that they stop telling the class."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from lightning_xai.core import InputError, derive_seed
from lightning_xai.core.errors import counted, require_valid
from lightning_xai.core.files import read_text
from lightning_xai.data.channels import as_bytes, as_floats
from lightning_xai.data.datasets.planted.marks import with_jpeg
from lightning_xai.data.images import read_image
from lightning_xai.data.transforms import resize_image
from lightning_xai.methods.cut_outs import cut_outs

Rng = np.random.Generator

#: An image gets up to this many copies, so that the number of marks tells little either.
_MOST_COPIES = 3
#: A patch is up to this many times larger or smaller than it was found.
_JITTER = 1.2
#: How often a mark is pasted without its crop's surroundings.
_CUT_OUT = 0.8


class Mitigation:
    """An augmentation that spreads all that an audit has flagged over images of any class.

    An image gets each finding with the chance ``share``. For a mark or a concept, that is one to
    three of its crops, half of them up to a fifth larger or smaller. Each goes to a random place,
    or as often to one where it was found. A mark is mostly pasted without its surroundings, since
    a model can learn to ignore only the copies that have a square edge. A tint, saturation,
    brightness, sharpness, noise or compression is drawn at random. A background is taken from
    another image of the batch.

    ``Classification`` uses this for its ``mitigate``. In your own training loop, call it on each
    batch, after any cropping and before normalising.

    Args:
        audit: The folder of a finished audit, which is the ``out`` that it was given.
        share: Of the images, for each finding.

    Attributes:
        channels: Of the images that were audited.
        contents: A hash of what it took from the folder.
        findings: In words, those that it spreads.
    """

    def __init__(self, audit: str | os.PathLike[str], share: float = 0.8) -> None:
        if not isinstance(audit, str | os.PathLike):
            raise InputError(
                f"Mitigation needs an audit's folder, and was given {type(audit).__name__}. Give "
                "lx.audit an out, and give that folder here."
            )
        require_valid(("The share", share, 0 < share <= 1, "a share above 0, up to 1"))
        self.folder, self.share = Path(audit).expanduser(), share
        if not (path := self.folder / "audit.json").is_file():
            raise InputError(f"{self.folder} has no audit.json. Give a finished audit's folder.")
        try:
            stored = json.loads(read_text(path))
            self.channels, size = (int(stored["data"][n]) for n in ("channels", "image_size"))
            flagged = {at: one for at, one in enumerate(stored["findings"], 1) if one["flagged"]}
            self.findings = [f"{one['kind']} for “{one['class']}”" for one in flagged.values()]
            self._kinds = sorted({one["kind"] for one in flagged.values()} - {"mark", "concept"})
            self._patches = [
                self._read_patches(place, one, size)
                for place, one in flagged.items()
                if one["kind"] not in self._kinds
            ]
        except InputError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InputError(f"{path} is damaged. Run the audit again.") from None
        if not flagged:
            raise InputError(f"The audit in {self.folder} flagged nothing. Train without it.")
        if unknown := set(self._kinds) - {"background", *_CUES}:
            raise InputError(
                f"{path} has a finding of the kind {min(unknown)!r}. Upgrade lightning_xai."
            )
        arrays = [array for one in self._patches for array in (one.centres, *one.crops)]
        parts = [part for array in arrays for part in (str(array.shape), array.tobytes())]
        self.contents = f"{derive_seed(size, *self._kinds, *parts):016x}"

    def __call__(
        self, images: Tensor, masks: Tensor | None = None, seeds: Sequence[int] | None = None
    ) -> Tensor:
        """Return changed copies of (B, channels, H, W) images in [0, 1]. It works on the CPU.

        Args:
            images: They are left as they are.
            masks: (B, H, W), true on the objects. Where one is missing or empty, a central oval is
                kept when the background is replaced.
            seeds: One for each image. By default they come from torch's generator.
        """
        if images.ndim != 4 or images.shape[1] != self.channels:
            raise InputError(
                f"The audit in {self.folder} is of images with {counted(self.channels, 'channel')}"
                f", and these have the shape {tuple(images.shape)}. Give (B, channels, H, W)."
            )
        given = images.detach().to("cpu", torch.float32).permute(0, 2, 3, 1).numpy()
        if not 0 <= given.min() <= given.max() <= 1:
            raise InputError(
                f"The images have values from {given.min():g} to {given.max():g}. Give them from 0 "
                "to 1, and normalise afterwards."
            )
        seeds = torch.randint(2**62, (len(given),)).tolist() if seeds is None else seeds
        objects = _objects(masks, given) if "background" in self._kinds else None
        changed = torch.empty_like(images, dtype=torch.float32, device="cpu")
        for row, (image, seed) in enumerate(zip(given, seeds, strict=True)):
            image, rng = image.copy(), np.random.default_rng(seed)
            if objects is not None and rng.random() < self.share:
                donor = rng.integers(len(given))
                behind = _without_object(given[donor], objects[donor])
                image = np.where(objects[row, ..., None], image, behind)
            for patches in self._patches:
                if rng.random() < self.share:
                    for _ in range(rng.integers(_MOST_COPIES) + 1):
                        patches.paste(image, rng)
            for kind, randomise in _CUES.items():
                if kind in self._kinds and rng.random() < self.share:
                    image = np.atleast_3d(randomise(image, rng)).clip(0, 1)
            changed[row] = torch.from_numpy(image).permute(2, 0, 1)
        return changed.to(images)

    def _read_patches(self, place: int, finding: dict[str, Any], size: int) -> "_Patches":
        folder = self.folder / "patches" / str(place)
        if not (files := sorted(folder.glob("*.png"))):
            raise InputError(
                f"{folder} has no crops of finding {place}, so it cannot be pasted. An audit "
                "stores them for images of 1 or 3 channels. If they were deleted, run it again."
            )
        boxes = np.array(list(finding["regions"].values()), float).reshape(-1, 2, 2)
        if size < 1 or not np.isfinite(boxes).all():
            raise ValueError(place)
        crops = [read_image(file, channels=self.channels) for file in files]
        layers = cut_outs(crops) if finding["kind"] == "mark" else []
        return _Patches(crops, layers, size, boxes.mean(1).clip(0, 1))


@dataclass(frozen=True, eq=False)
class _Patches:
    """The crops of one finding, the side of the images that they are from, and where it was."""

    crops: list[np.ndarray]
    cut_outs: list[list[np.ndarray]]
    size: int
    centres: np.ndarray

    def paste(self, image: np.ndarray, rng: Rng) -> None:
        """Paste a random crop into (H, W, C) floats."""
        at, whole = rng.integers(len(self.crops)), np.array(image.shape[:2])
        # Resizing blurs a crop, and a model can learn to ignore only the blurred copies.
        jitter = _JITTER ** rng.uniform(-1, 1) if rng.random() < 0.5 else 1
        crop, scale = self.crops[at], whole / self.size * jitter
        height, width = size = np.rint(crop.shape[:2] * scale).clip(1, whole).astype(int)
        corner = rng.random(2) * (whole - size)
        if rng.random() < 0.5 and len(self.centres):
            corner = self.centres[rng.integers(len(self.centres)), ::-1] * whole - size / 2
        top, left = np.rint(corner).clip(0, whole - size).astype(int)
        part = image[top : top + height, left : left + width]
        if self.cut_outs and rng.random() < _CUT_OUT:
            layers = self.cut_outs[rng.integers(len(self.cut_outs))]
            layer = resize_image(layers[at], int(height), int(width))
            part[:] = (layer[..., :-1] + (1 - layer[..., -1:]) * part).clip(0, 1)
        else:
            part[:] = as_floats(resize_image(crop, int(height), int(width)))


def _objects(masks: Tensor | None, images: np.ndarray) -> np.ndarray:
    count, height, width, _ = images.shape
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    known = np.zeros((count, height, width), bool) if masks is None else masks.bool().cpu().numpy()
    return np.where(known.any((1, 2), keepdims=True), known, np.hypot(x, y) < 0.75)


def _without_object(image: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Fill an object's place from around it, so that no other class comes with a background."""
    outside = ~inside[..., None] * np.float32(1)
    sums, weights = (
        np.atleast_3d(cv2.GaussianBlur(part, (0, 0), len(image) / 8))
        for part in (image * outside, outside)
    )
    return np.where(inside[..., None], sums / np.maximum(weights, 1e-6), image).clip(0, 1)


def _tint(image: np.ndarray, rng: Rng) -> np.ndarray:
    image = image * 1.2 ** (2 * rng.random(image.shape[2:], np.float32) - 1)
    color = rng.random(image.shape[2], np.float32)
    color = (color - color.min()) / max(np.ptp(color), 1e-6)
    return image + rng.uniform(0, 0.4) * (color - image)


def _saturation(image: np.ndarray, rng: Rng) -> np.ndarray:
    grey = image.mean(2, keepdims=True)
    return grey + max(0.0, rng.uniform(-0.5, 2)) * (image - grey)


def _brightness(image: np.ndarray, rng: Rng) -> np.ndarray:
    mean = image.mean()
    return (image - mean) * 1.8 ** rng.uniform(-1, 1) + mean + rng.uniform(-0.25, 0.25)


def _sharpness(image: np.ndarray, rng: Rng) -> np.ndarray:
    blurred = np.atleast_3d(cv2.GaussianBlur(image, (0, 0), len(image) * rng.uniform(0.002, 0.016)))
    return blurred if rng.random() < 0.7 else image + rng.uniform(0, 2) * (image - blurred)


def _noise(image: np.ndarray, rng: Rng) -> np.ndarray:
    return image + rng.uniform(0, 0.12) * rng.standard_normal(image.shape, np.float32)


def _compression(image: np.ndarray, rng: Rng) -> np.ndarray:
    return as_floats(with_jpeg(as_bytes(image), round(5 * 12 ** rng.random())))


#: In the order in which a camera and a file would bring them in.
_CUES: dict[str, Callable[[np.ndarray, Rng], np.ndarray]] = {
    "saturation": _saturation,
    "tint": _tint,
    "brightness": _brightness,
    "sharpness": _sharpness,
    "noise": _noise,
    "compression": _compression,
}
