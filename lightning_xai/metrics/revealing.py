"""Images of which only some pixels are revealed, and how much information they hold."""

import io
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from PIL import Image
from scipy.interpolate import LinearNDInterpolator
from scipy.ndimage import binary_dilation
from threadpoolctl import threadpool_limits
from torch import Tensor

from lightning_xai.core import derive_seed, image_generators
from lightning_xai.core.hardware import to_device
from lightning_xai.metrics.perturbed_forward import PerturbedForward


def interpolated(image: np.ndarray, kept: np.ndarray, all_vertices: bool = False) -> np.ndarray:
    """Fill all but the kept pixels and the corners linearly, over a Delaunay triangulation.

    Args:
        image: (H, W, channels) bytes.
        kept: (H, W) booleans.
        all_vertices: Whether to triangulate every kept pixel, as the authors do. Only those next
            to a gap matter, and leaving out the others is several times faster. But where four
            vertices lie on a circle, either diagonal is valid, and the choice can then differ.
    """
    corners = np.zeros_like(kept)
    corners[[0, 0, -1, -1], [0, -1, 0, -1]] = True
    gaps = ~(kept | corners)
    vertices = ~gaps if all_vertices else (binary_dilation(gaps) & ~gaps) | corners
    filled = image.copy()
    if gaps.any():
        surface = LinearNDInterpolator(np.argwhere(vertices), image[vertices], image.mean())
        # Exact halves are common, and in float64 their last bit would decide the rounding.
        filled[gaps] = surface(np.argwhere(gaps)).astype(np.float32).round()
    return filled


def information(image: np.ndarray) -> int:
    """Return the length in bytes of an RGB image as lossless WebP, or of each other channel."""
    if image.ndim == 3 and image.shape[2] != 3:
        return sum(map(information, np.moveaxis(image, 2, 0)))
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, format="webp", lossless=True, quality=100)
    return stream.tell()


def random_pixels(images: Tensor, seed: int) -> np.ndarray:
    """Return (B, H, W) masks of the 1% of each image's pixels that are always kept."""
    size = images.shape[2:]
    generators = image_generators(images, derive_seed(seed, "always kept"))
    places = torch.stack([torch.randperm(size.numel(), generator=one) for one in generators])
    return (places < size.numel() // 100).unflatten(1, size).numpy()


@dataclass
class Revealed:
    """One image through several masks. The model sees a picture only once its score is needed.

    Attributes:
        image: Its index in the batch.
        lengths: The information in each picture.
        unseen: Each picture that the model has not seen yet, with its mask.
        rows: Of the pictures before those, as ``PerturbedForward`` gives them.
    """

    image: int
    lengths: np.ndarray
    unseen: list[tuple[np.ndarray, np.ndarray]]
    rows: list[np.ndarray] = field(default_factory=list)


def reveal(
    forward: PerturbedForward, wanted: list[tuple[int, list[np.ndarray]]], all_vertices: bool
) -> list[Revealed]:
    """Interpolate each of these images through each of its masks."""
    originals = (forward.host_images().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()

    def picture(image: int, mask: np.ndarray) -> tuple[np.ndarray, int]:
        filled = interpolated(originals[image], mask, all_vertices)
        return filled, information(filled)

    found = []
    # Triangulating and compressing take longer than most models, and both release the GIL.
    # SciPy calls BLAS for each triangle, whose threads would spend most of that time waiting.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        started = [pool.map(partial(picture, image), masks) for image, masks in wanted]
        for (image, masks), results in zip(wanted, started, strict=True):
            pictures, lengths = zip(*results, strict=True)
            found.append(
                Revealed(image, np.array(lengths), list(zip(pictures, masks, strict=True)))
            )
    return found


def show(forward: PerturbedForward, revealed: Collection[Revealed], count: int) -> None:
    """Run the model on the next ``count`` unseen pictures of each, and keep their rows."""
    images = forward.images
    shown = [(one, *pair) for one in revealed for pair in one.unseen[:count]]
    pictures = np.stack([picture for _, picture, _ in shown])
    masks = np.stack([mask for _, _, mask in shown])
    indices = to_device([one.image for one, _, _ in shown], images.device)

    def make(rows: slice) -> Tensor:
        pixels = to_device(pictures[rows], images.device)
        filled = pixels.permute(0, 3, 1, 2).contiguous().to(images.dtype) / 255
        # The revealed pixels of a scan keep all their bits.
        return images[indices[rows]].where(to_device(masks[rows, None], images.device), filled)

    rows = forward.submit(indices, make)().cpu().numpy()
    for (one, _, _), row in zip(shown, rows, strict=True):
        del one.unseen[0]
        one.rows.append(row)
