"""Performance information curves: the prediction against how much of an image is revealed.

From "XRAI: Better Attributions Through Regions".
"""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np
import torch
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, InputError
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.core.hardware import to_device
from lightning_xai.core.tasks import CLASSIFICATION, THRESHOLD, require_task
from lightning_xai.core.unused import refuse_unused
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.maps import Negatives, Ranking, check_negatives, rectify_and_resize
from lightning_xai.metrics.perturbation import check_labels
from lightning_xai.metrics.perturbed_forward import PerturbedForward, measure, pixel_count
from lightning_xai.metrics.revealing import Revealed, random_pixels, reveal, show

PixelChoice: TypeAlias = Literal["rank", "quantile"]
InformationProtocol: TypeAlias = Literal["xrai", "var"]

SHARES = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.13, 0.21, 0.34, 0.5, 0.75)
_POINTS = 1001
# The area takes every point. A stored curve, which is only drawn, takes every tenth.
_STRIDE = 10


def aic(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return (B, K) areas under the accuracy. :class:`InformationCurve` lists the settings."""
    return AIC(**settings).scores(model, images, attribution, labels).values


def sic(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return (B, K) areas under the probability. :class:`InformationCurve` lists the settings."""
    return SIC(**settings).scores(model, images, attribution, labels).values


def clipped_information(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    labels: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """Return (B, K) shares of AIC's points. :class:`InformationCurve` lists the settings."""
    return ClippedInformation(**settings).scores(model, images, attribution, labels).values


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
        negatives: In place of the protocol's choice. ``"keep"`` ranks negative pixels last,
            ``"clip"`` ties them with 0, and ``"abs"`` ranks by magnitude.
        seed: Combined with each image's pixels, to draw the 1% and to order equal pixels.
        chunk_size: A tighter bound on each pass than the ``ModelRunner``'s batch size.
        protocol: ``"xrai"`` ranks negative pixels last. ``"var"`` is our reading of VAR's Table 2.
            It ranks by magnitude, and scores only a target that is the image's label, so that AIC
            covers the images that are classified correctly. It needs ``labels``.
    """

    higher_is_better = True
    tasks = CLASSIFICATION
    _accuracy: ClassVar[bool]

    def __init__(
        self,
        min_score: float = 0.8,
        selection: PixelChoice = "rank",
        negatives: Negatives | None = None,
        seed: int = 0,
        chunk_size: int | None = None,
        protocol: InformationProtocol = "xrai",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not 0 <= min_score <= 1:
            raise InputError(f"min_score is {min_score}. Give a number from 0 to 1.")
        if self._accuracy and min_score > 0:
            refuse_unused(InformationCurve, "in AIC, whose score is 0 or 1", min_score=min_score)
        check_choice("selection", selection, get_args(PixelChoice))
        check_choice("protocol", protocol, get_args(InformationProtocol))
        if negatives is None:
            negatives = "abs" if protocol == "var" else "keep"
        check_negatives(negatives)
        if chunk_size is not None:
            check_int("chunk_size", chunk_size)
        self.min_score, self.selection, self.negatives = min_score, selection, negatives
        self.seed, self.chunk_size, self.protocol = seed, chunk_size, protocol

    @property
    def required(self) -> tuple[str, ...]:
        """Only VAR's protocol needs the labels."""
        return ("labels",) if self.protocol == "var" else ()

    def scores(
        self,
        model: Classifier,
        images: Tensor,
        attribution: Attribution,
        labels: Tensor | None = None,
    ) -> Scores:
        """Return the areas, with their curves over information; NaN for a skipped image."""
        if self.protocol == "var":
            require_task(model.task, ["multiclass"], "protocol=var", "Give negatives=abs.")
            check_labels(labels, len(images), "protocol=var", "use negatives=abs")
            if labels is not None and labels.ndim != 1:
                raise InputError("protocol=var got a row of labels for each image. Give its class.")

        def request(forward: PerturbedForward) -> Callable[[], Tensor]:
            return partial(self._curves, forward)

        curves = measure(request, model, images, attribution, self.chunk_size)
        if self.protocol == "var" and labels is not None:
            classes = to_device(attribution.targets, curves.device)
            right = classes == to_device(labels, curves.device)[:, None]
            curves = curves.where(right[..., None], torch.nan)
        return self._summary(curves)

    def _summary(self, curves: Tensor) -> Scores:
        points = torch.linspace(0, 1, _POINTS, device=curves.device)
        areas = Scores.from_curves(curves).values
        return Scores(areas, curves[..., ::_STRIDE].clone(), points[::_STRIDE])

    def _curve(self, information: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the score at even steps of information, from both at each share."""
        x = np.append(information.clip(0, 1), [0, 1])
        y = np.append(np.maximum.accumulate(scores.clip(0, 1)), [0, 1])
        order = x.argsort(kind="stable")
        return np.interp(np.linspace(0, 1, _POINTS), x[order], y[order])

    def _curves(self, forward: PerturbedForward) -> Tensor:
        """Return the (B, K, P) curves of one batch."""
        InformationCurve.check_task(forward.model.task)
        images = forward.host_images()
        targets = forward.once_for_images("targets", forward.targets.tolist)
        if min(images.shape[2:]) < 2:
            raise InputError(
                f"Got images of {images.shape[2]}×{images.shape[3]}, which cannot be "
                "triangulated. Give at least 2×2 pixels."
            )

        def score(revealed: Revealed, column: int) -> np.ndarray:
            rows = np.reshape(revealed.rows, (-1, len(targets[0]) + 2))
            if self._accuracy and forward.model.task == "multilabel":
                return (np.exp(rows[:, column]) >= THRESHOLD).astype(float)
            if self._accuracy:
                return (rows[:, -2] == targets[revealed.image][column]).astype(float)
            return np.exp(rows[:, column]).astype(float)

        ends, places = self._ends(forward), {}
        for image, column in np.ndindex(*forward.targets.shape):
            (least, most), (worst, best) = ends[image].lengths, score(ends[image], column)
            if best >= self.min_score and worst < best and least < most:
                places[image, column] = image, column % forward.maps.shape[1]
        known = self._revealed(forward, list(dict.fromkeys(places.values())))
        # Accuracy stays at 1 once it is there, which spares the later passes. An accelerator would
        # lose more time than that in waiting for each result.
        step = 1 if self._accuracy and forward.images.is_cpu else len(SHARES)
        while waiting := {
            place: known[place]
            for (_, column), place in places.items()
            if known[place].unseen and not (self._accuracy and score(known[place], column).any())
        }:
            show(forward, waiting.values(), step)

        curves = np.full((*forward.targets.shape, _POINTS), np.nan, np.float32)
        for (image, column), place in places.items():
            (least, most), (worst, best) = ends[image].lengths, score(ends[image], column)
            scores = np.pad(score(known[place], column), (0, len(known[place].unseen)))
            curves[image, column] = self._curve(
                (known[place].lengths - least) / (most - least), (scores - worst) / (best - worst)
            )
        return torch.from_numpy(curves)

    def _always(self, forward: PerturbedForward) -> np.ndarray:
        key = (random_pixels, self.seed)
        return forward.once_for_images(key, lambda: random_pixels(forward.host_images(), self.seed))

    def _ends(self, forward: PerturbedForward) -> list[Revealed]:
        """Return each image fully blurred, and whole."""

        def find() -> list[Revealed]:
            always = enumerate(self._always(forward))
            bounds = [(image, [kept, np.ones_like(kept)]) for image, kept in always]
            ends = reveal(forward, bounds, all_vertices=self.selection == "quantile")
            show(forward, ends, 2)
            return ends

        return forward.once_for_images((Revealed, self.selection, self.seed), find)

    def _revealed(
        self, forward: PerturbedForward, places: list[tuple[int, int]]
    ) -> dict[tuple[int, int], Revealed]:
        """Return the pictures at each share, for at least these pairs of an image and a map."""
        known: dict[tuple[int, int], Revealed]
        known = forward.once_for_maps((Revealed, self.selection, self.negatives, self.seed), dict)
        if missing := [place for place in places if place not in known]:
            highest, always = self._highest(forward), self._always(forward)
            wanted = [(at[0], [mask | always[at[0]] for mask in highest(*at)]) for at in missing]
            found = reveal(forward, wanted, all_vertices=self.selection == "quantile")
            known |= zip(missing, found, strict=True)
        return known

    def _highest(self, forward: PerturbedForward) -> Callable[[int, int], list[np.ndarray]]:
        """Return a function that gives the (H, W) mask of each share, for an image and a map."""
        if self.selection == "quantile":
            size = forward.images.shape[2:]
            views = rectify_and_resize(forward.maps, self.negatives, size).cpu().numpy()
            return lambda *at: [views[at] >= np.quantile(views[at], 1 - share) for share in SHARES]
        ranks = forward.ranks(Ranking(self.negatives, self.seed)).cpu().numpy()
        counts = [pixel_count(Fraction(str(share)), ranks[0, 0].size) for share in SHARES]
        return lambda *at: [ranks[at] < count for count in counts]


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


class ClippedInformation(InformationCurve):
    """The share of AIC's points whose information lies outside the curve's ends, and is clipped.

    A partly revealed image can compress worse than the whole one, as an image that has been
    compressed before often does. AIC then says little. Give it the same settings as AIC, whose
    pictures and passes it shares.
    """

    description = (
        "The share of AIC’s points that lie outside its axis of information. AIC says little "
        "where this is high."
    )
    higher_is_better = False
    _accuracy = True

    def _curve(self, information: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return np.full(_POINTS, ((information < 0) | (information > 1)).mean())

    def _summary(self, curves: Tensor) -> Scores:
        return Scores(curves[..., 0].clone())
