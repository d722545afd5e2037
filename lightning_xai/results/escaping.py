"""Putting users' text and pictures into pages and CSV files, where none of it may run as code."""

import base64
import io
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

_FORMULA = re.compile(r"'*\s*[=+\-@]")
# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_jpeg(
    picture: Image.Image, size: tuple[int, int] | None = None, sharp_colours: bool = True
) -> bytes:
    """Return a picture as a JPEG of at most this size. A photograph needs no sharp colours."""
    if size is not None:
        picture = picture.copy()
        picture.thumbnail(size)
    stream = io.BytesIO()
    picture.save(stream, "jpeg", quality=80, subsampling=0 if sharp_colours else 2, optimize=True)
    return stream.getvalue()


def data_url(content: bytes, kind: str = "jpeg") -> str:
    """Return an address that holds a picture's file."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def embedded(picture: Image.Image) -> str:
    """Return a picture as a data URL."""
    return data_url(as_jpeg(picture))


def readable(text: str) -> str:
    r"""Spell out the bytes of a file's name that are not UTF-8, which no page can hold.

    Example:
        >>> readable(b"caf\xe9".decode(errors="surrogateescape"))
        'caf\\xe9'
    """
    return _SURROGATE.sub(lambda found: f"\\x{ord(found[0]) & 0xFF:02x}", text)


def html_templates() -> Environment:
    """Return the templates of this package, which escape all that they are given."""
    return Environment(
        loader=PackageLoader("lightning_xai.results", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def markdown_templates() -> Environment:
    """Return the templates for Markdown, in which users' text needs the filter ``escaped``."""
    templates = html_templates().overlay(autoescape=False)
    templates.filters["escaped"] = _markdown
    return templates


def _markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split())).translate(_ENTITIES)


def as_text(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run; leave all else as it is.

    Example:
        >>> as_text("=1+1"), as_text("a=1"), as_text(-1), as_written(as_text("'=1"))
        ("'=1+1", 'a=1', -1, "'=1")
    """
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def as_written(value: Any) -> Any:
    """Undo :func:`as_text`."""
    return value.removeprefix("'") if isinstance(value, str) and _FORMULA.match(value) else value
