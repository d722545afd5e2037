"""What has changed between an earlier audit and this one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_xai.auditing.exports import has_place
from lightning_xai.auditing.findings import Effect, Finding
from lightning_xai.auditing.result import Audit
from lightning_xai.core.errors import counted

# Two findings are one if they are in the same place in this share of the rarer one's images.
_LEAST_AGREEMENT = 0.25
# Two regions are in the same place if they share this much of the smaller one.
_LEAST_OVERLAP = 0.5


def compare(
    baseline: Audit, predictions: pd.DataFrame, findings: Sequence[Finding], tested: Collection[str]
) -> dict[str, Any]:
    """Return the ``changes`` of audit.json.

    Args:
        baseline: The earlier audit.
        predictions: This one's table. An image is shared if its id and its label are the same.
        findings: This one's.
        tested: The classes for which it had enough images.
    """
    both = baseline.predictions.merge(predictions, on=["id", "label_name"])
    score, column = ("error", "error") if baseline.accuracy is None else ("accuracy", "correct")
    before, after = (
        float(both[f"{column}_{side}"].astype(float).mean()) if len(both) else None for side in "xy"
    )
    images = counted(len(both), "image")
    if not len(both):
        summary = ["The two audits share no image, so their scores are not compared."]
    elif score == "error":
        summary = [f"On the {images} of both, the mean error was {before:.4g} and is {after:.4g}."]
    else:
        summary = [f"On the {images} of both, accuracy was {before:.1%} and is {after:.1%}."]
    shared, followed = {*baseline.predictions["id"]} & {*predictions["id"]}, []
    for earlier in (one for one in baseline.findings if one.flagged):
        change, sentence = _followed(earlier, findings, tested, shared)
        followed.append(change)
        summary.append(f"{_named(earlier)} {sentence}")
    known = {change["finding"] for change in followed}
    new = [place for place, one in enumerate(findings, 1) if one.flagged and place not in known]
    for place in new:
        was_tested = findings[place - 1].class_name in baseline.contents["settings"]["classes"]
        reason = "" if was_tested else " The earlier audit did not test that class."
        summary.append(f"{_named(findings[place - 1])} is newly flagged.{reason}")
    if not (followed or new):
        summary.append("Neither audit flags anything.")
    return {
        "baseline": baseline.contents["model"]["name"],
        "verdict": baseline.verdict,
        "shared_images": len(both),
        "score": score,
        "before": before,
        "after": after,
        "findings": followed,
        "new": new,
        "summary": summary,
    }


def _followed(
    earlier: Finding, findings: Sequence[Finding], tested: Collection[str], shared: set[str]
) -> tuple[dict[str, Any], str]:
    """Return what has become of a flagged finding, and the end of a sentence that says so."""
    matches = {
        place: agreement
        for place, one in enumerate(findings, 1)
        if (agreement := _agreement(earlier, one, shared)) >= _LEAST_AGREEMENT
    }
    # One that is still flagged must not be hidden by a weaker one that fits better.
    place = max(matches, key=lambda at: (findings[at - 1].flagged, matches[at]), default=None)
    now = findings[place - 1] if place else None
    # The earlier audit's stronger test, among those that both have made.
    old, new = _effects(earlier), _effects(now) if now else {}
    test = max(old, key=lambda name: (name in new, old[name].switched - old[name].control_switched))
    rates = f"Its {test} switched {_rate(old[test])} of the predictions"
    rates += f", and now switches {_rate(new[test])}." if test in new else "."
    if now:
        status = "still_flagged" if now.flagged else "not_flagged"
        words = "is still flagged" if now.flagged else "is no longer flagged"
    elif earlier.class_name not in tested:
        status, words = "not_tested", "was not tested again: its class has too few images here"
    elif has_place(earlier) and shared.isdisjoint(earlier.regions):
        status, words = "not_tested", "cannot be followed, since none of its images is audited here"
    else:
        status, words = "not_found", "is no longer found"
    change = {"class": earlier.class_name, "kind": earlier.kind, "title": earlier.title}
    change_of_rate = {
        "test": test,
        "before": old[test].switched,
        "after": new[test].switched if test in new else None,
    }
    return change | {"status": status, "finding": place} | change_of_rate, f"{words}. {rates}"


def _agreement(earlier: Finding, now: Finding, shared: set[str]) -> float:
    """Return the share of the rarer finding's shared images in which both are in one place."""
    if (earlier.class_name, earlier.kind) != (now.class_name, now.kind):
        return 0.0
    if not has_place(earlier):
        return float(earlier.title == now.title)
    own = [shared.intersection(one.regions) for one in (earlier, now)]
    if not (ids := own[0] & own[1]):
        return 0.0
    boxes = np.array([(earlier.regions[image], now.regions[image]) for image in ids])
    starts, ends = boxes[..., :2], boxes[..., 2:]
    common = (ends.min(1) - starts.max(1)).clip(0).prod(1)
    agree = common >= _LEAST_OVERLAP * (ends - starts).prod(2).min(1)
    return float(agree.sum()) / min(map(len, own))


def _effects(finding: Finding) -> Mapping[str, Effect]:
    both = {"transplant": finding.transplant, "removal": finding.removal}
    return {name: effect for name, effect in both.items() if effect}


def _rate(effect: Effect) -> str:
    return f"{effect.switched:.0%} (control {effect.control_switched:.0%})"


def _named(finding: Finding) -> str:
    return f"{finding.title} for “{finding.class_name}”"
