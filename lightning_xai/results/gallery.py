"""The self-contained page of ``explain``, in parts that are written as the work goes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Template

from lightning_xai.results.pages import html_templates


@dataclass(frozen=True)
class Panel:
    """One map on the page.

    Attributes:
        method: Its method's title.
        subject: What it explains.
        picture: A data URL.
        defect: Why it shows nothing, if so.
        has_caveat: Whether its method cannot be trusted.
        wide: Whether it takes a whole row.
    """

    method: str
    subject: str
    picture: str
    defect: str | None
    has_caveat: bool
    wide: bool = False


@dataclass(frozen=True)
class Entry:
    """One image on the page.

    Attributes:
        path: Its file.
        picture: A data URL.
        top: The names and probabilities of its top classes.
        panels: Its maps.
    """

    path: str
    picture: str
    top: list[tuple[str, float]]
    panels: list[Panel]


def page_heading(
    facts: dict[str, str], assumptions: Sequence[str], caveats: dict[str, str]
) -> bytes:
    """Return the start of the page. It is a page by itself, as it is with any number of entries.

    Args:
        facts: What holds for all entries, such as the model.
        assumptions: What was assumed about the model.
        caveats: For a method's title, why its maps cannot be trusted.
    """
    return _part("heading", facts, assumptions, caveats)


def page_entry(entry: Entry) -> bytes:
    """Return one image's part of the page."""
    return _part("section", entry)


def page_end(skipped: Sequence[str]) -> bytes:
    """Return the end, with why files were left out. Without it, the page says it is unfinished."""
    return _part("end", skipped)


def is_gallery(path: Path) -> bool:
    """Return whether a file is such a page."""
    with path.open("rb") as stream:
        start = stream.read(1000)
    return b"<title>Explanations</title>" in start and b"default-src 'none'; img-src data:" in start


def _part(name: str, *values: object) -> bytes:
    # A file name need not be valid Unicode.
    return str(getattr(_template().module, name)(*values)).encode(errors="replace")


@cache
def _template() -> Template:
    return html_templates().get_template("gallery.html")
