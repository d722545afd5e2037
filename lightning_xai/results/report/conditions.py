"""The conditions of a measurement: how the images were seen, and what was assumed."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_xai.results.report.evaluated import Evaluated
from lightning_xai.results.report.labels import counted
from lightning_xai.results.report.trained import Trained

_VIEW = ("image_size", "resize", "crop_fraction", "interpolation")
_SPLITS = {"train": "training", "val": "validation"}


def conditions(runs: Sequence[Evaluated] | Sequence[Trained]) -> list[str]:
    """Return a sentence for each thing that these runs record of their images, each once."""
    sentences: list[str] = []
    view: dict[str, Any] = {}
    for run in runs:
        settings = run.setting if isinstance(run, Evaluated) else run.settings
        facts = {name: settings.get(f"data.{name}") for name in _VIEW} | run.data
        # The runs of a table share one view, of which each may record a part.
        view |= {name: facts[name] for name in _VIEW if facts[name]}
        sentences += [_depth(facts), *_overlap(facts)]
    return list(dict.fromkeys(filter(None, [_view(view), *sentences])))


def assumptions(runs: Sequence[Evaluated] | Sequence[Trained]) -> list[str]:
    """Return all that was assumed about these runs' classifiers."""
    return list(dict.fromkeys(text for run in runs for text in run.assumptions))


def _view(facts: Mapping[str, Any]) -> str:
    side, resize, share, interpolation = (facts.get(name) for name in _VIEW)
    if not side:
        return ""
    how = {"crop": ["the central square"], "squash": ["the whole image, squashed"]}
    steps = how.get(str(resize), [])
    if isinstance(share, float) and share < 1:
        steps.append(f"cropped to {100 * share:.3g}% of its side")
    steps += [f"with {interpolation} resizing"] * bool(interpolation)
    return f"The model saw {side} × {side} pixels{': ' * bool(steps)}{', '.join(steps)}."


def _depth(facts: Mapping[str, Any]) -> str:
    bits = facts.get("bit_depth")
    return "" if bits in (None, 8) else f"Files with over 8 bits were read as {bits}-bit images."


def _overlap(facts: Mapping[str, Any]) -> list[str]:
    overlap = facts.get("overlap")
    return [
        f"Taken out of the {_SPLITS.get(split, split)} split: {counted(count, 'image')} with a "
        "copy in another split."
        for split, count in (overlap.items() if isinstance(overlap, dict) else ())
        if isinstance(count, int) and count
    ]
