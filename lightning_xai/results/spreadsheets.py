"""Keeping text in a CSV file from being run as a formula."""

import re
from typing import Any

_FORMULA = re.compile(r"'*\s*[=+\-@]")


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
