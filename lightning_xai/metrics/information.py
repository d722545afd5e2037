"""Performance information curves: the prediction against how much of an image is revealed.

From "XRAI: Better Attributions Through Regions".
"""

import io
from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache, partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from PIL import Image
from scipy.interpolate import LinearNDInterpolator
from scipy.ndimage import binary_dilation
from threadpoolctl import ThreadpoolController
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, InputError, derive_seed, image_generator
from lightning_xai.core.sharing import digest
from lightning_xai.core.unused import refuse_unused
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.probe import Probe, pixel_count, probe_maps
from lightning_xai.metrics.views import Negatives, chosen, viewed, whole

Selection: TypeAlias = Literal["rank", "quantile"]

SHARES = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.13, 0.21, 0.34, 0.5, 0.75)
_POINTS = 1001
# The area takes every point. A stored curve, which is only drawn, takes every tenth.
_STRIDE = 10
_libraries = cache(ThreadpoolController)


def interpolated(image: np.ndarray, kept: np.ndarray, all_vertices: bool = False) -> np.ndarray:
    """Fill all but the kept pixels and the corners linearly, over a Delaunay triangulation.

    Args:
        image: (H, W, 3) bytes.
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
    """Return the length in bytes of an (H, W, 3) image as lossless WebP."""
    stream = io.BytesIO()
    Image.fromarray(image).save(stream, format="webp", lossless=True, quality=100)
    return stream.tell()


def random_pixels(image: Tensor, seed: int) -> np.ndarray:
    """Return the (H, W) mask of the 1% of a (3, H, W) image's pixels that are always kept."""
    size = image.shape[1:]
    generator = image_generator(image, derive_seed(seed, "always kept"))
    places = torch.randperm(size.numel(), generator=generator)
    return (places < size.numel() // 100).view(size).numpy()


class InformationCurve(ImageMetric):
    """The area under a score, over the information in an image that is revealed best pixels first.

    Both axes run from 0, for the image interpolated from a random 1% of its pixels, to 1, for the
    whole image in 8 bits. The score is its running maximum. An image is skipped if the blurred
    version has no less information or no lower score. Areas are averaged over images; the paper
    takes the median of SIC's curves.

    Args:
        min_score: An image whose own score is lower is skipped. It is for SIC: AIC always skips
            the images whose top class is not the target.
        selection: ``"rank"`` reveals exact shares of the pixels. ``"quantile"`` follows the
            authors' code: it reveals all at or above a quantile, which for a sparse map is the
            whole image, and triangulates in their slower way.
        negatives: ``"keep"`` ranks negative pixels last, ``"clip"`` ties them with 0, and
            ``"abs"`` ranks by magnitude.
        seed: Combined with each image's pixels, to draw the 1% and to order equal pixels.
        chunk_size: The most images in one pass through the model.
    """

    higher_is_better = True

    def __init__(
        self,
        min_score: float = 0.8,
        selection: Selection = "rank",
        negatives: Negatives = "keep",
        seed: int = 0,
        chunk_size: int = 16,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not 0 <= min_score <= 1:
            raise InputError(f"min_score is {min_score}. Give a number from 0 to 1.")
        if isinstance(self, AIC) and min_score > 0:
            refuse_unused(InformationCurve, "in AIC, whose score is 0 or 1", min_score=min_score)
        self.min_score = min_score
        self.selection = chosen("selection", selection, Selection)
        self.negatives = chosen("negatives", negatives, Negatives)
        self.seed = seed
        self.chunk_size = whole("chunk_size", chunk_size)

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return the areas, with their curves over information; NaN for a skipped image."""
        curves = probe_maps(model, images, attribution, self.chunk_size, _POINTS, self._curve)
        points = torch.linspace(0, 1, _POINTS, device=curves.device)
        areas = torch.trapezoid(curves, dx=1 / (_POINTS - 1))
        return Scores(areas, curves[..., ::_STRIDE].clone(), points[::_STRIDE])

    @abstractmethod
    def _score(self, log_probabilities: Tensor, target: int) -> Tensor: ...

    def _curve(self, probe: Probe, values: Tensor, target: int, _: int) -> Tensor:
        image = probe.image.values
        if min(image.shape[1:]) < 2:
            raise InputError(
                f"Got images of {image.shape[1]}×{image.shape[2]}, which cannot be triangulated. "
                "Give at least 2×2 pixels."
            )
        always = probe.once(("always kept", self.seed), lambda: random_pixels(image, self.seed))

        def reveal(masks: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
            key = (self.selection, digest(torch.from_numpy(np.stack(masks))))
            all_vertices = self.selection == "quantile"
            lengths, logs = probe.once(key, lambda: _reveal(probe, masks, all_vertices))
            return lengths, self._score(logs, target).cpu().double().numpy()

        (least, most), (worst, best) = reveal([always, np.ones_like(always)])
        if not (best >= self.min_score and worst < best and least < most):
            return torch.tensor(torch.nan)
        lengths, scores = reveal([mask | always for mask in self._highest(probe, values)])
        x = np.append(((lengths - least) / (most - least)).clip(0, 1), [0, 1])
        y = np.append(np.maximum.accumulate(((scores - worst) / (best - worst)).clip(0, 1)), [0, 1])
        order = x.argsort(kind="stable")
        return torch.from_numpy(np.interp(np.linspace(0, 1, _POINTS), x[order], y[order])).float()

    def _highest(self, probe: Probe, values: Tensor) -> list[np.ndarray]:
        if self.selection == "quantile":
            view = viewed(values, self.negatives, probe.image.values.shape[1:]).cpu().numpy()
            return [view >= np.quantile(view, 1 - share) for share in SHARES]
        ranks = probe.ranks(values, self.negatives, self.seed).values.cpu().numpy()
        return [ranks < pixel_count(Fraction(str(share)), ranks.size) for share in SHARES]


class AIC(InformationCurve):
    """The accuracy information curve, whose score is whether the target is the top class."""

    def _score(self, log_probabilities: Tensor, target: int) -> Tensor:
        return log_probabilities.argmax(1) == target


class SIC(InformationCurve):
    """The softmax information curve, whose score is the target's probability.

    Example:
        >>> from lightning_xai.explainers import Edges
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(768, 5)))
        >>> images = torch.rand(2, 3, 16, 16)
        >>> SIC(min_score=0).scores(model, images, Edges()(model, images)).curves.shape
        torch.Size([2, 1, 101])
    """

    def _score(self, log_probabilities: Tensor, target: int) -> Tensor:
        return log_probabilities[:, target].exp()


def aic(model: Classifier, images: Tensor, attribution: Attribution, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`AIC` with these settings."""
    return AIC(**settings).scores(model, images, attribution).values


def sic(model: Classifier, images: Tensor, attribution: Attribution, **settings: Any) -> Tensor:
    """Return the (B, K) values of :class:`SIC` with these settings."""
    return SIC(**settings).scores(model, images, attribution).values


def _reveal(probe: Probe, masks: list[np.ndarray], all_vertices: bool) -> tuple[np.ndarray, Tensor]:
    """Return the information and the log-probabilities of the image through each mask."""
    image = probe.image.values
    original = (image.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    # Triangulating and compressing take longer than most models, and both release the GIL.
    # SciPy calls BLAS for each triangle, whose threads would spend most of that time waiting.
    one_thread = _libraries().limit(limits=1, user_api="blas")
    with one_thread, ThreadPoolExecutor(torch.get_num_threads()) as pool:
        pictures = list(pool.map(partial(interpolated, original, all_vertices=all_vertices), masks))
        lengths = np.array(list(pool.map(information, pictures)))

    def as_input(picture: np.ndarray) -> Tensor:
        return torch.from_numpy(picture).permute(2, 0, 1).contiguous().to(image) / 255

    copies = [(digest(as_input(picture)), partial(as_input, picture)) for picture in pictures]
    return lengths, probe.read(copies)
