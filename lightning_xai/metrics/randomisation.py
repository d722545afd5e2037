"""Whether a map depends on what the model has learned.

The cascading test of "Sanity Checks for Saliency Maps".
"""

from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer, ModelRunner
from lightning_xai.core.errors import check_choice
from lightning_xai.core.memoize import ByIdentity
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.batches import joined
from lightning_xai.metrics.explaining import check_explainer, each_explained_batch, require_own_size
from lightning_xai.metrics.maps import Negatives, check_negatives, raw_maps, rectify_and_resize
from lightning_xai.models.cascade import cascade

Similarity: TypeAlias = Literal["spearman", "pearson", "cosine"]


def similarities(maps: Tensor, similarity: Similarity) -> Tensor:
    """Return each of (S, K, h, w) maps' similarity to the first of its target, as (K, S).

    Equal values share their mean rank. A map that is constant or not finite gives NaN.

    Example:
        >>> maps = torch.tensor([[1.0, 2, 3], [9, 4, 1], [0, 0, 0]]).view(3, 1, 1, 3)
        >>> similarities(maps, "spearman")
        tensor([[ 1., -1., nan]])
    """
    values = maps.flatten(2).cpu().double()
    defined = values.isfinite().all(2) & (values.amin(2) < values.amax(2))
    if similarity == "spearman":
        values = torch.from_numpy(np.asarray(rankdata(values.numpy(), axis=2), dtype=float))
    if similarity != "cosine":
        values = values - values.mean(2, keepdim=True)
    directions = (values / values.norm(dim=2, keepdim=True)).where(defined[..., None], torch.nan)
    return (directions * directions[0]).sum(2).clamp(-1, 1).T.float().to(maps.device)


def randomisation(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
    **settings: Any,
) -> Tensor:
    """Return the (B, K) mean similarities. :class:`Randomisation` lists the settings."""
    return randomisation_scores(model, images, attribution, explainer, **settings).values


def randomisation_scores(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
    similarity: Similarity = "spearman",
    negatives: Negatives = "keep",
    seed: int = 0,
) -> Scores:
    """Return the mean similarities, with their curves over the share of stages randomised."""
    _check(similarity, negatives)
    check_explainer(explainer)
    if explainer.own_network:
        return Scores(torch.full_like(raw_maps(attribution)[..., 0, 0], torch.nan))

    def batch(ready: Classifier, images: Tensor, original: Tensor, targets: Tensor) -> Tensor:
        later = ModelRunner.of(ready).cached(
            (randomisation, ByIdentity(explainer), seed),
            [images, targets],
            lambda: _stage_maps(ready, images, targets, explainer, seed),
        )
        require_own_size(explainer, later, original)
        curves = []
        for first, others in zip(original.cpu(), later, strict=True):
            maps = torch.cat([first[None], others.to(first)])
            view = rectify_and_resize(maps, negatives).where(maps.isfinite(), torch.nan)
            curves.append(similarities(view, similarity))
        return torch.stack(curves)

    parts = each_explained_batch(batch, model, images, attribution, explainer)
    curves = joined(parts, attribution)
    points = torch.linspace(0, 1, curves.shape[2], device=curves.device)
    return Scores(curves[..., 1:].nanmean(2), curves, points)


def _stage_maps(
    model: Classifier, images: Tensor, targets: Tensor, explainer: Explainer, seed: int
) -> Tensor:
    """Return (B, stages, K, h, w) maps, on the CPU."""
    pinned, maps = explainer.pinned(model, images, targets), []
    batch_size = ModelRunner.of(model).batch_size_for(images)
    for stage in cascade(model, images[:1], seed):
        with ModelRunner(stage, batch_size) as runner:
            maps.append(pinned.checked_maps(stage, runner.adopt(images), runner.adopt(targets)))
    return torch.stack(maps, 1).cpu()


def _check(similarity: Similarity, negatives: Negatives) -> None:
    check_choice("similarity", similarity, get_args(Similarity))
    check_negatives(negatives)


class Randomisation(ImageMetric):
    """The similarity of a map to itself as blocks are re-initialised, from the head to the input.

    The score is the mean over the stages. A stage whose map is constant has no similarity: it is
    NaN in the curve and left out of the mean, so that an empty map cannot pass. A method that
    ignores the model scores 1. IA, EA, PA and B-cos get NaN, since the network that they explain
    is not the one that is randomised. Maps are compared at their own resolution.

    Args:
        similarity: Spearman's or Pearson's correlation, or the cosine.
        negatives: ``"keep"`` compares signed maps, ``"clip"`` their positive parts, and ``"abs"``
            their magnitudes, which shows a method whose maps change only in sign.
        seed: Fixes the new weights, which are the same for all images.

    Example:
        >>> from lightning_xai.explainers import Edges
        >>> model = Classifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 5)))
        >>> images, edges = torch.rand(2, 3, 4, 4), Edges()
        >>> Randomisation()(model, images, edges(model, images), edges)
        tensor(1.)
    """

    description = (
        "How similar the map stays as the model’s weights are made random. A map that stays the "
        "same does not explain the model."
    )
    curve_axes = ("share of blocks randomised", "similarity")
    higher_is_better = False

    def __init__(
        self,
        similarity: Similarity = "spearman",
        negatives: Negatives = "keep",
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        _check(similarity, negatives)
        self.similarity, self.negatives, self.seed = similarity, negatives, seed

    def scores(
        self, model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
    ) -> Scores:
        """Return the mean similarities, with their curves over the share of stages randomised."""
        settings = self.similarity, self.negatives, self.seed
        return randomisation_scores(model, images, attribution, explainer, *settings)
