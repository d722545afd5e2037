"""Deletion and insertion: the target's probability as its pixels go or come, best first.

From "RISE: Randomized Input Sampling for Explanation of Black-box Models". The default protocol is
that of "Learn to Rank: Visual Attribution by Learning Importance Ranking" (AHA).
"""

from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Task
from lightning_xai.core.cells import Upsampling
from lightning_xai.core.errors import check_choice, check_int
from lightning_xai.core.references import REFERENCES, Reference
from lightning_xai.core.unused import refuse_unused
from lightning_xai.metrics.base import Scores
from lightning_xai.metrics.maps import Negatives, Ranking
from lightning_xai.metrics.perturbed_forward import (
    PerturbationMetric,
    PerturbedForward,
    Queued,
    measure,
)

DeletionProtocol: TypeAlias = Literal["aha", "rise"]
Curve: TypeAlias = Literal["deletion", "insertion", "difference"]


class _Preset(NamedTuple):
    points: int
    deletion: Reference
    insertion: Reference


_PRESETS = {
    "aha": _Preset(21, "imagenet_mean", "imagenet_mean"),
    "rise": _Preset(225, "model_mean", "rise_blur"),
}


def deletion(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) areas under the deletion curves. :class:`Deletion` lists the settings."""
    return Deletion(**settings).scores(model, images, attribution).values


def insertion(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return the (B, K) areas under the insertion curves, with the settings of :func:`deletion`."""
    return Insertion(**settings).scores(model, images, attribution).values


def insertion_minus_deletion(
    model: Classifier, images: Tensor, attribution: Attribution, **settings: Any
) -> Tensor:
    """Return :func:`insertion` less :func:`deletion`."""
    return InsertionMinusDeletion(**settings).scores(model, images, attribution).values


class ProbabilityCurve(PerturbationMetric):
    """The area under a curve of the target's probability, over shares of pixels from 0 to 1.

    For a regression, the curve is of the predicted value, and the area is in that value's unit.

    Args:
        protocol: ``"aha"`` has 21 points and ImageNet's mean colour as the reference. ``"rise"``
            has 225 points, deletes to the model's mean colour and inserts onto a blur.
        reference: What stands in for a missing pixel, in place of the protocol's choice.
        points: The number of evenly spaced shares, both ends included, in place of the protocol's.
        negatives: ``"keep"`` ranks negative pixels last, ``"clip"`` ties them with 0, and
            ``"abs"`` ranks by magnitude.
        seed: Combined with each image's pixels, to order equal pixels and to draw noise.
        chunk_size: A tighter bound on each pass than the ``ModelRunner``'s batch size.
        grid: Rank the cells of a grid with this many along each side, by their means. Then maps of
            any resolution are on equal terms. By default, pixels are ranked.
        upsampling: How a coarse map is enlarged: ``"bilinear"``, or ``"nearest"`` for flat cells.
    """

    _curve: ClassVar[Curve]

    def __init__(
        self,
        protocol: DeletionProtocol = "aha",
        reference: Reference | None = None,
        points: int | None = None,
        negatives: Negatives = "keep",
        seed: int = 0,
        chunk_size: int | None = None,
        grid: int | None = None,
        upsampling: Upsampling = "bilinear",
        **options: Any,
    ) -> None:
        super().__init__(chunk_size, **options)
        check_choice("protocol", protocol, get_args(DeletionProtocol))
        if reference is not None and points is not None:
            refuse_unused(ProbabilityCurve, "beside a reference and points", protocol=protocol)
        if reference is not None:
            check_choice("reference", reference, REFERENCES)
        if points is not None:
            check_int("points", points, 2)
        self._ranking = Ranking(negatives, seed, grid, upsampling)
        self.protocol, self.reference = protocol, reference
        self.points = points or _PRESETS[protocol].points
        self.negatives, self.seed, self.grid, self.upsampling = negatives, seed, grid, upsampling

    def wording(self, task: Task) -> tuple[str, tuple[str, str]]:
        """Speak of a regression's value in place of a class's probability."""
        text, (across, up) = super().wording(task)
        if task != "regression":
            return text, (across, up)
        text = text.replace("class’s mean probability", "mean predicted value")
        up = up.replace("probability of the class", "predicted value")
        return text.replace("do for the class", "raise the value"), (across, up)

    def request(self, forward: PerturbedForward) -> Queued[Tensor]:
        """Queue the curves of one batch."""
        preset = _PRESETS[self.protocol]
        shares = [Fraction(step, self.points - 1) for step in range(self.points)]

        def probabilities(inserted: bool) -> Queued[Tensor]:
            blank = self.reference or (preset.insertion if inserted else preset.deletion)
            readings = forward.blends(shares, inserted, blank, self._ranking)
            if forward.model.task == "regression":
                return lambda: readings().log_probability
            return lambda: readings().log_probability.exp()

        if self._curve != "difference":
            return probabilities(self._curve == "insertion")
        inserted, deleted = probabilities(True), probabilities(False)
        return lambda: inserted() - deleted()

    def scores(self, model: Classifier, images: Tensor, attribution: Attribution) -> Scores:
        """Return the areas, with their curves over the share of pixels deleted or inserted."""
        return Scores.from_curves(
            measure(self.request, model, images, attribution, self.chunk_size)
        )


class Deletion(ProbabilityCurve):
    """The area under the probability as the highest pixels are replaced by the reference.

    Scattered maps get low scores by making artefacts, so read it beside :class:`Insertion`.

    Example:
        >>> import torch
        >>> from lightning_xai.explainers import InputXGradient
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images = torch.rand(2, 3, 4, 4)
        >>> Deletion().scores(model, images, InputXGradient()(model, images)).curves.shape
        torch.Size([2, 1, 21])
    """

    description = (
        "The class’s mean probability as the map’s top pixels are removed. A faithful map makes "
        "it fall early."
    )
    curve_axes = ("share of pixels removed", "probability of the class")
    higher_is_better = False
    _curve = "deletion"


class Insertion(ProbabilityCurve):
    """The area under the probability as the highest pixels are restored onto the reference."""

    description = (
        "The class’s mean probability as the map’s top pixels are put back. A faithful map makes "
        "it rise early."
    )
    curve_axes = ("share of pixels restored", "probability of the class")
    higher_is_better = True
    _curve = "insertion"


class InsertionMinusDeletion(ProbabilityCurve):
    """:class:`Insertion` less :class:`Deletion`. With one reference, a random map expects 0."""

    description = (
        "How much more the map’s top pixels do for the class than the rest of the image does."
    )
    curve_axes = ("share of pixels", "insertion − deletion")
    higher_is_better = True
    _curve = "difference"
