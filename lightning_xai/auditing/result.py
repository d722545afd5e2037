"""A finished audit, as Python gets it."""

import io
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
from PIL import Image

from lightning_xai.auditing.findings import Finding
from lightning_xai.auditing.folder import CONTENTS, PATCHES, PREDICTIONS, REGIONS, AuditFolder
from lightning_xai.auditing.verdict import NEXT_STEPS
from lightning_xai.core import InputError
from lightning_xai.core.errors import counted
from lightning_xai.results.escaping import as_written, embedded, html_templates
from lightning_xai.results.report.files import UnusableRunError, checking, read_json, require

_TEXT_COLUMNS = ("id", "prediction_name", "label_name", "class", "kind")
_CROPS_SHOWN, _CLASSES_SHOWN = 8, 20
_NOTEBOOK = """\
<div>
<p><b>{{ audit.headline }}</b></p>
{% for place, line in flagged.items() %}
<p>{{ line }}<br>
{% for crop in crops.get(place, []) %}
<img src="{{ crop }}" alt="A crop of finding {{ place }}" style="display:inline;height:72px">
{% endfor %}
</p>
{% endfor %}
{% for title, lines in sections.items() if lines %}
<b>{{ title }}</b>
<ul>{% for line in lines %}<li>{{ line }}</li>{% endfor %}</ul>
{% endfor %}
{{ table | safe }}
</div>
"""


class Audit:
    """What an audit found. ``print`` gives it in sentences, and a notebook shows it with crops.

    ``lightning_xai.audit`` and ``lightning_xai.load_audit`` return one. It holds everything in
    memory, so the folder may be moved or deleted afterwards.

    Attributes:
        verdict: ``"flagged"``, ``"nothing_flagged"`` or ``"too_few_images"``.
        headline: The verdict in a sentence or two.
        findings: Every candidate that was tested, the flagged ones first. Each has ``class_name``,
            ``kind``, ``flagged``, ``reason``, ``summary``, ``regions``, and the effects of its
            ``transplant`` and ``removal``.
        tested: Sentences on what was looked for.
        not_tested: Sentences on what was not, and why.
        mistakes: The ids of the images that the model gets wrong, the most confident first.
        accuracy: Over all images. ``None`` for a regression.
        predictions: A row for each image, as in predictions.csv.
        regions: A row for each flagged finding in each image that has it, as in regions.csv.
        patches: The crops of each flagged finding that has a place, by its number from 1.
        changes: The comparison with the ``baseline``, if one was given.
        contents: All of audit.json.
    """

    def __init__(
        self,
        contents: dict[str, Any],
        predictions: pd.DataFrame,
        regions: pd.DataFrame,
        patches: dict[int, list[Image.Image]],
    ) -> None:
        self.contents, self.predictions = contents, predictions
        self.regions, self.patches = regions, patches
        self.verdict: str = contents["verdict"]
        self.headline: str = contents["headline"]
        self.findings = list(map(Finding.from_stored, contents["findings"]))
        self.tested: list[str] = contents["tested"]
        self.not_tested: list[str] = contents["not_tested"]
        self.mistakes: list[str] = contents["mistakes"]
        self.accuracy: float | None = (contents["performance"]["accuracy"] or {}).get("value")
        self.changes: dict[str, Any] | None = contents.get("changes")

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Read a finished audit's folder, as ``load_audit`` does."""
        folder = Path(folder).expanduser()
        if not (folder / CONTENTS).is_file():
            if AuditFolder(folder).start.is_file():
                raise InputError(f"The audit in {folder} is unfinished. Run it again to finish it.")
            raise InputError(f"{folder} has no {CONTENTS}. Give the folder of a finished audit.")
        try:
            with checking(folder / PREDICTIONS) as path:
                predictions = _read_table(path, _TEXT_COLUMNS)
            with checking(folder / REGIONS) as path:
                regions = _read_table(path, (*_TEXT_COLUMNS, "label"))
            with checking(folder / PATCHES):
                patches = _read_patches(AuditFolder(folder))
            with checking(folder / CONTENTS) as path:
                contents = read_json(path)
                audit, images = (
                    cls(contents, predictions, regions, patches),
                    contents["data"]["images"],
                )
            with checking(folder / PREDICTIONS):
                require(len(predictions) == images, f"its images are not those of {CONTENTS}")
        except UnusableRunError as reason:
            raise InputError(f"The audit in {folder} cannot be read: {reason}.") from None
        return audit

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each class: its images, and each score with the ends of its 95% interval.

        The scores are accuracy and precision; for several labels, sensitivity and specificity;
        and for a regression, the errors.
        """
        ends = {"value": "", "low": "_low", "high": "_high"}
        rows = {
            one["name"]: {"images": one["images"]}
            | {
                name + suffix: score[end]
                for name, score in one["scores"].items()
                for end, suffix in ends.items()
            }
            for one in self.contents["performance"]["classes"]
        }
        table = pd.DataFrame.from_dict(rows, orient="index", dtype=float)
        return table.astype({"images": int}).rename_axis("class")

    def __repr__(self) -> str:
        lines = [f"Verdict: {self.verdict.replace('_', ' ')}. {self.headline}"]
        if flagged := self._flagged():
            lines += ["", *flagged.values()]
        for title, sentences in self._sections().items():
            lines += ["", f"{title}:", *(f"- {one}" for one in sentences)] if sentences else []
        # A name must not start a line of its own, or send commands to a terminal.
        plain = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in one) for one in lines)
        return "\n".join(plain)

    def _repr_html_(self) -> str:
        crops = {at: list(map(embedded, own[:_CROPS_SHOWN])) for at, own in self.patches.items()}
        table = self.table.to_html(max_rows=_CLASSES_SHOWN, float_format="{:.3g}".format, na_rep="")
        parts = {"flagged": self._flagged(), "sections": self._sections(), "crops": crops}
        return html_templates().from_string(_NOTEBOOK).render(audit=self, table=table, **parts)

    def _flagged(self) -> dict[int, str]:
        return {
            place: f"{place}. {one.title} for “{one.class_name}”. {one.summary} {one.reason}"
            for place, one in enumerate(self.findings, 1)
            if one.flagged
        }

    def _sections(self) -> dict[str, list[str]]:
        found = [self.contents["performance"]["summary"], *self.contents["giveaways"]["summary"]]
        found += [
            f"{one.title} for “{one.class_name}” is not flagged. {one.summary} {one.reason}"
            for one in self.findings
            if one.kind == "mark" and one.confirmed and not one.flagged
        ]
        if others := sum(one.confirmed and not one.flagged for one in self.findings):
            found.append(
                f"Confirmed but not flagged, for you to judge: {counted(others, 'finding')}."
            )
        return {
            "What to do": list(NEXT_STEPS) if self.verdict == "flagged" else [],
            "What changed": self.changes["summary"] if self.changes else [],
            "Also found": found,
            "Tested": self.tested,
            "Not tested": self.not_tested,
        }


def _read_table(path: Path, texts: tuple[str, ...]) -> pd.DataFrame:
    """Read a CSV file. The columns that hold texts stay so, even if one is ``NA`` or ``007``."""
    content = path.read_bytes()
    require(content.endswith(b"\n"), "it is cut short")
    names = pd.read_csv(io.BytesIO(content), nrows=0).columns
    own = [name for name in names if name in texts]
    blanks = {name: [""] for name in names if name not in texts}
    kinds = dict.fromkeys(own, str)
    table = pd.read_csv(io.BytesIO(content), dtype=kinds, keep_default_na=False, na_values=blanks)
    return table.assign(**{name: table[name].map(as_written) for name in own})


def _read_patches(folder: AuditFolder) -> dict[int, list[Image.Image]]:
    patches: dict[int, list[Image.Image]] = {}
    for path in folder.patch_files():
        with Image.open(path, formats=["PNG"]) as file:
            patches.setdefault(int(path.parent.name), []).append(file.copy())
    return patches
