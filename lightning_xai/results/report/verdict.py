"""Saying in plain words whether a model's evidence lies on the object."""

from statistics import median
from typing import Literal, NamedTuple

from lightning_xai.results.report.evidence import FEWEST_IMAGES, Evidence
from lightning_xai.results.report.labels import counted, listed
from lightning_xai.results.report.tables import Row


class Verdict(NamedTuple):
    """A sentence, how much it should worry the reader, and the figures behind it."""

    level: Literal["good", "unclear", "alert"]
    headline: str
    grounds: list[str]


def verdict(evidence: Evidence) -> Verdict | None:
    """Return what most of the methods show, or ``None`` if they can show nothing."""
    scored = [evidence.methods[row] for row in evidence.witnesses if row in evidence.methods]
    agreeing = evidence.agreeing
    grounds = [_hotspot(evidence, agreeing)] if agreeing else []
    above = sum(inside.above_chance for inside in scored)
    if scored:
        share = median(inside.share.mean for inside in scored)
        chance = median(inside.chance for inside in scored)
        typical = f"The median of {len(scored)} methods" if len(scored) > 1 else scored[0].name
        grounds.append(
            f"{typical} puts {share:.0%} of its positive attribution inside the object, where an "
            f"even spread would put {chance:.0%}. Shown to be above chance: {above} of "
            f"{counted(len(scored), 'method')}."
        )

    if agreeing and 2 * len(agreeing) >= len(evidence.witnesses):
        place = evidence.hotspots[agreeing[0]].place
        if not evidence.mean_mask.any():
            advice = "Without masks, check in the examples whether the object is there."
            return Verdict(
                "unclear", f"The model’s evidence gathers in {place}.", [*grounds, advice]
            )
        advice = "Look there for a mark, a logo or a border that gives the class away."
        headline = f"The model’s evidence gathers in {place}, away from the object."
        return Verdict("alert", headline, [*grounds, advice])
    if not scored:
        return None
    grounds.reverse()
    if max(inside.share.images for inside in scored) < FEWEST_IMAGES:
        headline = "Too few images have masks to say where the model’s evidence lies."
        return Verdict("unclear", headline, grounds)
    if 2 * above <= len(scored):
        if not agreeing:
            grounds.append("Nor does it gather in any fixed place.")
        return Verdict(
            "unclear", "The model’s evidence is not shown to favour the object.", grounds
        )
    for row, centre in evidence.methods.items():
        if row.control == "centre" and centre.share.mean >= share:
            grounds.append(
                f"A centred blob that ignores the image reaches {centre.share.mean:.0%}, so the "
                "object’s usual position may be all that this shows."
            )
            headline = "The model’s evidence favours the object, but no more than a centred blob."
            return Verdict("unclear", headline, grounds)
    if share < 0.5:
        headline = "The model’s evidence favours the object, though most of it lies outside."
        return Verdict("good", headline, grounds)
    return Verdict("good", "The model’s evidence lies mostly on the object.", grounds)


def _hotspot(evidence: Evidence, agreeing: list[Row]) -> str:
    spot = evidence.hotspots[agreeing[0]]
    return (
        f"Attribution gathers in {spot.place} for {len(agreeing)} of "
        f"{counted(len(evidence.witnesses), 'method')} ({listed([row.name for row in agreeing])}): "
        f"{agreeing[0].name} puts {spot.share:.0%} of it on {spot.area:.1%} of the image."
    )
