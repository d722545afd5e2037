"""Saying in plain words what the heatmaps show, and what they cannot."""

from statistics import median
from typing import Literal, NamedTuple

from lightning_xai.results.report.evidence import FEWEST_IMAGES, Evidence, Inside
from lightning_xai.results.report.labels import counted

LIMITS = (
    "Heatmaps cannot show that a model is right for the right reasons. A shortcut that moves from "
    "image to image, or that lies on the object, does not show in these figures. Look at the "
    "mistakes, and test the model on images from another source."
)
_NO_ALL_CLEAR = "That does not rule out a shortcut."


class Verdict(NamedTuple):
    """A sentence, how much it should worry the reader, and the figures behind it.

    No level clears a model: ``measured`` only says that these heatmaps raise no doubt.
    """

    level: Literal["measured", "unclear", "alert"]
    headline: str
    grounds: list[str]


def verdict(evidence: Evidence) -> Verdict | None:
    """Return what most of the methods show, or ``None`` if they can show nothing."""
    scored = [evidence.methods[row] for row in evidence.witnesses if row in evidence.methods]
    if evidence.agreeing and 2 * len(evidence.agreeing) >= len(evidence.witnesses):
        return _of_a_hotspot(evidence, scored)
    return _of_the_object(evidence, scored) if scored else None


def _of_a_hotspot(evidence: Evidence, scored: list[Inside]) -> Verdict:
    headline = f"The attribution gathers in {evidence.hotspots[evidence.agreeing[0]].place}"
    inside = [_inside(scored)] if scored else []
    if not evidence.mean_mask.any():
        advice = "The data has no masks: check in the examples whether the object is there."
        return Verdict("unclear", f"{headline}.", [_hotspot(evidence), advice])
    advice = "Look there for a mark, a logo or a border that gives the class away."
    return Verdict(
        "alert", f"{headline}, away from the object.", [_hotspot(evidence), advice, *inside]
    )


def _of_the_object(evidence: Evidence, scored: list[Inside]) -> Verdict:
    if max(inside.share.images for inside in scored) < FEWEST_IMAGES:
        headline = "Too few images have masks to say where the attribution falls."
        return Verdict("unclear", headline, [_inside(scored), f"Score {FEWEST_IMAGES} or more."])
    above = sum(inside.above_chance for inside in scored)
    grounds = [
        _inside(scored),
        f"Significantly above that: {above} of {counted(len(scored), 'method')}.",
        _hotspot(evidence),
    ]
    if 2 * above <= len(scored):
        headline = "The attribution does not significantly favour the object."
        return Verdict("unclear", headline, grounds)
    share = median(inside.share.mean for inside in scored)
    for row, centre in evidence.methods.items():
        if row.control == "centre" and centre.share.mean >= share:
            headline = "The attribution favours the object, but no more than a centred blob does."
            blob = f"A centred blob that ignores the image puts {centre.share.mean:.0%} inside."
            return Verdict("unclear", headline, [*grounds, blob])
    if share < 0.5:
        headline = "The attribution favours the object, but most of it falls outside."
    else:
        headline = "Most of the attribution falls on the object."
    return Verdict("measured", f"{headline} {_NO_ALL_CLEAR}", grounds)


def _inside(scored: list[Inside]) -> str:
    share = median(inside.share.mean for inside in scored)
    chance = median(inside.chance for inside in scored)
    return (
        f"{'The median method' if len(scored) > 1 else scored[0].name} puts {share:.0%} of its "
        f"positive attribution inside the object. An even spread would put {chance:.0%} there."
    )


def _hotspot(evidence: Evidence) -> str:
    if not evidence.agreeing:
        return "No fixed place off the object stands out in the mean maps."
    spot = evidence.hotspots[evidence.agreeing[0]]
    return (
        f"For {len(evidence.agreeing)} of {counted(len(evidence.witnesses), 'method')}, "
        f"{spot.place} stands out: {'up to ' * (len(evidence.agreeing) > 1)}{spot.share:.0%} of "
        f"the attribution falls on {spot.area:.1%} of the image."
    )
