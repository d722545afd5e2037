"""The study of one class: find candidates in half of its images, and test them on the others."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lightning_xai.auditing.findings import CONCEPT, ClassAudit, Finding, Kind
from lightning_xai.auditing.images import AuditImages
from lightning_xai.auditing.shortcuts.cells import Cells
from lightning_xai.auditing.shortcuts.colours import Colour
from lightning_xai.auditing.shortcuts.concepts import Concept, artefact_signs, find_concepts
from lightning_xai.auditing.shortcuts.cues import CUES, Shift, give_background
from lightning_xai.auditing.shortcuts.interventions import LARGE, Outcome, Trials
from lightning_xai.auditing.shortcuts.marks import Pattern, confirm_marks, find_marks
from lightning_xai.auditing.shortcuts.pixels import area, box_of, corners, grow
from lightning_xai.auditing.shortcuts.sampling import HALF, Half, ImageSet, draw_halves
from lightning_xai.auditing.verdict import could_be_flagged
from lightning_xai.core import Classifier, derive_seed

#: A class needs this many images, and as many of other classes. Copies count once.
FEWEST_IMAGES = 20
# A cue is the class's if this much more of its testing images have it than of the others.
_LEAST_GAP = 0.3
_EXAMPLES = 8


class Locator(Protocol):
    """Anything that can be looked for in images."""

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        """Return (B, H, W) masks, empty where an image lacks it, and (B,) scores."""


def audit_class(model: Classifier, images: AuditImages, label: int, seed: int = 0) -> ClassAudit:
    """Find what may make a model say one class, and test each candidate by intervention.

    The work is bounded: at most 96 images of the class and 96 of others are studied. Only what
    may be flagged is then looked for in all the images.

    Args:
        model: As ``frozen_eval`` yields it, inside a ``ModelRunner``.
        images: All that are audited.
        label: The class.
        seed: Draws the images and places the controls.
    """
    name, cells = images.class_names[label], Cells.of(model, images.transform.size)
    discovery, confirmation = draw_halves(images, label, cells, seed)
    own, others = (len(a) + len(b) for a, b in zip(discovery, confirmation, strict=True))
    if own < FEWEST_IMAGES:
        reason = (
            f"A class needs {FEWEST_IMAGES} independent images that are labelled or predicted as "
            f"it, and there are {own}."
        )
        return ClassAudit(name, not_tested=[reason])
    audit = ClassAudit(name, len(discovery.own), len(confirmation.own), others >= FEWEST_IMAGES)
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    if not audit.complete:
        audit.not_tested.append(
            f"The tests need {FEWEST_IMAGES} independent images that are neither labelled nor "
            f"predicted as the class, and there are {others}. So concepts were only removed, and "
            "not pasted, and no mark or cue was looked for. Add images of other classes."
        )
        nobody = ImageSet(images, np.arange(0), cells)
        discovery, confirmation = Half(discovery.own, discovery.own), Half(confirmation.own, nobody)
    _Study(audit, discovery, Trials(confirmation, label, generator)).run()
    return audit


@dataclass
class _Study:
    """Adds findings to an audit."""

    audit: ClassAudit
    discovery: Half
    trials: Trials

    def run(self) -> None:
        own, others = self.discovery
        cells, decisions = own.cells, own.audited.decisions
        usual = others.features.mean((0, 2, 3))
        margin = partial(decisions.margin, label=self.trials.label)
        features, relevance = cells.relevance(own.images[: cells.most_images], margin, usual)
        if self.audit.complete:
            self._test_marks(find_marks(self.discovery, relevance))
        for concept in find_concepts(features, relevance, usual, self.trials.generator):
            self._test_concept(concept)
        self.audit.tested.append(f"concepts in {cells.name}")
        if self.audit.complete:
            self.audit.tested.append("marks that recur")
            self._test_background()
            self._test_cues()

    def _test_marks(self, candidates: list[Pattern | Colour]) -> None:
        """Test marks, and then erase them, so that nothing else is given their effect."""
        own, others = self.trials.half
        marked = torch.zeros_like(own.objects)
        for mark, masks in confirm_marks(candidates, own):
            is_large = area(masks[area(masks) > 0]).median() > LARGE
            kind: Kind = "background" if is_large else "mark"
            outcome = self.trials.move(masks)
            self._add(kind, f"A recurring {kind}", [mark.sign], outcome, mark)
            marked |= masks
        if marked.any():
            erased = replace(own, erased=grow(marked, 2))
            self.trials = replace(self.trials, half=Half(erased, others))

    def _test_concept(self, concept: Concept) -> None:
        own = self.trials.half.own
        masks = concept.locate(own)[0]
        signs = artefact_signs(masks, own.objects)
        outcome = self.trials.move(masks)
        self._add("concept", CONCEPT, signs, outcome, concept)

    def _test_background(self) -> None:
        own, others = (_has_background(images) for images in self.trials.half)
        if min(own.sum(), others.sum()) >= FEWEST_IMAGES // 2:
            outcome = self.trials.exchange(give_background, own, others)
            title, sign = "The background", "It is all that lies off the object."
            self.audit.tested.append("the background")
        else:
            # The object may be anywhere, so the corners must say more than the middle does.
            size = self.trials.half.own.cells.size
            outcome = self.trials.move(corners(size).expand(len(own), -1, -1), size // 2)
            title = "The corners"
            sign = "The corners of its pictures say more for the class than their middle does."
            self.audit.tested.append("the corners")
            self.audit.not_tested.append(
                "The whole background can be tested only if the images have masks, so the corners "
                "stood for it."
            )
        self._add("background", title, [sign], outcome, _Everywhere(self.trials.label))

    def _test_cues(self) -> None:
        own, others = self.trials.half
        for cue in CUES:
            if not cue.fits(own):
                self.audit.not_tested.append(f"Its images cannot have {cue.kind} as it is tested.")
                continue
            self.audit.tested.append(cue.kind)
            if shift := Shift.find(cue, self.discovery):
                has, has_too = (area(shift.locate(images)[0]) > 0 for images in (own, others))
                if has.float().mean() - has_too.float().mean() < _LEAST_GAP:
                    continue
                outcome = self.trials.exchange(cue.give, has, ~has_too)
                how = cue.describe(shift.gap)
                sign = (
                    f"It belongs to the whole picture: {has.sum()} of the {len(has)} images that "
                    f"tested the class are clearly {how} than usual, and {has_too.sum()} of "
                    f"{len(has_too)} others."
                )
                self._add(cue.kind, f"Images that are {how}", [sign], outcome, shift)

    def _add(
        self, kind: Kind, title: str, signs: list[str], outcome: Outcome, locator: Locator
    ) -> None:
        if not (outcome.transplant or outcome.removal):
            return
        finding = Finding(self.audit.class_name, kind, title, signs, *outcome[:2])
        finding.trials = outcome.pictures
        own, others = self.trials.half
        audited, sets = own.audited, iter([one for one in (own, others) if len(one)])
        if could_be_flagged(finding):
            starts = range(0, len(audited.ids), HALF)
            rows = (np.arange(start, min(start + HALF, len(audited.ids))) for start in starts)
            sets = (ImageSet(audited, part, own.cells) for part in rows)
        searched, having, ranked = Counter[int](), Counter[int](), []
        for images in sets:
            for row, mask, score in zip(images.rows, *locator.locate(images), strict=True):
                searched.update(labels := np.flatnonzero(audited.members[row]).tolist())
                if mask.any():
                    having.update(labels)
                    finding.regions[audited.ids[row]] = audited.in_picture(row, box_of(mask))
                    ranked.append(
                        (self.trials.label not in labels, -float(score), audited.ids[row])
                    )
        finding.examples = [image for *_, image in sorted(ranked)[:_EXAMPLES]]
        if not isinstance(locator, _Everywhere):
            names = audited.class_names
            finding.frequency = {names[at]: (having[at], searched[at]) for at in sorted(searched)}
        self.audit.findings.append(finding)


@dataclass(frozen=True)
class _Everywhere:
    """The whole of each image of a class."""

    label: int

    def locate(self, images: ImageSet) -> tuple[Tensor, Tensor]:
        has, size = (
            torch.from_numpy(images.audited.members[images.rows, self.label]),
            images.cells.size,
        )
        return has[:, None, None].expand(-1, size, size), torch.zeros(len(images))


def _has_background(images: ImageSet) -> Tensor:
    return (area(images.objects) > 0) & (area(images.objects) < 0.9)
