"""Putting users' text and pictures into pages and CSV files, where none of it may run as code."""

import base64
import io
import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

_THUMBNAIL = (440, 440)
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def embedded(picture: Image.Image, size: tuple[int, int] = _THUMBNAIL) -> str:
    """Return a small copy of a picture as a data URL."""
    small = picture.copy()
    small.thumbnail(size)
    stream = io.BytesIO()
    small.save(stream, "jpeg", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()


def html_templates() -> Environment:
    """Return the templates of this package, which escape all that they are given."""
    return Environment(
        loader=PackageLoader("lightning_xai.results", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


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
