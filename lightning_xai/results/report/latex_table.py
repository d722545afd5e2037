"""table.tex: booktabs tables that compile alone, and in a paper through ``input``."""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TypeVar

from lightning_xai.results.report.tables import Column, Row, Table
from lightning_xai.results.report.wording import Printed, caveats, legend, printed

SIGNATURE = "% Written by lightning_xai report, which replaces this file."

_OPENING = r"""
% Compile it alone, or \input it in a document that loads booktabs and graphicx.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\xaiend{}
\else
  \documentclass{article}
  \usepackage{booktabs,graphicx}
  \usepackage[margin=2cm]{geometry}
  \def\xaiend{\end{document}}
  \begin{document}
\fi
"""
# More would be shrunk past reading, or run off the page.
_MOST_COLUMNS, _MOST_ROWS = 6, 20
_SYMBOLS = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"},
    **{"`": r"\`{}", "-": "-{}", "–": "--", "’": "'", "…": r"\dots{}", "ß": r"\ss{}"},
    **{"×": r"$\times$", "−": "$-$", "±": r"$\pm$", "†": r"$\dagger$", "‡": r"$\ddagger$"},
    **{"↑": r"$\uparrow$", "↓": r"$\downarrow$", "ø": r"\o{}", "ł": r"\l{}", "æ": r"\ae{}"},
    **{"α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$", "ε": r"$\epsilon$", "σ": r"$\sigma$"},
    "≥": r"$\geq$",
}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))

Item = TypeVar("Item")


def as_latex(tables: Sequence[Table]) -> str:
    """Return a float for each table, or several for a large one."""
    lines = [SIGNATURE + _OPENING]
    for table in tables:
        caption = " ".join([f"{table.title}.", table.description, *legend(table), *caveats(table)])
        for columns in _parts(table.columns, _MOST_COLUMNS):
            for rows in _parts(table.rows, _MOST_ROWS):
                lines += _float(table, rows, columns, caption)
                caption = f"{table.title}, continued."
    return "\n".join([*lines, r"\xaiend", ""])


def _parts(items: list[Item], most: int) -> list[list[Item]]:
    """Split into parts of nearly equal size."""
    size = math.ceil(len(items) / math.ceil(len(items) / most)) if items else 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def _float(table: Table, rows: list[Row], columns: list[Column], caption: str) -> Iterator[str]:
    yield r"\begin{table}[htbp]"
    yield r"\centering\small"
    yield rf"\caption{{{_text(caption)}}}\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{l{'c' * (len(columns) + 1)}}}"
    yield r"\toprule"
    yield _line(table.heading, "Seeds", *(_text(f"{c.name} {c.arrow}".strip()) for c in columns))
    yield r"\midrule"
    for above, row in zip([rows[0], *rows], rows, strict=False):
        if row.control and not above.control:
            yield r"\midrule"
        cells = [printed(table, row, column) for column in columns]
        # The braces keep a leading [ or * from being read as part of the line break before it.
        name = "{" + _text(row.label) + f" ({row.tag})" * bool(row.tag) + "}"
        first = _line(name, str(table.seeds_in(row) or ""), *map(_mean, cells))
        below = [_text(f"{cell.interval} {cell.counts}".strip()) for cell in cells]
        if any(below):
            yield first + "[-2pt]"
            yield _line("", "", *(text and rf"{{\scriptsize {text}}}" for text in below)) + "[1pt]"
        else:
            yield first
    yield r"\midrule"
    yield _line("$n$", "", *(f"{n:,}" if (n := table.images_in(c)) else "" for c in columns))
    yield r"\bottomrule"
    yield r"\end{tabular}}"
    yield r"\end{table}" + "\n"


def _line(*cells: str) -> str:
    return " & ".join(cells) + r" \\"


def _mean(cell: Printed) -> str:
    text = rf"\textbf{{{_text(cell.mean)}}}" if cell.best else _text(cell.mean)
    if cell.marks:
        text += f"$^{{{_text(cell.marks).replace('$', '')}}}$"
    return text + (rf"{{\scriptsize\,$\pm$\,{cell.spread}}}" if cell.spread else "")


def _text(text: str) -> str:
    """Return ASCII that any LaTeX prints as this text."""
    return "".join(map(_character, unicodedata.normalize("NFC", " ".join(text.split()))))


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *accents = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return rf"\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"[U+{ord(character):04X}]"  # pdflatex stops at a character that its fonts lack.
