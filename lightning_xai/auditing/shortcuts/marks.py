"""Marks: patterns and exact colours that recur in a class's images, and rarely in others."""

from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.auditing.shortcuts.interventions import FEWEST_PAIRS, LARGE
from lightning_xai.auditing.shortcuts.matching import (
    Detail,
    Matches,
    Pose,
    central_template,
    common_part,
    placed,
    posed,
    seed_templates,
)
from lightning_xai.auditing.shortcuts.pixels import area, blur, edges_of, grow
from lightning_xai.auditing.shortcuts.sampling import Half, ImageSet

_SEEDS, _SPOTS, _SEARCHED = 4, 3, 32
# A match counts if it passes the usual best match in other classes by both of these.
_DEVIATIONS, _RATIO = 5.0, 1.3
# The least correlation of a mark with its template, and the least share of images that have it.
_CORRELATION, _SHARE = 0.45, 0.2
_FEWEST_HITS = 4
_MOST_REPEATS = 24
_UPRIGHT = [Pose()]
_SCALED = [Pose(2 ** (step / 6)) for step in range(-6, 7)]
_TILTED = [Pose(2 ** (k / 4), 12.0 * a) for k, a in product(range(-2, 3), range(-2, 3))]
_TURNED = [Pose(1.0, 12.0 * step) for step in range(30)]
# A colour is a cube of 3 bins, and must stand out from the cube of 9 around it.
_BINS, _NEAR, _AROUND = 32, 3, 9
_COLOUR_AREA, _COLOUR_PURITY, _COLOUR_SHARE = 0.0015, 0.5, 0.4


@dataclass(frozen=True)
class Pattern:
    """Fine detail that recurs.

    Attributes:
        template: (channels, h, w) of :class:`Detail`.
        threshold: The least score of a match.
        poses: Those in which it is looked for. With none, it has one place, and the image's size.
    """

    template: Tensor
    threshold: float
    poses: list[Pose]

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) where each image has it, and (B,) its correlation with the template."""
        detail, size = Detail.of(images.images), images.cells.size
        masks = torch.zeros(len(images), detail.side, detail.side, dtype=torch.bool)
        correlations = torch.zeros(len(images))
        for place, expected in self._expected(detail).items():
            values, energy = detail.values[place], expected.square().sum(0)
            products, support = (values * expected).sum(0), energy > 1e-4
            lengths = energy.sum() * values.square().sum(0)[support].sum()
            correlations[place] = products.sum() / lengths.sqrt()
            # Part of a background or of a border may be hidden.
            shown = support & (blur(products, 3.0) > 0.3 * blur(energy, 3.0))
            masks[place] = _solid(shown & (blur(energy, 1.0) > 0.1 * energy[support].mean()))
        return F.interpolate(masks[:, None].float(), (size, size))[:, 0].bool(), correlations

    def sign(self, correlations: Tensor) -> str:
        """Say why it is an artefact, from the scores of the images that have it."""
        where = "" if self.poses else " at one place"
        return (
            f"It recurs{where} almost pixel for pixel: its fine detail has a correlation of "
            f"{correlations.median():.2f} with one template."
        )

    def _expected(self, detail: Detail) -> dict[int, Tensor]:
        """Return, for each image that has it, the template at every place where it fits."""
        if not self.poses:
            found = _in_place(detail, self.template) >= self.threshold
            return dict.fromkeys(found.nonzero()[:, 0].tolist(), self.template)
        matches, expected = detail.match(self.template, self.poses), {}
        for place in (matches.scores >= self.threshold).nonzero()[:, 0].tolist():
            template = posed(self.template, self.poses[int(matches.poses[place])], detail.side)
            scores, total = detail.responses(template, place)[0], torch.zeros_like(detail.values[0])
            least = max(self.threshold, 0.6 * float(scores.max()))
            for _ in range(_MOST_REPEATS):
                centre = torch.tensor(divmod(int(scores.argmax()), detail.side))
                one = placed(template, centre, detail.side)
                total = torch.where(total.abs().sum(0) > 0, total, one)
                scores[placed(torch.ones_like(template[:1]), centre, detail.side)[0] > 0] = 0
                if scores.max() < least:
                    break
            expected[place] = total
        return expected


@dataclass(frozen=True)
class Colour:
    """One exact colour, in any shape.

    Attributes:
        bins: (3,) its place in the histogram of red, green and blue.
    """

    bins: Tensor

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) where each image has it, and (B,) how pure it is there."""
        distances = (_binned(images.images) - self.bins[:, None, None]).abs().amax(1)
        near, around = distances <= _NEAR // 2, distances <= _AROUND // 2
        purity = area(near) / area(around).clamp(min=1e-9)
        found = (area(near) >= _COLOUR_AREA) & (purity >= _COLOUR_PURITY)
        # Single pixels of that colour elsewhere are left out.
        dense = blur(near, 1.5)
        cores = near & (dense >= 0.5 * dense.amax((1, 2), keepdim=True)) & found[:, None, None]
        return torch.stack(list(map(_solid, grow(cores, 2) & around))), purity

    def sign(self, purities: Tensor) -> str:
        """Say why it is an artefact."""
        red, green, blue = ((self.bins + 0.5) * 256 / _BINS).long().tolist()
        return f"It has the same colour in every image, near #{red:02x}{green:02x}{blue:02x}."


@dataclass(frozen=True)
class Mark:
    """Patterns and colours that are found in the same places.

    Attributes:
        parts: Those. Each may see a part of the mark, or see it in some images.
        sign: Why it is an artefact.
    """

    parts: tuple[Pattern | Colour, ...]
    sign: str

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) where any part is, and the (B,) scores of the first."""
        masks, scores = zip(*(part.locate(images) for part in self.parts), strict=True)
        return torch.stack(masks).any(0), scores[0]


def find_marks(half: Half, relevance: Tensor) -> list[Pattern | Colour]:
    """Return candidates from the discovery images. Several may be the same mark.

    Args:
        half: The images.
        relevance: (B, h, w) of the class's first images. Marks that move are looked for where it
            is highest, and the others everywhere.
    """
    own, others = (Detail.of(images.images) for images in half)
    marks: list[Pattern | Colour | None] = [_fixed_pattern(own, others)]
    own, others = (Detail(detail.values[:_SEARCHED]) for detail in (own, others))
    offset = torch.tensor(half.own.cells.offset) * own.side / half.own.cells.size
    spots = _peaks(relevance[:_SEARCHED], own.side) + offset
    for seed in seed_templates(own, others, spots.round(), _SEEDS):
        if not any(_explains(mark, seed) for mark in marks):
            marks.append(_moving_pattern(seed, own, others))
    if half.own.images.shape[1] == 3:
        marks.append(_colour(half.own.images, half.others.images))
    return [mark for mark in marks if mark]


def confirm_marks(
    candidates: list[Pattern | Colour], images: ImageSet
) -> list[tuple[Mark, Tensor]]:
    """Return the marks that recur in further images of the class, with their (B, H, W) masks."""
    found: list[tuple[Mark, Tensor]] = []
    for candidate in candidates:
        masks, scores = candidate.locate(images)
        has = area(masks) > 0
        if has.sum() < max(_SHARE * len(images), FEWEST_PAIRS):
            continue
        is_vague = isinstance(candidate, Pattern) and scores[has].median() < _CORRELATION
        if is_vague or _is_the_object(masks, images.objects):
            continue
        for at, (mark, known) in enumerate(found):
            if _coincide(masks, known):
                found[at] = Mark((*mark.parts, candidate), mark.sign), masks | known
                break
        else:
            found.append((Mark((candidate,), candidate.sign(scores[has])), masks))
    return found


def _coincide(masks: Tensor, others: Tensor) -> bool:
    """Return whether two things are in one place, in most of the images that have both."""
    smaller = torch.minimum(area(masks), area(others))
    return bool((area(masks & others) > 0.5 * smaller).sum() > 0.5 * (smaller > 0).sum())


def _is_the_object(masks: Tensor, objects: Tensor) -> bool:
    """Return whether what recurs is the object itself, as a sign or a drawn shape does."""
    known = (area(masks) > 0) & (area(objects) > 0)
    shared = area(masks & objects)[known]
    is_object = (shared > 0.4 * area(objects)[known]) & (shared > 0.3 * area(masks)[known])
    return bool(known.any() and is_object.float().mean() > 0.5)


def _fixed_pattern(own: Detail, others: Detail) -> Pattern | None:
    """Return what the class's images share at the same pixels, and other images do not."""
    mean, support = common_part(own.values, least=0.05)
    template = (mean - others.values.mean(0)) * support
    template *= blur(template.square().sum(0), 2.0) > 0.5 * blur(mean.square().sum(0), 2.0)
    if not template.any():
        return None
    null, scores = _in_place(others, template), _in_place(own, template)
    strong = float(scores.quantile(1 - _SHARE))
    return Pattern(template, max(_threshold(null), (float(null.median()) + strong) / 2), [])


def _moving_pattern(seed: Tensor, own: Detail, others: Detail) -> Pattern | None:
    """Grow a patch into the whole pattern, by matching, aligning and averaging in turn."""

    def search(template: Tensor, poses: list[Pose]) -> tuple[Pattern, Matches]:
        threshold = _threshold(others.match(template, poses).scores)
        return Pattern(template, threshold, poses), own.match(template, poses)

    def hits(found: tuple[Pattern, Matches]) -> int:
        return int((found[1].scores >= found[0].threshold).sum())

    def averaged(pattern: Pattern, matches: Matches) -> Tensor | None:
        places = matches.scores.topk(max(hits((pattern, matches)), _FEWEST_HITS)).indices
        poses = [pattern.poses[at] for at in matches.poses[places].tolist()]
        side = round(0.6 * own.side) | 1
        return central_template(own.crops(places, matches.centres[places].float(), side, poses))

    found = search(seed, _UPRIGHT)
    for step in range(4):
        if (template := averaged(*found)) is None:
            return None
        found = search(template, found[0].poses)
        if step == 1:
            if hits(found) < _FEWEST_HITS:
                return None
            # More poses also fit more by accident, so they must find clearly more.
            for poses in (_SCALED, _TILTED, _TURNED):
                if hits(found) < 0.9 * len(own.values):
                    other = search(template, poses)
                    found = other if hits(other) >= hits(found) + 3 else found
    return found[0] if hits(found) >= _FEWEST_HITS else None


def _explains(mark: Pattern | Colour | None, seed: Tensor) -> bool:
    """Return whether a patch is part of a pattern that has been found already."""
    if not isinstance(mark, Pattern) or not mark.poses:
        return False
    margin = seed.shape[-1] // 2
    template = F.pad(mark.template, (margin,) * 4)[None]
    lengths = F.conv2d(template.square(), torch.ones_like(seed)[None]).sqrt() * seed.norm()
    return bool((F.conv2d(template, seed[None]) / lengths.clamp(min=1e-3)).max() > 0.7)


def _colour(own: Tensor, others: Tensor) -> Colour | None:
    """Return the colour that stands out in most of the class's images, and in few others."""

    def share(images: Tensor) -> Tensor:
        red, green, blue = _binned(images).flatten(2).unbind(1)
        counts = torch.zeros(len(images), _BINS**3)
        counts.scatter_add_(1, (red * _BINS + green) * _BINS + blue, torch.ones(red.shape))
        near, around = (_cube_sums(counts, side) / red.shape[1] for side in (_NEAR, _AROUND))
        return ((near >= _COLOUR_AREA) & (near >= _COLOUR_PURITY * around)).float().mean(0)

    ours, theirs = share(own), share(others)
    gaps = (ours - theirs) * (ours >= _COLOUR_SHARE) * (theirs <= ours / 3)
    # Any photo's highlights and shadows pile up at white and black.
    gaps[:_NEAR, :_NEAR, :_NEAR] = gaps[-_NEAR:, -_NEAR:, -_NEAR:] = 0
    if not gaps.max() > 0:
        return None
    # Of the cubes that hold the colour, the middle one.
    best = (gaps == gaps.max()).nonzero()
    return Colour(best[torch.cdist(best.float(), best.float()).sum(1).argmin()])


def _binned(images: Tensor) -> Tensor:
    return (images * _BINS).long().clamp(max=_BINS - 1)


def _cube_sums(counts: Tensor, side: int) -> Tensor:
    bins = torch.arange(_BINS)
    window = ((bins[:, None] - bins).abs() <= side // 2).float()
    sums = counts.view(-1, _BINS, _BINS, _BINS)
    for _ in range(3):
        sums = (sums @ window).movedim(-1, 1)
    return sums


def _in_place(detail: Detail, template: Tensor) -> Tensor:
    return detail.values.flatten(1) @ F.normalize(template.flatten(), dim=0)


def _threshold(null: Tensor) -> float:
    """Return a score that accidents rarely reach, even if some of these images have the mark."""
    median = float(null.median())
    deviation = 1.48 * float((null - median).abs().median())
    return max(median + _DEVIATIONS * deviation, _RATIO * median, 1.0)


def _peaks(relevance: Tensor, side: int) -> Tensor:
    """Return the (B, K, 2) rows and columns, in pixels, of the highest separate peaks."""
    is_peak = relevance == F.max_pool2d(relevance[:, None], 3, 1, 1)[:, 0]
    heights = relevance.masked_fill(~is_peak, -torch.inf).flatten(1)
    places = heights.topk(min(_SPOTS, heights.shape[1])).indices
    rows, columns = relevance.shape[1:]
    cells = torch.stack([places // columns, places % columns], 2)
    return (cells + 0.5) * side / torch.tensor([rows, columns])


def _solid(mask: Tensor) -> Tensor:
    """Return a small mask's whole rectangle. A wide one, such as a border, keeps its shape."""
    if not mask.any():
        return mask
    left, top, right, bottom = edges_of(mask)
    if (right - left) * (bottom - top) > LARGE / 2 * mask.numel():
        return ~grow(~grow(mask, 4), 4)
    solid = torch.zeros_like(mask)
    solid[top:bottom, left:right] = True
    return solid
