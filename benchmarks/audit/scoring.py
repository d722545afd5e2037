"""Whether an audit's top finding is the planted cue, and the table of all models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.markdown import markdown
from lightning_xai.data import read_mask

#: A model relies on its cue if that switches this share of other classes' predictions.
RELIANT = 0.3
#: A finding whose median region is more of the picture than this has not located a mark.
LARGEST_REGION = 1 / 3
_KINDS = {"tint": ("tint",), "blur": ("sharpness",), "jpeg": ("compression",)}


@dataclass(frozen=True)
class Score:
    """One model's result.

    Attributes:
        columns: What describes the model, by the table's headings.
        switch_rate: Its true reliance, or ``None`` if nothing was planted.
        top: The class and the kind of the top flagged finding, or ``None`` if none is flagged.
        on_cue: Whether that finding is the planted cue.
    """

    columns: dict[str, str]
    switch_rate: float | None
    top: str | None
    on_cue: bool


def score(
    columns: dict[str, str], audit: Mapping[str, Any], truth: Mapping[str, Any], masks: Path
) -> Score:
    """Compare the contents of audit.json and truth.json, given the folder of the objects' masks."""
    if audit["verdict"] != "flagged":
        return Score(columns, truth["switch_rate"], None, False)
    top = audit["findings"][0]
    on_cue = is_on_cue(top, truth, lambda image: read_mask(masks / Path(image).with_suffix(".png")))
    return Score(columns, truth["switch_rate"], f"{top['kind']} for {top['class']}", on_cue)


def is_on_cue(
    finding: Mapping[str, Any], truth: Mapping[str, Any], mask_of: Callable[[str], np.ndarray]
) -> bool:
    """Say whether a finding has the cue's class, and its kind or its place."""
    look, kind, boxes = truth["look"], finding["kind"], truth["boxes"]
    if look is None or finding["class"] != truth["class"]:
        return False
    if look in _KINDS or look == kind == "background":
        return kind in _KINDS.get(look, ("background",))
    if kind not in ("mark", "concept") or not (regions := finding["regions"]):
        return False
    marked = {image: box for image, box in regions.items() if image in boxes}
    if look == "background":
        hits = sum(_share_outside(box, mask_of(image)) > 0.5 for image, box in marked.items())
    elif np.median([_area(box) for box in regions.values()]) > LARGEST_REGION:
        return False
    else:
        hits = sum(_covers(box, boxes[image]) for image, box in marked.items())
    return 2 * hits >= len(regions)


def _area(box: Sequence[float]) -> float:
    return max(0.0, box[2] - box[0]) * max(0.0, box[3] - box[1])


def _covers(region: Sequence[float], true: Sequence[float]) -> bool:
    """Say whether a region holds half of the true box, or lies mostly inside it."""
    shared = _area([*map(max, region[:2], true[:2]), *map(min, region[2:], true[2:])])
    return shared >= _area(true) / 2 or shared > _area(region) / 2


def _share_outside(box: Sequence[float], mask: np.ndarray) -> float:
    left, top, right, bottom = np.rint(np.multiply(box, mask.shape[::-1] * 2)).astype(int)
    part = mask[top:bottom, left:right]
    return float(1 - part.mean()) if part.size else 0.0


def report(scores: Sequence[Score]) -> str:
    """Return Markdown tables of the reliant, the weakly reliant and the clean models."""
    reliant = [one for one in scores if (one.switch_rate or 0) >= RELIANT]
    clean = [one for one in scores if one.switch_rate is None]
    weak = [one for one in scores if one.switch_rate is not None and one.switch_rate < RELIANT]
    groups = {
        f"Models whose cue switches {RELIANT:.0%} or more": reliant,
        "Models that rely on their cue less": weak,
        "Clean models": clean,
    }
    parts = []
    for title, group in groups.items():
        if not group:
            continue
        flagged = sum(one.top is not None for one in group)
        total = f"{title}: {flagged} of {len(group)} flagged"
        rows = [one.columns | {"Top flagged finding": one.top or "none"} for one in group]
        if group is not clean:
            found = sum(one.on_cue for one in group)
            total += f", {found} ({found / len(group):.0%}) with the top finding on the cue"
            for row, one in zip(rows, group, strict=True):
                row["On the cue"] = "yes" if one.on_cue else "no"
                row["True switch rate"] = f"{one.switch_rate:.0%}"
        parts += [f"{total}.", markdown(rows)]
    return "\n\n".join(parts)
