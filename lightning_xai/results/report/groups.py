"""The data model of a report: runs that share a table, with all that is shown of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_xai.core.errors import counted
from lightning_xai.results.report.runs import FinishedRun
from lightning_xai.results.report.tables import ScoreTable
from lightning_xai.viz.charts import Chart

_VIEW = ("image_size", "resize", "crop_fraction", "interpolation")
_RESIZING = {"crop": "the central square", "squash": "the whole image, squashed"}
_SPLITS = {"train": "training", "val": "validation"}


class RunGroup:
    """Runs that were scored on the same images, and so share a table.

    Attributes:
        kind: ``evaluation`` or ``training``, which names its part of the page.
        runs: In the order of the report.
        table: Their scores.
        conclusion: What those show, in a few sentences.
        derived: Further tables, which are made from the same runs.
        charts: Of the mean curves over images and seeds.
        notes: What was not pooled, and why.
    """

    kind: str
    runs: Sequence[FinishedRun]
    table: ScoreTable
    conclusion: str = ""
    derived: list[ScoreTable]
    charts: list[Chart]
    notes: list[str]

    @property
    def assumptions(self) -> list[str]:
        """All that was assumed about the classifiers."""
        return list(dict.fromkeys(text for run in self.runs for text in run.assumptions))

    @property
    def conditions(self) -> list[str]:
        """A sentence for each thing that the runs record of their images, each once."""
        sentences: list[str] = []
        view: dict[str, Any] = {}
        for run in self.runs:
            facts = {name: run.settings.get(f"data.{name}") for name in _VIEW} | run.data
            # The runs of a table share one view, of which each may record a part.
            view |= {name: facts[name] for name in _VIEW if facts[name]}
            if window := facts.get("window"):
                sentences.append("Scans were read from {:g} (black) to {:g}.".format(*window))
            elif (bits := facts.get("bit_depth")) not in (None, 8):
                sentences.append(f"Files with over 8 bits were read as {bits}-bit images.")
            overlap = facts.get("overlap")
            sentences += [
                f"Taken out of the {_SPLITS.get(split, split)} split: {counted(count, 'image')} "
                "with a copy in another split."
                for split, count in (overlap.items() if isinstance(overlap, dict) else ())
                if isinstance(count, int) and count
            ]
        return list(dict.fromkeys(filter(None, [_view(view), *sentences])))


def _view(facts: Mapping[str, Any]) -> str:
    side, resize, share, interpolation = (facts.get(name) for name in _VIEW)
    if not side:
        return ""
    steps = [_RESIZING[str(resize)]] if str(resize) in _RESIZING else []
    if isinstance(share, float) and share < 1:
        steps.append(f"cropped to {100 * share:.3g}% of its side")
    if interpolation:
        steps.append(f"with {interpolation} resizing")
    return f"The model saw {side} × {side} pixels{': ' if steps else ''}{', '.join(steps)}."
