"""Concepts: clusters of the cells that speak for a class.

The idea of factoring features into concepts is from "CRAFT: Concept Recursive Activation
FacTorization for Explainability".
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from lightning_xai.auditing.shortcuts.pixels import area, box_of, edges_of
from lightning_xai.auditing.shortcuts.sampling import ImageSet

_CLUSTERS, _MOST_CONCEPTS = 7, 5
_RELEVANT_SHARE = 0.1
# Clusters whose maps correlate by more are one concept.
_SAME_PLACES = 0.6
# An image has a concept if a cell reaches this share of the median score of the cluster's cells.
_TYPICAL = 0.9
# The least and the most of an image's side that a region takes.
_REGION_SIDES = 0.25, 0.45
# A concept keeps its place if three images in four have it within this share of the side.
_STEADY = 0.08
# An object's own parts keep a place too, but near the middle.
_OFF_CENTRE = 0.3
_OFF_OBJECT = 0.15
_FEWEST_FOR_A_SIGN = 8


@dataclass(frozen=True)
class Concept:
    """A direction in feature space.

    Attributes:
        direction: (D,), of length 1.
        usual: The (D,) features from which it starts.
        length: How far from there its cells usually lie.
        threshold: The score from which a cell shows the concept.
    """

    direction: Tensor
    usual: Tensor
    length: float
    threshold: float = 0.0

    def scores(self, features: Tensor) -> Tensor:
        """Return each cell's cosine with the direction, less for a cell that is faint."""
        change = features - self.usual[:, None, None]
        projections = torch.einsum("bdhw,d->bhw", change, self.direction)
        return projections / change.norm(dim=1).clamp(min=self.length)

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return a (B, H, W) rectangle where each image has it, if it does, and (B,) scores."""
        maps = self.scores(images.features)
        size, scores = images.cells.size, maps.amax((1, 2))
        masks = torch.zeros(len(images), size, size, dtype=torch.bool)
        for mask, cells, score in zip(masks, maps, scores, strict=True):
            if score > self.threshold:
                parts = torch.from_numpy(ndimage.label(cells >= 0.75 * score)[0])
                part = parts == parts.flatten()[cells.argmax()]
                weights = (cells - 0.7 * score) * part
                left, top, right, bottom = edges_of(part)
                down, across = images.cells.offset
                rows = _span(weights.sum(1), bottom - top, size, down)
                mask[rows, _span(weights.sum(0), right - left, size, across)] = True
        return masks, scores


def find_concepts(
    features: Tensor, relevance: Tensor, usual: Tensor, generator: torch.Generator
) -> list[Concept]:
    """Return the concepts of a class, those with the most relevance first.

    Args:
        features: (B, D, h, w) of its images.
        relevance: (B, h, w).
        usual: (D,) the mean cell of other classes' images.
        generator: Starts the clustering.
    """
    changes = (features - usual[:, None, None]).flatten(2).mT
    cells = F.normalize(changes, dim=2)
    weights, places = relevance.flatten(1).topk(max(round(_RELEVANT_SHARE * cells.shape[1]), 1))
    # Every image counts alike, however large its gradient.
    weights = F.normalize(weights.relu(), p=1).flatten()
    chosen = changes.take_along_dim(places[..., None], 1).flatten(0, 1)[weights > 0]
    points, weights = F.normalize(chosen), weights[weights > 0]
    if not len(points):
        return []
    centres = _cluster(points, weights, generator)
    while True:
        members = F.one_hot((points @ centres.T).argmax(1), len(centres)).T * weights
        members = members[members.sum(1) > 0]
        centres = F.normalize(members @ points)
        maps = centres @ cells.flatten(0, 1).T
        alike = maps.relu().square().corrcoef().nan_to_num().reshape(len(maps), -1).triu(1)
        if alike.max() <= _SAME_PLACES:
            break
        first, second = divmod(int(alike.argmax()), len(alike))
        centres[first] = F.normalize((members[first] + members[second]) @ points, dim=0)
        centres = centres[torch.arange(len(centres)) != second]
    concepts = []
    for at in members.sum(1).argsort(descending=True)[:_MOST_CONCEPTS]:
        own = chosen[members[at] > 0]
        concept = Concept(centres[at], usual, max(float(own.norm(dim=1).median()), 1e-12))
        scores = concept.scores(own[..., None, None] + usual[:, None, None])
        concepts.append(replace(concept, threshold=_TYPICAL * max(float(scores.median()), 0)))
    return concepts


def artefact_signs(masks: Tensor, objects: Tensor) -> list[str]:
    """Return what its places say against a concept, from (B, H, W) masks of it and of objects."""
    signs, found = [], area(masks) > 0
    if found.sum() >= _FEWEST_FOR_A_SIGN:
        centres = torch.tensor(list(map(box_of, masks[found]))).view(-1, 2, 2).mean(1)
        place = centres.median(0).values
        is_steady = (centres - place).norm(dim=1).quantile(0.75) <= _STEADY
        if is_steady and (place - 0.5).abs().max() >= _OFF_CENTRE:
            signs.append(f"It keeps one place, {place_in_words(*place.tolist())}.")
    known = found & (area(objects) > 0)
    if known.sum() >= _FEWEST_FOR_A_SIGN:
        inside = area(masks[known] & objects[known]) / area(masks[known])
        if (share := (inside <= _OFF_OBJECT).float().mean()) >= 0.6:
            signs.append(f"It lies off the object in {share:.0%} of the images that have it.")
    return signs


def place_in_words(across: float, down: float) -> str:
    """Name a place in an image.

    Example:
        >>> place_in_words(0.9, 0.1), place_in_words(0.5, 0.5)
        ('at the top right', 'in the middle')
    """
    row, column = ("top", "", "bottom")[int(3 * down)], ("left", "", "right")[int(3 * across)]
    return f"at the {f'{row} {column}'.strip()}" if row or column else "in the middle"


def _span(profile: Tensor, cells: int, size: int, offset: float) -> slice:
    """Return the pixels along one side, around the centre of mass of some cells."""
    cell = size / len(profile)
    centre = float((profile * (torch.arange(len(profile)) + 0.5)).sum() / profile.sum()) * cell
    least, most = (share * size for share in _REGION_SIDES)
    length = max(round(min(max((cells + 0.5) * cell, least), most)), 1)
    start = min(max(round(centre + offset - length / 2), 0), size - length)
    return slice(start, start + length)


def _cluster(points: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
    """Return the best centres of several runs of weighted spherical k-means."""
    runs = []
    for _ in range(4):
        centres = points[torch.multinomial(weights, 1, generator=generator)]
        for _ in range(_CLUSTERS - 1):
            odds = weights * (1 - (points @ centres.T).amax(1)).clamp(min=1e-6) ** 2
            centres = torch.cat([centres, points[torch.multinomial(odds, 1, generator=generator)]])
        for _ in range(15):
            members = F.one_hot((points @ centres.T).argmax(1), _CLUSTERS).T * weights
            centres = F.normalize(members @ points)
        runs.append(centres)
    return max(runs, key=lambda centres: float((points @ centres.T).amax(1) @ weights))
