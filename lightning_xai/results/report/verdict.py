"""Saying in plain words whether a model's evidence lies on the object."""

from statistics import median
from typing import Literal, NamedTuple

from lightning_xai.results.report.evidence import FEWEST_IMAGES, Evidence, Inside
from lightning_xai.results.report.labels import counted


class Verdict(NamedTuple):
    """A sentence, how much it should worry the reader, and the figures behind it."""

    level: Literal["good", "unclear", "alert"]
    headline: str
    grounds: list[str]


def verdict(evidence: Evidence) -> Verdict | None:
    """Return what most of the methods show, or ``None`` if they can show nothing."""
    scored = [evidence.methods[row] for row in evidence.witnesses if row in evidence.methods]
    if evidence.agreeing and 2 * len(evidence.agreeing) >= len(evidence.witnesses):
        return _of_a_hotspot(evidence, scored)
    return _of_the_object(evidence, scored) if scored else None


def _of_a_hotspot(evidence: Evidence, scored: list[Inside]) -> Verdict:
    headline = f"The model’s evidence gathers in {evidence.hotspots[evidence.agreeing[0]].place}"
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
        headline = "Too few images have masks to say where the model’s evidence lies."
        return Verdict("unclear", headline, [_inside(scored), f"Score {FEWEST_IMAGES} or more."])
    above = sum(inside.above_chance for inside in scored)
    grounds = [
        _inside(scored),
        f"Significantly above that: {above} of {counted(len(scored), 'method')}.",
        _hotspot(evidence),
    ]
    if 2 * above <= len(scored):
        headline = "The model’s evidence is not shown to favour the object."
        return Verdict("unclear", headline, grounds)
    share = median(inside.share.mean for inside in scored)
    for row, centre in evidence.methods.items():
        if row.control == "centre" and centre.share.mean >= share:
            headline = "The model’s evidence favours the object, but no more than a centred blob."
            blob = f"A centred blob that ignores the image puts {centre.share.mean:.0%} inside."
            return Verdict("unclear", headline, [*grounds, blob])
    if share < 0.5:
        headline = "The model’s evidence favours the object, though most of it lies outside."
        return Verdict("good", headline, grounds)
    return Verdict("good", "The model’s evidence lies mostly on the object.", grounds)


def _inside(scored: list[Inside]) -> str:
    share = median(inside.share.mean for inside in scored)
    chance = median(inside.chance for inside in scored)
    return (
        f"{'The median method' if len(scored) > 1 else scored[0].name} puts {share:.0%} of its "
        f"positive attribution inside the object. An even spread would put {chance:.0%} there."
    )


def _hotspot(evidence: Evidence) -> str:
    if not evidence.agreeing:
        return "No fixed place off the object stands out."
    spot = evidence.hotspots[evidence.agreeing[0]]
    return (
        f"For {len(evidence.agreeing)} of {counted(len(evidence.witnesses), 'method')}, "
        f"{spot.place} stands out: {'up to ' * (len(evidence.agreeing) > 1)}{spot.share:.0%} of "
        f"the attribution falls on {spot.area:.1%} of the image."
    )
