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
_ACTIONS = {"transplant": "Adding it", "removal": "Removing it"}


def compare(
    baseline: Audit,
    weights: str,
    predictions: pd.DataFrame,
    findings: Sequence[Finding],
    tested: Collection[str],
) -> dict[str, Any]:
    """Return the ``changes`` of audit.json.

    Args:
        baseline: The earlier audit.
        weights: The hash of this one's model.
        predictions: This one's table. An image is shared if its id and its label are the same.
        findings: This one's.
        tested: The classes for which it had enough images.
    """
    both = baseline.predictions.merge(predictions, on=["id", "label_name"])
    score, column = ("error", "error") if baseline.accuracy is None else ("accuracy", "correct")
    before, after = (
        float(both[f"{column}_{side}"].astype(float).mean()) if len(both) else None for side in "xy"
    )
    images = f"{counted(len(both), 'image')} with the same name and label in both"
    if not len(both):
        summary = ["The two audits share no image, so their scores are not compared."]
    elif score == "error":
        summary = [f"On the {images}, the mean error was {before:.4g} and is {after:.4g}."]
    else:
        summary = [f"On the {images}, accuracy was {before:.1%} and is {after:.1%}."]
    if weights == baseline.contents["model"]["weights"]:
        summary.insert(0, "The model's weights have not changed.")
    followed = []
    for number, earlier in enumerate(baseline.findings, 1):
        if earlier.flagged:
            change, sentence = _followed(number, earlier, findings, tested)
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


def is_found(earlier: Finding, findings: Sequence[Finding]) -> bool:
    """Say whether a finding of the baseline is among those of this audit."""
    return any(_agreement(earlier, one) >= _LEAST_AGREEMENT for one in findings)


def _followed(
    number: int, earlier: Finding, findings: Sequence[Finding], tested: Collection[str]
) -> tuple[dict[str, Any], str]:
    """Return what has become of the baseline's finding of this number, also in words."""
    matches = {
        place: agreement
        for place, one in enumerate(findings, 1)
        if (agreement := one.in_baseline == number or _agreement(earlier, one)) >= _LEAST_AGREEMENT
    }
    # One that is still flagged must not be hidden by a weaker one that fits better.
    place = max(matches, key=lambda at: (findings[at - 1].flagged, matches[at]), default=None)
    now = findings[place - 1] if place else None
    if now:
        status = "still_flagged" if now.flagged else "not_flagged"
        words = "is still flagged." if now.flagged else "is no longer flagged."
        words += " The baseline's own crops were pasted to test it." * bool(now.in_baseline)
    elif earlier.class_name not in tested:
        status, words = "not_tested", "was not tested again: its class has too few images here."
    else:
        status = "not_found"
        words = "is not found in these images, so the model may still use it."
    old, new = _effects(earlier), _effects(now) if now else {}
    for name, effect in old.items():
        words += f" {_ACTIONS[name]} turned {_rate(effect)} of the predictions"
        words += f", and now turns {_rate(new[name])}." if name in new else "."
    # The earlier audit's stronger test, among those that both have made.
    test = max(old, key=lambda name: (name in new, old[name].switched - old[name].control_switched))
    change = {"class": earlier.class_name, "kind": earlier.kind, "title": earlier.title}
    change_of_rate = {
        "test": test,
        "before": old[test].switched,
        "after": new[test].switched if test in new else None,
    }
    return change | {"status": status, "finding": place} | change_of_rate, words


def _agreement(earlier: Finding, now: Finding) -> float:
    """Return the share of the rarer finding's images in which both are in one place."""
    if (earlier.class_name, earlier.kind) != (now.class_name, now.kind):
        return 0.0
    if not has_place(earlier):
        return float(earlier.title == now.title)
    if not (ids := earlier.regions.keys() & now.regions.keys()):
        return 0.0
    boxes = np.array([(earlier.regions[image], now.regions[image]) for image in ids])
    starts, ends = boxes[..., :2], boxes[..., 2:]
    common = (ends.min(1) - starts.max(1)).clip(0).prod(1)
    agree = common >= _LEAST_OVERLAP * (ends - starts).prod(2).min(1)
    return float(agree.sum()) / min(len(earlier.regions), len(now.regions))


def _effects(finding: Finding) -> Mapping[str, Effect]:
    both = {"transplant": finding.transplant, "removal": finding.removal}
    return {name: effect for name, effect in both.items() if effect}


def _rate(effect: Effect) -> str:
    return f"{effect.switched:.0%} (control {effect.control_switched:.0%})"


def _named(finding: Finding) -> str:
    return f"The finding for “{finding.class_name}”, {finding.title.lower()},"
