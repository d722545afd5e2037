"""Whether a map depends on what the model has learned.

The cascading test of "Sanity Checks for Saliency Maps".
"""

from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from lightning_xai.core import Attribution, Classifier, Explainer, InputError
from lightning_xai.core.sharing import digest, shared
from lightning_xai.metrics.base import ImageMetric, Scores
from lightning_xai.metrics.probe import explained_images, ready_for
from lightning_xai.metrics.views import Negatives, chosen, raw_maps, viewed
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

    higher_is_better = False

    def __init__(
        self,
        similarity: Similarity = "spearman",
        negatives: Negatives = "keep",
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.similarity = chosen("similarity", similarity, Similarity)
        self.negatives = chosen("negatives", negatives, Negatives)
        self.seed = seed

    def scores(
        self, model: Classifier, images: Tensor, attribution: Attribution, explainer: Explainer
    ) -> Scores:
        """Return the mean similarities, with their curves over the share of stages randomised."""
        if isinstance(explainer, Explainer) and explainer.own_network:
            return Scores(torch.full_like(raw_maps(attribution)[..., 0, 0], torch.nan))
        rows = []
        with ready_for(model, images, attribution) as ready:
            pairs = explained_images(ready, images, attribution, explainer)
            for (image, targets), original in zip(pairs, raw_maps(attribution), strict=True):
                key = (Randomisation, id(explainer), self.seed, digest(image, targets))
                compute = partial(_stage_maps, ready, image, targets, explainer, self.seed)
                maps, _ = shared(ready, key, compute)
                if maps.shape[1:] != original.shape:
                    raise InputError(
                        f"{type(explainer).__name__} gives maps of {tuple(maps.shape[2:])}, and "
                        f"the attribution has {tuple(original.shape[1:])}. Give the explainer's "
                        "own result, not resized."
                    )
                maps = torch.cat([original[None], maps.to(original)])
                view = viewed(maps, self.negatives).where(maps.isfinite(), torch.nan)
                rows.append(similarities(view, self.similarity))
        curves = torch.stack(rows)
        points = torch.linspace(0, 1, curves.shape[2], device=curves.device)
        return Scores(curves[..., 1:].nanmean(2), curves, points)


def randomisation(
    model: Classifier,
    images: Tensor,
    attribution: Attribution,
    explainer: Explainer,
    **settings: Any,
) -> Tensor:
    """Return the (B, K) values of :class:`Randomisation` with these settings."""
    return Randomisation(**settings).scores(model, images, attribution, explainer).values


def _stage_maps(
    model: Classifier, image: Tensor, targets: Tensor, explainer: Explainer, seed: int
) -> tuple[Tensor, Explainer]:
    """Return (S, K, h, w) maps, and the explainer, whose id must not go to another meanwhile."""
    pinned = explainer.pinned(model, image, targets)
    stages = cascade(model, image, seed)
    return torch.cat([pinned.checked_maps(s, image.clone(), targets) for s in stages]), explainer
