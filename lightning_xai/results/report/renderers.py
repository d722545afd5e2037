"""A report as HTML, LaTeX, Markdown, CSV and plain text. No score is computed here."""

import csv
import io
import itertools
import math
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from lightning_xai.core import InputError
from lightning_xai.core.errors import counted
from lightning_xai.results.escaping import as_text, html_templates, markdown_templates, readable
from lightning_xai.results.gallery import Gallery
from lightning_xai.results.headings import heading, headings
from lightning_xai.results.report import formatting, labels, pictures
from lightning_xai.results.report.groups import RunGroup
from lightning_xai.results.report.runs import CONTROLS
from lightning_xai.results.report.tables import BEST, Column, Row, ScoreTable
from lightning_xai.version import __version__

_FIELDS = (
    *("table", "method", "control", "metric", "higher_is_better", "mean", "low", "high"),
    *("images", "unscored", "seeds", "seed_sd", "best"),
)
_CONTRAST_FIELDS = ("name", "difference", "low", "high", "images", "p")
# After the contrasts, so that the columns of earlier releases keep their places.
_LAST_FIELDS = ("seed_low", "seed_high", "precision", "caveat", "optimised")

# The text near the top of each file by which a report knows its own.
_SIGNATURES = {
    "report.html": '<meta name="generator" content="lightning_xai report">',
    "table.csv": ",".join(_FIELDS),
    "table.tex": "% Written by lightning_xai report, which replaces this file.",
    "table.md": "<!-- Written by lightning_xai report, which replaces this file. -->",
}
_TOP_BYTES = 512
# The letters in a line of a LaTeX table's heading.
_HEADING = 14

_SYMBOLS = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    **{"`": r"\`{}", "-": "-{}", "–": "--", "’": "'", "…": r"\dots{}", "ß": r"\ss{}"},
    **{"×": r"$\times$", "−": "$-$", "±": r"$\pm$", "†": r"$\dagger$", "‡": r"$\ddagger$"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "ø": r"\o{}", "ł": r"\l{}", "æ": r"\ae{}"},
    **{"α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$", "ε": r"$\epsilon$", "σ": r"$\sigma$"},
    **{"≥": r"$\geq$", "²": "$^2$", "§": r"\S{}"},
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def as_files(
    groups: Sequence[RunGroup], left_out: Sequence[str], caption: str | None, label: str | None
) -> dict[str, str]:
    """Return the text of each file of a report, by its name."""
    tables = tables_of(groups)
    return {
        "report.html": as_html(groups, left_out, "page.html"),
        "table.csv": _as_csv(tables),
        "table.tex": as_latex(tables, caption, label, standalone=True),
        "table.md": _as_markdown(groups),
    }


def tables_of(groups: Sequence[RunGroup]) -> list[ScoreTable]:
    """Return each group's own table, and then those that are derived from them."""
    return [group.table for group in groups] + [one for group in groups for one in group.derived]


def require_free(out: Path) -> None:
    """Refuse a folder in which a report would overwrite anything but an earlier report."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give a folder for the report.")
    for name, signature in _SIGNATURES.items():
        path = out / name
        top = path.read_bytes()[:_TOP_BYTES] if path.is_file() else b""
        if path.exists() and signature.encode() not in top:
            raise InputError(
                f"{path} was not written by a report, and would be overwritten. Move it, or put "
                "the report in another folder."
            )


def as_html(groups: Sequence[RunGroup], left_out: Sequence[str], template: str) -> str:
    """Fill in ``page.html``, which needs no other file, or ``notebook.html``."""
    templates = html_templates()
    templates.globals.update(text=formatting, labels=labels, pictures=pictures, version=__version__)
    templates.globals.update(
        counted=counted, printed=heading, gallery=Gallery(), is_page=template == "page.html"
    )
    chosen = templates.get_template(f"report/templates/{template}")
    return readable(chosen.render(groups=groups, left_out=left_out))


def as_plain_text(table: ScoreTable) -> str:
    """Return a table for a terminal, where a star takes the place of bold."""
    cells = [formatting.format_cells(table, row, table.columns) for row in table.rows]
    # These are the names that one types.
    columns = [f"{column.name} {column.arrow}".strip() for column in table.columns]
    names = [row.tagged for row in table.rows], columns
    body = pd.DataFrame([[cell.line("{}*") for cell in own] for own in cells], *names)
    body.loc["n"] = [str(table.images_in(column) or "") for column in table.columns]
    key = textwrap.fill(formatting.legend(table).replace("Bold:", "*:"), 100)
    return "\n".join([f"{table.title}. {table.description}", body.to_string(line_width=100), key])


def _as_csv(tables: Sequence[ScoreTable]) -> str:
    """Return all tables as one, with a line for each method and metric, to eight digits."""
    kinds = [kind for table in tables for cell in table.cells.values() for kind in cell.contrasts]
    kinds = list(dict.fromkeys([BEST, *CONTROLS, *kinds]))
    text = io.StringIO()
    writer = csv.writer(text)
    contrasts = (f"vs_{kind}_{name}" for kind in kinds for name in _CONTRAST_FIELDS)
    writer.writerow([*_FIELDS, *contrasts, *_LAST_FIELDS])
    for table in tables:
        for row, column in itertools.product(table.rows, table.columns):
            if (row, column) in table.cells:
                writer.writerow(map(_csv_field, _csv_values(table, row, column, kinds)))
    return text.getvalue()


def _csv_values(table: ScoreTable, row: Row, column: Column, kinds: list[str]) -> list[Any]:
    cell = table.cells[row, column]
    mean, low, high, images = cell.estimate
    known = images or math.isnan(mean)  # A mean without images comes from a run's summary.
    values: list[Any] = [table.title, row.name, bool(row.control), column.name]
    values += [column.higher_is_better, mean, low, high]
    values += [images, table.images - images] if known else [None, None]
    values += [cell.seeds or None, cell.spread, cell.best]
    for kind in kinds:
        if contrast := cell.contrasts.get(kind):
            values += [contrast.reference, *contrast.difference, contrast.p]
        else:
            values += [None] * len(_CONTRAST_FIELDS)
    values += [*cell.seed_interval, row.precision or column.precision]
    return [*values, row.caveat, row.optimises(column)]


def _csv_field(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    return as_text(value)


def _as_markdown(groups: Sequence[RunGroup]) -> str:
    template = markdown_templates().get_template("report/templates/table.md")
    return template.render(
        tables=tables_of(groups),
        conclusions={group.table: group.conclusion for group in groups},
        text=formatting,
    )


def as_latex(
    tables: Sequence[ScoreTable],
    caption: str | None = None,
    label: str | None = None,
    names: Mapping[str, str] | None = None,
    standalone: bool = False,
) -> str:
    """Return a float for each table, or several for a large one. Every value is escaped.

    ``Results.latex`` describes the words. A ``standalone`` file also compiles by itself.
    """
    if label is not None and not re.fullmatch(r"[\w:.-]+", label, re.ASCII):
        raise InputError(f"label is {label!r}. Give letters, digits and : . - _, as in 'tab:pets'.")
    shown = [row.short_name or row.name for table in tables for row in table.rows]
    shown += [column.name for table in tables for column in table.columns]
    uses: Counter[str] = Counter()

    def next_label(table: ScoreTable) -> Markup:
        own = label or "-".join(["tab:", *re.findall("[a-z0-9]+", table.title.lower())])
        uses[own := own.replace(":-", ":")] += 1
        return Markup(own if uses[own] == 1 else f"{own}-{uses[own]}")

    templates = html_templates().overlay("<%", "%>", "<<", ">>", autoescape=False, finalize=_latex)
    templates.globals.update(text=formatting, product=itertools.product, split=_split)
    templates.globals.update(wrap=partial(textwrap.wrap, width=_HEADING, break_long_words=False))
    return templates.get_template("report/templates/table.tex").render(
        tables=tables,
        caption=caption,
        label=next_label,
        printed=headings(dict.fromkeys(shown), names),
        standalone=standalone,
    )


def _split(items: list[Any], most: int) -> list[list[Any]]:
    """Split into parts of nearly equal size."""
    size = math.ceil(len(items) / math.ceil(len(items) / most)) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def _latex(value: object) -> str:
    """Return ASCII that any LaTeX prints as this text."""
    if isinstance(value, Markup):
        return str(value)
    text = unicodedata.normalize("NFC", " ".join(str(value).split()))
    return "".join(map(_latex_character, text))


def _latex_character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return rf"\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"[U+{ord(character):04X}]"  # pdflatex stops at a character that its fonts lack.
