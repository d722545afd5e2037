"""The self-contained page that ``explain`` writes."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from lightning_xai.core.files import atomic_write
from lightning_xai.results.pages import embedded, html_templates

__all__ = ["Entry", "Panel", "embedded", "write_gallery"]


@dataclass(frozen=True)
class Panel:
    """One map on the page.

    Attributes:
        method: Its method's title.
        subject: What it explains.
        picture: From :func:`embedded`.
        defect: Why it shows nothing, if so.
        wide: Whether it takes a whole row.
    """

    method: str
    subject: str
    picture: str
    defect: str | None
    wide: bool = False


@dataclass(frozen=True)
class Entry:
    """One image on the page.

    Attributes:
        path: Its file.
        picture: From :func:`embedded`.
        top: The names and probabilities of its top classes.
        panels: Its maps.
    """

    path: str
    picture: str
    top: list[tuple[str, float]]
    panels: list[Panel]


def write_gallery(
    path: Path, facts: dict[str, str], entries: Iterable[Entry], skipped: list[str]
) -> None:
    """Write the page an entry at a time, so that memory does not grow with their number.

    Args:
        path: The file.
        facts: What holds for all entries, such as the model.
        entries: Read once.
        skipped: Why files were left out. Read after ``entries``, which may add to it.
    """
    template = html_templates().get_template("gallery.html")
    with atomic_write(path) as stream:
        for text in template.generate(facts=facts, entries=entries, skipped=skipped):
            # A file name need not be valid Unicode.
            stream.write(text.encode(errors="replace"))
