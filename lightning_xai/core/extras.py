"""Importing the libraries that are installed only on request."""

import importlib
from typing import Any

from lightning_xai.core.errors import InputError


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Return a module of an optional library, or say how to install it.

    Args:
        module: What to import.
        extra: The extra of this package that installs it.
        purpose: What needs it, as the subject of a sentence.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs {error.name or module}, which is not installed. Run: "
            f"pip install 'lightning_xai[{extra}]'"
        ) from error
