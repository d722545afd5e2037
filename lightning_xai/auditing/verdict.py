"""From the tests of every class to what the audit may claim."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from lightning_xai.auditing.findings import CONCEPT, ClassAudit, Effect, Finding
from lightning_xai.results.report.labels import listed
from lightning_xai.results.report.statistics import ALPHA, holm

#: To be flagged, an artefact must turn this share of predictions more than its control does.
LEAST_SWITCH = 0.1
#: Every photo has a background and colours, which often say something true of its class.
LEAST_SWITCH_OF_A_CUE = 0.2
#: What a user does after the verdict ``flagged``.
NEXT_STEPS = (
    "Look at each flagged finding's pictures. It is a shortcut if it has nothing to do with the "
    "class: the model will then fail where it is missing, or where another class has it.",
    "To remove a shortcut, fine-tune the model with mitigate.yaml or Mitigation, and audit it "
    "again with this audit as the baseline. Cleaning the audited images does not change the model.",
)
_FEWEST_SWITCHES = 3
_PLACED = "mark", "concept"
_MOST_NAMES = 5
_LIMIT = (
    "A shortcut that fewer than a quarter of a class's images show is usually missed. One that "
    "looks like a natural part of them is listed, but not flagged."
)


@dataclass(frozen=True)
class Verdict:
    """What an audit concludes. No verdict says that a model is free of shortcuts.

    Attributes:
        verdict: In one word.
        headline: In a sentence or two.
        findings: The flagged ones, then the other confirmed ones, then the rest. In each group
            the strongest comes first.
        tested: Sentences on what was looked for.
        not_tested: Sentences on what was not.
    """

    verdict: Literal["flagged", "nothing_flagged", "too_few_images"]
    headline: str
    findings: list[Finding]
    tested: list[str]
    not_tested: list[str]


def judge(audits: Sequence[ClassAudit]) -> Verdict:
    """Correct all the tests together by Holm's method, and flag the artefacts that matter."""
    candidates = [finding for audit in audits for finding in audit.findings]
    corrected = iter(holm([effect.p for one in candidates for effect in _effects(one)]))
    findings = [_judged(one, [next(corrected) for _ in _effects(one)]) for one in candidates]
    findings.sort(key=lambda one: (not one.flagged, not one.confirmed, -_strength(one), one.p))
    numbers = Counter[str]()
    for finding in (one for one in findings if one.title == CONCEPT):
        numbers[finding.class_name] += 1
        finding.title = f"{CONCEPT} {numbers[finding.class_name]}"

    studied = [audit for audit in audits if audit.tested]
    tested = [
        f"For {_names(names)}: {what}."
        for what, names in _by_text([(listed(a.tested), a.class_name) for a in studied]).items()
    ]
    if studied:
        most = max(audit.discovery + audit.confirmation for audit in studied)
        tested.append(
            f"A class was studied on up to {most} images. Half of them suggested candidates, "
            f"{len(findings):,} in all, and the other half tested those."
        )
    gaps = _by_text([(text, audit.class_name) for audit in audits for text in audit.not_tested])
    not_tested = [f"For {_names(names)}: {text}" for text, names in gaps.items()] + [_LIMIT]

    if flagged := [finding for finding in findings if finding.flagged]:
        top, more = flagged[0], flagged[1:]
        headline = f"The model uses a likely shortcut for “{top.class_name}”: {top.title.lower()}."
        headline += f" In all, {len(flagged):,} findings are flagged." if more else ""
        return Verdict("flagged", headline, findings, tested, not_tested)
    if not (complete := sum(audit.complete for audit in audits)):
        which = " of other classes" if studied else ""
        headline = f"There are too few images{which} to look for shortcuts."
        return Verdict("too_few_images", headline, findings, tested, not_tested)
    headline = (
        f"Nothing was flagged in the {'class' if complete == 1 else f'{complete:,} classes'} that "
        f"{'was' if complete == 1 else 'were'} tested. That does not rule out a shortcut."
    )
    return Verdict("nothing_flagged", headline, findings, tested, not_tested)


def could_be_flagged(finding: Finding) -> bool:
    """Return whether a finding is flagged, unless the correction for many tests prevents it."""
    return _judged(finding, [effect.p for effect in _effects(finding)]).flagged


def _judged(finding: Finding, p_values: list[float]) -> Finding:
    shown = [effect for effect, p in zip(_effects(finding), p_values, strict=True) if p < ALPHA]
    # An exchange that removes one class's cue also brings in another's, so only a transplant says
    # that the cue is this class's.
    has_place = finding.kind in _PLACED
    deciding = [effect for effect in shown if has_place or effect is finding.transplant]
    least = LEAST_SWITCH if has_place else LEAST_SWITCH_OF_A_CUE
    # Rounding must not decide whether 4 of 40 is a tenth.
    leads = {one: _net(one) - max(least, _FEWEST_SWITCHES / one.images) + 1e-9 for one in deciding}
    matters = any(lead >= 0 for lead in leads.values())
    signs = " ".join(finding.signs)
    if not shown:
        reason = "The model is not shown to use it."
        reason = f"It is in the data. {signs} {reason}" if finding.kind == "mark" else reason
    elif not signs:
        reason = "The model responds to it, and nothing marks it as an artefact. Judge its crops."
    elif not matters:
        test = "It turns too few predictions" if has_place else "It turns too few other images"
        reason = f"The model responds to it. {test} to be flagged. {signs}"
    else:
        reason = signs
    if signs and leads and abs(max(leads.values())) < _error(max(leads, key=leads.__getitem__)):
        reason += " Its effect is close to the threshold, so another seed may judge it otherwise."
    flagged = bool(signs) and matters
    judged = replace(finding, p=min(p_values), confirmed=bool(shown), flagged=flagged)
    return replace(judged, reason=reason, summary=_summary(finding))


def _summary(finding: Finding) -> str:
    name, has_place = f"“{finding.class_name}”", finding.kind in _PLACED
    sentences = []
    if effect := finding.transplant:
        action = "Pasting this into" if has_place else "Giving this to"
        sentences.append(
            f"{action} other classes' images turns {effect.switched:.0%} of them into {name}; a "
            f"control {'patch ' if has_place else ''}turns {effect.control_switched:.0%}."
        )
    if effect := finding.removal:
        sentences.append(
            f"Without it, {effect.switched:.0%} of the images that were called {name} no longer "
            f"are; with a control, {effect.control_switched:.0%}."
        )
    return " ".join(sentences)


def _effects(finding: Finding) -> list[Effect]:
    return [effect for effect in (finding.transplant, finding.removal) if effect]


def _net(effect: Effect) -> float:
    return effect.switched - effect.control_switched


def _error(effect: Effect) -> float:
    """Return about the standard error of its net effect."""
    variance = sum(rate * (1 - rate) for rate in (effect.switched, effect.control_switched))
    return float((variance / effect.images) ** 0.5)


def _strength(finding: Finding) -> float:
    return sum(map(_net, _effects(finding)))


def _by_text(pairs: list[tuple[str, str]]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for text, name in pairs:
        names[text].append(name)
    return names


def _names(names: list[str]) -> str:
    quoted = [f"“{name}”" for name in names]
    if len(quoted) > _MOST_NAMES:
        quoted[_MOST_NAMES - 1 :] = [f"{len(quoted) - _MOST_NAMES + 1:,} more classes"]
    return listed(quoted)
