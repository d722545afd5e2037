"""Marks: patterns and exact colours that recur in a class's images, and rarely in others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_xai.auditing.shortcuts.cells import Cells
from lightning_xai.auditing.shortcuts.colours import Colour, find_colours
from lightning_xai.auditing.shortcuts.interventions import FEWEST_PAIRS, LARGE
from lightning_xai.auditing.shortcuts.matching import (
    Detail,
    Matches,
    Pose,
    central_template,
    common_part,
    crops,
    placed,
    posed,
    seed_templates,
)
from lightning_xai.auditing.shortcuts.pixels import area, blur, closed, grow
from lightning_xai.auditing.shortcuts.sampling import Half, ImageSet

_SEEDS, _SPOTS, _SEARCHED = 4, 3, 32
# A match counts if it passes the usual best match in other classes by both of these.
_DEVIATIONS, _RATIO = 5.0, 1.3
# The least correlation of a mark with its template, and the least share of images that have it.
_CORRELATION, _SHARE = 0.45, 0.2
_SURE_CORRELATION, _NEGATIVE_RATIO, _PERIODIC = 0.7, 0.85, 0.6
# A mark's body varies from image to image by less than this share of the usual variance.
_STEADY = 0.4
_FEWEST_HITS = 4
_MOST_REPEATS = 24
_UPRIGHT = [Pose()]
_SCALED = [Pose(2 ** (step / 6)) for step in range(-6, 7)]
_TILTED = [Pose(2 ** (k / 4), 12.0 * a) for k, a in product(range(-2, 3), range(-2, 3))]
_TURNED = [Pose(1.0, 12.0 * step) for step in range(30)]


@dataclass(frozen=True)
class Pattern:
    """Fine detail that recurs.

    Attributes:
        template: (channels, h, w) of :class:`Detail`.
        threshold: The least score of a match.
        poses: Those in which it is looked for. With none, it has one place, and the image's size.
        body: (1, H, W) ones where it hides the picture, around the same middle. So a square has
            its inside, and a ring does not have what it encircles.
    """

    template: Tensor
    threshold: float
    poses: list[Pose]
    body: Tensor = field(default_factory=lambda: torch.zeros(1, 1, 1))

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) where each image has it, and (B,) its correlation with the template."""
        (masks, correlations), size = self.find(images.detail), images.cells.size
        return F.interpolate(masks[:, None].float(), (size, size))[:, 0].bool(), correlations

    def find(self, detail: Detail) -> tuple[Tensor, Tensor]:
        """As :meth:`locate`, at the size of the detail."""
        masks = torch.zeros_like(detail.values[:, 0], dtype=torch.bool)
        correlations = torch.zeros(len(masks))
        for place, expected, body in self._instances(detail):
            values, energy = detail.values[place], expected.square().sum(0)
            products, support = (values * expected).sum(0), energy > 1e-4
            lengths = energy.sum() * values.square().sum(0)[support].sum()
            correlations[place] = products.sum() / lengths.sqrt()
            strokes = support & (blur(energy, 1.0) > 0.1 * energy[support].mean())
            # Part of a background or of a border may be hidden.
            is_hidden = blur(products, 3.0) < 0.3 * blur(energy, 3.0) - 0.02
            masks[place] = closed((strokes | (body > 0.5)) & ~is_hidden, 2)
        return masks, correlations

    def is_exact(self, images: ImageSet, correlations: Tensor) -> bool:
        """Return whether its matches are copies, and not the best fits in a random texture."""
        found = correlations > 0
        if (typical := correlations[found].median()) < _CORRELATION:
            return False
        if typical >= _SURE_CORRELATION or not self.poses:
            return True
        # A random texture fits the template's negative as well. But so would stripes or checks.
        unit = (self.template / self.template.norm())[None]
        if F.conv2d(unit, unit, padding=min(min(unit.shape[2:]) // 3, 16)).min() < -_PERIODIC:
            return True
        detail = images.detail.of_some(found)
        own, negative = (detail.match(sign * self.template, self.poses).scores for sign in (1, -1))
        return bool(negative.median() < _NEGATIVE_RATIO * own.median())

    def sign(self, correlations: Tensor) -> str:
        """Say why it is an artefact, from the scores of the images that have it."""
        where = "" if self.poses else " at one place"
        return (
            f"The same fine detail recurs{where} from image to image, as in a logo or a stamp. Its "
            f"correlation with one template is {correlations.median():.2f}."
        )

    def _instances(self, detail: Detail) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each image that has it, with the template and the body wherever they fit."""
        if not self.poses:
            found = _in_place(detail, self.template) >= self.threshold
            yield from ((at, self.template, self.body[0]) for at in found.nonzero()[:, 0].tolist())
            return
        matches, side = detail.match(self.template, self.poses), detail.side
        for place in (matches.scores >= self.threshold).nonzero()[:, 0].tolist():
            pose = self.poses[int(matches.poses[place])]
            template, body = (posed(one, pose, side) for one in (self.template, self.body))
            scores, total = detail.responses(template, place)[0], torch.zeros_like(detail.values[0])
            least, covered = max(self.threshold, 0.6 * float(scores.max())), torch.zeros(side, side)
            for _ in range(_MOST_REPEATS):
                centre = torch.tensor(divmod(int(scores.argmax()), side))
                total = torch.where(total.abs().sum(0) > 0, total, placed(template, centre, side))
                covered += placed(body, centre, side)[0]
                scores[placed(torch.ones_like(template[:1]), centre, side)[0] > 0] = 0
                if scores.max() < least:
                    break
            yield place, total, covered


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
    own, others = (images.detail for images in half)
    patterns = [pattern] if (pattern := _fixed_pattern(own, others)) else []
    own, others = (detail.of_some(slice(_SEARCHED)) for detail in (own, others))
    spots = relevant_spots(relevance[:_SEARCHED], half.own.cells, own.side)
    for seed in seed_templates(own, others, spots, _SEEDS):
        source = own.of_some(slice(seed.image, seed.image + 1))
        known = (
            grow(one.find(source)[0][0], len(seed.patch[0]) // 2) for one in patterns if one.poses
        )
        if not any(mask[seed.centre] for mask in known):
            patterns += [pattern] if (pattern := _moving_pattern(seed.patch, own, others)) else []
    is_rgb = half.own.images.shape[1] == 3
    return [*patterns, *(find_colours(half.own.images, half.others.images) if is_rgb else [])]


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
        is_vague = isinstance(candidate, Pattern) and not candidate.is_exact(images, scores)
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
    """Return whether what recurs is the object itself, as a digit or a drawn shape does.

    Without masks, that is taken to be anything large that fills the middle.
    """
    has, quarter = area(masks) > 0, len(masks[0]) // 4
    if not (known := has & (area(objects) > 0)).any():
        middle = masks[has][:, quarter:-quarter, quarter:-quarter]
        return bool(area(masks[has]).median() > LARGE and area(middle).median() > 0.5)
    shared = area(masks & objects)[known]
    is_object = (shared > 0.4 * area(objects)[known]) & (shared > 0.3 * area(masks)[known])
    return bool(is_object.float().mean() > 0.5)


def _fixed_pattern(own: Detail, others: Detail) -> Pattern | None:
    """Return what the class's images share at the same pixels, and other images do not."""
    mean, support = common_part(own.values, least=0.05)
    template = (mean - others.values.mean(0)) * support
    template *= blur(template.square().sum(0), 2.0) > 0.5 * blur(mean.square().sum(0), 2.0)
    if not template.any():
        return None
    null, scores = _in_place(others, template), _in_place(own, template)
    strong = float(scores.quantile(1 - _SHARE))
    threshold = max(_threshold(null), (float(null.median()) + strong) / 2)
    if (found := scores >= threshold).sum() < _FEWEST_HITS:
        return None
    body = _body(own.colours[found], others) & grow(template.abs().sum(0) > 0, own.side // 8)
    return Pattern(template, threshold, [], body[None].float())


class _Search(NamedTuple):
    """A pattern with its matches in the discovery images, and their usual score in others."""

    pattern: Pattern
    matches: Matches
    accident: float

    @classmethod
    def of(cls, template: Tensor, poses: list[Pose], own: Detail, others: Detail) -> "_Search":
        null = others.match(template, poses).scores
        pattern = Pattern(template, _threshold(null), poses)
        return cls(pattern, own.match(template, poses), float(null.median()))

    @property
    def hits(self) -> int:
        return int((self.matches.scores >= self.pattern.threshold).sum())

    @property
    def evidence(self) -> float:
        """It grows with the number of matches, and with how much of the mark each one holds."""
        scores = self.matches.scores
        return float((scores - self.accident)[scores >= self.pattern.threshold].sum())

    def aligned(self, images: Tensor, count: int) -> Tensor:
        """Return the best matches as crops of one pose."""
        places = self.matches.scores.topk(count).indices
        poses = [self.pattern.poses[at] for at in self.matches.poses[places].tolist()]
        side = round(0.6 * images.shape[-1]) | 1
        return crops(images[places], self.matches.centres[places].float(), side, poses)


def _moving_pattern(seed: Tensor, own: Detail, others: Detail) -> Pattern | None:
    """Grow a patch into the whole pattern, by matching, aligning and averaging in turn."""

    def refined(search: _Search, poses: list[Pose], counts: Sequence[int | None]) -> _Search:
        for count in counts:
            template = central_template(
                search.aligned(own.values, count or max(search.hits, _FEWEST_HITS))
            )
            if template is None:
                break
            search = _Search.of(template, poses, own, others)
        return search

    # Only the closest matches have one size and angle, and so agree on the whole of a mark.
    rough = _Search.of(seed, _UPRIGHT, own, others).aligned(own.values, min(16, len(own.values)))
    alike = (rough.flatten(1) @ rough.flatten(1).T).fill_diagonal_(-torch.inf).topk(2)
    first = int(alike.values.sum(1).argmax())
    if (template := central_template(rough[[first, *alike.indices[first].tolist()]])) is None:
        return None
    close = refined(_Search.of(template, _UPRIGHT, own, others), _UPRIGHT, [_FEWEST_HITS])
    best = refined(close, _UPRIGHT, [None])
    if best.hits <= _FEWEST_HITS:
        return None
    best = refined(best, _UPRIGHT, [None])
    for poses in (_SCALED, _TILTED, _TURNED):
        other = _Search.of(close.pattern.template, poses, own, others)
        # A mark that has one pose is found in that one nearly always.
        is_upright = torch.tensor([pose == Pose() for pose in poses])[other.matches.poses]
        if is_upright[other.matches.scores.topk(best.hits).indices].float().mean() > 0.8:
            continue
        if other.evidence > close.evidence:
            other = refined(other, poses, [2 * _FEWEST_HITS, None, None])
            best = other if other.evidence > 1.1 * best.evidence else best
    if best.hits < _FEWEST_HITS:
        return None
    template, body = best.pattern.template, _body(best.aligned(own.colours, best.hits), others)
    extent = placed(torch.ones_like(template[:1]), torch.tensor(body.shape) // 2, len(body))
    return replace(best.pattern, body=extent * body)


def _body(aligned: Tensor, others: Detail) -> Tensor:
    """Return (h, w) booleans where aligned crops have much the same colour."""
    return blur(aligned.var(0).mean(0), 1.0) < _STEADY * others.colours.var(0).mean()


def _in_place(detail: Detail, template: Tensor) -> Tensor:
    return detail.values.flatten(1) @ F.normalize(template.flatten(), dim=0)


def _threshold(null: Tensor) -> float:
    """Return a score that accidents rarely reach, even if some of these images have the mark."""
    median = float(null.median())
    deviation = 1.48 * float((null - median).abs().median())
    return max(median + _DEVIATIONS * deviation, _RATIO * median, 1.0)


def relevant_spots(relevance: Tensor, cells: Cells, side: int) -> Tensor:
    """Return the (B, K, 2) rows and columns, in pixels, of the highest separate peaks."""
    is_peak = relevance == F.max_pool2d(relevance[:, None], 3, 1, 1)[:, 0]
    heights = relevance.masked_fill(~is_peak, -torch.inf).flatten(1)
    places = heights.topk(min(_SPOTS, heights.shape[1])).indices
    rows, columns = relevance.shape[1:]
    peaks = torch.stack([places // columns, places % columns], 2)
    offset = torch.tensor(cells.offset) * side / cells.size
    return ((peaks + 0.5) * side / torch.tensor([rows, columns]) + offset).round()
