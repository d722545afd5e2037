"""Refusing an option that another option leaves without effect."""

import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from lightning_xai.core.errors import InputError

_STORED: ContextVar[bool] = ContextVar("stored", default=False)


def refuse_unused(cls: type, cause: str, **options: Any) -> None:
    """Refuse those of a class's options that are not at their defaults.

    Args:
        cls: The class whose constructor declares them.
        cause: What leaves them without effect, such as ``"with a context_net"``.
        **options: Their values.

    Example:
        >>> class Blur:
        ...     def __init__(self, sigma=1.0, size=3):
        ...         if size == 1:
        ...             refuse_unused(Blur, "with size 1", sigma=sigma)
        >>> Blur(sigma=2.0, size=1)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        lightning_xai.core.errors.InputError: sigma would do nothing with size 1. Leave ...
    """
    parameters = inspect.signature(vars(cls)["__init__"]).parameters
    defaults = {
        name: _plain(parameters[name].default)
        for name, value in options.items()
        if _plain(value) != _plain(parameters[name].default)
    }
    if defaults and not _STORED.get():
        resets = " ".join(
            f"{name}={json.dumps(value, separators=(',', ':'))}" for name, value in defaults.items()
        )
        raise InputError(
            f"{', '.join(defaults)} would do nothing {cause}. Leave "
            f"{'them' if len(defaults) > 1 else 'it'} out or, to overrule a config, give {resets}."
        )


@contextmanager
def allowing_unused(stored: bool = True) -> Iterator[None]:
    """Refuse nothing while building from what a run has ``stored``, which must always open."""
    token = _STORED.set(stored or _STORED.get())
    try:
        yield
    finally:
        _STORED.reset(token)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
