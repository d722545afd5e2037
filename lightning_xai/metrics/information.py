"""Performance information curves: the prediction against how much of an image is revealed.

From "XRAI: Better Attributions Through Regions".
"""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np
import torch
from PIL import Image
from scipy.interpolate import LinearNDInterpolator
from scipy.ndimage import binary_dilation
from threadpoolctl import threadpool_limits
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, InputError, derive_seed, image_generators
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.core.hardware import to_device
from lightning_xai.core.tasks import CLASSIFICATION, THRESHOLD
from lightning_xai.core.unused import refuse_unused
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.maps import Negatives, Ranking, check_negatives, rectify_and_resize
from lightning_xai.metrics.perturbed_forward import PerturbedForward, Queued, measure, pixel_count

PixelChoice: TypeAlias = Literal["rank", "quantile"]
#: The information in each of some pictures, and their rows as ``PerturbedForward`` gives them.
_Revealed: TypeAlias = tuple[np.ndarray, np.ndarray]

SHARES = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.13, 0.21, 0.34, 0.5, 0.75)
_POINTS = 1001
# The area takes every point. A stored curve, which is only drawn, takes every tenth.
_STRIDE = 10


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


def aic(model: Classifier, images: Tensor, attribution: Attribution, **settings: Any) -> Tensor:
    """Return (B, K) areas under the accuracy. :class:`InformationCurve` lists the settings."""
    return information_scores(model, images, attribution, True, **settings).values


def sic(model: Classifier, images: Tensor, attribution: Attribution, **settings: Any) -> Tensor:
    """Return (B, K) areas under the probability. :class:`InformationCurve` lists the settings."""
    return information_scores(model, images, attribution, False, **settings).values


def information_scores(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    accuracy: bool,
    min_score: float = 0.8,
    selection: PixelChoice = "rank",
    negatives: Negatives = "keep",
    seed: int = 0,
    chunk_size: int | None = None,
) -> Scores:
    """Return the areas, with their curves over information; NaN for a skipped image."""
    _check(accuracy, min_score, selection, negatives, chunk_size)

    def request(forward: PerturbedForward) -> Queued[Tensor]:
        return partial(_curves, forward, accuracy, min_score, selection, negatives, seed)

    curves = measure(request, model, images, attribution, chunk_size)
    points = torch.linspace(0, 1, _POINTS, device=curves.device)
    return Scores(
        Scores.from_curves(curves).values, curves[..., ::_STRIDE].clone(), points[::_STRIDE]
    )


def _curves(
    forward: PerturbedForward,
    accuracy: bool,
    min_score: float,
    selection: PixelChoice,
    negatives: Negatives,
    seed: int,
) -> Tensor:
    """Return the (B, K, P) curves of one batch."""
    InformationCurve.check_task(forward.model.task)
    images = forward.host_images()
    targets = forward.once_for_images("targets", forward.targets.tolist)
    if min(images.shape[2:]) < 2:
        raise InputError(
            f"Got images of {images.shape[2]}×{images.shape[3]}, which cannot be triangulated. "
            "Give at least 2×2 pixels."
        )

    def score(rows: np.ndarray, image: int, column: int) -> np.ndarray:
        if accuracy and forward.model.task == "multilabel":
            return (np.exp(rows[:, column]) >= THRESHOLD).astype(float)
        if accuracy:
            return (rows[:, -2] == targets[image][column]).astype(float)
        return np.exp(rows[:, column]).astype(float)

    always = forward.once_for_images((random_pixels, seed), lambda: random_pixels(images, seed))
    reveal = partial(_reveal, forward, all_vertices=selection == "quantile")
    bounds = [(image, [kept, np.ones_like(kept)]) for image, kept in enumerate(always)]
    ends = forward.once_for_images((_curves, selection, seed), lambda: reveal(bounds))
    scored = {}
    for image, column in np.ndindex(*forward.targets.shape):
        (least, most), (worst, best) = ends[image][0], score(ends[image][1], image, column)
        if best >= min_score and worst < best and least < most:
            scored[image, column] = image, column % forward.maps.shape[1]

    known: dict[tuple[int, int], _Revealed]
    known = forward.once_for_maps((_curves, selection, negatives, seed), dict)
    if missing := [place for place in dict.fromkeys(scored.values()) if place not in known]:
        highest = _highest(forward, selection, negatives, seed)
        wanted = [(at[0], [mask | always[at[0]] for mask in highest(*at)]) for at in missing]
        known |= zip(missing, reveal(wanted), strict=True)
    curves = np.full((*forward.targets.shape, _POINTS), np.nan, np.float32)
    for (image, column), place in scored.items():
        (least, most), (worst, best) = ends[image][0], score(ends[image][1], image, column)
        lengths, scores = known[place][0], score(known[place][1], image, column)
        x = np.append(((lengths - least) / (most - least)).clip(0, 1), [0, 1])
        y = np.append(np.maximum.accumulate(((scores - worst) / (best - worst)).clip(0, 1)), [0, 1])
        order = x.argsort(kind="stable")
        curves[image, column] = np.interp(np.linspace(0, 1, _POINTS), x[order], y[order])
    return torch.from_numpy(curves)


def _highest(
    forward: PerturbedForward, selection: PixelChoice, negatives: Negatives, seed: int
) -> Callable[[int, int], list[np.ndarray]]:
    """Return a function that gives the (H, W) mask of each share, for an image and a map."""
    if selection == "quantile":
        views = rectify_and_resize(forward.maps, negatives, forward.images.shape[2:]).cpu().numpy()
        return lambda *at: [views[at] >= np.quantile(views[at], 1 - share) for share in SHARES]
    ranks = forward.ranks(Ranking(negatives, seed)).cpu().numpy()
    counts = [pixel_count(Fraction(str(share)), ranks[0, 0].size) for share in SHARES]
    return lambda *at: [ranks[at] < count for count in counts]


def _reveal(
    forward: PerturbedForward, wanted: list[tuple[int, list[np.ndarray]]], all_vertices: bool
) -> list[_Revealed]:
    """Show the model each of these images through each of its masks, which are equally many."""
    images = forward.images
    originals = (forward.host_images().clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()
    owners = [image for image, masks in wanted for _ in masks]
    masks = np.stack([mask for _, masks in wanted for mask in masks])
    fill = partial(interpolated, all_vertices=all_vertices)
    # Triangulating and compressing take longer than most models, and both release the GIL.
    # SciPy calls BLAS for each triangle, whose threads would spend most of that time waiting.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pictures = np.stack(list(pool.map(fill, (originals[at] for at in owners), masks)))
        lengths = np.array(list(pool.map(information, pictures)))

    def make(rows: slice) -> Tensor:
        pixels = to_device(pictures[rows], images.device)
        filled = pixels.permute(0, 3, 1, 2).contiguous().to(images.dtype) / 255
        # The revealed pixels of a scan keep all their bits.
        return images[indices[rows]].where(to_device(masks[rows, None], images.device), filled)

    indices = to_device(owners, images.device)
    rows = forward.submit(indices, make)().cpu().numpy()
    return list(zip(np.split(lengths, len(wanted)), np.split(rows, len(wanted)), strict=True))


def _check(
    accuracy: bool,
    min_score: float,
    selection: PixelChoice,
    negatives: Negatives,
    chunk_size: int | None,
) -> None:
    if not 0 <= min_score <= 1:
        raise InputError(f"min_score is {min_score}. Give a number from 0 to 1.")
    if accuracy and min_score > 0:
        refuse_unused(InformationCurve, "in AIC, whose score is 0 or 1", min_score=min_score)
    check_choice("selection", selection, get_args(PixelChoice))
    check_negatives(negatives)
    if chunk_size is not None:
        check_int("chunk_size", chunk_size)


class InformationCurve(ImageMetric):
    """The area under a score, over the information in an image that is revealed best pixels first.

    Both axes run from 0, for the image interpolated from a random 1% of its pixels, to 1, for the
    whole image. Information is measured in 8 bits. The score is its running maximum. An image is
    skipped if the blurred version has no less information or no lower score. Areas are averaged
    over images; the paper takes the median of SIC's curves.

    Args:
        min_score: An image whose own score is lower is skipped. It is for SIC: AIC always skips
            the images whose top class is not the target.
        selection: ``"rank"`` reveals exact shares of the pixels. ``"quantile"`` follows the
            authors' code: it reveals all at or above a quantile, which for a sparse map is the
            whole image, and triangulates in their slower way.
        negatives: ``"keep"`` ranks negative pixels last, ``"clip"`` ties them with 0, and
            ``"abs"`` ranks by magnitude.
        seed: Combined with each image's pixels, to draw the 1% and to order equal pixels.
        chunk_size: A tighter bound on each pass than the ``ModelRunner``'s batch size.
    """

    higher_is_better = True
    tasks = CLASSIFICATION
    _accuracy: ClassVar[bool]

    def __init__(
        self,
        min_score: float = 0.8,
        selection: PixelChoice = "rank",
        negatives: Negatives = "keep",
        seed: int = 0,
        chunk_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        _check(self._accuracy, min_score, selection, negatives, chunk_size)
        self.min_score, self.selection, self.negatives = min_score, selection, negatives
        self.seed, self.chunk_size = seed, chunk_size

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return the areas, with their curves over information; NaN for a skipped image."""
        settings = self.min_score, self.selection, self.negatives, self.seed, self.chunk_size
        return information_scores(model, images, attribution, self._accuracy, *settings)


class AIC(InformationCurve):
    """The accuracy information curve, whose score is whether the target is the top class.

    For a multi-label model, it is whether the target has a probability of 0.5 or more.
    """

    description = "How soon the class comes top as a blurred image is sharpened, top pixels first."
    curve_axes = ("share of information restored", "accuracy")
    _accuracy = True


class SIC(InformationCurve):
    """The softmax information curve, whose score is the target's probability.

    Example:
        >>> from lightning_xai.explainers import Edges
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 5)))
        >>> images = torch.rand(2, 3, 16, 16)
        >>> SIC(min_score=0).scores(model, images, Edges()(model, images)).curves.shape
        torch.Size([2, 1, 101])
    """

    description = (
        "How soon the probability returns as a blurred image is sharpened, top pixels first."
    )
    curve_axes = ("share of information restored", "relative probability")
    _accuracy = False
